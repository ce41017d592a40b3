//! Where the contract promises it, a failure sets `errno` to `ENOMEM`, and `free` leaves it alone.

use libc::{EINVAL, ENOMEM};

use super::{Answer, Breach, ERRNO_BEFORE};

#[inline(always)]
pub fn judge(answer: &Answer<'_>) -> Option<Breach> {
    // After an injected fault, errno may hold what the lab's own failure put there.
    let (errno, is_excused) = (answer.errno, answer.has_met_fault && answer.errno != ERRNO_BEFORE);
    let (expected, assertion) = match answer.request {
        _ if answer.block != 0 || answer.contract.sets_errno != Some(true) || is_excused || answer.is_named => {
            return None;
        }
        None if errno == ERRNO_BEFORE => return None,
        None => ("errno as it was before the call", "errno == EDOM"),
        Some(request) if request.size == 0 || answer.function.returns_status() => return None,
        Some(request) if errno == ENOMEM || errno == EINVAL && request.align != 0 => return None,
        Some(request) if request.align != 0 => {
            ("ENOMEM or EINVAL in errno, with null", "address(block) != 0 || errno == ENOMEM || errno == EINVAL")
        }
        Some(_) => ("ENOMEM in errno, with null", "address(block) != 0 || errno == ENOMEM"),
    };
    let seen = match errno {
        ERRNO_BEFORE => "errno was not set".into(),
        _ => std::io::Error::from_raw_os_error(errno).to_string(),
    };
    let expected = format!("{expected}, as POSIX has it (unless the contract has sets_errno = false)");
    Some(Breach { place: Some(answer.call()), expected, seen, assertion: assertion.into() })
}
