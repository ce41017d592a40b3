//! What the kernel and the processor count while the workers play, less what they count for the empty adapter.

use lmatrace::{Checked, Error, Reader};
use perf_event::events::Hardware;
use perf_event::{Builder, Counter};

use super::benchmark::Benchmark;
use super::pace::Marks;
use super::round::{Meter, Pause};
use crate::host::supervisor::Supervisor;
use crate::protocol::timing::TimedCalls;

const HARDWARE: [Hardware; 4] =
    [Hardware::INSTRUCTIONS, Hardware::CPU_CYCLES, Hardware::CACHE_MISSES, Hardware::BRANCH_MISSES];

/// `None` for what this machine does not count. The processor counts only outside the kernel.
#[derive(Clone, Copy, Debug, Default, serde::Serialize)]
pub struct Counts {
    pub page_faults: Option<u64>,
    /// Of `mmap`, `munmap`, `mremap`, `madvise`, `mprotect` and `brk`.
    pub system_calls: Option<u64>,
    pub instructions: Option<u64>,
    pub cycles: Option<u64>,
    pub cache_misses: Option<u64>,
    pub branch_misses: Option<u64>,
}

/// In the order of the fields of [`Counts`].
type Figures = [Option<f64>; 2 + HARDWARE.len()];

impl Benchmark {
    /// Takes two passes, since counting system calls would disturb the other figures.
    pub fn counts<'a>(&mut self, open: impl Fn() -> Result<Reader<'a>, Error>) -> Result<Vec<Counts>, Error> {
        let mut pass = |counts_system_calls| {
            let meter = CountMeter { counts_system_calls, totals: vec![[Some(0.0); _]; self.subjects()] };
            self.run(open()?, &Marks::default(), meter).map(|meter| meter.totals)
        };
        let (mut totals, intercepted) = (pass(false)?, pass(true)?);
        totals.iter_mut().zip(intercepted).for_each(|(figures, intercepted)| figures[1] = intercepted[1]);
        let beyond_empty = |figures: &Figures| {
            let [page_faults, system_calls, instructions, cycles, cache_misses, branch_misses] =
                std::array::from_fn(|index| Some((figures[index]? - totals[0][index]?).round() as u64));
            Counts { page_faults, system_calls, instructions, cycles, cache_misses, branch_misses }
        };
        Ok(totals.iter().map(beyond_empty).collect())
    }
}

struct CountMeter {
    counts_system_calls: bool,
    totals: Vec<Figures>,
}

/// A worker's counters, and its figures before its first call.
struct Watch {
    counters: [Option<Counter>; HARDWARE.len()],
    start: Figures,
}

impl Watch {
    fn new(worker: &Supervisor) -> Self {
        let open = |event| {
            let mut builder = Builder::new().observe_pid(worker.process()?.pid).kind(event);
            builder.inherit(true);
            builder.build().and_then(|mut counter| counter.enable().map(|()| counter)).ok()
        };
        let mut watch = Self { counters: HARDWARE.map(open), start: [Some(0.0); _] };
        watch.start[..2].copy_from_slice(&Self::of_kernel(worker));
        watch
    }

    fn of_kernel(worker: &Supervisor) -> [Option<f64>; 2] {
        // A sandbox that does not count faults shows none.
        let faults =
            worker.process().and_then(|it| it.stat().ok()).map(|it| it.minflt + it.majflt).filter(|&it| it > 0);
        [faults, worker.tally.system_calls].map(|count| count.map(|it| it as f64))
    }

    fn read(&mut self, worker: &Supervisor) -> Figures {
        let mut figures: Figures = [None; _];
        figures[..2].copy_from_slice(&Self::of_kernel(worker));
        for (counter, figure) in self.counters.iter_mut().zip(&mut figures[2..]) {
            // A processor with too few counters takes turns among the events.
            let reading =
                counter.as_mut().and_then(|it| it.read_count_and_time().ok()).filter(|it| it.time_running > 0);
            *figure = reading.map(|it| it.count as f64 * it.time_enabled as f64 / it.time_running as f64);
        }
        std::array::from_fn(|index| Some(figures[index]? - self.start[index]?))
    }
}

impl Meter for CountMeter {
    /// Each subject with its watch, from before the process's first event on.
    type State = Option<Vec<(usize, Watch)>>;

    /// It takes no times, but workers that play together would share the processor's caches.
    fn timed_calls(&self) -> Option<TimedCalls> {
        Some(TimedCalls::None)
    }

    fn counts_system_calls(&self) -> bool {
        self.counts_system_calls
    }

    fn is_due(&mut self, watches: &mut Self::State, _: &Checked) -> bool {
        watches.is_none()
    }

    fn read(&mut self, watches: &mut Self::State, pause: &mut Pause<'_>) {
        let watches =
            watches.get_or_insert_with(|| pause.subjects().map(|(it, worker)| (it, Watch::new(worker))).collect());
        for (subject, watch) in watches.iter_mut().filter(|_| pause.is_last) {
            let figures = pause.worker(*subject).map_or([None; _], |worker| watch.read(worker));
            for (total, figure) in self.totals[*subject].iter_mut().zip(figures) {
                *total = total.zip(figure).map(|(total, figure)| total + figure * pause.weight);
            }
        }
    }
}
