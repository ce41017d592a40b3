//! Decides from the figures which allocator to use.

use lma_replayer::Status;

use super::result::Entry;
use crate::interval::{Interval, leaders};

/// A replay that is over sooner than this mostly measures how the allocators start.
const SHORTEST_REPLAY_SECONDS: f64 = 0.002;
/// A change of allocator must save this many seconds.
const WORTHWHILE_SECONDS: f64 = 0.001;
/// If only the replay shows the gain, it must also be these shares of the replay and of the program's CPU time.
const WORTHWHILE_SHARE_OF_REPLAY: f64 = 0.05;
const WORTHWHILE_SHARE_OF_PROGRAM: f64 = 0.01;
/// Real runs confirm the baseline only if they leave no room for a gain of this share.
const UNSEEN_SHARE: f64 = 0.05;
/// Memory outweighs a little speed if it saves both this share and this many bytes over the program's time.
const WORTHWHILE_SHARE_OF_MEMORY: f64 = 0.3;
const WORTHWHILE_BYTES: f64 = (16 << 20) as f64;
/// Its peak may then be higher by this share.
const HIGHER_PEAK: f64 = 0.25;

pub type Figure = fn(&Entry) -> Option<Interval>;

pub const REPLAY_TIME: Figure = |entry| entry.seconds;
pub const REAL_TIME: Figure = |entry| Some(entry.enough_real_runs()?.seconds);
pub const REAL_CPU_TIME: Figure = |entry| Some(entry.enough_real_runs()?.cpu_seconds);
pub const REAL_PEAK: Figure = |entry| Some(entry.enough_real_runs()?.peak_rss_bytes);
pub const REAL_MEAN: Figure = |entry| entry.enough_real_runs()?.mean_rss_bytes;

/// What a choice rests on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ground {
    FasterInRealRuns,
    FasterInReplay,
    /// It needs far less memory than the fastest, and is about as fast.
    LeanerInRealRuns,
    LeanerInReplay,
    /// The best of the others, since the baseline has failed or is not among the candidates.
    NoBaseline,
    // With these the baseline stays.
    NoGainInRealRuns,
    NoGainSeen,
    TooShort,
}

pub struct Choice<'a> {
    pub entry: &'a Entry,
    pub ground: Ground,
}

/// `program_seconds` is the CPU time of the recorded run. `None` if the figures allow no choice.
pub fn choose(entries: &[Entry], program_seconds: Option<f64>) -> Option<Choice<'_>> {
    let sound: Vec<_> = entries.iter().filter(|entry| entry.can_be_advised()).collect();
    let rivals: Vec<_> = sound.iter().copied().filter(|entry| !entry.is_baseline).collect();
    let has_failed = |entry: &Entry| entry.status.exit_code() == 1 || entry.status == Status::ResourceKill;
    let baseline = entries.iter().find(|entry| entry.is_baseline);
    let slowest = sound.iter().filter_map(|entry| entry.seconds).map(|time| time.median).reduce(f64::max)?;
    let is_too_short = baseline.and_then(REPLAY_TIME).map_or(slowest, |time| time.median) < SHORTEST_REPLAY_SECONDS;
    let fastest = leaders(sound.iter().copied(), REPLAY_TIME);

    let Some(baseline) = baseline.filter(|entry| !has_failed(entry)) else {
        let is_clear = baseline.is_some() || rivals.len() == 1 || (fastest.len() == 1 && !is_too_short);
        return best(rivals).filter(|_| is_clear).map(|entry| Choice { entry, ground: Ground::NoBaseline });
    };
    REPLAY_TIME(baseline).or(REAL_TIME(baseline))?;
    if is_too_short {
        return Some(Choice { entry: baseline, ground: Ground::TooShort });
    }
    if let Some(entry) = best(rivals.iter().copied().filter(|rival| wins_real_runs(rival, baseline)).collect()) {
        return Some(Choice { entry, ground: Ground::FasterInRealRuns });
    }
    let gain = |rival: &Entry| predicted_gain(rival, baseline, program_seconds);
    // Real runs overrule the replay, unless none of its leaders could be run.
    if fastest.iter().all(|leader| REAL_TIME(leader).is_none())
        && let Some(entry) = best(fastest.into_iter().filter(|leader| gain(leader).is_some()).collect())
    {
        return Some(Choice { entry, ground: Ground::FasterInReplay });
    }

    let rules_out_gain = |rival: &&Entry| {
        let (before, after) = REAL_TIME(baseline).zip(REAL_TIME(rival))?;
        let least = gain(rival).map_or(f64::INFINITY, |gain| gain / 2.0).min(before.median * UNSEEN_SHARE);
        Some(before.high - after.low < least)
    };
    let verdicts: Vec<_> = rivals.iter().filter_map(rules_out_gain).collect();
    let is_confirmed = !verdicts.is_empty() && !verdicts.contains(&false);
    Some(Choice { entry: baseline, ground: if is_confirmed { Ground::NoGainInRealRuns } else { Ground::NoGainSeen } })
}

/// By memory over the program's time, and among those that tie in that by the peak.
pub fn leanest<'a>(entries: impl IntoIterator<Item = &'a Entry>) -> Vec<&'a Entry> {
    leaders(leaders(entries, Entry::memory_interval), Entry::peak_interval)
}

/// A choice to make in place of `fastest`, for a program that runs this many `seconds`.
pub fn leaner<'a>(entries: &'a [Entry], fastest: &Entry, seconds: f64) -> Option<Choice<'a>> {
    let pair = |rival: &Entry, figure: Figure| figure(fastest).zip(figure(rival));
    let saves = |(before, after): (Interval, Interval), share: f64| {
        after.high < before.low && before.median - after.median >= WORTHWHILE_BYTES.max(before.median * share)
    };
    let ground = |rival: &Entry| {
        let loss = |figure| clear_gain(fastest, rival, figure).unwrap_or(0.0);
        let (before, after) = pair(rival, Entry::peak_interval)?;
        let is_leaner = saves(pair(rival, Entry::mean_interval)?, WORTHWHILE_SHARE_OF_MEMORY);
        if !is_leaner || after.median > before.median * (1.0 + HIGHER_PEAK) {
            return None;
        }
        let Some(time) = REAL_TIME(fastest) else {
            return (loss(REPLAY_TIME) <= seconds * WORTHWHILE_SHARE_OF_PROGRAM).then_some(Ground::LeanerInReplay);
        };
        // The real figure includes what is not heap, so no share of it is asked for.
        let is_borne_out = saves(pair(rival, REAL_MEAN)?, 0.0);
        let is_as_fast = loss(REAL_TIME).max(loss(REAL_CPU_TIME)) <= time.median * UNSEEN_SHARE;
        (is_borne_out && is_as_fast).then_some(Ground::LeanerInRealRuns)
    };
    let able = leanest(entries.iter().filter(|rival| rival.can_be_advised() && ground(rival).is_some()));
    let entry = able.iter().copied().find(|entry| entry.is_baseline).or_else(|| best(able.clone()))?;
    Some(Choice { entry, ground: ground(entry)? })
}

/// The seconds saved, if the intervals are apart.
fn clear_gain(rival: &Entry, baseline: &Entry, figure: Figure) -> Option<f64> {
    let (before, after) = figure(baseline).zip(figure(rival)).filter(|(before, after)| after.high < before.low)?;
    Some(before.median - after.median).filter(|&saved| saved >= WORTHWHILE_SECONDS)
}

/// Less CPU time is a gain too, as for a program that mostly waits, unless the program clearly takes longer.
fn wins_real_runs(rival: &Entry, baseline: &Entry) -> bool {
    clear_gain(rival, baseline, REAL_TIME).is_some()
        || (clear_gain(rival, baseline, REAL_CPU_TIME).is_some() && clear_gain(baseline, rival, REAL_TIME).is_none())
}

/// The seconds that the replay saves, if they matter.
pub fn predicted_gain(rival: &Entry, baseline: &Entry, program_seconds: Option<f64>) -> Option<f64> {
    let of_replay = REPLAY_TIME(baseline)?.median * WORTHWHILE_SHARE_OF_REPLAY;
    let of_program = program_seconds.unwrap_or(0.0) * WORTHWHILE_SHARE_OF_PROGRAM;
    clear_gain(rival, baseline, REPLAY_TIME).filter(|&saved| saved >= of_replay.max(of_program))
}

/// Each figure in turn breaks the ties of the one before.
fn best(mut pool: Vec<&Entry>) -> Option<&Entry> {
    for figure in
        [REAL_TIME, REAL_CPU_TIME, REPLAY_TIME, REAL_MEAN, REAL_PEAK, Entry::mean_interval, Entry::peak_interval]
    {
        if pool.iter().all(|entry| figure(entry).is_some()) {
            pool = leaders(pool, figure);
        }
    }
    pool.first().copied()
}

#[cfg(test)]
mod tests {
    use lma_replayer::Candidate;

    use super::Ground::*;
    use super::*;
    use crate::compare::result::{FEWEST_REAL_RUNS, Memory, RealRuns};

    fn about(median: f64, spread: f64) -> Interval {
        Interval { median, low: median - spread, high: median + spread }
    }

    /// The one named `old` is the baseline. A real time comes with its spread.
    fn entry(name: &str, replay: f64, real: Option<(f64, f64)>) -> Entry {
        let real = real.map(|(median, spread)| about(median, spread));
        let runs = |time| RealRuns {
            runs: FEWEST_REAL_RUNS,
            seconds: time,
            cpu_seconds: time,
            peak_rss_bytes: about(9.0, 1.0),
            mean_rss_bytes: None,
            is_server: false,
        };
        Entry {
            name: name.into(),
            status: Status::Pass,
            is_baseline: name == "old",
            seconds: Some(about(replay, replay / 50.0)),
            real: real.map(runs),
            candidate: None,
            ..Candidate::empty().into()
        }
    }

    #[track_caller]
    fn assert_choice(entries: &[Entry], name: &str, ground: Ground) {
        let choice = choose(entries, None).unwrap();
        assert_eq!((&*choice.entry.name, choice.ground), (name, ground));
    }

    fn old() -> Entry {
        entry("old", 0.3, Some((1.0, 0.01)))
    }

    #[test]
    fn real_runs_overrule_the_replay() {
        let real = |median| Some((median, 0.01));
        assert_choice(&[old(), entry("a", 0.1, real(0.9)), entry("b", 0.2, real(0.8))], "b", FasterInRealRuns);
        assert_choice(&[old(), entry("a", 0.1, real(1.2)), entry("b", 0.2, None)], "old", NoGainInRealRuns);
        assert_choice(&[old(), entry("a", 0.01, Some((0.02, 0.001)))], "a", FasterInRealRuns);
    }

    #[test]
    fn the_replay_breaks_a_tie_between_two_that_both_beat_the_baseline() {
        assert_choice(
            &[old(), entry("a", 0.2, Some((0.5, 0.1))), entry("b", 0.1, Some((0.6, 0.1)))],
            "b",
            FasterInRealRuns,
        );
    }

    #[test]
    fn a_tie_with_the_baseline_changes_nothing() {
        assert_choice(&[old(), entry("a", 0.1, Some((0.9, 0.3)))], "old", NoGainSeen);
        assert_choice(&[old(), entry("a", 0.3, Some((1.0, 0.3)))], "old", NoGainSeen);
        assert_choice(&[old(), entry("a", 0.1, Some((1.0, 0.01)))], "old", NoGainInRealRuns);
        assert_choice(&[entry("old", 0.300, None), entry("a", 0.295, None)], "old", NoGainSeen);
    }

    #[test]
    fn a_predicted_gain_must_matter_to_the_program() {
        let entries = [entry("old", 0.03, None), entry("a", 0.01, None)];
        let grounds = [0.1, 9.0].map(|seconds| choose(&entries, Some(seconds)).unwrap().ground);
        assert_eq!(grounds, [FasterInReplay, NoGainSeen]);
    }

    fn holding(mebibytes: (f64, f64), real_mean: f64, mut entry: Entry) -> Entry {
        let [mean, peak, real] = [mebibytes.0, mebibytes.1, real_mean].map(|it| about(it * 1048576.0, 9999.0));
        entry.real.iter_mut().for_each(|runs| runs.mean_rss_bytes = Some(real));
        Entry {
            memory: Some(Memory { peak_rss_bytes: peak, mean_rss_bytes: Some(mean), ..Memory::default() }),
            ..entry
        }
    }

    #[test]
    fn far_less_memory_over_time_wins_if_it_costs_little_speed() {
        let ground =
            |fast: Entry, lean: Entry| leaner(&[lean], &holding((90.0, 100.0), 95.0, fast), 10.0).map(|it| it.ground);
        let replayed = |memory, time| ground(entry("old", 0.3, None), holding(memory, 0.0, entry("a", time, None)));
        assert_eq!(replayed((30.0, 105.0), 0.35), Some(LeanerInReplay));
        assert_eq!(
            [replayed((30.0, 105.0), 0.5), replayed((80.0, 85.0), 0.3), replayed((30.0, 150.0), 0.3)],
            [None; 3]
        );
        let run = |mean, time| ground(old(), holding((30.0, 100.0), mean, entry("a", 0.9, Some((time, 0.01)))));
        assert_eq!([run(35.0, 1.03), run(90.0, 1.0), run(35.0, 1.2)], [Some(LeanerInRealRuns), None, None]);
    }

    #[test]
    fn a_short_trace_confirms_nothing() {
        for real in [0.5, 1.0, 2.0] {
            assert_choice(
                &[entry("old", 3e-4, Some((1.0, 0.01))), entry("a", 1e-4, Some((real, 0.01)))],
                "old",
                TooShort,
            );
        }
    }

    #[test]
    fn the_baseline_is_not_confirmed_by_rivals_that_were_ruled_out_or_run_too_seldom() {
        let failed = Entry { real_failure: Some("crashed".into()), ..entry("a", 0.1, None) };
        assert_choice(&[old(), failed], "old", NoGainSeen);
        let mut seldom = entry("a", 0.4, Some((2.0, 0.01)));
        seldom.real.as_mut().unwrap().runs = 2;
        assert_choice(&[old(), seldom], "old", NoGainSeen);
    }

    #[test]
    fn a_leader_that_cannot_be_run_is_chosen_unless_another_has_won_real_runs() {
        assert_choice(&[old(), entry("a", 0.2, Some((1.0, 0.01))), entry("port", 0.1, None)], "port", FasterInReplay);
        assert_choice(&[old(), entry("a", 0.2, Some((0.9, 0.01))), entry("port", 0.1, None)], "a", FasterInRealRuns);
    }

    #[test]
    fn without_a_baseline_a_tie_gives_no_choice() {
        assert!(choose(&[entry("a", 0.300, None), entry("b", 0.295, None)], None).is_none());
        assert_choice(&[entry("a", 0.3, None), entry("b", 0.2, None)], "b", NoBaseline);
        let unknown = Entry { status: Status::Blocked, seconds: None, ..entry("old", 0.0, None) };
        assert!(choose(&[unknown, entry("a", 0.3, None)], None).is_none());
    }
}
