use std::path::{Path, PathBuf};
use std::process::ExitCode;

use lma_campaign::Run;
use lma_corpus::{Category, Corpus, Entry};
use lma_fuzz::regression::{self, Conditions};
use lma_fuzz::suite;
use lma_replayer::Status;
use lma_replayer::candidate::Tool;

use crate::{candidate, cases, terminal};

/// Where results go unless the user says otherwise.
pub use lma_replayer::candidate::OUT;

/// Keep findings as regressions, and replay them
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  lma-lab corpus list\n  lma-lab corpus promote overlap-1f2e -a ./libfixed.so\n  lma-lab corpus run -a ./libmine.so"
)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    /// The corpus [default: lma-out/corpus]
    #[arg(long, value_name = "DIR", global = true)]
    corpus: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Show the findings and the regressions
    List,
    /// Move a finding to the regressions, after it has replayed cleanly on a sound allocator
    Promote {
        /// The start of a finding's name, or the path of any trace
        finding: PathBuf,
        /// The fixed build, or any other allocator that passes it
        #[arg(short, long, value_name = "CANDIDATE", default_value = "glibc")]
        allocator: String,
        /// The detector that the trace needs to fail, if its comments do not say so
        #[arg(long, value_name = "TOOL", ignore_case = true, value_parser = terminal::one_of::<Tool>())]
        detector: Option<Tool>,
    },
    /// Replay the shipped regressions and the corpus's own
    Run(candidate::Args),
    /// Remove the fuzzer's inputs that add no coverage on this allocator
    Prune(candidate::Args),
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    if let (Some(root), Action::Promote { .. } | Action::Prune(_)) = (&args.corpus, &args.action) {
        Run::refuse_writing_into(root)?;
    }
    let corpus = match (args.corpus, &args.action) {
        (Some(root), Action::Promote { .. }) => open_or_begin(root)?,
        (root, _) => open(root.as_deref())?,
    };
    match args.action {
        Action::List => list(&corpus, args.json)?,
        Action::Promote { finding, allocator, detector } => {
            let mut entry = corpus.find(&finding)?;
            entry.provenance.extend(Conditions { detector, ..Conditions::default() }.lines());
            return promote(&corpus, entry, &allocator, args.json);
        }
        Action::Run(candidate) => {
            let (replayer, regressions) = (candidate.replayer()?, corpus.regressions()?);
            let bar = terminal::progress(regressions.len() as u64, "replaying");
            let cases = bar.wrap_iter(regressions.iter()).map(|entry| regression::run(&replayer, entry));
            let cases = cases.collect::<Result<Vec<_>, _>>()?;
            drop(bar);
            return cases::show(&cases, Status::Pass, args.json);
        }
        Action::Prune(candidate) => {
            let options = candidate.options(lma_fuzz::session::default_options());
            let (candidate, bar) =
                (candidate.resolve()?, terminal::progress(corpus.input_paths()?.len() as u64, "replaying"));
            let pruned = lma_fuzz::prune(&corpus, candidate, options, move || bar.inc(1))?;
            let text = format!(
                "kept {} of {} inputs, which reach the same {} features",
                pruned.inputs, pruned.inputs_before, pruned.features
            );
            if args.json { terminal::print_json(&pruned)? } else { terminal::print(text)? }
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// The corpus that the user names, or else the one that `fuzz` fills.
pub fn open(root: Option<&Path>) -> anyhow::Result<Corpus> {
    let Some(root) = root else { return open_or_begin(Path::new(OUT).join("corpus")) };
    // A mistyped folder would otherwise pass, on the shipped regressions alone.
    anyhow::ensure!(root.is_dir(), "{} is not a folder", root.display());
    open_or_begin(root.into())
}

/// The same for a command that may be the first to store something there.
pub fn open_or_begin(root: PathBuf) -> anyhow::Result<Corpus> {
    let corpus = Corpus::at(root);
    if let Some(trace) = corpus.check_layout()? {
        terminal::tell(format_args!("{} is not used, since it is in neither regressions/ nor seeds/", trace.display()));
    }
    Ok(corpus)
}

fn list(corpus: &Corpus, json: bool) -> anyhow::Result<()> {
    let categories = [
        ("finding", corpus.entries(Category::Findings)?),
        ("regression", corpus.entries(Category::Regressions)?),
        ("shipped", lma_corpus::shipped()),
    ];
    let entries = categories.iter().flat_map(|(category, entries)| entries.iter().map(move |entry| (*category, entry)));
    if json {
        let describe = |(category, Entry { name, path, trace, provenance }): (&str, &Entry)| {
            let path = path.as_ref().map(|path| path.to_string_lossy());
            serde_json::json!({ "category": category, "name": name, "trace": path, "calls": trace.calls(), "provenance": provenance })
        };
        return terminal::print_json(&serde_json::json!({ "traces": entries.map(describe).collect::<Vec<_>>() }));
    }
    let rows =
        entries.map(|(category, entry)| vec![category.into(), entry.name.clone(), entry.trace.calls().to_string()]);
    Ok(terminal::print(terminal::table(&["", "name", "calls"], 2, rows))?)
}

fn promote(corpus: &Corpus, entry: Entry, allocator: &str, json: bool) -> anyhow::Result<ExitCode> {
    let replayer = lma_replayer::Replayer::new(candidate::resolve(allocator)?, Default::default());
    let (mut conditions, candidate) = (Conditions::of(&entry)?, replayer.candidate());
    // An allocator that no detector can check, such as glibc, still vouches for the trace.
    conditions.detector.take_if(|tool| !regression::can_run_under(candidate, *tool));
    let case = suite::Case::new(entry.name.clone(), conditions.judge(&replayer, &entry.trace)?.0);
    if case.status.exit_code() != 0 {
        terminal::tell(
            "not promoted, since it has to pass first; name a fixed build or another sound allocator with -a",
        );
        return cases::show(&[case], Status::Pass, json);
    }
    let (path, is_new) =
        corpus.promote(&entry, format!("passes on {} (build {})", candidate.name, candidate.build_id()?))?;
    if json {
        terminal::print_json(
            &serde_json::json!({ "status": case.status, "trace": path.to_string_lossy(), "new": is_new }),
        )?;
    } else {
        terminal::print(format!("{} {}", if is_new { "promoted to" } else { "already there as" }, path.display()))?;
    }
    Ok(ExitCode::SUCCESS)
}
