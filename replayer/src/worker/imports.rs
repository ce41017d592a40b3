//! Points the candidate's own imports at the lab's functions, so that nothing else in the process is affected.

use std::ffi::c_void;
use std::io;

use rustix::mm::{self, MprotectFlags};

use crate::candidate::Import;
use crate::mapping::PAGE;

/// The lab's function of the same type as one of the C library, if it has one.
pub type Replacement = fn(&str) -> Option<*const ()>;

pub fn can_redirect(name: &str) -> bool {
    [super::faults::replacement, super::clock::replacement].iter().any(|replacement| replacement(name).is_some())
}

/// `base` is where the library with these imports is loaded.
pub fn redirect(base: usize, imports: &[Import], replacement: Replacement) -> io::Result<()> {
    for (function, slot) in imports.iter().filter_map(|import| Some((replacement(&import.name)?, base + import.offset)))
    {
        // SAFETY: a relocation named this word of the library as the address of that function, whose type the
        // replacement has. A thread that calls through it meanwhile gets either function.
        unsafe {
            mm::mprotect((slot / PAGE * PAGE) as *mut c_void, PAGE, MprotectFlags::READ | MprotectFlags::WRITE)?;
            (slot as *mut *const ()).write(function);
        }
    }
    Ok(())
}
