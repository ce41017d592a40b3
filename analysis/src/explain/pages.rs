//! Splits resident memory by what lies on each page. It needs no help from the allocator.

use foldhash::HashMap;
use lma_replayer::measure::Block;

const PAGE: u64 = lma_sys::PAGE as u64;
/// The kernel is asked about this many pages at once.
pub const CHUNK_PAGES: usize = 512;

/// One block's bytes on resident pages.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Held {
    pub live: u64,
    pub rounding: u64,
    /// The blocks on a page share its unused bytes equally, since each alone would keep all of it resident.
    pub stranded: f64,
}

#[derive(Clone, Copy, Default)]
struct Page {
    is_resident: bool,
    blocks: u16,
    usable: u16,
}

/// The pages around the live blocks.
struct Pages<F> {
    residency: F,
    chunks: Vec<([Page; CHUNK_PAGES], bool)>,
    places: HashMap<u64, usize>,
    /// Neighbouring blocks mostly lie in one chunk.
    latest: Option<(u64, usize)>,
}

impl<F: FnMut(u64) -> [bool; CHUNK_PAGES]> Pages<F> {
    /// Also says whether any page of its chunk is resident.
    #[inline(always)]
    fn page(&mut self, number: u64) -> (&mut Page, bool) {
        let first = number - number % CHUNK_PAGES as u64;
        let place = match self.latest {
            Some((latest, place)) if latest == first => place,
            _ => self.find(first),
        };
        let (pages, is_any_resident) = &mut self.chunks[place];
        (&mut pages[(number - first) as usize], *is_any_resident)
    }

    fn find(&mut self, first: u64) -> usize {
        let place = *self.places.entry(first).or_insert_with(|| {
            let pages = (self.residency)(first).map(|is_resident| Page { is_resident, ..Page::default() });
            self.chunks.push((pages, pages.iter().any(|page| page.is_resident)));
            self.chunks.len() - 1
        });
        self.latest = Some((first, place));
        place
    }

    /// Visits each resident page of a block, with the bytes that were asked for and that are usable there.
    #[inline(always)]
    fn visit(&mut self, block: &Block, mut visit: impl FnMut(&mut Page, u64, u64)) {
        let asked_end = block.address.saturating_add(block.size);
        let usable_end = asked_end.saturating_add(block.slack.into());
        let (mut number, last) = (block.address / PAGE, usable_end.saturating_sub(1).max(block.address) / PAGE);
        while number <= last {
            let start = block.address.max(number * PAGE);
            let within = |end: u64| end.min((number + 1) * PAGE).saturating_sub(start);
            let (page, is_any_resident) = self.page(number);
            if page.is_resident {
                visit(page, within(asked_end), within(usable_end));
            }
            // A replay fills a block from its start. The rest of a reservation can be terabytes.
            number = if is_any_resident { number + 1 } else { last.max(number + 1) };
        }
    }
}

/// Shows each block what it holds, and gives the bytes of all resident pages with a block.
///
/// `residency` tells which pages are resident, from the one with the given number on.
pub fn split<'a>(
    blocks: impl Iterator<Item = &'a Block> + Clone,
    residency: impl FnMut(u64) -> [bool; CHUNK_PAGES],
    mut show: impl FnMut(&'a Block, Held),
) -> u64 {
    let mut pages = Pages { residency, chunks: Vec::new(), places: HashMap::default(), latest: None };
    let mut used_pages = 0;
    for block in blocks.clone() {
        pages.visit(block, |page, _, usable| {
            used_pages += u64::from(page.blocks == 0);
            (page.blocks, page.usable) = (page.blocks.saturating_add(1), page.usable.saturating_add(usable as u16));
        });
    }
    for block in blocks {
        let mut held = Held::default();
        pages.visit(block, |page, live, usable| {
            (held.live, held.rounding) = (held.live + live, held.rounding + usable - live);
            held.stranded += f64::from((PAGE as u16).saturating_sub(page.usable)) / f64::from(page.blocks);
        });
        show(block, held);
    }
    used_pages * PAGE
}

#[cfg(test)]
mod tests {
    use super::*;

    fn held(blocks: &[(u64, u64, u32)], is_resident: fn(u64) -> bool) -> (u64, Vec<(u64, u64, f64)>) {
        let block = |&(address, size, slack)| Block { address, size, slack, ..Block::default() };
        let (blocks, mut all): (Vec<_>, Vec<_>) = (blocks.iter().map(block).collect(), Vec::new());
        let residency = |first| std::array::from_fn(|page| is_resident(first + page as u64));
        (split(blocks.iter(), residency, |_, it| all.push((it.live, it.rounding, it.stranded))), all)
    }

    #[test]
    fn the_blocks_on_a_page_share_what_is_left_of_it() {
        let blocks = [(4096, 90, 6), (5000, 0, 0), (8000, 1000, 192)];
        let (first, second) = ((4096.0 - 96.0 - 192.0) / 3.0, 4096.0 - 1000.0);
        assert_eq!(held(&blocks, |_| true), (8192, vec![(90, 6, first), (0, 0, first), (1000, 192, first + second)]));
    }

    #[test]
    fn only_resident_pages_count_and_a_reservation_is_not_walked() {
        assert_eq!(held(&[(4096 + 16, 1 << 46, 0)], |page| page < 4), (3 * 4096, vec![(3 * 4096 - 16, 0, 16.0)]));
    }
}
