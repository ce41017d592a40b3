//! Tries what might help, each in a replay of its own.

use std::path::Path;

use lma_replayer::candidate::{Arg, Role};
use lma_replayer::measure::{Benchmark, Extent, Footprint, MemoryPlan};
use lma_replayer::{Candidate, Options};
use lmatrace::{Error, Reader};

use super::result::{Cause, Focus, Parts, Remedy, Site};
use super::sites::Culprits;
use crate::extent;
use crate::units::bytes;

/// A remedy is worth naming if it saves both this share and this many bytes.
const WORTHWHILE_SHARE: f64 = 0.15;
const WORTHWHILE_BYTES: u64 = 1 << 20;
/// Blocks pin the cache only if they are few: at most this share of the resident bytes.
const FEW: f64 = 0.05;
/// A site makes long-lived blocks if this share of them is still live.
const MOST_STAY: f64 = 0.8;
/// A longer trace is replayed again only where the first replay cannot tell what would happen.
const LONG_TRACE_CALLS: u64 = 20_000_000;

fn saves(before: u64, after: u64) -> bool {
    let saved = before.saturating_sub(after);
    saved >= WORTHWHILE_BYTES && saved as f64 >= before as f64 * WORTHWHILE_SHARE
}

pub struct Trials<'a> {
    pub trace: &'a Path,
    pub candidate: &'a Candidate,
    pub others: &'a [Candidate],
    pub options: &'a Options,
    pub extent: &'a Extent,
    pub plan: MemoryPlan,
    pub focus: Focus,
    pub cause: Cause,
    /// At the focus.
    pub parts: Parts,
    pub progress: &'a (dyn Fn(&str) + Sync),
}

impl Trials<'_> {
    fn helps(&self, resident: u64) -> bool {
        saves(self.parts.resident_bytes, resident)
    }

    fn remedy(&self, action: String, resident: u64) -> Option<Remedy> {
        let moment = if self.focus == Focus::Peak { "peaks at" } else { "ends with" };
        let (before, after) = (bytes(self.parts.resident_bytes as f64), bytes(resident as f64));
        let text = format!("{action}: the replay then {moment} {after}, not {before}.");
        self.helps(resident).then_some(Remedy { text, resident_bytes: Some(resident) })
    }

    fn at_focus(&self, footprint: &Footprint) -> Option<u64> {
        match self.focus {
            Focus::Peak => footprint.timeline.iter().map(|reading| reading.rss_bytes).max(),
            Focus::End => footprint.end_rss_bytes,
        }
    }

    /// A footprint for each candidate that ran to the end.
    fn replay(&self, candidates: &[Candidate], extent: Extent) -> Result<Vec<Option<Footprint>>, Error> {
        let mut benchmark = Benchmark::new(candidates, self.options, extent);
        let footprints = benchmark.memory(Reader::open(self.trace)?, self.plan)?.into_iter().enumerate().skip(1);
        Ok(footprints.map(|(subject, it)| benchmark.failure(subject).is_none().then_some(it)).collect())
    }

    /// The call that asks the allocator to give memory back, as C would spell it.
    fn maintain(&self) -> Option<String> {
        let function = self.candidate.interface.get(Role::Maintain)?;
        let spell = |arg: &Arg| match arg {
            Arg::Number(number) => number.to_string(),
            Arg::Text { text } => format!("{text:?}"),
            _ => "…".into(),
        };
        let args: Vec<_> = function.args.iter().map(spell).collect();
        Some(function.slot.map_or(format!("{}({})", function.name, args.join(", ")), |_| "its `maintain`".into()))
    }

    /// `resident` is what the first replay had after that call at its end.
    pub fn give_back(&self, resident: Option<u64>) -> Option<Remedy> {
        let action = format!("Call {} once the memory has been freed", self.maintain()?);
        self.remedy(action, resident.filter(|_| self.focus == Focus::End)?)
    }

    /// Replays the trace without the blocks that the culprits hold at the focus. `births` is `None` if the trace does
    /// not tell which those are.
    pub fn without(&self, culprits: &Culprits, site: &Site, births: Option<Vec<u64>>) -> Result<Option<Remedy>, Error> {
        let (these, is_pinning) = (if site.frames.is_empty() { "the" } else { "the blocks of" }, self.is_about_pages());
        let (name, live) = (site.place(), culprits.live_bytes as u64);
        let action = match self.cause {
            Cause::Leak => format!("Free {these} {name}, or put a bound on them"),
            Cause::Live => format!("Make {these} {name} fewer or smaller, at best none"),
            // A pool would get the freed ones too, and have the same holes.
            _ if site.frames.is_empty() || culprits.blocks < culprits.allocated_blocks * MOST_STAY => {
                format!("Of {these} {name}, move those that stay together, as a defragmenter does")
            }
            _ => format!("Take {these} {name} from a pool of their own"),
        };
        let is_few = culprits.live_bytes <= self.parts.resident_bytes as f64 * FEW;
        let at_stake = if is_pinning { culprits.stranded_bytes as u64 + self.parts.cached_bytes } else { live };
        if self.cause == Cause::Cache && !is_few || !self.helps(self.parts.resident_bytes.saturating_sub(at_stake)) {
            return Ok(None);
        }
        let Some(mut births) = births.filter(|_| is_pinning || self.plan.calls <= LONG_TRACE_CALLS) else {
            let held = bytes(culprits.live_bytes + culprits.stranded_bytes);
            let text = format!("{action}: in the replay they hold {held} of pages.");
            return Ok((self.cause != Cause::Cache).then_some(Remedy { text, resident_bytes: None }));
        };
        (self.progress)(&format!("replaying without {name}"));
        let mut extent = self.extent.clone();
        let omitted = extent.omitted.entry(self.plan.process).or_default();
        births.extend(omitted.iter());
        births.sort_unstable();
        *omitted = births.into();
        let Some(Some(footprint)) = self.replay(std::slice::from_ref(self.candidate), extent)?.pop() else {
            return Ok(None);
        };
        let pooled = if is_pinning { live } else { 0 };
        let alone = self.at_focus(&footprint).and_then(|resident| self.remedy(action.clone(), resident + pooled));
        // Their pages are then free, but the allocator may keep them.
        let with_call = || {
            let action = format!("{action}, and call {} when the rest has been freed", self.maintain()?);
            let resident =
                footprint.after_maintain.filter(|_| self.cause == Cause::Fragmentation && self.focus == Focus::End);
            self.remedy(action, resident? + pooled)
        };
        let figure = |remedy: &Option<Remedy>| remedy.as_ref().and_then(|it| it.resident_bytes).unwrap_or(u64::MAX);
        let with_call = Some(with_call()).filter(|it| saves(figure(&alone), figure(it))).flatten();
        Ok(with_call.or(alone))
    }

    fn is_about_pages(&self) -> bool {
        matches!(self.cause, Cause::Fragmentation | Cause::Cache)
    }

    /// The leanest of the other allocators, and where to look further.
    pub fn other_allocators(&self) -> Result<Vec<Remedy>, Error> {
        // Every allocator has some overhead, so another can save only a part of this one's.
        if !self.helps(self.parts.live_bytes.midpoint(self.parts.resident_bytes)) {
            return Ok(Vec::new());
        }
        let others = if self.plan.calls <= LONG_TRACE_CALLS { self.others } else { &[] };
        let mut tried = Vec::new();
        for group in others
            .chunks(extent::workers_that_fit(self.parts.resident_bytes.max(self.plan.peak_live_bytes), self.options))
        {
            (self.progress)("replaying on other allocators");
            let footprints = self.replay(group, self.extent.clone())?.into_iter().zip(group);
            tried.extend(footprints.filter_map(|(footprint, other)| Some((self.at_focus(&footprint?)?, &other.name))));
        }
        let best = tried.into_iter().min();
        let switch = best.and_then(|(resident, name)| self.remedy(format!("Run it on {name}"), resident));
        let text = match (&switch, self.cause) {
            (Some(_), _) => Some("`lma-lab compare` checks the other allocator and its speed on the real program."),
            (None, Cause::Cache) => Some("`lma-lab tune --for memory` looks for settings that give it back sooner."),
            _ if others.len() < self.others.len() => Some("`lma-lab compare` tries the other allocators."),
            _ => None,
        };
        Ok(switch.into_iter().chain(text.map(|text| Remedy { text: text.into(), resident_bytes: None })).collect())
    }
}
