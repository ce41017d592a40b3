//! Hands the calls of a plain trace to other functions that allocate, resize and free.

use lma_replayer::candidate::{Does, Function, Takes, Traits, Value};
use lmatrace::{Call, Event, ObjectId, Op, Pattern, ThreadId, Verb};

use super::{Functions, Object, Writer, pick};

/// Larger blocks go to a function that zeroes only if the trace has budgeted for that.
const MOST_ZEROED: u64 = 1 << 20;

impl<'a> Writer<'a> {
    fn align(&mut self, size: u64) -> u64 {
        let most = [4, 7, 7, 13][self.rng.usize(..4)];
        let align = if self.rng.u8(..8) == 0 { 1 << size.clamp(1, 1 << 16).ilog2() } else { 1 << self.rng.u32(..most) };
        align.min(self.contract.max_align.unwrap_or(u64::MAX))
    }

    /// Gives a call the size of a plain request, if the function can be asked for that.
    fn request(&mut self, function: &Function, mut call: Call, plain: Op, align: Option<u64>) -> Option<Call> {
        let size = plain.size()?;
        (call.size, call.failed) = (size, plain.failed());
        if function.takes(Value::Count) {
            let count = [2, 3, 8, self.rng.u8(1..)][self.rng.usize(..4)];
            if call.failed && self.rng.bool() {
                // A product that wraps around to something small.
                (call.count, call.size) = (count, (u64::MAX / u64::from(count)).saturating_add(self.rng.u64(..4)));
            } else if size.is_multiple_of(count.into()) {
                (call.count, call.size) = (count, size / u64::from(count));
            }
        }
        if function.takes(Value::Align) {
            call = call.aligned_to(align.unwrap_or_else(|| self.align(size)));
        }
        let is_cheap = !function.zeroes || size <= MOST_ZEROED || call.failed || matches!(plain, Op::Calloc { .. });
        function.request(call, self.contract).filter(|_| is_cheap).map(|_| call)
    }

    fn name_creation(&mut self, Event { thread, op, .. }: Event) -> Option<(Call, &'a Function)> {
        // Only posix_memalign has a defined answer to an alignment that is invalid.
        let has_bad_align = op.failed() && op.size() < Some(1 << 47);
        if has_bad_align || !op.is_call() || self.rng.f64() >= self.share {
            return None;
        }
        let is_from_null = matches!(op, Op::Realloc { .. });
        let allocates =
            |it: &&Function| it.does == Does::Alloc || is_from_null && it.does == Does::Realloc && it.takes_null;
        let function = pick(self.chosen.iter().copied().filter(allocates), self.rng)?;
        let heap = match self.suits(function, 0) {
            true => 0,
            false => self
                .own_heap(thread)
                .or_else(|| self.add(thread, Verb::HeapNew, 0).then_some(self.state.latest_heap))?,
        };
        let call = Call::new(Verb::Alloc, function.label).on(op.object().unwrap_or(0)).within(heap);
        Some((self.request(function, call, op, op.align().filter(|it| it.is_power_of_two()))?, function))
    }

    pub(super) fn create(&mut self, event: Event) {
        let (op, heap, traits) = match self.name_creation(event) {
            Some((call, function)) => (Op::Call(call), call.heap, function.gives()),
            None => {
                let Functions { interface, .. } = self.functions;
                let function = interface.request(event.op, self.contract).and_then(|it| interface.get(it.role));
                (event.op, 0, function.map_or(Traits::empty(), Function::gives) - Traits::ZEROED)
            }
        };
        if self.push(Event { op, ..event })
            && let Some((object, size)) = op.object().zip(op.size())
        {
            let depth = self.state.heaps.iter().find(|it| it.id == heap).map_or(0, |heap| heap.marks);
            let new =
                Object { size, align: op.align(), traits: traits.at_size(size), heap, depth, may_have_left: false };
            self.state.objects.insert(object, new);
            self.state.latest_size = size;
        }
    }

    /// A call of one of the chosen functions that can take this object.
    pub(super) fn call_on(
        &mut self,
        thread: ThreadId,
        id: ObjectId,
        verb: Verb,
        is_wanted: impl Fn(&Function) -> bool,
    ) -> Option<(Call, &'a Function)> {
        let object = *self.state.objects.get(&id)?;
        let is_own = self.state.heaps.iter().any(|heap| heap.id == object.heap && heap.owner == thread);
        let heap_for =
            |it: &Function| if it.takes(Value::Heap) && is_own && !object.may_have_left { object.heap } else { 0 };
        let fits = |it: &&Function| {
            it.does.verb() == Some(verb)
                && object.traits.contains(it.needs())
                && is_wanted(it)
                && self.suits(it, heap_for(it))
        };
        let fitting: Vec<_> = self.chosen.iter().copied().filter(fits).collect();
        let function = self.rng.choice(fitting).filter(|_| self.rng.f64() < self.share)?;
        Some((Call::new(verb, function.label).on(id).within(heap_for(function)), function))
    }

    /// Writes an event that creates no object.
    pub(super) fn follow(&mut self, event: Event) {
        let Event { thread, op, .. } = event;
        let Some(id) = op.object() else {
            self.push(event);
            return;
        };
        let Some(mut object) = self.state.objects.get(&id).copied() else {
            // Its block has been freed along with others. A cycle has to end the object all the same.
            if self.has_cycles && op.frees() {
                self.push_past_marks(event, 0);
            }
            return;
        };
        let mut written = op;
        match op {
            _ if op.frees() && self.functions.description.first(Does::Free).is_none() => {
                return self.state.put_off.extend(self.has_cycles.then_some(event));
            }
            Op::Free { .. } => written = self.call_on(thread, id, Verb::Free, |_| true).map_or(op, |it| Op::Call(it.0)),
            Op::Realloc { size, .. } => {
                let named = self.call_on(thread, id, Verb::Realloc, |it| it.can_resize(object.size, size));
                let align = object.align.filter(|_| self.rng.bool());
                match named.and_then(|(call, it)| Some((self.request(it, call, op, align)?, it))) {
                    Some((call, function)) => {
                        let takes_zeroed = function.zeroes && function.conditions.contains(&Takes::Zeroed);
                        if takes_zeroed && size < object.size && self.clears_before_shrinking {
                            self.push(Event::new(thread, Op::Write { object: id, pattern: Pattern::Zeros, seed: 0 }));
                        }
                        (written, object.align) = (Op::Call(call), call.align().or(object.align));
                        object.may_have_left |= object.heap != call.heap && function.does != Does::Resize;
                        object.traits &= function.keeps();
                    }
                    None if !object.traits.contains(Traits::MALLOC | Traits::UNBOUND) => return,
                    None => {
                        object.may_have_left |= object.heap != 0;
                        object.traits &= self.functions.interface.keeps();
                    }
                }
                (object.size, object.traits) =
                    (if op.failed() { object.size } else { size }, object.traits.at_size(size));
            }
            _ => {}
        }
        if self.push_past_marks(Event { op: written, ..event }, object.heap) {
            _ = if op.frees() { self.state.objects.remove(&id) } else { self.state.objects.insert(id, object) };
            self.contend(thread, object.heap);
        }
    }
}
