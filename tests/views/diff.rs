use std::process::Command;

use crate::lab::{Lab, outcome};
use crate::traces::{AWKWARD, Text, keep};

/// The exit code, and each regression as its measure and its site.
fn gate(lab: &Lab, old: &str, new: &str) -> (i32, Vec<String>) {
    let outcome = lab.run(&format!("diff {old} {new} --fail-above 10% --json"));
    let json = outcome.json();
    let found = json["regressions"].as_array().unwrap().iter().map(|it| {
        assert!(it["new"].as_u64() > it["old"].as_u64());
        format!("{} {}", it["measure"].as_str().unwrap(), it["site"].as_str().unwrap_or("total"))
    });
    (outcome.code, found.collect())
}

#[test]
fn a_total_fails_only_above_a_threshold() {
    let lab = Lab::new();
    lab.trace("old.txt", "alloc o1 size=1000; free o1");
    lab.trace("little.txt", "alloc o1 size=1100; free o1");
    lab.trace("leak.txt", "alloc o1 size=1000");
    assert_eq!(gate(&lab, "old.txt", "little.txt"), (0, vec![]));
    assert_eq!(gate(&lab, "old.txt", "leak.txt"), (1, vec!["live_bytes_at_end total".into()]));
    assert_eq!(gate(&lab, "leak.txt", "old.txt"), (0, vec![]));
    assert_eq!(lab.run("diff old.txt little.txt --fail-above 9%").code, 1);
    let shown = lab.run("diff old.txt little.txt");
    assert!(shown.code == 0 && shown.stdout.contains("+10.0%") && !shown.stdout.contains("PASS"), "{shown:#?}");
    for wrong in ["--fail-above 0.1", "--fail-above=-1%", "--fail-above NaN%"] {
        assert_eq!(lab.run(&format!("diff old.txt leak.txt {wrong}")).code, 2);
    }
}

#[test]
fn sites_match_across_builds_and_a_saving_hides_nothing() {
    let lab = Lab::new();
    let (parse, render) = (["xmalloc", "parse", "main"], ["xmalloc", "render", "app+0x10", "main"]);
    keep(&lab, "old.txt", &[(5000, &parse), (5000, &render), (10, &["log", "main"])]);
    let rebuilt: [(u64, &[&str]); 3] = [
        (20, &["log", "main"]),
        (5000, &["xcalloc", "draw", "app+0x48", "main"]),
        (5000, &["xmalloc", "parse_number", "parse", "main"]),
    ];
    keep(&lab, "rebuilt.txt", &rebuilt);
    assert_eq!(gate(&lab, "old.txt", "rebuilt.txt").1, [""; 0]);

    keep(&lab, "shifted.txt", &[(2000, &parse), (8000, &render), (10, &["log", "main"])]);
    let measures = ["allocated_bytes", "peak_live_bytes", "live_bytes_at_end"];
    assert_eq!(gate(&lab, "old.txt", "shifted.txt"), (1, measures.map(|it| format!("{it} render < main")).into()));

    keep(&lab, "added.txt", &[(2000, &parse), (5000, &render), (3000, &[AWKWARD[3], "main"])]);
    let shown = lab.run("diff old.txt added.txt --fail-above 10%");
    assert!(shown.code == 1 && shown.stdout.contains("say \"a,b\" next [2J < main"), "{shown:#?}");
}

#[test]
fn the_order_of_threads_is_no_regression_but_holding_longer_is() {
    let lab = Lab::new();
    let save = |name, order: &[(u32, bool)]| {
        let (mut text, mut held) = (Text::default(), Vec::new());
        for &(thread, allocates) in order {
            if allocates {
                held.push(text.alloc(thread, 1000, &["work", ["main", "start_thread"][thread as usize]]));
            } else {
                text.line(&format!("barrier\nt{thread} free o{}", held.pop().unwrap()));
            }
        }
        text.save(&lab, name);
    };
    save("alone.txt", &[(0, true), (0, false), (0, true), (0, false)]);
    save("in-turn.txt", &[(0, true), (0, false), (1, true), (1, false)]);
    save("at-once.txt", &[(0, true), (1, true), (1, false), (0, false)]);
    save("keeps-up.txt", &[(0, true), (1, false), (0, true), (1, false)]);
    save("runs-ahead.txt", &[(0, true), (0, true), (1, false), (1, false)]);
    save("holds.txt", &[(0, true), (0, true), (0, false), (0, false)]);
    for (old, new) in [("alone", "at-once"), ("in-turn", "at-once"), ("in-turn", "alone"), ("keeps-up", "runs-ahead")] {
        assert_eq!(gate(&lab, &format!("{old}.txt"), &format!("{new}.txt")), (0, vec![]), "{old}, {new}");
    }
    assert_eq!(gate(&lab, "alone.txt", "holds.txt").1, ["peak_live_bytes total"]);
}

#[test]
fn an_incomplete_trace_never_passes() {
    let lab = Lab::new();
    let calls = "LMA-TRACE/1\nalloc o1 size=100\n";
    lab.write("whole.txt", format!("{calls}free o1\nfinish\n"));
    lab.write("cut.txt", calls);
    lab.write("stopped.txt", format!("{calls}finish time_limit\n"));
    lab.write("gap.txt", format!("{calls}free o1\ngap cause=static name=tool\nfinish\n"));
    lab.trace("empty.txt", "");
    for name in ["cut.txt", "stopped.txt", "gap.txt", "empty.txt"] {
        for (old, new) in [("whole.txt", name), (name, "whole.txt"), (name, name)] {
            assert_eq!(gate(&lab, old, new), (3, vec![]), "{old}, {new}");
        }
    }
    lab.write("worse.txt", format!("{calls}realloc o1 size=200\n"));
    assert_eq!(gate(&lab, "whole.txt", "worse.txt").0, 1);
}

#[test]
fn recordings_of_a_thread_pool_differ_only_where_the_program_does() {
    let lab = Lab::new();
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/views/pool.c");
    assert_eq!(outcome(Command::new("cc").args([source, "-g", "-pthread", "-o"]).arg(lab.path("pool"))).code, 0);
    let runs = [("all", 9000, 9000), ("sampled", 9000, 9000), ("sampled", 9000, 9000), ("sampled", 3000, 15000)];
    for (index, (stacks, parse, render)) in runs.into_iter().enumerate() {
        assert_eq!(lab.run(&format!("record --stacks {stacks} -o {index}.lmat -- ./pool {parse} {render}")).code, 0);
    }
    for (old, new) in [(0, 1), (1, 0), (1, 2), (2, 1)] {
        assert_eq!(gate(&lab, &format!("{old}.lmat"), &format!("{new}.lmat")), (0, vec![]));
    }
    let (code, found) = gate(&lab, "1.lmat", "3.lmat");
    assert!(code == 1 && found.iter().all(|it| it.starts_with("allocated_bytes render < work")), "{found:?}");
}
