//! Finds out from `/proc` whether all of a daemon's threads wait, and in what way.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::Duration;

use crate::ProcessStatus;
use crate::sandbox::Census;

/// A thread that waits.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Waiter {
    pub thread: PathBuf,
    wait: Wait,
    /// Its context switches, which differ if it has run in between.
    switches: u64,
}

/// Every thread, if there was a moment when all of them waited.
pub(super) fn all_waiting(census: &Census) -> Option<Vec<Waiter>> {
    // One pass is not enough: a thread that it reaches late may wake one that it has passed.
    let pass = || census.threads().into_iter().map(Waiter::look_at).collect::<Option<Vec<_>>>();
    pass().filter(|first| !first.is_empty() && pass().as_ref() == Some(first))
}

/// What a thread waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Wait {
    /// Only for time to pass. With the address of the sleep's length, if it has given one in that way.
    Sleep(Option<u64>),
    Other,
}

impl Wait {
    /// `call` is a number and the arguments in hex. `select` and `poll` with no descriptors are sleeps too.
    fn of(call: &str) -> Self {
        let mut words = call.split(' ');
        let Some(Ok(number)) = words.next().map(str::parse) else { return Self::Other };
        let args = words.map_while(|word| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok());
        match (number, &args.collect::<Vec<_>>()[..]) {
            (libc::SYS_nanosleep, &[length, ..]) | (libc::SYS_clock_nanosleep, &[_, 0, length, ..]) => {
                Self::Sleep(Some(length))
            }
            (libc::SYS_clock_nanosleep, _)
            | (libc::SYS_select | libc::SYS_pselect6, [0, ..])
            | (libc::SYS_poll | libc::SYS_ppoll, [_, 0, ..]) => Self::Sleep(None),
            _ => Self::Other,
        }
    }
}

impl Waiter {
    /// Whether it waits for nothing but time to pass.
    pub(super) fn sleeps(&self) -> bool {
        self.wait != Wait::Other
    }

    /// Whether it is known to sleep for longer than `span`.
    pub(super) fn outsleeps(&self, span: Duration) -> bool {
        let mut seconds = [0; 8];
        let mut read = |at| fs::File::open(self.thread.join("mem"))?.read_exact_at(&mut seconds, at);
        matches!(self.wait, Wait::Sleep(Some(at)) if read(at).is_ok())
            && u64::from_ne_bytes(seconds) > span.as_secs()
    }

    fn look_at(thread: PathBuf) -> Option<Self> {
        // A thread that is preempted on its way to sleep has the state S too, but here it shows as running.
        // A process that is not dumpable has closed this file.
        let call = fs::read_to_string(thread.join("syscall")).unwrap_or_default();
        if call.starts_with("running") {
            return None;
        }
        let status = ProcessStatus::read(&thread);
        let waits = match status.word("State")? {
            "S" => true,
            // A process that has ended wakes its parent only once the tracer has let go of it.
            "Z" => status.number("TracerPid")? == 0 || status.number("Threads")? > 1,
            _ => false,
        };
        waits.then_some(Self {
            wait: Wait::of(&call),
            switches: status.number("voluntary_ctxt_switches")?
                + status.number("nonvoluntary_ctxt_switches")?,
            thread,
        })
    }
}
