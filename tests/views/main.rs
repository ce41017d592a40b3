//! The views of a trace: `diff`, `export`, `bench` and the reports.

mod bench;
mod browser;
mod diff;
mod export;
#[path = "../lab/mod.rs"]
mod lab;
mod report;
mod traces;
