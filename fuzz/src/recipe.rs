//! A fuzzer's input: a short recipe for a long trace.
//!
//! It is a row of fixed-size records, the first for the whole trace and each other one for a phase. Any bytes are a
//! valid recipe, a changed byte changes one phase only, and a thousand calls of one shape cost as little as one.

use arbitrary::{Arbitrary, Unstructured};
use fastrand::Rng;

pub const RECORD_BYTES: usize = 16;
pub const MAX_PHASES: usize = 24;
pub const MAX_BYTES: usize = (MAX_PHASES + 1) * RECORD_BYTES;
/// Where the head has its `mode`, `schedule`, `length` and `budget`.
const KIND_BYTES: [usize; 4] = [0, 2, 5, 11];

#[derive(Clone, Debug)]
pub struct Recipe {
    pub head: Head,
    pub phases: Vec<Phase>,
}

#[derive(Clone, Copy, Debug, Hash, Arbitrary)]
pub struct Head {
    /// Chooses between one thread, several, and injected faults.
    pub mode: u8,
    pub threads: u8,
    /// Chooses the scheduler, and how hard it preempts.
    pub schedule: u8,
    /// Seeds three sizes that any phase can use, so that different phases allocate from the same size class.
    pub shared_seed: u16,
    /// Scales every count, for short traces as well as long ones.
    pub length: u8,
    /// Whether everything is freed at the end.
    pub ending: u8,
    pub seed: u32,
    /// How much memory each phase may touch.
    pub budget: u8,
}

/// Each byte is read by the shape as a choice among weighted options, or as a magnitude.
#[derive(Clone, Copy, Debug, Hash, Arbitrary)]
pub struct Phase {
    pub shape: u8,
    pub count: u8,
    pub size_kind: u8,
    pub size: u16,
    pub spread: u8,
    pub entry: u8,
    pub align: u8,
    pub order: u8,
    pub share: u8,
    pub thread: u8,
    /// An event that comes before the phase: a fault, a checkpoint, maintenance.
    pub setup: u8,
    pub seed: u32,
}

impl Phase {
    /// A random one, whose requests go to every entry point and have every alignment.
    pub fn mixed(rng: &mut Rng) -> Self {
        let phase: Self = record(&rng.u128(..).to_le_bytes());
        Self { entry: u8::MAX, align: phase.align | 3, ..phase }
    }
}

fn record<'a, T: Arbitrary<'a>>(bytes: &'a [u8]) -> T {
    T::arbitrary(&mut Unstructured::new(bytes)).expect("integers are padded with zeros")
}

impl Recipe {
    pub fn decode(input: &[u8]) -> Self {
        let mut records = input.chunks(RECORD_BYTES);
        Self {
            head: record(records.next().unwrap_or_default()),
            phases: records.take(MAX_PHASES).map(record).collect(),
        }
    }
}

/// Returns a random recipe. Most are short, since one phase often undoes what another needs.
pub fn random(random: &mut Rng) -> Vec<u8> {
    let phases = if random.bool() { random.usize(1..=4) } else { random.usize(1..=12) };
    std::iter::repeat_with(|| random.u8(..)).take((phases + 1) * RECORD_BYTES).collect()
}

/// Whether two recipes agree in the bytes that decide the kind of trace and its scale.
pub fn is_like(one: &[u8], other: &[u8]) -> bool {
    KIND_BYTES.iter().all(|&index| one.get(index) == other.get(index))
}

/// A rough `mode` and `length`. Recipes that agree in them mostly give traces of one kind and scale.
pub fn kind(input: &[u8]) -> [u8; 2] {
    let [mode, _, length, _] = KIND_BYTES.map(|index| input.get(index).copied().unwrap_or(0));
    [mode / 2, length / 32]
}

/// Returns a random recipe that [`is_like`] the example, and has no more phases.
#[cfg(any(test, feature = "libfuzzer"))]
pub fn like(example: &[u8], rng: &mut Rng) -> Vec<u8> {
    let mut input = random(rng);
    input.truncate(example.len().max(2 * RECORD_BYTES));
    KIND_BYTES.iter().for_each(|&index| input[index] = example.get(index).copied().unwrap_or(0));
    input
}

/// Changes a recipe by whole phases or single fields.
#[cfg(any(test, feature = "libfuzzer"))]
pub fn mutate(input: &[u8], rng: &mut Rng) -> Vec<u8> {
    let mut records: Vec<[u8; RECORD_BYTES]> = input.as_chunks().0.to_vec();
    // Fresh recipes find what no neighbour of the corpus does.
    if records.len() < 2 || rng.u8(..3) == 0 {
        return random(rng);
    }
    for _ in 0..rng.usize(1..=3) {
        let (phase, place) = (rng.usize(1..records.len()), rng.usize(1..=records.len()));
        let field = rng.usize(..RECORD_BYTES);
        match rng.u8(..10) {
            0 | 1 => records.insert(place, std::array::from_fn(|_| rng.u8(..))),
            2 => records.insert(place, records[phase]),
            // The same sizes under another shape.
            3 => records.insert(
                place,
                std::array::from_fn(|index| if index == 0 { rng.u8(..) } else { records[phase][index] }),
            ),
            4 if records.len() > 2 => _ = records.remove(phase),
            5 => records.swap(phase, (place - 1).max(1)),
            6 => records[0][field] = rng.u8(..),
            7 => records[phase][field] = records[phase][field].wrapping_add_signed(rng.i8(-16..=16)),
            _ => records[phase][field] = rng.u8(..),
        }
    }
    records.truncate(MAX_PHASES + 1);
    records.concat()
}

/// The start of one recipe with the end of another.
#[cfg(any(test, feature = "libfuzzer"))]
pub fn cross(first: &[u8], second: &[u8], rng: &mut Rng) -> Vec<u8> {
    let (first, second) = (first.as_chunks::<RECORD_BYTES>().0, second.as_chunks::<RECORD_BYTES>().0);
    let (start, end) = (&first[..rng.usize(..=first.len())], &second[rng.usize(..=second.len())..]);
    start.iter().chain(end).take(MAX_PHASES + 1).flatten().copied().collect()
}
