//! A whole trace's profile with the frames of its sites, which outlives the reader.

use foldhash::HashMap;
use lmatrace::{Checked, Error, Mark, Origin, Reader, SiteId, StackFrame, Summary};

use crate::profile::{Profile, Usage};

/// The name of the one frame that blocks without a site get.
pub(crate) const NO_SITE: &str = "(no call site)";

pub(crate) struct BySite {
    pub summary: Summary,
    pub origin: Origin,
    pub total: Usage,
    pub frames: Vec<StackFrame>,
    /// In the order of [`Profile::sites`].
    pub sites: Vec<Site>,
}

pub(crate) struct Site {
    pub id: Option<SiteId>,
    /// Indices of frames, innermost first. Never empty.
    pub stack: Vec<u32>,
    pub usage: Usage,
}

/// Takes figures of its own while the trace is read.
pub(crate) trait Observer {
    fn mark(&mut self, _mark: &Mark) {}

    /// Whether the event is accounted at all.
    fn wants(&self, _checked: &Checked) -> bool {
        true
    }

    /// The profile includes the event.
    fn event(&mut self, _checked: &Checked, _profile: &Profile) {}
}

impl Observer for () {}

impl BySite {
    pub fn read(mut trace: Reader<'_>, observer: &mut impl Observer) -> Result<Self, Error> {
        let mut profile = Profile::default();
        while let Some(checked) = trace.read_with(&mut |mark| {
            observer.mark(mark);
            Ok(())
        })? {
            if observer.wants(&checked) {
                profile.push(&checked, trace.streams());
                observer.event(&checked, &profile);
            }
        }

        let unknown = StackFrame::new(NO_SITE, "", 0);
        // The reader holds each frame once, so its address stands for its texts.
        let (mut frames, mut indices) = (Vec::new(), HashMap::<*const StackFrame, u32>::default());
        let mut index = |frame: &StackFrame| {
            *indices.entry(frame).or_insert_with(|| {
                frames.push(frame.clone());
                frames.len() as u32 - 1
            })
        };
        let sites = profile.sites().map(|(id, usage)| match id {
            Some(site) => Site { id, stack: trace.streams().frames(site).map(&mut index).collect(), usage },
            None => Site { id, stack: vec![index(&unknown)], usage },
        });
        let (sites, origin) = (sites.collect(), trace.header().origin);
        Ok(Self { summary: trace.finish()?, origin, total: profile.total(), frames, sites })
    }

    /// Innermost first.
    pub fn frames<'a>(&'a self, site: &'a Site) -> impl DoubleEndedIterator<Item = &'a StackFrame> + Clone {
        site.stack.iter().map(|&index| &self.frames[index as usize])
    }
}
