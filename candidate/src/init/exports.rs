//! Proposes the Rust that exports a crate's allocator, from the crate's own examples and types.
//!
//! It reads the text only roughly, since the compiler decides which proposal is taken.

use std::collections::BTreeSet;
use std::path::Path;

use walkdir::WalkDir;

/// Each takes a run of the compiler.
const MOST_OF_A_KIND: usize = 16;

/// The best come first. `library` is the crate's name in Rust code.
pub fn proposals(folder: &Path, library: &str) -> Vec<String> {
    let is_own = |entry: &walkdir::DirEntry| {
        entry.depth() == 0 || !entry.path().join("Cargo.toml").exists() && entry.file_name() != "target"
    };
    let entries = WalkDir::new(folder).sort_by_file_name().into_iter().filter_entry(is_own).flatten();
    let paths = entries
        .map(walkdir::DirEntry::into_path)
        .filter(|it| it.extension().is_some_and(|it| it == "rs" || it == "md"));
    let (mut examples, mut types, mut arenas) = (Vec::new(), Vec::new(), Vec::new());
    for (text, path) in paths.filter_map(|path| Some((std::fs::read_to_string(&path).ok()?, path))) {
        examples.extend(from_examples(&text, library));
        let module = path.strip_prefix(folder.join("src")).ok().map(|path| path.with_extension(""));
        let module = module.iter().flat_map(|path| path.iter()).map(|part| part.to_string_lossy());
        let module: String =
            module.filter(|part| part != "lib" && part != "mod").map(|part| format!("::{part}")).collect();
        let paths = |name| [format!("{library}::{name}"), format!("{library}{module}::{name}")];
        let is_in_library = path.starts_with(folder.join("src"));
        for path in implementors(&text, "GlobalAlloc").into_iter().filter(|_| is_in_library).flat_map(paths) {
            types.extend(["::new()", "", "::INIT", "::DEFAULT"].map(|made| exported(&path, &format!("{path}{made}"))));
        }
        for path in implementors(&text, "Allocator").into_iter().filter(|_| is_in_library).flat_map(paths) {
            arenas.extend(
                ["new", "default"].map(|made| format!("lma_port::export_allocator!({path} = <{path}>::{made}());\n")),
            );
        }
    }
    // These are the least likely to serve memory here as they are.
    examples.sort_by_key(|code| (["empty()", "Manual", "wasm"].iter().any(|it| code.contains(it)), code.len()));
    [examples, types, arenas].into_iter().flat_map(distinct).collect()
}

fn distinct(mut codes: Vec<String>) -> Vec<String> {
    let mut seen = BTreeSet::new();
    codes.retain(|code| seen.len() < MOST_OF_A_KIND && seen.insert(code.clone()));
    codes
}

pub fn exported(kind: &str, value: &str) -> String {
    format!("static HEAP: {kind} = {value};\nlma_port::export!(HEAP);\n")
}

/// The names of the types that implement a trait.
fn implementors<'a>(text: &'a str, name: &str) -> Vec<&'a str> {
    let is_in_name = |letter: char| letter.is_alphanumeric() || letter == '_';
    let after = text.split(&format!("{name} for ")).skip(1).collect::<Vec<_>>();
    // It may be a reference, with a lifetime.
    let first = |rest: &'a str| rest.split([' ', '&']).find(|word| !word.is_empty() && !word.starts_with('\''));
    let names = after.into_iter().filter_map(|rest| first(rest)?.split(|letter| !is_in_name(letter)).next());
    names.filter(|name| !name.is_empty()).collect()
}

/// Each `#[global_allocator]` in code or in documentation, with the imports and constants before it.
fn from_examples(text: &str, library: &str) -> Vec<String> {
    let bare = |line: &str| {
        let doc = ["///", "//!"].iter().find_map(|mark| line.trim_start().strip_prefix(mark));
        let line = doc.map_or(line, |line| line.strip_prefix(' ').unwrap_or(line));
        // Documentation hides a line behind `#`.
        let line = line.strip_prefix("# ").unwrap_or(line);
        format!("{}\n", line.split("//").next().unwrap_or_default().trim_end())
    };
    let text = text
        .lines()
        .map(bare)
        .filter(|line| line != "\n")
        .collect::<String>()
        .replace("crate::", &format!("{library}::"));
    let example = |(at, mark): (usize, &str)| {
        let item = statement(&text[at + mark.len()..][text[at + mark.len()..].find("static ")?..])?;
        let name = item.strip_prefix("static ")?.split(':').next()?.trim();
        let before = text[..at].rsplit("```").next()?;
        let starts = before.match_indices('\n').map(|(at, _)| at + 1).chain([0]);
        let mut starts: Vec<_> = starts.collect();
        starts.sort();
        let items = starts.into_iter().filter_map(|start| {
            let rest = &before[start..];
            ["use ", "const ", "static ", "type "].iter().any(|word| rest.starts_with(word)).then(|| statement(rest))?
        });
        let mut code = format!("{item}\nlma_port::export!({name});\n");
        for item in items.collect::<Vec<_>>().into_iter().rev() {
            let defined =
                item.split([' ', ':', '<']).find(|word| !["const", "static", "mut", "type"].contains(word))?;
            let is_needed = match item.starts_with("use ") {
                true => {
                    item.contains('*')
                        || item
                            .split(|it: char| !it.is_alphanumeric() && it != '_')
                            .any(|word| word.starts_with(char::is_uppercase) && code.contains(word))
                }
                false => code.contains(defined),
            };
            if is_needed {
                code = format!("{item}\n{code}");
            }
        }
        code.contains(library).then_some(code)
    };
    text.match_indices("#[global_allocator]").filter_map(example).collect()
}

/// Up to and including the first semicolon outside brackets.
fn statement(text: &str) -> Option<&str> {
    let mut depth = 0;
    let end = text.find(|letter| {
        depth += i32::from("([{".contains(letter)) - i32::from(")]}".contains(letter));
        letter == ';' && depth == 0
    });
    Some(&text[..=end?])
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_example_comes_with_what_it_needs() {
        let text = "//! ```\n//! # use crate::Heap;\n//! use std::fmt::Debug;\n//! const UNUSED: u8 = 1;\n\
            //! const SIZE: usize = 9; // bytes\n//! #[global_allocator]\n//! pub static A: Heap = Heap::new([0; SIZE]);\n\
            //! fn main() {}\n//! ```";
        let expected =
            "use mine::Heap;\nconst SIZE: usize = 9;\nstatic A: Heap = Heap::new([0; SIZE]);\nlma_port::export!(A);\n";
        assert_eq!(super::from_examples(text, "mine"), [expected]);
    }
}
