//! Starts the untouched binary in the sandbox for a debugger, which attaches from outside.

use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::AsFd;
use std::thread;
use std::time::Duration;

use linux_raw_sys::general::*;
use nix::sys::ptrace;
use nix::sys::signal::{Signal, kill};

use super::Native;
use super::daemon::Conversation;
use crate::sandbox::seccomp::{Action, Filter};
use crate::sandbox::tracee::make_call;
use crate::{Error, Instance, Launch};

/// Longer lines of output are passed on in pieces.
const MAX_LINE_LEN: u64 = 1 << 16;
/// A person at a prompt takes their time.
const PATIENCE: Duration = Duration::from_secs(1 << 24);

/// No tracer of ours answers these, and a program that drops its privileges must not fail at that.
fn filter() -> Filter {
    let mut filter = Filter::new(Action::Allow);
    filter.always(&[__NR_setuid, __NR_setreuid, __NR_setresuid, __NR_capset], Action::Pretend);
    filter.always(&[__NR_setgid, __NR_setregid, __NR_setresgid, __NR_setgroups], Action::Pretend);
    filter.always(&[__NR_chown, __NR_fchown, __NR_lchown, __NR_fchownat], Action::Pretend);
    filter
}

impl Native {
    /// Calls `attach` with the id of a process that has been stopped before its first instruction, and ends the
    /// target when that returns. `show` gets each line of its stdout and stderr, and then a daemon's replies.
    pub fn debug<T>(
        &self,
        input: &[u8],
        attach: impl FnOnce(i32) -> T,
        show: impl Fn(&[u8]) + Sync,
    ) -> Result<T, Error> {
        let (reader, writer) = io::pipe().map_err(Error::setup("create a pipe"))?;
        let output = Some(writer.as_fd());
        let launch = Launch { stdout: output, stderr: output, steady: true, ..Launch::default() };
        let instance = self.start(input, &launch, filter())?;
        drop(writer);
        let pid = instance.pid();
        // Under Yama only an ancestor could attach. Without Yama this fails, and is not needed.
        let _ = make_call(
            pid,
            libc::SYS_prctl,
            [libc::PR_SET_PTRACER as u64, std::process::id().into(), 0, 0, 0, 0],
        );
        kill(pid, Signal::SIGSTOP)
            .and_then(|()| ptrace::detach(pid, None))
            .map_err(|errno| Error::Ptrace(errno.into()))?;
        thread::scope(|scope| {
            // Dropping it closes the pipe, which the scope waits for.
            let mut instance = instance;
            scope.spawn(|| {
                let (mut reader, mut line) = (BufReader::new(reader), Vec::new());
                while reader.by_ref().take(MAX_LINE_LEN).read_until(b'\n', &mut line).is_ok_and(|len| len > 0)
                {
                    show(&std::mem::take(&mut line));
                }
            });
            let Some(listen) = self.sandbox.listen() else { return Ok(attach(pid.as_raw())) };
            let conversation = Conversation { listen, input, limit: PATIENCE, observers: &self.observers };
            let follow = |instance: &Instance| {
                let result = attach(pid.as_raw());
                instance.kill_switch().pull();
                Ok(result)
            };
            let (result, talk) = conversation.hold(&mut instance, follow)?;
            show(&talk.replies.unwrap_or_default());
            Ok(result)
        })
    }
}
