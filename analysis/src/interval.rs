//! Medians with intervals that assume nothing about the noise, and the rule for ties.

use serde::{Deserialize, Serialize};

/// The most that the true median may lie on one side of its interval, given enough samples.
const RISK_EACH_SIDE: f64 = 0.01;
/// Where code and data happen to lie moves a time by about this share, so no interval claims to be narrower.
const RESOLUTION: f64 = 0.01;
/// The whole range of fewer samples than this carries more than that risk, so their least width is doubled.
const ENOUGH_SAMPLES: usize = 7;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Interval {
    pub median: f64,
    pub low: f64,
    pub high: f64,
}

impl Interval {
    /// The sign test's interval, which for fewer than eleven samples is their whole range.
    pub fn of(samples: &[f64]) -> Option<Self> {
        let mut sorted = samples.to_vec();
        sorted.sort_by(f64::total_cmp);
        let last = sorted.len().checked_sub(1)?;
        let (median, outside) = ((sorted[last / 2] + sorted[last.div_ceil(2)]) / 2.0, outside(sorted.len()));
        let margin = median * RESOLUTION * if sorted.len() < ENOUGH_SAMPLES { 2.0 } else { 1.0 };
        Some(Self { median, low: sorted[outside], high: sorted[last - outside] }.at_least(margin))
    }

    /// One for each series, whose samples were taken in common rounds.
    ///
    /// A round in which the machine was slow for everyone says nothing about their differences. So each round is first
    /// scaled to the speed of the median one.
    pub fn of_rounds(series: &[Vec<f64>]) -> Vec<Option<Self>> {
        let rounds = series.iter().map(|samples| samples.len()).min().unwrap_or(0);
        let pace = |round: usize| {
            let logarithms = series.iter().map(|samples| samples[round].max(f64::MIN_POSITIVE).ln());
            if series.len() < 2 { 1.0 } else { (logarithms.sum::<f64>() / series.len() as f64).exp() }
        };
        let paces: Vec<f64> = (0..rounds).map(pace).collect();
        let usual = Self::of(&paces).map_or(1.0, |paces| paces.median);
        let level =
            |samples: &[f64]| samples.iter().zip(&paces).map(|(it, pace)| it / pace * usual).collect::<Vec<_>>();
        series.iter().map(|samples| Self::of(&level(samples))).collect()
    }

    /// Widened to this much on each side.
    pub fn at_least(self, margin: f64) -> Self {
        Self { low: self.low.min(self.median - margin).max(0.0), high: self.high.max(self.median + margin), ..self }
    }

    /// Whether more samples would hardly narrow it.
    pub fn is_narrow(self) -> bool {
        self.high - self.low <= self.median * RESOLUTION * 3.5
    }
}

/// How many samples lie beyond each end of the interval.
fn outside(samples: usize) -> usize {
    let mut term = 0.5f64.powi(samples as i32);
    let mut tail = term;
    let fits = |&count: &usize| {
        term *= (samples + 1 - count) as f64 / count as f64;
        tail += term;
        tail <= RISK_EACH_SIDE
    };
    (1..samples / 2).take_while(fits).count()
}

/// The item with the lowest median, then those whose intervals overlap its own. Items without a figure are left out.
pub fn leaders<'a, T>(items: impl IntoIterator<Item = &'a T>, figure: impl Fn(&T) -> Option<Interval>) -> Vec<&'a T> {
    let mut ranked: Vec<_> = items.into_iter().filter_map(|item| Some((item, figure(item)?))).collect();
    ranked.sort_by(|(_, one), (_, other)| one.median.total_cmp(&other.median));
    let bar = ranked.first().map_or(0.0, |(_, best)| best.high);
    ranked.into_iter().filter(|(_, interval)| interval.low <= bar).map(|(item, _)| item).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn winners(series: &[Vec<f64>]) -> usize {
        leaders(&Interval::of_rounds(series), |interval| *interval).len()
    }

    /// The machine's speed varies threefold between rounds, and each sample by a fifth.
    fn noisy_pair(random: &mut fastrand::Rng, ratio: f64) -> [Vec<f64>; 2] {
        let paces: Vec<f64> = (0..15).map(|_| 1.0 + 2.0 * random.f64()).collect();
        [1.0, ratio].map(|time| paces.iter().map(|pace| time * pace * (1.0 + 0.2 * random.f64())).collect())
    }

    #[test]
    fn the_ranks_are_those_of_the_binomial_tables() {
        assert_eq!([1, 7, 10, 11, 14, 20, 31].map(outside), [0, 0, 0, 1, 2, 4, 8]);
    }

    #[test]
    fn equals_tie_and_a_fifth_is_told_apart_on_a_drifting_machine() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut ties = |ratio| {
            let pairs = std::iter::repeat_with(|| noisy_pair(&mut random, ratio));
            pairs.take(500).filter(|pair| winners(pair) == 2).count()
        };
        assert!(ties(1.0) >= 495);
        assert!(ties(1.2) <= 25);
    }

    #[test]
    fn one_series_keeps_its_own_spread() {
        assert_eq!(Interval::of_rounds(&[vec![1.0, 4.0, 2.0]]), [Some(Interval { median: 2.0, low: 1.0, high: 4.0 })]);
    }
}
