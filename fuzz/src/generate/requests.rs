//! The sizes, alignments and entry points of one phase.

use fastrand::Rng;
use lmatrace::{Entry, Op};

use super::{Generator, magnitude, weighted};
use crate::recipe::Phase;

/// Offsets from the edge of a size class: off by one, and off by the size of a header.
const NEARBY: [i64; 16] = [0, 0, 0, 0, 1, 1, -1, -1, 8, -8, -7, 16, -16, -15, -24, -32];

#[derive(Clone, Copy)]
enum Base {
    Shared,
    Edge,
    PowerOfTwo,
    Tiny,
    Small,
    Any,
    Pages,
    /// A large part of a bounded heap, or else a size that gets a mapping of its own.
    Large,
    /// Near a number that the candidate compares with.
    Constant,
}

const KINDS: &[(u32, Base)] = {
    use Base::*;
    &[(12, Shared), (5, Edge), (3, PowerOfTwo), (3, Tiny), (3, Small), (3, Any), (2, Pages), (3, Large), (4, Constant)]
};

#[derive(Clone, Copy)]
enum Spread {
    Exact,
    Near,
    Within(u64),
    /// Each request draws a new size of the phase's kind.
    Afresh,
    /// Each request has any magnitude up to the phase's limit, or is of any kind.
    Mixed,
    /// Steps through the edges of the size classes, upwards from the phase's size.
    Sweep,
    /// Visits the edge of every size class, in an order that covers the whole range early.
    EveryEdge,
}

#[derive(Clone, Copy)]
enum Call {
    Malloc,
    Calloc,
    Aligned,
    ReallocNull,
}

pub struct Requests<'a> {
    generator: &'a Generator,
    phase: Phase,
    shared_seed: u16,
    base: u64,
    drawn: usize,
    /// The largest size and the largest alignment.
    pub ceiling: u64,
    rng: Rng,
}

impl<'a> Requests<'a> {
    pub fn new(generator: &'a Generator, phase: Phase, shared_seed: u16, rng: Rng) -> Self {
        let mut requests = Self { generator, phase, shared_seed, base: 0, drawn: 0, ceiling: u64::MAX, rng };
        requests.base = requests.draw(requests.kind(), phase.size);
        requests
    }

    /// Moves on to other sizes and entry points, as if in another phase.
    pub fn shift(&mut self) {
        [self.phase.size_kind, self.phase.spread, self.phase.entry, self.phase.align] = self.rng.u32(..).to_le_bytes();
        self.phase.size = self.rng.u16(..);
        self.base = self.draw(self.kind(), self.phase.size);
    }

    pub fn keep_to_one_size(&mut self) {
        (self.phase.spread, self.phase.entry) = (0, 0);
    }

    pub fn keep_below(&mut self, ceiling: u64) {
        self.ceiling = ceiling;
        if self.base > ceiling {
            self.base = magnitude(self.rng.f64().sqrt(), ceiling);
        }
    }

    /// Makes each further request fall into another size class.
    pub fn vary_size_class(&mut self) {
        self.phase.spread = u8::MAX;
    }

    fn kind(&self) -> Base {
        weighted(self.phase.size_kind, KINDS)
    }

    /// The high bits of `number` give the magnitude, and the low bits the details.
    fn draw(&self, kind: Base, number: u16) -> u64 {
        let (fraction, nearby) = (f64::from(number) / 65536.0, NEARBY[number as usize % NEARBY.len()]);
        let size_classes = &self.generator.size_classes;
        match kind {
            Base::Shared => {
                let mut rng = Rng::with_seed(u64::from(self.shared_seed) << 2 | u64::from(number % 3));
                let kinds = [
                    (4, Base::Edge),
                    (2, Base::PowerOfTwo),
                    (2, Base::Tiny),
                    (2, Base::Small),
                    (1, Base::Any),
                    (1, Base::Pages),
                ];
                self.draw(weighted(rng.u8(..), &kinds), rng.u16(..))
            }
            Base::Edge if !size_classes.edges.is_empty() => {
                size_classes.edges[(fraction * size_classes.edges.len() as f64) as usize].saturating_add_signed(nearby)
            }
            Base::Edge | Base::PowerOfTwo => {
                (1u64 << (3.0 + fraction * fraction * 21.0) as u32).saturating_add_signed(nearby)
            }
            Base::Constant => match size_classes.constants.size(fraction, number as usize / NEARBY.len()) {
                Some(size) => size.saturating_add_signed(nearby),
                None => self.draw(Base::Any, number),
            },
            Base::Tiny => u64::from(number >> 9),
            Base::Small => u64::from(number >> 5),
            Base::Any => magnitude(fraction, 4 << 20),
            Base::Pages => (magnitude(fraction, 600) * 4096).saturating_add_signed(nearby),
            Base::Large => {
                let size = size_classes.capacity.unwrap_or(64 << 20) >> (fraction * 9.0) as u32;
                let rounded = 1 << size.max(1).ilog2();
                [size, rounded, rounded, rounded / 2 * 3][number as usize / 16 % 4].saturating_add_signed(nearby.min(1))
            }
        }
    }

    pub fn size(&mut self) -> u64 {
        let size = self.spread();
        if size > self.ceiling { magnitude(self.rng.f64().sqrt(), self.ceiling) } else { size }
    }

    fn spread(&mut self) -> u64 {
        use Spread::*;
        self.drawn += 1;
        match weighted(
            self.phase.spread,
            &[
                (10, Exact),
                (3, Near),
                (2, Within(2)),
                (2, Within(16)),
                (6, Afresh),
                (6, Mixed),
                (2, Sweep),
                (2, EveryEdge),
            ],
        ) {
            Exact => self.base,
            Near => self.near(self.base),
            Within(factor) => {
                self.rng.u64(self.base / factor..=self.base.min(1 << 20) * (factor - 1).min(3) + self.base)
            }
            Afresh => {
                let number = self.rng.u16(..);
                self.draw(self.kind(), number)
            }
            Mixed if self.rng.u8(..8) == 0 => {
                let [low, high, kind, _] = self.rng.u32(..).to_le_bytes();
                self.draw(weighted(kind, KINDS), u16::from_le_bytes([low, high]))
            }
            Mixed => magnitude(self.rng.f64().sqrt(), 256 << (self.phase.size % 16)),
            EveryEdge => {
                const GOLDEN: usize = 40_503;
                self.draw(Base::Edge, (self.drawn * GOLDEN + usize::from(self.phase.size)) as u16 & !15)
            }
            Sweep => {
                let edges = &self.generator.size_classes.edges;
                let index = (edges.partition_point(|&edge| edge < self.base) + self.drawn / 3).checked_rem(edges.len());
                index.map_or(self.base + self.drawn as u64, |index| edges[index] + self.drawn as u64 % 3 - 1)
            }
        }
    }

    pub fn near(&mut self, size: u64) -> u64 {
        size.saturating_add_signed(NEARBY[self.rng.usize(..NEARBY.len())])
    }

    /// Near the end of the size's class, if that is known.
    pub fn near_edge(&mut self, size: u64) -> u64 {
        let edges = &self.generator.size_classes.edges;
        let edge = edges.get(edges.partition_point(|&edge| edge < size)).copied().filter(|&edge| edge <= 2 * size);
        self.near(edge.unwrap_or(size))
    }

    pub fn align(&mut self, size: u64) -> u64 {
        let byte = if self.phase.align.is_multiple_of(2) { self.phase.align } else { self.rng.u8(..) };
        let constant = || self.generator.size_classes.constants.align(f64::from(byte) / 256.0, size as usize / 8);
        if let Some(align) = (self.phase.align % 8 == 1).then(constant).flatten().filter(|&it| it <= self.ceiling) {
            return align;
        }
        // Allocators take shortcuts where the size and the alignment meet.
        let shifts = [
            (10, 3 + byte / 2 % 6),
            (6, 8 + byte / 2 % 5),
            (3, 13 + byte / 2 % 10),
            (3, size.max(1).ilog2().min(24) as u8),
            (1, byte / 2 % 3),
        ];
        1 << u32::from(weighted(byte, &shifts)).min(self.ceiling.ilog2())
    }

    /// Returns a request of the phase's kind. The builder fills in its object.
    pub fn request(&mut self) -> Op {
        let size = self.size();
        self.request_of(size)
    }

    pub fn request_of(&mut self, size: u64) -> Op {
        use Call::*;
        let mixed = weighted(self.rng.u8(..), &[(5, Malloc), (2, Calloc), (3, Aligned), (1, ReallocNull)]);
        match weighted(self.phase.entry, &[(12, Malloc), (2, Calloc), (3, Aligned), (6, mixed)]) {
            Malloc => Op::malloc(0, size),
            Calloc => self.calloc(size),
            Aligned => {
                let align = self.align(size);
                self.aligned(size, align)
            }
            ReallocNull => Op::Realloc { object: 0, size, from_null: true, failed: false },
        }
    }

    pub fn calloc(&mut self, total: u64) -> Op {
        let divides = |&count: &u64| count > 0 && total.is_multiple_of(count);
        let count = self.rng.choice([1, 1, 2, 3, 8, total]).filter(divides).unwrap_or(1);
        Op::Calloc { object: 0, count, size: total / count, failed: false }
    }

    pub fn aligned(&mut self, size: u64, align: u64) -> Op {
        let via =
            [Entry::AlignedAlloc, Entry::AlignedAlloc, Entry::PosixMemalign, Entry::Memalign][self.rng.usize(..4)];
        Op::Alloc { object: 0, size, align, via, failed: false }
    }

    /// A size that no heap can serve, near where rounding up or adding a header wraps around.
    pub fn impossible_size(&mut self) -> u64 {
        let top =
            self.rng.choice([u64::MAX, u64::MAX, u64::MAX, 1 << 63, 1 << 62, 1 << 48, 1 << 56]).unwrap_or(u64::MAX);
        let distance = if self.rng.bool() { self.rng.u64(..64) } else { magnitude(self.rng.f64(), 1 << 23) };
        if top < u64::MAX && self.rng.bool() { top + distance } else { top - distance }
    }
}
