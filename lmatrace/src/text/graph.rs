//! The text form of collector events.

use std::fmt::{self, Formatter};

use super::words::{Words, id, value};
use crate::ObjectId;
use crate::graph::*;

/// `None` for an opcode that is no collector event.
pub fn parse(opcode: &str, words: &mut Words<'_>) -> Result<Option<GraphOp>, String> {
    Ok(Some(match opcode {
        "new" => {
            let hold = words.optional("hold")?.unwrap_or_default();
            let layout = Layout {
                slots: words.optional("slots")?.unwrap_or(if hold == Hold::Ephemeron { 2 } else { 0 }),
                size: words.optional("size")?.unwrap_or(0),
                form: words.optional("form")?.unwrap_or(0),
                hold,
                way: way(words)?,
            };
            GraphOp::New { object: words.object()?, layout, rooted: words.flag("rooted") }
        }
        "root" => GraphOp::Root { object: words.object()?, way: way(words)? },
        "unroot" => GraphOp::Unroot { object: words.object()? },
        "store" => GraphOp::Store {
            object: words.object()?,
            slot: slot(words)?,
            target: other(words, "target")?,
            way: way(words)?,
        },
        "init" => GraphOp::Init { object: words.object()?, slot: slot(words)?, target: other(words, "target")? },
        "copy" => GraphOp::Copy {
            object: words.object()?,
            slot: slot(words)?,
            source: other(words, "source")?,
            from: words.required("from")?,
            count: words.required("count")?,
        },
        "load" => GraphOp::Load { object: words.object()?, slot: slot(words)? },
        "handle" => GraphOp::Handle { object: words.object()? },
        "pin" => GraphOp::Pin { object: words.object()?, off: words.flag("off") },
        "borrow" => GraphOp::Borrow { object: words.object()? },
        "weak" => GraphOp::Weak { object: words.object()?, off: words.flag("off") },
        "finalizer" => {
            GraphOp::Finalizer { object: words.object()?, resurrects: words.flag("resurrects"), way: way(words)? }
        }
        "publish" => GraphOp::Publish { object: words.object()? },
        "decoy" => GraphOp::Decoy { object: words.object()?, target: other(words, "target")? },
        "collect" => {
            let work = words.take(|word| word.parse().ok()).ok_or("start, mark, finish, minor or full is missing")?;
            GraphOp::Collect { work, steps: words.optional("steps")?.unwrap_or((work == Work::Mark).into()) }
        }
        "refuse" => {
            let refusal = Refusal {
                skip: words.optional("skip")?.unwrap_or(0),
                count: words.optional("count")?.unwrap_or(1),
                every: words.optional("every")?.unwrap_or(1),
            };
            GraphOp::Refuse { refusal, lasting: words.flag("lasting") }
        }
        "tune" => {
            GraphOp::Tune { parameter: words.optional("parameter")?.unwrap_or(0), value: words.required("value")? }
        }
        _ => return Ok(None),
    }))
}

fn way(words: &mut Words<'_>) -> Result<Way, String> {
    Ok(words.optional("way")?.unwrap_or(0))
}

fn slot(words: &mut Words<'_>) -> Result<Slot, String> {
    let text: String = words.required("slot")?;
    if text.eq_ignore_ascii_case("class") { Ok(CLASS) } else { value("slot", &text) }
}

fn other(words: &mut Words<'_>, key: &str) -> Result<ObjectId, String> {
    let text: String = words.required(key)?;
    let null = text.eq_ignore_ascii_case("null").then_some(NULL);
    null.or_else(|| id('o', &text)).ok_or_else(|| format!("{text:?} after {key}= is neither null nor like o1"))
}

/// Writes what follows the opcode and the object.
pub fn print(op: GraphOp, f: &mut Formatter<'_>) -> fmt::Result {
    use GraphOp::*;
    match op {
        Store { slot: CLASS, .. } | Init { slot: CLASS, .. } | Load { slot: CLASS, .. } => {
            f.write_str(" slot=class")?
        }
        Store { slot, .. } | Init { slot, .. } | Load { slot, .. } | Copy { slot, .. } => write!(f, " slot={slot}")?,
        _ => {}
    }
    match op {
        New { layout: Layout { slots, size, hold, form, .. }, rooted, .. } => {
            print_unless_default(&[("slots", slots.into(), 0), ("size", size, 0), ("form", form.into(), 0)], f)?;
            if hold != Hold::Strong {
                write!(f, " hold={hold}")?;
            }
            f.write_str(if rooted { " rooted" } else { "" })
        }
        Store { target: NULL, .. } | Init { target: NULL, .. } => f.write_str(" target=null"),
        Store { target, .. } | Init { target, .. } | Decoy { target, .. } => write!(f, " target=o{target}"),
        Copy { source, from, count, .. } => write!(f, " source=o{source} from={from} count={count}"),
        Pin { off: true, .. } | Weak { off: true, .. } => f.write_str(" off"),
        Finalizer { resurrects: true, .. } => f.write_str(" resurrects"),
        Collect { work, steps: 0 } if work != Work::Mark => write!(f, " {work}"),
        Collect { work, steps } => write!(f, " {work} steps={steps}"),
        Refuse { refusal: Refusal { skip, count, every }, lasting } => {
            print_unless_default(&[("skip", skip, 0), ("count", count.into(), 1), ("every", every.into(), 1)], f)?;
            f.write_str(if lasting { " lasting" } else { "" })
        }
        Tune { parameter, value } => write!(f, " parameter={parameter} value={value}"),
        _ => Ok(()),
    }?;
    print_unless_default(&[("way", op.way().into(), 0)], f)
}

/// Each key comes with its number and its default.
fn print_unless_default(numbers: &[(&str, u32, u32)], f: &mut Formatter<'_>) -> fmt::Result {
    numbers.iter().filter(|it| it.1 != it.2).try_for_each(|(key, number, _)| write!(f, " {key}={number}"))
}
