//! Passes over the allocator's options.

use crate::Problem;

/// Unsets all of them, or else each one that the failure does not need.
pub fn remove(problem: &mut Problem<'_>) {
    problem.attempt(|trace| trace.header.env.clear());
    let names: Vec<_> = problem.best().header.env.keys().cloned().collect();
    problem.each_of(&names, |trace, name| _ = trace.header.env.remove(name));
}
