//! The processes that outlive a run's main process.
//!
//! A program that puts itself in the background does its work in one of them, so they may go on until they
//! have nothing to do.

use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::*;
use ptfuzz_abi::mailbox::End;

use crate::machine::fixed::mailbox;
use crate::machine::kernel::Stop;
use crate::server::note_child_death;
use crate::{Agent, Role};

/// How often a leftover may find itself waiting. A wait with an end in sight counts for less, so that a sleep
/// or two pass.
const PATIENCE: u32 = 256;
const ENDLESS_WAIT: u32 = 16;

/// In the server: waits for its children until the time is up, and then kills them. It inherits theirs.
pub fn end_leftovers(worker: i32) {
    let mailbox = mailbox();
    mailbox.main_has_ended.store(1, Relaxed);
    loop {
        let time_is_up = mailbox.stop.load(Relaxed) != 0;
        if time_is_up {
            let _ = syscall!(__NR_kill, -worker, SIGKILL);
            kill_children();
        }
        let mut status = 0_i32;
        if let Err(Stop::Errno(_)) = syscall!(__NR_wait4, -1, &mut status, __WALL) {
            break;
        }
        // It may have had no agent to report it.
        if let End::Signalled(signal) = End::from_wait_status(status) {
            note_child_death(signal.into());
        }
    }
}

fn kill_children() {
    let Ok(file) = syscall!(__NR_open, c"/proc/thread-self/children", O_RDONLY) else { return };
    let mut list = [0_u8; 4096];
    let len = syscall!(__NR_read, file, &mut list, size_of_val(&list)).unwrap_or(0) as usize;
    let _ = syscall!(__NR_close, file);
    // Each id ends in a space, so one that the buffer cut short is passed over.
    let ids = list[..len].split_inclusive(|&byte| byte == b' ').filter_map(|id| id.strip_suffix(b" "));
    for child in ids.filter_map(|id| str::from_utf8(id).ok()?.parse::<i32>().ok()).filter(|&id| id > 1) {
        let _ = syscall!(__NR_kill, -child, SIGKILL);
        let _ = syscall!(__NR_kill, child, SIGKILL);
    }
}

impl Agent {
    /// Notes that no thread can go on, and ends this process if it is a leftover that has waited enough.
    pub(super) fn end_if_left_idle(&mut self, has_deadline: bool) {
        if self.role == Role::Child && mailbox().main_has_ended.load(Relaxed) != 0 {
            self.threads.idle_as_leftover += if has_deadline { 1 } else { ENDLESS_WAIT };
            if self.threads.idle_as_leftover > PATIENCE {
                self.end_process(End::Stopped);
            }
        }
    }
}
