//! Tells from a program's file whether the hook can see its calls.

use std::ffi::OsStr;
use std::fs::{File, Metadata};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use foldhash::HashMap;
use lmatrace::GapCause;
use object::read::elf::{Dyn, FileHeader, ProgramHeader, SectionHeader, Sym};
use object::{LittleEndian as LE, ReadCache, elf};
use procfs::process::{MMPermissions, MMapPath, Process};
use rustix::fs::StatVfsMountFlags;
use rustix::process::{getgid, getuid};

use crate::built_in::{self, BuiltIn};
use crate::plan::{FileId, PLANS_OFFSET};

/// The kernel's limits on `#!` lines.
const SCRIPT_LINE_BYTES: u64 = 256;
const SCRIPT_DEPTH: usize = 5;

/// These insist on being loaded first, and bring their own allocator.
const SANITIZER_RUNTIMES: [&[u8]; 5] = [b"libasan.", b"libtsan.", b"liblsan.", b"libhwasan.", b"libclang_rt.asan"];
/// Clang links those runtimes into the program, which then exports one of these.
const SANITIZER_ENTRIES: [&[u8]; 5] =
    [b"__asan_init", b"__tsan_init", b"__msan_init", b"__lsan_init", b"__hwasan_init"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    Static,
    Privileged,
    Foreign,
    Sanitizer,
    /// It has an allocator of its own, whose calls are seen if the hook carries out the plan.
    BuiltIn,
    /// The same, but some of those calls stay out of sight.
    PartlyHidden,
}

impl Obstacle {
    pub fn cause(self) -> GapCause {
        match self {
            Obstacle::Static => GapCause::Static,
            Obstacle::Privileged => GapCause::Privileged,
            Obstacle::Foreign => GapCause::Foreign,
            Obstacle::Sanitizer | Obstacle::BuiltIn | Obstacle::PartlyHidden => GapCause::BuiltInAllocator,
        }
    }

    /// The cause, if there is no point in recording such a program.
    pub fn refusal(self) -> Option<GapCause> {
        (!self.tolerates_hook()).then(|| self.cause())
    }

    /// Whether the hook starts in the program and does no harm there.
    pub fn tolerates_hook(self) -> bool {
        matches!(self, Obstacle::BuiltIn | Obstacle::PartlyHidden)
    }
}

/// Remembers its answers, since a build runs the same few programs again and again.
pub struct Inspector {
    known: HashMap<FileId, Option<Obstacle>>,
    /// For each file that was loaded beside an executable, whether it has an allocator that cannot be seen.
    loaded: HashMap<FileId, bool>,
    /// The file in which the hook looks for its program's plan, and the end of the plans in it.
    plans: (Arc<File>, u64),
}

impl Inspector {
    pub fn new(hook: Arc<File>) -> Self {
        Self { known: HashMap::default(), loaded: HashMap::default(), plans: (hook, PLANS_OFFSET) }
    }

    /// `None` also for a file that cannot be read or run.
    pub fn obstacle(&mut self, path: &Path) -> Option<Obstacle> {
        let mut path = path.to_owned();
        for _ in 0..SCRIPT_DEPTH {
            // Opening a pipe would block.
            let metadata = path.metadata().ok().filter(|it| it.is_file() && it.mode() & 0o111 != 0)?;
            let key = file_id(&metadata);
            if let Some(&known) = self.known.get(&key) {
                return known;
            }
            match interpreter_of_script(&path) {
                Some(interpreter) => path = interpreter,
                None => {
                    let obstacle = self.obstacle_in_binary(&path, &metadata);
                    return *self.known.entry(key).or_insert(obstacle);
                }
            }
        }
        None
    }

    /// Whether a process has an allocator that no plan covers: in a library, or in a program that `ld.so` was asked to run.
    /// Given a `library`, by the absolute path that the process knows, it looks only there.
    pub fn has_unseen_allocator(&mut self, pid: i32, library: Option<PathBuf>) -> bool {
        let process = PathBuf::from(format!("/proc/{pid}"));
        let all = || {
            let maps = Process::new(pid).ok().and_then(|it| lma_sys::mappings(&it)).into_iter().flatten();
            let code = maps.filter(|it| it.perms.contains(MMPermissions::EXECUTE));
            code.filter_map(|it| if let MMapPath::Path(path) = it.pathname { Some(path) } else { None }).collect()
        };
        let files: Vec<_> = library.map_or_else(all, |library| vec![library]);
        let Ok(executable) = process.join("exe").metadata() else { return false };
        files.into_iter().any(|path| {
            let path = process.join("root").join(path.strip_prefix("/").unwrap_or(&path));
            let key = path.metadata().ok().filter(Metadata::is_file).map(|it| file_id(&it));
            let inspect = || File::open(&path).is_ok_and(|it| built_in::is_unseen(&path, &ReadCache::new(it)));
            key.is_some_and(|key| key != file_id(&executable) && *self.loaded.entry(key).or_insert_with(inspect))
        })
    }

    fn obstacle_in_binary(&mut self, path: &Path, metadata: &Metadata) -> Option<Obstacle> {
        if gains_privileges(path, metadata) {
            return Some(Obstacle::Privileged);
        }
        let (obstacle, built_in) = inspect_code(path);
        let (file, end) = &mut self.plans;
        // A plan that cannot be written is not carried out, which leaves a gap.
        if let Some(BuiltIn { plan, .. }) = built_in.filter(|it| file.write_all_at(&it.plan, *end).is_ok()) {
            *end += plan.len() as u64;
        }
        obstacle
    }
}

fn file_id(metadata: &Metadata) -> FileId {
    [metadata.dev(), metadata.ino(), metadata.ctime() as u64, metadata.ctime_nsec() as u64]
}

fn interpreter_of_script(path: &Path) -> Option<PathBuf> {
    let mut start = Vec::new();
    File::open(path).ok()?.take(SCRIPT_LINE_BYTES).read_to_end(&mut start).ok()?;
    let line = start.strip_prefix(b"#!")?.split(|&byte| byte == b'\n').next()?;
    Some(OsStr::from_bytes(line.split(|byte| b" \t".contains(byte)).find(|word| !word.is_empty())?).into())
}

/// Finds the obstacles that also matter for attaching, which are all but `Privileged`, and any built-in allocator.
pub fn inspect_code(path: &Path) -> (Option<Obstacle>, Option<BuiltIn>) {
    let Ok((metadata, file)) = File::open(path).and_then(|it| Ok((it.metadata()?, it))) else { return (None, None) };
    let data = &ReadCache::new(file);
    if let Some(obstacle) = obstacle_to_hook(data) {
        return (Some(obstacle), None);
    }
    let built_in = built_in::find(path, data, file_id(&metadata));
    (built_in.as_ref().map(|it| if it.is_partial { Obstacle::PartlyHidden } else { Obstacle::BuiltIn }), built_in)
}

fn obstacle_to_hook(data: &ReadCache<File>) -> Option<Obstacle> {
    let header = match (object::FileKind::parse(data).ok()?, elf::FileHeader64::<LE>::parse(data)) {
        (_, Ok(header)) if header.is_little_endian() && header.e_machine(LE) == elf::EM_X86_64 => header,
        _ => return Some(Obstacle::Foreign),
    };

    let segments = header.program_headers(LE, data).ok()?;
    let tags = segments.iter().find_map(|it| it.dynamic(LE, data).ok()?).unwrap_or_default();
    match segments.iter().find_map(|it| it.interpreter(LE, data).ok()?) {
        // The dynamic linker, run as a program, has a library's name. A static position-independent program has none.
        None if tags.iter().any(|tag| tag.tag32(LE) == Some(elf::DT_SONAME)) => return None,
        None => return Some(Obstacle::Static),
        Some(linker) if linker.windows(4).any(|it| it == b"musl") => return Some(Obstacle::Foreign),
        Some(_) => {}
    }

    let sections = header.sections(LE, data).ok()?;
    // Reading a string table whole is much quicker than reading each string.
    let strings = |section| sections.section(section).ok()?.data(LE, data).ok();
    let string_at = |table, offset: u64| <[u8]>::get(table, offset as usize..)?.split(|&byte| byte == 0).next();
    let defines = |kind, names: &[&[u8]]| {
        let symbols = sections.symbols(LE, data, kind).ok().filter(|symbols| !symbols.is_empty())?;
        let table = strings(symbols.string_section())?;
        let functions = symbols.iter().filter(|it| it.st_type() == elf::STT_FUNC && !it.is_undefined(LE));
        functions.filter_map(|it| string_at(table, it.st_name(LE).into())).find(|name| names.contains(name))
    };
    let needs_sanitizer = || {
        let table = strings(sections.dynamic(LE, data).ok()??.1)?;
        let needed = tags.iter().filter(|tag| tag.tag32(LE) == Some(elf::DT_NEEDED));
        let mut libraries = needed.filter_map(|tag| string_at(table, tag.d_val(LE)));
        libraries.find(|library| SANITIZER_RUNTIMES.iter().any(|runtime| library.starts_with(runtime)))
    };

    (needs_sanitizer().is_some() || defines(elf::SHT_DYNSYM, &SANITIZER_ENTRIES).is_some())
        .then_some(Obstacle::Sanitizer)
}

/// Whether the kernel will start it in secure mode, in which the dynamic linker ignores the hook.
fn gains_privileges(path: &Path, metadata: &Metadata) -> bool {
    const SET_USER: u32 = 0o4000;
    const SET_GROUP: u32 = 0o2010;
    let changes_user = metadata.mode() & SET_USER != 0 && metadata.uid() != getuid().as_raw();
    let changes_group = metadata.mode() & SET_GROUP == SET_GROUP && metadata.gid() != getgid().as_raw();
    let has_capabilities =
        || !getuid().is_root() && rustix::fs::getxattr(path, "security.capability", &mut [0u8; 64]).is_ok();
    let is_honoured = || rustix::fs::statvfs(path).is_ok_and(|mount| !mount.f_flag.contains(StatVfsMountFlags::NOSUID));
    (changes_user || changes_group || has_capabilities()) && is_honoured()
}
