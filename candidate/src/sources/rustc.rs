//! Builds each variant of a crate on stable Rust, through LLVM's own options.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use sha2::{Digest, Sha256};

use super::cargo::{REMEDY, Wrapper, cargo};
use super::copy::write_if_changed;
use super::variant::{Variant, runtime_object};
use crate::toolchain::{cc, cxx, log, run_or, words};
use crate::{Error, Tool, cache};

/// Naming it keeps the flags away from build scripts and macros.
const TARGET: &str = "x86_64-unknown-linux-gnu";

/// Without std nothing defines this function, which the precompiled `core` mentions and an abort never calls.
const PERSONALITY: &str = r#"core::arch::global_asm!(".weak rust_eh_personality", "rust_eh_personality: ud2");"#;

/// What a variant adds to a build.
#[derive(Default)]
pub struct Settings {
    /// Keys of Cargo's profile, as its environment variables spell them.
    profile: Vec<(&'static str, &'static str)>,
    /// For every crate.
    rustc: Vec<&'static str>,
    /// For the wrapper alone.
    last: &'static [&'static str],
    /// For what build scripts compile.
    cc: Vec<&'static str>,
    /// It decides which compiler that takes.
    variant: Option<Variant>,
    link: Vec<String>,
}

impl Settings {
    pub fn of(variant: Variant) -> Result<Self, Error> {
        // The passes that `-Cpasses` names do not run at link time.
        let profile = vec![("LTO", "off"), ("CODEGEN_UNITS", "1")];
        let link = || Ok::<_, Error>(variant.link_arguments()?.iter().map(|it| it.to_string_lossy().into()).collect());
        let usual = Self { profile, cc: variant.compile_flags().into(), variant: Some(variant), ..Self::default() };
        let blocks = ["-Cpasses=sancov-module", "-Cllvm-args=-sanitizer-coverage-level=3"];
        Ok(match variant {
            Variant::Plain | Variant::Sanitized(Tool::Valgrind) => Self::default(),
            Variant::Coverage => {
                let counters = ["-Cllvm-args=-sanitizer-coverage-inline-8bit-counters"];
                Self { rustc: [&blocks[..], &counters].concat(), link: link()?, ..usual }
            }
            Variant::Gcov => {
                let each =
                    ["-Cllvm-args=-sanitizer-coverage-trace-pc", "-Cllvm-args=-sanitizer-coverage-prune-blocks=0"];
                let runtime = runtime_object("blocks", include_str!("../../runtime/blocks.c"))?;
                Self {
                    rustc: [&blocks[..], &each, &["-Copt-level=0", "-Clink-dead-code"]].concat(),
                    cc: vec!["-O0", "-fsanitize-coverage=trace-pc"],
                    link: vec![runtime.to_string_lossy().into()],
                    ..usual
                }
            }
            Variant::Scheduled => Self {
                rustc: vec![
                    "-Cpasses=forceattrs tsan-module function(tsan)",
                    "-Cllvm-args=-force-attribute=sanitize_thread",
                ],
                // The runtime needs the symbols that this linker defines, and sections that nothing refers to.
                link: [link()?, vec!["-fuse-ld=bfd".into()]].concat(),
                ..usual
            },
            Variant::Sanitized(Tool::Asan) => Self {
                rustc: vec![
                    "-Cpasses=forceattrs asan",
                    "-Cllvm-args=-force-attribute=sanitize_address",
                    "-Cforce-frame-pointers",
                ],
                link: link()?,
                ..usual
            },
            // The locks of the precompiled std have to be instrumented too, or what they guard would seem to race.
            // So all the code is put together, and the linker runs the passes.
            Variant::Sanitized(Tool::Tsan) => {
                let passes = [
                    "-Xlinker",
                    "--lto-newpm-passes=forceattrs,tsan-module,function(tsan)",
                    "-Wl,-mllvm,-force-attribute=sanitize_thread,-mllvm,-tsan-instrument-memintrinsics=0",
                ];
                let link = [link()?, passes.map(Into::into).into()].concat();
                Self { profile: vec![("LTO", "fat")], last: &["-Clinker-plugin-lto"], link, ..usual }
            }
            Variant::Sanitized(Tool::Msan) => Self {
                rustc: vec![
                    "-Cpasses=forceattrs msan<kernel;eager-checks>",
                    "-Cllvm-args=-force-attribute=sanitize_memory",
                    "-Copt-level=0",
                ],
                link: link()?,
                ..usual
            },
            // Rust has no UBSan. These turn on its own checks for overflow, alignment and unsafe preconditions.
            Variant::Sanitized(Tool::Ubsan) => {
                Self { rustc: vec!["-Cdebug-assertions", "-Coverflow-checks"], link: link()?, ..usual }
            }
        })
    }

    /// Quick to build, and a change to code that is not compiled leaves the library the same to the byte.
    pub fn for_mutants() -> Self {
        Self { profile: vec![("LTO", "off"), ("OPT_LEVEL", "0"), ("DEBUG", "false")], ..Self::default() }
    }
}

/// An executable file, with the compiler and the flags put into `text`.
fn script(name: &str, text: &str, compiler: Option<Command>, flags: &[impl AsRef<str>]) -> Result<PathBuf, Error> {
    let quoted = |words: Vec<&str>| shlex::try_join(words).map_err(|cause| Error::BadInput(cause.to_string()));
    let compiler: Vec<_> = compiler.iter().flat_map(words).map(|word| word.to_string_lossy().into_owned()).collect();
    let text = text.replace("@COMPILER@", &quoted(compiler.iter().map(String::as_str).collect())?);
    let text = text.replace("@FLAGS@", &quoted(flags.iter().map(AsRef::as_ref).collect())?);
    cache::make(name, &text, |path| {
        let written =
            fs::write(path, &text).and_then(|()| fs::set_permissions(path, fs::Permissions::from_mode(0o755)));
        written.map_err(|cause| cache::blocked(path, cause))
    })
}

impl Wrapper {
    /// Gives the library, which the next build replaces, and the log.
    pub fn build(&self, settings: &Settings) -> Result<(PathBuf, String), Error> {
        let (mut cargo, target) = self.command(settings)?;
        // Only the compiler can tell whether the crate, with these features, brings its own handler for panics.
        let mark = self.folder.join("without-std");
        let mut attempt = |has_std: bool| {
            let code = if has_std { self.code.clone() } else { format!("#![no_std] {}{PERSONALITY}\n", self.code) };
            let written = write_if_changed(&self.folder.join("export.rs"), code);
            written.map_err(|cause| cache::blocked(&self.folder, cause))?;
            run_or(&mut cargo, &REMEDY).map(|output| log(&cargo, &output))
        };
        let has_std = !mark.exists();
        let is_about_panics = |text: &str| {
            ["`panic_impl`", "`#[panic_handler]`", "no global memory allocator"].iter().any(|it| text.contains(it))
        };
        let log = match attempt(has_std) {
            Err(Error::BadInput(text)) if is_about_panics(&text) => attempt(!has_std).inspect(|_| {
                if has_std { fs::write(&mark, "") } else { fs::remove_file(&mark) }.ok();
            }),
            outcome => outcome,
        };
        Ok((target.join(TARGET).join("lab/libcandidate.so"), log.map_err(|error| self.copy.explain(error))?))
    }

    fn command(&self, settings: &Settings) -> Result<(Command, PathBuf), Error> {
        let copy = self.copy.root().display();
        let true_paths = [format!("--remap-path-prefix={copy}=/"), format!("-ffile-prefix-map={copy}=")];
        let for_rustc = [&["--cfg=lma_lab", "--cap-lints=allow", &true_paths[0]], &settings.rustc[..]].concat();
        let for_cc = [&["-g", "-w", "-fno-lto", &true_paths[1]], &settings.cc[..]].concat();
        // The lab's runtime comes before libgcc, which has a wrapper for `pthread_create` too.
        let (objects, mut for_linker): (Vec<_>, Vec<_>) =
            settings.link.iter().cloned().partition(|it| it.ends_with(".o"));
        for_linker.push("-lc".into());
        let mut linker = cc();
        linker.args(objects);
        let compile = include_str!("../../runtime/cargo/cc.sh");
        let variant = settings.variant.unwrap_or(Variant::Plain);
        let scripts = [
            script("rustc", include_str!("../../runtime/cargo/rustc.sh"), None, &for_rustc)?,
            script("cc", compile, Some(variant.compiler(cc())), &for_cc)?,
            script("c++", compile, Some(variant.compiler(cxx())), &for_cc)?,
            script("cc", include_str!("../../runtime/cargo/link.sh"), Some(linker), &for_linker)?,
        ];
        // Cargo does not see what the scripts add, so each set of them has a folder of its own.
        let identity = Sha256::digest(format!("{:?}{:?}", &scripts[..3], settings.profile));
        let target = self.folder.with_file_name(format!("target-{}", hex::encode(&identity[..4])));
        let [rustc, cc, cxx, linker] = scripts;

        let mut cargo = cargo(self.package.folder());
        cargo.args(["rustc", "--lib", "--profile=lab", "--target", TARGET, "--manifest-path"]);
        cargo.arg(self.folder.join("Cargo.toml")).arg("--target-dir").arg(&target);
        cargo.arg("--").arg(format!("-Clinker={}", linker.display())).args(settings.last);
        cargo.env("CARGO_BUILD_BUILD_DIR", &target).env("RUSTC_WRAPPER", rustc).env("CC", cc).env("CXX", cxx);
        cargo.envs(settings.profile.iter().map(|(key, value)| (format!("CARGO_PROFILE_LAB_{key}"), value)));
        Ok((cargo, target))
    }

    /// The files of the user's workspace that went into a library from [`Self::build`], as they lie in the copy.
    pub fn files(&self, library: &Path) -> Vec<PathBuf> {
        let rule = fs::read_to_string(library.with_extension("d")).unwrap_or_default();
        super::units::prerequisites(&rule).into_iter().filter(|file| self.copy.holds(file)).collect()
    }
}
