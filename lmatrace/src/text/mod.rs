//! The text form: a line an event, for people to edit and git to diff. `Display` of a header or an event writes it.

mod call;
mod graph;
mod marks;
mod parse;
mod print;
mod reader;
mod words;

pub(crate) use reader::Reader;

const SIGNATURE: &str = "LMA-TRACE/";
/// Opens the last line, without which a file counts as cut short.
pub(crate) const LAST_WORD: &str = "finish";
