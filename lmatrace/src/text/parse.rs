//! One line of the text form.

use super::words::{Words, id};
use crate::*;

/// A mark, an event, or an event with the mark that gives its site.
pub fn line(line: &str) -> Result<(Option<Mark>, Option<Event>), String> {
    let mut words = Words(line.split_whitespace().collect());
    let process = words.take(|word| id('p', word)).unwrap_or(0);
    let thread = words.take(|word| id('t', word)).unwrap_or(0);
    let opcode = words.take(Some).ok_or("the opcode is missing")?;
    let keyword = opcode.to_ascii_lowercase();
    let parsed = if let Some(mark) = super::marks::parse(&keyword, process, &mut words)? {
        (Some(mark), None)
    } else {
        let op = op(opcode, &mut words)?;
        let event = if op.is_process_wide() {
            Event { process, ..Event::new(0, op) }
        } else {
            Event { process, thread, after: words.reference("after", 't')?, op }
        };
        (words.reference("at", 's')?.map(Mark::At), Some(event))
    };
    match words.0.first() {
        None => Ok(parsed),
        Some(word) => Err(format!("{word:?} is repeated or has no meaning in {keyword}")),
    }
}

fn op(opcode: &str, words: &mut Words<'_>) -> Result<Op, String> {
    if let Some(function) = words.optional("with")? {
        return super::call::parse(&opcode.to_ascii_lowercase(), function, words).map(Op::Call);
    }
    Ok(match opcode.to_ascii_lowercase().as_str() {
        "alloc" => {
            let (object, failed) = words.creation()?;
            let align = words.optional("align")?.unwrap_or(0);
            let via = words.optional("via")?.unwrap_or(Entry::usual_for(align));
            Op::Alloc { object, size: words.required("size")?, align, via, failed }
        }
        "calloc" => {
            let (object, failed) = words.creation()?;
            Op::Calloc { object, count: words.optional("count")?.unwrap_or(1), size: words.required("size")?, failed }
        }
        "realloc" => {
            let from_null = words.flag("null");
            let (object, failed) = if from_null { words.creation()? } else { (words.object()?, words.flag("failed")) };
            Op::Realloc { object, size: words.required("size")?, from_null, failed }
        }
        "inherit" => Op::Inherit {
            object: words.object()?,
            size: words.required("size")?,
            align: words.optional("align")?.unwrap_or(0),
        },
        "write" => Op::Write {
            object: words.object()?,
            pattern: words.optional("pattern")?.unwrap_or(Pattern::Random),
            seed: words.optional("seed")?.unwrap_or(0),
        },
        "free" if words.flag("null") => Op::Free { object: None },
        "free" => Op::free(words.object()?),
        "free_batch" => Op::FreeBatch { object: words.object()? },
        "read_check" => Op::ReadCheck { object: words.object()? },
        "transfer" => Op::Transfer { object: words.object()? },
        "yield_hint" => Op::YieldHint { micros: words.optional("micros")?.unwrap_or(0) },
        "idle" => Op::Idle { millis: words.required("millis")? },
        "destructor" => Op::Destructor { round: words.optional("round")?.unwrap_or(1) },
        "misuse" => Op::Misuse { kind: words.required("kind")? },
        "begin" => Op::Begin { parent: words.reference("parent", 'p')?, name: words.name() },
        "fault" => Op::Fault {
            site: words.required("site")?,
            nth: words.optional("nth")?.unwrap_or(1),
            lasting: words.flag("lasting"),
        },
        "limit" => Op::Limit { bytes: words.required("bytes")? },
        "preempt" => match words.optional("point")? {
            Some(number) => Op::Preempt { at: At::Number(number), events: words.required("events")? },
            None => Op::Preempt { at: At::Location(words.location()?), events: words.optional("events")?.unwrap_or(0) },
        },
        "abuse" => Op::Abuse { object: words.object()?, kind: words.required("kind")? },
        "gap" => Op::Gap { cause: words.required("cause")?, name: words.name() },
        name if let Some(&(_, op)) = binary::WITHOUT_OPERANDS.iter().find(|it| it.1.name() == name) => op,
        name if name != "init" && name.parse::<Verb>().is_ok() => return Err("with=… is missing".into()),
        other => Op::Graph(super::graph::parse(other, words)?.ok_or_else(|| format!("unknown opcode {opcode:?}"))?),
    })
}
