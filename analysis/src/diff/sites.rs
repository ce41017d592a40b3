//! Matches the call sites of two builds, and finds those that changed.
//!
//! Lines, addresses and site numbers change with every build, so a stack is known by its functions alone. Wrappers of
//! `malloc` are left out of it, and so are functions that only one trace has. Code that was renamed, inlined or moved
//! into a function of its own then matches through its callers.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};
use strum::VariantArray;

use super::measure::{Change, Measure};
use super::recording::Recording;
use crate::by_site::Site;
use crate::functions::{is_address, is_wrapper, printable};

/// How many functions tell sites apart, from the innermost outwards.
const DEPTH: usize = 3;
/// Chance makes an estimate this many standard errors too high less than once in a million times.
const STANDARD_ERRORS: f64 = 5.0;
/// A site's growth fails only above this share of the total, and above a quarter of the threshold's share.
const LEAST_SHARE: f64 = 0.01;
/// Smaller changes than this share of their total are not listed.
const LISTED_SHARE: f64 = 0.001;

/// Up to `DEPTH` functions, innermost first. The rest are empty.
type Chain<'a> = [&'a str; DEPTH];

struct Stack<'a> {
    /// 0 in the old trace, 1 in the new one.
    side: usize,
    site: &'a Site,
    /// Of the functions that both traces have.
    key: Chain<'a>,
    /// With those that only its own trace has.
    name: Chain<'a>,
    /// The outermost function, which tells the main thread from the others.
    root: &'a str,
}

pub(super) struct Matched<'a> {
    sides: [&'a Recording; 2],
    /// Sorted by key.
    stacks: Vec<Stack<'a>>,
}

impl<'a> Matched<'a> {
    pub fn new(old: &'a Recording, new: &'a Recording) -> Self {
        let sides = [old, new];
        let functions = |side: &'a Recording| side.by_site.frames.iter().map(|frame| frame.function.as_str());
        let known = sides.map(|side| functions(side).collect::<HashSet<_>>());
        let mut stacks = Vec::new();
        for (side, recording) in sides.into_iter().enumerate() {
            let names: Vec<_> =
                functions(recording).map(|it| (!is_wrapper(it) && !is_address(it)).then_some(it)).collect();
            let keys: Vec<_> = names.iter().map(|name| name.filter(|name| known[1 - side].contains(name))).collect();
            stacks.extend(recording.by_site.sites.iter().map(|site| {
                let chain = |functions: &[Option<&'a str>]| {
                    let mut kept = site.stack.iter().filter_map(|&frame| functions[frame as usize]);
                    std::array::from_fn(|_| kept.next().unwrap_or(""))
                };
                let root = recording.by_site.frames(site).next_back().map_or("", |frame| &frame.function);
                Stack { side, site, key: chain(&keys), name: chain(&names), root }
            }));
        }
        stacks.sort_by_key(|stack| stack.key);
        Self { sides, stacks }
    }

    /// Those beyond noise, in either direction, largest share of their total first.
    pub fn changes(&self) -> Vec<Change> {
        let mut changes = Vec::new();
        for (measure, total) in self.measures() {
            for group in self.stacks.chunk_by(|one, other| one.key == other.key) {
                let [old, new] = sums(group, |it| measure.of(&it.site.usage));
                if (new - old).abs() > self.noise(measure, [old, new]).max(total * LISTED_SHARE) {
                    changes.push(((new - old).abs() / total.max(1.0), self.change(group, measure)));
                }
            }
        }
        changes.sort_by(|one, other| other.0.total_cmp(&one.0));
        changes.into_iter().map(|(_, change)| change).collect()
    }

    pub fn regressions(&self, threshold: f64) -> Vec<Change> {
        let search = |(measure, total): (Measure, f64)| {
            let least = total * LEAST_SHARE.max(threshold / 4.0);
            let is_regression = |group: &[Stack<'_>], moved: f64| {
                let figures @ [old, new] = sums(group, |it| measure.of(&it.site.usage));
                let allowed = (old * threshold).max(least).max(self.noise(measure, figures));
                new - old - moved > allowed && (measure != Measure::PeakLiveBytes || self.holds_more(group, allowed))
            };
            self.search(&self.stacks, 0, 0.0, measure, &is_regression)
        };
        self.measures().flat_map(search).collect()
    }

    /// Splits stacks by their function at `depth`. Gives the regressions, each with as many callers as narrow it down.
    ///
    /// `moved` is how much may have come to these stacks from other threads.
    fn search(
        &self,
        stacks: &[Stack<'a>],
        depth: usize,
        moved: f64,
        measure: Measure,
        is_regression: &dyn Fn(&[Stack<'a>], f64) -> bool,
    ) -> Vec<Change> {
        if depth == DEPTH {
            return Vec::new();
        }
        let groups = || stacks.chunk_by(|one, other| one.key[depth] == other.key[depth]);
        // A task that the main thread took in one run, and a worker in the other, only has other callers.
        let mut shrinkage = HashMap::<&str, f64>::default();
        for group in groups().filter(|_| depth > 0) {
            growth_by_root(group, measure).for_each(|(root, it)| *shrinkage.entry(root).or_default() -= it.min(0.0));
        }
        let all_shrinkage: f64 = shrinkage.values().sum();
        let judge = |group| {
            let root =
                growth_by_root(group, measure).max_by(|one, other| one.1.total_cmp(&other.1)).unwrap_or_default();
            let moved = moved + all_shrinkage - shrinkage.get(root.0).unwrap_or(&0.0);
            let narrower = self.search(group, depth + 1, moved, measure, is_regression);
            if narrower.is_empty() && is_regression(group, moved) {
                vec![self.change(group, measure)]
            } else {
                narrower
            }
        };
        // How much a function holds at once depends on the schedule if several threads call it.
        let is_serial =
            |group: &[Stack<'_>]| group.iter().all(|it| !it.site.usage.is_shared && it.root == group[0].root);
        groups().filter(|group| measure != Measure::PeakLiveBytes || is_serial(group)).flat_map(judge).collect()
    }

    /// Whether a site's own peak has grown too. Otherwise the program's peak may only have come at another moment.
    fn holds_more(&self, group: &[Stack<'_>], allowed: f64) -> bool {
        let figures @ [old, new] = sums(group, |it| it.site.usage.most_bytes);
        new - old > allowed.max(self.noise(Measure::PeakLiveBytes, figures))
    }

    /// Each with its old total. A sample by bytes says little about the number of small blocks.
    fn measures(&self) -> impl Iterator<Item = (Measure, f64)> {
        let is_sampled = self.sides.iter().any(|side| side.summary().sample_bytes.is_some());
        let measures = Measure::VARIANTS.iter().filter(move |&&it| !is_sampled || it != Measure::Allocations);
        measures.map(|&measure| (measure, self.sides[0].total(measure)))
    }

    /// The variance of an estimate of bytes is at most those bytes times the distance between samples. A low estimate
    /// would understate its own variance, so both sides take the mean.
    fn noise(&self, measure: Measure, [old, new]: [f64; 2]) -> f64 {
        let distances = self.sides.map(|side| side.summary().sample_bytes.unwrap_or(0) as f64);
        let bytes = if distances.contains(&0.0) { old.max(new) } else { (old + new) / 2.0 };
        let variance = bytes * (distances[0] + distances[1]);
        (STANDARD_ERRORS * variance.sqrt()).max(self.sides[0].noise(measure)).max(self.sides[1].noise(measure))
    }

    /// It is named after the functions that changed most, which may be new ones.
    fn change(&self, group: &[Stack<'a>], measure: Measure) -> Change {
        let figure = |stack: &Stack<'_>| measure.of(&stack.site.usage);
        let [old, new] = sums(group, figure);
        let larger_side = usize::from(new >= old);
        let mut by_name = BTreeMap::<Chain<'_>, f64>::new();
        for stack in group {
            *by_name.entry(stack.name).or_default() +=
                figure(stack) * if stack.side == larger_side { 1.0 } else { -1.0 };
        }
        let rank = |stack: &Stack<'_>| (stack.side == larger_side, by_name[&stack.name] as i64, figure(stack) as u64);
        let chosen = group.iter().max_by_key(|stack| rank(stack)).expect("a group has a stack");
        let frames: Vec<_> = self.sides[chosen.side].by_site.frames(chosen.site).cloned().collect();
        let functions: Vec<_> = chosen.name.into_iter().filter(|function| !function.is_empty()).collect();
        let site = if functions.is_empty() { frames[0].function.clone() } else { functions.join(" < ") };
        Change { measure, old: old.round() as u64, new: new.round() as u64, site: Some(printable(&site)), frames }
    }
}

/// For the old trace and for the new one.
fn sums(stacks: &[Stack<'_>], figure: impl Fn(&Stack<'_>) -> f64) -> [f64; 2] {
    [0, 1].map(|side| stacks.iter().filter(|stack| stack.side == side).map(&figure).sum())
}

fn growth_by_root<'a>(stacks: &[Stack<'a>], measure: Measure) -> impl Iterator<Item = (&'a str, f64)> {
    let mut growth = BTreeMap::<&str, f64>::new();
    for stack in stacks {
        *growth.entry(stack.root).or_default() += measure.of(&stack.site.usage) * [-1.0, 1.0][stack.side];
    }
    growth.into_iter()
}
