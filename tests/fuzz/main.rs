//! From `fuzz` to a regression. Searches end at their first findings, so their long time limits are never reached.

#[path = "../lab/mod.rs"]
mod lab;

mod corpus;
mod grouping;
mod minimize;
mod races;
mod resets;
mod search;

use lab::Lab;
use serde_json::{Value, json};

fn fuzz(lab: &Lab, options: &str) -> Value {
    let outcome = lab.run(&format!("fuzz --time 10m --seed 1 --jobs 1 --no-faults --json {options}"));
    assert_eq!((outcome.code, &outcome.json()["status"]), (1, &json!("FAIL")), "{outcome:#?}");
    outcome.json()
}

/// The kinds of stress round whose threads, if they have any, run freely.
const STRESS: &str = "stress,large_stress,threaded_stress,contended_stress";
