//! The most that a trace may hold. Each is checked before memory is reserved for it. `docs/limits.md` lists them.

pub const EVENTS: u64 = 10_000_000_000;
/// For a command that holds the whole trace: about 2.4 GB, of which a reduction has a few copies.
pub const EVENTS_IN_MEMORY: u64 = 50_000_000;
/// Over all processes at one time.
pub const LIVE_OBJECTS: u64 = 100_000_000;
/// Over the whole trace.
pub const THREADS: u64 = 10_000_000;
pub const PROCESSES: u64 = 1_000_000;
/// The largest object that C allows.
pub const OBJECT_BYTES: u64 = i64::MAX as u64;
/// How far back an indirect happens-before path is looked for. A direct edge always counts.
pub const EDGES_SEARCHED: usize = 4096;
/// How many edges all such searches may look at, and how many more for each event.
pub const SEARCH_STEPS: u64 = 50_000_000;
pub const SEARCH_STEPS_PER_EVENT: u64 = 64;
pub const TEXT_LINE_BYTES: usize = 65_536;
/// heaptrack puts each C++ name on a line, and some take megabytes.
pub const LOG_LINE_BYTES: usize = 1 << 24;
/// Marks may outnumber the events only by this many, and by so many more for each event.
pub const MARKS: u64 = 100_000_000;
pub const MARKS_PER_EVENT: u64 = 8;
/// Each frame of a stack that differs from all earlier ones counts as a site.
pub const SITES: u64 = 100_000_000;
/// For a function's name and for a file's. Longer ones are cut.
pub const FRAME_TEXT_BYTES: usize = 4096;
/// The variables of a header, and the length of one as `NAME=VALUE`.
pub const VARIABLES: usize = 1024;
pub const VARIABLE_BYTES: usize = 16_384;
/// The label of a function.
pub const LABEL_BYTES: usize = 255;
/// One region that an allocator is given, and the alignment of its start.
pub const REGION_BYTES: u64 = 64 << 30;
pub const REGION_ALIGN: u64 = 64 << 20;
