//! One side of a diff, and how much of it is chance.

use foldhash::HashMap;
use lmatrace::{Checked, Ending, Error, Op, Origin, ProcessId, Reader, Summary, ThreadId};

use super::measure::Measure;
use crate::by_site::{BySite, Observer};
use crate::profile::Profile;

pub struct Recording {
    pub(super) by_site: BySite,
    /// The sum and the largest of the threads' own peaks.
    thread_peaks: [f64; 2],
}

/// Follows each thread's bytes allocated less its bytes freed, which do not depend on when the others run.
#[derive(Default)]
struct Balances {
    live_bytes: f64,
    /// The thread of the latest event, kept out of the map to save a lookup.
    current: ((ProcessId, ThreadId), Balance),
    others: HashMap<(ProcessId, ThreadId), Balance>,
}

#[derive(Clone, Copy, Default)]
struct Balance {
    now: f64,
    peak: f64,
}

impl Observer for Balances {
    #[inline]
    fn event(&mut self, Checked { event, .. }: &Checked, profile: &Profile) {
        let growth = profile.live_bytes() - std::mem::replace(&mut self.live_bytes, profile.live_bytes());
        if growth == 0.0 || matches!(event.op, Op::End) {
            return;
        }
        let thread = (event.process, event.thread);
        if thread != self.current.0 {
            self.others.insert(self.current.0, self.current.1);
            self.current = (thread, self.others.remove(&thread).unwrap_or_default());
        }
        let balance = &mut self.current.1;
        balance.now += growth;
        balance.peak = balance.peak.max(balance.now);
    }
}

impl Recording {
    pub fn read(trace: Reader<'_>) -> Result<Self, Error> {
        let mut balances = Balances::default();
        let by_site = BySite::read(trace, &mut balances)?;
        let peaks = balances.others.values().chain([&balances.current.1]).map(|balance| balance.peak);
        Ok(Self { by_site, thread_peaks: [peaks.clone().sum(), peaks.fold(0.0, f64::max)] })
    }

    pub fn summary(&self) -> &Summary {
        &self.by_site.summary
    }

    pub(super) fn total(&self, measure: Measure) -> f64 {
        measure.of(&self.by_site.total)
    }

    /// Why it does not show all that the program did.
    pub(super) fn lack(&self) -> Option<&'static str> {
        let summary = self.summary();
        match summary.ending {
            Ending::CutShort => Some("is cut short"),
            Ending::TimeLimit | Ending::SizeLimit => {
                Some("stops before its program did, after an unknown share of the work")
            }
            Ending::Complete if !summary.complete => Some("lacks some of the program's calls"),
            Ending::Complete => (summary.calls == 0).then_some("has no allocator calls"),
        }
    }

    /// What two runs differ by through their paths, their environment and the C library's caches. Threads also leave
    /// behind whatever they were working on.
    pub(super) fn noise(&self, measure: Measure) -> f64 {
        if !matches!(self.by_site.origin, Origin::Recorded | Origin::Imported) {
            return 0.0;
        }
        let is_threaded = self.summary().processes.iter().any(|process| process.threads > 1);
        match (measure, is_threaded) {
            (Measure::Allocations, false) => 16.0,
            (Measure::Allocations, true) => 256.0,
            (_, false) => 4096.0,
            (Measure::LiveBytesAtEnd, true) => (self.total(Measure::PeakLiveBytes) / 100.0).max(65_536.0),
            (_, true) => 65_536.0,
        }
    }

    /// How much of a higher peak remains if the timing of the threads is left aside.
    ///
    /// A producer that runs ahead, or two threads that happen to overlap, leave the sum of the threads' own peaks as it
    /// was. The same tasks spread over more threads raise that sum, but neither the largest peak nor the bytes allocated.
    pub(super) fn peak_growth_in_any_schedule(&self, old: &Self) -> f64 {
        let [sum, largest] = [0, 1].map(|index| self.thread_peaks[index] - old.thread_peaks[index]);
        sum.min(largest.max(self.total(Measure::AllocatedBytes) - old.total(Measure::AllocatedBytes)))
    }
}
