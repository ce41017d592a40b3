//! Random edits of a script. Most keep its length, or add to it: they lead out of the places where no removal works.

use fastrand::Rng;
use lmatrace::{ObjectId, Op, ThreadId};

use super::FEW_THREADS;
use super::script::{Line, Script};
use crate::generate::{magnitude, weighted};

type Edit = fn(&mut Script, &mut Rng) -> Option<()>;

const EDITS: &[(u32, Edit)] = &[
    (20, remove_alike),
    (6, remove_stretch),
    (2, remove_scattered),
    (3, drop_hold),
    (1, hold_maintenance),
    (9, reassign_alike),
    (2, merge_threads),
    (9, move_line),
    (3, swap_objects),
    (4, repeat_request),
    (3, add_free),
    (1, resize),
];

impl Script {
    pub fn edited(&self, rng: &mut Rng) -> Self {
        let mut script = self.clone();
        // An edit may not apply, or change nothing.
        for _ in 0..20 {
            let is_crowded = script.threads().len() > FEW_THREADS && rng.u8(..4) == 0;
            (if is_crowded { merge_threads } else { weighted(rng.u8(..), EDITS) })(&mut script, rng);
            if script.lines != self.lines && rng.u8(..4) != 0 {
                break;
            }
        }
        // Damage that an edit has put off may show a few requests later. What follows the failure is dropped again.
        let threads = script.threads();
        for _ in 0..rng.usize(..16) {
            let Some(op) = script.new_request(rng) else { break };
            script.lines.push(Line::Begin { thread: threads[rng.usize(..threads.len())], op, hold: None });
        }
        script
    }

    fn any_thread(&self, rng: &mut Rng) -> Option<ThreadId> {
        rng.choice(self.threads())
    }

    fn any_line(&self, rng: &mut Rng, is_wanted: impl Fn(&Line) -> bool) -> Option<usize> {
        rng.choice((0..self.lines.len()).filter(|&index| is_wanted(&self.lines[index])).collect::<Vec<_>>())
    }

    fn any_held(&self, rng: &mut Rng) -> Option<usize> {
        self.any_line(rng, |line| matches!(line, Line::Begin { hold: Some(_), .. }))
    }

    fn any_op(&self, rng: &mut Rng, is_wanted: impl Fn(Op) -> bool) -> Option<usize> {
        self.any_line(rng, |line| line.op().is_some_and(&is_wanted))
    }

    /// Like one that is there, for an object of its own.
    fn new_request(&self, rng: &mut Rng) -> Option<Op> {
        let mut op = self.lines[self.any_op(rng, |op| op.creates())?].op()?;
        let unused = self.lines.iter().filter_map(|line| line.op()?.object()).max()?.checked_add(1)?;
        *op.object_mut()? = unused;
        Some(op)
    }

    /// Some calls of one kind that one thread makes one after the other.
    fn alike(&self, rng: &mut Rng) -> Option<Vec<usize>> {
        let kind = |line: &Line| line.op().map(|op| (line.thread(), op.creates(), op.frees()));
        let first = self.any_op(rng, |_| true)?;
        let alike = (first..self.lines.len()).filter(|&index| kind(&self.lines[index]) == kind(&self.lines[first]));
        Some(alike.take(few(rng, self.lines.len() / 8 + 2)).collect())
    }

    fn remove(&mut self, indices: &[usize]) {
        let created = indices.iter().filter_map(|&index| self.lines[index].op().filter(Op::creates)?.object());
        let (objects, mut index): (Vec<ObjectId>, _) = (created.collect(), 0..);
        self.lines.retain(|line| {
            !index.next().is_some_and(|index| indices.contains(&index))
                && !line.op().and_then(|op| op.object()).is_some_and(|object| objects.contains(&object))
        });
    }
}

fn few(rng: &mut Rng, most: usize) -> usize {
    magnitude(rng.f64(), most as u64) as usize
}

fn remove_alike(script: &mut Script, rng: &mut Rng) -> Option<()> {
    script.alike(rng).map(|alike| script.remove(&alike))
}

fn remove_stretch(script: &mut Script, rng: &mut Rng) -> Option<()> {
    let first = script.any_line(rng, |_| true)?;
    let stretch: Vec<_> = (first..script.lines.len()).take(few(rng, script.lines.len() / 2)).collect();
    script.remove(&stretch);
    Some(())
}

fn remove_scattered(script: &mut Script, rng: &mut Rng) -> Option<()> {
    let scattered: Vec<_> = (0..=few(rng, 3)).filter_map(|_| script.any_op(rng, |_| true)).collect();
    script.remove(&scattered);
    Some(())
}

/// The call runs whole, where it began or where it went on.
fn drop_hold(script: &mut Script, rng: &mut Rng) -> Option<()> {
    let held = script.any_held(rng)?;
    let Line::Begin { hold, .. } = &mut script.lines[held] else { return None };
    let resume = Line::Resume { tag: hold.take()?.tag };
    let late = script.lines.iter().position(|line| *line == resume).filter(|_| rng.bool())?;
    script.lines.swap(held, late);
    Some(())
}

/// What a call does after much freeing, maintenance may do at once.
fn hold_maintenance(script: &mut Script, rng: &mut Rng) -> Option<()> {
    let held = script.any_held(rng)?;
    let Line::Begin { thread, op, hold } = script.lines[held] else { return None };
    script.lines[held] = Line::Begin { thread, op: Op::Maintain, hold };
    if rng.bool() {
        script.lines.insert(held, Line::Begin { thread, op, hold: None });
    }
    Some(())
}

fn give(line: &mut Line, to: ThreadId) {
    if let Line::Begin { thread, .. } = line {
        *thread = to;
    }
}

fn reassign_alike(script: &mut Script, rng: &mut Rng) -> Option<()> {
    let (alike, to) = (script.alike(rng)?, script.any_thread(rng)?);
    alike.into_iter().for_each(|index| give(&mut script.lines[index], to));
    Some(())
}

/// One thread takes over the calls of another, all of them or from some line on, and either may become the main one.
fn merge_threads(script: &mut Script, rng: &mut Rng) -> Option<()> {
    let (from, to) = (script.any_thread(rng)?, script.any_thread(rng)?);
    let first = if rng.u8(..4) == 0 { script.any_line(rng, |_| true)? } else { 0 };
    script.lines[first..].iter_mut().filter(|line| line.thread() == Some(from)).for_each(|line| give(line, to));
    if first == 0 && from == script.main {
        script.main = to;
    }
    // A thread exits once, after its last call, and the main one never.
    let last = script.lines.iter().rposition(|line| line.thread() == Some(to)).filter(|_| to != script.main);
    let is_exit =
        |&index: &usize| script.lines[index].thread() == Some(to) && script.lines[index].op() == Some(Op::Detach);
    let exits: Vec<_> = (0..script.lines.len()).filter(is_exit).filter(|&index| Some(index) != last).collect();
    script.remove(&exits);
    Some(())
}

fn move_line(script: &mut Script, rng: &mut Rng) -> Option<()> {
    let from = script.any_line(rng, |_| true)?;
    let (line, distance) = (script.lines.remove(from), few(rng, script.lines.len()));
    let to = if rng.bool() { from.saturating_sub(distance) } else { script.lines.len().min(from + distance) };
    script.lines.insert(to, line);
    Some(())
}

/// A call frees or resizes another object, and the calls that took that one take the first.
fn swap_objects(script: &mut Script, rng: &mut Rng) -> Option<()> {
    let is_use = |op: Op| !op.creates() && op.object().is_some();
    let (used, created) = (script.any_op(rng, is_use)?, script.any_op(rng, |op| op.creates())?);
    let (first, second) = (script.lines[used].op()?.object()?, script.lines[created].op()?.object()?);
    for line in &mut script.lines {
        if let Line::Begin { op, .. } = line
            && is_use(*op)
            && let Some(object) = op.object_mut().filter(|object| [first, second].contains(object))
        {
            *object = if *object == first { second } else { first };
        }
    }
    Some(())
}

fn repeat_request(script: &mut Script, rng: &mut Rng) -> Option<()> {
    let beside = script.any_op(rng, |_| true)?;
    let (thread, op) = (script.lines[beside].thread()?, script.new_request(rng)?);
    script.lines.insert(beside, Line::Begin { thread, op, hold: None });
    Some(())
}

fn add_free(script: &mut Script, rng: &mut Rng) -> Option<()> {
    let created = script.any_op(rng, |op| op.creates())?;
    let (thread, object) = (script.lines[created].thread()?, script.lines[created].op()?.object()?);
    script.lines.retain(|line| !line.op().is_some_and(|op| op.frees() && op.object() == Some(object)));
    let place = rng.usize(created.min(script.lines.len() - 1)..script.lines.len()) + 1;
    script.lines.insert(place, Line::Begin { thread, op: Op::free(object), hold: None });
    Some(())
}

/// All requests of one size get that of another, or a larger one, of which fewer fill a cache.
fn resize(script: &mut Script, rng: &mut Rng) -> Option<()> {
    let mut any_size = || script.lines[script.any_op(rng, |op| op.size().is_some() && !op.failed())?].op()?.size();
    let (old, other) = (any_size()?, any_size()?);
    let new = if other == old { old + old / rng.u64(1..=4) } else { other };
    for line in &mut script.lines {
        if let Line::Begin { op: Op::Alloc { size, .. } | Op::Realloc { size, .. }, .. } = line
            && *size == old
        {
            *size = new;
        }
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use lma_replayer::Contract;

    use super::*;
    use crate::generate::skirmish::{Mix, Skirmish};
    use crate::race::script::Hold;

    #[test]
    fn any_series_of_edits_gives_a_valid_trace() {
        for seed in 0..40 {
            let rng = &mut Rng::with_seed(seed);
            let trace = Skirmish::new(Mix::promised(&Contract::default())).handfuls(&[64, 4096], rng);
            let line = |(tag, event): (usize, &lmatrace::Event)| {
                let hold = (tag % 5 == 0).then_some(Hold { tag, landmark: 1 });
                [Line::Begin { thread: event.thread, op: event.op, hold }, Line::Resume { tag: tag.saturating_sub(3) }]
            };
            let lines = trace.events.iter().enumerate().skip(1).flat_map(line).collect();
            let mut script = Script { header: trace.header, main: 0, lines };
            for _ in 0..50 {
                script = script.edited(rng);
                script.lines.truncate(rng.usize(..400));
                assert_eq!(script.trace().validate().map_err(|cause| cause.to_string()), Ok(()), "{script:?}");
            }
        }
    }
}
