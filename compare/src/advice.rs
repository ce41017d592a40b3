//! From the figures to one recommendation.

use crate::interval::leaders;
use crate::units::{bytes, seconds};
use crate::{Entry, Interval, Program, Recommendation, Workload, preload};

/// A change of allocator is not worth less than this share of a real run, nor less than this many seconds.
const WORTHWHILE_SHARE: f64 = 0.01;
const WORTHWHILE_SECONDS: f64 = 0.001;
/// A leaner candidate is worth a mention from this much on.
const WORTHWHILE_BYTES: u64 = 1 << 20;

type Figure = fn(&Entry) -> Option<Interval>;

const REPLAY_TIME: Figure = |entry| entry.seconds;
const REAL_TIME: Figure = |entry| Some(entry.real.as_ref()?.seconds);
const REAL_CPU_TIME: Figure = |entry| Some(entry.real.as_ref()?.cpu_seconds);
const REAL_PEAK: Figure = |entry| Some(entry.real.as_ref()?.peak_rss_bytes);

pub fn recommend(entries: &[Entry], workload: &Workload, program: Option<&Program>) -> Option<Recommendation> {
    let sound: Vec<_> = entries.iter().filter(|entry| entry.is_contender() && entry.real_failure.is_none()).collect();
    let baseline = sound.iter().copied().find(|entry| entry.is_baseline());
    let Choice { entry, tied, tiebreak, confirmed } = choose(&sound, baseline)?;

    let mut reasons = Vec::new();
    match baseline {
        _ if sound.len() == 1 => {
            reasons.push("It is the only candidate that could be measured and did not fail.".into())
        }
        Some(baseline) if baseline.name == entry.name => {
            reasons.push("No other candidate is faster by enough to measure and to matter.".into());
        }
        Some(baseline) => reasons.extend(gains(entry, baseline)),
        None => reasons.extend(entry.seconds.map(|time| format!("The replay takes {} with it.", seconds(time.median)))),
    }
    if !tied.is_empty() {
        reasons.push(format!(
            "In speed it ties with {}{}.",
            tied.join(", "),
            tiebreak.map(|it| format!("; {it} decides")).unwrap_or_default()
        ));
    }
    reasons.extend(leaner(entry, &sound));
    if !confirmed && sound.len() > 1 {
        reasons.push(doubt(entry, workload).into());
    }
    let apply = preload::command(entry, program).unwrap_or_else(|obstacle| {
        reasons.push(obstacle.into());
        None
    });
    let headline = format!("{} {}", if entry.is_baseline() { "Keep" } else { "Use" }, entry.name);
    Some(Recommendation { name: entry.name.clone(), headline, apply, confirmed, reasons })
}

struct Choice<'a> {
    entry: &'a Entry,
    /// By real time, or by replay if there is none.
    tied: Vec<String>,
    /// The figure that set it apart from those.
    tiebreak: Option<&'static str>,
    confirmed: bool,
}

/// Each figure in turn breaks the ties of the one before. What is still tied goes to the baseline, or to the leanest.
fn choose<'a>(sound: &[&'a Entry], baseline: Option<&'a Entry>) -> Option<Choice<'a>> {
    let narrow = |pool: &[&'a Entry], figure: Figure| leaders(pool.iter().copied(), figure);
    let has = |pool: &[&Entry], entry: &Entry| pool.iter().any(|member| member.name == entry.name);
    // Real runs overrule the replay, unless its leaders are all among those that could not be run.
    let was_run = narrow(sound, REPLAY_TIME).iter().any(|entry| entry.real.is_some());
    let level = narrow(sound, if was_run { REAL_TIME } else { REPLAY_TIME });
    let real = if was_run { narrow(&level, REAL_CPU_TIME) } else { sound.to_vec() };
    let fastest = narrow(&real, REPLAY_TIME);
    let leanest = narrow(&fastest, if was_run { REAL_PEAK } else { Entry::peak_interval });
    let mut entry = *leanest.first().or(fastest.first())?;

    let stages = [(&real, "CPU time"), (&fastest, "the replay"), (&leanest, "memory")];
    let mut tiebreak = stages.into_iter().find(|(pool, _)| pool.len() == 1).map(|(_, figure)| figure);
    let mut confirmed = was_run && baseline.map_or(real.len() == 1, |baseline| !has(&real, baseline));
    if let Some(baseline) = baseline
        && (has(&fastest, baseline) || !is_worthwhile(entry, baseline, confirmed))
    {
        (entry, tiebreak) = (baseline, None);
        confirmed = was_run && !sound.iter().any(|other| may_hide_gain(other, baseline));
    }
    let others = level.iter().filter(|other| other.name != entry.name && has(&level, entry));
    Some(Choice { entry, tied: others.map(|other| other.name.clone()).collect(), tiebreak, confirmed })
}

fn is_worthwhile(entry: &Entry, baseline: &Entry, confirmed: bool) -> bool {
    let saved =
        |figure: Figure| figure(baseline).zip(figure(entry)).map(|(before, after)| before.median - after.median);
    if confirmed {
        return [REAL_TIME, REAL_CPU_TIME].into_iter().filter_map(saved).any(|saved| saved >= WORTHWHILE_SECONDS);
    }
    predicted_gain(entry, baseline).is_some() && saved(REAL_CPU_TIME).is_none_or(|saved| saved > 0.0)
}

/// The seconds that the replay saves, if they matter.
fn predicted_gain(entry: &Entry, baseline: &Entry) -> Option<f64> {
    let least = REAL_CPU_TIME(baseline).map_or(0.0, |run| run.median * WORTHWHILE_SHARE).max(WORTHWHILE_SECONDS);
    Some(REPLAY_TIME(baseline)?.median - REPLAY_TIME(entry)?.median).filter(|&saved| saved >= least)
}

/// Whether the real runs leave room for half of the predicted gain, and so do not show that there is none.
fn may_hide_gain(entry: &Entry, baseline: &Entry) -> bool {
    let room = REAL_TIME(baseline).zip(REAL_TIME(entry)).map(|(before, after)| before.high - after.low);
    room.zip(predicted_gain(entry, baseline)).is_some_and(|(room, gain)| room >= gain / 2.0)
}

fn gains(entry: &Entry, baseline: &Entry) -> Vec<String> {
    let pair = |figure: Figure| figure(entry).zip(figure(baseline)).map(|(ours, theirs)| (ours.median, theirs.median));
    let change = |(ours, theirs): (f64, f64), unit: fn(f64) -> String| {
        let percent = (ours / theirs.max(f64::MIN_POSITIVE) - 1.0) * 100.0;
        format!("{} against {} with {} ({percent:+.0}%)", unit(ours), unit(theirs), baseline.name)
    };
    let real = pair(REAL_TIME).map(|time| format!("The real program takes {}.", change(time, seconds)));
    let predicted = pair(REPLAY_TIME).map(|(ours, theirs)| {
        let outcome = if ours <= theirs { "saved" } else { "lost" };
        format!("The replay predicts {} of allocator time {outcome}.", seconds((theirs - ours).abs()))
    });
    let memory = match pair(REAL_PEAK) {
        Some(peak) => Some(format!("Its memory peaks at {}.", change(peak, bytes))),
        None => pair(Entry::peak_interval).map(|peak| format!("The heap peaks at {}.", change(peak, bytes))),
    };
    [real, predicted, memory].into_iter().flatten().collect()
}

fn leaner(entry: &Entry, sound: &[&Entry]) -> Option<String> {
    let leanest = leaders(sound.iter().copied(), Entry::peak_interval);
    let lean = leanest.iter().find(|lean| lean.is_baseline()).or(leanest.first())?;
    let (less, more) = (lean.peak_rss_bytes?, entry.peak_rss_bytes?);
    let is_leaner = less + WORTHWHILE_BYTES <= more && leanest.iter().all(|lean| lean.name != entry.name);
    let (less, more) = (bytes(less as f64), bytes(more as f64));
    is_leaner.then(|| format!("If memory matters more, take {}: its heap peaks at {less}, not {more}.", lean.name))
}

fn doubt(entry: &Entry, workload: &Workload) -> &'static str {
    match (&entry.real, workload.is_threaded) {
        (Some(_), _) => "Not confirmed: the real runs vary too much to show the difference. A longer --time may.",
        (None, true) => "This rests on replay alone, which ranks threaded programs poorly: try it on the real one.",
        (None, false) => "This rests on replay alone, which leaves out the program's own work and caches.",
    }
}

#[cfg(test)]
mod tests {
    use lma_replayer::Candidate;

    use super::*;
    use crate::RealRuns;

    fn about(median: f64, spread: f64) -> Interval {
        Interval { median, low: median - spread, high: median + spread }
    }

    /// A real time comes with its spread.
    fn entry(name: &str, replay: f64, real: Option<(f64, f64)>) -> Entry {
        let real = real.map(|(median, spread)| about(median, spread));
        Entry {
            name: name.into(),
            seconds: Some(about(replay, replay / 50.0)),
            real: real.map(|time| RealRuns {
                runs: 5,
                seconds: time,
                cpu_seconds: time,
                peak_rss_bytes: about(9.0, 1.0),
            }),
            ..Candidate::empty().into()
        }
    }

    /// The first is the baseline.
    fn chosen<const N: usize>(entries: [Entry; N]) -> (String, bool) {
        let choice = choose(&entries.each_ref(), Some(&entries[0])).unwrap();
        (choice.entry.name.clone(), choice.confirmed)
    }

    #[test]
    fn real_runs_overrule_the_replay() {
        let real = |median| Some((median, 0.01));
        let entries = [entry("old", 0.3, real(1.0)), entry("a", 0.1, real(0.9)), entry("b", 0.2, real(0.8))];
        assert_eq!(chosen(entries), ("b".into(), true));
        assert_eq!(chosen([entry("old", 0.3, real(1.0)), entry("a", 0.1, real(1.2))]), ("old".into(), true));
    }

    #[test]
    fn a_tie_in_real_time_is_named_with_what_broke_it() {
        let entries = [
            entry("old", 0.3, Some((1.0, 0.01))),
            entry("a", 0.2, Some((0.5, 0.1))),
            entry("b", 0.1, Some((0.6, 0.1))),
        ];
        let choice = choose(&entries.each_ref(), Some(&entries[0])).unwrap();
        assert_eq!((&*choice.entry.name, choice.tied, choice.tiebreak), ("b", vec!["a".into()], Some("the replay")));
    }

    #[test]
    fn noisy_real_runs_neither_confirm_nor_overrule() {
        let entries = [entry("old", 0.3, Some((1.0, 0.3))), entry("a", 0.1, Some((0.9, 0.3)))];
        assert_eq!(chosen(entries), ("a".into(), false));
        let slower = |spread| chosen([entry("old", 0.3, Some((1.0, spread))), entry("a", 0.1, Some((1.01, spread)))]);
        assert_eq!([slower(0.3), slower(0.02)], [("old".into(), false), ("old".into(), true)]);
    }

    #[test]
    fn a_tie_or_a_trifle_keeps_the_baseline() {
        assert_eq!(chosen([entry("old", 0.300, None), entry("a", 0.295, None)]).0, "old");
        assert_eq!(chosen([entry("old", 0.0003, None), entry("a", 0.0001, None)]).0, "old");
        assert_eq!(chosen([entry("old", 0.03, Some((9.0, 0.3))), entry("a", 0.01, Some((8.9, 0.3)))]).0, "old");
    }

    #[test]
    fn a_leader_that_cannot_be_preloaded_is_chosen_unconfirmed() {
        let entries =
            [entry("old", 0.3, Some((1.0, 0.01))), entry("a", 0.2, Some((0.9, 0.01))), entry("port", 0.1, None)];
        assert_eq!(chosen(entries), ("port".into(), false));
    }
}
