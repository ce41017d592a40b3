//! An explanation as text for the terminal.

use std::collections::BTreeMap;

use lma_analysis::explain::{Explanation, Focus, Parts, Point, Site};
use lma_analysis::printable;
use lma_analysis::profile::{Amount, SHORT_LIFE};
use lma_analysis::units::{bytes, count, seconds};

use crate::terminal;

const COLUMNS: usize = 40;
const BARS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
const MOST_FRAMES: usize = 8;
const MOST_SITES: usize = 5;
/// A site that holds less than this share of the peak is left to the report.
const LEAST_SHARE: f64 = 0.002;
const LONGEST_NAME: usize = 70;
/// Fewer short-lived blocks or repeated reallocations than this cost nothing worth a table.
const FEWEST_CALLS: f64 = 1000.0;

type Part = fn(&Parts) -> u64;

const PARTS: [(&str, Part); 5] = [
    ("live", |it| it.live_bytes),
    ("rounding", |it| it.rounding_bytes),
    ("stranded", |it| it.stranded_bytes),
    ("cached", |it| it.cached_bytes),
    ("resident", |it| it.resident_bytes),
];

pub fn all(explanation: &Explanation) -> String {
    let Explanation { headline, reasons, remedies, caveats, .. } = explanation;
    let mut sections = vec![std::iter::once(headline).chain(reasons).cloned().collect::<Vec<_>>().join("\n")];
    let moment = if explanation.focus == Focus::Peak { &explanation.peak } else { &explanation.end };
    sections.extend(moment.culprit.as_ref().map(stack));
    sections.push(parts(explanation));
    if !remedies.is_empty() {
        sections.push(remedies.iter().fold("What would help".into(), |text, it| format!("{text}\n- {}", it.text)));
    }
    sections.extend(site_tables(explanation).into_iter().flatten());
    sections.extend(caveats.iter().map(|caveat| format!("Caveat: {caveat}")));
    sections.join("\n\n")
}

fn shortened(name: &str) -> String {
    let mut short: String = printable(name).chars().take(LONGEST_NAME).collect();
    short.extend((name.chars().count() > LONGEST_NAME).then_some('…'));
    short
}

fn stack(site: &Site) -> String {
    // The libraries' frames above the one that is named say little.
    let named = site.frames.iter().position(|frame| Some(&**frame) == site.named_frame()).unwrap_or(0);
    let frames = site.frames.iter().skip(named.saturating_sub(1)).take(MOST_FRAMES);
    let line = |frame: &std::sync::Arc<lmatrace::StackFrame>| {
        let place = frame.file.as_deref().map(printable).zip(frame.line).map(|(file, line)| format!("  {file}:{line}"));
        format!("    {}{}", shortened(&frame.function), place.unwrap_or_default())
    };
    frames.map(line).collect::<Vec<_>>().join("\n")
}

fn parts(Explanation { allocator, peak, end, timeline, .. }: &Explanation) -> String {
    let place = |point: &Point| point.time_ns.unwrap_or(point.calls) as f64;
    let highest = timeline.iter().map(|point| point.parts.resident_bytes).max().unwrap_or(0).max(1) as f64;
    let course = |part: Part| {
        let bar = |column: usize| {
            let until = place(&end.point) * (column + 1) as f64 / COLUMNS as f64;
            let point = timeline[..timeline.partition_point(|point| place(point) <= until)].last();
            BARS[point.map_or(0, |point| (part(&point.parts) as f64 / highest * 8.0).round() as usize)]
        };
        (0..COLUMNS).map(bar).collect::<String>()
    };
    let row = |(name, part): (&str, Part)| {
        let size = |point: &Point| bytes(part(&point.parts) as f64);
        vec![name.into(), course(part), size(&peak.point), size(&end.point)]
    };
    let length =
        end.point.time_ns.map_or(format!("{} calls", count(end.point.calls as f64)), |ns| seconds(ns as f64 / 1e9));
    terminal::table(&[allocator, &format!("over {length}"), "peak", "end"], 2, PARTS.map(row))
}

/// The labels that come first by `rank`, if that reaches `least`, with the sums of their two figures.
/// Stacks with one label are one row.
fn top(
    sites: &[Site],
    figures: impl Fn(&Site) -> [f64; 2],
    rank: fn([f64; 2]) -> f64,
    least: f64,
) -> Vec<(String, [f64; 2])> {
    let mut sums = BTreeMap::<String, [f64; 2]>::new();
    for (site, [first, second]) in sites.iter().map(|site| (site, figures(site))).filter(|it| rank(it.1) > 0.0) {
        let sum = sums.entry(label(site)).or_default();
        *sum = [sum[0] + first, sum[1] + second];
    }
    let mut rows: Vec<_> = sums.into_iter().filter(|row| rank(row.1) >= least).collect();
    rows.sort_by(|one, other| rank(other.1).total_cmp(&rank(one.1)));
    rows.truncate(MOST_SITES);
    rows
}

fn site_tables(Explanation { sites, focus, is_sampled, peak, .. }: &Explanation) -> [Option<String>; 3] {
    let table = |[title, first, second]: [&str; 3], unit: fn(f64) -> String, rows: Vec<(String, [f64; 2])>| {
        let title = if *is_sampled { format!("{title} (estimated)") } else { title.into() };
        let cells = rows.iter().map(|(label, figures)| vec![label.clone(), unit(figures[0]), bytes(figures[1])]);
        (!rows.is_empty()).then(|| terminal::table(&[&title, first, second], 1, cells))
    };
    let (title, held): (_, fn(&Site) -> [u64; 2]) = match focus {
        Focus::Peak => ("Held at the peak", |site| [site.peak_live_bytes, site.peak_stranded_bytes]),
        Focus::End => ("Held at the end", |site| [site.live_bytes, site.stranded_bytes]),
    };
    let least = (peak.point.parts.resident_bytes as f64 * LEAST_SHARE).max(1.0);
    let calls =
        |amount: fn(&Site) -> Amount| top(sites, |it| [amount(it).blocks, amount(it).bytes], |it| it[0], FEWEST_CALLS);
    [
        table(
            [title, "live", "stranded"],
            bytes,
            top(sites, |it| held(it).map(|it| it as f64), |it| it[0] + it[1], least),
        ),
        table([&format!("Freed within {SHORT_LIFE} calls"), "blocks", "bytes"], count, calls(|it| it.short_lived)),
        table(["Reallocated again and again", "calls", "bytes kept"], count, calls(|it| it.reallocated)),
    ]
}

/// With the caller, which tells apart the sites of one function.
fn label(site: &Site) -> String {
    let mut callers = site.frames.iter().skip_while(|frame| Some(&***frame) != site.named_frame());
    let caller = callers.find(|frame| printable(&frame.function) != site.name);
    shortened(&caller.map_or_else(|| site.place(), |caller| format!("{} < {}", site.place(), caller.function)))
}
