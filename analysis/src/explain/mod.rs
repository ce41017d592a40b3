//! Answers "why is its memory so high, and which code is the cause?".

mod report;
mod result;

pub use result::*;
