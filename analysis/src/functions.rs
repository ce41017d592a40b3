//! What a function's name says about it.

/// Whether it only hands a request on, as `xmalloc` and the standard containers do, so that its caller is of interest.
pub(crate) fn is_wrapper(function: &str) -> bool {
    const LIBRARIES: [&str; 8] =
        ["std::", "__gnu_cxx::", "alloc::", "core::", "hashbrown::", "__rust", "__rdl_", "operator new"];
    const VERBS: [&str; 6] = ["malloc", "calloc", "realloc", "memalign", "strdup", "strndup"];
    // A Rust method is spelled `<alloc::vec::Vec<T> as Trait>::method` or `<T as alloc::slice::Trait>::method`.
    let path = function.trim_start_matches('<').trim_start_matches("T as ");
    let own_name = function.rsplit("::").next().unwrap_or(function).to_ascii_lowercase();
    LIBRARIES.iter().any(|library| path.starts_with(library))
        || VERBS.iter().any(|verb| own_name.contains(verb))
        || own_name.ends_with("alloc")
}

/// Whether it is the address of code without a symbol, as in `libz.so.1+0x4f21`.
pub(crate) fn is_address(function: &str) -> bool {
    let digits = function.rsplit_once("+0x").map(|parts| parts.1).or(function.strip_prefix("0x"));
    digits.is_some_and(|digits| digits.bytes().all(|digit| digit.is_ascii_hexdigit()))
}

/// On one line, and without anything that a terminal would obey.
pub fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}
