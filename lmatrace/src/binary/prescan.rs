//! A quick look ahead, so that a small file that holds too much is refused before a command has done any work on it.
//!
//! It refuses only what the reader would refuse later. The reader still checks every limit itself.

use super::columns::code;
use super::{START_BYTES, frame};
use crate::Error;
use crate::budget::{Budget, Resource};

/// How much of a file is looked at. That is enough for the longest allowed trace, if it compresses as well as possible.
pub const PRESCAN_BYTES: u64 = 16 << 20;
/// Opcodes are counted some fifty times as fast as events are validated, and this many take well under a second.
const PRESCAN_CODES: usize = 1 << 30;
/// The most events that are validated ahead. That many are enough to fill a few hundred megabytes.
const TRIAL_EVENTS: u64 = 1 << 25;

/// Takes the start of a file that will be read up to `last_event`. Gives the number of events that it has at least, and
/// how many of them must be validated to tell whether they fit in memory.
pub fn prescan(start: &[u8], last_event: u64) -> Result<(u64, u64), Error> {
    let mut rest = start.get(START_BYTES..).unwrap_or_default();
    let frames: Vec<_> = std::iter::from_fn(|| frame::read(&mut rest, 0, 0).ok().flatten()).collect();
    let events = frames.last().map_or(0, |frame| frame.events_before).min(last_event);
    let refuse = |event, exceeded| Error::Limit(format!("by event {event}: {exceeded}"));
    let budget = Budget::default();
    budget.check(Resource::Events, events).map_err(|exceeded| refuse(events, exceeded))?;
    let fits = |objects, pairs| {
        budget.check(Resource::LiveObjects, objects).and(budget.check(Resource::ThreadPairs, pairs)).is_ok()
    };
    if fits(events, events) {
        return Ok((events, 0));
    }

    let (mut decompressor, mut codes) = (zstd::bulk::Decompressor::new()?, Vec::new());
    let (mut counts, mut may_not_fit) = (Counts::default(), false);
    for [chunk, next] in frames.array_windows().filter(|[frame, _]| frame.kind == frame::CHUNK) {
        let is_wanted = next.events_before <= last_event && counts.codes < PRESCAN_CODES;
        if !is_wanted || frame::unpack_column(&mut &chunk.body[..], &mut decompressor, &mut codes).is_none() {
            break;
        }
        counts.add(&codes);
        budget
            .check(Resource::LiveObjects, counts.surely_live)
            .map_err(|exceeded| refuse(next.events_before, exceeded))?;
        may_not_fit |= chunk.events_before < TRIAL_EVENTS && !fits(counts.unfreed, counts.edges);
    }
    Ok((events, if may_not_fit { TRIAL_EVENTS.min(last_event) } else { 0 }))
}

/// What the column of opcodes tells without the other columns.
#[derive(Default)]
struct Counts {
    codes: usize,
    edges: u64,
    /// Objects created less objects freed.
    unfreed: u64,
    /// The same since the latest end of a process, which may have taken all earlier objects with it.
    surely_live: u64,
}

impl Counts {
    fn add(&mut self, codes: &[u8]) {
        let growth = net_growth(codes);
        self.codes += codes.len();
        self.edges += count(codes, &[code::AFTER]) as u64;
        self.unfreed = self.unfreed.saturating_add_signed(growth);
        self.surely_live = match memchr::memrchr(code::END, codes) {
            Some(end) => net_growth(&codes[end..]).max(0) as u64,
            None => self.surely_live.saturating_add_signed(growth),
        };
    }
}

/// Objects created less objects freed. Each failed `realloc` of a block makes it one too low.
fn net_growth(codes: &[u8]) -> i64 {
    use crate::Verb;
    use code::*;
    count(codes, &[MALLOC, NEW, ALLOC, CALLOC, REALLOC_NULL, INHERIT, GRAPH, CALL + Verb::Alloc as u8])
        - count(codes, &[FAILED, FREE, FREE_BATCH, ABUSE, CALL + Verb::Free as u8])
}

fn count(codes: &[u8], wanted: &[u8]) -> i64 {
    wanted.iter().map(|&code| memchr::memchr_iter(code, codes).count() as i64).sum()
}
