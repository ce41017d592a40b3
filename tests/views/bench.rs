use serde_json::{Value, json};

use crate::browser::Browser;
use crate::lab::Lab;

const QUICKLY: &str = "bench --time 1ms -a glibc";

#[test]
fn a_sweep_ranks_allocators_and_plots_their_scaling() {
    let lab = Lab::new();
    lab.write(
        "slow.c",
        "#include <stdlib.h>
         void *dut_malloc(size_t size) { for (volatile int i = 0; i < 300; i++); return malloc(size + 4000); }
         void dut_free(void *block) { free(block); }",
    );
    lab.write("slow.toml", "name = '<b>slow'\nsources = ['slow.c']");
    let outcome = lab.run(&format!("{QUICKLY} -a slow.toml -w server --threads 2,1 --html bench.html --json"));
    let json = outcome.json();
    assert_eq!(json!([outcome.code, json["fastest"], json["leanest"]]), json!([0, ["glibc"], ["glibc"]]));
    let runs = json["workloads"].as_array().unwrap();
    let run = |it: &Value| json!([it["name"], it["threads"], it["workload"]["processes"][0]["threads"], it["fastest"]]);
    assert_eq!(
        runs.iter().map(run).collect::<Value>(),
        json!([["server", 1, 1, ["glibc"]], ["server", 2, 2, ["glibc"]]])
    );
    let glibc = &runs[0]["allocators"][0];
    let figures = [
        &glibc["calls_per_second"]["low"],
        &glibc["latency_ns"]["malloc"]["p99"],
        &glibc["latency_at_rate_ns"]["p99_9"],
    ];
    assert!(figures.iter().all(|it| it.as_f64() > Some(0.0)), "{glibc}");
    assert!(glibc["instructions"].is_null() || glibc["instructions"].as_u64() > Some(200_000));

    let Some(mut page) = Browser::open(&lab, "bench.html") else { return };
    assert_eq!(page.text("h1"), "Fastest: glibc. Leanest: glibc");
    assert_eq!(page.texts(".charts polyline title"), ["glibc", "<b>slow"]);
}

#[test]
fn page_faults_and_system_calls_are_the_allocator_s_own() {
    let lab = Lab::new();
    // glibc maps each block that is this large.
    let blocks =
        (1..=50).map(|it| format!("alloc o{it} size=200000;")).chain((1..=50).map(|it| format!("free o{it};")));
    lab.trace("mine.txt", &blocks.collect::<String>());
    let json = lab.run(&format!("{QUICKLY} mine.txt --json")).json();
    let (run, glibc) = (&json["workloads"][0], &json["workloads"][0]["allocators"][0]);
    assert_eq!(json!([json["workloads"].as_array().unwrap().len(), run["name"]]), json!([1, "mine.txt"]));
    assert!((2400..2600).contains(&glibc["page_faults"].as_u64().unwrap()), "{glibc}");
    assert!((100..105).contains(&glibc["system_calls"].as_u64().unwrap()), "{glibc}");
    assert!(glibc["latency_at_rate_ns"]["p99"].is_null(), "a hundred calls have no 99th percentile");
}

#[test]
fn a_broken_allocator_is_not_ranked_and_bad_input_runs_nothing() {
    let lab = Lab::new();
    lab.manifest("it.toml", "witness.c", "overlapping", "");
    let outcome = lab.run(&format!("{QUICKLY} -a it.toml -w large-blocks --threads 1"));
    assert!(outcome.code == 1 && outcome.stdout.contains("Only glibc was measured"), "{outcome:#?}");
    lab.trace("empty.txt", "");
    for words in ["--threads 0", "-w nonesuch", "absent.lmat", "empty.txt", "-a it.toml --html it.toml"] {
        assert_eq!(lab.run(&format!("{QUICKLY} {words}")).code, 2, "{words}");
    }
}
