//! Makes an edited trace valid again.

use foldhash::HashMap;

use crate::*;

impl Trace {
    /// Turns any list of events into a valid trace, and leaves a valid trace as it is.
    ///
    /// An event that can no longer happen goes, such as the free of an object whose allocation was removed. An edge
    /// whose source is gone goes too, and an edge that a use from another thread needs is added.
    pub fn repair(&mut self) {
        let mut validator = Validator::new(&self.header);
        self.events.retain_mut(|event| {
            loop {
                event.after = match validator.check(*event) {
                    Err(Violation::Cycle(_)) => None,
                    Err(Violation::Unordered { owner, .. } | Violation::Indirect { owner }) => Some(owner),
                    checked => return checked.is_ok(),
                };
            }
        });
    }

    /// Numbers the processes and threads of a valid trace from 0, and its objects and heaps from 1, in order of appearance.
    pub fn renumber(&mut self) {
        #[derive(Default)]
        struct Names {
            process: ProcessId,
            threads: HashMap<ThreadId, ThreadId>,
            objects: HashMap<ObjectId, ObjectId>,
            created: ObjectId,
            heaps: HashMap<HeapId, HeapId>,
        }
        let mut processes: HashMap<ProcessId, Names> = HashMap::default();
        for event in &mut self.events {
            if let Op::Begin { parent, .. } = &mut event.op {
                *parent = parent.and_then(|parent| Some(processes.get(&parent)?.process));
            }
            let process = processes.len() as ProcessId;
            let names = processes.entry(event.process).or_insert_with(|| Names { process, ..Names::default() });
            event.process = names.process;
            if event.op.is_process_wide() {
                continue;
            }
            let thread = names.threads.len() as ThreadId;
            event.thread = *names.threads.entry(event.thread).or_insert(thread);
            event.after = event.after.and_then(|source| names.threads.get(&source).copied());
            let creates = event.op.creates();
            if let Some(object) = event.op.object_mut() {
                if creates {
                    names.created += 1;
                    names.objects.insert(*object, names.created);
                }
                *object = names.objects.get(object).copied().unwrap_or_default();
            }
            if let Op::Call(Call { heap: heap @ 1.., .. }) = &mut event.op {
                let next = (names.heaps.len() as HeapId).saturating_add(1);
                *heap = *names.heaps.entry(*heap).or_insert(next);
            }
            if let Op::Graph(op) = &mut event.op
                && let Some(other) = op.other_mut()
            {
                *other = names.objects.get(other).copied().unwrap_or(graph::NULL);
            }
        }
    }
}
