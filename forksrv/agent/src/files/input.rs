//! Serving the input from shared memory.
//!
//! Opening the input file gives a placeholder descriptor, on which the common calls are answered here. Anything
//! else *materializes* the input: the real file is written, and each placeholder is replaced by it.

use core::ffi::CStr;

use arrayvec::ArrayVec;
use linux_raw_sys::errno::{EINVAL, ENOTTY};
use linux_raw_sys::general::*;
use linux_raw_sys::ioctl::TCGETS;
use ptfuzz_abi::layout::CONTROL_FD;
use ptfuzz_abi::mailbox::{Event, Settings};

use super::{each_vector, status_buffer};
use crate::calls::Call;
use crate::machine::kernel::{Argument, Reply, Stop, error};
use crate::machine::user;
use crate::{Agent, Role, fuzzer};

/// Flags that make no difference to reading a regular file.
const HARMLESS: u32 = O_CLOEXEC | O_LARGEFILE | O_NOCTTY | O_NOFOLLOW | O_NONBLOCK;

#[derive(Clone, Copy)]
struct Placeholder {
    fd: i32,
    flags: u32,
    offset: u64,
}

#[derive(Clone)]
pub struct Input {
    address: u64,
    len: u64,
    on_disk: bool,
    /// Whether the target has no limit on file sizes, which would turn a write into a signal.
    may_write: bool,
    /// Whether this run has materialized it.
    real: bool,
    placeholders: ArrayVec<Placeholder, 4>,
    /// What `stat` says of the file, but for its size.
    status: Option<stat>,
    /// The lengths of its path and of the last part of that.
    path_len: usize,
    name_len: usize,
}

impl Input {
    pub fn new(settings: &Settings, on_stdin: bool, role: Role) -> Self {
        // After `execve` in a run, the agent before this one has materialized it.
        let real = !role.is_before_snapshot();
        let stdin = Placeholder { fd: 0, flags: O_RDONLY, offset: 0 };
        let path = CStr::from_bytes_until_nul(&settings.input_path).unwrap_or_default().to_bytes();
        Self {
            address: 0,
            len: 0,
            on_disk: real,
            may_write: false,
            real,
            placeholders: (on_stdin && !real).then_some(stdin).into_iter().collect(),
            status: None,
            path_len: path.len(),
            name_len: path.iter().rev().take_while(|&&byte| byte != b'/').count(),
        }
    }

    pub fn take_snapshot(&mut self, settings: &Settings) {
        let mut status = user::zeroed::<stat>();
        self.status = syscall!(__NR_stat, &settings.input_path, &mut status).is_ok().then_some(status);
        let mut limits = [0_u64; 2];
        self.may_write = syscall!(__NR_getrlimit, RLIMIT_FSIZE, &mut limits).is_ok() && limits[0] == u64::MAX;
    }

    pub fn begin_run(&mut self, bytes: &[u8]) {
        (self.address, self.len, self.on_disk) = (bytes.word(), bytes.len() as u64, false);
    }

    /// Writes the real file with the target's own rights, and tells whether they were enough.
    fn write_file(&self, settings: &Settings) -> bool {
        let Some(Ok(file)) = self.may_write.then(|| syscall!(__NR_open, &settings.input_path, O_WRONLY))
        else {
            return false;
        };
        let is_written = syscall!(__NR_write, file, self.address, self.len) == Ok(self.len)
            && syscall!(__NR_ftruncate, file, self.len).is_ok();
        let _ = syscall!(__NR_close, file);
        is_written
    }

    pub fn is_real(&self) -> bool {
        self.real
    }

    pub fn is_placeholder(&self, fd: i32) -> bool {
        self.placeholders.iter().any(|placeholder| placeholder.fd == fd)
    }

    pub fn closed(&mut self, fd: i32) {
        self.placeholders.retain(|placeholder| placeholder.fd != fd);
    }

    /// Copies up to `len` bytes from `offset` on, and moves `offset` past them.
    fn read(&self, to: u64, len: u64, offset: &mut u64) -> Reply {
        // A parser that seeks to an offset from its input gets here.
        if offset.checked_add(len).is_none_or(|end| end > i64::MAX as u64) {
            return error(EINVAL);
        }
        let len = len.min(self.len.saturating_sub(*offset));
        user::copy(to, self.address.wrapping_add(*offset), len as usize)?;
        *offset += len;
        Ok(len)
    }

    fn stat(&self, to: u64) -> Option<Reply> {
        let mut status = self.status?;
        status.st_size = self.len as i64;
        status.st_blocks = self.len.div_ceil(4096) as i64 * 8;
        Some(user::write(to, &status).map(|()| 0).map_err(Stop::from))
    }

    /// Answers a call on the placeholder at `index`.
    fn serve(&mut self, index: usize, call: &Call) -> Option<Reply> {
        let [_, b, c, d, ..] = call.args;
        let mut offset = self.placeholders[index].offset;
        let reply = match call.number {
            __NR_read => self.read(b, c, &mut offset),
            __NR_readv => each_vector(b, c, |base, len| self.read(base, len, &mut offset)),
            __NR_pread64 if d as i64 >= 0 => self.read(b, c, &mut { d }),
            __NR_lseek => {
                let origin = *[0, offset, self.len].get(c as u32 as usize)?;
                match (origin as i64).checked_add(b as i64) {
                    Some(to @ 0..) => {
                        offset = to as u64;
                        Ok(offset)
                    }
                    _ => error(EINVAL),
                }
            }
            __NR_fadvise64 => Ok(0),
            _ => self.stat(status_buffer(call)?)?,
        };
        self.placeholders[index].offset = offset;
        Some(reply)
    }
}

impl Agent {
    fn input_path(&self) -> &[u8] {
        &self.settings.input_path[..self.process.input.path_len]
    }

    /// Whether `path` may lead to the input file.
    pub fn mentions_input(&self, path: &[u8]) -> bool {
        let own = self.input_path();
        let name = path.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
        // As in `/dev/fd/3`.
        let is_link =
            |fd| path[..path.len() - name.len()].ends_with(b"fd/") && self.process.input.is_placeholder(fd);
        name == &own[own.len() - self.process.input.name_len..]
            || super::paths::number(name).is_some_and(|fd| is_link(fd as i32))
            || self.settings.input_is_stdin && matches!(name, b"stdin" | b"0")
    }

    /// Whether a call may be answered here if it names the path at `address`.
    fn is_served_path(&self, address: u64) -> bool {
        let input = &self.process.input;
        !input.real
            && input.status.is_some()
            && user::path(address).is_ok_and(|path| path == self.input_path())
    }

    /// Answers a call that reads or inspects the input.
    pub fn serve_input(&mut self, call: &Call) -> Option<Reply> {
        let [a, b, c, d, ..] = call.args;
        let placeholders = &self.process.input.placeholders;
        let index = placeholders.iter().position(|placeholder| placeholder.fd == a as i32);
        match call.number {
            // These do not depend on the contents, so they need not be the snapshot point.
            __NR_ioctl if index.is_some() && b as u32 == TCGETS => Some(error(ENOTTY)),
            __NR_fcntl if b as u32 == F_GETFL => {
                Some(Ok((placeholders[index?].flags & !O_CLOEXEC | O_LARGEFILE).into()))
            }
            _ if self.role.is_before_snapshot() => None,
            __NR_stat | __NR_lstat if self.is_served_path(a) => self.process.input.stat(b),
            __NR_newfstatat if d as u32 & !AT_SYMLINK_NOFOLLOW == 0 && self.is_served_path(b) => {
                self.process.input.stat(c)
            }
            __NR_access if b as u32 & !R_OK == 0 && self.is_served_path(a) => Some(Ok(0)),
            _ => self.process.input.serve(index?, call),
        }
    }

    /// Opens the input as a placeholder, if that will do.
    pub fn open_input(&mut self, path: u64, flags: u32) -> Option<Reply> {
        if flags & !HARMLESS != O_RDONLY
            || self.process.input.placeholders.is_full()
            || !self.is_served_path(path)
        {
            return None;
        }
        let command = if flags & O_CLOEXEC != 0 { F_DUPFD_CLOEXEC } else { F_DUPFD };
        let fd =
            syscall!(__NR_fcntl, CONTROL_FD, command, 0).and_then(|fd| self.process.descriptors.admit(fd));
        Some(fd.inspect(|&fd| {
            self.process.input.placeholders.push(Placeholder { fd: fd as i32, flags, offset: 0 });
        }))
    }

    /// Makes the input a real file for the rest of the run.
    pub fn materialize_input(&mut self) -> Result<(), Stop> {
        if self.is_daemon() {
            return Ok(());
        }
        self.reach_snapshot_point()?;
        let (input, descriptors) = (&mut self.process.input, &mut self.process.descriptors);
        input.real = true;
        if !core::mem::replace(&mut input.on_disk, true) && !input.write_file(&self.settings) {
            fuzzer::ask(Event::WantInputFile);
        }
        for Placeholder { fd, flags, offset } in input.placeholders.take() {
            let close_on_exec = syscall!(__NR_fcntl, fd, F_GETFD)? != 0;
            let file = syscall!(__NR_open, &self.settings.input_path, flags)?;
            let moved = syscall!(__NR_lseek, file, offset, SEEK_SET)
                .and_then(|_| syscall!(__NR_dup3, file, fd, if close_on_exec { O_CLOEXEC } else { 0 }));
            let _ = syscall!(__NR_close, file);
            moved?;
            descriptors.closed(fd);
            descriptors.opened(fd);
        }
        Ok(())
    }
}
