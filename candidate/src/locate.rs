//! Finds an installed library by its file name.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use lma_sys::elf;

/// The file in `directory`. A bare name that is not there may be an installed library's.
pub fn beside(directory: &Path, library: &Path) -> PathBuf {
    let beside = directory.join(library);
    let found = || library.to_str().filter(|name| !name.contains('/')).and_then(|name| installed(&[name]));
    if beside.exists() { beside } else { found().unwrap_or(beside) }
}

pub fn system_libc() -> Option<PathBuf> {
    static PATH: LazyLock<Option<PathBuf>> =
        LazyLock::new(|| find_in(chosen_directories().chain(system_directories()), &["libc.so.6"]));
    PATH.clone()
}

/// The first library with one of these names, where the dynamic loader would look: in `LD_LIBRARY_PATH`, in its cache,
/// and in the system's directories.
pub fn installed(names: &[&str]) -> Option<PathBuf> {
    let cached =
        || names.iter().find_map(|name| LOADER_CACHE.iter().find(|path| path.ends_with(name) && is_loadable(path)));
    let in_real_folder = |path: &PathBuf| Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?));
    find_in(chosen_directories(), names)
        .or_else(|| in_real_folder(cached()?))
        .or_else(|| find_in(system_directories(), names))
}

fn chosen_directories() -> impl Iterator<Item = PathBuf> {
    let chosen: Vec<_> = std::env::split_paths(&std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default()).collect();
    chosen.into_iter().filter(|directory| !directory.as_os_str().is_empty())
}

fn system_directories() -> impl Iterator<Item = PathBuf> {
    [
        "/usr/local/lib64",
        "/usr/local/lib",
        "/usr/lib/x86_64-linux-gnu",
        "/lib/x86_64-linux-gnu",
        "/usr/lib64",
        "/usr/lib",
    ]
    .into_iter()
    .map(PathBuf::from)
}

fn find_in(mut directories: impl Iterator<Item = PathBuf>, names: &[&str]) -> Option<PathBuf> {
    directories.find_map(|directory| names.iter().map(|name| directory.join(name)).find(|path| is_loadable(path)))
}

/// The loader passes over a library for another processor, such as the 32-bit ones in Fedora's `/usr/lib`.
fn is_loadable(path: &Path) -> bool {
    path.is_file() && !elf::is_foreign(path)
}

/// The libraries in `/etc/ld.so.cache`, but for those that only some processors can run.
static LOADER_CACHE: LazyLock<Vec<PathBuf>> = LazyLock::new(|| {
    // A user's PATH often lacks its folder.
    let search = std::env::var_os("PATH").filter(|path| !path.is_empty()).into_iter().chain(["/sbin".into()]);
    let search = search.collect::<Vec<_>>().join(":".as_ref());
    let listed = Command::new("ldconfig").arg("-p").env("PATH", search).output().map(|output| output.stdout);
    let path = |line: &str| Some(line.split_once(" => ").filter(|(kind, _)| !kind.contains("hwcap"))?.1.into());
    String::from_utf8_lossy(&listed.unwrap_or_default()).lines().filter_map(path).collect()
});
