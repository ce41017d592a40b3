//! Marks in the text form. An event's site stands on its line, and every other mark has a line of its own.

use std::fmt::{self, Display, Formatter};

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};

use super::words::{Words, id};
use crate::{Mark, ProcessId, Resident, StackFrame};

/// What would end a word or start a comment. Bytes beyond ASCII are always escaped.
pub const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'#').add(b'%');

impl Display for Mark {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Mark::Time { process, ns } => write!(f, "p{process} time ns={ns}"),
            Mark::Resident { process, resident } => {
                write!(f, "p{process} resident bytes={}", resident.bytes)?;
                resident.anonymous.map_or(Ok(()), |bytes| write!(f, " anonymous={bytes}"))
            }
            Mark::Allocator { process, name } => write!(f, "p{process} allocator name={name}"),
            Mark::Sampling { bytes } => write!(f, "sampling bytes={bytes}"),
            Mark::Frame { id, frame } => {
                write!(f, "frame f{id} function={}", utf8_percent_encode(&frame.function, ESCAPED))?;
                frame.file.iter().try_for_each(|file| write!(f, " file={}", utf8_percent_encode(file, ESCAPED)))?;
                frame.line.map_or(Ok(()), |line| write!(f, " line={line}"))
            }
            Mark::Site { id, frame, caller } => {
                write!(f, "site s{id} frame=f{frame}")?;
                caller.map_or(Ok(()), |caller| write!(f, " caller=s{caller}"))
            }
            Mark::At(site) => write!(f, "at=s{site}"),
        }
    }
}

/// `None` if `keyword`, which is in lower case, starts no mark.
pub fn parse(keyword: &str, process: ProcessId, words: &mut Words<'_>) -> Result<Option<Mark>, String> {
    let mut own_id =
        |letter| words.take(|word| id(letter, word)).ok_or(format!("the number, such as {letter}1, is missing"));
    Ok(Some(match keyword {
        "time" => Mark::Time { process, ns: words.required("ns")? },
        "resident" => {
            let resident = Resident { bytes: words.required("bytes")?, anonymous: words.optional("anonymous")? };
            Mark::Resident { process, resident }
        }
        "allocator" => Mark::Allocator { process, name: words.name() },
        "sampling" => Mark::Sampling { bytes: words.required("bytes")? },
        "frame" => {
            let id = own_id('f')?;
            let texts: [String; 2] = [words.required("function")?, words.optional("file")?.unwrap_or_default()];
            let [function, file] = texts.each_ref().map(|text| percent_decode_str(text).decode_utf8_lossy());
            Mark::Frame { id, frame: Box::new(StackFrame::new(&function, &file, words.optional("line")?.unwrap_or(0))) }
        }
        "site" => Mark::Site {
            id: own_id('s')?,
            frame: words.reference("frame", 'f')?.ok_or("frame=… is missing")?,
            caller: words.reference("caller", 's')?,
        },
        _ => return Ok(None),
    }))
}
