//! Idle supervisors of one build.
//!
//! An allocator may read its options when the process starts, so each combination of them needs a spawner of its own.

use std::collections::BTreeMap;
use std::io;
use std::sync::Mutex;

use crate::Candidate;
use crate::host::supervisor::Supervisor;

type Variables = BTreeMap<String, String>;

/// How many supervisors are kept whose options differ from those of the latest trace.
const MOST_OTHERS: usize = 4;

/// The one that was used last comes last.
#[derive(Default)]
pub struct Pool(Mutex<Vec<(Variables, Supervisor)>>);

impl Pool {
    /// `options` are added to the candidate's own environment.
    pub fn take(&self, candidate: &Candidate, options: &Variables) -> io::Result<Supervisor> {
        let mut idle = self.0.lock().expect("nothing panics under it");
        if let Some(index) = idle.iter().rposition(|(theirs, _)| theirs == options) {
            return Ok(idle.remove(index).1);
        }
        let spare = idle.len().saturating_sub(MOST_OTHERS);
        let spare: Vec<_> = idle.drain(..spare).collect();
        // Ending a spawner waits for it, which other threads need not.
        drop((idle, spare));
        let mut candidate = candidate.clone();
        candidate.env.extend(options.clone());
        Supervisor::new(&candidate)
    }

    /// The ids of the edges or points that their jobs have reached.
    pub fn reached(&self) -> Vec<u32> {
        self.0
            .lock()
            .expect("nothing panics under it")
            .iter()
            .flat_map(|(_, supervisor)| supervisor.reached())
            .collect()
    }

    pub fn put_back(&self, supervisor: Supervisor, options: &Variables) {
        self.0.lock().expect("nothing panics under it").push((options.clone(), supervisor));
    }
}
