//! What the marks of a trace have said so far.

use foldhash::HashMap;

use crate::budget::Budget;
use crate::*;

/// Takes the marks in their order and checks them. Its memory follows the processes and the distinct call sites.
#[derive(Default)]
pub struct SideStreams {
    budget: Budget,
    marks: u64,
    processes: HashMap<ProcessId, Process>,
    sample_bytes: Option<u64>,
    frames: Vec<StackFrame>,
    frame_bytes: u64,
    sites: Vec<(FrameId, Option<SiteId>)>,
    /// The latest event that has a site.
    latest_site: Option<(u64, SiteId)>,
}

#[derive(Clone, Copy, Default)]
struct Process {
    time: Option<u64>,
    allocator: Option<Name>,
    resident: Option<Resident>,
    peak_resident_bytes: Option<u64>,
}

impl SideStreams {
    pub(crate) fn within(budget: Budget) -> Self {
        Self { budget, ..Self::default() }
    }

    /// Accepts a mark that follows this many `events`.
    #[inline]
    pub(crate) fn check(&mut self, mark: &Mark, events: u64) -> Result<(), Violation> {
        let require = |holds: bool, rule| if holds { Ok(()) } else { Err(Violation::Mark(rule)) };
        let is_defined = |id: SiteId, count: usize| id.get() as usize <= count;
        self.marks += 1;
        require(self.marks <= limits::MARKS + events * limits::MARKS_PER_EVENT, "there are too many for the events")?;
        match *mark {
            Mark::At(site) => {
                require(is_defined(site, self.sites.len()), "the site is not defined")?;
                self.latest_site = Some((events + 1, site));
            }
            Mark::Time { process, ns } => {
                require(self.process(process)?.time.replace(ns) <= Some(ns), "the time of a process goes back")?
            }
            Mark::Resident { process, resident } => {
                let process = self.process(process)?;
                process.resident = Some(resident);
                process.peak_resident_bytes = process.peak_resident_bytes.max(Some(resident.bytes));
            }
            Mark::Allocator { process, name } => self.process(process)?.allocator = Some(name),
            Mark::Sampling { bytes } => {
                let is_first = self.sites.is_empty() && self.sample_bytes.replace(bytes).is_none();
                require(is_first && bytes > 0, "sampling is set once, above 0 and before the first site")?;
            }
            Mark::Frame { id, ref frame } => {
                require(id.get() as usize == self.frames.len() + 1, "frames are numbered in order from f1")?;
                self.frame_bytes += (size_of::<StackFrame>() + frame.text_bytes()) as u64;
                self.budget.check(Resource::FrameBytes, self.frame_bytes)?;
                self.frames.push(StackFrame::clone(frame));
            }
            Mark::Site { id, frame, caller } => {
                require(id.get() as usize == self.sites.len() + 1, "sites are numbered in order from s1")?;
                require(is_defined(frame, self.frames.len()), "the site's frame is not defined")?;
                require(caller.is_none_or(|caller| caller < id), "the site's caller is not defined")?;
                self.budget.check(Resource::Sites, id.get().into())?;
                self.sites.push((frame, caller));
            }
        }
        Ok(())
    }

    fn process(&mut self, id: ProcessId) -> Result<&mut Process, Exceeded> {
        if !self.processes.contains_key(&id) {
            self.budget.check(Resource::Processes, self.processes.len() as u64 + 1)?;
        }
        Ok(self.processes.entry(id).or_default())
    }

    /// Nanoseconds from the start of the recording to what the process did last.
    pub fn time(&self, process: ProcessId) -> Option<u64> {
        self.processes.get(&process)?.time
    }

    pub fn resident(&self, process: ProcessId) -> Option<Resident> {
        self.processes.get(&process)?.resident
    }

    pub fn allocator(&self, process: ProcessId) -> Option<Name> {
        self.processes.get(&process)?.allocator
    }

    /// The marks that would tell all three to a reader who starts here.
    pub(crate) fn current_marks(&self, process: ProcessId) -> impl Iterator<Item = Mark> {
        let time = self.time(process).map(|ns| Mark::Time { process, ns });
        let allocator = self.allocator(process).map(|name| Mark::Allocator { process, name });
        let resident = self.resident(process).map(|resident| Mark::Resident { process, resident });
        [time, allocator, resident].into_iter().flatten()
    }

    /// The site of the event that was read last, which has this `number`.
    #[inline]
    pub fn site(&self, number: u64) -> Option<SiteId> {
        self.latest_site.filter(|latest| latest.0 == number).map(|latest| latest.1)
    }

    /// The frames of a site, innermost first.
    pub fn frames(&self, site: SiteId) -> impl Iterator<Item = &StackFrame> {
        let defined = |site: SiteId| self.sites[site.get() as usize - 1];
        std::iter::successors(Some(defined(site)), move |&(_, caller)| caller.map(defined))
            .map(|(frame, _)| &self.frames[frame.get() as usize - 1])
    }

    /// If sites are sampled, the mean number of bytes between two of them.
    #[inline]
    pub fn sample_bytes(&self) -> Option<u64> {
        self.sample_bytes
    }

    /// If sites are sampled, how many bytes an allocation of this size that has one stands for: its size over its
    /// chance of being sampled. The sum of these is an unbiased estimate.
    pub fn sampled_bytes(&self, size: u64) -> Option<f64> {
        Some(size as f64 * Self::sampled_blocks(size, self.sample_bytes?))
    }

    /// How many blocks of its size a sampled one stands for, if there are `sample_bytes` between two samples.
    #[inline]
    pub fn sampled_blocks(size: u64, sample_bytes: u64) -> f64 {
        if size == 0 { 1.0 } else { -1.0 / (-(size as f64) / sample_bytes as f64).exp_m1() }
    }

    /// Adds to the totals of the events what only the marks tell.
    pub(crate) fn complete(&self, mut summary: Summary) -> Summary {
        summary.duration_ns = self.processes.values().filter_map(|process| process.time).max();
        summary.has_sites = self.latest_site.is_some();
        summary.sample_bytes = self.sample_bytes;
        for totals in &mut summary.processes {
            let process = self.processes.get(&totals.process).copied().unwrap_or_default();
            totals.allocator = process.allocator;
            totals.peak_resident_bytes = process.peak_resident_bytes;
            totals.resident_bytes_at_end = process.resident.map(|resident| resident.bytes);
        }
        summary
    }
}
