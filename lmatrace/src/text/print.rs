use std::fmt::{self, Display, Formatter};

use percent_encoding::utf8_percent_encode;

use super::SIGNATURE;
use super::marks::ESCAPED;
use crate::*;

impl Display for Header {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "{SIGNATURE}{FORMAT_VERSION}")?;
        writeln!(f, "origin {}\nprofile {}\nconcurrency {}", self.origin, self.profile, self.concurrency)?;
        writeln!(f, "payload {PAYLOAD_VERSION}\nseed {}", self.seed)?;
        self.quota.map_or(Ok(()), |quota| writeln!(f, "quota {quota}"))?;
        let mut settings = self.env.iter().map(|(name, value)| format!("{name}={value}"));
        settings.try_for_each(|setting| writeln!(f, "env {}", utf8_percent_encode(&setting, ESCAPED)))
    }
}

impl Display for Event {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if self.op.is_process_wide() {
            return write!(f, "p{} {}", self.process, self.op);
        }
        if self.process != 0 {
            write!(f, "p{} ", self.process)?;
        }
        write!(f, "t{} {}", self.thread, self.op)?;
        self.after.map_or(Ok(()), |source| write!(f, " after=t{source}"))
    }
}

impl Display for Op {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())?;
        if let Some(object) = self.object() {
            write!(f, " o{object}")?;
        }
        match *self {
            Op::Calloc { count, size, .. } => write!(f, " count={count} size={size}")?,
            Op::Realloc { size, from_null: true, .. } => write!(f, " null size={size}")?,
            Op::Alloc { size, .. } | Op::Realloc { size, .. } | Op::Inherit { size, .. } => write!(f, " size={size}")?,
            Op::Free { object: None } => f.write_str(" null")?,
            Op::Write { pattern, seed, .. } => write!(f, " pattern={pattern} seed={seed}")?,
            Op::YieldHint { micros } if micros > 0 => write!(f, " micros={micros}")?,
            Op::Idle { millis } => write!(f, " millis={millis}")?,
            Op::Destructor { round } => write!(f, " round={round}")?,
            Op::Misuse { kind } => write!(f, " kind={kind}")?,
            Op::Begin { parent: Some(parent), name } => write!(f, " parent=p{parent} name={name}")?,
            Op::Begin { parent: None, name } => write!(f, " name={name}")?,
            Op::Abuse { kind, .. } => write!(f, " kind={kind}")?,
            Op::Fault { site, nth, lasting } => {
                write!(f, " site={site} nth={nth}{}", if lasting { " lasting" } else { "" })?
            }
            Op::Limit { bytes } => write!(f, " bytes={bytes}")?,
            Op::Preempt { at: at @ At::Location(_), events: 0 } => write!(f, " {at}")?,
            Op::Preempt { at, events } => write!(f, " {at} events={events}")?,
            Op::Call(call) => return super::call::print(call, f),
            Op::Graph(op) => super::graph::print(op, f)?,
            Op::Gap { cause, name } => write!(f, " cause={cause} name={name}")?,
            _ => {}
        }
        if let Some(align) = self.align() {
            write!(f, " align={align}")?;
        }
        if let Op::Alloc { via, align, .. } = *self
            && via != Entry::usual_for(align)
        {
            write!(f, " via={via}")?;
        }
        if self.failed() { f.write_str(" failed") } else { Ok(()) }
    }
}
