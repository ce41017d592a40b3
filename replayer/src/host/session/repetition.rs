//! Repeats the steady cycles of a trace, and lets the oracles for leaks judge them.

use lmatrace::{Checked, Concurrency, Event, Op};

use super::{Image, Session};
use crate::host::supervisor::{Stop, Supervisor};
use crate::{Finding, Kind};
use lma_oracle::footprint::Footprint;
use lma_oracle::growth::{self, Cycle, Growth, Proof, Trend};
use lma_oracle::records::{self, Records};

/// Longer than allocators wait before they give memory back.
const LONG_IDLE: Op = Op::Idle { millis: 120_000 };

impl Session<'_> {
    pub(super) fn follow_cycle(&mut self, image: &mut Image, checked: &Checked) -> Result<(), Stop> {
        image.cycle.take_if(|cycle| !cycle.push(checked));
        // A controlled schedule describes one pass over the events.
        let can_repeat = self.build.candidate.contract.reclaims && self.header.concurrency != Concurrency::Controlled;
        if matches!(checked.event.op, Op::Snapshot) && can_repeat {
            if let Some(cycle) = image.cycle.take().filter(Cycle::is_closed) {
                // So that a fault of the first round is not taken for one of a later round.
                self.settle(image, false)?;
                self.repeat(image, &cycle, checked.number).map_err(|stop| match stop {
                    Stop::Found(finding) => Finding { cycle_end: Some(checked.number), ..*finding }.into(),
                    other => other,
                })?;
            }
            let worker = self.settle(image, false)?;
            worker.set_repeating(false);
            self.run.heap_sizes.push(worker.heap_bytes()?);
            image.refused_before_cycle = worker.tally.refused;
            image.cycle = (!image.admission.is_starved()).then(|| Cycle::after(checked));
            self.note_baseline(image)?;
        }
        Ok(())
    }

    fn repeat(&mut self, image: &mut Image, cycle: &Cycle, snapshot: u64) -> Result<(), Stop> {
        let refused = image.refused_before_cycle;
        let worker = self.settle(image, false)?;
        // The lab itself would leak in each round.
        if worker.tally.abandoned > 0 {
            return Ok(());
        }
        worker.set_repeating(true);
        let must_serve = self.watches(Kind::LostCapacity) && cycle.empties_heap() && worker.tally.refused == refused;
        self.watch_records(image, cycle, snapshot)?;
        let worker = self.settle(image, false)?;
        let cache_bytes = self.build.candidate.contract.cache_bytes;
        let mut growth =
            Growth::new(cycle, cache_bytes, self.options.is_quick, worker.heap_bytes()?, worker.tally.novel_addresses);
        loop {
            let worker = self.run_rounds(image, &cycle.events, growth.burst())?;
            if must_serve && worker.tally.refused > refused {
                return Err(growth::lost_capacity(worker.tally.latest_refusal).into());
            }
            let trend = growth.observe(worker.heap_bytes()?, worker.tally.novel_addresses);
            let is_crowded = worker.is_model_crowded();
            match trend {
                _ if !self.watches(Kind::Leak) => return Ok(()),
                Trend::Level => break,
                // A leak of whole ranges would have been proved by now.
                Trend::Rising if is_crowded => break,
                Trend::Rising => {}
                Trend::Unbounded(proof) => match self.prove(image, cycle, &mut growth, proof, snapshot)? {
                    Some(finding) => return Err(Finding { event: Some(snapshot), ..finding }.into()),
                    None => break,
                },
            }
        }
        self.run.verdict.bounded_growth_bytes = self.run.verdict.bounded_growth_bytes.max(growth.unexplained());
        Ok(())
    }

    fn watch_records(&mut self, image: &mut Image, cycle: &Cycle, snapshot: u64) -> Result<(), Stop> {
        let Some(mut records) = Records::new(cycle, self.options.is_quick).filter(|_| self.watches(Kind::Leak)) else {
            return Ok(());
        };
        while let Some(rounds) = records.next_stretch() {
            records.observe(self.tidy_footprint_after(image, &cycle.events, rounds, snapshot)?);
        }
        let Some(suspicion) = records.suspicion() else { return Ok(()) };
        let mut goes_on = |events: &[Checked]| {
            let before = self.tidy_footprint_after(image, events, suspicion.rounds, snapshot)?;
            let after = self.tidy_footprint_after(image, events, suspicion.rounds, snapshot)?;
            Ok::<_, Stop>(suspicion.goes_on(before, after))
        };
        if goes_on(&records::without_lives(cycle))? || !goes_on(&records::with_brief_blocks(cycle))? {
            return Ok(());
        }
        let finding = Finding { event: Some(snapshot), ..records.finding(suspicion) };
        if finding.is_among(&self.options.ignored) { Ok(()) } else { Err(finding.into()) }
    }

    /// Time passes before the last quarter of the rounds and after it, so that what waits for a timer does not count.
    fn tidy_footprint_after(
        &mut self,
        image: &mut Image,
        events: &[Checked],
        rounds: u64,
        snapshot: u64,
    ) -> Result<Footprint, Stop> {
        for part in [rounds - rounds / 4, rounds / 4] {
            self.run_rounds(image, events, part)?;
            [LONG_IDLE, Op::Maintain].into_iter().try_for_each(|op| self.add_on_main(image, op, snapshot))?;
        }
        self.settle(image, false)?.footprint()
    }

    fn prove(
        &mut self,
        image: &mut Image,
        cycle: &Cycle,
        growth: &mut Growth,
        proof: Proof,
        snapshot: u64,
    ) -> Result<Option<Finding>, Stop> {
        self.settle(image, false)?.hurry_clocks(true);
        let ticking = if self.options.is_quick { Vec::new() } else { cycle.ticking() };
        let mut tidy_size_after = |rounds| {
            self.run_rounds(image, &cycle.events, rounds)?;
            ticking.iter().try_for_each(|pair| self.tick(image, pair))?;
            self.add_on_main(image, Op::Maintain, snapshot)?;
            self.settle(image, false)?.heap_bytes()
        };
        let (before, after) = (tidy_size_after(proof.warm_up)?, tidy_size_after(proof.measured)?);
        self.settle(image, false)?.hurry_clocks(false);
        let Some(finding) = growth.judge(proof, before, after) else { return Ok(None) };
        let is_cached = !self.options.is_quick && self.fills_caches(image, cycle, proof.measured, after - before)?;
        Ok(Some(finding).filter(|_| !is_cached))
    }

    /// Ends early if the blocks get so many new addresses that the model could run out of mappings.
    fn tick(&mut self, image: &mut Image, pair: &[Checked]) -> Result<(), Stop> {
        const PARTS: u64 = 8;
        for _ in 0..PARTS {
            let worker = self.run_rounds(image, pair, growth::TICKING_BLOCKS / PARTS)?;
            if worker.heap_bytes().map(|_| worker.is_model_crowded())? {
                break;
            }
        }
        Ok(())
    }

    pub(super) fn run_rounds<'i>(
        &mut self,
        image: &'i mut Image,
        events: &[Checked],
        rounds: u64,
    ) -> Result<&'i mut Supervisor, Stop> {
        // Delays and checkpoints are not repeated, or a few events could take hours.
        let without_delay = |checked: &Checked| {
            let op = match checked.event.op {
                Op::YieldHint { .. } => Op::YieldHint { micros: 0 },
                Op::Checkpoint => Op::Barrier,
                op => op,
            };
            Checked { event: Event { op, ..checked.event }, ..*checked }
        };
        for _ in 0..rounds {
            // The supervisor looks only at a batch that takes long.
            if self.options.must_stop() {
                return Err(Stop::out_of_time());
            }
            events.iter().try_for_each(|checked| self.compile(image, &without_delay(checked)))?;
        }
        self.settle(image, false)
    }
}
