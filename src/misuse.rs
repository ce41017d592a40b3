use std::process::ExitCode;

use clap::ValueHint::FilePath;
use lma_fuzz::suite::{self, Case};
use lma_replayer::Status;
use lma_replayer::candidate::registry;

use crate::{candidate, cases, terminal};

/// Check which misuse an allocator detects, such as double frees, overflows and writes after free
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  lma-lab misuse -a ./libhardened.so\n  lma-lab misuse -a mine.toml -a glibc -a mimalloc"
)]
pub struct Args {
    /// A name, a shared library or a manifest; repeat it for a table of several [default: every installed malloc]
    #[arg(short, long = "allocator", value_name = "CANDIDATE", value_hint = FilePath)]
    allocators: Vec<String>,
    #[command(flatten)]
    checks: candidate::Checks,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(serde::Serialize)]
struct Column {
    name: String,
    status: Status,
    cases: Vec<Case>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let candidates: Vec<_> = match &args.allocators[..] {
        [] => registry::mallocs().filter_map(|entry| entry.candidate().ok()).collect(),
        names => names.iter().map(|name| candidate::resolve(name)).collect::<Result<_, _>>()?,
    };
    let (bar, mut columns) = (terminal::progress(candidates.len() as u64, ""), Vec::new());
    for candidate in bar.wrap_iter(candidates.into_iter()) {
        bar.set_message(candidate.name.clone());
        // Misuse often makes an allocator spin, so it gets the short timeout of a search.
        let replayer = args.checks.replayer(candidate, lma_fuzz::session::default_options())?;
        let cases = suite::run(&replayer, lma_fuzz::misuse::traces(replayer.candidate()))?;
        let status = suite::overall(cases.iter().map(|case| case.status), Status::ExpectedDetection);
        columns.push(Column { name: replayer.candidate().name.clone(), status, cases });
    }
    drop(bar);
    let status = suite::overall(columns.iter().map(|column| column.status), Status::ExpectedDetection);
    match &columns[..] {
        [only] if args.json => {
            terminal::print_json(&serde_json::json!({ "status": status, "cases": only.cases, "allocators": columns }))?
        }
        _ if args.json => terminal::print_json(&serde_json::json!({ "status": status, "allocators": columns }))?,
        [only] => return cases::show(&only.cases, Status::ExpectedDetection, false),
        _ => terminal::print(table(&columns))?,
    }
    Ok(status.exit_code().into())
}

fn table(columns: &[Column]) -> String {
    let word = |case: &Case| match case.status {
        Status::ExpectedDetection => "detected".into(),
        Status::Fail => "missed".into(),
        Status::Unsupported => "n/a".into(),
        status => status.to_string().to_lowercase(),
    };
    let total = |Column { cases, .. }: &Column| {
        let detected = cases.iter().filter(|case| case.status == Status::ExpectedDetection).count();
        format!("{detected} of {}", cases.iter().filter(|case| case.status != Status::Unsupported).count())
    };
    let row = |first: &str, cell: &dyn Fn(&Column) -> String| {
        [first.into()].into_iter().chain(columns.iter().map(cell)).collect()
    };
    let ids = columns.iter().take(1).flat_map(|column| &column.cases).map(|case| &case.id);
    let rows = ids.enumerate().map(|(index, id)| row(id, &|column| word(&column.cases[index])));
    let head: Vec<_> = ["misuse/size"].into_iter().chain(columns.iter().map(|column| &column.name[..])).collect();
    terminal::table(&head, head.len(), rows.chain([row("detected", &total)]))
}
