//! Who answers which system call.

use linux_raw_sys::errno::{ENOSYS, EPERM};
use linux_raw_sys::general::*;
use linux_raw_sys::prctl::*;
use ptfuzz_abi::buffers::Overrun;
use ptfuzz_abi::context::Registers;
use ptfuzz_abi::context::reg::{R8, R9, R10, RAX, RDI, RDX, RSI};
use ptfuzz_abi::crash::STDERR;
use ptfuzz_abi::mailbox::End;
use ptfuzz_abi::obstacle::CallName;

use crate::machine::fixed::registers;
use crate::machine::kernel::{self, Reply, Stop, error, reply};
use crate::machine::user::{self, MICROS, NANOS, User};
use crate::passthrough::Use::{Fd, Out, Plain};
use crate::passthrough::Yields;
use crate::{Agent, memory};

/// A system call as the target made it.
#[derive(Clone, Copy)]
pub struct Call {
    pub number: u32,
    pub args: [u64; 6],
}

impl From<&Registers> for Call {
    fn from(registers: &Registers) -> Self {
        let args = [RDI, RSI, RDX, R10, R8, R9].map(|reg| registers.general[reg]);
        Self { number: registers.general[RAX] as u32, args }
    }
}

impl Call {
    /// The one that the running thread is making.
    pub fn current() -> Self {
        Self::from(&*registers())
    }

    pub fn name(&self) -> CallName {
        let operation = match self.number {
            __NR_prctl | __NR_arch_prctl => self.args[0],
            __NR_ioctl | __NR_fcntl => self.args[1],
            _ => 0,
        };
        CallName { number: self.number.try_into().unwrap_or(u16::MAX), operation: operation as u32 }
    }

    /// Hands it to the kernel as it is.
    pub fn forward(&self) -> Reply {
        kernel::call(self.number, &self.args)
    }

    /// Hands it to the kernel with one argument changed.
    pub fn forward_with(mut self, index: usize, value: u64) -> Reply {
        self.args[index] = value;
        self.forward()
    }
}

impl Agent {
    pub fn system_call(&mut self, call: &Call) -> Reply {
        if call.number == __NR_write && call.args[0] as u32 == STDERR {
            self.process.last_words.note_write(&mut User, call.args[1], call.args[2]);
        }
        // Whether a call that receives would get that far is left to the native run.
        if self.settings.is_guarded
            && !self.role.is_before_snapshot()
            && Overrun::of(call.number, &call.args, &mut User).is_some()
        {
            self.end_process(End::Signalled(SIGSEGV as u8));
            return Err(Stop::Replaced);
        }
        let served = self.serve_input(call).or_else(|| self.swallow_output(call));
        if let Some(reply) = served.or_else(|| self.serve_status(call)) {
            return reply;
        }
        let [a, b, c, d, ..] = call.args;
        match call.number {
            __NR_open => self.open(call, AT_FDCWD, a, b as u32),
            __NR_openat => self.open(call, a as i32, b, c as u32),
            __NR_creat => self.open(call, AT_FDCWD, a, O_CREAT | O_WRONLY | O_TRUNC),
            __NR_openat2 => self.open(call, a as i32, b, user::read(c)?),
            __NR_close => self.close(a as i32),
            __NR_close_range => self.close_range(a as u32, b as u32, c as u32),
            __NR_dup => self.duplicate(call, None),
            __NR_dup2 | __NR_dup3 => self.duplicate(call, Some(b as i32)),
            __NR_fcntl => self.fcntl(call),
            __NR_ioctl => self.ioctl(call),
            __NR_read | __NR_pread64 if self.process.descriptors.random.contains(a as i32) => {
                self.modelled(&Call { number: __NR_getrandom, args: [b, c, 0, 0, 0, 0] })
            }
            __NR_write | __NR_writev | __NR_sendto | __NR_sendmsg | __NR_sendfile => {
                self.write_in_pieces(call).unwrap_or_else(|| self.pass_by_table(call))
            }

            __NR_brk => self.brk(call),
            __NR_mmap => self.mmap(call),
            __NR_munmap => self.unmap(call),
            __NR_mprotect => self.mprotect(call),
            __NR_mremap => memory::mremap(call),
            __NR_madvise => memory::madvise(call),

            __NR_rt_sigaction => self.sigaction(a as u32, b, c, d),
            __NR_rt_sigprocmask => self.sigprocmask(a as u32, b, c, d),
            __NR_rt_sigpending => self.sigpending(a),
            __NR_rt_sigreturn => self.sigreturn(),
            __NR_sigaltstack => self.sigaltstack(a, b),
            __NR_rt_sigtimedwait => self.sigtimedwait(a, b, c),
            __NR_rt_sigsuspend => self.wait_with_mask(a).and_then(|()| self.block_for(None)),
            __NR_pause => self.block_for(None),
            __NR_signalfd | __NR_signalfd4 => self.signalfd(call),
            __NR_kill | __NR_rt_sigqueueinfo => self.kill(call),
            __NR_tkill => self.kill_thread(call, a as u32, b as u32),
            __NR_tgkill | __NR_rt_tgsigqueueinfo => self.kill_thread(call, b as u32, c as u32),
            __NR_alarm => self.alarm(a as u32),
            __NR_timer_create => self.timer_create(a as i32, b, c),
            __NR_timerfd_create => self.timerfd_create(a as i32, b),
            __NR_getitimer
            | __NR_timerfd_gettime
            | __NR_timerfd_settime
            | __NR_setitimer
            | __NR_timer_gettime
            | __NR_timer_settime
            | __NR_timer_getoverrun
            | __NR_timer_delete => self.timer_call(call),

            __NR_clone if a as u32 & CLONE_THREAD != 0 => self.spawn_thread(call),
            __NR_clone => self.fork(&call.args),
            __NR_fork => self.fork(&[SIGCHLD.into(), 0, 0, 0, 0, 0]),
            __NR_vfork => self.fork(&[(SIGCHLD | CLONE_VM | CLONE_VFORK).into(), 0, 0, 0, 0, 0]),
            __NR_execve | __NR_execveat => self.exec(call),
            __NR_exit => self.exit_thread(a as u8),
            __NR_exit_group => self.exit(a as u8),
            __NR_wait4 | __NR_waitid => self.wait_for_child(call),
            __NR_getpid => Ok(self.ids.own.into()),
            __NR_getppid => self.ids.parent(),
            __NR_getpgrp | __NR_getpgid | __NR_getsid | __NR_setpgid | __NR_setsid => {
                self.ids.job_control(call)
            }
            __NR_gettid => Ok(self.threads.current().id.into()),
            __NR_set_tid_address => self.threads.set_tid_address(a),
            __NR_arch_prctl => self.arch_prctl(call),
            __NR_sched_yield => self.sched_yield(),
            __NR_futex => self.futex(call),
            __NR_nanosleep => self.sleep(CLOCK_MONOTONIC as i32, 0, a, b),
            __NR_clock_nanosleep => self.sleep(a as i32, b as u32, c, d),
            __NR_poll => self.poll(call, None),
            __NR_ppoll => self.poll(call, Some(NANOS)),
            __NR_select => self.select(call, MICROS),
            __NR_pselect6 => self.select(call, NANOS),
            __NR_epoll_wait | __NR_epoll_pwait => self.epoll_wait(call),

            // The fuzzer and the target share one core, and locked pages only matter for secrecy.
            __NR_sched_setaffinity
            | __NR_mlock
            | __NR_mlock2
            | __NR_munlock
            | __NR_mlockall
            | __NR_munlockall => Ok(0),
            // Robust futexes matter when a thread dies alone, which here it does only by `exit`.
            __NR_set_robust_list => Ok(0),
            // Programs do without these, and with them the kernel would write to memory unseen, make threads
            // unseen, or refuse to let mappings be restored.
            __NR_rseq
            | __NR_clone3
            | __NR_io_uring_setup
            | __NR_futex_waitv
            | __NR_epoll_pwait2
            | __NR_mseal
            | __NR_map_shadow_stack => error(ENOSYS),
            __NR_prlimit64 if c == 0 => self.pass(call, &[Plain, Plain, Plain, Out(16)], Yields::Value),
            __NR_seccomp => self.seccomp(call),
            __NR_fchown => self.pass_only(call, &[Fd]).and_then(|()| self.modelled(call)),
            _ => self.modelled(call),
        }
    }

    /// Calls that the shared models answer, and then all that are left.
    fn modelled(&mut self, call: &Call) -> Reply {
        let process = &mut self.process;
        let answer = process.steady.answer(call.number, &call.args, &mut User);
        match answer.or_else(|| process.identity.answer(call.number, &call.args, &mut User)) {
            Some(raw) => reply(raw),
            None if call.number == __NR_prctl => self.prctl(call),
            None => self.pass_by_table(call),
        }
    }

    fn prctl(&mut self, call: &Call) -> Reply {
        match call.args[0] as u32 {
            PR_GET_NAME => Ok(user::write(call.args[1], &self.process.name).map(|()| 0)?),
            PR_SET_NAME => {
                self.process.name = [0; _];
                self.process
                    .name
                    .iter_mut()
                    .zip(user::path(call.args[1])?)
                    .take(15)
                    .for_each(|(to, from)| *to = *from);
                Ok(0)
            }
            PR_GET_DUMPABLE | PR_GET_NO_NEW_PRIVS | PR_GET_SECCOMP => call.forward(),
            // The first is for people, the fuzzer must go on reading code, and the sandbox has set the rest.
            PR_SET_VMA | PR_SET_DUMPABLE | PR_SET_NO_NEW_PRIVS | PR_SET_PDEATHSIG => Ok(0),
            // A filter would judge the agent's calls as well.
            PR_SET_SECCOMP => Ok(0),
            PR_SET_SYSCALL_USER_DISPATCH => error(EPERM),
            _ => self.pass_unknown(call),
        }
    }

    fn seccomp(&mut self, call: &Call) -> Reply {
        const SET_MODE_FILTER: u64 = 1;
        match call.args {
            // Libraries probe for flags with a null filter, which installs nothing.
            [SET_MODE_FILTER, _, 0, ..] => call.forward(),
            [0, 0, ..] | [SET_MODE_FILTER, ..] => Ok(0),
            _ => self.pass_unknown(call),
        }
    }
}
