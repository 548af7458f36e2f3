//! System calls that the kernel answers, and what each argument means for restoring.

use linux_raw_sys::errno::EBADF;
use linux_raw_sys::general::*;
use linux_raw_sys::net::{AF_UNIX, SO_DOMAIN, SOL_SOCKET};

use crate::calls::Call;
use crate::daemon::socket_option;
use crate::machine::kernel::{Reply, Stop, error};
use crate::machine::user;
use crate::memory::prepare_write;
use crate::{Agent, files, ipc, memory};

/// What a call does with an argument.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Use {
    /// Nothing that outlasts it.
    Plain,
    /// Looks at this descriptor, or changes its offset or flags.
    Fd,
    /// Takes data from this descriptor, and may wait for it.
    Source,
    /// Gives data to this descriptor, and may wait for room.
    Sink,
    /// Changes the object behind this descriptor.
    ChangedFd,
    /// Resolves the next path from this directory.
    Dir,
    /// Looks this path up.
    Path,
    /// Creates, changes or removes what this path names.
    ChangedPath,
    /// Writes so many bytes here.
    Out(u16),
    /// Writes here as many bytes as the next argument says.
    OutBuffer,
    /// Writes here as many bytes as the integer behind the next argument says, and updates that.
    OutSized,
    /// Writes to as many `iovec`s as the next argument says.
    OutVectors,
    /// Writes to this `msghdr` and all that it points to.
    OutMessage,
    /// The same for as many `mmsghdr`s as the next argument says.
    OutMessages,
}

/// What a call leaves behind when it succeeds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Yields {
    Value,
    Descriptor,
    /// Two descriptors, behind this argument.
    Pair(usize),
    /// A new working directory or file mode mask.
    FileContext,
}

fn signature(number: u32) -> Option<(&'static [Use], Yields)> {
    use Use::*;
    const STAT: Use = Out(size_of::<stat>() as u16);
    let uses: &[Use] = match number {
        __NR_socket | __NR_eventfd | __NR_eventfd2 | __NR_epoll_create | __NR_epoll_create1
        | __NR_memfd_create | __NR_inotify_init | __NR_inotify_init1 => {
            return Some((&[], Yields::Descriptor));
        }
        __NR_accept | __NR_accept4 => return Some((&[Source, OutSized], Yields::Descriptor)),
        __NR_pipe | __NR_pipe2 => return Some((&[Out(8)], Yields::Pair(0))),
        __NR_socketpair => return Some((&[Plain, Plain, Plain, Out(8)], Yields::Pair(3))),
        __NR_chdir => return Some((&[Path], Yields::FileContext)),
        __NR_fchdir => return Some((&[Fd], Yields::FileContext)),
        __NR_umask => return Some((&[], Yields::FileContext)),

        __NR_read | __NR_pread64 | __NR_getdents | __NR_getdents64 => &[Source, OutBuffer],
        __NR_readv | __NR_preadv | __NR_preadv2 => &[Source, OutVectors],
        __NR_recvfrom => &[Source, OutBuffer, Plain, Plain, OutSized],
        __NR_recvmsg => &[Source, OutMessage],
        __NR_write | __NR_pwrite64 | __NR_writev | __NR_pwritev | __NR_pwritev2 | __NR_sendto
        | __NR_sendmsg => &[Sink],
        __NR_recvmmsg => &[Source, OutMessages, Plain, Plain, Out(16)],
        __NR_sendmmsg => &[Sink, OutMessages],
        __NR_sendfile => &[Sink, Source, Out(8)],
        __NR_copy_file_range | __NR_splice => &[Source, Out(8), Sink, Out(8)],
        __NR_lseek | __NR_fsync | __NR_fdatasync | __NR_syncfs | __NR_sync_file_range | __NR_fadvise64
        | __NR_readahead => &[Fd],
        __NR_fstat => &[Fd, STAT],
        __NR_fstatfs => &[Fd, Out(120)],
        __NR_fgetxattr => &[Fd, Plain, OutBuffer],
        __NR_flistxattr => &[Fd, OutBuffer],
        __NR_getsockname | __NR_getpeername => &[Fd, OutSized],
        __NR_getsockopt => &[Fd, Plain, Plain, OutSized],
        __NR_ftruncate
        | __NR_fallocate
        | __NR_fchmod
        | __NR_fsetxattr
        | __NR_fremovexattr
        | __NR_listen
        | __NR_shutdown
        | __NR_setsockopt
        | __NR_inotify_add_watch
        | __NR_inotify_rm_watch => &[ChangedFd],

        __NR_access => &[Path],
        __NR_faccessat | __NR_faccessat2 => &[Dir, Path],
        __NR_stat | __NR_lstat => &[Path, STAT],
        __NR_newfstatat => &[Dir, Path, STAT],
        __NR_statx => &[Dir, Path, Plain, Plain, Out(256)],
        __NR_statfs => &[Path, Out(120)],
        __NR_readlink | __NR_listxattr | __NR_llistxattr => &[Path, OutBuffer],
        __NR_readlinkat => &[Dir, Path, OutBuffer],
        __NR_getxattr | __NR_lgetxattr => &[Path, Plain, OutBuffer],
        __NR_unlink | __NR_rmdir | __NR_mkdir | __NR_mknod | __NR_chmod | __NR_truncate | __NR_utime
        | __NR_utimes | __NR_setxattr | __NR_lsetxattr | __NR_removexattr | __NR_lremovexattr => {
            &[ChangedPath]
        }
        __NR_unlinkat | __NR_mkdirat | __NR_mknodat | __NR_fchmodat | __NR_fchmodat2 | __NR_futimesat
        | __NR_utimensat => &[Dir, ChangedPath],
        __NR_rename | __NR_link => &[ChangedPath, ChangedPath],
        __NR_renameat | __NR_renameat2 | __NR_linkat => &[Dir, ChangedPath, Dir, ChangedPath],
        __NR_symlink => &[Path, ChangedPath],
        __NR_symlinkat => &[Path, Dir, ChangedPath],

        __NR_getcwd => &[OutBuffer],
        __NR_uname => &[Out(390)],
        __NR_sysinfo => &[Out(112)],
        __NR_getrlimit | __NR_clock_getres | __NR_sched_rr_get_interval => &[Plain, Out(16)],
        __NR_sched_getparam => &[Plain, Out(4)],
        __NR_getcpu => &[Out(4), Out(4)],
        __NR_getpriority
        | __NR_sched_getscheduler
        | __NR_sched_get_priority_max
        | __NR_sched_get_priority_min
        | __NR_ioprio_get
        | __NR_msync
        | __NR_membarrier => &[],
        _ => return None,
    };
    Some((uses, Yields::Value))
}

impl Agent {
    pub fn pass_by_table(&mut self, call: &Call) -> Reply {
        let [_, b, c, ..] = call.args;
        match call.number {
            __NR_sched_getaffinity => {
                prepare_write(c, b);
                call.forward_with(0, 0)
            }
            __NR_mincore => {
                prepare_write(c, b.div_ceil(4096));
                call.forward()
            }
            __NR_bind | __NR_connect => self.bind_or_connect(call),
            __NR_epoll_ctl => self.epoll_ctl(call),
            __NR_flock => self.lock(call),
            number => match signature(number) {
                Some((uses, yields)) => self.pass(call, uses, yields),
                None => self.pass_unknown(call),
            },
        }
    }

    /// Passes on a call whose effects the agent does not know. This worker will not be used again.
    pub fn pass_unknown(&mut self, call: &Call) -> Reply {
        if self.snapshot.is_some() {
            self.materialize_input()?;
            memory::stop_tracking();
        }
        if ipc::is_changed_by(call) {
            self.taint();
        }
        call.forward()
    }

    /// Passes a call on, and notes what must be undone.
    pub fn pass(&mut self, call: &Call, uses: &[Use], yields: Yields) -> Reply {
        self.pass_only(call, uses)?;
        let value = match uses.iter().position(|&usage| usage == Use::Path) {
            Some(index) => self.forward_with_path(call, index),
            None => call.forward(),
        }?;
        let descriptors = &mut self.process.descriptors;
        match yields {
            Yields::Value => {}
            Yields::Descriptor => return descriptors.admit(value),
            Yields::Pair(at) => {
                let [first, second] =
                    user::read::<[u32; 2]>(call.args[at])?.map(|fd| descriptors.admit(fd.into()));
                user::write(call.args[at], &[first? as u32, second? as u32])?;
            }
            Yields::FileContext => descriptors.file_context_changed = true,
        }
        Ok(value)
    }

    /// Does all that comes before the call itself.
    pub fn pass_only(&mut self, call: &Call, uses: &[Use]) -> Result<(), Stop> {
        let mut directory = AT_FDCWD;
        for (index, (&usage, &value)) in uses.iter().zip(&call.args).enumerate() {
            let next = call.args.get(index + 1).copied().unwrap_or(0);
            match usage {
                Use::Plain => {}
                Use::Fd | Use::Source | Use::Sink | Use::ChangedFd | Use::Dir => {
                    let fd = value as i32;
                    if files::is_hidden(fd) {
                        return error(EBADF);
                    }
                    self.use_descriptor(call, fd, usage)?;
                    directory = if usage == Use::Dir { fd } else { AT_FDCWD };
                }
                Use::Path | Use::ChangedPath => {
                    let path = if value == 0 { &[] } else { user::path(value)? };
                    self.use_path(directory, path, usage == Use::ChangedPath)?;
                }
                Use::Out(len) => prepare_write(value, len.into()),
                Use::OutBuffer => prepare_write(value, next),
                Use::OutSized => {
                    prepare_write(next, 4);
                    prepare_write(value, user::read_optional::<u32>(next)?.unwrap_or(0).into());
                }
                Use::OutVectors => prepare_vectors(value, next)?,
                Use::OutMessage => prepare_message(value, call)?,
                Use::OutMessages => (0..u64::from((next as u32).min(UIO_MAXIOV)))
                    .try_for_each(|index| prepare_message(value.wrapping_add(MMSGHDR_LEN * index), call))?,
            }
        }
        Ok(())
    }
}

const MMSGHDR_LEN: u64 = 64;

fn prepare_message(header: u64, call: &Call) -> Result<(), Stop> {
    let [name, name_len, vectors, count, control, control_len, _] = user::read::<[u64; 7]>(header)?;
    prepare_write(header, MMSGHDR_LEN);
    prepare_write(name, name_len & 0xffff_ffff);
    prepare_write(control, control_len);
    // Control messages on a Unix socket can carry descriptors.
    if control != 0
        && control_len != 0
        && socket_option(call.args[0] as i32, SOL_SOCKET, SO_DOMAIN) == Some(AF_UNIX)
    {
        memory::stop_tracking();
    }
    prepare_vectors(vectors, count)
}

fn prepare_vectors(vectors: u64, count: u64) -> Result<(), Stop> {
    files::each_vector(vectors, count, |base, len| {
        prepare_write(base, len);
        Ok(len)
    })
    .map(drop)
}
