//! The libraries in this process.

use std::ffi::{CStr, CString, OsStr, c_int, c_void};
use std::io;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::null_mut;

use rustix::mm::{self, MprotectFlags};

use crate::PAGE;
use crate::elf::{self, Import};

/// Its symbols are proved to be its own. Dropping it leaves it open, since its blocks and threads live on.
#[derive(Clone)]
pub struct Library {
    handle: *mut c_void,
    base: usize,
    addresses: Range<usize>,
    path: PathBuf,
    /// The symbols that were found so far.
    pub used: Vec<String>,
}

// SAFETY: any thread may use a handle of the loader's.
unsafe impl Send for Library {}

impl Library {
    /// What is added to the addresses in its file.
    pub fn base(&self) -> usize {
        self.base
    }

    /// `flags` are added to `RTLD_NOW`.
    pub fn open(path: &Path, flags: c_int) -> Result<Self, String> {
        let name = CString::new(path.as_os_str().as_bytes()).map_err(|cause| cause.to_string())?;
        let mut link_map = null_mut::<c_void>();
        // SAFETY: running the library's code is the point, and this process is disposable. dlerror describes the
        // call that has just failed, RTLD_DI_LINKMAP stores one pointer, and a link map starts with the base.
        unsafe {
            let handle = libc::dlopen(name.as_ptr(), libc::RTLD_NOW | flags);
            if handle.is_null() || libc::dlinfo(handle, libc::RTLD_DI_LINKMAP, (&raw mut link_map).cast()) != 0 {
                return Err(CStr::from_ptr(libc::dlerror()).to_string_lossy().into_owned());
            }
            let base = *link_map.cast::<usize>();
            let module = loaded_modules().into_iter().rfind(|module| module.base == base);
            let addresses = module.map_or(0..0, |module| module.addresses);
            Ok(Self { handle, base, addresses, path: path.into(), used: Vec::new() })
        }
    }

    /// Undoes one `open` of this library.
    ///
    /// # Safety
    /// Nothing of it is used once every `open` has been undone.
    pub unsafe fn close(&self) {
        // SAFETY: the caller vouches for that.
        unsafe { libc::dlclose(self.handle) };
    }

    /// # Safety
    /// As for [`Self::symbol`].
    pub unsafe fn required<F: Copy>(&mut self, name: &str) -> Result<F, String> {
        // SAFETY: the caller vouches for the type.
        unsafe { self.symbol(name) }.ok_or_else(|| format!("{} does not define {name} itself", self.path.display()))
    }

    /// `dlsym` falls through to the libraries that this one needs, and so to glibc. This does not.
    ///
    /// # Safety
    /// `F` is the pointer type of the symbol.
    pub unsafe fn symbol<F: Copy>(&mut self, name: &str) -> Option<F> {
        const { assert!(size_of::<F>() == size_of::<*mut c_void>()) };
        let symbol = CString::new(name).ok()?;
        // SAFETY: the handle is open, and the caller vouches for the type.
        unsafe {
            let address = libc::dlsym(self.handle, symbol.as_ptr());
            if !self.addresses.contains(&address.addr()) {
                return None;
            }
            if !self.used.iter().any(|used| used == name) {
                self.used.push(name.into());
            }
            Some(std::mem::transmute_copy(&address))
        }
    }
}

/// A library that is loaded.
pub struct Module {
    pub path: PathBuf,
    pub base: usize,
    pub addresses: Range<usize>,
    /// The calling thread's thread-local data, which is empty until that thread has used it.
    pub thread_locals: Range<usize>,
}

/// The executable comes first.
pub fn loaded_modules() -> Vec<Module> {
    unsafe extern "C" fn add(info: *mut libc::dl_phdr_info, _: usize, modules: *mut c_void) -> c_int {
        // SAFETY: the loader passes a module's name and headers, and the list below.
        unsafe {
            let (base, name) = ((*info).dlpi_addr as usize, CStr::from_ptr((*info).dlpi_name));
            let headers = std::slice::from_raw_parts((*info).dlpi_phdr, (*info).dlpi_phnum.into());
            let segments = headers.iter().filter(|header| header.p_type == libc::PT_LOAD);
            let start = segments.clone().map(|it| it.p_vaddr).min().unwrap_or(0) as usize;
            let end = segments.map(|it| it.p_vaddr + it.p_memsz).max().unwrap_or(0) as usize;
            let path = OsStr::from_bytes(name.to_bytes()).into();
            let locals = (*info).dlpi_tls_data.addr();
            let local_bytes =
                headers.iter().find(|it| it.p_type == libc::PT_TLS && locals != 0).map_or(0, |it| it.p_memsz);
            let thread_locals = locals..locals + local_bytes as usize;
            (*modules.cast::<Vec<Module>>()).push(Module {
                path,
                base,
                addresses: base + start..base + end,
                thread_locals,
            });
        }
        0
    }
    let mut modules = Vec::new();
    // SAFETY: the list outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut modules).cast()) };
    modules
}

/// Points the imports of the library at `base` at other functions, so that nothing else in the process is affected.
///
/// # Safety
/// The imports are that library's, and each replacement has the type of the function with its name.
pub unsafe fn redirect(base: usize, imports: &[Import], replacement: fn(&str) -> Option<*const ()>) -> io::Result<()> {
    for (function, slot) in imports.iter().filter_map(|it| Some((replacement(&it.name)?, base + it.offset))) {
        // SAFETY: a relocation named this word. A thread that calls through it meanwhile gets either function.
        unsafe {
            if (slot as *const *const ()).read() != function {
                mm::mprotect((slot / PAGE * PAGE) as *mut c_void, PAGE, MprotectFlags::READ | MprotectFlags::WRITE)?;
                (slot as *mut *const ()).write(function);
            }
        }
    }
    Ok(())
}

/// Makes every library call these functions in place of the system's, also one that is opened later, from its first
/// constructor on. `LD_PRELOAD` cannot do that under `RTLD_DEEPBIND`. The executable keeps the system's functions.
///
/// # Safety
/// The process has one thread, and each replacement has the type of the function with its name.
pub unsafe fn interpose(replacement: fn(&str) -> Option<*const ()>) -> io::Result<()> {
    for Module { path, base, .. } in &loaded_modules()[1..] {
        let definitions = elf::definitions(path, |name| replacement(name).is_some());
        if definitions.is_empty() {
            // SAFETY: the imports are that library's, and the caller vouches for the types.
            unsafe { redirect(*base, &elf::imports(path, |name| replacement(name).is_some()), replacement)? };
        }
        for (function, definition) in definitions.iter().filter_map(|it| Some((replacement(&it.name)?, it))) {
            let (symbol, mut access) = (base + definition.offset, MprotectFlags::READ | MprotectFlags::WRITE);
            access.set(MprotectFlags::EXEC, definition.is_beside_code);
            // SAFETY: that is the symbol's entry, which the loader reads when it binds a library.
            unsafe {
                mm::mprotect(
                    (symbol / PAGE * PAGE) as *mut c_void,
                    symbol % PAGE + size_of::<libc::Elf64_Sym>(),
                    access,
                )?;
                let symbol = &mut *(symbol as *mut libc::Elf64_Sym);
                symbol.st_value = function.addr().wrapping_sub(*base) as u64;
                // Some are indirect functions, which the loader would call to learn their address.
                symbol.st_info = symbol.st_info & 0xf0 | object::elf::STT_FUNC;
            }
        }
    }
    Ok(())
}
