//! The statements for calls that name their function. The worker's `checked/described.rs` makes the same choices.

use lma_candidate::{DefaultHeap, Does, Function, Returns, Role, Takes, Value};
use lmatrace::{Call, HeapId, Op, Verb};

use crate::calls::{Calls, Object, Statements, Target, variable};

fn only_if(condition: Option<String>, statement: String) -> String {
    condition.map_or(statement.clone(), |condition| format!("{condition} ? (void)({statement}) : (void)0"))
}

impl<'a> Calls<'a> {
    fn target(&self, function: &'a Function, heap: HeapId) -> Target<'a> {
        Target { function, callee: variable(function), heap }
    }

    /// What starts the allocator, and then the main thread.
    pub fn start(&self) -> Vec<String> {
        let (candidate, first) = (self.failure.candidate, self.failure.trace.ops().next());
        let given = if let Some(Op::Call(init @ Call { verb: Verb::Init, .. })) = first { Some(init) } else { None };
        let region = given.or(candidate.description.usual_init());
        let init = candidate.interface.get(Role::Init).map(|init| {
            let call = self.call(Role::Init, |value| region.map(|it| self.region(it, value)).unwrap_or_default());
            let call = call.expect("it is there");
            match candidate.description.default_heap() {
                DefaultHeap::OfInit => format!("NEED(default_heap = {call})"),
                _ if init.returns == Some(Returns::Bool) || init.takes(Value::Out) => format!("NEED({call})"),
                _ if init.returns_status() => format!("NEED(!{call})"),
                _ => call,
            }
        });
        init.into_iter().chain(self.thread_init()).collect()
    }

    fn on_default_heap(&self, does: Does) -> Option<String> {
        let description = &self.failure.candidate.description;
        let function = description.first(does).filter(|_| description.default_heap() == DefaultHeap::OfThread)?;
        Some(self.spell(&self.target(function, 0), |_| String::new()))
    }

    pub fn thread_init(&self) -> Vec<String> {
        let heap = self.on_default_heap(Does::HeapNew).map(|call| format!("default_heap = {call}"));
        self.call(Role::ThreadInit, |_| String::new()).into_iter().chain(heap).collect()
    }

    pub fn thread_done(&self) -> Vec<String> {
        let heap = self.on_default_heap(Does::HeapDelete).map(|call| only_if(Some("default_heap".into()), call));
        heap.into_iter().chain(self.call(Role::ThreadDone, |_| String::new())).collect()
    }

    fn region(&self, call: Call, value: Value) -> String {
        let size = self.number(call.size);
        if value == Value::Region { format!("new_region({size}, {})", call.align().unwrap_or(4096)) } else { size }
    }

    /// Frees a block that the function for plain frees may not be able to take.
    pub fn free_otherwise(&self, old: Object) -> Option<String> {
        let lma_candidate::Candidate { description, contract, .. } = self.failure.candidate;
        let has_heap = match description.default_heap() {
            _ if old.heap != 0 => self.heaps.get(&old.heap).is_some_and(|heap| heap.owner == self.thread),
            DefaultHeap::OfThread => !contract.remote_free,
            kind => kind == DefaultHeap::OfInit,
        };
        let function = description.free_for(old.traits, has_heap && !old.may_have_left)?;
        Some(self.free_with(&self.target(function, old.heap), old))
    }

    pub fn named(&mut self, call: Call, old: Option<Object>) -> Option<Statements> {
        let candidate = self.failure.candidate;
        let function = candidate.description.labelled(call.function)?;
        let (target, request) = (self.target(function, call.heap), function.request(call, &candidate.contract));
        let fits = |old: &Object| old.traits.contains(function.needs());
        let is_home =
            |old: Object| (call.heap != 0 && old.may_have_left).then(|| format!("!o[{}].has_left", old.number));
        let alone = |value: &dyn Fn(Value) -> String| self.spell(&target, value);
        let statement = match call.verb {
            Verb::Alloc => return Some(self.create_with(Op::Call(call), &target, request?)),
            Verb::Realloc => {
                let (old, request) = old.filter(fits).zip(request)?;
                let (id, size) = (old.number, self.number(request.size));
                let direction = function.direction().map(|sign| format!("{size} {sign} size_of_object({id})"));
                let conditions = [Some(format!("is_live({id})")), is_home(old), direction, self.has_heap(&target)];
                let condition = conditions.into_iter().flatten().collect::<Vec<_>>().join(" && ");
                let made = self.call_with(&target, Some(request), Some(old), &format!("take({id})"));
                let made = match function.returns {
                    _ if function.does != Does::Resize => made,
                    None | Some(Returns::BlockOrErrno) => made,
                    Some(Returns::Bool) => format!("({made} ? o[{id}].latest : NULL)"),
                    Some(Returns::Size) => format!("({made} >= {size} ? o[{id}].latest : NULL)"),
                    Some(_) => format!("({made} ? NULL : o[{id}].latest)"),
                };
                let mut statements = Statements::of(format!("block = {condition} ? {made} : NULL"));
                if self.failure.finding.assertion.as_ref().is_some_and(|it| it.contains("zeros_start"))
                    && function.zeroes
                {
                    let can_ask =
                        !function.conditions.contains(&Takes::Zeroed) && self.can_ask(old.traits, &target, true);
                    let start = if can_ask { "usable_size_of_object" } else { "size_of_object" };
                    statements.before.push(format!("zeros_start = {start}({id})"));
                }
                statements.after.push(format!("resized({id}, block, {size})"));
                let keeps_align = !function.takes(Value::Align);
                return Some(self.note_resize(
                    statements,
                    call.object,
                    &target,
                    request,
                    (function.keeps(), keeps_align),
                ));
            }
            Verb::Free => match (old.filter(fits), old.and_then(is_home)) {
                (Some(old), None) => self.free_with(&target, old),
                (Some(old), Some(is_home)) => {
                    let otherwise = self.free(old).unwrap_or("0".into());
                    format!("{is_home} ? (void)({}) : (void)({otherwise})", self.free_with(&target, old))
                }
                (None, _) => self.free(old?)?,
            },
            Verb::UsableSize => {
                let old = old.filter(fits)?;
                let asked = alone(&|_| format!("o[{}].live", old.number));
                let condition =
                    [format!("is_live({})", old.number)].into_iter().chain(is_home(old)).collect::<Vec<_>>();
                format!("answer = {} ? {asked} : (size_t)-1", condition.join(" && "))
            }
            Verb::Init => return None,
            Verb::FreeNull => {
                let value = |value| match value {
                    Value::OldSize => self.number(call.size),
                    Value::OldAlign => "1".into(),
                    _ => "NULL".into(),
                };
                only_if(self.has_heap(&target), alone(&value))
            }
            Verb::Check => {
                let sign = if function.returns == Some(Returns::Bool) { "!" } else { "" };
                only_if(self.has_heap(&target), format!("answer = {sign}{}", alone(&|_| String::new())))
            }
            Verb::Extend => {
                let has_room =
                    (!function.takes(Value::Region)).then(|| format!("grow_region({})", self.number(call.size)));
                only_if(has_room, alone(&|value| self.region(call, value)))
            }
            Verb::HeapNew => {
                let made = alone(&|_| String::new());
                self.heaps.entry(call.heap).or_default().owner = self.thread;
                format!("heaps[{}] = {made}", call.heap)
            }
            Verb::Maintain => only_if(self.has_heap(&target), alone(&|_| String::new())),
            _ => return Some(self.manage_heap(call, &target)),
        };
        Some(Statements::of(statement))
    }

    fn manage_heap(&mut self, Call { verb, heap, count, .. }: Call, target: &Target<'_>) -> Statements {
        let marks = &mut self.heaps.entry(heap).or_default().marks;
        let depth = match verb {
            Verb::Mark => {
                self.marks += 1;
                marks.push(self.marks);
                marks.len() - 1
            }
            Verb::Rewind => marks.len() - usize::from(count),
            _ => 0,
        };
        let mark = format!("marks[{}]", marks.get(depth).unwrap_or(&0));
        if verb != Verb::Mark {
            marks.truncate(depth);
        }
        let call = self.spell(target, |_| mark.clone());
        let mut statements = Statements::of(only_if(
            self.has_heap(target),
            if verb == Verb::Mark { format!("{mark} = {call}") } else { call },
        ));
        let is_freed = |it: &Object| verb.frees_many() && it.heap == heap && (verb != Verb::Rewind || it.depth > depth);
        let mut freed: Vec<_> = self.live.values().copied().filter(is_freed).collect();
        freed.sort_by_key(|object| object.number);
        statements.before.extend(freed.iter().map(|Object { number, may_have_left, .. }| {
            only_if(may_have_left.then(|| format!("!o[{number}].has_left")), format!("forget({number})"))
        }));
        self.live.retain(|_, object| !is_freed(object) || object.may_have_left);
        if verb.ends_heap() {
            self.heaps.remove(&heap);
        }
        statements
    }
}
