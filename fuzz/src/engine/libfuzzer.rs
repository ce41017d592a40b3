//! Runs the embedded libFuzzer on recipes.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use fastrand::Rng;
use libfuzzer_sys::{fuzz_crossover, fuzz_mutator};

use crate::feedback::FEATURES;
use crate::recipe;
use crate::search::Search;

/// libFuzzer's bookkeeping for every counter of a run would take longer than a short trace does. So it is shown only
/// the features that are new, each as a counter and a range of counts that it has not seen yet.
const SHOWN_COUNTERS: usize = 1 << 14;
const COUNTS: [u8; 8] = [1, 2, 3, 4, 8, 16, 32, 128];
/// An input with more new features than this gets no more weight.
const MOST_SHOWN: usize = 12;

/// libFuzzer clears these before each input and reads them after it, a word at a time.
#[repr(align(64))]
struct Extra([AtomicU8; SHOWN_COUNTERS]);

#[used]
#[unsafe(link_section = "__libfuzzer_extra_counters")]
static EXTRA: Extra = Extra([const { AtomicU8::new(0) }; SHOWN_COUNTERS]);

thread_local! {
    static SEARCH: RefCell<Option<Search>> = const { RefCell::new(None) };
    /// A bit for each feature that has been seen, and how many have been shown.
    static SEEN: RefCell<(Vec<u8>, usize)> = RefCell::new((vec![0; FEATURES / 8], 0));
}

unsafe extern "C" {
    fn LLVMFuzzerRunDriver(
        count: *mut c_int,
        words: *mut *mut *const c_char,
        test: extern "C" fn(*const u8, usize) -> c_int,
    ) -> c_int;
}

fn store(recipe: &[u8], into: &mut [u8]) -> usize {
    let length = recipe.len().min(into.len());
    into[..length].copy_from_slice(&recipe[..length]);
    length
}

fuzz_mutator!(|data: &mut [u8], size: usize, most: usize, seed: u32| {
    let rng = &mut Rng::with_seed(seed.into());
    let wanted = SEARCH.with_borrow(|search| Some(recipe::like(search.as_ref()?.wanted(rng)?, rng)));
    store(&wanted.unwrap_or_else(|| recipe::mutate(&data[..size], rng)), &mut data[..most])
});

fuzz_crossover!(|first: &[u8], second: &[u8], out: &mut [u8], seed: u32| {
    store(&recipe::cross(first, second, &mut Rng::with_seed(seed.into())), out)
});

extern "C" fn test(data: *const u8, size: usize) -> c_int {
    // SAFETY: libFuzzer passes this many bytes, at an address that is never null.
    let input = unsafe { std::slice::from_raw_parts(data, size) };
    let outcome = SEARCH.with_borrow_mut(|search| search.as_mut().expect("set by serve").test(input));
    let counters = outcome.unwrap_or_else(|cause| {
        writeln!(std::io::stderr(), "{cause:#}").ok();
        // SAFETY: always allowed. libFuzzer would take a plain exit for a crash and leave a file behind.
        unsafe { libc::_exit(1) }
    });
    SEEN.with_borrow_mut(|(seen, shown)| {
        let is_new = |&feature: &usize| {
            let (before, bit) = (seen[feature / 8], 1 << (feature % 8));
            seen[feature / 8] |= bit;
            before & bit == 0
        };
        let new = counters.map_or(0, |counters| counters.features().filter(is_new).count());
        // It gives up if its first input, the empty one, shows nothing at all.
        for _ in 0..new.clamp(usize::from(*shown == 0), MOST_SHOWN) {
            EXTRA.0[*shown % SHOWN_COUNTERS].store(COUNTS[*shown / SHOWN_COUNTERS % COUNTS.len()], Relaxed);
            *shown += 1;
        }
    });
    0
}

pub fn serve(search: Search, inputs: &Path, seed: u32) -> anyhow::Result<()> {
    SEARCH.set(Some(search));
    std::fs::create_dir_all(inputs)?;
    let flags = format!(
        "lma-lab -seed={} -max_len={} -len_control=0 -mutate_depth=1 -entropic_scale_per_exec_time=1 -reload=20 \
         -reduce_inputs=0 -verbosity=0 -rss_limit_mb=0 -timeout=0 -report_slow_units=100000 -detect_leaks=0 \
         -handle_term=0 -handle_int=0 -handle_segv=0 -handle_bus=0 -handle_abrt=0",
        seed.max(1),
        recipe::MAX_BYTES
    );
    let words = flags.split_whitespace().map(str::as_bytes).chain([inputs.as_os_str().as_bytes()]);
    let words = words.map(CString::new).collect::<Result<Vec<_>, _>>()?;
    let mut pointers: Vec<_> = words.iter().map(|word| word.as_ptr()).chain([std::ptr::null()]).collect();
    // SAFETY: the arguments are as `main` would get them, and outlive the call.
    let code = unsafe { LLVMFuzzerRunDriver(&mut (words.len() as c_int), &mut pointers.as_mut_ptr(), test) };
    anyhow::bail!("libFuzzer stopped with {code}")
}
