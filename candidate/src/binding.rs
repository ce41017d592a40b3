//! Builds the static binding of a candidate.

use std::collections::BTreeSet;
use std::path::PathBuf;

use lma_sys::elf;
use serde::Serialize;

use crate::audit::{self, Audit};
use crate::toolchain::{cc, run};
use crate::{Api, Arg, Candidate, Does, Driver, Error, Role, Sources, Value, Variant, c_string, cache};

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display, strum::EnumString, strum::VariantNames, Serialize,
)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[serde(rename_all = "lowercase")]
pub enum Binding {
    /// Calls go through pointers. It needs no compiler.
    #[default]
    Dynamic,
    /// The driver is built against the candidate.
    Static,
}

/// Without inlining and jump tables, the loop holds none of the candidate's code and no indirect jump of its own.
const DRIVER_FLAGS: [&str; 6] = ["-O2", "-fPIC", "-fno-inline", "-fno-jump-tables", "-std=gnu11", "-w"];

impl Candidate {
    /// The static binding is built here, or taken from the cache.
    pub fn with_binding(self, binding: Binding) -> Result<Self, Error> {
        if binding == Binding::Dynamic || self.api == Api::Empty || self.linked.is_some() {
            return Ok(self);
        }
        if let Variant::Sanitized(tool) = self.built_as {
            return Err(Error::BadInput(format!(
                "the static binding is built without {tool}; leave out one of the two"
            )));
        }
        if self.contract.collector.is_some() {
            return Err(Error::BadInput(format!("{} is a collector, which has no static binding", self.name)));
        }
        let own_library = self.sources.as_ref().map_or(Ok(self.library.clone()), |it| it.build(Variant::Plain))?;
        let exports = elf::exports(&own_library).map_err(|cause| Error::in_file(&own_library, cause))?;
        let source = cache::store("driver.c", self.driver_in_c())?;
        // The driver is C, which cannot be built into a crate.
        let sources = self.sources.as_ref().filter(|sources| !sources.is_crate());
        let built = match sources {
            Some(sources) => self.link_with_sources(source, sources),
            None => self.link_with_library(source),
        };
        let library = built.map_err(|cause| Error::Blocked(format!("no static binding for {}: {cause}", self.name)))?;
        let driver = Driver { audit: audit_file(&library, &exports)?, library };
        let library = if sources.is_some() { driver.library.clone() } else { self.library };
        Ok(Self { library, driver: Some(driver), ..self })
    }

    /// The timed loop, with a call by name for each function.
    fn driver_in_c(&self) -> String {
        // The labels also keep the compiler from taking a function for its own malloc, and leaving calls out.
        let symbol = |name: &str| format!("its_{}", hex::encode(name));
        let word = |table: &str, slot| format!("{}[{slot}]", symbol(table));
        let table = |name: &str| format!("extern void *const {}[] __asm__({});\n", symbol(name), c_string(name));
        let value = |value| match value {
            Value::Block => "(void *)given.block".into(),
            Value::Heap => "(void *)given.heap".into(),
            Value::Out => "out".into(),
            value => format!("given.{value}"),
        };
        let (mut declarations, mut cases, mut first) = (BTreeSet::new(), String::new(), String::new());
        for (role, function) in self.interface.functions().filter(|(role, _)| *role != Role::Init) {
            let callee = match function.slot {
                Some(slot) => format!("(({}){})", function.type_in_c("(*)"), word(&function.name, slot)),
                None => symbol(&function.name),
            };
            let direct = || format!("{} __asm__({});\n", function.type_in_c(&callee), c_string(&function.name));
            declarations.insert(function.slot.map_or_else(direct, |_| table(&function.name)));
            declarations.extend(
                function
                    .args
                    .iter()
                    .filter_map(|arg| if let Arg::Word { table: name, .. } = arg { Some(table(name)) } else { None }),
            );
            let has_result = function.returns_status() || matches!(function.does, Does::Alloc | Does::Realloc);
            let (call, otherwise) = (function.call_in_c(&callee, value, word), if has_result { "" } else { ", 0" });
            cases += &format!("case {}: return (uintptr_t)({call}{otherwise}); ", role as u8);
            if role == Role::Malloc {
                first = callee;
            }
        }
        let declarations: String = declarations.into_iter().collect();
        format!(
            "#include <stddef.h>\n{declarations}#define STATIC_CALLS {cases}\nvoid *lma_static_malloc(void) {{ return {first}; }}\n{}",
            include_str!("../runtime/calls.c")
        )
    }

    /// The driver is compiled apart, since the candidate's flags are not meant for it.
    fn link_with_sources(&self, source: PathBuf, sources: &Sources) -> Result<PathBuf, Error> {
        // Only at link time can the compiler see which functions a port's tables hold.
        let sees_tables: &[&str] = if self.interface.functions().any(|(_, it)| it.slot.is_some()) {
            &["-flto", "-fno-semantic-interposition"]
        } else {
            &[]
        };
        let mut compile = cc();
        compile.args(DRIVER_FLAGS).args(sees_tables).arg("-c").arg(source);
        let identity = [format!("{compile:?}").into_bytes(), run(cc().arg("--version"))?.stdout].concat();
        let object = cache::make("driver.o", identity, |path| run(compile.arg("-o").arg(path)).map(drop))?;

        let flags = ["-w", "-Wl,-Bsymbolic", "-Xlinker", &object.to_string_lossy()].map(str::to_owned);
        sources.build_with(&Vec::from_iter(flags.into_iter().chain(sees_tables.iter().map(|&flag| flag.into()))))
    }

    fn link_with_library(&self, source: PathBuf) -> Result<PathBuf, Error> {
        let mut link = cc();
        link.args(DRIVER_FLAGS).args(["-shared", "-Wl,-Bsymbolic"]).arg(source).arg("-Xlinker").arg(&self.library);
        let build_id = self.build_id().map_err(|cause| Error::in_file(&self.library, cause))?;
        cache::make("libdriver.so", format!("{link:?}{build_id}"), |path| run(link.arg("-o").arg(path)).map(drop))
    }
}

fn audit_file(library: &std::path::Path, candidate_exports: &BTreeSet<String>) -> Result<Audit, Error> {
    let bytes = std::fs::read(library).map_err(|cause| Error::in_file(library, cause))?;
    Ok(audit::audit(&bytes, candidate_exports))
}
