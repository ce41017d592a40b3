//! Runs a trace under several address layouts, since a reduction that sees only one can end with a failure that needs it.

use std::sync::Mutex;

use lma_replayer::Replayer;

/// The workers of one spawner all get the same addresses from the system.
const SPAWNERS: u8 = 3;
/// So many more are tried for a failure that has shown under none of those.
const MORE_SPAWNERS: u8 = 24;
/// Each spawner also runs the trace with the system's heap moved by so many amounts.
const SHIFTS: u8 = 4;

/// A replayer keeps to one spawner as long as only one thread uses it at a time.
struct Layout {
    replayer: Mutex<Replayer>,
    shifts: Vec<u8>,
}

/// Those under which a trace fails.
pub struct Layouts {
    failing: Vec<Layout>,
    /// It has passed under none.
    pub are_all: bool,
}

impl Layouts {
    /// `fails` runs the trace with a shift. Where runs are dear, `is_brief` leaves the shifts out.
    pub fn find(replayer: &Replayer, is_brief: bool, fails: impl Fn(&Replayer, u8) -> bool) -> Self {
        let mut found = Self { failing: Vec::new(), are_all: true };
        for spawner in 0..SPAWNERS + MORE_SPAWNERS {
            if spawner >= SPAWNERS && !found.failing.is_empty() {
                break;
            }
            let replayer = replayer.ignoring(&[]);
            // A replay has no shift, so a layout is of no use if the trace passes without one.
            if !fails(&replayer, 0) {
                found.are_all = false;
                continue;
            }
            let shifts = (1..if is_brief { 1 } else { SHIFTS }).map(|step| spawner % SPAWNERS * SHIFTS + step);
            let (shifts, passing): (Vec<_>, Vec<_>) = shifts.partition(|&shift| fails(&replayer, shift));
            found.are_all &= passing.is_empty();
            found.failing.push(Layout { replayer: replayer.into(), shifts: [vec![0], shifts].concat() });
        }
        found
    }

    /// What `run` gives under one of them, if it gives something under all.
    pub fn under_each<T>(&self, is_brief: bool, run: impl Fn(&Replayer, u8) -> Option<T>) -> Option<T> {
        // Attempts that run side by side start with different ones.
        let layouts = self.failing.iter().cycle().skip(rayon::current_thread_index().unwrap_or(0));
        let mut outcome = None;
        for Layout { replayer, shifts } in layouts.take(self.failing.len()) {
            let replayer = replayer.lock().expect("nothing panics under it");
            for &shift in shifts.iter().take(if is_brief { 1 } else { usize::MAX }) {
                outcome = Some(run(&replayer, shift)?);
            }
        }
        outcome
    }
}
