//! Takes out of a project's own flags what would get in the way of the lab's builds.

use std::path::Path;

use crate::{Error, cache};

/// These take the next word, and name a file that the compiler writes, or one that only suits the project's flags.
const WITH_FILE: [&str; 7] = ["-o", "-MF", "-MT", "-MQ", "-MJ", "-include-pch", "--serialize-diagnostics"];
const WHOLE: [&str; 9] = ["-c", "-MD", "-MMD", "-MP", "-s", "-shared", "-pie", "-fPIE", "-fpie"];
const BEGINNINGS: [&str; 33] = [
    // More files that would be written to the user's tree.
    "-MF",
    "-MT",
    "-MQ",
    "-Wp,-M",
    "-save-temps",
    "-ftime-trace",
    "-fstack-usage",
    // Instrumented code has warnings of its own.
    "-Werror",
    "-pedantic-errors",
    "-fdiagnostics-color",
    "-fcolor-diagnostics",
    // Link-time optimisation would put instrumenting off until it is too late.
    "-flto",
    "-fno-fat-lto-objects",
    "-fwhole-program",
    "-fuse-ld",
    "-fuse-linker-plugin",
    // The lab brings its own instrumentation.
    "-fsanitize",
    "--coverage",
    "-fprofile-",
    "-ftest-coverage",
    "-fcoverage-",
    // A stack needs whole debug information, with the true paths.
    "-g0",
    "-g1",
    "-gline-tables-only",
    "-gsplit-dwarf",
    "-fdebug-prefix-map",
    "-ffile-prefix-map",
    "-fno-asynchronous-unwind-tables",
    "-fno-unwind-tables",
    // Each is built as a shared library.
    "-fno-pic",
    "-fno-PIC",
    "-fno-pie",
    "-fno-PIE",
];

pub fn for_compiler(flags: &[String]) -> Vec<String> {
    let (mut kept, mut rest) = (Vec::new(), flags);
    while let [flag, later @ ..] = rest {
        let dropped = match rest {
            [_, next, ..] if flag == "-Xclang" && next == "-include-pch" => 4,
            _ if WITH_FILE.contains(&flag.as_str()) => 2,
            _ if WHOLE.contains(&flag.as_str()) || BEGINNINGS.iter().any(|start| flag.starts_with(start)) => 1,
            _ if flag.starts_with("-o") && flag.ends_with(".o") => 1,
            // The lab's builds are shared libraries, whatever the project's is.
            _ if flag == "-ftls-model=local-exec" => 1,
            _ => 0,
        };
        kept.extend((dropped == 0).then(|| flag.clone()));
        rest = if dropped == 0 { later } else { rest.get(dropped..).unwrap_or_default() };
    }
    kept
}

/// `directory` is where the project would link.
pub fn for_linker(flags: &[String], directory: &Path) -> Result<Vec<String>, Error> {
    // Each word for the linker itself becomes a flag of its own.
    let (mut flags, mut words) = (flags.iter(), Vec::new());
    while let Some(flag) = flags.next() {
        match flag.strip_prefix("-Wl,") {
            Some(list) => words.extend(list.split(',').map(|word| format!("-Wl,{word}"))),
            None if flag == "-Xlinker" => words.extend(flags.next().map(|word| format!("-Wl,{word}"))),
            None => words.push(flag.clone()),
        }
    }
    let (mut words, mut kept) = (for_compiler(&words).into_iter().peekable(), Vec::new());
    while let Some(flag) = words.next() {
        let word = flag.strip_prefix("-Wl,").unwrap_or_default();
        let (name, value) = word.split_once('=').map_or((word, None), |(name, value)| (name, Some(value.to_owned())));
        let value = || value.or_else(|| Some(words.next()?.strip_prefix("-Wl,")?.to_owned())).unwrap_or_default();
        match name.trim_start_matches('-') {
            "version-script" => kept.push(with_runtime_exported(&directory.join(value()))?),
            "Map" | "dependency-file" => drop(value()),
            // Instrumented code calls a runtime that is loaded later, and a stack needs each function and its name.
            "no-undefined" | "fatal-warnings" | "icf" | "s" | "S" | "strip-all" | "strip-debug" => {}
            "z" if words.next_if(|next| next == "-Wl,defs").is_some() => {}
            // The C++ library's functions would otherwise pass for the allocator's.
            _ if flag == "-static-libstdc++" => kept.extend([flag, "-Wl,--exclude-libs=libstdc++.a".into()]),
            _ => kept.push(flag),
        }
    }
    Ok(kept)
}

/// The manifest's own flags, with their paths made absolute, since the compiler runs in the project's folders.
pub fn anchored(flags: &[String], directory: &Path) -> Vec<String> {
    let anchored = |flag: &String| {
        let option =
            ["-I", "-L", "-iquote", "-isystem"].into_iter().find(|it| flag.starts_with(it)).unwrap_or_default();
        let path = Some(&flag[option.len()..]).filter(|path| !path.is_empty()).map(|path| directory.join(path));
        path.filter(|path| path.exists()).map_or(flag.clone(), |path| format!("{option}{}", path.display()))
    };
    flags.iter().map(anchored).collect()
}

/// The flag for a version script that also lets the worker find the lab's own functions in the library.
fn with_runtime_exported(script: &Path) -> Result<String, Error> {
    let text = std::fs::read_to_string(script).map_err(|cause| Error::in_file(script, cause))?;
    let text = match text.contains("global:") {
        true => text.replacen("global:", "global: lma_*;", 1),
        false => text.replacen("local:", "global: lma_*; local:", 1),
    };
    Ok(format!("-Wl,--version-script={}", cache::store("exports.map", text)?.display()))
}

#[cfg(test)]
mod tests {
    fn words(text: &str) -> Vec<String> {
        text.split(' ').map(Into::into).collect()
    }

    #[test]
    fn only_what_gets_in_the_way_is_dropped() {
        let flags = "-Iinc -MD -MF a.d -o a.o -c -Werror=all -Xclang -include-pch -Xclang a.pch -include a.h -flto -O3";
        assert_eq!(super::for_compiler(&words(flags)), words("-Iinc -include a.h -O3"));
        let flags = "-Wl,-z,defs,-z,now -Xlinker --icf=all -Wl,-Map -Wl,a.map -fuse-ld=lld -lm";
        assert_eq!(super::for_linker(&words(flags), "/".as_ref()).unwrap(), words("-Wl,-z -Wl,now -lm"));
    }
}
