//! The views of a trace: `diff`, `export` and the report of `explain`.

mod diff;
mod export;
#[path = "../lab/mod.rs"]
mod lab;
mod traces;
