//! Waits, at the end of a trace, for the memory that the contract promises to give back.

use std::time::Duration;

use lma_candidate::Role;
use lma_oracle::release::{Release, STEPS};
use lma_sys::elf;
use lmatrace::Op;

use super::{Image, Session};
use crate::host::supervisor::Stop;
use crate::protocol::batch::LONGEST_SLEEP_MICROS;
use crate::{Kind, Status};

/// The longest step that is really waited for.
const LONGEST_REAL_STEP: Duration = Duration::from_secs(5);

impl Session<'_> {
    /// Is called at a snapshot. One before the first call is no baseline, since the allocator has yet to set itself up.
    pub(super) fn note_baseline(&mut self, image: &mut Image) -> Result<(), Stop> {
        let is_promised =
            self.build.candidate.contract.returns_memory_within.is_some() && self.watches(Kind::MemoryKept);
        if let Some(worker) = image.supervisor.as_mut().filter(|worker| is_promised && worker.tally.served > 0) {
            image.resident_at_snapshot = Some(worker.footprint()?.resident);
        }
        Ok(())
    }

    pub(super) fn await_release(&mut self, image: &mut Image) -> Result<(), Stop> {
        let (candidate, is_quick) = (&self.build.candidate, self.options.is_quick);
        let Some((stretch, baseline)) = image.cycle.take().zip(image.resident_at_snapshot) else { return Ok(()) };
        let can_maintain = candidate.interface.has(Role::Maintain);
        let Some(release) = Release::of(&stretch, &candidate.contract, can_maintain, is_quick) else { return Ok(()) };
        // The lab itself holds blocks that no function could free.
        if self.settle(image, false)?.tally.abandoned > 0 {
            return Ok(());
        }
        let idle = [Op::Idle { millis: release.step().as_millis() as u32 }];
        let Some(mut kept) = self.kept_after(image, &release, &idle, baseline)? else { return Ok(()) };

        // An allocator that reads the processor's counter sees only real time.
        let is_clock = |name: &str| ["clock_gettime", "gettimeofday", "time", "timespec_get"].contains(&name);
        if !is_quick && elf::imports(&candidate.library, is_clock).is_empty() {
            if release.step() > LONGEST_REAL_STEP {
                let reason = "it keeps freed memory, but reads no clock that the lab can move on, and promises too long a time to wait for";
                return Err(Stop::Other(Status::Incomplete, reason.into()));
            }
            let micros = release.step().as_micros() as u64;
            let count = micros.div_ceil(LONGEST_SLEEP_MICROS);
            let sleeps = vec![Op::YieldHint { micros: micros.div_ceil(count) as u32 }; count as usize];
            let Some(still_kept) = self.kept_after(image, &release, &sleeps, baseline)? else { return Ok(()) };
            kept = still_kept;
        }
        Err(release.finding(kept).into())
    }

    /// `wait` makes one step pass. Gives what is resident after the last step, unless enough has gone back by then.
    fn kept_after(
        &mut self,
        image: &mut Image,
        release: &Release,
        wait: &[Op],
        baseline: u64,
    ) -> Result<Option<u64>, Stop> {
        let mut steps = 0;
        loop {
            let kept = self.settle(image, false)?.footprint()?.resident.saturating_sub(baseline);
            if release.allows(kept) || steps == STEPS {
                return Ok((!release.allows(kept)).then_some(kept));
            }
            let mut events = wait.iter().map(|&op| release.waiting(op)).chain(release.calls.iter().copied());
            events.try_for_each(|checked| self.compile(image, &checked))?;
            steps += 1;
        }
    }
}
