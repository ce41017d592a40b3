//! The numbers that a trace has in place of process ids, thread ids and addresses.

/// A process image. Each is a heap of its own.
pub type ProcessId = u32;
/// A logical thread, unique in its process.
pub type ThreadId = u32;
/// A logical object. It keeps its id across `realloc`.
pub type ObjectId = u64;
/// A heap that the allocator has made on request, unique in its process. 0 is its default heap.
pub type HeapId = u16;
/// A call site, which is a whole stack. Sites are numbered from 1 in the order of their definitions.
pub type SiteId = std::num::NonZeroU32;
/// A frame of a call site, numbered in the same way.
pub type FrameId = std::num::NonZeroU32;
