use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, ensure};
use lma_replayer::candidate::init::{self, Draft};
use lma_replayer::{Candidate, Options, Replayer, Status};
use lmatrace::{Op, Trace};

use crate::terminal;

/// Write a manifest for the allocator in a folder, from its Cargo.toml, CMakeLists.txt, compile_commands.json or C files
#[derive(clap::Args)]
#[command(after_help = "Example:\n  lma-lab init && lma-lab fuzz -a lma-lab.toml")]
pub struct Args {
    /// The allocator's sources
    #[arg(default_value = ".", value_name = "DIR")]
    folder: PathBuf,
    /// The manifest, which must not exist yet [default: lma-lab.toml in DIR]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

/// The terminal names this many functions of a kind, and the manifest all.
const NAMED: usize = 24;

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let folder = args.folder.canonicalize().with_context(|| terminal::about(&args.folder))?;
    ensure!(folder.is_dir(), "{} is not a folder", args.folder.display());
    let manifest = args.output.unwrap_or_else(|| args.folder.join("lma-lab.toml"));
    let shown = manifest.display();
    ensure!(manifest.symlink_metadata().is_err(), "{shown} exists already; remove it, or name another file with -o");
    ensure!(manifest.extension().is_some_and(|ending| ending == "toml"), "{shown}: a manifest's name ends with .toml");
    let directory = std::path::absolute(&manifest)?.with_file_name("").canonicalize();
    let directory = directory.with_context(|| terminal::about(&manifest))?;

    let announce = |build: &Path| terminal::tell(format_args!("building with {}", build.display()));
    let Draft { text, build, recognised, guessed, undescribed, to_do } =
        init::draft(&folder, &directory, &announce, &|it| first_use(it).is_ok())?;
    let written = std::fs::File::create_new(&manifest).and_then(|mut file| file.write_all(text.as_bytes()));
    written.with_context(|| format!("cannot write {shown}; -o names another place"))?;
    let load_and_use = || first_use(Candidate::resolve(&manifest.to_string_lossy())?);
    let to_do = to_do.or_else(|| load_and_use().err().map(|cause| format!("{cause:#}")));

    if args.json {
        terminal::print_json(&serde_json::json!({
            "manifest": manifest,
            "build": build,
            "recognised": recognised,
            "guessed": guessed,
            "undescribed": undescribed,
            "to_do": to_do,
        }))?;
        return Ok(ExitCode::SUCCESS);
    }
    let mut lines = vec![format!("wrote {shown}, with `{build}`")];
    for (title, mut names) in
        [("recognised", recognised), ("guessed, so check them", guessed), ("not described", undescribed)]
    {
        // The mangled names of C++ say the least.
        names.sort_by_key(|name| name.starts_with('_'));
        let more = if names.len() > NAMED { format!(" and {} more", names.len() - NAMED) } else { String::new() };
        lines.extend(
            (!names.is_empty()).then(|| format!("{title}: {}{more}", names[..names.len().min(NAMED)].join(", "))),
        );
    }
    lines.extend(to_do.map(|cause| format!("it needs an edit first: {cause}")));
    lines.push(format!("next: lma-lab fuzz -a {}", shlex::try_quote(&manifest.to_string_lossy())?));
    terminal::print(lines.join("\n"))?;
    Ok(ExitCode::SUCCESS)
}

/// Asks for one block.
fn first_use(candidate: Candidate) -> anyhow::Result<()> {
    let replayer = Replayer::new(candidate, Options::default());
    let verdict = replayer.replay(&Trace::of_one_thread([Op::malloc(1, 64)]))?;
    let seen = verdict.finding.map(|finding| finding.to_string()).or(verdict.reason).unwrap_or_default();
    ensure!(
        verdict.status == Status::Pass,
        "its first allocation fails, so the contract or a description is off: {seen}"
    );
    ensure!(verdict.refused == 0, "it has no memory to give; describe the call that hands it a region");
    Ok(())
}
