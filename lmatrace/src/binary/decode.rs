//! Columns into events.

use super::columns::*;
use crate::graph::{NULL, Packed};
use crate::{
    Abuse, At, Call, Entry, Event, GapCause, Location, Misuse, Name, ObjectId, Op, Pattern, Point, Site, Verb,
};

#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum DecodeError {
    #[error("a column ends early")]
    ShortColumn,
    #[error("a column has bytes left over")]
    LongColumn,
    #[error("a number is out of range")]
    Range,
    #[error("a prefix stands before an event that it does not apply to")]
    Prefix,
    #[error("a prefix is repeated")]
    RepeatedPrefix,
    #[error("unknown opcode {0}")]
    Opcode(u8),
}

#[derive(Default)]
pub struct Decoder {
    pub columns: [Vec<u8>; COLUMNS],
    used: [usize; COLUMNS],
    context: Context,
    // The prefixes that no event has taken yet.
    named: Option<ObjectId>,
    failed: bool,
}

impl Decoder {
    /// Starts on columns that were just filled.
    pub fn rewind(&mut self) {
        self.used = [0; COLUMNS];
        self.context = Context::default();
    }

    pub fn is_exhausted(&self) -> bool {
        self.used[CODES] == self.columns[CODES].len()
    }

    /// Appends events until there are `most` or the chunk ends.
    pub fn decode(&mut self, events: &mut Vec<Event>, most: usize) -> Result<(), DecodeError> {
        while events.len() < most && !self.is_exhausted() {
            events.push(self.event()?);
        }
        if self.is_exhausted() && self.columns.iter().zip(self.used).any(|(column, used)| column.len() != used) {
            return Err(DecodeError::LongColumn);
        }
        Ok(())
    }

    #[inline(always)]
    fn event(&mut self) -> Result<Event, DecodeError> {
        let (mut after, mut has_switched) = (None, false);
        let op = loop {
            match self.byte(CODES)? {
                code::MALLOC => break self.alloc(Entry::Malloc, 0)?,
                code::FREE => break Op::free(self.reference()?),
                code::SWITCH if !std::mem::replace(&mut has_switched, true) => self.switch()?,
                code::AFTER if after.is_none() => after = Some(self.small(THREADS)?),
                code::NAMED if self.named.is_none() => self.named = Some(self.number(DETAILS)?),
                code::FAILED if !self.failed => self.failed = true,
                // With repeated prefixes, a file could keep its reader busy without ever giving it an event.
                code::SWITCH | code::AFTER | code::NAMED | code::FAILED => return Err(DecodeError::RepeatedPrefix),
                other => break self.rarer_op(other)?,
            }
        };
        if self.failed || self.named.is_some() {
            return Err(DecodeError::Prefix);
        }
        Ok(Event { process: self.context.process, thread: self.context.thread, after, op })
    }

    #[inline(always)]
    fn rarer_op(&mut self, code: u8) -> Result<Op, DecodeError> {
        Ok(match code {
            code::NEW => self.alloc(Entry::New, 0)?,
            code::ALLOC => {
                let (via, align) = (self.choice(Entry::from_repr)?, self.number(DETAILS)?);
                self.alloc(via, align)?
            }
            code::CALLOC => {
                let (object, failed) = self.creation();
                Op::Calloc { object, count: self.number(DETAILS)?, size: self.number(SIZES)?, failed }
            }
            code::REALLOC => {
                let failed = std::mem::take(&mut self.failed);
                Op::Realloc { object: self.reference()?, size: self.number(SIZES)?, from_null: false, failed }
            }
            code::REALLOC_NULL => {
                let (object, failed) = self.creation();
                Op::Realloc { object, size: self.number(SIZES)?, from_null: true, failed }
            }
            code::INHERIT if self.failed => return Err(DecodeError::Prefix),
            code::INHERIT => {
                Op::Inherit { object: self.creation().0, align: self.number(DETAILS)?, size: self.number(SIZES)? }
            }
            code::WRITE => Op::Write {
                pattern: self.choice(Pattern::from_repr)?,
                seed: self.small(DETAILS)?,
                object: self.reference()?,
            },
            code::FREE_NULL => Op::Free { object: None },
            code::FREE_BATCH => Op::FreeBatch { object: self.reference()? },
            code::READ_CHECK => Op::ReadCheck { object: self.reference()? },
            code::TRANSFER => Op::Transfer { object: self.reference()? },
            code::LIMIT => Op::Limit { bytes: self.number(DETAILS)? },
            code::FAULT => {
                Op::Fault { site: self.choice(Site::from_repr)?, nth: self.small(DETAILS)?, lasting: self.flag()? }
            }
            code::PREEMPT => Op::Preempt { at: At::Number(self.small(DETAILS)?), events: self.small(DETAILS)? },
            code::PREEMPT_AT_LOCATION => {
                let (line, function) = (self.small(DETAILS)?, self.name()?);
                let (kind, nth) = (self.choice(Point::from_repr)?, self.small(DETAILS)?);
                Op::Preempt { at: At::Location(Location { function, line, kind, nth }), events: self.small(DETAILS)? }
            }
            code::ABUSE => Op::Abuse { kind: self.choice(Abuse::from_repr)?, object: self.reference()? },
            code::YIELD_HINT => Op::YieldHint { micros: self.small(DETAILS)? },
            code::IDLE => Op::Idle { millis: self.small(DETAILS)? },
            code::DESTRUCTOR => Op::Destructor { round: self.small(DETAILS)? },
            code::MISUSE => Op::Misuse { kind: self.choice(Misuse::from_repr)? },
            code::BEGIN => {
                let parent = self.number(DETAILS)?.checked_sub(1).map(narrow).transpose()?;
                Op::Begin { parent, name: self.name()? }
            }
            code::GAP => Op::Gap { cause: self.choice(GapCause::from_repr)?, name: self.name()? },
            code if let Some(verb) = Verb::from_repr(code.wrapping_sub(code::CALL)) => self.call(verb)?,
            code if code.wrapping_sub(code::GRAPH) < Packed::VERBS => self.graph_op(code - code::GRAPH)?,
            _ => WITHOUT_OPERANDS.iter().find(|it| it.0 == code).ok_or(DecodeError::Opcode(code))?.1,
        })
    }

    #[cold]
    fn call(&mut self, verb: Verb) -> Result<Op, DecodeError> {
        let (fields, length) = (self.number(DETAILS)?, self.small::<u8>(DETAILS)?);
        let label = (0..length).map(|_| self.small(DETAILS)).collect::<Result<Vec<u8>, _>>()?;
        let function = str::from_utf8(&label).ok().and_then(|label| label.parse().ok());
        let mut call = function.and_then(|it| Call::new(verb, it).with_fields(fields)).ok_or(DecodeError::Range)?;
        if verb == Verb::Alloc {
            (call.object, call.failed) = self.creation();
        } else if verb.has_object() {
            (call.object, call.failed) = (self.reference()?, verb.requests() && std::mem::take(&mut self.failed));
        }
        if verb.has_size() {
            call.size = self.number(SIZES)?;
        }
        Ok(Op::Call(call))
    }

    #[cold]
    fn graph_op(&mut self, verb: u8) -> Result<Op, DecodeError> {
        let object = match verb {
            _ if self.failed => return Err(DecodeError::Prefix),
            Packed::NEW => self.creation().0,
            _ if !Packed::has_object(verb) => NULL,
            _ => self.reference()?,
        };
        let fields = self.number(DETAILS)?;
        let other = if self.flag()? { self.reference()? } else { NULL };
        Packed { verb, object, other, fields }.unpack().map(Op::Graph).ok_or(DecodeError::Range)
    }

    #[inline(always)]
    fn alloc(&mut self, via: Entry, align: u64) -> Result<Op, DecodeError> {
        let (object, failed) = self.creation();
        Ok(Op::Alloc { object, size: self.number(SIZES)?, align, via, failed })
    }

    fn switch(&mut self) -> Result<(), DecodeError> {
        let process = narrow(unzigzag(self.number(THREADS)?).wrapping_add(self.context.process.into()))?;
        let thread = self.small(THREADS)?;
        self.context.switch(process, thread);
        Ok(())
    }

    #[inline(always)]
    fn creation(&mut self) -> (ObjectId, bool) {
        if std::mem::take(&mut self.failed) {
            return (0, true);
        }
        self.context.newest = self.named.take().unwrap_or(self.context.newest.wrapping_add(1));
        (self.context.newest, false)
    }

    #[inline(always)]
    fn reference(&mut self) -> Result<ObjectId, DecodeError> {
        self.context.cursor = match self.number(OBJECTS)? {
            age @ ..AGES => return Ok(self.context.newest.wrapping_sub(age)),
            PLAIN => self.number(OBJECTS)?,
            step => self.context.cursor.wrapping_add(unzigzag(step - AGES)),
        };
        Ok(self.context.cursor)
    }

    fn name(&mut self) -> Result<Name, DecodeError> {
        let mut bytes = [0; Name::MAX];
        let bytes = bytes.get_mut(..self.small(DETAILS)?).ok_or(DecodeError::Range)?;
        for byte in bytes.iter_mut() {
            *byte = self.small(DETAILS)?;
        }
        Ok(Name::new(bytes))
    }

    fn flag(&mut self) -> Result<bool, DecodeError> {
        self.choice(|flag| (flag < 2).then_some(flag == 1))
    }

    fn choice<T>(&mut self, from_repr: fn(u8) -> Option<T>) -> Result<T, DecodeError> {
        from_repr(self.small(DETAILS)?).ok_or(DecodeError::Range)
    }

    fn small<T: TryFrom<u64>>(&mut self, column: usize) -> Result<T, DecodeError> {
        narrow(self.number(column)?)
    }

    #[inline(always)]
    fn number(&mut self, column: usize) -> Result<u64, DecodeError> {
        let mut byte = self.byte(column)?;
        let (mut value, mut shift) = (u64::from(byte & 0x7f), 7);
        while byte >= 0x80 {
            byte = self.byte(column + 1)?;
            if shift == 63 && byte > 1 {
                return Err(DecodeError::Range);
            }
            value |= u64::from(byte & 0x7f) << shift;
            shift += 7;
        }
        Ok(value)
    }

    #[inline(always)]
    fn byte(&mut self, column: usize) -> Result<u8, DecodeError> {
        let byte = *self.columns[column].get(self.used[column]).ok_or(DecodeError::ShortColumn)?;
        self.used[column] += 1;
        Ok(byte)
    }
}

fn narrow<T: TryFrom<u64>>(value: u64) -> Result<T, DecodeError> {
    T::try_from(value).map_err(|_| DecodeError::Range)
}
