//! What the running processes of a program use together: memory, processor time and ports.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use procfs::FromRead;
use procfs::net::{TcpNetEntry, TcpState};
use procfs::process::{FDTarget, Process, SmapsRollup, Stat, Status};
use rustix::process::Pid;
use rustix::time::{ClockId, clock_gettime};

use super::descendants::{self, Descendants};

const SAMPLE_INTERVAL: Duration = Duration::from_millis(10);
/// The pause after a sample is at least this multiple of what it cost.
const PAUSE_FACTOR: u32 = 50;
/// How often the processor time is read again because a process came or went meanwhile.
const MOST_READINGS: usize = 20;

/// Resident bytes without the pages of files. A page that several of the processes share counts once.
#[derive(Clone, Copy)]
pub struct Memory {
    pub mean: f64,
    pub peak: f64,
}

/// Samples the memory of the descendants of `root` while `work` runs, and once more at its end.
pub fn memory_during<T>(root: Pid, work: impl FnOnce() -> T) -> (T, Option<Memory>) {
    let (working, end) = mpsc::channel::<()>();
    let sampler = move || {
        let cpu_time = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
        let (mut descendants, mut pause, mut latest) = (Descendants::of(root), SAMPLE_INTERVAL, Instant::now());
        let (mut area, mut seconds, mut peak) = (0.0, 0.0, None);
        // The first look reads every process of the machine, and would make for a long pause.
        descendants.all();
        loop {
            let is_last = end.recv_timeout(pause) == Err(RecvTimeoutError::Disconnected);
            let (before, span) = (cpu_time(), std::mem::replace(&mut latest, Instant::now()).elapsed().as_secs_f64());
            if let Some((now, highest)) = sample(&descendants.living()) {
                (area, seconds, peak) = (area + now as f64 * span, seconds + span, peak.max(Some(highest)));
            }
            if is_last {
                return peak.map(|peak| Memory { mean: area / seconds, peak: peak as f64 });
            }
            pause = SAMPLE_INTERVAL.max((cpu_time() - before) * PAUSE_FACTOR);
        }
    };
    std::thread::scope(|scope| {
        let sampler = std::thread::Builder::new().spawn_scoped(scope, sampler);
        let outcome = work();
        drop(working);
        (outcome, sampler.ok().and_then(|sampler| sampler.join().ok()?))
    })
}

/// What the processes hold now, and the most that they are known to have held.
fn sample(processes: &[Stat]) -> Option<(u64, u64)> {
    let of_one = |process: &Stat| {
        let status: Status = read(process.pid, "status")?;
        let resident = (status.rssanon? + status.rssshmem?) << 10;
        // Finding the shares walks every page, and holds up the process's own mmap calls.
        let share = (processes.len() > 1).then(|| proportional_share(process.pid)).flatten();
        Some((share.unwrap_or(resident), status.vmhwm?.saturating_sub(status.rssfile?) << 10))
    };
    let (sum, highest) = processes.iter().filter_map(of_one).reduce(|all, one| (all.0 + one.0, all.1.max(one.1)))?;
    Some((sum, sum.max(highest)))
}

/// `None` before Linux 5.3, and for a process that this user may not inspect.
fn proportional_share(pid: i32) -> Option<u64> {
    let rollup: SmapsRollup = read(pid, "smaps_rollup")?;
    let sums = &rollup.memory_map_rollup.0.first()?.extension.map;
    Some(sums.get("Pss_Anon")? + sums.get("Pss_Shmem")?)
}

/// A process's name need not be UTF-8, which procfs insists on.
fn read<T: FromRead>(pid: i32, file: &str) -> Option<T> {
    T::from_read(String::from_utf8_lossy(&std::fs::read(format!("/proc/{pid}/{file}")).ok()?).as_bytes()).ok()
}

/// The processor time so far of the descendants of `root`, with those that have ended.
pub fn cpu_seconds(root: Pid) -> f64 {
    let mut descendants = Descendants::of(root);
    let mut look = || {
        let (reaped, all) = (descendants::stat(descendants.root), descendants.all());
        let own: u64 = all.iter().map(|process| process.utime + process.stime).sum();
        let of_children: i64 = all.iter().chain(&reaped).map(|process| process.cutime + process.cstime).sum();
        (own + of_children as u64, of_children, all.len())
    };
    // A child that is reaped in the middle of a look counts twice or not at all.
    let mut latest = look();
    for _ in 0..MOST_READINGS {
        let earlier = std::mem::replace(&mut latest, look());
        if (earlier.1, earlier.2) == (latest.1, latest.2) {
            latest = earlier;
            break;
        }
    }
    latest.0 as f64 / procfs::ticks_per_second() as f64
}

/// The name of the process that does the work below `root`, if it was started as another user and so is not recorded.
pub fn unrecorded_program(root: Pid) -> Option<String> {
    let recorded = |stat: &Stat| {
        let process = Process::new(stat.pid).ok()?;
        Some(process.uid().ok()? == rustix::process::geteuid().as_raw() || lma_recorder::is_recorded(&process)?)
    };
    let (others, ours): (Vec<_>, Vec<_>) =
        Descendants::of(root).living().into_iter().partition(|it| recorded(it) == Some(false));
    // What started them, such as `runuser`, does none of the work.
    let mut workers = ours.iter().filter(|it| !ours.iter().chain(&others).any(|child| child.ppid == it.pid));
    let largest = others.iter().max_by_key(|it| it.rss)?;
    workers.all(|it| it.rss < largest.rss).then(|| largest.comm.clone())
}

fn tcp_sockets() -> impl Iterator<Item = TcpNetEntry> {
    [procfs::net::tcp(), procfs::net::tcp6()].into_iter().flatten().flatten()
}

/// The TCP ports on which the descendants of `root` listen.
pub fn ports(root: Pid) -> Vec<u16> {
    let processes = Descendants::of(root).living();
    let descriptors = processes.iter().filter_map(|it| Process::new(it.pid).ok()?.fd().ok()).flatten().flatten();
    let inode = |target| if let FDTarget::Socket(inode) = target { Some(inode) } else { None };
    let own: Vec<_> = descriptors.filter_map(|descriptor| inode(descriptor.target)).collect();
    let listening = tcp_sockets().filter(|socket| socket.state == TcpState::Listen && own.contains(&socket.inode));
    listening.map(|socket| socket.local_address.port()).collect()
}

/// One of these ports that closed connections still hold.
pub fn held_port(ports: &[u16]) -> Option<u16> {
    let closed = tcp_sockets().filter(|socket| socket.inode == 0);
    closed.map(|socket| socket.local_address.port()).find(|port| ports.contains(port))
}
