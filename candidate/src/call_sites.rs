//! Finds the function and the line of each call in a library. Every scheduling point is such a call.

use std::path::Path;

use iced_x86::{Instruction, Mnemonic};
use lma_sys::{SourceFrame, Symbols};
use serde::{Deserialize, Serialize};

use super::cache;
use super::machine_code::MachineCode;

#[derive(Serialize, Deserialize)]
pub struct CallSite {
    /// The return address, as an offset in the library.
    pub offset: u32,
    /// Empty if the library does not say.
    pub function: String,
    /// Counted from the function's first line.
    pub line: u32,
}

/// `library` is one that the lab has built, so its path identifies it. The result is cached, since it takes seconds
/// for a large C++ allocator.
pub fn call_sites(library: &Path) -> std::io::Result<Vec<CallSite>> {
    let path = cache::make("call-sites.json", library.as_os_str().as_encoded_bytes(), |path| {
        let sites = find(library).ok_or_else(|| super::Error::Blocked(format!("cannot read {}", library.display())))?;
        let text = serde_json::to_vec(&sites).expect("it holds only numbers and strings");
        std::fs::write(path, text).map_err(|cause| cache::blocked(path, cause))
    });
    Ok(serde_json::from_slice(&std::fs::read(path.map_err(std::io::Error::other)?)?)?)
}

fn find(library: &Path) -> Option<Vec<CallSite>> {
    let bytes = std::fs::read(library).ok()?;
    let symbols = Symbols::parse(&bytes, library, true)?;
    let site = |call: Instruction| {
        let (function, line) = source_line(&symbols, call.ip());
        CallSite { offset: call.next_ip() as u32, function, line }
    };
    Some(MachineCode::parse(&bytes)?.instructions().filter(|it| it.mnemonic() == Mnemonic::Call).map(site).collect())
}

/// The function and the line, as a [`CallSite`] has them.
pub(crate) fn source_line(symbols: &Symbols, address: u64) -> (String, u32) {
    let frame = own_frame(symbols.frames(address));
    let line = frame.line.unwrap_or(0).saturating_sub(frame.first_line.unwrap_or(0));
    (unqualified(frame.function.as_deref().unwrap_or_default()), line)
}

/// Of the functions that are inlined at one address, the innermost that is the candidate's own.
pub fn own_frame(mut frames: Vec<SourceFrame>) -> SourceFrame {
    frames.swap_remove(frames.iter().position(|frame| !is_in_system_header(frame)).unwrap_or(0))
}

/// Such inlined code, `std::atomic` for example, differs between compilers. Its caller is named instead.
fn is_in_system_header(frame: &SourceFrame) -> bool {
    let folders = ["/usr/include/", "/include/c++/", "/lib/gcc/", "/lib/clang/", "/rustc/", "/lib/rustlib/"];
    frame.file.as_ref().is_some_and(|file| folders.iter().any(|folder| file.contains(folder)))
}

/// Compilers spell scopes and template arguments in different ways, or leave them out.
fn unqualified(function: &str) -> String {
    let mut depth = 0;
    let is_outside_brackets = |&letter: &char| {
        depth += i32::from("<([".contains(letter));
        let is_outside = depth <= 0;
        depth -= i32::from(">)]".contains(letter));
        is_outside
    };
    let plain: String = function.chars().filter(is_outside_brackets).collect();
    plain.rsplit("::").next().unwrap_or_default().trim().into()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_function_has_one_name_however_it_is_qualified() {
        let names =
            ["pop", "pop<pool::Node>", "pool::Stack<pool::Node<1> >::pop", "(anonymous namespace)::pop[abi:v1]"];
        assert_eq!(names.map(super::unqualified), ["pop"; 4]);
    }
}
