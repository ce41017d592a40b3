//! The model of a heap: its live blocks, their contents, and the bytes that they take.

mod block;
mod novelty;
pub mod regions;
mod shadow;

pub use block::{Block, Cell, Depth};
pub use novelty::Novelty;
pub use shadow::Shadow;
