//! Turns each survey of the replayed heap into a point of the timeline.

use foldhash::HashMap;
use lma_replayer::measure::{Block, Survey};
use lmatrace::{SideStreams, SiteId};
use procfs::process::{MemoryPageFlags, PageInfo};

use super::pages::{self, CHUNK_PAGES};
use super::result::{Parts, Point, Share};

/// A block without a site is told apart by its size, in this many classes to each doubling.
const CLASSES_PER_DOUBLING: u32 = 4;
const SIZE_CLASSES: usize = (u64::BITS * CLASSES_PER_DOUBLING) as usize;

/// What blocks are grouped by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Origin {
    Site(SiteId),
    /// The sizes from the first to the second.
    Sizes(u64, u64),
}

#[derive(Clone, Copy, Default)]
struct Sum {
    blocks: f64,
    live: f64,
    stranded: f64,
}

#[derive(Default)]
pub struct Readings {
    sample_bytes: Option<u64>,
    pub timeline: Vec<Point>,
    /// In the order in which the shares number them.
    pub origins: Vec<Origin>,
    /// The sums of the current reading, and for each size class and then each site their index plus one.
    sums: Vec<Sum>,
    indices: Vec<u32>,
    /// The reading with the most resident bytes.
    pub peak: usize,
    /// The birth and the origin of each block at the peak, and at the latest reading.
    pub blocks: [Vec<(u64, u32)>; 2],
    pub failure: Option<procfs::ProcError>,
}

/// The number of a size's class, and its bounds.
fn size_class(size: u64) -> (usize, Origin) {
    let shift = size.saturating_sub(1).max(16).ilog2() - CLASSES_PER_DOUBLING.ilog2();
    let step = size.saturating_sub(1) >> shift;
    let least = if size == 0 || step == 0 { 0 } else { (step << shift) + 1 };
    let number = (shift - 2) * CLASSES_PER_DOUBLING + step as u32;
    (number as usize, Origin::Sizes(least, (step + 1).saturating_mul(1 << shift)))
}

impl Readings {
    pub fn new(sample_bytes: Option<u64>) -> Self {
        Self { sample_bytes, ..Self::default() }
    }

    /// The index of a block's origin, and how many blocks it stands for. `None` if the sampler passed it over.
    #[inline(always)]
    fn origin(&mut self, block: &Block) -> Option<(usize, f64)> {
        let ((number, origin), weight) = match (block.site, self.sample_bytes) {
            (None, Some(_)) => return None,
            (None, None) => (size_class(block.size), 1.0),
            (Some(site), mean) => {
                let weight = mean.map_or(1.0, |mean| SideStreams::sampled_blocks(block.size, mean));
                ((SIZE_CLASSES + site.get() as usize, Origin::Site(site)), weight)
            }
        };
        if number >= self.indices.len() {
            self.indices.resize(number + 1, 0);
        }
        if self.indices[number] == 0 {
            self.origins.push(origin);
            self.sums.push(Sum::default());
            self.indices[number] = self.origins.len() as u32;
        }
        Some((self.indices[number] as usize - 1, weight))
    }

    pub fn add(&mut self, survey: &Survey<'_>) {
        let (mut map, mut failure) = (survey.worker.pagemap(), None);
        let residency = |first: u64| {
            let pages = map.as_mut().map(|map| map.get_range_info(first as usize..first as usize + CHUNK_PAGES));
            let pages = pages.ok().and_then(|pages| pages.map_err(|cause| failure = Some(cause)).ok());
            let is_present =
                |page: &PageInfo| matches!(page, PageInfo::MemoryPage(it) if it.contains(MemoryPageFlags::PRESENT));
            std::array::from_fn(|index| pages.as_ref().is_some_and(|pages| is_present(&pages[index])))
        };
        let (mut parts, mut blocks) = (Parts::default(), std::mem::take(&mut self.blocks[1]));
        blocks.clear();
        let used = pages::split(survey.blocks(), residency, |block, held| {
            (parts.live_bytes, parts.rounding_bytes) =
                (parts.live_bytes + held.live, parts.rounding_bytes + held.rounding);
            if let Some((index, weight)) = self.origin(block) {
                let sum = &mut self.sums[index];
                sum.blocks += weight;
                sum.live += held.live as f64 * weight;
                sum.stranded += held.stranded * weight;
                blocks.push((block.birth, index as u32));
            }
        });
        self.failure = self.failure.take().or(failure).or(map.err());

        parts.stranded_bytes = used.saturating_sub(parts.live_bytes + parts.rounding_bytes);
        let in_use = parts.live_bytes + parts.rounding_bytes + parts.stranded_bytes;
        parts.cached_bytes = survey.reading.rss_bytes.saturating_sub(in_use);
        parts.resident_bytes = in_use + parts.cached_bytes;
        let sums = self.sums.iter_mut().map(std::mem::take).zip(0..).filter(|(sum, _)| sum.blocks > 0.0);
        let share = |(Sum { blocks, live, stranded }, site)| Share {
            site,
            blocks: blocks as f32,
            live_bytes: live as f32,
            stranded_bytes: stranded as f32,
        };
        let point = Point {
            time_ns: survey.reading.time_ns,
            calls: survey.reading.calls,
            parts,
            growing_bytes: 0,
            requested_bytes: survey.reading.live_bytes,
            recorded_bytes: survey.recorded_bytes,
            shares: sums.map(share).collect(),
        };
        if self.timeline.get(self.peak).is_none_or(|peak| is_higher(&point, peak)) {
            self.peak = self.timeline.len();
            self.blocks[0].clone_from(&blocks);
        }
        self.blocks[1] = blocks;
        self.timeline.push(point);
    }

    pub fn index_of_sites(&self) -> HashMap<SiteId, usize> {
        let site = |(index, origin): (usize, &Origin)| {
            if let Origin::Site(site) = *origin { Some((site, index)) } else { None }
        };
        self.origins.iter().enumerate().filter_map(site).collect()
    }
}

/// Memory often stays at its peak, give or take an allocator's records, after the blocks that caused it have gone. The
/// peak is the moment that had them.
fn is_higher(point: &Point, peak: &Point) -> bool {
    let has_fallen = point.parts.live_bytes < peak.parts.live_bytes;
    point.parts.resident_bytes > peak.parts.resident_bytes + if has_fallen { peak.parts.resident_bytes / 50 } else { 0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_size_lies_in_its_class_and_each_class_has_its_own_number() {
        let mut classes = HashMap::default();
        for size in (0..5000).chain([1 << 40, (1 << 40) + 1, u64::MAX]) {
            let (number, origin) = size_class(size);
            assert!(
                matches!(origin, Origin::Sizes(least, most) if (least..=most).contains(&size)),
                "{size}: {origin:?}"
            );
            assert!(number < SIZE_CLASSES && *classes.entry(number).or_insert(origin) == origin, "{size}");
        }
        assert_eq!(size_class(900).1, Origin::Sizes(897, 1024));
    }
}
