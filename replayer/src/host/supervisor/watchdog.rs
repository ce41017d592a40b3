//! Tells a worker that is slow from one that hangs, by looks at it from outside.

/// A call that has mapped this much and keeps on mapping is retrying without end.
const ENDLESS_BYTES: u64 = 64 << 30;
/// No call needs so many looks in a row to reserve address space.
const ENDLESS_LOOKS: u32 = 5;
/// It maps so many times what it touches.
const UNTOUCHED_FACTOR: u64 = 8;

#[derive(Clone, Copy)]
pub struct Look {
    /// A number that changes whenever a thread gets on.
    pub position: u64,
    pub resident: u64,
    pub mapped: u64,
}

#[derive(Default)]
pub struct Watchdog {
    /// The first look at the current position, and the latest one.
    looks: Option<[Look; 2]>,
    peak: u64,
    endless_looks: u32,
}

impl Watchdog {
    /// Whether the worker has got no further since the previous look.
    pub fn is_still(&mut self, look: Look) -> bool {
        // Clearing or copying gigabytes is slow, and no hang.
        let has_grown = look.resident > self.peak;
        self.peak = look.resident.max(self.peak);
        let Some([first, previous]) = self.looks.filter(|[first, _]| first.position == look.position) else {
            (self.looks, self.endless_looks) = (Some([look; 2]), 0);
            return false;
        };
        self.looks = Some([first, look]);
        let (added, filled) =
            (look.mapped.saturating_sub(previous.mapped), look.resident.saturating_sub(previous.resident));
        if look.mapped > first.mapped + ENDLESS_BYTES && added > UNTOUCHED_FACTOR * filled {
            self.endless_looks += 1;
        } else if has_grown {
            self.endless_looks = 0;
        }
        !has_grown || self.maps_endlessly()
    }

    pub fn maps_endlessly(&self) -> bool {
        self.endless_looks >= ENDLESS_LOOKS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    fn ends_still(look: impl Fn(u64) -> [u64; 3]) -> bool {
        let mut watchdog = Watchdog::default();
        let looks = (0..100).map(look).map(|[position, resident, mapped]| Look { position, resident, mapped });
        looks.fold(false, |_, look| watchdog.is_still(look))
    }

    #[test]
    fn a_call_may_fill_memory_but_not_map_without_end() {
        assert!(ends_still(|_| [1, GIB, GIB]) && ends_still(|tick| [1, tick << 20, 20 * GIB * tick]));
        assert!(!ends_still(|tick| [1, tick << 24, tick << 24]), "it maps what it fills");
        assert!(!ends_still(|tick| [1, tick << 24, tick.min(1) * 9000 * GIB + (tick << 24)]), "it reserves first");
        assert!(!ends_still(|tick| [tick, tick << 20, 200 * GIB * tick]), "its calls return");
    }
}
