//! A whole trace's profile with the frames of its sites, which outlives the reader.

use foldhash::HashMap;
use lmatrace::{Checked, Error, Mark, Op, Origin, ProcessId, Reader, SiteId, StackFrame, Summary};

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
            profile.push(&checked, trace.streams());
            observer.event(&checked, &profile);
        }
        Self::of(&profile, trace)
    }

    /// For the process with this number, or else the one with most live bytes at its peak. Also gives its number.
    pub fn of_one_process(
        mut trace: Reader<'_>,
        wanted: Option<ProcessId>,
    ) -> Result<Option<(ProcessId, Self)>, Error> {
        let (mut running, mut current) = (HashMap::default(), (0, Profile::default()));
        let mut largest: Option<(ProcessId, Profile)> = None;
        let mut end = |ended: (ProcessId, Profile)| {
            let rank = |(_, profile): &(_, Profile)| (profile.total().most_bytes, profile.total().allocated.blocks);
            if rank(&ended).1 > 0.0 && largest.as_ref().is_none_or(|largest| rank(&ended) > rank(largest)) {
                largest = Some(ended);
            }
        };
        while let Some(checked) = trace.read()? {
            let process = checked.event.process;
            if wanted.is_some_and(|wanted| wanted != process) {
                continue;
            }
            if process != current.0 {
                let entered = (process, running.remove(&process).unwrap_or_default());
                running.extend(
                    Some(std::mem::replace(&mut current, entered)).filter(|it| it.1.total() != Usage::default()),
                );
            }
            current.1.push(&checked, trace.streams());
            if matches!(checked.event.op, Op::End) {
                end((process, std::mem::take(&mut current.1)));
            }
        }
        running.into_iter().chain([current]).for_each(end);
        largest.map(|(process, profile)| Ok((process, Self::of(&profile, trace)?))).transpose()
    }

    /// `trace` has been read to its end.
    fn of(profile: &Profile, trace: Reader<'_>) -> Result<Self, Error> {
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
