//! A summary as JUnit, Markdown and HTML. The templates lay it out, and every value in them is escaped.

mod sections;

use std::collections::BTreeMap;
use std::path::Path;

use lma_analysis::{html, units};
use lma_replayer::Status;
use minijinja::{Environment, UndefinedBehavior, Value, context};

use crate::summary::Outcome;
use crate::{CaseResult, Run, Summary};

/// File names, with their contents.
pub fn render(run: &Run, summary: &Summary) -> Vec<(&'static str, String)> {
    let values = values(run, summary);
    vec![
        ("junit.xml", fill(include_str!("junit.xml"), &values, xml)),
        ("summary.md", fill(include_str!("summary.md"), &values, markdown)),
        ("report.html", html::fill(include_str!("report.html"), &values)),
    ]
}

fn values(run: &Run, summary: &Summary) -> Value {
    let Run { manifest, plan, .. } = run;
    let describe = |case: &CaseResult| {
        let (outcome, is_optional) = (Outcome::of(case), plan.campaign.is_optional(&case.id));
        context! {
            id => case.id,
            status => case.verdict.status,
            outcome,
            is_optional,
            remark => case.remark(),
            finding => case.verdict.finding.as_ref().map(ToString::to_string),
            seconds => format!("{:.3}", case.seconds),
            time => if case.applies() && case.seconds > 0.0 { units::seconds(case.seconds) } else { String::new() },
        }
    };
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    let position = |name: &str| summary.cases.iter().position(|case| group_of(case) == name);
    summary.cases.iter().for_each(|case| groups.entry(position(group_of(case))).or_default().push(case.clone()));
    let groups = groups.values().map(|cases| {
        context! {
            name => group_of(&cases[0]),
            counts => counts(cases),
            cases => cases.iter().map(describe).collect::<Vec<_>>(),
        }
    });
    let mut trouble: Vec<_> = summary.cases.iter().filter(|case| case.applies() && !case.has_passed()).collect();
    trouble.sort_by_key(|case| Outcome::of(case));
    let findings = summary.findings.iter().map(|finding| {
        let folder = finding.reported.trace.parent().unwrap_or(Path::new(""));
        context! { text => finding.reported.detail.to_string(), folder, ..Value::from_serialize(finding) }
    });
    context! {
        status => summary.status,
        outcome => match summary.status {
            Status::Pass => Outcome::Passed,
            Status::Fail => Outcome::Failed,
            _ => Outcome::NotRun,
        },
        reason => summary.reason,
        gate => summary.gate,
        against => manifest.against.as_ref().map(|it| format!("{}, build {}", it.candidate.name, it.build_id)),
        complete => summary.complete,
        candidate => manifest.build.candidate.name,
        campaign => plan.campaign.name,
        shard => manifest.shard.map(|number| format!("{number} of {}", manifest.shards)),
        id => manifest.id,
        build_id => manifest.build.build_id,
        seed => summary.seed,
        version => env!("CARGO_PKG_VERSION"),
        baseline => summary.changes.as_ref().map(|changes| &changes.baseline),
        changes => summary.changes.as_ref().map(|changes| changes.lists()),
        expired_waivers => summary.expired_waivers,
        trouble => trouble.into_iter().map(describe).collect::<Vec<_>>(),
        findings => findings.collect::<Vec<_>>(),
        groups => groups.collect::<Vec<_>>(),
        sections => sections::against(&summary.cases).into_iter().chain(summary.cases.iter().filter_map(sections::of)).collect::<Vec<_>>(),
    }
}

fn group_of(case: &CaseResult) -> &str {
    case.id.split('/').next().unwrap_or_default()
}

fn counts(cases: &[CaseResult]) -> Vec<(Outcome, String)> {
    Outcome::counts(cases).map(|(outcome, count)| (outcome, format!("{count} {outcome}"))).collect()
}

fn fill(template: &str, values: &Value, escape: fn(char) -> String) -> String {
    let mut engine = Environment::new();
    engine.set_undefined_behavior(UndefinedBehavior::Strict);
    engine.set_keep_trailing_newline(true);
    engine.set_formatter(move |out, _, value| {
        Ok(out.write_str(&value.to_string().chars().map(escape).collect::<String>())?)
    });
    engine.render_str(template, values).expect("the template fits its values")
}

/// XML has no way to hold most control characters.
fn xml(letter: char) -> String {
    match letter {
        '<' | '>' | '&' | '"' | '\'' | '\n' => format!("&#{};", u32::from(letter)),
        '\0'..' ' | '\u{fffe}' | '\u{ffff}' => " ".into(),
        _ => letter.into(),
    }
}

/// No value starts a line, so only what has a meaning within one is escaped.
fn markdown(letter: char) -> String {
    match letter {
        '<' => "&lt;".into(),
        '>' => "&gt;".into(),
        '&' => "&amp;".into(),
        '\\' | '`' | '*' | '_' | '[' | ']' | '|' | '~' | '$' => format!("\\{letter}"),
        _ if letter.is_control() => " ".into(),
        _ => letter.into(),
    }
}
