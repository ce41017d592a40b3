//! A status code is one that the interface defines, and agrees with the call and its result.

use libc::{EINVAL, ENOMEM, EOVERFLOW};
use lma_candidate::{Does, Returns, Role};

use super::{ADDRESS_SPACE, Answer, Breach, OUT_BEFORE};

#[inline(always)]
pub fn judge(answer: &Answer<'_>) -> Option<Breach> {
    // A resize in place may fail for any reason, and stores no block.
    if answer.function.returns_status() && answer.function.does != Does::Resize { judge_status(answer) } else { None }
}

fn judge_status(answer: &Answer<'_>) -> Option<Breach> {
    let Answer { status, out, .. } = *answer;
    let is_port = answer.function.returns == Some(Returns::PortStatus);
    let breach = |expected: String, seen: String, assertion: String| {
        let place = answer.request.filter(|request| !is_port && request.role == Role::PosixMemalign);
        Some(Breach { place: place.map(|_| "posix_memalign"), expected, seen, assertion })
    };
    let allowed: &[i32] = match answer.request {
        // A free may pass on the failure of an munmap that the lab has injected.
        None if !answer.had_block || answer.has_met_fault => return None,
        None => &[0],
        Some(_) if is_port => &[0, ENOMEM, EINVAL, EOVERFLOW],
        Some(request)
            if request.role == Role::PosixMemalign && (request.align < 8 || !request.align.is_power_of_two()) =>
        {
            if request.size < ADDRESS_SPACE {
                &[EINVAL]
            } else {
                &[EINVAL, ENOMEM]
            }
        }
        // Allocators with a largest alignment commonly call a larger one invalid.
        Some(request) if request.align > 4096 => &[0, ENOMEM, EINVAL],
        Some(_) => &[0, ENOMEM],
    };
    if !allowed.contains(&status) {
        let each = |before: &str| allowed.iter().map(|code| format!("{before}{code}")).collect::<Vec<_>>();
        return breach(
            format!("the status {}", each("").join(" or ")),
            status.to_string(),
            each("status == ").join(" || "),
        );
    }
    // Null from a port's realloc would say that the old block is still live, so even size 0 needs a block.
    let needs_block = answer.request?.size > 0 || answer.had_block;
    if status == 0 && (out == OUT_BEFORE || out == 0 && needs_block) {
        let assertion = format!("status != 0 || (address(out) + 1 > {})", u8::from(needs_block));
        return breach("a block with the status 0".into(), "none was stored".into(), assertion);
    }
    if status != 0 && out != 0 && (is_port || out != OUT_BEFORE) {
        let (expected, most) = if is_port { ("stores null", "== 1") } else { ("stores null or nothing", "<= 1") };
        let seen = if out == OUT_BEFORE { "nothing was stored".into() } else { format!("{out:#x}") };
        return breach(format!("a failure {expected}"), seen, format!("status == 0 || address(out) + 1 {most}"));
    }
    None
}
