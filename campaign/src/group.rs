//! The names by which a campaign's file refers to cases: an id, or one of the levels above it.

use anyhow::ensure;

/// The first level of every id.
const FIRST_LEVELS: [&str; 19] = [
    "regression",
    "finding",
    "inputs",
    "probe",
    "contract",
    "smoke",
    "functions",
    "options",
    "lifecycle",
    "misuse",
    "fault",
    "schedule",
    "performance",
    "detector",
    "coverage",
    "soak",
    "mutation",
    "fuzz",
    "differential",
];

fn levels(name: &str) -> impl Iterator<Item = &str> {
    name.split('/').map(str::trim).filter(|level| !level.is_empty())
}

/// A mistyped name would match nothing, and an empty one everything.
pub fn validate(group: &str) -> anyhow::Result<()> {
    let is_known = FIRST_LEVELS.iter().any(|first| is_within(group, first));
    ensure!(is_known, "{group:?} names no case; an id starts with one of {}", FIRST_LEVELS.join(", "));
    Ok(())
}

pub fn is_within(id: &str, group: &str) -> bool {
    let mut own = levels(id);
    levels(group).all(|level| own.next().is_some_and(|own| own.eq_ignore_ascii_case(level)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_group_matches_whole_levels_however_it_is_typed() {
        assert!(["fuzz", "fuzz/calls/1", " Fuzz/ "].iter().all(|group| is_within("fuzz/calls/1", group)));
        assert!(!is_within("fuzz/calls/10", "fuzz/calls/1") && !is_within("fuzz", "fuzz/calls"));
    }
}
