//! Reduces a confirmed failure, and confirms the result.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use lma_minimizer::Rate;
use lma_replayer::{Finding, Kind, Options, Replayer, Signature};
use lmatrace::Trace;

use crate::cause::is_damage;
use crate::confirm::{LIGHT_BYTES, Reduced, SEARCH_MEMORY, confirm, is_racy, serial};
use crate::shrink::{Goal, shrink};
use crate::unroll::with_idle_time;

/// A leak can make an allocator ever slower, and its proof must not hold up the other findings.
const PROOF_TIME: Duration = Duration::from_secs(45);

/// A trace with more events than this shows little of its cause.
const LONG_EVENTS: usize = 2000;

pub fn is_long(trace: &Trace) -> bool {
    trace.events.len() > LONG_EVENTS
}

/// Gives `None` if the trace does not fail. `go_on` sees the best trace so far, and can end the reduction.
pub fn reduce(replayer: &Replayer, trace: &Trace, go_on: &(dyn Fn(&Trace) -> bool + Sync)) -> Option<Reduced> {
    let confirmed = confirm(replayer, trace, &[], |_| true)?;
    let steady =
        confirmed.is_flaky().then(|| without_race(replayer, trace, &[], &confirmed.finding.signature, |_| true));
    let confirmed = steady.flatten().unwrap_or(confirmed);
    let signature = &confirmed.finding.signature;
    let spelled_out = with_idle_time(replayer, trace, &[], signature)
        .and_then(|trace| confirm(replayer, &trace, &[], |finding| finding.signature == *signature));
    Some(spelled_out.unwrap_or(confirmed).reduce(replayer, go_on))
}

/// The failure of free-running threads with one event at a time, if there is one then. How a damaged heap fails can
/// depend on their order though the damage does not, so any damage that `is_wanted` stands for any other.
pub(crate) fn without_race(
    replayer: &Replayer,
    trace: &Trace,
    ignored: &[Signature],
    signature: &Signature,
    is_wanted: impl Fn(&Finding) -> bool,
) -> Option<Reduced> {
    let is_alike = |other: &Finding| {
        (other.signature == *signature || is_damage(signature.kind) && is_damage(other.kind)) && is_wanted(other)
    };
    let serial = is_racy(trace).then(|| serial(trace))?;
    // One run spares a race the ten of a confirmation.
    let options = Options { only_judges: true, is_quick: true, ..replayer.options().ignoring(ignored) };
    replayer.observe(&serial, &options).ok()?.verdict.finding.filter(is_alike)?;
    confirm(replayer, &serial, ignored, is_alike)
}

/// What became of a suspected leak.
pub enum Growth {
    Leak(Box<Reduced>),
    /// The heap of this trace grew by so many bytes, more than the contract's caches, and then stayed as it was.
    Bounded(Trace, u64),
}

/// Proves a leak that a quick run has suspected. That takes thousands of rounds, so they are first made short, for as
/// long as `go_on` says.
pub fn prove_leak(
    replayer: &Replayer,
    trace: &Trace,
    ignored: &[Signature],
    interrupt: &Arc<AtomicBool>,
    go_on: &(dyn Fn(&Trace) -> bool + Sync),
) -> Option<Growth> {
    let growth_of = |trace: &Trace, options: Options| {
        let verdict = replayer.ignoring(&[]).observe(trace, &options).ok()?.verdict;
        let Some(finding) = verdict.finding.filter(|finding| finding.kind == Kind::Leak) else {
            return verdict.bounded_growth_bytes.map(|bytes| Growth::Bounded(trace.clone(), bytes));
        };
        let (trace, rate, ignored) = (trace.clone(), Rate { failures: 1, runs: 1 }, ignored.to_vec());
        Some(Growth::Leak(Reduced { trace, finding, rate, ignored, timeout: options.timeout }.into()))
    };
    let mut options = Options { interrupt: Some(interrupt.clone()), ..replayer.options().ignoring(ignored) };
    // Proving a leak of large blocks can take more, and only one proof runs at a time.
    if options.memory == SEARCH_MEMORY {
        options.memory = Options::default().memory;
    }
    let shrunk = match growth_of(trace, Options { whole: LIGHT_BYTES, is_quick: true, ..options.clone() }) {
        Some(Growth::Leak(suspected)) => Some(shrink(&suspected, Goal::SameSignature, replayer, go_on)),
        _ => None,
    };
    // The reduction may have slid from a leak to a cache, so the whole trace is tried too.
    let mut bounded = None;
    for trace in shrunk.iter().filter(|shrunk| shrunk.events != trace.events).chain([trace]) {
        match growth_of(trace, Options { deadline: Some(Instant::now() + PROOF_TIME), ..options.clone() }) {
            leak @ Some(Growth::Leak(_)) => return leak,
            other => bounded = bounded.or(other),
        }
    }
    bounded
}

pub struct Reduction {
    /// With the signature that it had.
    pub reduced: Reduced,
    /// A shorter failure with another signature.
    pub changed: Option<Reduced>,
    pub is_cut_short: bool,
}

impl Reduced {
    /// A trace that `may_change` its signature does so if it is still long after a quarter of the time.
    pub(crate) fn reduce_within(
        self,
        time: Duration,
        replayer: &Replayer,
        may_change: &(dyn Fn(&Trace) -> bool + Sync),
        go_on: &(dyn Fn() -> bool + Sync),
    ) -> Reduction {
        let (start, is_cut_short) = (Instant::now(), AtomicBool::new(false));
        let is_in_time = || start.elapsed() < time && go_on();
        let is_stalled = |trace: &Trace| is_long(trace) && may_change(trace);
        let reduced = self.reduce(replayer, &|best| {
            let must_end = !is_in_time() || start.elapsed() > time / 4 && is_stalled(best);
            !is_cut_short.fetch_or(must_end, Relaxed) && !must_end
        });
        match is_stalled(&reduced.trace).then(|| reduced.with_any_damage(replayer, &is_in_time)).flatten() {
            Some(same) if same.finding.signature == reduced.finding.signature => {
                Reduction { reduced: same, changed: None, is_cut_short: true }
            }
            changed => Reduction { reduced, changed, is_cut_short: is_cut_short.into_inner() },
        }
    }

    fn reduce(self, replayer: &Replayer, go_on: &(dyn Fn(&Trace) -> bool + Sync)) -> Self {
        let best = shrink(&self, Goal::SameSignature, replayer, go_on);
        // Contents depend on ids, so even renumbering needs confirming.
        let mut renumbered = best.clone();
        renumbered.renumber();
        let mut choices = vec![(&renumbered, &[][..]), (&renumbered, &self.ignored), (&best, &self.ignored)];
        choices.dedup();
        let is_same = |finding: &Finding| finding.signature == self.finding.signature;
        choices
            .into_iter()
            .take_while(|&choice| choice != (&self.trace, &self.ignored))
            .find_map(|(trace, ignored)| confirm(replayer, trace, ignored, is_same))
            .unwrap_or(self.clone())
    }

    /// In a long history, most edits change how the damage to the heap shows. This takes any way, until the trace is no
    /// longer long. The result may thus have another signature, and even another cause.
    fn with_any_damage(&self, replayer: &Replayer, go_on: &(dyn Fn() -> bool + Sync)) -> Option<Self> {
        let best = shrink(self, Goal::AnyDamage, replayer, &|best| is_long(best) && go_on());
        let best = Some(best).filter(|best| best.events.len() < self.trace.events.len())?;
        confirm(replayer, &best, &self.ignored, |finding| Goal::AnyDamage.is_met(&self.finding, finding))
    }
}
