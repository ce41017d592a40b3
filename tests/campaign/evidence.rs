use std::process::Command;

use serde_json::Value;

use crate::lab::{is_there, outcome};
use crate::support::{NARROW, QUICK, Report, lab_with, text};

#[test]
fn a_finished_run_is_sealed_keeps_no_secret_and_shows_any_change() {
    let lab = lab_with("");
    let report: Report = outcome(lab.command(&format!("{QUICK} --json")).env("DEPLOY_TOKEN", "hunter2")).into();
    let (report, in_folder) = (report.expect(0, "PASS"), |program: &str, words: &[&str], report: &Report| {
        outcome(Command::new(program).args(words).current_dir(report.folder())).code
    });
    assert_eq!(in_folder("grep", &["-r", "hunter2", "."], &report), 1);
    assert!(report.read("shards/1/build-plain.log").contains("broken.c"));
    assert!(report.read("tools.json").contains(env!("CARGO_PKG_VERSION")));

    let (id, sums) = (report.id(), report.read("SHA256SUMS"));
    assert_eq!(Report::of(&lab, &format!("test --resume {id}")).json, report.json);
    Report::of(&lab, &format!("replay --run {id} --case probe/calloc")).expect(0, "PASS");
    assert_eq!((in_folder("sha256sum", &["--check", "SHA256SUMS"], &report), report.read("SHA256SUMS")), (0, sums));
    assert_eq!(lab.run(&format!("verify {id}")).code, 0);

    std::fs::write(report.folder().join("junit.xml"), "").unwrap();
    std::fs::rename(report.folder().join("tools.json"), report.folder().join("other.json")).unwrap();
    for words in [format!("verify {id}"), "merge runs -o merged".into()] {
        let refusal = lab.run(&words);
        let expected = "junit.xml was changed, other.json was added, tools.json is missing";
        assert!(refusal.code == 2 && refusal.stderr.contains(expected), "{refusal:#?}");
    }
}

#[test]
fn names_stay_text_in_every_report() {
    let lab = lab_with("");
    let name = r#"name = "../<script>\"&'|*[a](b)`\u0001\n# ]]>""#;
    lab.manifest("it.toml", "broken.c", "dirty_calloc", &format!("{name}\n{NARROW}"));
    lab.write("quick.toml", name);
    let report = Report::of(&lab, QUICK).expect(1, "FAIL");
    assert!(report.folder().parent().unwrap().ends_with("script-a-b/script-a-b"));
    for file in ["report.html", "junit.xml", "summary.md"] {
        assert!(report.read(file).contains("script") && !report.read(file).contains("<script"), "{file}");
    }
    assert!(report.read("summary.md").lines().next().unwrap().ends_with(r#""&amp;'\|\*\[a\](b)\`  # \]\]&gt;"#));

    let count_failures =
        "import sys, xml.etree.ElementTree as tree; print(len(tree.parse(sys.argv[1]).findall('*/*/failure')))";
    let parsed = Command::new("python3").args(["-c", count_failures]).arg(report.folder().join("junit.xml")).output();
    if is_there("python3", parsed.is_ok()) {
        let failures = report.statuses().into_values().filter(|&status| status == "FAIL").count();
        assert_eq!(String::from_utf8_lossy(&parsed.unwrap().stdout).trim(), failures.to_string());
    }
}

/// Whether all that `earlier` says is in `now`, which may have gained fields.
fn holds(now: &Value, earlier: &Value) -> bool {
    match earlier {
        Value::Object(fields) => fields.iter().all(|(key, value)| holds(&now[key], value)),
        Value::Array(items) => items.iter().enumerate().all(|(index, item)| holds(&now[index], item)),
        // Reading a fraction may change its last digit.
        Value::Number(number) => now.as_f64().zip(number.as_f64()).is_some_and(|(a, b)| (a - b).abs() <= b * 1e-12),
        _ => now == earlier,
    }
}

/// `stored/` is four cases of a run that version 0.1.0 wrote. It is never to be written anew.
#[test]
fn evidence_of_the_first_release_opens_whole() {
    let lab = lab_with("ignores_alignment");
    std::os::unix::fs::symlink(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/campaign/stored"), lab.path("stored"))
        .unwrap();
    let merged = Report::of(&lab, "merge stored").expect(1, "FAIL");
    assert_eq!(merged.json["reason"], "of 4 cases, 1 failed, 1 failed under a waiver, 2 passed");
    let summary: Value = serde_json::from_str(&merged.read("summary.json")).unwrap();
    for case in summary["cases"].as_array().unwrap() {
        let stored = lab.read(&format!("stored/cases/{}/result.json", text(&case["id"])));
        assert!(holds(case, &serde_json::from_str(&stored).unwrap()), "{case}");
    }
    let repeat = "replay --run stored --case contract/zero/aligned -a";
    Report::of(&lab, &format!("{repeat} it.toml")).expect(1, "FAIL");
    Report::of(&lab, &format!("{repeat} glibc")).expect(0, "PASS");
}
