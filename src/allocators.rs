use std::process::ExitCode;

use lma_replayer::candidate::{Api, Error, registry};
use lma_replayer::{Candidate, Capabilities, Options, Replayer, Status};

use crate::{candidate, terminal};

/// List the allocators that are known by name, or show what one promises and has
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  lma-lab allocators\n  lma-lab allocators jemalloc\n  lma-lab allocators mine.toml"
)]
pub struct Args {
    /// A name from the list, a shared library, or a manifest (.toml)
    #[arg(value_name = "CANDIDATE", value_hint = clap::ValueHint::FilePath)]
    name: Option<String>,
    /// Print lma_port.h, the C interface for an allocator that does not look like malloc
    #[arg(long, conflicts_with_all = ["name", "json"])]
    port_header: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(serde::Serialize)]
struct Row {
    name: String,
    available: bool,
    reason: Option<String>,
    #[serde(flatten)]
    details: Option<Details>,
    #[serde(skip)]
    status: Status,
}

#[derive(serde::Serialize)]
struct Details {
    api: Api,
    library: String,
    prefix: String,
    env: std::collections::BTreeMap<String, String>,
    contract: lma_replayer::Contract,
    capabilities: Capabilities,
    emulated: Vec<String>,
    /// The labels of all functions that a search calls, and the exports that it does not.
    functions: Vec<lmatrace::Label>,
    undescribed: Vec<String>,
}

impl Row {
    fn unavailable(name: &str, status: Status, reason: Option<String>) -> Self {
        Self { name: name.into(), available: false, reason, details: None, status }
    }

    fn probe(name: &str, resolved: Result<Candidate, Error>) -> Self {
        let candidate = match resolved {
            Ok(candidate) => candidate,
            Err(cause) => return Self::unavailable(name, Status::Blocked, Some(cause.to_string())),
        };
        let probed = Replayer::new(candidate.clone(), Options::default()).probe();
        let (functions, undescribed) =
            (candidate.description.iter().map(|it| it.label).collect(), candidate.undescribed());
        let Candidate { name, api, library, prefix, env, contract, .. } = candidate;
        match probed {
            Ok(capabilities) => {
                let (library, emulated) = (library.display().to_string(), capabilities.emulated.clone());
                let details =
                    Details { api, library, prefix, env, contract, capabilities, emulated, functions, undescribed };
                Self { name, available: true, reason: None, details: Some(details), status: Status::Pass }
            }
            Err(verdict) => Self::unavailable(&name, verdict.status, verdict.reason),
        }
    }
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    if args.port_header {
        terminal::print(lma_port::C_HEADER.trim_end())?;
        return Ok(ExitCode::SUCCESS);
    }
    let rows = match &args.name {
        Some(name) => match candidate::resolve(name) {
            Err(bad_input @ Error::BadInput(_)) => return Err(bad_input.into()),
            resolved => vec![Row::probe(name, resolved)],
        },
        None => registry::ENTRIES.iter().map(|entry| Row::probe(entry.name, entry.candidate())).collect(),
    };
    let named = rows.first().filter(|_| args.name.is_some());
    match named {
        _ if args.json => terminal::print_json(&serde_json::json!({ "allocators": rows }))?,
        Some(row) => terminal::print(describe(row))?,
        None => terminal::print(list(&rows))?,
    }
    Ok(named.map_or(0, |row| row.status.exit_code()).into())
}

fn list(rows: &[Row]) -> String {
    let cells = rows.iter().map(|row| {
        let detail = row.details.as_ref().map(|details| &details.library).or(row.reason.as_ref());
        vec![row.name.clone(), if row.available { "yes" } else { "no" }.into(), detail.cloned().unwrap_or_default()]
    });
    terminal::table(&["name", "available", "library"], 3, cells)
}

fn describe(row: &Row) -> String {
    let Some(details) = &row.details else {
        return format!("{} {}: {}", row.status, row.name, row.reason.as_deref().unwrap_or_default());
    };
    let environment = details.env.iter().map(|(name, value)| format!("{name}={value}")).collect();
    let sections = [
        ("environment", environment),
        ("declared contract", settings(&details.contract)),
        ("probed capabilities", settings(&details.capabilities)),
        ("emulated by the lab", details.emulated.clone()),
        ("functions", details.functions.iter().map(ToString::to_string).collect()),
        ("not described", details.undescribed.iter().map(|name| name.escape_debug().to_string()).collect()),
    ];
    let sections = sections.map(|(title, lines)| match lines.is_empty() {
        true => format!("{title}: none"),
        false => format!("{title}:\n  {}", lines.join("\n  ")),
    });
    format!("{}: api {}, {}\n{}", row.name, details.api, details.library, sections.join("\n"))
}

/// A line for each field.
fn settings(value: &impl serde::Serialize) -> Vec<String> {
    let Ok(serde_json::Value::Object(fields)) = serde_json::to_value(value) else { return Vec::new() };
    let line = |(key, value): (String, serde_json::Value)| match value.is_null() {
        true => format!("{key} is not set"),
        false => format!("{key} = {value}"),
    };
    fields.into_iter().map(line).collect()
}
