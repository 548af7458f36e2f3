//! The system calls that open, copy, close and control descriptors.

use linux_raw_sys::errno::{EBADF, EFAULT, ENOTTY};
use linux_raw_sys::general::*;
use linux_raw_sys::ioctl::{
    FIOCLEX, FIONBIO, FIONCLEX, FIONREAD, FS_IOC_GETFLAGS, SIOCGIFADDR, SIOCGIFBRDADDR, SIOCGIFFLAGS,
    SIOCGIFHWADDR, SIOCGIFINDEX, SIOCGIFMTU, SIOCGIFNAME, SIOCGIFNETMASK, TCGETS,
};
use ptfuzz_abi::layout::CONTROL_FD;
use ptfuzz_abi::mailbox::Event;
use ptfuzz_abi::obstacle::Obstacle;
use ptfuzz_abi::steady::RANDOM_DEVICES;

use super::descriptors::{FIRST_HIDDEN, is_hidden};
use super::{each_vector, file_status};
use crate::calls::Call;
use crate::machine::kernel::{Argument, Reply, Stop, error};
use crate::machine::user;
use crate::passthrough::Use::{self, ChangedFd, Fd, Out, Plain};
use crate::passthrough::Yields;
use crate::{Agent, fuzzer, memory};

/// The most that the kernel transfers in one call.
const MAX_TRANSFER: u64 = 0x7fff_f000;

pub fn file_type(fd: i32) -> Option<u32> {
    file_status(fd).map(|status| status.st_mode & S_IFMT)
}

impl Agent {
    /// Answers a write to `/dev/null` or to a log, without even looking at the bytes.
    pub fn swallow_output(&mut self, call: &Call) -> Option<Reply> {
        let [fd, b, c, ..] = call.args;
        let descriptors = &self.process.descriptors;
        let is_null = self.settings.output_is_null && descriptors.outputs.contains(fd as i32);
        if !is_null && !descriptors.logs.contains(fd as i32) {
            return None;
        }
        match call.number {
            __NR_write if c <= MAX_TRANSFER => Some(Ok(c)),
            __NR_writev => Some(each_vector(b, c, |_, len| Ok(len))),
            __NR_ioctl if b as u32 == TCGETS => Some(error(ENOTTY)),
            _ => None,
        }
    }

    /// Prepares for the kernel to use `fd`.
    pub fn use_descriptor(&mut self, call: &Call, fd: i32, usage: Use) -> Result<(), Stop> {
        if self.process.input.is_placeholder(fd) {
            self.materialize_input()?;
        }
        self.before_using_loan(call, fd);
        if matches!(usage, Use::Source | Use::Sink | Use::ChangedFd) {
            self.before_using_connection(fd)?;
        }
        if matches!(usage, Use::Source | Use::Sink) {
            self.await_descriptor(call, fd, usage == Use::Source)?;
        }
        let descriptors = &mut self.process.descriptors;
        if self.snapshot.is_none() || !descriptors.is_inherited(fd) || descriptors.outputs.contains(fd) {
            return Ok(());
        }
        descriptors.used.set(fd, true);
        if usage == Use::ChangedFd {
            self.spoil_if_pipe_end(fd);
        }
        if self.is_pipe_end(fd) || usage != Use::ChangedFd && self.is_channel(fd) {
            return Ok(());
        }
        let consumes = || !matches!(file_type(fd), Some(S_IFREG | S_IFDIR | S_IFCHR) | None);
        if matches!(usage, Use::Sink | Use::ChangedFd) || usage == Use::Source && consumes() {
            self.change_behind(fd);
        }
        Ok(())
    }

    /// Whether `fd` is one of the snapshot's pipes and their like, whose contents are put back after a run.
    fn is_channel(&self, fd: i32) -> bool {
        !self.process.descriptors.opened.contains(fd)
            && self.snapshot.as_ref().is_some_and(|snapshot| snapshot.inherited.channels.members.contains(fd))
    }

    /// Whether it is even one that is made anew, so that nothing done to it or to a copy lasts.
    fn is_pipe_end(&self, fd: i32) -> bool {
        self.is_channel(fd)
            && self
                .snapshot
                .as_ref()
                .is_some_and(|snapshot| snapshot.inherited.channels.pipe_ends.contains(fd))
    }

    /// Has such a one made anew after this run, and not only emptied.
    fn spoil_if_pipe_end(&mut self, fd: i32) {
        if self.is_pipe_end(fd) {
            self.process.descriptors.replaced.set(fd, true);
        }
    }

    pub fn epoll_ctl(&mut self, call: &Call) -> Reply {
        let [set, _, fd, ..] = call.args.map(|arg| arg as i32);
        self.before_using_connection(fd)?;
        self.pass_only(call, &[Fd, Plain, Fd])?;
        // Go offers every file that it opens to epoll, which refuses; only success changes anything.
        call.forward()?;
        // A copy stays in the set after it is closed, for as long as the original is open.
        if !self.is_channel(set) || self.process.descriptors.copies.contains(fd) {
            self.change_behind(set);
        } else if self.process.descriptors.is_inherited(fd) {
            self.process.descriptors.changed.set(set, true);
        }
        Ok(0)
    }

    /// Sees to it that a change to the object behind `fd` is undone.
    fn change_behind(&mut self, fd: i32) {
        let descriptors = &mut self.process.descriptors;
        if self.snapshot.is_none() || !descriptors.is_inherited(fd) || descriptors.changed.contains(fd) {
            return;
        }
        descriptors.changed.set(fd, true);
        match file_type(fd) {
            Some(S_IFREG | S_IFDIR) => self.announce_change(fd, &[]),
            Some(S_IFCHR) | None => {}
            Some(_) => self.taint(),
        }
    }

    /// Has the target started again after this run, since the call under way changes what the snapshot holds too.
    pub fn taint(&self) {
        if !self.role.is_before_snapshot() {
            fuzzer::ask(Event::Tainted(Obstacle::SharedObject(Call::current().name())));
        }
    }

    /// Prepares for the kernel to use `path`.
    pub fn use_path(&mut self, directory: i32, path: &[u8], changes: bool) -> Result<(), Stop> {
        if self.mentions_input(path) {
            self.materialize_input()?;
        }
        if changes && path != b"/dev/null" {
            self.announce_change(directory, path);
        }
        Ok(())
    }

    fn announce_change(&mut self, directory: i32, path: &[u8]) {
        if !self.role.is_before_snapshot() {
            self.before_changing_files();
            fuzzer::ask_with(
                Event::AboutToChange { directory, len: path.len() as u64 },
                path.word(),
                path.len(),
            );
        }
    }

    pub fn open(&mut self, call: &Call, directory: i32, path: u64, flags: u32) -> Reply {
        if let Some(reply) = self.open_input(path, flags) {
            return reply;
        }
        // An unnamed temporary file goes with its descriptor.
        let changes = flags & (O_ACCMODE | O_CREAT | O_TRUNC) != O_RDONLY && flags & __O_TMPFILE == 0;
        let name = user::path(path)?;
        self.use_path(directory, name, changes)?;
        let index = usize::from(matches!(call.number, __NR_openat | __NR_openat2));
        let opened = self.forward_with_path(call, index);
        let descriptors = &mut self.process.descriptors;
        let fd = descriptors.admit(opened?)?;
        descriptors.random.set(fd as i32, RANDOM_DEVICES.contains(&name));
        Ok(fd)
    }

    /// A Unix socket's address may be a path, which `bind` creates and `connect` looks up.
    pub fn bind_or_connect(&mut self, call: &Call) -> Reply {
        const AF_UNIX: [u8; 2] = [1, 0];
        let mut address = [0_u8; 111];
        user::copy((&mut address).word(), call.args[1], (call.args[2] as usize).min(110))?;
        let path = address.strip_prefix(&AF_UNIX).and_then(|rest| rest.split(|&byte| byte == 0).next());
        let path = path.unwrap_or_default();
        if call.number == __NR_bind && !path.is_empty() {
            self.use_path(AT_FDCWD, path, true)?;
        }
        self.pass_only(call, &[ChangedFd])?;
        self.look_up(call, path, |_| call.forward())
    }

    fn forget(&mut self, fd: i32) {
        self.process.descriptors.closed(fd);
        self.process.input.closed(fd);
        self.process.loans.closed(fd);
        self.process.timers.closed(fd);
    }

    pub fn close(&mut self, fd: i32) -> Reply {
        if is_hidden(fd) {
            return error(EBADF);
        }
        self.forget(fd);
        syscall!(__NR_close, fd)
    }

    pub fn close_range(&mut self, first: u32, last: u32, flags: u32) -> Reply {
        const CLOSE_RANGE_CLOEXEC: u32 = 4;
        let below = first..=last.min(FIRST_HIDDEN as u32 - 1);
        let above = first.max(CONTROL_FD as u32 + 1)..=last;
        if first > last {
            return syscall!(__NR_close_range, first, last, flags);
        }
        for range in [&below, &above].into_iter().filter(|range| !range.is_empty()) {
            syscall!(__NR_close_range, *range.start(), *range.end(), flags)?;
        }
        for fd in below.map(|fd| fd as i32) {
            if flags & CLOSE_RANGE_CLOEXEC == 0 {
                self.forget(fd);
            } else {
                self.process.descriptors.replaced.set(fd, true);
            }
        }
        Ok(0)
    }

    /// `dup`, `F_DUPFD`, and with `onto`, `dup2` and `dup3`.
    pub fn duplicate(&mut self, call: &Call, onto: Option<i32>) -> Reply {
        let original = call.args[0] as i32;
        if onto.is_some_and(is_hidden) {
            return error(EBADF);
        }
        self.pass_only(call, &[Fd])?;
        let copy = match call.forward()? {
            copy if is_hidden(copy as i32) => self.process.descriptors.admit(copy)?,
            copy => copy,
        } as i32;
        if copy != original {
            self.forget(copy);
            self.spoil_if_pipe_end(original);
            let is_renewed = self.is_pipe_end(original);
            let descriptors = &mut self.process.descriptors;
            descriptors.opened(copy);
            descriptors.copies.set(copy, descriptors.is_inherited(original) && !is_renewed);
            descriptors.outputs.set(copy, descriptors.outputs.contains(original));
            descriptors.random.set(copy, descriptors.random.contains(original));
        }
        Ok(copy as u64)
    }

    pub fn fcntl(&mut self, call: &Call) -> Reply {
        let fd = call.args[0] as i32;
        match call.args[1] as u32 {
            _ if is_hidden(fd) => error(EBADF),
            F_DUPFD | F_DUPFD_CLOEXEC => self.duplicate(call, None),
            F_GETFD | F_GETFL | F_GETOWN | F_GETPIPE_SZ | F_GET_SEALS => call.forward(),
            F_SETFD => {
                self.process.descriptors.replaced.set(fd, true);
                call.forward()
            }
            F_SETFL => self.set_status_flags(call),
            F_GETLK | F_OFD_GETLK => self.pass(call, &[Fd, Plain, Out(32)], Yields::Value),
            F_SETLK | F_SETLKW | F_OFD_SETLK | F_OFD_SETLKW => self.lock(call),
            F_SETPIPE_SZ => self.pass(call, &[ChangedFd], Yields::Value),
            F_ADD_SEALS => {
                if self.process.descriptors.is_inherited(fd) {
                    self.taint();
                }
                self.pass(call, &[Fd], Yields::Value)
            }
            _ => self.pass_only(call, &[Fd]).and_then(|()| self.pass_unknown(call)),
        }
    }

    /// Takes or releases a lock. One on a file that the run has opened goes when that is closed.
    pub fn lock(&mut self, call: &Call) -> Reply {
        let descriptors = &mut self.process.descriptors;
        descriptors.has_locked |= descriptors.is_inherited(call.args[0] as i32);
        self.pass(call, &[Fd], Yields::Value)
    }

    fn set_status_flags(&mut self, call: &Call) -> Reply {
        let fd = call.args[0] as i32;
        self.pass_only(call, &[Fd])?;
        self.spoil_if_pipe_end(fd);
        self.process.descriptors.used.set(fd, true);
        if self.process.descriptors.copies.contains(fd) && self.process.descriptors.outputs.contains(fd) {
            memory::stop_tracking();
        }
        call.forward()
    }

    pub fn ioctl(&mut self, call: &Call) -> Reply {
        match call.args[1] as u32 {
            FIONREAD | FS_IOC_GETFLAGS => self.pass(call, &[Fd, Plain, Out(4)], Yields::Value),
            // Those that ask about a network interface.
            SIOCGIFNAME | SIOCGIFFLAGS | SIOCGIFADDR | SIOCGIFBRDADDR | SIOCGIFNETMASK | SIOCGIFMTU
            | SIOCGIFHWADDR | SIOCGIFINDEX => self.pass(call, &[Fd, Plain, Out(40)], Yields::Value),
            FIONBIO => self.set_status_flags(call),
            FIOCLEX | FIONCLEX => {
                self.process.descriptors.replaced.set(call.args[0] as i32, true);
                self.pass(call, &[Fd], Yields::Value)
            }
            // Most are for terminals and devices, which the target does not have. A refusal changes nothing.
            _ => match self.pass(call, &[Fd], Yields::Value) {
                // The kernel may have met a page that is being watched.
                Err(Stop::Errno(EFAULT)) => self.pass_unknown(call),
                reply => reply.inspect(|_| memory::stop_tracking()),
            },
        }
    }
}
