//! A quick look ahead, so that a small file that holds too much is refused before a command has done any work on it.
//!
//! It refuses nothing that a reader would take, and the reader sees to whatever gets past it.

use super::columns::code;
use super::{START_BYTES, frame};
use crate::room::{Held, Room};
use crate::{Error, Reader, Violation, limits};

/// How much of a file is looked at. The chunks of the longest trace fit in it, if they are as small as can be.
pub const SURVEYED_BYTES: u64 = 16 << 20;
/// Codes are counted some fifty times as fast as events are validated, and this many take well under a second.
const SURVEYED_CODES: usize = 1 << 30;
/// How many events are validated on trial. A few hundred megabytes are full before then.
const TRIAL_EVENTS: u64 = 1 << 25;

/// Takes the start of a file, and gives a number of events that it has at least, up to `last_event`.
pub fn survey(start: &[u8], last_event: u64) -> Result<u64, Error> {
    let mut rest = start.get(START_BYTES..).unwrap_or_default();
    let frames: Vec<_> = std::iter::from_fn(|| frame::split_off(&mut rest)).collect();
    let events = frames.last().map_or(0, |frame| frame.events_before).min(last_event);
    let refuse = |event, violation| Error::Limit(format!("by event {event}: {violation}"));
    if events > limits::EVENTS {
        return Err(refuse(events, Violation::TooManyEvents));
    }
    let room = Room::default();
    let fits = |objects, pairs| room.admit(Held::Objects, objects).and(room.admit(Held::Pairs, pairs)).is_ok();
    if fits(events, events) {
        return Ok(events);
    }

    let (mut decompressor, mut codes) = (zstd::bulk::Decompressor::new()?, Vec::new());
    let (mut counts, mut may_not_fit) = (Counts::default(), false);
    for [chunk, next] in frames.array_windows().filter(|[frame, _]| frame.kind == frame::CHUNK) {
        let is_wanted = next.events_before <= last_event && counts.codes < SURVEYED_CODES;
        if !is_wanted || frame::unpack_column(&mut { chunk.body }, &mut decompressor, &mut codes).is_none() {
            break;
        }
        counts.add(&codes);
        room.admit(Held::Objects, counts.surely_live).map_err(|violation| refuse(next.events_before, violation))?;
        may_not_fit |= chunk.events_before < TRIAL_EVENTS && !fits(counts.unfreed, counts.edges);
    }
    if may_not_fit {
        // Only the validator can tell, and alone it is several times as fast as a command that does more.
        Reader::new(start)?.events().take(TRIAL_EVENTS.min(last_event) as usize).try_for_each(|it| it.map(drop))?;
    }
    Ok(events)
}

/// What the codes alone tell.
#[derive(Default)]
struct Counts {
    codes: usize,
    edges: u64,
    unfreed: u64,
    /// Those of `unfreed` since the latest end of a process, which may have held all the others.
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

/// A failed `realloc` of a block makes it one too low.
fn net_growth(codes: &[u8]) -> i64 {
    use code::*;
    count(codes, &[MALLOC, NEW, ALLOC, CALLOC, REALLOC_NULL, INHERIT, GRAPH])
        - count(codes, &[FAILED, FREE, FREE_BATCH, ABUSE])
}

fn count(codes: &[u8], wanted: &[u8]) -> i64 {
    wanted.iter().map(|&code| memchr::memchr_iter(code, codes).count() as i64).sum()
}
