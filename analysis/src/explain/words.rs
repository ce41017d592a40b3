//! Puts the answer into sentences.

use super::result::{Cause, Focus, Moment, Point, Site};
use super::sites::Culprits;
use crate::units::{bytes, count, seconds};

/// The replay is taken to follow the program while it is within this share of it, or within this many bytes.
const TOLERANCE: f64 = 0.15;
const TOLERANCE_BYTES: u64 = 8 << 20;
/// A heap that never reaches this is no problem, whatever its parts are.
const SMALL_BYTES: u64 = 4 << 20;

fn size(size: u64) -> String {
    bytes(size as f64)
}

/// Whether `more` lies above `less` by more than a replay and its program usually differ.
pub fn exceeds(more: u64, less: u64) -> bool {
    more > less + TOLERANCE_BYTES.max((more as f64 * TOLERANCE) as u64)
}

pub struct Answer<'a> {
    pub allocator: &'a str,
    pub focus: Focus,
    pub peak: &'a Moment,
    pub end: &'a Moment,
    pub timeline: &'a [Point],
    /// Those at the focus, with the first of their sites.
    pub culprits: Option<(&'a Culprits, &'a Site)>,
    /// Whether the replay ran on the program's own allocator.
    pub is_own: bool,
}

impl Answer<'_> {
    fn moment(&self) -> &Moment {
        if self.focus == Focus::Peak { self.peak } else { self.end }
    }

    /// The headline comes first.
    pub fn sentences(&self) -> Vec<String> {
        let (Moment { point, cause, .. }, allocator) = (self.moment(), self.allocator);
        let (parts, when) = (point.parts, if self.focus == Focus::Peak { "at the peak" } else { "at the end" });
        let of_all = format!("of the {} that are resident {when}", size(parts.resident_bytes));
        let mut sentences = vec![match cause {
            Cause::Leak => format!(
                "It looks like a leak: {} {of_all} are live blocks that keep growing.",
                size(point.growing_bytes)
            ),
            Cause::Live => format!("The program really uses its memory: {} {of_all} are live.", size(parts.live_bytes)),
            Cause::Fragmentation => format!(
                "It is fragmentation: {} {of_all} are free, but on pages that live blocks keep from being given back.",
                size(parts.stranded_bytes)
            ),
            Cause::Cache => format!(
                "It is the allocator: {allocator} keeps {} {of_all} with no live block on them.",
                size(parts.cached_bytes)
            ),
        }];
        sentences.extend(self.culprit());
        if parts.rounding_bytes * 5 > parts.resident_bytes {
            sentences.push(format!("{allocator} rounds the requests up by {}.", size(parts.rounding_bytes)));
        }
        let (end, peak) = (self.end.point.parts, self.peak.point.parts);
        if self.focus == Focus::Peak {
            sentences.push(format!(
                "At the end {} is resident, and {} of it live.",
                size(end.resident_bytes),
                size(end.live_bytes)
            ));
        } else if peak.live_bytes > 2 * end.live_bytes {
            let when = self
                .peak
                .point
                .time_ns
                .map_or("At the peak".into(), |ns| format!("After {}", seconds(ns as f64 / 1e9)));
            let holder = self.peak.culprit.as_ref().map(|site| format!(", most of all from {}", site.place()));
            sentences.push(format!("{when}, {} were live{}.", size(peak.live_bytes), holder.unwrap_or_default()));
        }
        if let Some(lead) = self.lead() {
            sentences.insert(0, lead);
        }
        sentences
    }

    /// What matters more than the parts of the heap.
    fn lead(&self) -> Option<String> {
        let heap = self.peak.point.parts.resident_bytes;
        let recorded = self.timeline.iter().filter_map(|point| point.recorded_bytes).max().unwrap_or(0);
        if self.is_own && recorded > 2 * heap + TOLERANCE_BYTES {
            let (recorded, heap) = (size(recorded), size(heap));
            return Some(format!(
                "Most of its memory is not from the calls that were recorded: they explain {heap} of the {recorded} that it had."
            ));
        }
        (heap < SMALL_BYTES).then(|| format!("The heap is small: it never has more than {} resident.", size(heap)))
    }

    fn culprit(&self) -> Option<String> {
        let (Moment { cause, point, .. }, (culprits, site)) = (self.moment(), self.culprits?);
        let (blocks, live) = (count(culprits.blocks), bytes(culprits.live_bytes));
        let who = match (site.frames.is_empty(), culprits.sites.len()) {
            (true, _) => format!("{blocks} {}", site.name),
            (false, 1) => format!("{blocks} blocks from {}", site.place()),
            (false, stacks) => format!("{blocks} blocks from {stacks} stacks through {}", site.place()),
        };
        Some(match cause {
            Cause::Leak => {
                let held = |point: &Point| {
                    let shares = point.shares.iter().filter(|share| culprits.sites.contains(&share.site));
                    shares.map(|share| f64::from(share.live_bytes)).sum::<f64>()
                };
                let rate = point.time_ns.and_then(|end| {
                    let middle = self.timeline.iter().rfind(|point| point.time_ns <= Some(end / 2))?;
                    let rate = (culprits.live_bytes - held(middle)) / ((end - middle.time_ns?).max(1) as f64 / 1e9);
                    Some(format!(", and grow by {} a second", bytes(rate)))
                });
                format!("{who} hold {live}{}.", rate.unwrap_or_default())
            }
            Cause::Live => format!("{who} hold the most: {live}."),
            Cause::Fragmentation => format!("{who} hold {live}, and strand {}.", bytes(culprits.stranded_bytes)),
            Cause::Cache => return None,
        })
    }

    /// Says where the replay and the real program disagree.
    pub fn disagreement(&self) -> Option<String> {
        let point = &self.moment().point;
        // A sample may miss a short peak, but none lies above it.
        let highest = self.timeline.iter().filter_map(|point| point.recorded_bytes).max();
        let recorded =
            if self.focus == Focus::Peak { highest } else { point.recorded_bytes }.filter(|_| self.is_own)?;
        let replayed = point.parts.resident_bytes;
        let cause = if exceeds(recorded, replayed) {
            "The rest is memory that it maps itself, its stacks and static data, or blocks from before the recording"
        } else if exceeds(replayed, recorded) {
            "It may leave blocks unused, give memory back by calls of its own, or set its allocator's options"
        } else {
            return None;
        };
        Some(format!(
            "the real process had {} of anonymous memory where the replay has {}. {cause}",
            size(recorded),
            size(replayed)
        ))
    }
}
