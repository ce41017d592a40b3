//! Short traces in which three threads keep meeting in one size class.
//!
//! A race that takes several preemptions needs thousands of schedules, so the trace must be cheap. Caches hold few large
//! blocks, so with those even low waves reach the shared heap.

use fastrand::Rng;
use lmatrace::{Concurrency, Event, Header, ObjectId, Op, Origin, Trace};

const THREADS: usize = 3;

pub fn large_size(rng: &mut Rng) -> u64 {
    1 << rng.u32(10..=17)
}

/// Each thread fills and drains. If `is_remote`, its neighbour makes half of the frees.
pub fn generate(size: u64, is_remote: bool, rng: &mut Rng) -> Trace {
    let (calls, height, burst) = (rng.usize(60..=120), rng.usize(4..=10), rng.usize(1..=10));
    let mut pools = [const { (Vec::<ObjectId>::new(), false) }; THREADS];
    let mut trace = Trace::new(Header { concurrency: Concurrency::Controlled, ..Header::new(Origin::Generated) });
    while trace.events.len() < calls {
        let member = rng.usize(..THREADS);
        for _ in 0..rng.usize(1..=burst).min(calls - trace.events.len()) {
            let (pool, is_draining) = &mut pools[member];
            *is_draining = pool.len() >= height || *is_draining && !pool.is_empty();
            let object = trace.events.len() as ObjectId + 1;
            let neighbour = usize::from(is_remote && rng.bool());
            trace.events.push(match pool.pop_if(|_| *is_draining) {
                Some(object) => Event::new(((member + neighbour) % THREADS) as _, Op::free(object)),
                None => {
                    pool.push(object);
                    Event::new(member as _, Op::malloc(object, size))
                }
            });
        }
    }
    trace.repair();
    trace
}
