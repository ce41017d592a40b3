//! How much of a trace fits in the memory that this process may use.
//!
//! A real recording can be as repetitive as any bomb, so a trace is refused for what it needs and never for its ratio.

use std::sync::LazyLock;

use rustix::process::{Resource, getrlimit};

use crate::{Violation, limits};

/// The bytes of memory in this machine, or in this container.
pub fn physical_memory() -> u64 {
    static BYTES: LazyLock<u64> = LazyLock::new(|| {
        let system = rustix::system::sysinfo();
        let container = std::fs::read_to_string("/sys/fs/cgroup/memory.max").unwrap_or_default();
        (system.totalram * u64::from(system.mem_unit)).min(container.trim().parse().unwrap_or(u64::MAX))
    });
    *BYTES
}

/// What a reader keeps in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub enum Held {
    #[strum(to_string = "live objects")]
    Objects,
    #[strum(to_string = "threads at once")]
    Threads,
    #[strum(to_string = "pairs of threads with an edge between them")]
    Pairs,
    #[strum(to_string = "processes at once")]
    Processes,
    #[strum(to_string = "events in a trace that is held whole")]
    Events,
}

impl Held {
    /// The memory that is set aside for each, with the slack of growing tables and what a command keeps beside them.
    fn bytes(self) -> u64 {
        match self {
            Held::Objects => 64,
            Held::Events => 192,
            Held::Pairs => 256,
            // Far more than they take, which refuses a crowd sooner. 1 GiB still holds several times a recording's most.
            Held::Threads => 8192,
            Held::Processes => 16_384,
        }
    }

    fn limit(self) -> u64 {
        match self {
            Held::Objects => limits::LIVE_OBJECTS,
            Held::Events => limits::EVENTS_IN_MEMORY,
            Held::Threads | Held::Pairs | Held::Processes => u64::MAX,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Room {
    memory: u64,
    /// Multiplies what is set aside for each thing.
    scale: u64,
}

impl Default for Room {
    fn default() -> Self {
        static MEMORY: LazyLock<u64> = LazyLock::new(|| {
            let caps = [Resource::As, Resource::Data].map(|resource| getrlimit(resource).current);
            caps.into_iter().flatten().fold(physical_memory(), u64::min)
        });
        Self { memory: *MEMORY, scale: 1 }
    }
}

impl Room {
    /// For an importer, which keeps tables of addresses too.
    pub fn for_import() -> Self {
        Self { scale: 3, ..Self::default() }
    }

    /// Refuses a `count` that is past its limit, or that does not fit.
    #[inline(always)]
    pub fn admit(self, what: Held, count: u64) -> Result<(), Violation> {
        if count > what.limit() {
            Err(Violation::TooMany { what, limit: what.limit() })
        } else if count * what.bytes() * self.scale > self.memory {
            Err(Violation::NoRoom { what, most: self.memory / what.bytes() / self.scale, memory: self.memory })
        } else {
            Ok(())
        }
    }
}
