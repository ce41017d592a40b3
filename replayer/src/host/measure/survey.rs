//! The pass that finds out where each live block lies, at every reading of a process's memory.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use lmatrace::{Checked, Reader, SiteId};
use procfs::process::Process;

use super::benchmark::Benchmark;
use super::memory::{Footprint, MemoryMeter, MemoryPlan, Reading, State};
use super::pace::Marks;
use super::round::{Meter, Pause};
use crate::protocol::batch::Action;
use crate::protocol::timing::SURVEYED_CELLS;

/// The subject that is surveyed: the first candidate.
const SUBJECT: usize = 1;

#[derive(Clone, Copy, Debug, Default)]
pub struct Block {
    pub address: u64,
    pub size: u64,
    /// The number of the event that created it.
    pub birth: u64,
    /// What the allocator says can be used beyond the size.
    pub slack: u32,
    /// That of its latest `realloc`, if it has had one.
    pub site: Option<SiteId>,
}

/// A candidate's heap while its worker stands still.
pub struct Survey<'a> {
    pub reading: Reading,
    /// What the real program had in anonymous resident memory, at its latest sample.
    pub recorded_bytes: Option<u64>,
    /// For its `pagemap`.
    pub worker: Process,
    cells: &'a [Block],
}

impl Survey<'_> {
    pub fn blocks(&self) -> impl Iterator<Item = &Block> + Clone {
        self.cells.iter().filter(|block| block.address != 0)
    }
}

impl Benchmark {
    /// Shows `look` the first candidate's heap at each reading. The extent has only the plan's process.
    pub fn survey(
        &mut self,
        trace: Reader<'_>,
        plan: MemoryPlan,
        look: impl FnMut(Survey<'_>),
    ) -> Result<Footprint, lmatrace::Error> {
        let (marks, memory) = (Marks::default(), MemoryMeter::new(self, plan));
        let surveyor = Surveyor { memory, marks: &marks, cells: Vec::new(), look };
        Ok(self.run(trace, &marks, surveyor)?.memory.footprints.swap_remove(SUBJECT))
    }
}

struct Surveyor<'a, F> {
    memory: MemoryMeter,
    marks: &'a Marks,
    cells: Vec<Block>,
    look: F,
}

impl<F: FnMut(Survey<'_>)> Surveyor<'_, F> {
    /// `None` if the worker has failed.
    fn survey(&mut self, pause: &mut Pause<'_>) -> Option<()> {
        for (cells, first) in self.cells.chunks_mut(SURVEYED_CELLS).zip((0..).step_by(SURVEYED_CELLS)) {
            pause.play(Action::Survey, first);
            let (answers, _) = pause.worker(SUBJECT)?.call_times().as_chunks::<2>();
            for (block, [address, usable]) in cells.iter_mut().zip(answers) {
                block.address = address.load(Relaxed);
                block.slack = usable.load(Relaxed).saturating_sub(block.size).min(u32::MAX.into()) as u32;
            }
        }
        let (reading, worker) = (self.memory.footprints[SUBJECT].timeline.pop()?, pause.worker(SUBJECT)?.process()?);
        (self.look)(Survey { reading, recorded_bytes: self.marks.anonymous_bytes.get(), worker, cells: &self.cells });
        Some(())
    }
}

impl<F: FnMut(Survey<'_>)> Meter for Surveyor<'_, F> {
    type State = State;

    fn longest_idle(&self) -> Duration {
        self.memory.longest_idle()
    }

    #[inline(always)]
    fn is_due(&mut self, state: &mut State, next: &Checked) -> bool {
        self.memory.is_due(state, next)
    }

    #[inline(always)]
    fn note_block(&mut self, Checked { event, number, .. }: &Checked, cell: u32) {
        if cell as usize >= self.cells.len() {
            self.cells.resize(cell as usize + 1, Block::default());
        }
        let block = &mut self.cells[cell as usize];
        (block.size, block.site) = (event.op.size().unwrap_or(0), self.marks.site.get());
        if event.op.creates() {
            block.birth = *number;
        }
    }

    fn read(&mut self, state: &mut State, pause: &mut Pause<'_>) {
        self.memory.take(state, pause);
        self.survey(pause);
        self.memory.after_end(state, pause);
    }
}
