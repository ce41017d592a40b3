//! Makes sizes, counts and alignments of the constants that the candidate compares with.

use serde::{Deserialize, Serialize};

/// A constant may count words, granules or pages.
const UNITS: [u64; 8] = [1, 1, 1, 1, 1, 8, 16, 4096];
const MOST_BYTES: u64 = 1 << 32;
const MOST_ALIGN: u64 = 1 << 26;

/// In rising order. Each method gives `None` if there is none that fits.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Constants(pub Vec<u64>);

impl Constants {
    fn choose(&self, fraction: f64, most: u64) -> Option<u64> {
        let fitting = &self.0[..self.0.partition_point(|&constant| constant <= most)];
        fitting.get((fraction * fitting.len() as f64) as usize).copied()
    }

    /// `fraction` is below 1, and `detail` is any number.
    pub fn size(&self, fraction: f64, detail: usize) -> Option<u64> {
        let unit = UNITS[detail % UNITS.len()];
        self.choose(fraction, MOST_BYTES / unit).map(|constant| constant * unit)
    }

    /// As many calls as fill something of that capacity, or one or two more.
    pub fn count(&self, fraction: f64, detail: usize, most: usize) -> Option<usize> {
        self.choose(fraction, most as u64).map(|constant| constant as usize + detail % 3)
    }

    /// A limit on alignments is a power of two or one less. This is such a limit, or the next alignment above it.
    pub fn align(&self, fraction: f64, detail: usize) -> Option<u64> {
        let is_limit = |&&it: &&u64| it < MOST_ALIGN && (it.is_power_of_two() || (it + 1).is_power_of_two());
        let limits = || self.0.iter().filter(is_limit);
        limits().nth((fraction * limits().count() as f64) as usize).map(|it| it.next_power_of_two() << (detail % 2))
    }
}
