//! What the user can choose about a comparison.

use std::time::Duration;

use lma_replayer::Options;

#[derive(Clone, Debug)]
pub struct Settings {
    pub options: Options,
    /// Write to the pages of the blocks that the program is taken to have used.
    pub touches: bool,
    /// Time single calls, and read memory often enough for a chart. Without that, a comparison takes half as long.
    pub is_detailed: bool,
    /// Timed replays beyond the fewest that give an interval stop after this long, and so do real runs.
    pub patience: Duration,
    /// How long the allocators are left alone before their memory is read a last time.
    pub idle: Duration,
    /// Run the real program again, if there is one.
    pub confirms: bool,
}
