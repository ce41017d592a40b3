//! Tests whether a manifest describes its functions as they are.
//!
//! Each function gets one plain use, on a fresh heap. An allocator that fails there would not have survived its author's
//! first test, so the description is the likelier cause.

use lma_candidate::{Candidate, DefaultHeap, Does, Function, Value};
use lmatrace::{Call, Op, Trace, Verb};

use crate::{Finding, Verdict};

/// Says which description is likely to be wrong, if one is.
pub fn find(candidate: &Candidate, try_calls: impl Fn(&Trace) -> Option<Verdict>) -> Option<String> {
    let is_tried = |function: &&Function| function.line.is_some() && !function.confirmed;
    let mut tried: Vec<_> = candidate.description.iter().filter(is_tried).collect();
    // Those that the others depend on come first.
    let order = [Does::Init, Does::HeapNew, Does::Alloc, Does::Free, Does::Mark];
    tried.sort_by_key(|function| order.iter().position(|&does| does == function.does).unwrap_or(order.len()));
    tried.into_iter().find_map(|function| {
        let attempt = |size| {
            let trace = Trace::of_one_thread(plain_use(candidate, function, size)?);
            let verdict = try_calls(&trace)?;
            let must_serve = function.does.verb().is_some_and(Verb::requests) || function.does == Does::HeapNew;
            let (event, what) = match verdict.finding {
                // No wrong order of arguments leads to a write just beside a region.
                Some(Finding { signature, .. }) if signature.to_string() == "outside_region:write" => return None,
                Some(Finding { event, signature, expected, seen, .. }) => {
                    (event, format!("{signature}: expected {expected}; seen: {seen}"))
                }
                None if verdict.refused > 0 && must_serve => (None, "a refusal".into()),
                None => (None, verdict.reason.filter(|reason| reason.contains(&function.mention()))?),
            };
            Some((event, what, trace))
        };
        // A small heap may refuse the larger size.
        let (event, what, trace) = attempt(200).and_then(|first| if first.0.is_some() { Some(first) } else { attempt(24) })?;
        // A block that lies elsewhere tells against the function that took the region.
        let failed = event.filter(|_| !what.starts_with("outside_region")).and_then(|event| match trace.events.get(event as usize - 1)?.op {
            Op::Call(call) => candidate.description.labelled(call.function).filter(|it| it.line.is_some()),
            _ => None,
        });
        let culprit = Some(failed.unwrap_or(function)).filter(|it| !it.confirmed)?;
        let calls: String = trace.ops().map(|op| format!("\n    {op}")).collect();
        Some(format!(
            "the description of {} is probably wrong, since its first plain use fails with {what}{calls}\n  Check `does`, \
             `args` and `returns` of each function in these calls, and the contract. If they are right, add `confirmed = true` to that one, \
             and the failure is a finding",
            culprit.mention()
        ))
    })
}

/// The fewest calls that use the function, on blocks of about this size.
fn plain_use(candidate: &Candidate, function: &Function, size: u64) -> Option<Vec<Op>> {
    let Candidate { description, contract, .. } = candidate;
    let has_heap = function.takes(Value::Heap) || function.does == Does::HeapNew;
    let feeds = |it: &&Function| {
        it.does == Does::Alloc && it.gives().contains(function.needs()) && (!has_heap || it.takes(Value::Heap))
    };
    let alloc =
        [function].into_iter().find(feeds).or(description.iter().filter(feeds).min_by_key(|it| it.args.len()))?;
    let makes_heap = alloc.takes(Value::Heap) && description.default_heap() != DefaultHeap::OfInit;
    let call = |it: &Function, verb| {
        let is_in_heap = makes_heap && (it.takes(Value::Heap) || verb == Verb::HeapNew);
        Call::new(verb, it.label).within(is_in_heap.into())
    };
    let request = |it: &Function, verb, object, size: u64| {
        let size = size
            .min(it.max_size.into_iter().chain(contract.max_size).min().unwrap_or(size))
            .max(it.min_size.unwrap_or(1));
        let align = if it.takes(Value::Align) { contract.max_align.unwrap_or(8).min(8) } else { 0 };
        call(it, verb).on(object).of_size(size).aligned_to(align)
    };
    let verb = function.does.verb();
    let partner = |does| description.iter().find(|it| it.does == does && it.takes(Value::Heap) == has_heap);
    let mut calls = Vec::from_iter(description.usual_init());
    if makes_heap {
        let new = if function.does == Does::HeapNew { function } else { description.first(Does::HeapNew)? };
        calls.push(call(new, Verb::HeapNew));
    }
    match verb {
        Some(Verb::Mark | Verb::Rewind) => {
            let [mark, rewind] = [Does::Mark, Does::Rewind]
                .map(|does| [function].into_iter().find(|it| it.does == does).or(partner(does)));
            calls.extend([call(mark?, Verb::Mark), request(alloc, Verb::Alloc, 1, size), call(rewind?, Verb::Rewind)]);
        }
        _ => calls.push(request(alloc, Verb::Alloc, 1, size)),
    }
    calls.push(match verb {
        Some(Verb::Realloc) => {
            let size = if matches!(function.does, Does::Shrink | Does::Resize) { size - 1 } else { size + size / 2 };
            request(function, Verb::Realloc, 1, size)
        }
        Some(verb @ (Verb::Free | Verb::UsableSize)) => call(function, verb).on(1),
        Some(Verb::Extend) => {
            let size = (64 << 20).clamp(*function.region_sizes().start(), *function.region_sizes().end());
            call(function, Verb::Extend).of_size(size).aligned_to(lmatrace::limits::REGION_ALIGN)
        }
        None | Some(Verb::Alloc | Verb::Init | Verb::HeapNew | Verb::Mark | Verb::Rewind) => {
            request(alloc, Verb::Alloc, 2, size)
        }
        Some(verb) => call(function, verb),
    });
    Some(calls.into_iter().map(Op::Call).collect())
}
