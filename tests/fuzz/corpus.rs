//! From a finding to a regression, and the upkeep of a corpus.

use serde_json::json;

use crate::fuzz;
use crate::lab::Lab;

#[test]
fn a_finding_becomes_a_program_and_a_regression() {
    let lab = Lab::new();
    lab.manifest("buggy.toml", "broken.c", "dirty_calloc", "name = '`*/ <b>'");
    lab.manifest("fixed.toml", "broken.c", "", "");
    let finding = &fuzz(
        &lab,
        "-a buggy.toml --against fixed.toml --max-findings 1 --ignore leak --ignore lost_capacity",
    )["findings"][0];
    assert_eq!(
        json!([finding["signature"], finding["against"], finding["reproduced"]]),
        json!(["calloc_not_zero", "PASS", finding["runs"]])
    );
    let again = lab.run(&format!("minimize {} -a buggy.toml -o again.txt --json", finding["trace"].as_str().unwrap()));
    assert_eq!(again.json()["calls"], 3);
    assert_eq!(
        [lab.reproduce(&finding["reproducer"], "dirty_calloc"), lab.reproduce(&finding["reproducer"], "")],
        [1, 0]
    );
    assert!(lab.read(finding["report"].as_str().unwrap()).starts_with("# ` calloc_not_zero ` in `` `*/ <b> ``\n"));

    // With no time to search, only the corpus can find it again.
    assert_eq!(lab.run("fuzz -a buggy.toml --time 0s --json").json()["findings"][0]["signature"], "calloc_not_zero");
    assert_eq!(lab.run("corpus promote calloc -a buggy.toml").code, 1);
    assert_eq!(lab.run("corpus promote calloc -a fixed.toml").code, 0);
    let listed = lab.run("corpus list --json").json();
    let own: Vec<_> =
        listed["traces"].as_array().unwrap().iter().filter(|entry| entry["category"] != "shipped").collect();
    assert_eq!(
        json!([own.len(), own[0]["category"], own[0]["provenance"].as_array().unwrap().len()]),
        json!([1, "regression", 2])
    );
    let status = |manifest: &str| {
        let cases = lab.run(&format!("corpus run -a {manifest} --json")).json()["cases"].take();
        cases.as_array().unwrap().iter().find(|case| case["id"] == own[0]["name"]).unwrap()["status"].clone()
    };
    assert_eq!([status("buggy.toml"), status("fixed.toml")], ["FAIL", "PASS"]);
}

#[test]
fn pruning_keeps_the_coverage_with_fewer_inputs() {
    let lab = Lab::new();
    lab.manifest("it.toml", "broken.c", "", "");
    std::fs::create_dir_all(lab.path("kept/inputs")).unwrap();
    // Three spellings of one fill, and one churn.
    for (name, shape, spare) in [("a", 0, 1), ("b", 0, 2), ("c", 0, 3), ("d", 100, 0)] {
        let head = [0, 0, 0, 0, 0, 90, 0, 0, 0, 0, 0, 0, 0, 0, 0, spare];
        lab.write(
            &format!("kept/inputs/{name}"),
            [head, [shape, 200, shape * 2, 0, 99, 200, shape * 2, 0, 0, 0, 0, 0, 0, 0, 0, 0]].concat(),
        );
    }
    let pruned = lab.run("corpus prune --corpus kept -a it.toml --json").json();
    assert_eq!(json!([pruned["inputs_before"], pruned["inputs"]]), json!([4, 2]));
    assert!(lab.path("kept/inputs/d").exists());
}

#[test]
fn the_shipped_regressions_pass_on_sound_allocators() {
    let lab = Lab::new();
    for allocator in ["glibc", "jemalloc", "tcmalloc"].into_iter().filter(|name| lab.has_allocator(name)) {
        let outcome = lab.run(&format!("corpus run -a {allocator} --json"));
        assert_eq!((outcome.code, &outcome.json()["status"]), (0, &json!("PASS")), "{outcome:#?}");
    }
    lab.manifest("wraps.toml", "broken.c", "size_wraps", "");
    assert_eq!(lab.run("corpus run -a wraps.toml").code, 1);
}
