//! Futexes between the agent's threads.

use linux_raw_sys::errno::{EAGAIN, ENOSYS, ETIMEDOUT};
use linux_raw_sys::general::*;

use crate::Agent;
use crate::calls::Call;
use crate::machine::kernel::{Reply, error};
use crate::machine::user::{self, NANOS};

impl Agent {
    pub fn futex(&mut self, call: &Call) -> Reply {
        let [address, operation, value, timeout, second, bits] = call.args;
        let (operation, value, bits) = (operation as u32, value as u32, bits as u32);
        match operation & !(FUTEX_PRIVATE_FLAG | FUTEX_CLOCK_REALTIME) {
            FUTEX_WAIT => self.futex_wait(call, u32::MAX, user::read_time(timeout, NANOS)?),
            FUTEX_WAIT_BITSET => {
                let clock =
                    if operation & FUTEX_CLOCK_REALTIME != 0 { CLOCK_REALTIME } else { CLOCK_MONOTONIC };
                let now = self.process.steady.peek(clock as i32);
                self.futex_wait(
                    call,
                    bits,
                    user::read_time(timeout, NANOS)?.map(|end| end.saturating_sub(now)),
                )
            }
            FUTEX_WAKE => Ok(self.wake_futex(address, u32::MAX, value)),
            FUTEX_WAKE_BITSET => Ok(self.wake_futex(address, bits, value)),
            FUTEX_CMP_REQUEUE if user::read::<u32>(address)? != bits => error(EAGAIN),
            // Waiters must bear a spurious wake-up, so those that would be moved are woken too.
            FUTEX_REQUEUE | FUTEX_CMP_REQUEUE => Ok(self.wake_futex(address, u32::MAX, u32::MAX)),
            FUTEX_WAKE_OP => {
                let nobody = Call { args: [address, operation.into(), 0, 0, second, bits.into()], ..*call };
                user::touch(second, 4);
                nobody.forward()?;
                Ok(self.wake_futex(address, u32::MAX, value) + self.wake_futex(second, u32::MAX, u32::MAX))
            }
            // Priority inheritance, which libc probes for and does without.
            _ => error(ENOSYS),
        }
    }

    fn futex_wait(&mut self, call: &Call, bits: u32, timeout: Option<core::time::Duration>) -> Reply {
        let [address, operation, expected, ..] = call.args;
        let shared = operation as u32 & FUTEX_PRIVATE_FLAG == 0;
        let unchanged = user::read::<u32>(address)? == expected as u32;
        let wait = self.wait();
        // Another process cannot wake this thread, so a change of the word stands in for that.
        if wait.woken || wait.futex.is_some() && shared && !unchanged {
            return Ok(0);
        }
        if wait.futex.is_none() && !unchanged {
            return error(EAGAIN);
        }
        (wait.futex, wait.on_others) = (Some((address, bits)), shared);
        self.block_for(timeout).and_then(|_| error(ETIMEDOUT))
    }

    /// Wakes up to `most` threads, and returns how many.
    pub fn wake_futex(&mut self, address: u64, bits: u32, most: u32) -> u64 {
        let waits = self.threads.all().iter_mut().filter_map(|thread| thread.call.as_mut());
        let sleepers = waits.filter(|wait| {
            !wait.woken && wait.futex.is_some_and(|(at, own)| at == address && own & bits != 0)
        });
        let mut woken = 0;
        for wait in sleepers.take(most.max(1) as usize) {
            wait.woken = true;
            woken += 1;
        }
        woken
    }
}
