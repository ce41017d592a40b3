//! What `explain` finds out about one process.

use std::sync::Arc;

use lmatrace::{Name, ProcessId, StackFrame};
use serde::Serialize;

use crate::profile::Amount;

#[derive(Clone, Debug, Serialize)]
pub struct Explanation {
    pub allocator: String,
    /// Those of the end.
    pub cause: Cause,
    pub culprit: Option<Site>,
    /// The answer in a sentence, and what it rests on in a few more.
    pub headline: String,
    pub reasons: Vec<String>,
    /// The moment that the headline and the remedies are about.
    pub focus: Focus,
    /// The best first.
    pub remedies: Vec<Remedy>,
    pub peak: Moment,
    pub end: Moment,
    /// In order of time. The last one is the end.
    pub timeline: Vec<Point>,
    /// Those that hold most at the focus come first. Without call sites, each stands for the blocks of one size.
    pub sites: Vec<Site>,
    pub has_sites: bool,
    /// Whether the sites' figures are estimated from a sample.
    pub is_sampled: bool,
    pub process: ProcessId,
    pub program: Name,
    pub calls: u64,
    pub caveats: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Cause {
    /// Live blocks from sites that keep growing.
    Leak,
    Fragmentation,
    Cache,
    Live,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Focus {
    Peak,
    End,
}

/// The four parts add up to the resident bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Parts {
    pub resident_bytes: u64,
    /// What the program asked for, on resident pages.
    pub live_bytes: u64,
    /// Usable bytes beyond the requests.
    pub rounding_bytes: u64,
    /// The rest of each page that holds a live block.
    pub stranded_bytes: u64,
    /// Resident pages with no live block.
    pub cached_bytes: u64,
}

/// The heap at one reading.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Point {
    /// Since the process's first event. `None` in a trace without times.
    pub time_ns: Option<u64>,
    pub calls: u64,
    #[serde(flatten)]
    pub parts: Parts,
    /// The part of the live bytes that comes from sites that keep growing.
    pub growing_bytes: u64,
    /// What is live, on resident pages or not.
    pub requested_bytes: u64,
    /// All the anonymous resident memory that the real process had, at its latest sample.
    pub recorded_bytes: Option<u64>,
    /// The sites that hold anything.
    #[serde(skip)]
    pub shares: Vec<Share>,
}

/// What one site holds at a reading. Seven digits are plenty, and there can be millions of these.
#[derive(Clone, Copy, Debug, Default)]
pub struct Share {
    /// An index into [`Explanation::sites`].
    pub site: u32,
    pub blocks: f32,
    pub live_bytes: f32,
    pub stranded_bytes: f32,
}

#[derive(Clone, Debug, Serialize)]
pub struct Moment {
    #[serde(flatten)]
    pub point: Point,
    /// The largest share of the resident bytes, and the site behind it.
    pub cause: Cause,
    pub culprit: Option<Site>,
    /// Its place in the timeline.
    pub index: usize,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Site {
    /// Innermost first.
    #[serde(serialize_with = "each_frame")]
    pub frames: Vec<Arc<StackFrame>>,
    /// The innermost function that does more than wrap the allocator, or else the size of the blocks.
    pub name: String,
    /// At the end.
    pub live_blocks: u64,
    pub live_bytes: u64,
    pub stranded_bytes: u64,
    /// At the peak.
    pub peak_live_bytes: u64,
    pub peak_stranded_bytes: u64,
    pub keeps_growing: bool,
    pub allocated: Amount,
    /// Freed within [`crate::profile::SHORT_LIFE`] calls.
    pub short_lived: Amount,
    /// The calls of `realloc` on blocks that had been resized before, and the bytes that they had to keep.
    pub reallocated: Amount,
}

fn each_frame<S: serde::Serializer>(frames: &[Arc<StackFrame>], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(frames.iter().map(Arc::as_ref))
}

/// Something that would help.
#[derive(Clone, Debug, Serialize)]
pub struct Remedy {
    /// A sentence, with the figure.
    pub text: String,
    /// The resident bytes at the focus in a replay that tried it. `None` for advice that was not tried.
    pub resident_bytes: Option<u64>,
}
