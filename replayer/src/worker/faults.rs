//! Makes the system refuse memory to the candidate alone.
//!
//! The candidate's imports of `mmap` and the like are redirected to the functions here. glibc's allocator calls no
//! imports, so only a limit on the address space reaches it.

use std::ffi::{c_int, c_long, c_void};
use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64};

use lmatrace::Site;

use lma_sys::address_limit;
use lma_sys::elf::Import;

/// For each site, the number of calls until one fails, and whether the later ones fail too.
static COUNTDOWNS: [(AtomicI64, AtomicBool); Site::Growth as usize + 1] =
    [const { (AtomicI64::new(0), AtomicBool::new(false)) }; _];
/// In shared memory's `faults_unfired` each site has the bit of its number, and these two follow.
const LIMIT_BIT: usize = Site::Growth as usize + 1;
/// Set for good once an injection has been replaced before it fired.
const REPLACED_BIT: usize = LIMIT_BIT + 1;

fn note_armed(bit: usize) {
    let unfired = &super::shared().faults_unfired;
    if unfired.fetch_or(1 << bit, Relaxed) & 1 << bit != 0 {
        unfired.fetch_or(1 << REPLACED_BIT, Relaxed);
    }
}

fn note_fired(bit: usize) {
    super::shared().faults_unfired.fetch_and(!(1 << bit), Relaxed);
}

/// The replacement for a function of the C library, if it has one.
pub fn replacement(name: &str) -> Option<*const ()> {
    Some(match name {
        "mmap" | "mmap64" => mmap as _,
        "mremap" => mremap as _,
        "munmap" => munmap as _,
        "mprotect" => mprotect as _,
        "madvise" => madvise as _,
        "sbrk" | "__sbrk" => sbrk as _,
        "syscall" => syscall as _,
        _ => return None,
    })
}

/// `base` is where the library with these imports is loaded.
pub fn redirect(base: usize, imports: &[Import]) -> io::Result<()> {
    // SAFETY: the imports are that library's, and the replacements have the types of their namesakes.
    unsafe { lma_sys::redirect(base, imports, replacement) }
}

pub fn arm(site: Site, nth: u64, lasting: bool) {
    note_armed(site as usize);
    COUNTDOWNS[site as usize].0.store(nth as i64, Relaxed);
    COUNTDOWNS[site as usize].1.store(lasting, Relaxed);
}

pub fn limit(more_bytes: u64) -> io::Result<()> {
    // The lab's heap and this stack grow before the limit is set, or reporting a finding could itself run out of
    // memory.
    drop(std::hint::black_box(Vec::<u8>::with_capacity(256 << 10)));
    grow_stack();
    note_armed(LIMIT_BIT);
    address_limit::set(more_bytes)
}

#[inline(never)]
fn grow_stack() {
    std::hint::black_box(&mut [0u8; 256 << 10]);
}

pub fn recover() -> io::Result<()> {
    for (left, lasting) in &COUNTDOWNS {
        left.store(0, Relaxed);
        lasting.store(false, Relaxed);
    }
    address_limit::lift()
}

/// Is told of each request that the candidate has refused, and says whether the system may be the cause.
pub fn explains_refusal(bytes: u64) -> bool {
    // The lab cannot see a limit take effect, so it counts as having fired when a request is refused under it.
    if address_limit::is_set() {
        note_fired(LIMIT_BIT);
        super::shared().faults_fired.fetch_add(1, Relaxed);
    }
    // An allocator may ask for far more than the request, and not every one asks through its imports.
    let ample = bytes.saturating_mul(2).saturating_add(1 << 30);
    super::ledger::take_refusal() || super::shared().faults_fired.load(Relaxed) > 0 || !address_limit::has_room(ample)
}

fn fails(site: Site) -> bool {
    let counts_down = |site: Site| {
        let (left, lasting) = &COUNTDOWNS[site as usize];
        let left = left.fetch_sub(1, Relaxed) - 1;
        let is_due = left == 0 || left < 0 && lasting.load(Relaxed);
        if is_due {
            note_fired(site as usize);
        }
        is_due
    };
    let fails =
        counts_down(site) | (matches!(site, Site::Mmap | Site::Mremap | Site::Sbrk) && counts_down(Site::Growth));
    if fails {
        super::shared().faults_fired.fetch_add(1, Relaxed);
        // SAFETY: it is this thread's errno. madvise fails with EINVAL on locked pages; EAGAIN would invite a retry.
        unsafe { *libc::__errno_location() = if site == Site::Madvise { libc::EINVAL } else { libc::ENOMEM } };
    }
    fails
}

/// Defines a function that either fails or passes its arguments on to the ledger's.
macro_rules! faulty {
    ($name:ident($($argument:ident: $type:ty),*) -> $result:ty, $fails:expr) => {
        unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            // SAFETY: the arguments are the candidate's own, for this very function.
            if $fails { -1isize as $result } else { unsafe { super::ledger::$name($($argument),*) } }
        }
    };
}

type Address = *mut c_void;

faulty!(mmap(at: Address, size: usize, access: c_int, flags: c_int, file: c_int, offset: i64) -> Address, fails(Site::Mmap));
faulty!(mremap(at: Address, old: usize, size: usize, flags: c_int, to: Address) -> Address, fails(Site::Mremap));
faulty!(munmap(at: Address, size: usize) -> c_int, fails(Site::Munmap));
faulty!(mprotect(at: Address, size: usize, access: c_int) -> c_int, fails(Site::Mprotect));
faulty!(madvise(at: Address, size: usize, advice: c_int) -> c_int, fails(Site::Madvise));
faulty!(sbrk(more: isize) -> Address, more > 0 && fails(Site::Sbrk));
faulty!(syscall(number: c_long, a: c_long, b: c_long, c: c_long, d: c_long, e: c_long, f: c_long) -> c_long, site_of(number).is_some_and(fails));

fn site_of(number: c_long) -> Option<Site> {
    match number {
        libc::SYS_mmap => Some(Site::Mmap),
        libc::SYS_mremap => Some(Site::Mremap),
        libc::SYS_munmap => Some(Site::Munmap),
        libc::SYS_mprotect => Some(Site::Mprotect),
        libc::SYS_madvise => Some(Site::Madvise),
        _ => None,
    }
}
