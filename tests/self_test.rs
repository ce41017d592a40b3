//! The lab against a realistic allocator with switchable defects. `bench/fuzzing.py defects` has the fuzzer find them.
//!
//! Each trace in `allocators/cached/witnesses` is such a finding, reduced, unless its comment says what it is.

mod lab;

use lab::{Lab, fixture};
use serde_json::{Value, json};

fn replay(lab: &Lab, name: &str, defect: &str, options: &str) -> Value {
    let mut command = lab.command(&format!("replay --json --timeout 2s {options}"));
    command.arg(fixture(&format!("cached/witnesses/{name}.txt"))).arg("-a").arg(fixture("cached/cached.toml"));
    lab::outcome(command.env("DEFECT", defect)).json()
}

fn has_their_compiler() -> bool {
    let compiler = std::env::var_os("CC").unwrap_or("cc".into());
    lab::outcome(std::process::Command::new(compiler).arg("-dumpfullversion")).stdout.starts_with("12.2.")
}

#[test]
fn each_defect_shows_only_where_it_is_switched_on_and_its_oracle_too() {
    let (lab, table) = (Lab::new(), std::fs::read_to_string(fixture("cached/defects.tsv")).unwrap());
    for row in table.lines().skip(1) {
        let [name, _, kinds, _] = row.split('\t').collect::<Vec<_>>()[..] else { panic!("{row}") };
        let witness = std::fs::read_to_string(fixture(&format!("cached/witnesses/{name}.txt"))).unwrap();
        if witness.contains("concurrency controlled") && !has_their_compiler() {
            eprintln!("skipped {name}, whose schedule counts the points of a build by gcc 12");
            continue;
        }
        let finding = replay(&lab, name, name, "")["finding"].take();
        let kind = finding["kind"].as_str().unwrap_or_else(|| panic!("{name} went unfound"));
        assert!(kinds.split(',').any(|listed| listed == kind), "{name} showed as {kind}");
        assert_eq!(replay(&lab, name, "", "")["finding"], json!(null), "{name} on the sound build");
        if !["crash", "hang", "deadlock"].contains(&kind) {
            assert_ne!(replay(&lab, name, name, &format!("--ignore {kind}"))["finding"]["kind"], kind, "{name}");
        }
    }
}

#[test]
fn a_race_that_takes_two_preemptions_and_full_caches_is_reduced_to_three_threads_and_thirty_calls() {
    if !has_their_compiler() {
        return eprintln!("skipped, since the schedule counts the points of a build by gcc 12");
    }
    let lab = Lab::new();
    let mut command = lab.command("minimize --json -o small.txt");
    command.arg(fixture("cached/witnesses/transfer_aba_long.txt")).arg("-a").arg(fixture("cached/cached.toml"));
    let reduced = lab::outcome(command.env("DEFECT", "transfer_aba")).json();
    assert!(reduced["calls_before"].as_u64() > Some(40) && reduced["calls"].as_u64() <= Some(30), "{reduced}");
    assert_eq!(reduced["reproduced"], reduced["runs"]);
    assert!(!lab.read("small.txt").contains("t3 "));
}
