//! The statements for each event of an allocator's trace. They read the same in C and in Rust, but for a few words.

use foldhash::HashMap;
use lma_candidate::{Candidate, DefaultHeap, Does, Function, ReallocZero, Request, Returns, Role, Traits, Value};
use lma_oracle::Kind;
use lma_oracle::rules::ADDRESS_SPACE;
use lmatrace::{Abuse, Event, HeapId, ObjectId, Op, ThreadId};

use crate::failure::Failure;

#[derive(Clone, Copy, PartialEq)]
pub enum Language {
    C,
    Rust,
}

#[derive(Clone, Default)]
pub struct Statements {
    pub before: Vec<String>,
    /// The one in which a thread may be preempted.
    pub call: Option<String>,
    pub after: Vec<String>,
}

impl Statements {
    pub fn of(call: impl Into<String>) -> Self {
        Self { call: Some(call.into()), ..Self::default() }
    }

    /// In order. A block that is only passed on needs no variable.
    pub fn all(&self) -> Vec<String> {
        let call = match (self.call.as_ref().and_then(|call| call.strip_prefix("block = ")), &self.after[..]) {
            (Some(call), []) => vec![call.into()],
            (Some(call), [only]) if only.contains(", block, ") => vec![only.replace(" block,", &format!(" {call},"))],
            _ => self.call.iter().chain(&self.after).cloned().collect(),
        };
        [self.before.clone(), call].concat()
    }
}

/// What is known of a live object without running the program.
#[derive(Clone, Copy)]
pub struct Object {
    /// In the program.
    pub number: usize,
    /// `None` once it depends on whether a resize has succeeded.
    pub align: Option<u64>,
    pub traits: Traits,
    /// The heap in which it was made, and how many marks that had.
    pub heap: HeapId,
    pub depth: usize,
    pub may_have_left: bool,
}

#[derive(Default)]
pub struct Heap {
    pub owner: ThreadId,
    /// Their numbers in the program.
    pub marks: Vec<usize>,
}

/// A function, the variable through which it is called, and the heap that it is called on.
pub struct Target<'a> {
    pub function: &'a Function,
    pub callee: String,
    pub heap: HeapId,
}

fn handle(heap: HeapId) -> String {
    if heap == 0 { "default_heap".into() } else { format!("heaps[{heap}]") }
}

pub struct Calls<'a> {
    pub failure: &'a Failure<'a>,
    language: Language,
    pub live: HashMap<ObjectId, Object>,
    pub heaps: HashMap<HeapId, Heap>,
    /// Of the event that is being written.
    pub thread: ThreadId,
    batch: Vec<String>,
    /// The highest number of an object, and of a mark.
    pub objects: usize,
    pub marks: usize,
}

impl<'a> Calls<'a> {
    pub fn new(failure: &'a Failure<'a>, language: Language) -> Self {
        let (live, heaps, batch) = Default::default();
        Self { failure, language, live, heaps, thread: 0, batch, objects: 0, marks: 0 }
    }

    /// Up to the end of the cycle that is to be repeated, if there is one.
    pub fn events(&mut self) -> Vec<(Event, Statements)> {
        let Failure { trace, finding, .. } = self.failure;
        let events = &trace.events[..finding.cycle_end.map_or(trace.events.len(), |end| end as usize)];
        let is_alone = self.failure.is_ordered() || events.windows(2).all(|pair| pair[0].thread == pair[1].thread);
        let mut written = Vec::new();
        for (index, &event) in events.iter().enumerate().filter(|(_, event)| !event.op.is_process_wide()) {
            let subject =
                finding.objects.first().and_then(|object| self.live.get(object)).map_or(0, |live| live.number);
            self.thread = event.thread;
            let next = events.get(index + 1).filter(|next| next.thread == event.thread && next.after.is_none());
            let mut statements = self.statements(event.op, next.map(|next| next.op));
            let assertion = finding.assertion.as_ref().filter(|_| finding.event == Some(index as u64 + 1));
            if let Some(assertion) = assertion.filter(|_| finding.kind != Kind::Leak) {
                let subject = if event.op.creates() && subject == 0 { self.objects } else { subject };
                let name = if self.language == Language::C { "EXPECT" } else { "assert!" };
                let check = format!("{name}({})", assertion.replace("{object}", &subject.to_string()));
                statements.before.extend(assertion.contains("errno").then(|| "errno = EDOM".into()));
                match finding.kind {
                    // The lab looks at a block before a call that uses it, and at every block after the last event.
                    Kind::Corruption
                        if event.op.object() == finding.objects.first().copied() && !event.op.creates() =>
                    {
                        statements.before.push(check.clone());
                        statements.after.push(check);
                    }
                    Kind::Corruption if matches!(event.op, Op::Call(call) if call.verb.frees_many()) => {
                        statements.before.insert(0, check.clone());
                        statements.after.push(check);
                    }
                    Kind::Corruption | Kind::FailedReallocDamagedBlock => statements.after.push(check),
                    _ if index + 1 == events.len() => statements.after = vec![check],
                    _ => statements.after.insert(0, check),
                }
            }
            // The fault came when the lab read a live block, which the program would otherwise never do.
            let is_unreadable = finding.kind == Kind::UnusableMemory && finding.assertion.is_none();
            if is_unreadable && finding.event == Some(index as u64 + 1) && self.language == Language::C && is_alone {
                statements.before.insert(0, "EXPECT(is_intact_everywhere())".into());
                statements.after.push("EXPECT(is_intact_everywhere())".into());
            }
            written.push((event, statements));
        }
        written
    }

    /// Frees what the events have left.
    pub fn free_the_rest(&self) -> Vec<String> {
        let mut live: Vec<_> = self.live.values().copied().collect();
        live.sort_unstable_by_key(|object| object.number);
        live.into_iter().filter_map(|old| self.free(old)).collect()
    }

    fn role(&self, role: Role) -> Option<Target<'a>> {
        let function = self.failure.candidate.interface.get(role)?;
        Some(Target { function, callee: callee(role, function, self.language), heap: 0 })
    }

    /// The call of the function for `role`, as an expression whose value is the new block, if it gives one.
    pub fn call(&self, role: Role, value: impl Fn(Value) -> String) -> Option<String> {
        let target = self.role(role)?;
        let call = self.spell(&target, value);
        Some(match target.function.returns {
            None if is_optional(role) => {
                format!("its_{role} ? {call} : {}", if role == Role::UsableSize { "0" } else { "(void)0" })
            }
            _ => call,
        })
    }

    /// The same for any function.
    pub fn spell(&self, target: &Target<'_>, value: impl Fn(Value) -> String) -> String {
        let Target { function, callee, heap } = target;
        let value = |wanted| match wanted {
            Value::Out => "&out".into(),
            Value::Heap if callee == "its_usable_size" => "asked_heap ?: default_heap".into(),
            Value::Heap => handle(*heap),
            _ => value(wanted),
        };
        let call = function.call_in_c(callee, value, |_, _| "context".into());
        match function.returns {
            Some(Returns::BlockOrErrno) => format!("OR_NULL({call})"),
            _ if function.takes(Value::Out) => format!("OUT_OF({call})"),
            _ if function.returns_status() => format!("(status = {call})"),
            _ => call,
        }
    }

    /// The condition under which there is a heap to call it with, if it needs one that may have been refused.
    pub fn has_heap(&self, Target { function, heap, .. }: &Target<'_>) -> Option<String> {
        let is_certain = self.failure.candidate.description.default_heap() == DefaultHeap::OfInit;
        (function.takes(Value::Heap) && !is_certain).then(|| handle(*heap))
    }

    pub fn number(&self, value: u64) -> String {
        let most = if self.language == Language::C { "(size_t)-1" } else { "usize::MAX" };
        match u64::MAX - value {
            0 => most.into(),
            below @ ..0x10_0000 => format!("{most} - {below}"),
            _ if value > u32::MAX.into() => format!("{value:#x}"),
            _ => value.to_string(),
        }
    }

    fn if_live(&self, id: usize, then: String, otherwise: Option<String>) -> String {
        match (self.language, otherwise) {
            (Language::C, Some(otherwise)) => format!("(is_live({id}) ? {then} : {otherwise})"),
            (Language::C, None) => format!("is_live({id}) ? (void){then} : (void)0"),
            (Language::Rust, Some(otherwise)) => format!("if is_live({id}) {{ {then} }} else {{ {otherwise} }}"),
            (Language::Rust, None) => format!("if is_live({id}) {{ {then} }}"),
        }
    }

    /// `old` is the object that is resized or freed.
    pub fn call_with(&self, target: &Target<'_>, request: Option<Request>, old: Option<Object>, block: &str) -> String {
        let ([count, size], align) = request.map_or(([0; 2], 0), |request| (request.factors, request.align));
        self.spell(target, |value| match (value, old) {
            (Value::Size, _) => self.number(size),
            (Value::Count, _) => self.number(count),
            (Value::Align, _) => self.number(align),
            (Value::OldSize, _) => old.map_or("0".into(), |old| format!("size_of_object({})", old.number)),
            (Value::OldAlign, Some(Object { align: None, number, .. })) => format!("o[{number}].align"),
            (Value::OldAlign, _) => old.and_then(|old| old.align).unwrap_or(1).to_string(),
            _ => block.into(),
        })
    }

    /// The call that asks for a new block.
    fn ask(&self, target: &Target<'_>, request: Request) -> String {
        let call = self.call_with(target, Some(request), None, "NULL");
        self.has_heap(target).map_or(call.clone(), |heap| format!("({heap} ? {call} : NULL)"))
    }

    pub fn free_with(&self, target: &Target<'_>, old: Object) -> String {
        let call = self.call_with(target, None, Some(old), &format!("take({})", old.number));
        // Null with a size is a call of its own, which the lab has not made here.
        let takes_null = target.function.takes_null && target.function.args.len() == 1;
        if takes_null { call } else { self.if_live(old.number, call, None) }
    }

    /// There is no call for a block that no function can take.
    pub fn free(&self, old: Object) -> Option<String> {
        let is_own = self.failure.candidate.description.default_heap() == DefaultHeap::OfThread;
        match self.role(Role::Free).filter(|it| old.traits.contains(it.function.needs()) && !is_own) {
            Some(target) => Some(self.free_with(&target, old)),
            None => self.free_otherwise(old),
        }
    }

    fn request(&self, op: Op) -> Option<(Target<'a>, Request)> {
        let request = self.failure.candidate.interface.request(op, &self.failure.candidate.contract)?;
        Some((self.role(request.role)?, request))
    }

    /// Whether the allocator can be asked for the usable size of a block that this call has made or resized.
    pub fn can_ask(&self, traits: Traits, target: &Target<'_>, is_old: bool) -> bool {
        let Candidate { interface, description, .. } = self.failure.candidate;
        let has_heap = target.heap != 0 || !is_old || description.default_heap() == DefaultHeap::OfInit;
        interface
            .get(Role::UsableSize)
            .is_some_and(|it| traits.contains(it.needs()) && (has_heap || !it.takes(Value::Heap)))
    }

    /// Tells the templates how far they may use the block that the call gives.
    fn limit_use(&self, statements: &mut Statements, traits: Traits, target: &Target<'_>, is_old: bool) {
        let Some(asked) = self.failure.candidate.interface.get(Role::UsableSize) else { return };
        let (variable, value) = match target.heap {
            _ if traits.contains(Traits::ZEROED) || !self.can_ask(traits, target, is_old) => ("is_exact", "1".into()),
            1.. if asked.takes(Value::Heap) => ("asked_heap", handle(target.heap)),
            _ => return,
        };
        statements.before.insert(0, format!("{variable} = {value}"));
        statements.after.push(format!("{variable} = 0"));
    }

    fn create(&mut self, op: Op) -> Option<Statements> {
        let (target, request) = self.request(op)?;
        Some(self.create_with(op, &target, request))
    }

    pub fn create_with(&mut self, op: Op, target: &Target<'_>, request: Request) -> Statements {
        let mut statements = Statements::of(format!("block = {}", self.ask(target, request)));
        let mut traits = target.function.gives().at_size(request.size);
        if !matches!(op, Op::Call(_)) {
            traits -= Traits::ZEROED;
        }
        if request.size < ADDRESS_SPACE {
            self.objects += 1;
            let new = Object {
                number: self.objects,
                align: Some(request.align.max(1)),
                traits,
                heap: target.heap,
                depth: self.heaps.get(&target.heap).map_or(0, |heap| heap.marks.len()),
                may_have_left: false,
            };
            statements.after.push(format!("keep({}, block, {})", new.number, self.number(request.size)));
            match op.object() {
                Some(object) => _ = self.live.insert(object, new),
                None => statements.after.extend(self.free(new).map(|free| self.if_live(new.number, free, None))),
            }
            self.limit_use(&mut statements, traits, target, false);
        }
        statements
    }

    fn resize(&mut self, op: Op, old: Object) -> Option<Statements> {
        let Candidate { interface, contract, .. } = self.failure.candidate;
        let ((target, request), id) = (self.request(op)?, old.number);
        let size = self.number(request.size);
        let needs = if request.emulates.is_some() { Traits::MALLOC } else { target.function.needs() };
        old.traits.contains(needs).then_some(())?;
        let statements = if request.emulates.is_some() {
            let free = self.free(old).map(|free| format!("address(block) ? (void)({free}) : (void)0"));
            let after = free.into_iter().chain([format!("resized({id}, block, {size})")]).collect();
            Statements { after, ..Statements::of(format!("block = {}", self.ask(&target, request))) }
        } else {
            let mut call = self.call_with(&target, Some(request), Some(old), &format!("take({id})"));
            if !target.function.takes_null {
                let afresh = Request { align: old.align.unwrap_or(1).max(request.align), ..request };
                call = self.if_live(id, call, Some(self.ask(&self.role(Role::Malloc)?, afresh)));
            }
            let may_free = request.size == 0 && contract.realloc_zero != ReallocZero::Keeps;
            let after = vec![format!("{}({id}, block, {size})", if may_free { "keep" } else { "resized" })];
            Statements { after, ..Statements::of(format!("block = {call}")) }
        };
        let keeps_align = request.emulates.is_none() && (request.align == 0 || contract.realloc_keeps_alignment);
        Some(self.note_resize(statements, op.object()?, &target, request, (interface.keeps(), keeps_align)))
    }

    /// Follows what a resize changes beside the size. The program has to note what depends on its outcome.
    pub fn note_resize(
        &mut self,
        mut statements: Statements,
        object: ObjectId,
        target: &Target<'_>,
        request: Request,
        (keeps, keeps_align): (Traits, bool),
    ) -> Statements {
        let description = &self.failure.candidate.description;
        let mut it = self.live[&object];
        let (id, align, last) = (it.number, request.align.max(1), statements.after.len() - 1);
        it.traits = (it.traits & keeps).at_size(request.size);
        if !keeps_align && it.align != Some(align) && description.iter().any(|it| it.takes(Value::OldAlign)) {
            statements.before.extend(it.align.take().map(|old| format!("o[{id}].align = {old}")));
            statements.after.push(format!("o[{id}].align = block ? {align} : o[{id}].align"));
        }
        let may_leave = request.emulates.is_some() || description.has_free_without_heap();
        if it.heap != 0 && target.heap == 0 && target.function.does != Does::Resize && may_leave {
            let sign = if std::mem::replace(&mut it.may_have_left, true) { "|=" } else { "=" };
            statements.after.insert(last, format!("o[{id}].has_left {sign} !has_stayed(block, {id})"));
        }
        self.limit_use(&mut statements, it.traits, target, request.emulates.is_none());
        self.live.insert(object, it);
        statements
    }

    /// `next` is the same thread's next event, if nothing lies between.
    fn statements(&mut self, op: Op, next: Option<Op>) -> Statements {
        let old = op.object().and_then(|object| self.live.get(&object).copied());
        if let Some(object) = op.object().filter(|_| op.frees()) {
            self.live.remove(&object);
        }
        if matches!(op, Op::Detach | Op::Destructor { .. }) {
            self.heaps.retain(|_, heap| heap.owner != self.thread);
        }
        let call = match (op, old) {
            (Op::Realloc { object, size, from_null: false, .. }, None) => {
                return self.create(Op::Realloc { object, size, from_null: true, failed: false }).unwrap_or_default();
            }
            (Op::Call(call), _) => return self.named(call, old).unwrap_or_default(),
            _ if op.creates() => return self.create(op).unwrap_or_default(),
            (Op::Realloc { .. }, Some(old)) => return self.resize(op, old).unwrap_or_default(),
            (Op::FreeBatch { .. }, _) if self.role(Role::FreeBatch).is_some_and(|it| self.has_heap(&it).is_none()) => {
                self.batch.extend(
                    old.filter(|old| old.traits.contains(Traits::MALLOC)).map(|old| format!("take({})", old.number)),
                );
                let is_last = !matches!(next, Some(Op::FreeBatch { .. })) && !self.batch.is_empty();
                is_last.then(|| format!("FREE_BATCH({})", std::mem::take(&mut self.batch).join(", ")))
            }
            (Op::Free { .. } | Op::FreeBatch { .. }, Some(old)) => self.free(old),
            (Op::Free { object: None }, _) => {
                let target = self.role(Role::Free).filter(|it| it.function.takes_null);
                target.map(|target| self.call_with(&target, None, None, "NULL"))
            }
            (Op::Write { pattern, .. }, Some(Object { number: id, .. })) => {
                u8::from_str_radix(&pattern.to_string(), 16).ok().map(|byte| format!("overwrite({id}, {byte:#04x})"))
            }
            (Op::Abuse { kind, .. }, Some(old)) => return self.abuse(kind, old),
            (Op::YieldHint { micros }, _) => Some(format!("pause_for({})", micros.min(100_000))),
            (Op::Maintain, _) => self.call(Role::Maintain, |_| String::new()),
            (Op::Idle { millis }, _) => Some(format!("idle_for({millis})")),
            (Op::Unload, _) => Some("unload()".into()),
            (Op::Snapshot, _) if self.failure.finding.kind == Kind::MemoryKept => {
                Some("(void)(resident_at_snapshot = resident_bytes())".into())
            }
            (Op::Fork, _) => Some("use_in_a_child()".into()),
            (Op::Fault { site, nth, lasting }, _) => {
                Some(format!("fail_call({}, {nth}, {})", site.to_string().to_uppercase(), u8::from(lasting)))
            }
            (Op::Limit { bytes }, _) => Some(format!("limit_address_space({})", self.number(bytes))),
            (Op::Recover, _) => Some("end_faults()".into()),
            _ => None,
        };
        Statements { call, ..Statements::default() }
    }

    fn abuse(&self, kind: Abuse, old: Object) -> Statements {
        let Some(target) = self.role(Role::Free) else { return Statements::default() };
        // An error code is one of the ways to detect misuse.
        let checked = |call: String| if call.starts_with("(status") { format!("EXPECT(!{call})") } else { call };
        let free = |block: &str| checked(self.call_with(&target, None, Some(old), block));
        let description = &self.failure.candidate.description;
        let (size, usable) = (format!("size_of_object({})", old.number), format!("o[{}].usable", old.number));
        let free_with = |value, size: String, align: u64| {
            let function = description.free_taking(value, old.traits)?;
            Some(checked(self.spell(&Target { function, callee: variable(function), heap: 0 }, |value| match value {
                Value::OldSize => size.clone(),
                Value::OldAlign => align.to_string(),
                _ => "block".into(),
            })))
        };
        let align = old.align.unwrap_or(1);
        let after = match kind {
            Abuse::Underflow => vec!["memset(block - 16, 'A', 16)".into(), free("block")],
            Abuse::WrongSize => Vec::from_iter(free_with(Value::OldSize, format!("{size} / 4"), align)),
            Abuse::WrongAlignment => Vec::from_iter(free_with(Value::OldAlign, size, align << 6)),
            Abuse::ForeignFree => vec![free("(long double[512]){0} + 256")],
            Abuse::MisalignedFree => vec![free("block + 1")],
            Abuse::ReallocAfterFree => {
                let resized = self.request(Op::realloc(0, Abuse::NEW_SIZE));
                let resized =
                    resized.map(|(target, request)| self.call_with(&target, Some(request), Some(old), "block"));
                [free("block")].into_iter().chain(resized.map(|call| format!("EXPECT({call})"))).collect()
            }
            Abuse::DoubleFree => vec![free("block"), free("block")],
            Abuse::InvalidFree => vec![free(&format!("block + ({size} < 32 ? {size} : 32) / 2"))],
            Abuse::Overflow => vec![format!("memset(block + {size}, 'A', {usable} - {size} + 16)"), free("block")],
            Abuse::WriteAfterFree => vec![free("block"), format!("memset(block, 'A', {size} < 64 ? {size} : 64)")],
        };
        Statements { before: vec![format!("block = take({})", old.number)], call: None, after }
    }
}

/// A sound library that the program is tried on need not have these.
fn is_optional(role: Role) -> bool {
    matches!(role, Role::UsableSize | Role::Maintain)
}

fn callee(role: Role, function: &Function, language: Language) -> String {
    match (language, role) {
        (Language::C, Role::AlignedAlloc | Role::PosixMemalign | Role::Memalign) => {
            function.via.map_or("its_aligned_alloc".into(), |via| format!("its_{via}"))
        }
        (Language::C, _) => format!("its_{role}"),
        (Language::Rust, Role::Calloc) => "alloc_zeroed".into(),
        (Language::Rust, Role::Realloc) => "realloc".into(),
        (Language::Rust, Role::Free) => "dealloc".into(),
        (Language::Rust, _) => "alloc".into(),
    }
}

/// The variable through which a C program calls a function that the trace names.
pub fn variable(function: &Function) -> String {
    format!("fn_{}", function.label.as_str().replace('.', "_"))
}

/// The variables through which a C program may call, each with whether it can do without, and with its function. One
/// may be listed several times.
pub fn callees<'a>(failure: &Failure<'a>) -> impl Iterator<Item = (String, bool, &'a Function)> {
    let Candidate { interface, description, .. } = failure.candidate;
    let roles = interface.functions().map(|(role, it)| (callee(role, it, Language::C), is_optional(role), it));
    roles.chain(description.iter().map(|function| (variable(function), false, function)))
}
