//! Runs afl-fuzz on recipes. This executable is its target and speaks the fork server's protocol.

use std::fs::{self, File};
use std::io::{Read, Seek, Write};
use std::os::fd::FromRawFd;
use std::process::Command;

use anyhow::Context;
use fastrand::Rng;
use lma_corpus::Corpus;

use crate::config::Config;
use crate::recipe;
use crate::search::Search;

const CONTROL_FD: i32 = 198;
const STATUS_FD: i32 = 199;
/// What afl-fuzz assumes of a target that does not name a size.
const MAP_BYTES: usize = 1 << 16;
const FRESH_SEEDS: usize = 64;

pub fn command(config: &Config, index: usize, seed: u32, target: &Command) -> anyhow::Result<Command> {
    let seeds = config.scratch.join(format!("afl-seeds-{index}"));
    fs::create_dir(&seeds)?;
    let rng = &mut Rng::with_seed(seed.into());
    let stored = Corpus::at(&config.corpus).input_paths()?;
    // It runs each seed several times before it starts, so it gets a sample of the corpus.
    let sample = rng.choose_multiple(stored.iter(), 4 * FRESH_SEEDS).into_iter().filter_map(|path| fs::read(path).ok());
    let fresh: Vec<_> = (0..FRESH_SEEDS).map(|_| recipe::random(rng)).collect();
    for (number, input) in sample.chain(fresh).enumerate() {
        fs::write(seeds.join(number.to_string()), input)?;
    }
    let mut command = Command::new("afl-fuzz");
    command.arg("-i").arg(seeds).arg("-o").arg(config.scratch.join("afl"));
    command.args(["-S", &format!("job{index}"), "-s", &seed.to_string(), "-G", &recipe::MAX_BYTES.to_string()]);
    // The supervisor limits time and memory itself.
    command.args(["-t", "600000", "-m", "none", "--"]).arg(target.get_program()).args(target.get_args());
    let switches = [
        "SKIP_BIN_CHECK",
        "NO_UI",
        "SKIP_CPUFREQ",
        "I_DONT_CARE_ABOUT_MISSING_CRASHES",
        "NO_AFFINITY",
        "DISABLE_TRIM",
        "FAST_CAL",
    ];
    command.envs(switches.map(|name| (format!("AFL_{name}"), "1"))).env("AFL_MAP_SIZE", MAP_BYTES.to_string());
    Ok(command)
}

pub fn import_inputs(config: &Config) -> anyhow::Result<()> {
    let corpus = Corpus::at(&config.corpus);
    for job in fs::read_dir(config.scratch.join("afl"))? {
        for path in lma_corpus::files_in(&job?.path().join("queue"))? {
            corpus.add_input(&fs::read(path)?)?;
        }
    }
    Ok(())
}

pub fn serve(mut search: Search) -> anyhow::Result<()> {
    let id = std::env::var("__AFL_SHM_ID").context("afl-fuzz names its map in __AFL_SHM_ID")?.parse()?;
    // SAFETY: afl-fuzz opened both descriptors for this process, and made a segment of at least this size.
    let (mut control, mut status, map) = unsafe {
        let map = libc::shmat(id, std::ptr::null(), 0);
        anyhow::ensure!(map as isize != -1, std::io::Error::last_os_error());
        (File::from_raw_fd(CONTROL_FD), File::from_raw_fd(STATUS_FD), map.cast::<[u8; MAP_BYTES]>())
    };
    let mut stdin = File::from(rustix::io::dup(std::io::stdin())?);
    status.write_all(&[0; 4])?;
    while control.read_exact(&mut [0; 4]).is_ok() {
        // It expects the id of a forked child. The forking happens further down, so it gets this one.
        status.write_all(&std::process::id().to_ne_bytes())?;
        let mut input = Vec::new();
        stdin.rewind()?;
        stdin.read_to_end(&mut input)?;
        let counters = search.test(&input)?.map(|counters| counters.0).unwrap_or_default();
        let mut folded = [0u8; MAP_BYTES];
        // It refuses an input that shows nothing at all.
        folded[0] = 1;
        counters.iter().enumerate().for_each(|(index, count)| folded[index % MAP_BYTES] |= count);
        // SAFETY: afl-fuzz leaves the map alone until it has the status.
        unsafe { map.write(folded) };
        status.write_all(&[0; 4])?;
    }
    Ok(())
}
