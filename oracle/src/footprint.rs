//! What a heap takes from the system.

/// In bytes, exact but for a constant.
#[derive(Clone, Copy, Debug, Default)]
pub struct Footprint {
    /// Without the pages that the kernel may take back at any time, after `MADV_FREE`.
    pub resident: u64,
    /// The address space that the allocator has asked for itself.
    pub mapped: u64,
}
