//! Code that a campaign's coverage need not reach.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::ensure;
use serde::{Deserialize, Serialize};

/// It names lines by their text, so that it stays right when they move.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Exclusion {
    /// As the table of coverage names it.
    pub file: PathBuf,
    /// Each line that contains this. Without it, the whole file.
    text: Option<String>,
    /// The lines after each of those too, up to the first that starts with this.
    through: Option<String>,
    reason: String,
}

impl Exclusion {
    pub fn validate(&self) -> anyhow::Result<()> {
        ensure!(!self.reason.trim().is_empty(), "it needs a `reason`");
        ensure!(self.through.is_none() || self.text.is_some(), "`through` needs `text`");
        let is_line = |text: &String| !text.trim().is_empty() && !text.contains('\n');
        ensure!(self.text.iter().chain(&self.through).all(is_line), "`text` and `through` are each part of one line");
        Ok(())
    }

    /// The numbers of the lines that it covers. A range that never ends covers none.
    pub fn lines(&self, source: &str) -> BTreeSet<u32> {
        let lines: Vec<_> = source.lines().collect();
        let firsts = (0..lines.len()).filter(|&index| lines[index].contains(self.text.as_deref().unwrap_or("")));
        let range = |first: usize| match &self.through {
            Some(end) => (first + 1..lines.len()).find(|&index| lines[index].starts_with(end)).map(|last| first..=last),
            None => Some(first..=first),
        };
        firsts.filter_map(range).flatten().map(|index| index as u32 + 1).collect()
    }
}
