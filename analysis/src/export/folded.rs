//! Folded stacks, as flamegraph.pl, inferno and speedscope read them: `main;load;parse 4096`.

use std::collections::BTreeMap;
use std::io::{self, Write};

use crate::by_site::BySite;
use crate::functions::printable;

/// The figure that gives a stack its width.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum Weight {
    #[default]
    Peak,
    End,
    Allocated,
    Allocations,
}

pub fn write(by_site: &BySite, weight: Weight, mut out: impl Write) -> io::Result<()> {
    let names: Vec<_> = by_site.frames.iter().map(|frame| name(&frame.function)).collect();
    let mut stacks = BTreeMap::<Vec<&str>, f64>::new();
    for site in &by_site.sites {
        let figure = match weight {
            Weight::Peak => site.usage.at_peak.bytes,
            Weight::End => site.usage.at_end.bytes,
            Weight::Allocated => site.usage.allocated.bytes,
            Weight::Allocations => site.usage.allocated.blocks,
        };
        if figure > 0.0 {
            let stack = site.stack.iter().rev().map(|&frame| names[frame as usize].as_str());
            *stacks.entry(stack.collect()).or_default() += figure;
        }
    }
    stacks.iter().try_for_each(|(stack, figure)| writeln!(out, "{} {figure:.0}", stack.join(";")))
}

/// The format has no escapes. A semicolon would start a frame, `#` a comment, and a number at the end a second column.
fn name(function: &str) -> String {
    let name = printable(function).trim().replace(';', ":");
    match name.rsplit_once(' ') {
        Some((_, last)) if last.bytes().all(|it| it.is_ascii_digit() || it == b'.') => format!("[{name}]"),
        _ if name.is_empty() || name.starts_with('#') => format!("[{name}]"),
        _ => name,
    }
}
