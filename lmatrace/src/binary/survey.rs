//! A quick look ahead, so that a small file that holds too much is refused before a command has done any work on it.
//!
//! It only ever counts too little, and stops at the first damage: the reader sees to whatever gets past it.

use super::columns::code;
use super::{START_BYTES, frame};
use crate::room::{Held, Room};
use crate::{Error, Violation, limits};

/// How much of a file is looked at. The chunks of the longest trace fit in it, if they are as small as can be.
pub const SURVEYED_BYTES: u64 = 16 << 20;
/// Codes are counted some fifty times as fast as events are validated, and this many take well under a second.
const SURVEYED_CODES: usize = 1 << 30;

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
    if room.admit(Held::Objects, events).is_ok() {
        return Ok(events);
    }

    let (mut decompressor, mut codes) = (zstd::bulk::Decompressor::new()?, Vec::new());
    let (mut live, mut surveyed) = (0, 0);
    for [chunk, next] in frames.array_windows().filter(|[frame, _]| frame.kind == frame::CHUNK) {
        let is_wanted = next.events_before <= last_event && surveyed < SURVEYED_CODES;
        if !is_wanted || frame::unpack_column(&mut { chunk.body }, &mut decompressor, &mut codes).is_none() {
            break;
        }
        (live, surveyed) = (fewest_live(live, &codes), surveyed + codes.len());
        room.admit(Held::Objects, live).map_err(|violation| refuse(next.events_before, violation))?;
    }
    Ok(events)
}

/// How many objects are live after these codes at least, if so many were `before` them.
fn fewest_live(before: u64, codes: &[u8]) -> u64 {
    use code::*;
    // A process that ends may have held them all.
    let (before, codes) = memchr::memrchr(END, codes).map_or((before, codes), |end| (0, &codes[end..]));
    let count = |wanted: &[u8]| wanted.iter().map(|&code| memchr::memchr_iter(code, codes).count() as u64).sum::<u64>();
    (before + count(&[MALLOC, NEW, ALLOC, CALLOC, REALLOC_NULL, INHERIT, GRAPH]))
        .saturating_sub(count(&[FAILED, FREE, FREE_BATCH, ABUSE]))
}
