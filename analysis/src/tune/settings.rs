//! The settings that a candidate knows: those of its manifest's `[vary]`, or those in `analysis/settings/` that its
//! library's version has.

use std::collections::BTreeMap;

use lma_replayer::Candidate;
use serde::Deserialize;

use super::goal::Goal;

const FILES: [&str; 4] = [
    include_str!("../../settings/glibc.toml"),
    include_str!("../../settings/jemalloc.toml"),
    include_str!("../../settings/mimalloc.toml"),
    include_str!("../../settings/tcmalloc.toml"),
];

/// The chosen value of each setting that is not left alone.
pub type Values = BTreeMap<String, String>;

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// A symbol by which the allocator is known.
    exports: String,
    /// Without it, each setting is a variable of its own.
    list: Option<List>,
    #[serde(rename = "setting")]
    pub all: Vec<Setting>,
}

/// One variable that holds all settings. A later entry overrides an earlier one.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct List {
    variable: String,
    separator: String,
    equals: String,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Setting {
    pub name: String,
    /// A string that only the versions of the library with this setting have. By default it is the name.
    needs: Option<String>,
    /// A string of the versions that no longer have it.
    unless: Option<String>,
    /// The values that may help each goal, the likeliest first.
    memory: Vec<String>,
    time: Vec<String>,
}

impl Setting {
    pub fn values(&self, goal: Goal) -> &[String] {
        if goal == Goal::Time { &self.time } else { &self.memory }
    }

    fn is_known_to(&self, library: &[u8]) -> bool {
        let has = |word: &String| {
            let is_in_word = |at: usize| at > 0 && (library[at - 1].is_ascii_alphanumeric() || library[at - 1] == b'_');
            memchr::memmem::find_iter(library, &format!("{word}\0")).any(|at| !is_in_word(at))
        };
        has(self.needs.as_ref().unwrap_or(&self.name)) && !self.unless.as_ref().is_some_and(has)
    }
}

impl Settings {
    pub fn of(candidate: &Candidate) -> Self {
        if !candidate.vary.is_empty() {
            let setting = |(name, values): (&String, &Vec<String>)| Setting {
                name: name.clone(),
                memory: values.clone(),
                time: values.clone(),
                ..Setting::default()
            };
            return Self { all: candidate.vary.iter().map(setting).collect(), ..Self::default() };
        }
        let exports = lma_sys::elf::exports(&candidate.library).unwrap_or_default();
        let mut known = FILES.iter().map(|text| toml::from_str::<Self>(text).expect("the tests read each file"));
        let mut settings = known.find(|settings| exports.contains(&settings.exports)).unwrap_or_default();
        let library = std::fs::read(&candidate.library).unwrap_or_default();
        settings.all.retain(|setting| setting.is_known_to(&library));
        settings
    }

    /// The variables that give a candidate these values. A list keeps what the manifest or the shell has put in it.
    pub fn variables(&self, values: &Values, candidate: &Candidate) -> BTreeMap<String, String> {
        let Some(List { variable, separator, equals }) = self.list.as_ref().filter(|_| !values.is_empty()) else {
            return values.clone();
        };
        let own = candidate.env.get(variable).cloned().or_else(|| std::env::var(variable).ok()).unwrap_or_default();
        let is_kept = |entry: &&str| entry.split_once(equals).is_some_and(|(name, _)| !values.contains_key(name));
        let added = values.iter().map(|(name, value)| format!("{name}{equals}{value}"));
        let entries: Vec<_> = own.split(separator).filter(is_kept).map(String::from).chain(added).collect();
        [(variable.clone(), entries.join(separator))].into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn offered(file: usize, strings: &str) -> Vec<String> {
        let library = strings.replace(' ', "\0") + "\0";
        let settings = toml::from_str::<Settings>(FILES[file]).unwrap().all;
        settings.into_iter().filter(|it| it.is_known_to(library.as_bytes())).map(|it| it.name).collect()
    }

    #[test]
    fn a_version_is_offered_only_its_own_names() {
        let old = "large_os_pages segment_decommit_delay decommit_extend_delay";
        let expected = ["MIMALLOC_DECOMMIT_DELAY", "MIMALLOC_SEGMENT_DECOMMIT_DELAY", "MIMALLOC_LARGE_OS_PAGES"];
        assert_eq!(offered(2, old), expected);
        let third = "large_os_pages allow_large_os_pages purge_delay decommit_extend_delay abandoned_page_purge \
                     page_max_candidates";
        assert_eq!(offered(2, third), ["MIMALLOC_PURGE_DELAY", "MIMALLOC_ALLOW_LARGE_OS_PAGES"]);

        assert_eq!(offered(1, "opt.lg_tcache_max config.cache_oblivious"), ["lg_tcache_max"]);
        assert_eq!(offered(1, "lg_tcache_max opt.tcache_max"), ["tcache_max"]);
        assert_eq!(offered(0, "GLIBC_2.32"), ["glibc.malloc.mxfast"]);
        assert!(offered(0, "GLIBC_2.32 GLIBC_2.43").is_empty() && offered(3, "MY_TCMALLOC_RELEASE_RATE").is_empty());
    }

    #[test]
    fn a_list_keeps_the_user_s_other_entries() {
        let mut candidate = Candidate::empty();
        candidate.env.insert("MALLOC_CONF".into(), "junk:false,narenas:8".into());
        let values = Values::from([("narenas".into(), "1".into()), ("tcache".into(), "false".into())]);
        let variables = toml::from_str::<Settings>(FILES[1]).unwrap().variables(&values, &candidate);
        assert_eq!(variables["MALLOC_CONF"], "junk:false,narenas:1,tcache:false");
    }
}
