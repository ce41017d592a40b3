//! An explanation as text for the terminal.

use lma_analysis::explain::{Explanation, Focus, Parts, Point, Site};
use lma_analysis::printable;
use lma_analysis::profile::SHORT_LIFE;
use lma_analysis::units::{bytes, count, seconds};

use crate::terminal;

const COLUMNS: usize = 40;
const BARS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
const MOST_FRAMES: usize = 8;
const MOST_SITES: usize = 5;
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

fn site_tables(Explanation { sites, focus, is_sampled, .. }: &Explanation) -> [Option<String>; 3] {
    let table =
        |title: &str, head: &[&str], weight: &dyn Fn(&Site) -> f64, least: f64, row: &dyn Fn(&Site) -> Vec<String>| {
            let mut top: Vec<_> = sites.iter().filter(|site| weight(site) >= least).collect();
            top.sort_by(|one, other| weight(other).total_cmp(&weight(one)));
            let rows = top.iter().take(MOST_SITES).map(|site| [vec![label(site)], row(site)].concat());
            let title = if *is_sampled { format!("{title} (estimated)") } else { title.into() };
            (!top.is_empty()).then(|| terminal::table(&[&[&*title], head].concat(), 1, rows))
        };
    let (title, held): (_, fn(&Site) -> [u64; 2]) = match focus {
        Focus::Peak => ("Held at the peak", |site| [site.peak_live_bytes, site.peak_stranded_bytes]),
        Focus::End => ("Held at the end", |site| [site.live_bytes, site.stranded_bytes]),
    };
    let in_all = |site: &Site| held(site).iter().sum::<u64>() as f64;
    let holding = |site: &Site| {
        let growth = if site.keeps_growing { "growing" } else { "" };
        held(site).map(|it| bytes(it as f64)).into_iter().chain([growth.into()]).collect()
    };
    let short_lived = |site: &Site| vec![count(site.short_lived.blocks), bytes(site.short_lived.bytes)];
    let reallocated = |site: &Site| vec![count(site.reallocated.blocks), bytes(site.reallocated.bytes)];
    [
        table(
            title,
            &["live", "stranded", ""],
            &in_all,
            (sites.first().map_or(0.0, in_all) / 100.0).max(1.0),
            &holding,
        ),
        table(
            &format!("Freed within {SHORT_LIFE} calls"),
            &["blocks", "bytes"],
            &|it| it.short_lived.blocks,
            FEWEST_CALLS,
            &short_lived,
        ),
        table(
            "Reallocated again and again",
            &["calls", "bytes kept"],
            &|it| it.reallocated.blocks,
            FEWEST_CALLS,
            &reallocated,
        ),
    ]
}

/// With the caller, which tells apart the sites of one function.
fn label(site: &Site) -> String {
    let mut callers = site.frames.iter().skip_while(|frame| Some(&***frame) != site.named_frame());
    let caller = callers.find(|frame| printable(&frame.function) != site.name);
    shortened(&caller.map_or_else(|| site.place(), |caller| format!("{} < {}", site.place(), caller.function)))
}
