//! The text form of a call that names its function.

use std::fmt::{self, Formatter};

use super::words::Words;
use crate::{Call, Label, Verb};

pub fn parse(opcode: &str, function: Label, words: &mut Words<'_>) -> Result<Call, String> {
    let verb = match opcode.parse().map_err(|_| format!("with=… has no meaning in {opcode}"))? {
        Verb::Free if words.flag("null") => Verb::FreeNull,
        verb => verb,
    };
    let mut call = Call { heap: words.reference("heap", 'h')?.unwrap_or(0), ..Call::new(verb, function) };
    match verb {
        Verb::Alloc => (call.object, call.failed) = words.creation()?,
        _ if verb.has_object() => {
            (call.object, call.failed) = (words.object()?, verb.requests() && words.flag("failed"))
        }
        _ => {}
    }
    if verb.requests() || verb == Verb::Rewind {
        call.count = words.optional("count")?.unwrap_or(1);
    }
    if verb == Verb::FreeNull {
        call.size = words.optional("size")?.unwrap_or(0);
    }
    if !verb.requests() && !verb.gives_memory() {
        return Ok(call);
    }
    match words.optional("align")?.unwrap_or(0u64) {
        align if align.count_ones() > 1 => Err(format!("alignment {align} is not a power of two")),
        align => Ok(Call { size: words.required("size")?, ..call }.aligned_to(align)),
    }
}

/// What follows the opcode and the object.
pub fn print(call: Call, f: &mut Formatter<'_>) -> fmt::Result {
    if call.verb == Verb::FreeNull {
        f.write_str(" null")?;
    }
    if call.heap != 0 {
        write!(f, " heap=h{}", call.heap)?;
    }
    if call.count != 1 {
        write!(f, " count={}", call.count)?;
    }
    if call.verb.requests() || call.size != 0 {
        write!(f, " size={}", call.size)?;
    }
    call.align().into_iter().try_for_each(|align| write!(f, " align={align}"))?;
    write!(f, " with={}{}", call.function, if call.failed { " failed" } else { "" })
}
