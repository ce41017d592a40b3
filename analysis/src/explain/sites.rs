//! Gives the blocks' origins their frames, names and totals, and finds the ones behind a cause.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use lmatrace::StackFrame;

use super::readings::{Origin, Readings};
use super::result::{Cause, Point, Share, Site};
use crate::by_site::BySite;
use crate::functions::{is_address, is_wrapper, printable};

/// A function that this share of all allocations go through, for several callers, is the program's own `malloc`.
const NEARLY_ALL: f64 = 0.9;

/// The first ones are those of the readings, in their order.
pub fn describe(readings: &Readings, profile: &BySite) -> Vec<Site> {
    let by_size = |origin: &Origin| match origin {
        Origin::Sizes(least, most) => Site { name: format!("blocks of {least} to {most} bytes"), ..Site::default() },
        Origin::Site(_) => Site::default(),
    };
    let mut sites: Vec<_> = readings.origins.iter().map(by_size).collect();
    let frames: Vec<_> = profile.frames.iter().cloned().map(Arc::new).collect();
    let (indices, helpers) = (readings.index_of_sites(), helpers(profile));
    let is_passed: Vec<_> = frames.iter().map(|it| only_wraps(it) || helpers.contains(&*it.function)).collect();
    for (id, site) in profile.sites.iter().filter_map(|site| Some((site.id?, site))) {
        let own = site.stack.iter().filter(|&&frame| !is_passed[frame as usize]);
        let function = |frame: &&u32| &*frames[**frame as usize].function;
        // In a stripped library, the exported function that was called says more than an address does.
        let with_symbol = own.clone().find(|it| !is_address(function(it))).filter(|it| !starts_a_thread(function(it)));
        let named = with_symbol.or(own.clone().next()).unwrap_or(&site.stack[0]);
        let described = Site {
            frames: site.stack.iter().map(|&frame| frames[frame as usize].clone()).collect(),
            name: printable(&frames[*named as usize].function),
            allocated: site.usage.allocated,
            short_lived: site.usage.short_lived,
            reallocated: site.usage.reallocated,
            ..Site::default()
        };
        match indices.get(&id) {
            Some(&index) => sites[index] = described,
            None => sites.push(described),
        }
    }
    for share in &readings.timeline[readings.peak].shares {
        let site = &mut sites[share.site as usize];
        (site.peak_live_bytes, site.peak_stranded_bytes) = (share.live_bytes as u64, share.stranded_bytes as u64);
    }
    for share in readings.timeline.last().into_iter().flat_map(|end| &end.shares) {
        let site = &mut sites[share.site as usize];
        (site.live_blocks, site.live_bytes) = (share.blocks.round() as u64, share.live_bytes as u64);
        site.stranded_bytes = share.stranded_bytes as u64;
    }
    sites
}

fn starts_a_thread(function: &str) -> bool {
    ["__libc_start", "_start", "start_thread", "clone", "__clone"].iter().any(|start| function.starts_with(start))
}

fn only_wraps(frame: &StackFrame) -> bool {
    let is_library = |file: &String| file.starts_with("/usr/include/") || file.starts_with("/rustc/");
    is_wrapper(&frame.function) || frame.file.as_ref().is_some_and(is_library)
}

/// The functions that wrap the allocator under a name that does not say so.
fn helpers(profile: &BySite) -> HashSet<&str> {
    let mut found = HashSet::default();
    let all: f64 = profile.sites.iter().map(|site| site.usage.allocated.blocks).sum();
    let wraps: Vec<_> = profile.frames.iter().map(only_wraps).collect();
    let mut uses = HashMap::<&str, (f64, HashSet<&str>)>::default();
    for site in profile.sites.iter().filter(|site| site.id.is_some()) {
        let own = site.stack.iter().filter(|&&frame| !wraps[frame as usize]);
        let mut functions = own.map(|&frame| &*profile.frames[frame as usize].function);
        if let Some(function) = functions.next() {
            let (calls, callers) = uses.entry(function).or_default();
            *calls += site.usage.allocated.blocks;
            callers.extend(functions.find(|&caller| caller != function));
        }
    }
    found.extend(uses.into_iter().filter(|(_, it)| it.0 >= all * NEARLY_ALL && it.1.len() > 1).map(|it| it.0));
    found
}

/// The sites of one name that hold most of a cause.
pub struct Culprits {
    /// The one that holds most comes first.
    pub sites: Vec<u32>,
    pub blocks: f64,
    /// With those that have been freed.
    pub allocated_blocks: f64,
    pub live_bytes: f64,
    pub stranded_bytes: f64,
}

impl Culprits {
    /// For the cache, they are the blocks that keep most pages from being free.
    pub fn of(cause: Cause, point: &Point, sites: &[Site]) -> Option<Self> {
        let site = |share: &Share| &sites[share.site as usize];
        let weight = |share: &Share| match cause {
            Cause::Leak | Cause::Live if site(share).keeps_growing != (cause == Cause::Leak) => 0.0,
            Cause::Leak | Cause::Live => f64::from(share.live_bytes),
            Cause::Fragmentation | Cause::Cache => f64::from(share.stranded_bytes),
        };
        let mut by_name = HashMap::<&str, (f64, Vec<&Share>)>::default();
        for share in point.shares.iter().filter(|share| weight(share) > 0.0) {
            let (sum, shares) = by_name.entry(&site(share).name).or_default();
            *sum += weight(share);
            shares.push(share);
        }
        let (_, (_, mut shares)) = by_name.into_iter().max_by(|a, b| a.1.0.total_cmp(&b.1.0).then(b.0.cmp(a.0)))?;
        shares.sort_by(|one, other| weight(other).total_cmp(&weight(one)));
        let sum = |figure: fn(&Share) -> f32| shares.iter().map(|share| f64::from(figure(share))).sum();
        Some(Self {
            sites: shares.iter().map(|share| share.site).collect(),
            blocks: sum(|it| it.blocks),
            allocated_blocks: shares.iter().map(|share| site(share).allocated.blocks).sum(),
            live_bytes: sum(|it| it.live_bytes),
            stranded_bytes: sum(|it| it.stranded_bytes),
        })
    }
}

impl Site {
    /// The frame of its name.
    pub fn named_frame(&self) -> Option<&StackFrame> {
        self.frames.iter().find(|frame| printable(&frame.function) == self.name).map(Arc::as_ref)
    }

    /// Its name, with the file's and the line where they are known.
    pub fn place(&self) -> String {
        let file = self.named_frame().and_then(|frame| frame.file.as_deref()?.rsplit('/').next().zip(frame.line));
        file.map_or_else(|| self.name.clone(), |(file, line)| format!("{} ({}:{line})", self.name, printable(file)))
    }
}

/// Puts the sites that hold most at a reading first, and renumbers the shares.
pub fn sort(sites: &mut Vec<Site>, timeline: &mut [Point], reading: usize) {
    let mut held = vec![0.0; sites.len()];
    timeline[reading].shares.iter().for_each(|it| held[it.site as usize] = it.live_bytes + it.stranded_bytes);
    let mut order: Vec<usize> = (0..sites.len()).collect();
    let rest = |site: &Site| std::cmp::Reverse((site.peak_live_bytes, site.allocated.bytes as u64));
    order.sort_by(|&one, &other| held[other].total_cmp(&held[one]).then(rest(&sites[one]).cmp(&rest(&sites[other]))));
    let mut numbers = vec![0; sites.len()];
    order.iter().zip(0..).for_each(|(&old, new)| numbers[old] = new);
    timeline.iter_mut().flat_map(|point| &mut point.shares).for_each(|it| it.site = numbers[it.site as usize]);
    *sites = order.into_iter().map(|old| std::mem::take(&mut sites[old])).collect();
}
