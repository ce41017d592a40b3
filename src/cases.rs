//! What `corpus` and `misuse` share: a suite's cases, and their verdict.

use std::process::ExitCode;

use lma_fuzz::suite::{self, Case};
use lma_replayer::Status;

use crate::terminal;

/// `success` is the status of the whole if nothing went wrong.
pub fn show(cases: &[Case], success: Status, json: bool) -> anyhow::Result<ExitCode> {
    let status = suite::overall(cases.iter().map(|case| case.status), success);
    if json {
        terminal::print_json(&serde_json::json!({ "status": status, "cases": cases }))?;
    } else {
        let rows = cases
            .iter()
            .map(|case| vec![case.id.clone(), case.status.to_string(), case.reason.clone().unwrap_or_default()]);
        let as_wanted = cases.iter().filter(|case| case.status.exit_code() == 0).count();
        terminal::print(terminal::table(&["case", "status", ""], 3, rows))?;
        let aside = cases.iter().filter(|case| case.status == Status::Unsupported).count();
        let others = if aside > 0 { format!("; {aside} more do not apply") } else { String::new() };
        terminal::print(format!("{status}: {as_wanted} of {} as they should be{others}", cases.len() - aside))?;
    }
    Ok(status.exit_code().into())
}
