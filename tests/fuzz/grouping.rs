//! One bug, one finding.

use serde_json::{Value, json};

use crate::lab::{self, Lab};

#[test]
fn one_bad_instruction_in_a_stripped_library_is_one_finding() {
    let lab = Lab::new();
    lab.write(
        "it.c",
        "#include <stdlib.h>
        static int *volatile nowhere;
        static __attribute__((noipa)) size_t checked(size_t size) { return size == 77 ? *nowhere : size; }
        void *it_malloc(size_t size) { return malloc(checked(size)); }
        void *it_calloc(size_t count, size_t size) { return calloc(count, checked(size)); }
        void *it_realloc(void *block, size_t size) { return size == 99 ? (void *)(long)*nowhere : realloc(block, size); }
        void it_free(void *block) { free(block); }",
    );
    let mut compiler = std::process::Command::new("cc");
    assert_eq!(
        lab::outcome(compiler.args("-shared -fPIC -s it.c -o it.so".split(' ')).current_dir(lab.path(""))).code,
        0
    );
    std::fs::create_dir_all(lab.path("lma-out/corpus/findings")).unwrap();
    for (name, calls) in [
        ("a", "alloc o1 size=77"),
        ("b", "alloc o1 size=1\ncalloc o2 size=77"),
        ("c", "alloc o1 size=1\nalloc o2 size=1\nrealloc o1 size=99"),
    ] {
        lab.write(&format!("lma-out/corpus/findings/{name}.txt"), format!("LMA-TRACE/1\n{calls}\nfinish\n"));
    }
    let found = lab.run("fuzz -a ./it.so --time 0s --json").json()["findings"].take();
    let names: Vec<_> = found.as_array().unwrap().iter().map(|it| [&it["signature"], &it["also_seen_as"]]).collect();
    assert_eq!(
        json!(names),
        json!([["crash:SIGSEGV:it_malloc", ["crash:SIGSEGV:it_calloc"]], ["crash:SIGSEGV:it_realloc", null]])
    );
}

fn grouped(lab: &Lab, defects: &str, traces: &[&str]) -> Vec<Vec<String>> {
    lab.manifest("it.toml", "damaging.c", defects, "prefix = 'it_'\n[contract]\nmin_align = 16\nthreads = false");
    std::fs::create_dir_all(lab.path("lma-out/corpus/findings")).unwrap();
    for (index, lines) in traces.iter().enumerate() {
        lab.trace(&format!("lma-out/corpus/findings/{index}.txt"), lines);
    }
    let outcome = lab.run("fuzz -a it.toml --time 0s --json").json();
    let names = |finding: &Value| {
        let others = finding["also_seen_as"].as_array().into_iter().flatten();
        let mut names: Vec<String> =
            others.chain([&finding["signature"]]).map(|it| it.as_str().unwrap().into()).collect();
        names.sort();
        names
    };
    let mut groups: Vec<_> = outcome["findings"].as_array().unwrap().iter().map(names).collect();
    groups.sort();
    groups
}

#[test]
fn the_symptoms_of_one_bug_are_one_finding_and_a_second_bug_is_another() {
    let lab = Lab::new();
    let twice = "alloc o1 size=64; free o1; alloc o2 size=64";
    let traces = [
        &format!("{twice}; alloc o3 size=64"),
        &format!("{twice}; alloc o3 size=1; realloc o3 size=64"),
        "alloc o1 size=900000; alloc o2 size=900000; realloc o1 size=1000000; free o2",
        "alloc o1 size=5000",
        "calloc o1 size=5000",
    ];
    let groups = grouped(&lab, "stays_listed+writes_ahead+misaligned", &traces);
    assert_eq!(
        groups,
        [&["corruption"][..], &["misaligned:calloc", "misaligned:malloc"], &["overlap", "overlap:realloc"]]
    );
    let folders: Vec<_> = lab.path("lma-out/findings").read_dir().unwrap().map(|it| it.unwrap().path()).collect();
    let others = folders.iter().filter_map(|folder| folder.join("also").read_dir().ok()).flatten();
    assert_eq!(
        [folders.len(), others.filter(|it| it.as_ref().unwrap().path().join("trace.txt").exists()).count()],
        [3, 2]
    );
}

#[test]
fn damage_that_stays_long_with_its_own_signature_is_reported_with_one_that_is_short() {
    let lab = Lab::new();
    let history: String = (4..3000).map(|object| format!("alloc o{object} size=1; ")).collect();
    let trace = format!("{history}alloc o1 size=64; free o1; alloc o2 size=64; alloc o3 size=64");
    let groups = grouped(&lab, "stays_listed+trips_when_old", &[&trace]);
    assert_eq!(groups, [["crash:SIGILL:it_malloc", "overlap"]]);
    let folder = lab.path("lma-out/findings").read_dir().unwrap().next().unwrap().unwrap().path();
    let calls = |folder: &std::path::Path| {
        std::fs::read_to_string(folder.join("trace.txt")).unwrap().lines().filter(|it| it.contains("size=")).count()
    };
    assert!(calls(&folder) < 100);
    assert!(calls(&folder.join("also").read_dir().unwrap().next().unwrap().unwrap().path()) > 2500);
}
