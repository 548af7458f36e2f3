//! Decides whether a system call has really gone past a guarded block.

use std::fs;

use libc::user_regs_struct;
use nix::unistd::Pid;
use ptfuzz_abi::buffers::Overrun;

use crate::ProcessStatus;

/// For a call that receives, as it returns. Asking for too much is no error while too little comes.
pub(super) fn has_received_too_much(pid: Pid, overrun: Overrun, registers: &user_regs_struct) -> bool {
    match u64::try_from(registers.rax as i64) {
        Ok(received) => {
            received > overrun.fitting || received == overrun.fitting && file_has_more(pid, registers)
        }
        Err(_) => registers.rax as i64 == -i64::from(libc::EFAULT),
    }
}

/// A file gives the bytes that fit, where a pipe or a socket fails.
fn file_has_more(pid: Pid, registers: &user_regs_struct) -> bool {
    let fd = registers.rdi as i32;
    let position = match registers.orig_rax as i64 {
        libc::SYS_pread64 | libc::SYS_preadv => registers.r10.checked_add(registers.rax),
        _ => fs::read_to_string(format!("/proc/{pid}/fdinfo/{fd}"))
            .ok()
            .and_then(|it| ProcessStatus(it).number("pos")),
    };
    let file = fs::metadata(format!("/proc/{pid}/fd/{fd}")).ok().filter(fs::Metadata::is_file);
    file.zip(position).is_some_and(|(file, position)| position < file.len())
}
