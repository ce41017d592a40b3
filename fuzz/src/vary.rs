//! Chooses the allocator's options for a search's traces, among those that its manifest's `[vary]` lists.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use fastrand::Rng;

/// Other options need another process, which takes as long to start as dozens of traces take to run.
const KEPT_FOR: Duration = Duration::from_millis(120);

pub struct Vary {
    choices: BTreeMap<String, Vec<String>>,
    chosen: BTreeMap<String, String>,
    since: Instant,
}

impl Vary {
    pub fn new(choices: BTreeMap<String, Vec<String>>) -> Self {
        Self { choices, chosen: BTreeMap::new(), since: Instant::now() }
    }

    /// The options for the next trace.
    pub fn next(&mut self, rng: &mut Rng) -> BTreeMap<String, String> {
        if self.since.elapsed() > KEPT_FOR {
            (self.chosen, self.since) = (self.choose(rng), Instant::now());
        }
        self.chosen.clone()
    }

    /// A bug may need several options, or be hidden by any one. So a choice has none of them, a few, or many.
    pub fn choose(&self, rng: &mut Rng) -> BTreeMap<String, String> {
        let all = self.choices.len();
        let count = [0, 1, rng.usize(..=all), rng.usize(all / 2..=all), rng.usize(all / 2..=all)][rng.usize(..5)];
        let options = rng.choose_multiple(&self.choices, count).into_iter();
        options.filter_map(|(name, values)| Some((name.clone(), rng.choice(values)?.clone()))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_combination_is_chosen() {
        let vary = Vary::new(["A", "B", "C"].map(|name| (name.into(), vec!["0".into(), "1".into()])).into());
        let rng = &mut Rng::with_seed(1);
        let seen: std::collections::BTreeSet<_> = (0..500).map(|_| vary.choose(rng)).collect();
        assert_eq!(seen.len(), 3 * 3 * 3);
    }
}
