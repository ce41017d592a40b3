//! Runs variations of a failing trace, to learn what the failure needs and in which other ways it shows.

use std::collections::BTreeSet;
use std::time::Instant;

use fastrand::Rng;
use lma_minimizer::{WORK_OF_A_RUN, continue_at_random, resize, unschedule};
use lma_replayer::{Kind, Observed, Options, Replayer, Signature};
use lmatrace::{Event, Op, Profile, Trace};

use super::ingredient::Ingredient;
use crate::confirm::{LIGHT_BYTES, Reduced};

/// How many continuations of a short trace are tried to show that it does without an ingredient, and to find symptoms.
const FOR_AN_INGREDIENT: usize = 8;
const FOR_SYMPTOMS: usize = 24;
/// So many are run however late it is.
const LEAST: usize = 3;
/// A continuation allocates no more than this in all.
const MOST_BYTES: u64 = 256 << 20;

/// Where a thread gets stuck, and how lost memory is noticed, depend on chance more than on the cause.
pub fn general(signature: &Signature) -> Signature {
    match signature.kind {
        Kind::Hang | Kind::Deadlock | Kind::Livelock => Kind::Hang.into(),
        Kind::Overlap | Kind::Corruption => Kind::Overlap.into(),
        Kind::Leak | Kind::LostCapacity => Kind::Leak.into(),
        Kind::Crash | Kind::Detector => signature.clone(),
        kind => kind.into(),
    }
}

/// Whether it can come of any damage to the heap.
pub fn is_damage(kind: Kind) -> bool {
    use Kind::*;
    matches!(kind, Overlap | Corruption | UnusableMemory | UsableSize | ImpossibleSize | FailedReallocDamagedBlock)
        || matches!(kind, OutsideRegion | Inconsistent | Detector | Crash | Hang | Deadlock | Livelock)
}

pub struct Experiments<'a> {
    pub failure: &'a Reduced,
    pub replayer: &'a Replayer,
    pub deadline: Instant,
}

impl Experiments<'_> {
    /// A failure that concerns the size of the heap takes too long to show, and a collector takes no plain calls.
    fn can_vary(&self) -> bool {
        let is_slow = matches!(self.failure.finding.kind, Kind::Leak | Kind::LostCapacity | Kind::MemoryKept);
        !is_slow && self.failure.trace.header.profile == Profile::Manual
    }

    pub fn options(&self) -> Options {
        let options = self.replayer.options().ignoring(&self.failure.ignored).ignoring(&[Kind::Leak.into()]);
        let whole = if self.failure.finding.first_differing_byte.is_some() { options.whole } else { LIGHT_BYTES };
        Options { is_quick: true, whole, ..options }
    }

    pub fn observe(&self, trace: &Trace, options: &Options) -> Option<Observed> {
        self.replayer.observe(trace, options).ok()
    }

    fn signature_of(&self, trace: &Trace, options: &Options) -> Option<Signature> {
        Some(self.observe(trace, options)?.verdict.finding?.signature)
    }

    /// Whether the failure might show in this way too.
    fn is_like(&self, other: &Signature) -> bool {
        let own = self.failure.finding.kind;
        // A block that another has overwritten has wrong contents wherever they are looked at first.
        let may_be_damage = is_damage(own) || matches!(own, Kind::ReallocLostContents | Kind::CallocNotZero);
        other.kind == own || may_be_damage && is_damage(other.kind)
    }

    /// Whether the trace has the ingredient, and shows nothing like its failure without it, even if more calls follow.
    pub fn needs(&self, ingredient: Ingredient) -> bool {
        let Some(mut without) = ingredient.taken_from(&self.failure.trace) else { return false };
        if !self.can_vary() {
            // Its reduction has tried to do without, except that it lowers every size.
            return !matches!(ingredient, Ingredient::ZeroSize | Ingredient::SmallSizes | Ingredient::Size(_));
        }
        if self.failure.finding.kind == Kind::CallocNotZero {
            // The call that showed it may have become one that promises no zeros.
            for event in &mut without.events.iter_mut().rev().filter(|event| event.op.creates()).take(1) {
                if let Op::Alloc { object, size, align: 0, failed, .. } = event.op {
                    event.op = Op::Calloc { object, count: 1, size, failed };
                }
            }
        }
        let (options, rng) = (self.options(), &mut Rng::with_seed(0));
        if ingredient == Ingredient::Race && self.fails_in_another_order(&options, rng) {
            return false;
        }
        let continued = self.rounds(FOR_AN_INGREDIENT).filter_map(|_| self.continued(&without, &options, rng));
        !self.signature_of(&without, &options).into_iter().chain(continued).any(|signature| self.is_like(&signature))
    }

    /// Whether the preemptions only change the order in which whole calls have their effect.
    fn fails_in_another_order(&self, options: &Options, rng: &mut Rng) -> bool {
        let has_resumes = self.failure.trace.ops().any(|op| op == Op::Resume);
        self.rounds(if has_resumes { FOR_AN_INGREDIENT } else { 0 }).any(|round| {
            let mut trace = self.failure.trace.clone();
            unschedule(&mut trace, || round == 0 || rng.bool());
            trace.repair();
            self.signature_of(&trace, options).is_some_and(|signature| self.is_like(&signature))
        })
    }

    /// Whether a size is only the first of several that fail, such as the powers of two. The reduction has tried smaller ones.
    pub fn fails_with_larger_sizes(&self, size: u64) -> bool {
        let double = size.saturating_mul(2);
        let mut others = [double, double - 1, double.saturating_mul(2), size.saturating_add(4096)].into_iter();
        self.can_vary()
            && others.any(|other| {
                let mut trace = self.failure.trace.clone();
                resize(&mut trace, |old| if old == size { other } else { old });
                self.signature_of(&trace, &self.options()).is_some_and(|signature| self.is_like(&signature))
            })
    }

    /// The general signatures of the failure, and of the damage that other calls bring to light in its place.
    pub fn symptoms(&self) -> BTreeSet<Signature> {
        let Reduced { trace, finding, .. } = self.failure;
        let mut symptoms = BTreeSet::from([general(&finding.signature)]);
        let failing = finding.event.map_or(trace.events.len(), |number| number as usize).min(trace.events.len());
        let rng = &mut Rng::with_seed(0);
        for round in self.rounds(if self.can_vary() { FOR_SYMPTOMS } else { 0 }) {
            // Most go on from before the failing event, which would end them.
            let looks_past = finding.kind.leaves_heap_usable() && round % 2 == 0;
            let end = if looks_past { failing } else { failing.saturating_sub(1 + rng.usize(..6) / 4) };
            let options = self.options().ignoring(looks_past.then(|| finding.kind.into()).as_slice());
            let start = Trace { header: trace.header.clone(), events: trace.events[..end].to_vec() };
            let symptom = self.continued(&start, &options, rng).filter(|symptom| is_damage(symptom.kind));
            symptoms.extend(symptom.as_ref().map(general));
        }
        // Damage that ends in a crash at once may linger in another size class.
        let has_crashed = self.can_vary() && finding.kind == Kind::Crash && symptoms.len() == 1;
        for round in self.rounds(if has_crashed { FOR_AN_INGREDIENT } else { 0 }) {
            let (mut scaled, contract) = (trace.clone(), &self.replayer.candidate().contract);
            resize(&mut scaled, |size| size.max(16).saturating_mul([2, 5, 12, 40][round % 4]) / [1, 16][round / 4 % 2]);
            if scaled.ops().all(|op| contract.fit(op) == Some(op) && op.size() < Some(MOST_BYTES)) {
                let symptom = self.continued(&scaled, &self.options(), rng).filter(|symptom| is_damage(symptom.kind));
                symptoms.extend(symptom.as_ref().map(general));
            }
        }
        symptoms
    }

    /// Up to `most`, and fewer for a long trace or once the time is up.
    pub fn rounds(&self, most: usize) -> impl Iterator<Item = usize> {
        let affordable = most * 4 * WORK_OF_A_RUN / (WORK_OF_A_RUN + self.failure.trace.events.len());
        (0..most.min(affordable.max(1))).take_while(|&round| round < LEAST || Instant::now() < self.deadline)
    }

    /// What shows when random calls follow the trace, unless those fail by themselves.
    fn continued(&self, start: &Trace, options: &Options, rng: &mut Rng) -> Option<Signature> {
        let contract = &self.replayer.candidate().contract;
        let source = if start.sizes().next().is_some() { start } else { &self.failure.trace };
        let request = |op: Op| match op {
            Op::Calloc { .. } => Some(op),
            _ => contract.fit(Op::malloc(0, op.size()?)),
        };
        let requests: Vec<_> = source.ops().filter(|op| !op.failed()).filter_map(request).collect();
        let largest = requests.iter().filter_map(Op::size).max().unwrap_or(0);
        let count = (4 << rng.usize(..8)).min(MOST_BYTES / largest.max(1));
        let mut longer = start.clone();
        let recovers = start.ops().any(|op| op.injects()) && rng.bool();
        longer.events.extend(start.events.first().filter(|_| recovers).map(|it| Event::new(it.thread, Op::Recover)));
        continue_at_random(&mut longer, &requests, count as usize, rng);
        let mut alone = Trace { header: longer.header.clone(), events: longer.events[start.events.len()..].to_vec() };
        longer.repair();
        alone.repair();
        self.signature_of(&longer, options).filter(|_| self.signature_of(&alone, options).is_none())
    }
}
