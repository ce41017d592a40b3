//! The text of a drafted manifest.

use std::path::{Path, PathBuf};

use toml::Value;

use super::library::Offer;
use crate::sources::{Cargo, Cmake, CompileCommands};

const WIDTH: usize = 116;

pub fn path(path: &Path) -> Value {
    path.to_string_lossy().as_ref().into()
}

pub fn files(files: &[PathBuf], cflags: &[String]) -> String {
    let files: String = files.iter().map(|file| format!("    {},\n", path(file))).collect();
    format!("sources = [\n{files}]\ncflags = {}\n", Value::from(cflags.to_vec()))
}

fn target(name: Option<&str>) -> String {
    name.filter(|name| !name.is_empty()).map(|name| format!(", target = {}", Value::from(name))).unwrap_or_default()
}

pub fn cmake(cmake: &Cmake) -> String {
    format!(
        "# The flags go to cmake, such as \"-DCMAKE_BUILD_TYPE=Debug\" for the allocator's own assertions.\n\
         cmake = {{ source = {}{}, flags = [] }}\n",
        path(&cmake.source),
        target(cmake.target.as_deref())
    )
}

pub fn commands(all: &CompileCommands) -> String {
    format!("compile_commands = {{ path = {}{} }}\n", path(&all.path), target(all.target.as_deref()))
}

pub fn cargo(cargo: &Cargo) -> String {
    let mut text = format!("\n[cargo]\nmanifest = {}\n", path(&cargo.manifest));
    text.extend(cargo.package.as_deref().map(|name| format!("package = {}\n", Value::from(name))));
    text += &format!("features = {}\n", Value::from(cargo.features.clone()));
    text += "# profile = \"dev\"  # for the crate's debug assertions\n";
    if let Some(code) = &cargo.export {
        text += &format!(
            "# The lab builds this as a crate that depends on yours.\nexport = {}\n",
            Value::from(code.as_str())
        );
    }
    if !cargo.dependencies.is_empty() {
        text += &format!("dependencies = {}\n", Value::from(cargo.dependencies.clone()));
    }
    text
}

/// A comment with a title and a list, or nothing for an empty list.
fn listed(title: &str, names: &[String]) -> String {
    let mut lines = Vec::<String>::new();
    for name in names.iter().map(|name| lma_sys::demangle(name).replace(char::is_control, " ")) {
        match lines.last_mut().filter(|line| line.len() + name.len() < WIDTH) {
            Some(line) => *line += &format!(" {name}"),
            None => lines.push(format!("#   {name}")),
        }
    }
    if lines.is_empty() { String::new() } else { format!("\n# {title}\n{}\n", lines.join("\n")) }
}

/// `keys` stand at the top, and `table` after them.
pub fn manifest(name: &str, keys: &str, table: &str, offer: &Offer) -> String {
    let mut text = format!("# Paths are relative to this file.\nname = {}\n{keys}", Value::from(name));
    if !offer.prefix.is_empty() {
        text += &format!("prefix = {}\n", Value::from(offer.prefix.as_str()));
    }
    text += table;
    text += "\n# What the allocator promises. The default is what the C standard, or its Rust trait, asks for.\n[contract]\n";
    text += match offer.lacks_locks {
        true => "threads = false  # it has no lock, no atomic and no data for each thread\n",
        false => "# threads = false  # only one thread may use it\n",
    };
    text += "# min_align = 8  # the alignment of every block, where no other is asked for\n\
        # max_size = 1073741824  # larger requests are never made\n\
        ";
    text += if name.to_lowercase().contains("bump") { "" } else { "# " };
    text += "reclaims = false  # freed memory is not used again, as in a bump allocator\n\
        \n# The search sets these variables, in any combination, or leaves them unset.\n\
        [vary]\n# EXAMPLE_PURGE_DELAY = [\"0\", \"10\"]\n";
    text += &listed("The lab knows these functions, and calls them:", &offer.recognised);
    text += &listed("These are exported too, but are not called unless a [[function]] describes them:", &offer.others);
    if !offer.guesses.is_empty() {
        text += "\n# Guessed from names and parameters. Check each against the allocator's documentation.\n";
    }
    let mark = if offer.needs_guesses { "" } else { "# " };
    let guesses =
        offer.guesses.iter().map(|guess| guess.to_string().lines().map(|line| format!("{mark}{line}\n")).collect());
    text + &guesses.collect::<Vec<String>>().join("\n")
}
