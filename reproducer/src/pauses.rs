//! The table that tells a C program where its paused calls stop, and when they go on.

use std::path::Path;

use lma_candidate::{Breakpoint, breakpoints};
use lmatrace::{At, Location, Point};

use crate::template::{Definition, define};

/// A line with more instructions than this has been inlined all over, and would fill the program.
const MOST_BREAKPOINTS: usize = 400;

pub struct Pause {
    pub places: Vec<At>,
    /// The step of the scenario in which the call begins, and those in which it goes on.
    pub steps: Vec<usize>,
}

fn location(place: &At) -> Option<Location> {
    match *place {
        At::Location(location) if location.kind != Point::StaleRead => Some(location),
        _ => None,
    }
}

/// What `templates/pauses.c` needs to know.
pub fn definitions(pauses: &[Pause], library: &Path) -> [Definition; 2] {
    let locations: Vec<_> = pauses.iter().flat_map(|pause| &pause.places).filter_map(location).collect();
    let mut found = (!locations.is_empty()).then(|| breakpoints(library, &locations)).flatten().into_iter().flatten();
    let mut sum = 0u64;
    let mut stop = |place: &At| {
        let known = location(place).and_then(|location| Some((location.nth, found.next()?)));
        let (nth, own) = known.filter(|it| it.1.len() <= MOST_BREAKPOINTS).unwrap_or((1, Vec::new()));
        sum = own.iter().fold(sum, |sum, it| sum.wrapping_mul(31).wrapping_add(it.code));
        let offsets: String = own.iter().map(|Breakpoint { offset, .. }| format!("{offset:#x}, ")).collect();
        format!("{{{nth}, (const uint32_t[]){{{offsets}0}}}}")
    };
    let row = |Pause { places, steps }: &Pause| {
        let resumes: String = steps[1..].iter().map(|step| format!("{}, ", step - steps[0])).collect();
        let stops: Vec<_> = places.iter().map(&mut stop).collect();
        format!(" \\\n    {{(const int[]){{{resumes}0}}, {{{}}}}},", stops.join(", "))
    };
    let rows: String = pauses.iter().map(row).collect();
    [define("PLANS", format!("#define PLANS{rows}")), define("CODE_SUM", format!("#define CODE_SUM {sum:#x}"))]
}
