//! Puts the choice into words.

use super::choice::{self, Choice, Figure, Ground, REAL_CPU_TIME, REAL_MEAN, REAL_PEAK, REAL_TIME, REPLAY_TIME};
use super::preload;
use super::result::{Entry, Recommendation};
use crate::interval::leaders;
use crate::program::Program;
use crate::units::{bytes, seconds};
use crate::workload::Workload;

/// A leaner candidate is worth a mention from this much on.
const WORTHWHILE_BYTES: f64 = (1 << 20) as f64;

pub fn recommend(entries: &[Entry], workload: &Workload, program: Option<&Program>) -> Option<Recommendation> {
    let program_seconds = program.map(|program| program.recorded.cpu_seconds);
    let by_speed = choice::choose(entries, program_seconds);
    // Where there is no baseline and the fastest tie, memory may still decide.
    let tied = entries.iter().filter(|entry| entry.can_be_advised() && !entries.iter().any(|it| it.is_baseline));
    let fastest = by_speed.as_ref().map_or_else(|| leaders(tied, REPLAY_TIME), |choice| vec![choice.entry]);
    let leaner_than = |fastest| Some((choice::leaner(entries, fastest, workload.duration?.as_secs_f64())?, fastest));
    let by_memory = fastest.iter().copied().find_map(leaner_than);
    let (Choice { entry, ground }, fastest) = by_memory.or(by_speed.zip(fastest.first().copied()))?;
    let sound: Vec<_> = entries.iter().filter(|entry| entry.can_be_advised()).collect();
    let baseline = entries.iter().find(|entry| entry.is_baseline);
    let confirmed = matches!(ground, Ground::FasterInRealRuns | Ground::NoGainInRealRuns | Ground::LeanerInRealRuns);
    let has_rivals = sound.iter().any(|other| other.name != entry.name);

    let mut reasons = match (ground, baseline) {
        _ if !has_rivals && !confirmed => {
            vec!["It is the only candidate that could be measured and did not fail.".into()]
        }
        (Ground::TooShort, _) => vec!["The trace is too short to tell allocators apart. Record more work.".into()],
        (Ground::FasterInRealRuns | Ground::FasterInReplay, Some(baseline)) => gains(entry, baseline),
        (Ground::LeanerInRealRuns | Ground::LeanerInReplay, _) => {
            let mut reasons = gains(entry, fastest);
            reasons.insert(0, format!("It needs far less memory than {}, and costs little or no speed.", fastest.name));
            reasons
        }
        (Ground::NoBaseline, _) => {
            Vec::from_iter(entry.seconds.map(|time| format!("The replay takes {} with it.", seconds(time.median))))
        }
        _ => vec!["No other candidate is faster by enough to measure and to matter.".into()],
    };
    if has_rivals && ground != Ground::TooShort {
        reasons.extend(tie(entry, &sound));
        reasons.extend(leaner(entry, &sound));
        if ground == Ground::NoGainSeen {
            reasons.extend(sound.iter().filter_map(|rival| {
                let gain = seconds(choice::predicted_gain(rival, entry, program_seconds)?);
                REAL_TIME(rival).map(|_| format!("The replay predicts that {} saves {gain}.", rival.name))
            }));
        }
        reasons.extend((!confirmed).then(|| doubt(entry, &sound, workload).into()));
    }
    if let (None, None, Some(baseline)) = (program, workload.allocator(), baseline) {
        reasons.push(format!("This trace does not name its program's allocator, so {} is assumed.", baseline.name));
    }
    let apply = preload::command(entry, program, false).unwrap_or_else(|obstacle| {
        reasons.push(obstacle);
        None
    });
    if apply.is_some() && entry.real.is_none() {
        reasons.push("The line has not been tried. It has no effect behind a wrapper that resets LD_PRELOAD, or on an allocator \
             that is compiled into the program.".into());
    }
    Some(Recommendation {
        name: entry.name.clone(),
        headline: format!("{} {}", if entry.is_baseline { "Keep" } else { "Use" }, entry.name),
        apply_with_arguments: preload::command(entry, program, true).ok().flatten().or(apply.clone()),
        apply,
        confirmed,
        reasons,
    })
}

fn tie(entry: &Entry, sound: &[&Entry]) -> Option<String> {
    let figure = if REAL_TIME(entry).is_some() { REAL_TIME } else { REPLAY_TIME };
    let own = figure(entry)?;
    let overlaps = |other: &Entry| figure(other).is_some_and(|it| it.low <= own.high && own.low <= it.high);
    let tied: Vec<_> = sound.iter().filter(|it| it.name != entry.name && overlaps(it)).map(|it| &*it.name).collect();
    (!tied.is_empty()).then(|| format!("In speed it ties with {}.", tied.join(", ")))
}

fn gains(entry: &Entry, baseline: &Entry) -> Vec<String> {
    let pair = |figure: Figure| figure(entry).zip(figure(baseline)).map(|(ours, theirs)| (ours.median, theirs.median));
    let change = |(ours, theirs): (f64, f64), unit: fn(f64) -> String| {
        let percent = (ours / theirs.max(f64::MIN_POSITIVE) - 1.0) * 100.0;
        format!("{} against {} with {} ({percent:+.0}%)", unit(ours), unit(theirs), baseline.name)
    };
    let real = pair(REAL_TIME).map(|time| format!("The real program takes {}.", change(time, seconds)));
    let cpu = pair(REAL_CPU_TIME).map(|time| format!("Its CPU time is {}.", change(time, seconds)));
    let predicted = pair(REPLAY_TIME).map(|(ours, theirs)| {
        let outcome = if ours <= theirs { "saved" } else { "lost" };
        format!("The replay predicts {} of allocator time {outcome}.", seconds((theirs - ours).abs()))
    });
    let memory = match pair(REAL_PEAK) {
        Some(peak) => Some(format!("Its memory peaks at {}.", change(peak, bytes))),
        None => pair(Entry::peak_interval).map(|peak| format!("The heap peaks at {}.", change(peak, bytes))),
    };
    let mean = pair(REAL_MEAN).or(pair(Entry::mean_interval));
    let mean = mean.filter(|(ours, theirs)| (ours - theirs).abs() >= WORTHWHILE_BYTES);
    let mean = mean.map(|mean| format!("Over the program's time it averages {}.", change(mean, bytes)));
    [real, cpu, predicted, memory, mean].into_iter().flatten().collect()
}

fn leaner(entry: &Entry, sound: &[&Entry]) -> Option<String> {
    let leanest = choice::leanest(sound.iter().copied());
    let lean = leanest.iter().find(|lean| lean.is_baseline).or(leanest.first())?;
    let (less, more) = (lean.memory_interval()?.median, entry.memory_interval()?.median);
    let is_leaner = less + WORTHWHILE_BYTES <= more && leanest.iter().all(|lean| lean.name != entry.name);
    let (less, more) = (bytes(less), bytes(more));
    let figure = if lean.mean_interval().is_some() { "averages" } else { "peaks at" };
    is_leaner.then(|| format!("If memory matters more, take {}: its heap {figure} {less}, not {more}.", lean.name))
}

fn doubt(entry: &Entry, sound: &[&Entry], workload: &Workload) -> &'static str {
    let was_run = REAL_TIME(entry).is_some() && sound.iter().filter(|it| REAL_TIME(it).is_some()).count() > 1;
    match (was_run, workload.is_threaded) {
        (true, _) => "Not confirmed: the real runs vary too much to rule out a difference. A longer --time may.",
        (false, true) => "This rests on replay alone, which ranks threaded programs poorly: try it on the real one.",
        (false, false) => "This rests on replay alone, which leaves out the program's own work and caches.",
    }
}
