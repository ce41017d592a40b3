//! Compares two recordings of a program, by totals and by call site.
//!
//! Two runs of one program differ too. So a growth counts only where the schedule of the threads, the sampling of the
//! sites and small accidents cannot account for it.

mod measure;
mod recording;
mod sites;

use lma_replayer::Status;
use lmatrace::{Ending, GapCause};
use serde::Serialize;
use strum::VariantArray;

pub use measure::{Change, Measure};
pub use recording::Recording;

#[derive(Debug, Serialize)]
pub struct Diff {
    /// `None` without a threshold, unless a trace is cut short.
    pub status: Option<Status>,
    /// Why it is INCOMPLETE.
    pub reason: Option<String>,
    pub regressions: Vec<Change>,
    pub totals: Vec<Change>,
    /// The changes that are more than noise, largest share of their total first.
    pub sites: Vec<Change>,
    pub notes: Vec<String>,
}

impl Diff {
    /// `threshold` is the growth that fails, such as 0.1 for a tenth.
    pub fn of(old: &Recording, new: &Recording, threshold: Option<f64>) -> Self {
        let total = |&measure: &Measure| {
            let [old, new] = [old, new].map(|it| it.total(measure) as u64);
            Change { measure, old, new, site: None, frames: Vec::new() }
        };
        let totals: Vec<_> = Measure::VARIANTS.iter().map(total).collect();
        let (mut regressions, mut notes) = (Vec::new(), Vec::new());
        for change in &totals {
            let (measure, allowed) = (change.measure, threshold.unwrap_or(f64::INFINITY) * change.old.max(1) as f64);
            let growth = change.new as f64 - change.old as f64;
            let noise = old.noise(measure).max(new.noise(measure));
            if growth <= allowed {
                continue;
            }
            if growth <= noise {
                notes.push(format!("The growth in {measure} is too small to tell from what differs between two runs."));
            } else if measure == Measure::PeakLiveBytes && new.peak_growth_in_any_schedule(old) <= allowed.max(noise) {
                notes.push(format!("The timing of the threads or processes can account for the growth in {measure}."));
            } else {
                regressions.push(change.clone());
            }
        }

        let mut sites = Vec::new();
        match [old, new].map(|it| it.summary().has_sites) {
            [true, true] => {
                let matched = sites::Matched::new(old, new);
                sites = matched.changes();
                regressions.extend(threshold.into_iter().flat_map(|threshold| matched.regressions(threshold)));
                let is_sampled = [old, new].iter().any(|it| it.summary().sample_bytes.is_some());
                notes.extend(is_sampled.then(|| "The figures of sites are estimated from a sample.".into()));
            }
            _ => {
                notes.push("Only totals are compared. To see which code changed, record both with --stacks all.".into())
            }
        }

        regressions.retain(|change| is_comparable(old, new, change.measure));
        let lack = |(name, it): (&str, &Recording)| Some(format!("the {name} trace {}", it.lack()?));
        let is_cut_short = [old, new].iter().any(|it| it.summary().ending == Ending::CutShort);
        let reason = [("old", old), ("new", new)].into_iter().find_map(lack);
        let reason = reason.filter(|_| regressions.is_empty() && (threshold.is_some() || is_cut_short));
        let status = match reason {
            Some(_) => Some(Status::Incomplete),
            None => threshold.map(|_| if regressions.is_empty() { Status::Pass } else { Status::Fail }),
        };
        Self { status, reason, regressions, totals, sites, notes }
    }
}

/// Whether a growth holds whatever the traces lack. What is missing from the new one could only add to it, unless that
/// would have freed something.
fn is_comparable(old: &Recording, new: &Recording, measure: Measure) -> bool {
    let (old, new) = (old.summary(), new.summary());
    let is_whole_program = |cause| !matches!(cause, GapCause::Lost | GapCause::Attached);
    old.ending == Ending::Complete
        && old.calls > 0
        && old.gaps.iter().all(|gap| new.gaps.contains(gap))
        && new.gaps.iter().all(|gap| is_whole_program(gap.cause))
        && (new.ending == Ending::Complete || measure != Measure::LiveBytesAtEnd)
}
