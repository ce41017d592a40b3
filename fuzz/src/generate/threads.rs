//! What several threads can do together in a phase.

use std::collections::VecDeque;

use lmatrace::Op;

use super::builder::Live;
use super::{Shape, Stage, magnitude, weighted};

pub const SHAPES: &[(u32, Shape)] =
    &[(6, side_by_side), (7, pipeline), (6, shared_pool), (9, parallel_waves), (6, short_lives), (2, forks)];

impl Stage<'_> {
    /// Brings the team to the same point, so that what follows really overlaps.
    fn line_up(&mut self) {
        if !self.trace.is_ordered() {
            for member in 0..self.trace.team.len() {
                self.trace.take_turn(member);
                self.trace.push(Op::YieldHint { micros: 0 });
            }
            self.trace.push(Op::Barrier);
        }
    }

    /// How many calls a thread makes before the next one's turn in the file.
    fn burst(&mut self) -> usize {
        let most = if self.trace.is_ordered() { weighted(self.phase.align, &[(3, 2), (2, 12), (1, 100)]) } else { 128 };
        self.rng.usize(most / 4..most) + 1
    }
}

/// Each thread churns blocks of its own, with no edge to hold it back.
fn side_by_side(stage: &mut Stage<'_>) {
    let mut pools = vec![Vec::new(); stage.trace.team.len()];
    let target = magnitude(stage.rng.f64(), 200) as usize;
    stage.line_up();
    let mut left = stage.count * 3;
    for member in (0..pools.len()).cycle() {
        stage.trace.take_turn(member);
        let burst = stage.burst().min(stage.count);
        (0..burst).for_each(|_| stage.churn_once(&mut pools[member], target, stage.reallocs()));
        left = left.saturating_sub(burst);
        if left == 0 {
            break;
        }
    }
    stage.trace.pool.extend(pools.concat());
}

/// Each thread fills and drains, which takes blocks through its cache to the shared heap and back.
fn parallel_waves(stage: &mut Stage<'_>) {
    let mut pools: Vec<Vec<Live>> = vec![Vec::new(); stage.trace.team.len()];
    let mut is_draining = vec![false; pools.len()];
    let height = magnitude(stage.rng.f64().sqrt(), stage.count.min(400) as u64) as usize;
    stage.line_up();
    let mut left = stage.count * 4;
    while left > 0 {
        let member = stage.rng.usize(..pools.len());
        stage.trace.take_turn(member);
        for _ in 0..stage.burst().min(left) {
            let pool = &mut pools[member];
            is_draining[member] = pool.len() >= height || is_draining[member] && !pool.is_empty();
            match is_draining[member] {
                true if stage.phase.order < 128 => stage.trace.free(pool.remove(pool.len() - 1)),
                true => stage.trace.free(pool.swap_remove(stage.rng.usize(..pool.len()))),
                false => pool.extend(stage.create()),
            }
            left -= 1;
        }
    }
    stage.trace.pool.extend(pools.concat());
}

/// Producers allocate and consumers free, some way behind. Gives what is still in the queue.
pub fn hand_over(stage: &mut Stage<'_>) -> Vec<Live> {
    let team = stage.trace.team.len();
    let producers = 1 + stage.phase.share as usize % (team - 1).max(1);
    let lag = magnitude(stage.rng.f64().sqrt(), stage.count.min(600) as u64) as usize;
    let (mut queue, mut left) = (VecDeque::new(), stage.count);
    while left > 0 {
        stage.trace.take_turn(stage.rng.usize(..producers));
        let burst = stage.burst().min(left);
        queue.extend(stage.create_many(burst));
        left -= burst;
        while queue.len() > lag {
            stage.trace.take_turn(stage.rng.usize(producers.min(team - 1)..team));
            let burst = stage.burst().min(queue.len());
            for mut live in queue.drain(..burst).collect::<Vec<_>>() {
                if stage.rng.u8(..) < stage.reallocs() {
                    let size = stage.resized(live.size);
                    stage.trace.resize(&mut live, size, false);
                } else if stage.rng.u8(..) < 8 {
                    stage.trace.push(Op::Transfer { object: live.object });
                }
                stage.trace.free(live);
            }
        }
    }
    stage.trace.take_turn(team - 1);
    queue.into()
}

fn pipeline(stage: &mut Stage<'_>) {
    stage.line_up();
    let rest = hand_over(stage);
    stage.trace.pool.extend(rest);
}

/// Blocks from before are dealt out, and all threads free, resize and replace them at once.
fn shared_pool(stage: &mut Stage<'_>) {
    let mut objects = std::mem::take(&mut stage.trace.pool);
    objects.extend(stage.create_many(stage.count));
    stage.arrange(&mut objects);
    stage.trace.push(Op::Barrier);
    // Dealt in turn, so that neighbours in memory go to different threads.
    let mut hands = vec![Vec::new(); stage.trace.team.len()];
    objects.into_iter().zip((0..hands.len()).cycle()).for_each(|(live, member)| hands[member].push(live));
    while hands.iter().any(|hand| !hand.is_empty()) {
        let member = stage.rng.usize(..hands.len());
        stage.trace.take_turn(member);
        let keep = hands[member].len().saturating_sub(stage.burst());
        for mut live in hands[member].split_off(keep) {
            if stage.rng.u8(..) < stage.reallocs() {
                let size = stage.resized(live.size);
                stage.trace.resize(&mut live, size, false);
            }
            stage.trace.free(live);
            if stage.rng.u8(..) < stage.phase.share {
                let created = stage.create();
                stage.trace.pool.extend(created);
            }
        }
    }
}

/// Threads start, work and exit with live blocks, while others free what earlier ones left. Gives what is left.
pub fn generations(stage: &mut Stage<'_>, most: u64, widest: u64) -> Vec<Live> {
    let mut orphans: Vec<Live> = Vec::new();
    let lives = magnitude(stage.rng.f64(), most) as usize;
    let (width, work) = (magnitude(stage.rng.f64(), widest) as usize, stage.count.div_ceil(lives));
    for _ in 0..lives {
        if !stage.trace.has_room() {
            break;
        }
        let mut crew: Vec<_> = (0..width).map(|_| (stage.trace.spawn(), Vec::new())).collect();
        for (thread, objects) in &mut crew {
            stage.trace.thread = *thread;
            objects.extend(stage.create_many(work));
            let adopted = orphans
                .split_off(orphans.len() - stage.rng.usize(..=orphans.len()) * usize::from(stage.phase.share % 2));
            stage.free_all(adopted);
        }
        for (thread, mut objects) in crew {
            stage.trace.thread = thread;
            stage.arrange(&mut objects);
            let kept = weighted(stage.phase.share, &[(2, 0), (1, 1), (2, objects.len() / 2), (2, objects.len())])
                .min(objects.len());
            // Only its owner could free a block, and the owner is about to go.
            let mut left = objects.split_off(objects.len() - kept * usize::from(stage.generator.contract.remote_free));
            objects.into_iter().for_each(|live| stage.trace.free(live));
            stage.trace.take_turn(stage.rng.usize(..8));
            // These frees are still on their way to the thread when it exits.
            let pending = left.split_off(weighted(stage.rng.u8(..), &[(4, left.len()), (1, left.len() / 2), (2, 0)]));
            let member = stage.trace.thread;
            let awaited = (!pending.is_empty()).then_some(member);
            stage.free_all(pending);
            // A member waits for the thread's work and not for its exit, so its frees race with the exit.
            let racing = left.split_off(stage.rng.usize(..=left.len()));
            racing.last().into_iter().for_each(|live| stage.trace.push(Op::Transfer { object: live.object }));
            stage.trace.thread = thread;
            stage.trace.exit_after(awaited);
            stage.trace.thread = member;
            stage.free_all(racing);
            orphans.extend(left);
        }
    }
    orphans
}

fn short_lives(stage: &mut Stage<'_>) {
    let orphans = generations(stage, stage.count.min(24) as u64, (stage.count + 1).min(10) as u64);
    stage.trace.pool.extend(orphans);
}

/// One thread forks while the others are in the middle of their calls.
fn forks(stage: &mut Stage<'_>) {
    if !stage.generator.contract.fork {
        return side_by_side(stage);
    }
    let mut pools = vec![Vec::new(); stage.trace.team.len()];
    stage.line_up();
    // Where calls are preempted, only the last few before a fork can still be under way.
    let (forks, calls) = if stage.trace.is_ordered() {
        (stage.count.min(10), 3)
    } else {
        (stage.rng.usize(1..=4), stage.count.min(600))
    };
    for _ in 0..forks {
        for (member, pool) in pools.iter_mut().enumerate().skip(1) {
            stage.trace.take_turn(member);
            (0..calls).for_each(|_| stage.churn_once(pool, 40, stage.reallocs()));
        }
        stage.trace.take_turn(0);
        stage.trace.push(Op::Fork);
    }
    stage.trace.pool.extend(pools.concat());
}
