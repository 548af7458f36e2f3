//! The steps that set an instance up. The fuzzer plans them; its children, which may not allocate, run them.

use std::ffi::{CStr, CString};
use std::os::fd::{AsRawFd, RawFd};

use linux_raw_sys::general::{EXFAT_SUPER_MAGIC, MSDOS_SUPER_MAGIC};
use rustix::fs::{self, Mode, OFlags};
use rustix::io::{Errno, Result};
use rustix::mount::{self, MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::net::{AddressFamily, SocketType};
use rustix::process::{self, Resource, Rlimit, Signal};
use rustix::thread::{self, CapabilitySet, CapabilitySets, CpuSet};

use super::network::SocketPlan;
use super::seccomp::Filter;
use super::sys::{address, move_descriptor, syscall};

pub(super) const NO_DEVICES_OR_SETUID: MountFlags = MountFlags::NODEV.union(MountFlags::NOSUID);

pub(super) enum Step {
    /// A step that the instance can do without.
    Try(Box<Step>),
    MakeMountsPrivate,
    LoopbackUp,
    Write {
        path: &'static CStr,
        value: &'static [u8],
    },
    MakeDir {
        path: CString,
        mode: u32,
    },
    MakeFile {
        path: CString,
    },
    /// In a layer, hides the file of that name beneath it.
    Whiteout {
        path: CString,
    },
    Symlink {
        path: CString,
        to: CString,
    },
    Mount {
        path: CString,
        fs_type: &'static CStr,
        flags: MountFlags,
        options: CString,
    },
    /// Shows the directory `host` at `path`, under the layer that `options` names.
    Overlay {
        path: CString,
        host: CString,
        options: CString,
    },
    /// Shows `host` at `path`, if it can still be reached.
    BindReadOnly {
        path: CString,
        host: CString,
        devices: bool,
    },
    /// Shows the directory `with` in place of the one at `path`.
    Cover {
        path: CString,
        with: CString,
    },
    /// Makes this directory the root, and lets go of the host's mounts.
    EnterRoot(CString),
    ChangeDir(CString),
    NewSession,
    DieWithInit,
    Open {
        fd: RawFd,
        path: CString,
        flags: OFlags,
    },
    Duplicate {
        fd: RawFd,
        from: RawFd,
    },
    Sockets(SocketPlan),
    Pin(usize),
    NoCoreDumps,
    NoAddressRandomization,
    NoNewPrivileges,
    KeepOnlyCapabilities(CapabilitySet),
    /// Has a capability outlast `execve` for any user.
    PassOnCapability(CapabilitySet),
    Landlock {
        ruleset: RawFd,
    },
    Seccomp(Filter),
}

impl Step {
    pub(super) fn optional(self) -> Self {
        Self::Try(Box::new(self))
    }

    /// Completes "cannot ...".
    pub(super) fn describe(&self) -> String {
        match self {
            Self::Try(step) => step.describe(),
            Self::MakeMountsPrivate => "change mounts in a user namespace".into(),
            Self::LoopbackUp => "bring up the loopback interface".into(),
            Self::Write { path, .. } => format!("write {path:?}"),
            Self::MakeDir { path, .. }
            | Self::MakeFile { path }
            | Self::Whiteout { path }
            | Self::Symlink { path, .. } => {
                format!("create {path:?}")
            }
            Self::Mount { fs_type, .. } => format!("mount a file system of type {fs_type:?}"),
            Self::Overlay { host, .. } => format!("mount an overlay on {host:?}"),
            Self::BindReadOnly { host, .. } => format!("mount {host:?} read-only"),
            Self::Cover { path, .. } => format!("cover {path:?}"),
            Self::Sockets(_) => "open the socket that --listen names".into(),
            Self::EnterRoot(_) => "change the root directory".into(),
            Self::ChangeDir(path) => format!("enter {path:?}"),
            Self::NewSession => "start a session".into(),
            Self::DieWithInit => "set the parent-death signal".into(),
            Self::Open { path, .. } => format!("open {path:?}"),
            Self::Duplicate { fd, .. } => format!("open descriptor {fd}, which `ulimit -n` must exceed"),
            Self::Pin(cpu) => format!("pin the target to CPU {cpu}"),
            Self::NoCoreDumps => "turn core dumps off".into(),
            Self::NoAddressRandomization => "turn address randomization off".into(),
            Self::NoNewPrivileges | Self::KeepOnlyCapabilities(_) | Self::PassOnCapability(_) => {
                "drop privileges".into()
            }
            Self::Landlock { .. } => "apply the Landlock rules".into(),
            Self::Seccomp(_) => "install a seccomp filter".into(),
        }
    }

    /// # Safety
    /// Only for a child of the fuzzer: it replaces descriptors that the fuzzer's objects own.
    pub(super) unsafe fn run(&self) -> Result<()> {
        match self {
            // SAFETY: the caller's promise.
            Self::Try(step) => unsafe { step.run() }.or(Ok(())),
            Self::MakeMountsPrivate => {
                mount::mount_change(c"/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)
            }
            Self::LoopbackUp => loopback_up(),
            Self::Write { path, value } => {
                rustix::io::write(fs::open(*path, OFlags::WRONLY, Mode::empty())?, value).map(drop)
            }
            Self::MakeDir { path, mode } => {
                fs::mkdir(&**path, Mode::empty())?;
                fs::chmod(&**path, Mode::from_raw_mode(*mode))
            }
            Self::MakeFile { path } => {
                fs::open(&**path, OFlags::CREATE | OFlags::EXCL, Mode::RUSR | Mode::WUSR).map(drop)
            }
            Self::Whiteout { path } => {
                fs::mknodat(fs::CWD, &**path, fs::FileType::CharacterDevice, Mode::empty(), 0)
            }
            Self::Cover { path, with } => mount::mount_bind(&**with, &**path),
            // SAFETY: the caller's promise.
            Self::Sockets(plan) => unsafe { plan.run() },
            Self::Symlink { path, to } => fs::symlink(&**to, &**path),
            Self::Mount { path, fs_type, flags, options } => {
                mount::mount(*fs_type, &**path, *fs_type, *flags, &**options)
            }
            Self::Overlay { path, host, options } => overlay(host, path, options),
            Self::BindReadOnly { path, host, devices } => bind_read_only(host, path, *devices),
            Self::EnterRoot(root) => {
                mount::mount_bind_recursive(&**root, &**root)?;
                process::chdir(&**root)?;
                process::pivot_root(c".", c".")?;
                mount::unmount(c".", UnmountFlags::DETACH)
            }
            Self::ChangeDir(path) => process::chdir(&**path),
            Self::NewSession => process::setsid().map(drop),
            Self::DieWithInit => process::set_parent_process_death_signal(Some(Signal::KILL)),
            Self::Open { fd, path, flags } => {
                // SAFETY: the caller's promise.
                unsafe { move_descriptor(fs::open(&**path, *flags, Mode::empty())?, &[*fd]) }
            }
            Self::Duplicate { fd, from } => {
                // SAFETY: the caller's promise.
                unsafe { syscall(libc::SYS_dup2, [*from as usize, *fd as usize]) }.map(drop)
            }
            Self::Pin(CpuSet::MAX_CPU..) => Err(Errno::INVAL),
            Self::Pin(cpu) => {
                let mut cpus = CpuSet::new();
                cpus.set(*cpu);
                thread::sched_setaffinity(None, &cpus)
            }
            Self::NoCoreDumps => {
                // A piped `core_pattern` ignores every limit but 1, which is also too small for a file.
                let set =
                    |limit| process::setrlimit(Resource::Core, Rlimit { current: limit, maximum: limit });
                set(Some(1)).or_else(|_| set(Some(0)))
            }
            Self::NoAddressRandomization => {
                // SAFETY: takes no pointer.
                unsafe { syscall(libc::SYS_personality, [libc::ADDR_NO_RANDOMIZE as usize]) }.map(drop)
            }
            Self::NoNewPrivileges => thread::set_no_new_privs(true),
            Self::KeepOnlyCapabilities(wanted) => keep_only_capabilities(*wanted),
            Self::PassOnCapability(capability) => {
                let sets = CapabilitySets { inheritable: *capability, ..thread::capabilities(None)? };
                thread::set_capabilities(None, sets)?;
                thread::configure_capability_in_ambient_set(*capability, true)
            }
            Self::Landlock { ruleset } => {
                // SAFETY: takes no pointer.
                unsafe { syscall(libc::SYS_landlock_restrict_self, [*ruleset as usize]) }.map(drop)
            }
            Self::Seccomp(filter) => filter.install(),
        }
    }
}

fn loopback_up() -> Result<()> {
    let socket = rustix::net::socket(AddressFamily::UNIX, SocketType::DGRAM, None)?;
    // A `struct ifreq`: the name, then the flags at offset 16.
    let mut request = [0u8; size_of::<libc::ifreq>()];
    request[..2].copy_from_slice(b"lo");
    request[libc::IFNAMSIZ] = libc::IFF_UP as u8;
    let args = [socket.as_raw_fd() as usize, libc::SIOCSIFFLAGS as usize, address(&raw mut request)];
    // SAFETY: the request has the size that the kernel reads.
    unsafe { syscall(libc::SYS_ioctl, args) }.map(drop)
}

fn overlay(host: &CStr, path: &CStr, options: &CStr) -> Result<()> {
    // The options name the lower directory as ".", so that no character in its name needs escaping.
    if process::chdir(host).is_err() {
        return Ok(());
    }
    match mount::mount(c"overlay", path, c"overlay", NO_DEVICES_OR_SETUID, options) {
        // FAT cannot be a lower layer. A read-only mount would leave sockets and FIFOs reachable, but it has none.
        Err(Errno::INVAL)
            if [MSDOS_SUPER_MAGIC, EXFAT_SUPER_MAGIC].contains(&(fs::statfs(c".")?.f_type as u32)) =>
        {
            bind_read_only(host, path, false)
        }
        result => result,
    }
}

fn bind_read_only(host: &CStr, path: &CStr, devices: bool) -> Result<()> {
    if mount::mount_bind(host, path).is_err() {
        return Ok(());
    }
    let no_devices = if devices { 0 } else { libc::MOUNT_ATTR_NODEV };
    let attributes = [libc::MOUNT_ATTR_RDONLY | libc::MOUNT_ATTR_NOSUID | no_devices, 0, 0, 0];
    let args = [libc::AT_FDCWD as usize, address(path), 0, address(&attributes), size_of_val(&attributes)];
    // SAFETY: the path ends in a zero, and `attributes` is a `struct mount_attr` of the size given.
    unsafe { syscall(libc::SYS_mount_setattr, args) }.map(drop)
}

fn keep_only_capabilities(wanted: CapabilitySet) -> Result<()> {
    let kept = thread::capabilities(None)?.permitted & wanted;
    // Root would seem to regain the bounding set in `execve`, which turns address randomization back on.
    // Whoever may not shrink that set is held by `no_new_privs`.
    for capability in (0..64).map(|bit| CapabilitySet::from_bits_retain(1 << bit)) {
        if !kept.contains(capability) && thread::remove_capability_from_bounding_set(capability).is_err() {
            break;
        }
    }
    let sets = CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() };
    thread::set_capabilities(None, sets)
}
