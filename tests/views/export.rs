use std::process::Command;

use serde_json::{Value, json};

use crate::lab::{Lab, is_there, outcome};
use crate::traces::{AWKWARD, Text};

/// Each awkward function holds 1000 bytes to the end, and `burst` holds 50,000 for a moment.
fn export(arguments: &str) -> Lab {
    let (lab, mut text) = (Lab::new(), Text::default());
    text.line("time ns=0");
    for name in AWKWARD {
        text.alloc(0, 1000, &[name, "main"]);
    }
    text.line("time ns=5000000\nresident bytes=70000");
    let burst = text.alloc(0, 50_000, &["burst", "main"]);
    text.line(&format!("free o{burst}\ntime ns=9000000\nfree null"));
    text.save(&lab, "it.txt");
    let outcome = lab.run(&format!("export it.txt -o out --format {arguments}"));
    assert!(outcome.code == 0 && outcome.stderr.is_empty(), "{outcome:#?}");
    lab
}

/// What a reader prints, if it is installed.
fn read(lab: &Lab, program: &str, arguments: &[&str]) -> Option<String> {
    let mut reader = Command::new(program);
    reader.args(arguments).current_dir(lab.path("")).env("HOME", lab.path(""));
    is_there(program, Command::new(program).arg("--help").output().is_ok()).then(|| {
        let outcome = outcome(&mut reader);
        assert!(outcome.code == 0 && outcome.stderr.is_empty(), "{outcome:#?}");
        outcome.stdout
    })
}

#[test]
fn pprof_reads_every_figure_and_name() {
    let lab = export("pprof");
    let Some(peak) = read(&lab, "go", &["tool", "pprof", "-top", "-unit=B", "-lines", "out"]) else { return };
    assert!(peak.contains("Type: peak_space") && peak.contains("of 56000B total"), "{peak}");
    assert!(peak.contains("burst a.c:14") && AWKWARD.iter().all(|name| peak.contains(name)), "{peak}");
    let end = read(&lab, "go", &["tool", "pprof", "-top", "-unit=B", "-inuse_space", "out"]).unwrap();
    assert!(end.contains("of 6000B total"), "{end}");
}

#[test]
fn flamegraph_draws_one_frame_for_each_function() {
    assert!(!export("folded --weight end").read("out").contains("burst"));
    let lab = export("folded");
    let Some(picture) = read(&lab, "/usr/share/perl5/Devel/NYTProf/flamegraph.pl", &["out"]) else { return };
    assert!(picture.contains("main (56,000 samples") && picture.contains("burst (50,000 samples"), "{picture}");
    assert_eq!(picture.matches("1.79%)</title>").count(), AWKWARD.len(), "{picture}");
}

#[test]
fn a_csv_reader_gets_names_back_and_no_formula() {
    let script = "import csv, json; print(json.dumps(list(csv.DictReader(open('out', encoding='utf-8', newline='')))))";
    let Some(rows) = read(&export("csv"), "python3", &["-c", script]) else { return };
    let rows: Vec<Value> = serde_json::from_str(&rows).unwrap();
    let figures = ["function", "bytes_at_peak", "bytes_at_end", "stack"].map(|column| &rows[0][column]);
    assert_eq!(figures, ["burst", "50000", "0", "burst < main"]);
    let names: Vec<_> = rows[1..].iter().map(|row| row["function"].as_str().unwrap()).collect();
    assert_eq!(names, AWKWARD.map(|name| if name.starts_with('=') { format!("'{name}") } else { name.into() }));
}

#[test]
fn perfetto_counters_keep_a_spike() {
    let trace: Value = serde_json::from_str(&export("perfetto").read("out")).unwrap();
    let points = |name: &str| {
        let events = trace["traceEvents"].as_array().unwrap().iter().filter(|it| it["ph"] == "C" && it["name"] == name);
        events.map(|it| json!([it["ts"], it["args"]["bytes"]])).collect::<Value>()
    };
    assert_eq!(points("live"), json!([[0.0, 6000], [5000.0, 56000], [5001.0, 6000]]));
    assert_eq!(points("resident"), json!([[5000.0, 70000]]));
    assert_eq!(points(&format!("{} < main (s2)", AWKWARD[0])), json!([[0.0, 1000]]));
}

#[test]
fn bad_input_leaves_the_output_as_it_was() {
    let lab = Lab::new();
    lab.trace("bad.txt", "free o1");
    lab.trace("plain.txt", "alloc o1 size=8");
    lab.write("out", "earlier");
    for words in ["bad.txt -o out", "plain.txt -o plain.txt", "plain.txt -o out --weight end"] {
        assert_eq!(lab.run(&format!("export --format csv {words}")).code, 2);
    }
    assert_eq!(lab.read("out"), "earlier");
    let plain = lab.run("export plain.txt --format folded -o /dev/stdout");
    assert!(plain.stdout == "(no call site) 8\n" && plain.stderr.contains("--stacks"), "{plain:#?}");
}
