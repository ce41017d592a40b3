//! One breach of a contract, with what it takes to understand and to reproduce it.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;

use lmatrace::{Checked, ObjectId, ProcessId, ThreadId};
use serde::{Deserialize, Serialize};

use crate::rules::{Breach, Kind};
use crate::signature::Signature;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Finding {
    pub kind: Kind,
    pub signature: Signature,
    pub process: ProcessId,
    /// The number of the event at which it showed, or `None` before the first.
    pub event: Option<u64>,
    /// The `snapshot` that ends a steady cycle, if it showed only when that cycle was repeated.
    pub cycle_end: Option<u64>,
    /// The objects involved: first the event's own.
    pub objects: Vec<ObjectId>,
    pub expected: String,
    pub seen: String,
    pub first_differing_byte: Option<u64>,
    /// The check that failed, as an expression for a reproducer. `{object}` stands for the first of `objects`.
    pub assertion: Option<String>,
    /// For a leak: the two rounds of its cycle between which the assertion's `growth` was measured.
    pub rounds: Option<[u64; 2]>,
    /// The C library allocated from the candidate, so a reproducer has to preload it.
    #[serde(default)]
    pub needs_preload: bool,
    /// For a collector: the path to the object, and the graph at that step, a line each.
    pub graph: Vec<String>,
    /// Filled by [`Finding::add_history`].
    pub history: Vec<NumberedEvent>,
    pub stacks: Vec<Stack>,
    /// The accesses that conflict, in the order in which they happened. Filled by `Replayer::add_race`.
    #[serde(default)]
    pub race: Vec<RaceStep>,
    /// The allocator's options that the trace sets.
    #[serde(default)]
    pub options: BTreeMap<String, String>,
    /// The last of what the candidate printed.
    pub output: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NumberedEvent {
    pub number: u64,
    pub text: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Stack {
    pub thread: Option<ThreadId>,
    pub event: Option<u64>,
    /// Innermost first.
    pub frames: Vec<Frame>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Frame {
    /// A file's name, without its directory.
    pub module: String,
    pub offset: u64,
    pub function: Option<String>,
    /// From the top of its project, or else without any directory.
    pub file: Option<String>,
    pub line: Option<u32>,
    #[serde(default)]
    pub is_inlined: bool,
}

/// An access of a thread inside the candidate.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RaceStep {
    pub thread: ThreadId,
    pub event: u64,
    /// The kind of scheduling point, as a trace spells it.
    pub does: String,
    /// Of the word or the lock, or 0.
    pub address: u64,
    pub function: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
    /// That line of the source.
    pub text: Option<String>,
    /// The thread is stopped after it.
    pub is_preempted: bool,
}

impl fmt::Display for RaceStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { thread, event, does, address, function, file, line, text, is_preempted } = self;
        write!(f, "t{thread}, event {event}: {does}")?;
        if *address != 0 {
            write!(f, " of {address:#x}")?;
        }
        function.iter().try_for_each(|function| write!(f, " in {function}"))?;
        file.iter().zip(line).try_for_each(|(file, line)| write!(f, " at {file}:{line}"))?;
        text.iter().try_for_each(|text| write!(f, "\n         {text}"))?;
        if *is_preempted { write!(f, "\n       t{thread} is preempted") } else { Ok(()) }
    }
}

impl Finding {
    /// `place` tells apart failures of one kind.
    pub fn new(kind: Kind, place: Option<&str>, expected: impl Into<String>, seen: impl Into<String>) -> Self {
        Self {
            kind,
            signature: Signature { kind, place: place.map(Into::into) },
            process: 0,
            event: None,
            cycle_end: None,
            objects: Vec::new(),
            expected: expected.into(),
            seen: seen.into(),
            first_differing_byte: None,
            assertion: None,
            rounds: None,
            needs_preload: false,
            graph: Vec::new(),
            history: Vec::new(),
            stacks: Vec::new(),
            race: Vec::new(),
            options: BTreeMap::new(),
            output: String::new(),
        }
    }

    pub fn asserting(self, assertion: impl Into<String>) -> Self {
        Self { assertion: Some(assertion.into()), ..self }
    }

    pub fn of_breach(kind: Kind, Breach { place, expected, seen, assertion }: Breach) -> Self {
        Self::new(kind, place, expected, seen).asserting(assertion)
    }

    pub fn is_among(&self, signatures: &[Signature]) -> bool {
        signatures.iter().any(|signature| signature.covers(&self.signature))
    }

    /// Goes through the trace again for the event itself, and each object's creation and latest uses.
    pub fn add_history(&mut self, events: impl Iterator<Item = Checked>) {
        const KEPT_PER_OBJECT: usize = 8;
        let last = self.event.unwrap_or(0);
        let mut lives = vec![VecDeque::new(); self.objects.len()];
        let mut itself = None;
        for checked in events.take_while(|checked| checked.number <= last) {
            itself = Some(checked);
            let object = checked.event.op.object().filter(|_| checked.event.process == self.process);
            if let Some(index) = self.objects.iter().position(|&involved| Some(involved) == object) {
                let life = &mut lives[index];
                if checked.event.op.creates() {
                    life.clear();
                } else if life.len() == KEPT_PER_OBJECT {
                    life.remove(1);
                }
                life.push_back(checked);
            }
        }
        let mut kept: Vec<Checked> = lives.into_iter().flatten().chain(itself).collect();
        kept.sort_by_key(|checked| checked.number);
        kept.dedup();
        let describe = |Checked { event, number, generation, .. }| NumberedEvent {
            number,
            text: if generation == 0 { event.to_string() } else { format!("{event}  # generation {generation}") },
        };
        self.history = kept.into_iter().map(describe).collect();
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.event {
            Some(event) => write!(f, "{} at event {event}", self.signature)?,
            None => write!(f, "{} outside any event", self.signature)?,
        }
        if let Some(end) = self.cycle_end.filter(|&end| Some(end) != self.event) {
            write!(f, ", in a later round of the cycle that ends at event {end}")?;
        }
        write!(f, "\n  expected: {}\n  seen:     {}", self.expected, self.seen)?;
        self.options.iter().try_for_each(|(name, value)| write!(f, "\n  option:   {name}={}", value.escape_debug()))?;
        if !self.graph.is_empty() {
            write!(f, "\n  graph:\n    {}", self.graph.join("\n    "))?;
        }
        if !self.history.is_empty() {
            write!(f, "\n  history:")?;
        }
        for event in &self.history {
            let mark = if Some(event.number) == self.event { '>' } else { ' ' };
            write!(f, "\n  {mark} {:>8}  {}", event.number, event.text)?;
        }
        if !self.race.is_empty() {
            write!(f, "\n  race, in this order:")?;
        }
        self.race.iter().zip(1..).try_for_each(|(step, number)| write!(f, "\n   {number:>2}. {step}"))?;
        for stack in &self.stacks {
            match stack.thread.zip(stack.event) {
                Some((thread, event)) => write!(f, "\n  stack of t{thread}, in event {event}:")?,
                None => write!(f, "\n  stack:")?,
            }
            for Frame { module, offset, function, file, line, .. } in &stack.frames {
                write!(f, "\n    {}", function.as_deref().unwrap_or("?"))?;
                match file.as_ref().zip(*line) {
                    Some((file, line)) => write!(f, " at {file}:{line}")?,
                    None => write!(f, " ({module}+{offset:#x})")?,
                }
            }
        }
        if !self.output.is_empty() {
            write!(f, "\n  it printed:")?;
        }
        self.output.lines().try_for_each(|line| write!(f, "\n    {line}"))
    }
}
