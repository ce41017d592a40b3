//! Tells from a thread's stack whether it may call the dynamic linker, which allocates and takes locks.

use std::cell::OnceCell;

use gimli::{BaseAddresses, CfaRule, EhFrame, EhFrameHdr, LittleEndian, RegisterRule, UnwindContext, UnwindSection};
use gimli::{Register, X86_64};
use libc::user_regs_struct;
use object::elf::PT_GNU_EH_FRAME;

use super::elf::Module;
use super::target::Memory;

const MOST_FRAMES: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Program,
    /// glibc or the hook. Their functions cannot be told apart.
    System,
    /// The dynamic linker or an allocator.
    Busy,
}

/// A module with its unwind tables, which are read when they are first needed.
pub struct Code {
    pub module: Module,
    pub role: Role,
    tables: OnceCell<Option<Tables>>,
}

struct Tables {
    bases: BaseAddresses,
    index: Vec<u8>,
    frames: Vec<u8>,
}

/// The registers from which a caller's can be found.
#[derive(Clone, Copy)]
struct Frame {
    /// Within the instruction that it is at.
    pc: u64,
    sp: u64,
    bp: u64,
    /// Stack realignment in glibc's assembly uses this one.
    bx: u64,
}

/// `is_asleep` says that the thread was blocked in a system call that no allocator makes under a lock.
pub fn is_safe(registers: &user_regs_struct, is_asleep: bool, code: &[Code], memory: &Memory) -> bool {
    let top =
        Frame { pc: registers.rip - u64::from(is_asleep), sp: registers.rsp, bp: registers.rbp, bx: registers.rbx };
    roles(top, code, memory).is_some_and(|roles| are_safe(roles, is_asleep))
}

/// glibc may have started the thread and may be where it sleeps. Anywhere else it may hold a lock.
fn are_safe(mut roles: Vec<Role>, is_asleep: bool) -> bool {
    roles.dedup();
    let callers = roles.strip_prefix(&[Role::System]).filter(|_| is_asleep).unwrap_or(&roles);
    // Only the first thread has the program's entry point beneath glibc.
    matches!(callers, [] | [Role::Program, Role::System] | [Role::Program, Role::System, Role::Program])
}

/// From the top of the stack. `None` unless it unwinds to the very start, which it does not from a signal handler.
fn roles(mut frame: Frame, code: &[Code], memory: &Memory) -> Option<Vec<Role>> {
    let mut roles = Vec::new();
    while roles.len() < MOST_FRAMES {
        let owner = code.iter().find(|it| it.module.segment_at(frame.pc).is_some())?;
        roles.push(owner.role);
        match owner.tables(memory)?.caller(frame, memory)? {
            Some(caller) => frame = caller,
            None => return Some(roles),
        }
    }
    None
}

impl Code {
    pub fn new(module: Module, role: Role) -> Self {
        Self { module, role, tables: OnceCell::new() }
    }

    fn tables(&self, memory: &Memory) -> Option<&Tables> {
        let read = || {
            let range = self.module.segments(PT_GNU_EH_FRAME, 0).next()?;
            let index = memory.bytes(range.start, range.size_hint().0).ok()?;
            let bases = BaseAddresses::default().set_eh_frame_hdr(range.start);
            let start = EhFrameHdr::new(&index, LittleEndian).parse(&bases, 8).ok()?.eh_frame_ptr().direct().ok()?;
            let frames = memory.bytes(start, (self.module.segment_at(start)?.end - start) as usize).ok()?;
            Some(Tables { bases: bases.set_eh_frame(start), index, frames })
        };
        self.tables.get_or_init(read).as_ref()
    }
}

impl Tables {
    /// `None` if it is unknown, and `Some(None)` if there is none.
    fn caller(&self, frame: Frame, memory: &Memory) -> Option<Option<Frame>> {
        let index = EhFrameHdr::new(&self.index, LittleEndian).parse(&self.bases, 8).ok()?;
        let (frames, mut context) = (EhFrame::new(&self.frames, LittleEndian), UnwindContext::new());
        let entry = index.table()?.fde_for_address(&frames, &self.bases, frame.pc, EhFrame::cie_from_offset).ok()?;
        let row = entry.unwind_info_for_address(&frames, &self.bases, &mut context, frame.pc).ok()?;
        let base = match *row.cfa() {
            _ if entry.is_signal_trampoline() => return None,
            CfaRule::RegisterAndOffset { register: X86_64::RSP, offset } => frame.sp.wrapping_add_signed(offset),
            CfaRule::RegisterAndOffset { register: X86_64::RBP, offset } => frame.bp.wrapping_add_signed(offset),
            CfaRule::RegisterAndOffset { register: X86_64::RBX, offset } => frame.bx.wrapping_add_signed(offset),
            // GCC's rule for a function that realigns its stack: the word at an offset from the frame pointer.
            CfaRule::Expression(rule) => memory.word(from_frame_pointer(rule, &frames, frame, true)?).ok()?,
            CfaRule::RegisterAndOffset { .. } => return None,
        };
        let saved = |register: Register, current| match row.register(register) {
            Some(RegisterRule::Offset(offset)) => memory.word(base.wrapping_add_signed(offset)).ok(),
            Some(RegisterRule::Expression(rule)) => memory.word(from_frame_pointer(rule, &frames, frame, false)?).ok(),
            None | Some(RegisterRule::SameValue) => current,
            _ => None,
        };
        if matches!(row.register(X86_64::RA), None | Some(RegisterRule::Undefined)) {
            return Some(None);
        }
        let (bp, bx) = (saved(X86_64::RBP, Some(frame.bp))?, saved(X86_64::RBX, Some(frame.bx))?);
        Some(Some(Frame { pc: saved(X86_64::RA, None)?.wrapping_sub(1), sp: base, bp, bx }))
    }
}

/// The address in an expression that is an offset from the frame pointer, followed by a load if `is_loaded`.
fn from_frame_pointer(
    rule: gimli::UnwindExpression<usize>,
    frames: &EhFrame<gimli::EndianSlice<LittleEndian>>,
    frame: Frame,
    is_loaded: bool,
) -> Option<u64> {
    use gimli::Reader;

    let mut bytes = rule.get(frames).ok()?.0;
    let (operation, offset) = (bytes.read_u8().ok()?, bytes.read_sleb128().ok()?);
    let rest: &[u8] = if is_loaded { &[gimli::DW_OP_deref.0] } else { &[] };
    (operation == gimli::DW_OP_breg6.0 && bytes.slice() == rest).then(|| frame.bp.wrapping_add_signed(offset))
}

#[cfg(test)]
mod tests {
    use super::Role::*;
    use super::are_safe;

    #[test]
    fn a_thread_is_safe_only_in_its_own_code_or_asleep_beneath_it() {
        assert!(are_safe(vec![Program, Program, System, System, Program], false));
        assert!(are_safe(vec![System, System, Program, System], true));
        assert!(!are_safe(vec![System, Program, System], false), "it may be in malloc");
        assert!(!are_safe(vec![System, System], false));
        assert!(!are_safe(vec![System, Busy, Program, System], true));
        assert!(!are_safe(vec![Program, System, Program, System], false), "it may be in a fork handler");
    }
}
