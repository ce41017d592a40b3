//! Events into columns.

use super::columns::*;
use crate::graph::{NULL, Packed};
use crate::{At, Call, Entry, Event, Location, Name, ObjectId, Op, ProcessId, ThreadId, Verb};

#[derive(Default)]
pub struct Encoder {
    pub columns: [Vec<u8>; COLUMNS],
    context: Context,
}

impl Encoder {
    pub fn clear(&mut self) {
        self.columns.iter_mut().for_each(Vec::clear);
        self.context = Context::default();
    }

    #[inline(always)]
    pub fn push(&mut self, event: &Event) {
        if (event.process, event.thread) != (self.context.process, self.context.thread) {
            self.switch(event.process, event.thread);
        }
        if let Some(source) = event.after {
            self.code(code::AFTER);
            self.number(THREADS, source.into());
        }
        match event.op {
            Op::Alloc { object, size, align, via, failed } => {
                self.creation(object, failed);
                match (via, align) {
                    (Entry::Malloc, 0) => self.code(code::MALLOC),
                    (Entry::New, 0) => self.code(code::NEW),
                    _ => self.detailed(code::ALLOC, &[via as u64, align]),
                }
                self.number(SIZES, size);
            }
            Op::Calloc { object, count, size, failed } => {
                self.creation(object, failed);
                self.detailed(code::CALLOC, &[count]);
                self.number(SIZES, size);
            }
            Op::Realloc { object, size, from_null: true, failed } => {
                self.creation(object, failed);
                self.code(code::REALLOC_NULL);
                self.number(SIZES, size);
            }
            Op::Realloc { object, size, from_null: false, failed } => {
                if failed {
                    self.code(code::FAILED);
                }
                self.using(code::REALLOC, object);
                self.number(SIZES, size);
            }
            Op::Free { object: Some(object) } => self.using(code::FREE, object),
            Op::Free { object: None } => self.code(code::FREE_NULL),
            other => self.push_rare(other),
        }
    }

    #[cold]
    fn switch(&mut self, process: ProcessId, thread: ThreadId) {
        self.code(code::SWITCH);
        self.number(THREADS, zigzag(u64::from(process).wrapping_sub(self.context.process.into())));
        self.number(THREADS, thread.into());
        self.context.switch(process, thread);
    }

    fn push_rare(&mut self, op: Op) {
        match op {
            Op::Inherit { object, size, align } => {
                self.creation(object, false);
                self.detailed(code::INHERIT, &[align]);
                self.number(SIZES, size);
            }
            Op::Write { object, pattern, seed } => {
                self.detailed(code::WRITE, &[pattern as u64, seed.into()]);
                self.reference(object);
            }
            Op::FreeBatch { object } => self.using(code::FREE_BATCH, object),
            Op::ReadCheck { object } => self.using(code::READ_CHECK, object),
            Op::Transfer { object } => self.using(code::TRANSFER, object),
            Op::Limit { bytes } => self.detailed(code::LIMIT, &[bytes]),
            Op::Fault { site, nth, lasting } => self.detailed(code::FAULT, &[site as u64, nth.into(), lasting.into()]),
            Op::Preempt { at: At::Number(point), events } => {
                self.detailed(code::PREEMPT, &[point.into(), events.into()])
            }
            Op::Preempt { at: At::Location(Location { function, line, kind, nth }), events } => {
                self.named(code::PREEMPT_AT_LOCATION, line.into(), function);
                [kind as u32, nth, events].into_iter().for_each(|detail| self.number(DETAILS, detail.into()));
            }
            Op::Abuse { object, kind } => {
                self.detailed(code::ABUSE, &[kind as u64]);
                self.reference(object);
            }
            Op::YieldHint { micros } => self.detailed(code::YIELD_HINT, &[micros.into()]),
            Op::Idle { millis } => self.detailed(code::IDLE, &[millis.into()]),
            Op::Destructor { round } => self.detailed(code::DESTRUCTOR, &[round.into()]),
            Op::Misuse { kind } => self.detailed(code::MISUSE, &[kind as u64]),
            Op::Begin { parent, name } => self.named(code::BEGIN, parent.map_or(0, |id| u64::from(id) + 1), name),
            Op::Gap { cause, name } => self.named(code::GAP, cause as u64, name),
            Op::Call(call) => self.push_call(call),
            Op::Graph(op) => self.push_graph(op.pack()),
            _ => self.code(WITHOUT_OPERANDS.iter().find(|it| it.1 == op).expect("every other event has an arm").0),
        }
    }

    fn push_call(&mut self, call: Call) {
        match call.verb {
            Verb::Alloc => self.creation(call.object, call.failed),
            _ if call.failed => self.code(code::FAILED),
            _ => {}
        }
        let label = call.function.as_str();
        self.detailed(code::CALL + call.verb as u8, &[call.fields(), label.len() as u64]);
        label.bytes().for_each(|byte| self.number(DETAILS, byte.into()));
        if call.verb.has_object() && call.verb != Verb::Alloc {
            self.reference(call.object);
        }
        if call.verb.has_size() {
            self.number(SIZES, call.size);
        }
    }

    fn push_graph(&mut self, Packed { verb, object, other, fields }: Packed) {
        match verb {
            Packed::NEW => self.creation(object, false),
            _ if !Packed::has_object(verb) => {}
            _ => self.reference(object),
        }
        self.detailed(code::GRAPH + verb, &[fields, (other != NULL).into()]);
        if other != NULL {
            self.reference(other);
        }
    }

    #[inline(always)]
    fn code(&mut self, code: u8) {
        self.columns[CODES].push(code);
    }

    #[inline(always)]
    fn number(&mut self, mut column: usize, mut value: u64) {
        let rest = column + 1;
        while value >= 0x80 {
            self.columns[column].push(value as u8 | 0x80);
            (column, value) = (rest, value >> 7);
        }
        self.columns[column].push(value as u8);
    }

    #[inline]
    fn detailed(&mut self, code: u8, details: &[u64]) {
        self.code(code);
        details.iter().for_each(|&detail| self.number(DETAILS, detail));
    }

    fn named(&mut self, code: u8, detail: u64, name: Name) {
        self.detailed(code, &[detail, name.as_str().len() as u64]);
        name.as_str().bytes().for_each(|byte| self.number(DETAILS, byte.into()));
    }

    /// An id is stored only if it is not the one after the newest.
    #[inline(always)]
    fn creation(&mut self, object: ObjectId, failed: bool) {
        if failed {
            return self.code(code::FAILED);
        }
        if object != self.context.newest.wrapping_add(1) {
            self.detailed(code::NAMED, &[object]);
        }
        self.context.newest = object;
    }

    #[inline(always)]
    fn using(&mut self, code: u8, object: ObjectId) {
        self.code(code);
        self.reference(object);
    }

    /// A recent object is stored as its age, and any other as the step from the previous such object. Short-lived
    /// blocks repeat the same ages and the teardown of a large structure repeats the same steps, so both compress well.
    #[inline(always)]
    fn reference(&mut self, object: ObjectId) {
        let age = self.context.newest.wrapping_sub(object);
        if age < AGES {
            return self.number(OBJECTS, age);
        }
        let step = zigzag(object.wrapping_sub(self.context.cursor)).saturating_add(AGES);
        self.number(OBJECTS, step);
        if step == PLAIN {
            self.number(OBJECTS, object);
        }
        self.context.cursor = object;
    }
}
