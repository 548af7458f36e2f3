//! What each kind of sandbox forbids, beyond what its namespaces do.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use landlock::{ABI, Access, AccessFs, Ruleset, RulesetAttr, RulesetCreatedAttr, Scope, path_beneath_rules};
use libc::{EACCES, ENOSYS, ENOTTY, EPERM};
use linux_raw_sys::general::*;
use linux_raw_sys::ioctl::{FIOSETOWN, TIOCLINUX, TIOCSTI};

use super::seccomp::Action::{Allow, AskInit, Fail, Pretend};
use super::seccomp::Filter;
use super::sys::syscall;
use crate::Error;

/// The Landlock versions that began to cover truncation (Linux 6.2) and signals (6.12).
const COVERS_TRUNCATION: ABI = ABI::V3;
const COVERS_SIGNALS: ABI = ABI::V6;

/// Closes what namespaces leave open.
pub(super) fn namespace_filter() -> Filter {
    let mut filter = Filter::new(Fail(ENOSYS));
    // From a nested namespace, user 0 could mount the host's cgroups and write to them.
    filter.always(
        &[__NR_mount, __NR_fsopen, __NR_fspick, __NR_mount_setattr, __NR_open_tree_attr],
        Fail(EPERM),
    );
    filter.always(&[__NR_bpf, __NR_perf_event_open, __NR_syslog, __NR_open_by_handle_at], Fail(EPERM));
    // Key rings are the host's, and what io_uring does passes no filter.
    filter.always(&[__NR_add_key, __NR_keyctl, __NR_request_key, __NR_io_uring_setup], Fail(ENOSYS));
    filter.when(__NR_socket, 0, libc::AF_VSOCK as u32, Fail(libc::EAFNOSUPPORT));
    filter
}

/// Closes what Landlock of this version leaves open.
pub(super) fn landlock_filter(version: ABI) -> Filter {
    let mut filter = namespace_filter();

    // A filter cannot see paths. Programs go on best if they think that their own files were changed.
    filter.always(&[__NR_chmod, __NR_fchmod, __NR_fchmodat, __NR_fchmodat2, __NR_file_setattr], Pretend);
    filter.always(&[__NR_chown, __NR_fchown, __NR_lchown, __NR_fchownat], Pretend);
    filter.always(&[__NR_utime, __NR_utimes, __NR_futimesat, __NR_utimensat], Pretend);
    let unsupported = Fail(libc::EOPNOTSUPP);
    filter.always(&[__NR_setxattr, __NR_lsetxattr, __NR_fsetxattr, __NR_setxattrat], unsupported);
    filter.always(&[__NR_removexattr, __NR_lremovexattr, __NR_fremovexattr, __NR_removexattrat], unsupported);

    // Some requests change a file that is open only for reading. Those of type 'T' concern the descriptor.
    for request in [TIOCSTI, TIOCLINUX, FIOSETOWN] {
        filter.when(__NR_ioctl, 1, request, Fail(EPERM));
    }
    filter.when_masked(__NR_ioctl, 1, 0xff00, u32::from(b'T') << 8, Allow);
    filter.always(&[__NR_ioctl], Fail(ENOTTY));

    // One of a pair of datagram sockets could still send to any address.
    for connected in [libc::SOCK_STREAM, libc::SOCK_SEQPACKET] {
        filter.when_masked(__NR_socketpair, 1, 0xf, connected as u32, Allow);
    }
    filter.always(&[__NR_socket, __NR_socketpair, __NR_bind, __NR_connect], Fail(EACCES));

    filter.always(&[__NR_shmget, __NR_shmat, __NR_shmctl, __NR_mq_open, __NR_mq_unlink], Fail(ENOSYS));
    filter.always(&[__NR_semget, __NR_semop, __NR_semtimedop, __NR_semctl], Fail(ENOSYS));
    filter.always(&[__NR_msgget, __NR_msgsnd, __NR_msgrcv, __NR_msgctl], Fail(ENOSYS));

    // These reach any process of the user. Id 0 is the caller.
    for call in [
        __NR_prlimit64,
        __NR_sched_setaffinity,
        __NR_sched_setattr,
        __NR_sched_setparam,
        __NR_sched_setscheduler,
    ] {
        filter.when(call, 0, 0, Allow);
        filter.always(&[call], Fail(EPERM));
    }
    filter.always(&[__NR_setpriority, __NR_ioprio_set], Pretend);

    if version < COVERS_TRUNCATION {
        filter.always(&[__NR_truncate], Fail(EACCES));
        filter.always(&[__NR_openat2], Fail(ENOSYS));
        for (call, flags) in [(__NR_open, 1), (__NR_openat, 2)] {
            for not_writing in [O_RDONLY, O_ACCMODE] {
                filter.when_masked(call, flags, O_ACCMODE | O_TRUNC, not_writing | O_TRUNC, Fail(EACCES));
            }
        }
    }
    if version < COVERS_SIGNALS {
        // Init knows the instance's processes by their session, so none may leave it.
        filter.always(&[__NR_setsid], Pretend);
        filter.always(
            &[__NR_kill, __NR_tkill, __NR_tgkill, __NR_rt_sigqueueinfo, __NR_rt_tgsigqueueinfo],
            AskInit,
        );
        filter.when(__NR_fcntl, 1, F_SETOWN, AskInit);
        filter.when(__NR_fcntl, 1, F_SETOWN_EX, Fail(EPERM));
        filter.always(&[__NR_pidfd_send_signal], Fail(ENOSYS));
    }
    filter
}

/// The kernel's version of Landlock, up to the newest whose features are used here.
pub(super) fn landlock_version() -> Result<ABI, Error> {
    const LANDLOCK_CREATE_RULESET_VERSION: usize = 1;
    // SAFETY: with this flag the call takes no pointer.
    unsafe { syscall(libc::SYS_landlock_create_ruleset, [0, 0, LANDLOCK_CREATE_RULESET_VERSION]) }
        .map(|version| ABI::from(version as i32).min(COVERS_SIGNALS))
        .map_err(Error::setup("use Landlock"))
}

/// Rules that let a target read `readable`, and write only to `scratch` and the harmless devices.
pub(super) fn landlock_ruleset(version: ABI, readable: &[PathBuf], scratch: &Path) -> Result<OwnedFd, Error> {
    let create = || -> Result<Option<OwnedFd>, landlock::RulesetError> {
        let all = AccessFs::from_all(version);
        let mut ruleset = Ruleset::default().handle_access(all)?;
        if version >= COVERS_SIGNALS {
            ruleset = ruleset.scope(Scope::from_all(version))?;
        }
        let ruleset = ruleset
            .create()?
            .add_rules(path_beneath_rules(["/"], AccessFs::ReadDir))?
            .add_rules(path_beneath_rules(readable, AccessFs::from_read(version)))?
            .add_rules(path_beneath_rules(super::HARMLESS_DEVICES, AccessFs::from_file(version)))?
            .add_rules(path_beneath_rules([scratch], all))?;
        Ok(ruleset.into())
    };
    create()
        .map_err(std::io::Error::other)
        .and_then(|ruleset| ruleset.ok_or(std::io::ErrorKind::Unsupported.into()))
        .map_err(Error::setup("create the Landlock rules"))
}
