//! What a stored trace is called.

use lmatrace::{Form, Header, Origin, Trace};
use sha2::{Digest, Sha256};

/// The same for traces that differ only in their ids, seed or origin.
pub fn identity(trace: &Trace) -> String {
    let header = Header { origin: Origin::Reduced, seed: 0, quota: None, ..trace.header.clone() };
    let mut plain = Trace { header, events: trace.events.clone() };
    plain.renumber();
    hex::encode(&Sha256::digest(plain.to_bytes(Form::Text))[..6])
}

/// Any text as a short and harmless file name.
pub fn plain_name(label: &str) -> String {
    let words =
        label.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_').filter(|word| !word.is_empty());
    format!("{:.100}", words.collect::<Vec<_>>().join("-"))
}

pub fn file_stem(label: &str, trace: &Trace) -> String {
    format!("{}-{}", plain_name(label), identity(trace))
}
