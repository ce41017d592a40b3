//! The descriptions in `interfaces/`, each of which applies where a library has its symbols.

use serde::Deserialize;

use crate::function::Function;

/// For a library that looks like `malloc`. Of two functions that do the same, plain calls go to the earlier one.
pub const MALLOC: &[&str] = &[
    include_str!("../interfaces/c.toml"),
    include_str!("../interfaces/cxx.toml"),
    include_str!("../interfaces/jemalloc.toml"),
    include_str!("../interfaces/mimalloc.toml"),
    include_str!("../interfaces/tcmalloc.toml"),
];

/// A file, or the part of one that holds for some versions only.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Part {
    /// What `{prefix}` is in a library that has the plain names of C's functions.
    own_prefix: String,
    /// Symbols that the library must have, and that it must not have.
    with: Vec<String>,
    without: Vec<String>,
    function: Vec<Function>,
    version: Vec<Part>,
}

/// Those functions of a file whose symbols are defined. Their labels do not depend on `prefix`, so a trace runs on
/// builds with any.
pub fn functions(text: &str, prefix: &str, is_defined: &impl Fn(&str) -> bool) -> Vec<Function> {
    let mut file: Part = toml::from_str(text).expect("a shipped description is valid");
    let own_prefix = std::mem::take(&mut file.own_prefix);
    let symbol = |name: &str| name.replace("{prefix}", if prefix.is_empty() { &own_prefix } else { prefix });
    let applies = |part: &Part| {
        part.with.iter().all(|name| is_defined(&symbol(name))) && !part.without.iter().any(|it| is_defined(&symbol(it)))
    };
    let versions = std::mem::take(&mut file.version);
    let parts = applies(&file).then(|| [file].into_iter().chain(versions)).into_iter().flatten().filter(applies);
    let named = parts.flat_map(|part| part.function).filter(|it| is_defined(&symbol(&it.name))).map(|function| {
        let labelled = Function { name: function.name.replace("{prefix}", &own_prefix), ..function.clone() };
        Function { name: symbol(&function.name), ..labelled.completed().expect("a shipped description is consistent") }
    });
    named.collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Description;

    #[test]
    fn every_shipped_function_is_consistent_and_has_what_it_depends_on() {
        for is_new in [false, true] {
            let is_defined = |name: &str| is_new || !["mi_rezalloc_sized", "mi_theap_malloc"].contains(&name);
            let all: Vec<_> = MALLOC.iter().flat_map(|text| functions(text, "", &is_defined)).collect();
            let labels = |functions: &[Function]| functions.iter().map(|it| it.label).collect::<Vec<_>>();
            assert_eq!(labels(&Description::new(all.clone()).unwrap()), labels(&all), "none is dropped or renamed");
        }
    }

    #[test]
    fn a_name_that_mimalloc_also_has_is_not_taken_for_its_function() {
        let names = ["ex_malloc", "ex_free", "ex_heap_new", "ex_heap_malloc", "ex_zalloc", "ex_free_sized"];
        let found = MALLOC.iter().flat_map(|text| functions(text, "ex_", &|name| names.contains(&name)));
        assert_eq!(found.map(|it| it.label.as_str()).collect::<Vec<_>>(), ["malloc", "free", "free_sized"]);
    }
}
