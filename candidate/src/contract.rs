//! What a candidate promises. The default is what the C standard asks of `malloc`.

use std::time::Duration;

use lmatrace::{Abuse, Concurrency, DESTRUCTOR_ROUNDS, Entry, Op, Profile};
use serde::{Deserialize, Serialize};
use strum::IntoEnumIterator;

use crate::{Feature, Promises};

const LONGEST_DELAY: Duration = Duration::from_secs(7 * 24 * 3600);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Contract {
    /// Promised for every size. Without it, the C standard's rule holds.
    pub min_align: Option<u64>,
    pub realloc_keeps_alignment: bool,
    #[serde(deserialize_with = "crate::any_case::deserialize")]
    pub realloc_zero: ReallocZero,
    /// A block of size zero, if one is returned, has an address of its own.
    pub zero_size_unique: bool,
    /// It may be asked for a block of size zero.
    pub zero_size: bool,
    /// `aligned_alloc` takes a size that is no multiple of the alignment, as in C17. C11 leaves that undefined, so
    /// without this a search tries one such call first, and makes more only if that one returns.
    pub aligned_any_size: Option<bool>,
    /// A failure sets `errno` to `ENOMEM`, and `free` leaves it alone. The default for a function named `malloc`.
    pub sets_errno: Option<bool>,
    /// It may be called from several threads at once.
    pub threads: bool,
    /// A block may be freed or resized by a thread that did not allocate it.
    pub remote_free: bool,
    /// Larger requests are outside its interface, and are never made.
    pub max_size: Option<u64>,
    pub max_align: Option<u64>,
    /// Freed memory is used again.
    pub reclaims: bool,
    /// How far caches and quarantines may grow the heap under a steady cycle.
    pub cache_bytes: u64,
    /// When the system refuses it memory, it fails the call and goes on.
    pub survives_refusal: bool,
    /// The child of a fork may use it, whatever other threads were doing.
    pub fork: bool,
    /// It returns null only for a request that it has no room for, or that it never serves.
    pub null_needs_cause: bool,
    /// Freed memory goes back to the system by then, if `maintain` or other calls go on.
    #[serde(with = "humantime_serde")]
    pub returns_memory_within: Option<Duration>,
    /// It may be called from key destructors in this many of their rounds.
    pub destructor_rounds: u8,
    /// It may be closed with `dlclose` while threads that used it live on.
    pub unload: bool,
    /// The kinds of misuse that the misuse suite expects it to detect.
    #[serde(deserialize_with = "crate::any_case::deserialize")]
    pub detects: Vec<Abuse>,
    /// How it ends the process when it has detected one: a signal's name, or `exit`.
    pub dies_by: String,
    /// Present for a garbage collector, to which only `threads` applies of the above.
    pub collector: Option<Promises>,
}

/// What a null result of `realloc(block, 0)` means.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum ReallocZero {
    /// The block may or may not be live, so it is never touched again.
    Unspecified,
    Frees,
    /// The call failed and the block is still live.
    Keeps,
    /// The call is never made, since C23 leaves it undefined.
    Undefined,
}

impl Default for Contract {
    fn default() -> Self {
        Self {
            min_align: None,
            realloc_keeps_alignment: false,
            realloc_zero: ReallocZero::Unspecified,
            zero_size_unique: true,
            zero_size: true,
            aligned_any_size: None,
            sets_errno: None,
            threads: true,
            remote_free: true,
            max_size: None,
            max_align: None,
            reclaims: true,
            cache_bytes: 128 << 20,
            survives_refusal: true,
            fork: false,
            null_needs_cause: true,
            returns_memory_within: None,
            destructor_rounds: DESTRUCTOR_ROUNDS,
            unload: false,
            detects: Abuse::iter().collect(),
            dies_by: "SIGABRT".into(),
            collector: None,
        }
    }
}

impl Contract {
    /// The alignment of a block whose request named none.
    #[inline]
    pub fn natural_align(&self, size: u64) -> u64 {
        // No object that fits in a small block needs more than the largest power of two that fits.
        self.min_align.unwrap_or_else(|| 1 << size.clamp(1, 16).ilog2())
    }

    /// Whether a request is inside the interface.
    #[inline]
    pub fn admits(&self, size: u64, align: u64) -> bool {
        let is_within =
            self.max_size.is_none_or(|most| size <= most) && self.max_align.is_none_or(|most| align <= most);
        is_within && (size > 0 || self.zero_size)
    }

    #[inline]
    pub fn admits_realloc_to_zero(&self) -> bool {
        self.zero_size && self.realloc_zero != ReallocZero::Undefined
    }

    /// What a generator may put in a trace in place of this event, if anything.
    #[inline]
    pub fn fit(&self, mut op: Op) -> Option<Op> {
        match &mut op {
            Op::Alloc { size, align, via: Entry::AlignedAlloc, .. } if self.aligned_any_size == Some(false) => {
                *size = size.checked_next_multiple_of(*align)?;
            }
            Op::Realloc { size: 0, from_null: false, .. } if !self.admits_realloc_to_zero() => return None,
            _ => {}
        }
        op.size().is_none_or(|size| self.admits(size, op.align().unwrap_or(1))).then_some(op)
    }

    /// What may be asked of both candidates. Each is still judged by its own contract.
    pub fn common_with(self, other: Self) -> Self {
        let least = |ours: Option<u64>, theirs: Option<u64>| ours.into_iter().chain(theirs).min();
        Self {
            realloc_zero: if other.realloc_zero == ReallocZero::Undefined {
                other.realloc_zero
            } else {
                self.realloc_zero
            },
            zero_size: self.zero_size && other.zero_size,
            aligned_any_size: self.aligned_any_size.into_iter().chain(other.aligned_any_size).min(),
            threads: self.threads && other.threads,
            remote_free: self.remote_free && other.remote_free,
            max_size: least(self.max_size, other.max_size),
            max_align: least(self.max_align, other.max_align),
            survives_refusal: self.survives_refusal && other.survives_refusal,
            fork: self.fork && other.fork,
            returns_memory_within: self.returns_memory_within.or(other.returns_memory_within),
            destructor_rounds: self.destructor_rounds.min(other.destructor_rounds),
            unload: self.unload && other.unload,
            collector: self.collector.zip(other.collector).map(|(ours, theirs)| ours.common_with(theirs)),
            ..self
        }
    }

    /// Takes back what cannot be judged under a detector, whose own memory and threads would be taken for the candidate's.
    pub(crate) fn weaken_for_detector(&mut self) {
        (self.reclaims, self.survives_refusal, self.fork) = (false, false, false);
        (self.null_needs_cause, self.returns_memory_within) = (false, None);
        // A sanitizer forgets a thread in the last round.
        self.destructor_rounds = self.destructor_rounds.min(DESTRUCTOR_ROUNDS - 1);
    }

    /// Whether it is the kind of candidate that traces of this profile are for.
    pub fn takes(&self, profile: Profile) -> bool {
        self.collector.is_some() == (profile == Profile::Collector)
    }

    /// Whether two calls may be under way at once. Most collectors' threads take turns.
    pub fn allows_overlap(&self) -> bool {
        self.collector.as_ref().is_none_or(|promises| promises.has(Feature::Concurrent))
    }

    /// Whether the threads of a trace that asks for this have to take turns instead.
    pub fn needs_turns(&self, concurrency: Concurrency) -> bool {
        match concurrency {
            Concurrency::Controlled => !self.allows_overlap(),
            Concurrency::Jittered => self.collector.as_ref().is_some_and(|it| !it.has(Feature::Overlapping)),
            Concurrency::Free | Concurrency::Serial => false,
        }
    }

    /// Adds what a collector's table `declares`. A manifest may claim fewer capabilities than that, and never more.
    pub(crate) fn within(self, declares: Option<Promises>) -> Result<Self, String> {
        let Some(declares) = declares else {
            return if self.collector.is_some() {
                Err("contract.collector is only for a collector".into())
            } else {
                Ok(self)
            };
        };
        let mut promises = self.collector.unwrap_or_else(|| declares.clone());
        if let Some(feature) = promises.capabilities.difference(&declares.capabilities).next() {
            return Err(format!("contract.collector claims {feature}, which the collector's table does not"));
        }
        promises.capabilities.retain(|&feature| feature != Feature::Threads || self.threads);
        Ok(Self { threads: promises.has(Feature::Threads), collector: Some(promises), ..self })
    }

    pub(crate) fn validate(&self) -> Result<(), String> {
        for (key, value) in [("min_align", self.min_align), ("max_align", self.max_align)] {
            if let Some(value) = value.filter(|value| !value.is_power_of_two()) {
                return Err(format!("contract.{key} is {value}, which is not a power of two"));
            }
        }
        match self.returns_memory_within {
            _ if self.destructor_rounds > DESTRUCTOR_ROUNDS => {
                Err(format!("contract.destructor_rounds is at most {DESTRUCTOR_ROUNDS}"))
            }
            Some(_) if !self.reclaims => Err("contract.returns_memory_within contradicts `reclaims = false`".into()),
            Some(delay) if delay > LONGEST_DELAY => Err("contract.returns_memory_within is at most 7 days".into()),
            _ => Ok(()),
        }
    }
}
