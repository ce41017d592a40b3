//! `test`, `merge` and `verify`, as their users run them.

#[path = "../lab/mod.rs"]
mod lab;

mod against;
mod brevity;
mod corpus;
mod evidence;
mod files;
mod misuse;
mod shards;
mod slurm;
mod sources;
mod support;
mod topics;
mod verdicts;
