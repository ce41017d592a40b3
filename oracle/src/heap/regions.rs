//! An allocator that was given regions keeps inside them.

use lma_sys::Region;

use super::Block;
use crate::{Finding, Kind};

/// Looks for a write to the bytes around a region. One that goes further is a segfault.
pub fn overrun(regions: &[Region]) -> Option<Finding> {
    let (Region { bytes, .. }, address) = regions.iter().find_map(|region| Some((region, region.damage()?)))?;
    let place = match address.checked_sub(bytes.end) {
        Some(beyond) => format!("byte {beyond} behind"),
        None => format!("byte {} before", bytes.start - address),
    };
    let seen = format!("{place} a region of {} bytes at {:#x} has changed", bytes.len(), bytes.start);
    let finding =
        Finding::new(Kind::OutsideRegion, Some("write"), "no write outside the regions that it was given", seen);
    Some(finding.asserting("is_intact_around_regions()"))
}

/// Judges where a new block lies. With `is_confined`, the allocator has no other memory than the regions.
pub fn stray(regions: &[Region], block: &Block, is_confined: bool) -> Option<Finding> {
    let (start, end) = (block.address, block.address + block.usable);
    let near = regions.iter().find(|region| start < region.reserved.end && region.reserved.start < end);
    let seen = match near {
        _ if block.size == 0 => return None,
        Some(Region { bytes, .. }) if bytes.start <= start && end <= bytes.end => return None,
        Some(Region { bytes, .. }) => format!("a block at {start:#x}..{end:#x}, and a region at {bytes:#x?}"),
        None if is_confined => format!("a block at {start:#x}..{end:#x}, far from every region"),
        None => return None,
    };
    let hint = if near.is_none() { " (unless its init has own_memory = true)" } else { "" };
    let finding = Finding::new(Kind::OutsideRegion, Some("block"), format!("a block inside a region{hint}"), seen);
    let assertion = format!("is_in_a_region(block, {}, {})", block.size, u8::from(is_confined));
    Some(Finding { objects: vec![block.object], ..finding.asserting(assertion) })
}
