//! Tells the sites that keep growing from those that have grown and stopped, or that rise and fall.

use foldhash::HashMap;

use super::result::{Point, Site};

/// The growth must last this share of the run, and add this share of what the site holds in the end.
const LEAST_SPAN: f64 = 0.2;
const LEAST_GROWTH: f64 = 0.1;
/// Its slowest quarter must have this share of the mean rate.
const LEAST_STEADINESS: f64 = 0.2;
/// A site that has once given back this share of its final bytes does free its blocks.
const DEEPEST_FALL: f64 = 0.5;
/// Growth begins when a site has this share of its final bytes.
const START: f64 = 0.1;
/// What follows this share of the calls is idle time.
const NEARLY_ALL_CALLS: f64 = 0.995;

/// Marks the sites, and gives each point its growing bytes.
pub fn mark(timeline: &mut [Point], sites: &mut [Site]) {
    let Some(end) = timeline.last() else { return };
    let places = places(timeline);
    let mut courses: HashMap<u32, Vec<f32>> =
        end.shares.iter().map(|it| (it.site, vec![0.0; timeline.len()])).collect();
    for (index, point) in timeline.iter().enumerate() {
        for share in &point.shares {
            courses.entry(share.site).and_modify(|course| course[index] = share.live_bytes);
        }
    }
    // A function that leaks for many callers may grow only now and then at each of its sites.
    let mut groups = HashMap::<Option<&str>, (Vec<u32>, Vec<f32>)>::default();
    let mut growing = Vec::new();
    for (&index, course) in &courses {
        let site = &sites[index as usize];
        if keeps_growing(&places, course) {
            growing.push(index);
        } else if is_late(&places, course) {
            let (members, sum) = groups.entry(site.frames.first().map(|_| &*site.name)).or_default();
            sum.resize(course.len(), 0.0);
            sum.iter_mut().zip(course).for_each(|(sum, bytes)| *sum += bytes);
            members.push(index);
        }
    }
    growing.extend(groups.into_values().filter(|(_, sum)| keeps_growing(&places, sum)).flat_map(|group| group.0));
    growing.into_iter().for_each(|index| sites[index as usize].keeps_growing = true);

    for point in timeline {
        // Where sites are sampled, their bytes are estimates, and only their shares can be used.
        let (mut all, mut growing) = (0.0, 0.0);
        for share in &point.shares {
            all += f64::from(share.live_bytes);
            growing += if sites[share.site as usize].keeps_growing { share.live_bytes.into() } else { 0.0 };
        }
        point.growing_bytes = (point.parts.live_bytes as f64 * growing / all.max(1.0)) as u64;
    }
}

/// How far through the run each point is, by time or else by calls.
///
/// A service leaks only while it works, so idle time at the end does not count if the work took most of the run and was
/// more than loading: it freed as many blocks as it kept.
fn places(timeline: &[Point]) -> Vec<f64> {
    let (place, end) = (|point: &Point| point.time_ns.unwrap_or(point.calls) as f64, &timeline[timeline.len() - 1]);
    let worked =
        timeline.iter().find(|point| point.calls as f64 >= end.calls as f64 * NEARLY_ALL_CALLS).map_or(0.0, place);
    let kept: f64 = end.shares.iter().map(|share| f64::from(share.blocks)).sum();
    let length = if worked * 2.0 >= place(end) && end.calls as f64 >= 3.0 * kept { worked } else { place(end) };
    timeline.iter().map(|point| (place(point) / length.max(1.0)).min(1.0)).collect()
}

/// Whether it got a good part of its bytes after the start of the run.
fn is_late(places: &[f64], course: &[f32]) -> bool {
    let early = course[places.partition_point(|&place| place < LEAST_SPAN).min(course.len() - 1)];
    f64::from(early) < f64::from(course[course.len() - 1]) * (1.0 - LEAST_GROWTH)
}

fn keeps_growing(places: &[f64], course: &[f32]) -> bool {
    // The bytes that stayed from each point on, which leaves out blocks that come and go.
    let mut kept: Vec<f64> = course.iter().map(|&bytes| bytes.into()).collect();
    (1..kept.len()).rev().for_each(|index| kept[index - 1] = kept[index - 1].min(kept[index]));
    let last = kept[kept.len() - 1];
    if course.iter().zip(&kept).any(|(&bytes, kept)| f64::from(bytes) - kept > last * DEEPEST_FALL) {
        return false;
    }
    let start = places[kept.partition_point(|&bytes| bytes < last * START).min(places.len() - 1)];
    let at = |quarter: u8| {
        let place = start + (1.0 - start) * f64::from(quarter) / 4.0;
        if quarter == 4 { last } else { kept[places.partition_point(|&it| it <= place).saturating_sub(1)] }
    };
    // The first quarter may hold what it loaded at its start.
    let (rises, growth) = ([2, 3, 4].map(|quarter| at(quarter) - at(quarter - 1)), last - at(1));
    1.0 - start >= LEAST_SPAN
        && growth > last * LEAST_GROWTH
        && rises.into_iter().all(|rise| rise >= growth / 3.0 * LEAST_STEADINESS)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn grows(bytes: impl Fn(f32) -> f32) -> bool {
        let places: Vec<f64> = (0..=100).map(|step| f64::from(step) / 100.0).collect();
        keeps_growing(&places, &places.iter().map(|&place| bytes(place as f32) * 1e6).collect::<Vec<_>>())
    }

    #[test]
    fn growth_that_goes_on_is_found_in_any_shape() {
        assert!(grows(|time| time));
        assert!(grows(|time| time * time));
        assert!(grows(|time| (time * 8.0).floor()));
        assert!(grows(|time| (time - 0.6).max(0.0)));
        assert!(grows(|time| 2.0 + time));
        assert!(grows(|time| time + 0.2 * (time * 17.0).fract()));
    }

    #[test]
    fn what_levels_off_or_comes_and_goes_does_not_grow() {
        assert!(!grows(|_| 1.0));
        assert!(!grows(|time| time.min(0.7)));
        assert!(!grows(|time| 1.0 - (-8.0 * time).exp()));
        assert!(!grows(|time| (time * 2.99).fract()));
        assert!(!grows(|time| (time - 0.9).max(0.0)));
        assert!(!grows(|time| 100.0 + time));
        assert!(!grows(|time| if time < 0.5 { 1.0 } else { 2.0 }));
    }
}
