//! The processes below one that adopts its orphans, so that a daemon stays among them.

use foldhash::HashSet;
use procfs::process::{Process, Stat};
use rustix::process::{Pid, Signal, kill_process};

pub struct Descendants {
    pub root: i32,
    /// The processes that are known to be none. They are not read again, which makes a look cheap on a busy machine.
    others: HashSet<i32>,
}

impl Descendants {
    pub fn of(root: Pid) -> Self {
        Self { root: root.as_raw_pid(), others: HashSet::default() }
    }

    /// Parents come before their children. Those that have ended and are not yet reaped are among them.
    pub fn all(&mut self) -> Vec<Stat> {
        let names = std::fs::read_dir("/proc").into_iter().flatten().flatten().map(|entry| entry.file_name());
        let mut listed: HashSet<i32> = names.filter_map(|name| name.to_str()?.parse().ok()).collect();
        listed.remove(&self.root);
        self.others.retain(|pid| listed.contains(pid));
        let mut unknown = listed.difference(&self.others).filter_map(|&pid| stat(pid)).collect();
        // The first process of all has the parent 0.
        self.others.insert(0);
        take_descendants(&mut unknown, &mut self.others);
        take_descendants(&mut unknown, &mut HashSet::from_iter([self.root]))
    }

    pub fn living(&mut self) -> Vec<Stat> {
        // A main thread that has exited shows as a zombie while the others run on.
        self.all().into_iter().filter(|process| process.state != 'Z' || process.num_threads > 1).collect()
    }

    /// Returns those that were still there.
    pub fn kill(&mut self) -> Vec<Stat> {
        let living = self.living();
        living.iter().for_each(|process| signal(process, Signal::KILL));
        living
    }
}

pub fn stat(pid: i32) -> Option<Stat> {
    Process::new(pid).ok()?.stat().ok()
}

pub fn signal(process: &Stat, signal: Signal) {
    Pid::from_raw(process.pid).map(|pid| kill_process(pid, signal));
}

/// Takes the descendants of `family` out of `processes`, and adds them to it.
fn take_descendants(processes: &mut Vec<Stat>, family: &mut HashSet<i32>) -> Vec<Stat> {
    let mut taken = Vec::new();
    loop {
        let children: Vec<_> = processes.extract_if(.., |process| family.contains(&process.ppid)).collect();
        if children.is_empty() {
            return taken;
        }
        family.extend(children.iter().map(|child| child.pid));
        taken.extend(children);
    }
}
