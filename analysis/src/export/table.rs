//! CSV, with a row for each call site.

use std::io::{self, Write};

use crate::by_site::BySite;
use crate::profile::Usage;

type Column = (&'static str, fn(&Usage) -> f64);

const FIGURES: [Column; 9] = [
    ("allocations", |it| it.allocated.blocks),
    ("allocated_bytes", |it| it.allocated.bytes),
    ("blocks_at_peak", |it| it.at_peak.blocks),
    ("bytes_at_peak", |it| it.at_peak.bytes),
    ("blocks_at_end", |it| it.at_end.blocks),
    ("bytes_at_end", |it| it.at_end.bytes),
    ("short_lived_blocks", |it| it.short_lived.blocks),
    ("repeated_reallocs", |it| it.reallocated.blocks),
    ("repeated_realloc_bytes", |it| it.reallocated.bytes),
];

pub fn write(by_site: &BySite, mut out: impl Write) -> io::Result<()> {
    writeln!(out, "site,function,file,line,{},stack", FIGURES.map(|column| column.0).join(","))?;
    let mut sites: Vec<_> = by_site.sites.iter().collect();
    sites.sort_by(|one, other| other.usage.at_peak.bytes.total_cmp(&one.usage.at_peak.bytes));
    for site in sites {
        let frame = &by_site.frames[site.stack[0] as usize];
        let [id, line] = [site.id.map(u32::from), frame.line].map(|it| it.map(|it| it.to_string()).unwrap_or_default());
        let (function, file) = (text(&frame.function), text(frame.file.as_deref().unwrap_or("")));
        let figures = FIGURES.map(|(_, figure)| format!("{:.0}", figure(&site.usage))).join(",");
        let stack: Vec<_> = by_site.frames(site).map(|frame| frame.function.as_str()).collect();
        writeln!(out, "{id},{function},{file},{line},{figures},{}", text(&stack.join(" < ")))?;
    }
    Ok(())
}

/// A spreadsheet runs a cell that starts like a formula, even in quotes, unless an apostrophe comes first.
fn text(cell: &str) -> String {
    let is_formula = cell.trim_start().starts_with(['=', '+', '-', '@']);
    format!("\"{}{}\"", if is_formula { "'" } else { "" }, cell.replace('\0', " ").replace('"', "\"\""))
}
