//! The explanation as a page. The answer is plain HTML, and a script draws the charts and the table from packed figures.

use foldhash::HashMap;
use lmatrace::StackFrame;
use minijinja::context;
use serde_json::json;

use super::result::{Explanation, Focus, Point, Site};
use crate::html::fill;
use crate::units::{bytes, count};

/// A flame graph keeps the calls that hold at least this share of a reading's bytes, which is about a pixel.
const VISIBLE_SHARE: f32 = 1.0 / 1000.0;
/// At the peak and the end it keeps more, for zooming in.
const ZOOMABLE_SHARE: f32 = 1.0 / 20_000.0;

/// The classes and names of the parts, from the bottom of the chart up, in the order of [`parts`].
const PARTS: [(&str, &str, &str); 5] = [
    ("live", "live", "asked for, and not freed"),
    ("growing", "live and growing", "from sites that keep growing"),
    ("rounding", "rounding", "usable bytes beyond the requests"),
    ("stranded", "stranded", "free, on pages that hold a live block"),
    ("cached", "cached", "pages with no live block"),
];

fn parts(point: &Point) -> [u64; 5] {
    let (it, growing) = (point.parts, point.growing_bytes.min(point.parts.live_bytes));
    [it.live_bytes - growing, growing, it.rounding_bytes, it.stranded_bytes, it.cached_bytes]
}

impl Explanation {
    /// `subject` names the program or the trace.
    pub fn html(&self, subject: &str) -> String {
        let most = self.peak.point.parts.resident_bytes.max(self.end.point.parts.resident_bytes).max(1) as f64;
        let bar = |name: &str, point: &Point| {
            let parts = parts(point).map(|part| (bytes(part as f64), part as f64 / most * 100.0));
            context! { name, total => bytes(point.parts.resident_bytes as f64), parts }
        };
        let focus = if self.focus == Focus::Peak { &self.peak } else { &self.end };
        let page = context! {
            subject,
            version => env!("CARGO_PKG_VERSION"),
            allocator => self.allocator,
            headline => self.headline,
            reasons => self.reasons,
            remedies => self.remedies,
            caveats => self.caveats,
            culprit => focus.culprit,
            has_sites => self.has_sites,
            has_growth => self.timeline.iter().any(|point| point.growing_bytes > 0),
            is_sampled => self.is_sampled,
            calls => count(self.calls as f64),
            short_life => crate::profile::SHORT_LIFE,
            parts => PARTS,
            bars => [bar("At the peak", &self.peak.point), bar("At the end", &self.end.point)],
            // Nothing in it can then end its element.
            figures => self.figures(focus.index).to_string().replace('<', "\\u003c"),
            script => include_str!("report.js"),
        };
        fill(include_str!("report.html"), page)
    }

    /// Tables are stored by column and stacks as a tree, which keeps 100,000 sites to a few megabytes.
    fn figures(&self, focus: usize) -> serde_json::Value {
        let mut tree = CallTree::default();
        let nodes: Vec<_> = self.sites.iter().map(|site| tree.add(site)).collect();
        let names: Vec<_> = self.sites.iter().map(|site| tree.text(&site.name)).collect();
        let column =
            |figure: fn(&Site) -> f64| self.sites.iter().map(|it| figure(it).round() as u64).collect::<Vec<_>>();
        let point = |(index, point): (usize, &Point)| {
            let share = if [self.peak.index, self.end.index].contains(&index) { ZOOMABLE_SHARE } else { VISIBLE_SHARE };
            json!({
                "time": point.time_ns,
                "calls": point.calls,
                "parts": parts(point),
                "recorded": point.recorded_bytes,
                "held": tree.held(point, &nodes, share),
            })
        };
        json!({
            "points": self.timeline.iter().enumerate().map(point).collect::<Vec<_>>(),
            "peak": self.peak.index,
            "focus": focus,
            "texts": tree.texts,
            "frames": tree.frames,
            "nodeFrames": tree.nodes.iter().map(|node| node.0).collect::<Vec<_>>(),
            "nodeCallers": tree.nodes.iter().map(|node| node.1.map_or(-1, i64::from)).collect::<Vec<_>>(),
            "sites": {
                "node": nodes,
                "name": names,
                "grows": column(|it| u8::from(it.keeps_growing).into()),
                "live": column(|it| it.live_bytes as f64),
                "stranded": column(|it| it.stranded_bytes as f64),
                "peakLive": column(|it| it.peak_live_bytes as f64),
                "peakStranded": column(|it| it.peak_stranded_bytes as f64),
                "allocations": column(|it| it.allocated.blocks),
                "shortLived": column(|it| it.short_lived.blocks),
                "reallocs": column(|it| it.reallocated.blocks),
            },
        })
    }
}

/// All stacks, with each text, frame and caller stored once.
#[derive(Default)]
struct CallTree<'a> {
    texts: Vec<&'a str>,
    /// The texts of the function and the file, and the line or 0.
    frames: Vec<[u32; 3]>,
    /// A frame, and the node that called it, which always comes earlier.
    nodes: Vec<(u32, Option<u32>)>,
    text_indices: HashMap<&'a str, u32>,
    frame_indices: HashMap<[u32; 3], u32>,
    node_indices: HashMap<(u32, Option<u32>), u32>,
}

fn intern<T: Copy + Eq + std::hash::Hash>(items: &mut Vec<T>, indices: &mut HashMap<T, u32>, item: T) -> u32 {
    *indices.entry(item).or_insert_with(|| {
        items.push(item);
        items.len() as u32 - 1
    })
}

impl<'a> CallTree<'a> {
    fn text(&mut self, text: &'a str) -> u32 {
        intern(&mut self.texts, &mut self.text_indices, text)
    }

    /// Gives the node of its innermost frame. A site without frames has its name as the only one.
    fn add(&mut self, site: &'a Site) -> u32 {
        let place = |it: &'a StackFrame| (it.function.as_str(), it.file.as_deref().unwrap_or(""), it.line.unwrap_or(0));
        let name = site.frames.is_empty().then_some((site.name.as_str(), "", 0));
        let places = site.frames.iter().rev().map(|frame| place(frame)).chain(name);
        let node = places.fold(None, |caller, (function, file, line)| {
            let frame = [self.text(function), self.text(file), line];
            let frame = intern(&mut self.frames, &mut self.frame_indices, frame);
            Some(intern(&mut self.nodes, &mut self.node_indices, (frame, caller)))
        });
        node.expect("there is a frame or a name")
    }

    /// Triples of a node, its live bytes and its stranded bytes. A node with less than `share` of either is added to its
    /// caller, so that the totals of the callers stay right.
    fn held(&self, point: &Point, site_nodes: &[u32], share: f32) -> Vec<u64> {
        // For each node: its own live and stranded bytes, and whether a node that it calls is kept.
        let (mut own, mut total) = (vec![([0f32; 2], false); self.nodes.len()], [0f32; 2]);
        let add = |sum: &mut [f32; 2], more: [f32; 2]| *sum = [sum[0] + more[0], sum[1] + more[1]];
        for it in &point.shares {
            add(&mut own[site_nodes[it.site as usize] as usize].0, [it.live_bytes, it.stranded_bytes]);
            add(&mut total, [it.live_bytes, it.stranded_bytes]);
        }
        let mut held = Vec::new();
        for (node, &(_, caller)) in self.nodes.iter().enumerate().rev() {
            let (amount, has_kept_callee) = own[node];
            let is_kept = has_kept_callee || (0..2).any(|part| amount[part] > total[part] * share);
            match caller.map(|caller| &mut own[caller as usize]) {
                Some(caller) if !is_kept => add(&mut caller.0, amount),
                caller => {
                    caller.into_iter().for_each(|caller| caller.1 = true);
                    held.extend(
                        [node as u64, amount[0] as u64, amount[1] as u64].into_iter().filter(|_| amount != [0.0; 2]),
                    );
                }
            }
        }
        held
    }
}
