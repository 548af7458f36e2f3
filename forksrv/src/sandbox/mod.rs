//! Starts a target where it cannot hurt the host.
//!
//! The fuzzer plans a launch as a list of steps and starts an init process, which builds the sandbox,
//! starts the target, and ends everything when the fuzzer hangs up or dies. See `docs/sandbox.md`.

mod allowance;
mod census;
mod child;
mod command;
mod fifos;
pub(crate) mod guard;
mod init;
mod input_path;
mod instance;
mod launch;
mod network;
mod policy;
mod scratch;
pub(crate) mod seccomp;
mod service;
mod step;
mod sys;
pub(crate) mod tracee;
mod view;
mod watch;

#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use ptfuzz_abi::identity::Identity;
use rustix::process::{getegid, geteuid, getgroups};

pub(crate) use self::census::{Census, OpenSocket};
use self::guard::Guard;
pub(crate) use self::init::{KillSwitch, ends_within};
pub use self::instance::Instance;
pub use self::launch::Launch;
pub(crate) use self::network::{ClientSockets, unix_address};
use self::service::ServiceFiles;
pub(crate) use self::sys::ShortPath;
pub(crate) use self::tracee::ProcessMemory;
use crate::{Error, Listen, ProcessStatus, Program, Target};

/// The only devices that a target can open.
const HARMLESS_DEVICES: [&str; 5] = ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom"];

/// What keeps a target from the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SandboxKind {
    /// Its own processes, network and throw-away view of the files.
    Namespaces,
    /// Landlock and seccomp: it writes only to its scratch directory, and has no network.
    Landlock,
    /// Nothing, at the user's request.
    None,
}

impl fmt::Display for SandboxKind {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::Namespaces => "namespaces",
            Self::Landlock => "landlock",
            Self::None => "none",
        })
    }
}

/// A checked target and a way to confine it that works on this machine.
#[derive(Clone, Debug)]
pub struct Sandbox {
    target: Target,
    program: Program,
    kind: SandboxKind,
    /// Matters only to [`SandboxKind::Landlock`].
    landlock: landlock::ABI,
    /// What the target may read under Landlock.
    readable: Vec<PathBuf>,
    service: ServiceFiles,
    guard: Option<Guard>,
}

impl Sandbox {
    /// Checks the program, and takes the best kind of sandbox in which a trial launch succeeds.
    pub fn new(target: &Target) -> Result<Self, Error> {
        if target.no_sandbox {
            return Self::with_kind(target, SandboxKind::None);
        }
        let namespaces = match Self::with_kind(target, SandboxKind::Namespaces) {
            Err(error @ Error::Setup { .. }) if target.rootfs.is_some() => {
                return Err(Error::RootfsNeedsNamespaces(error.to_string()));
            }
            Err(error @ Error::Setup { .. }) if target.listen.is_some() => {
                // If the same target without a socket can start, the socket is at fault.
                let plain = Target { listen: None, activation: None, ..target.clone() };
                return Err(match Self::with_kind(&plain, SandboxKind::Namespaces) {
                    Ok(_) => error,
                    Err(_) => Error::ListenNeedsNamespaces(error.to_string()),
                });
            }
            Err(error @ Error::Setup { .. }) => error,
            settled => return settled,
        };
        tracing::debug!("falling back on Landlock: {namespaces}");
        Self::with_kind(target, SandboxKind::Landlock).map_err(|error| match error {
            Error::Setup { .. } => Error::NoSandbox { namespaces: namespaces.into(), landlock: error.into() },
            other => other,
        })
    }

    /// As [`new`](Self::new), with no choice of kind.
    pub fn with_kind(target: &Target, kind: SandboxKind) -> Result<Self, Error> {
        if rustix::process::getuid() == geteuid() {
            // File capabilities, as for the observer, make a process and its children untraceable even by
            // itself. The kernel still keeps out every process that lacks those capabilities.
            let _ = nix::sys::prctl::set_dumpable(true);
        }
        // Processes are found, changed and killed by the ids that it lists.
        if ProcessStatus::read("/proc/self").number("Pid") != Some(std::process::id().into()) {
            return Err(Error::ForeignProc);
        }
        let program = Program::resolve(target)?;
        if target.rootfs.is_some() && kind != SandboxKind::Namespaces {
            return Err(Error::RootfsNeedsNamespaces(format!("the sandbox is {kind}")));
        }
        if target.listen.is_some() && kind == SandboxKind::Landlock {
            return Err(Error::ListenNeedsNamespaces(format!("the sandbox is {kind}")));
        }
        let mut target = target.clone();
        if target.extension.as_ref().is_some_and(|extension| extension.as_bytes().contains(&b'/')) {
            return Err(Error::BadExtension);
        }
        if let Some(path) = target.input_path.take() {
            target.input_path = Some(match kind {
                SandboxKind::Namespaces => input_path::resolve(program.root(), &path)?,
                _ => input_path::redirect(&mut target, &path)?,
            });
        }
        let landlock = match kind {
            SandboxKind::Landlock => policy::landlock_version()?,
            _ => landlock::ABI::Unsupported,
        };
        let service = match kind {
            SandboxKind::Namespaces => ServiceFiles::survey(&target, &program),
            _ => ServiceFiles::default(),
        };
        let mut sandbox =
            Self { target, program, kind, landlock, readable: Vec::new(), service, guard: None };
        if kind == SandboxKind::Landlock {
            sandbox.readable = fifos::readable_paths(&sandbox.places());
        }
        sandbox.try_out()?;
        Ok(match sandbox.target.guarded_end {
            Some(end) => sandbox.guarded(end)?,
            None => sandbox,
        })
    }

    /// Makes a trial launch, unless the same has just succeeded: a command needs several sandboxes for one target.
    fn try_out(&self) -> Result<(), Error> {
        thread_local! {
            /// Each thread has its own, as it has its own seccomp filters and credentials.
            static PASSED: RefCell<Option<(SandboxKind, Target)>> = const { RefCell::new(None) };
        }
        // On the host's network, another instance may have the socket just now.
        let activation = self.target.activation.filter(|_| self.kind != SandboxKind::None);
        let target = Target { activation, guarded_end: None, ..self.target.clone() };
        let trial = Some((self.kind, target.clone()));
        if PASSED.with_borrow(|passed| *passed != trial) {
            Self { target, ..self.clone() }.spawn(&Launch::default())?;
            PASSED.set(trial);
        }
        Ok(())
    }

    /// The kind that is in force.
    pub fn kind(&self) -> SandboxKind {
        self.kind
    }

    /// The program under test.
    pub fn program(&self) -> &Program {
        &self.program
    }

    /// Whether the input file is the target's descriptor 0. [`Instance::input_path`] names it either way.
    pub fn input_is_stdin(&self) -> bool {
        self.target.input_path.is_none() && !self.target.has_placeholder() && self.listen().is_none()
    }

    /// For a daemon, the socket on which it takes its input.
    pub fn listen(&self) -> Option<&Listen> {
        self.target.listen.as_ref()
    }

    /// The limit on the target's address space. A launch does not apply it.
    pub fn memory_limit(&self) -> Option<u64> {
        self.target.memory_limit
    }

    /// The exit status with which the target counts as crashed.
    pub fn crash_exit_code(&self) -> Option<u8> {
        self.target.crash_exit_code
    }

    /// The credentials that the target believes it starts with: the user's.
    pub fn identity(&self) -> Identity {
        let groups: Vec<_> = getgroups().unwrap_or_default().iter().map(|group| group.as_raw()).collect();
        Identity::new(geteuid().as_raw(), getegid().as_raw(), &groups)
    }

    /// The directories where the target is likely to work.
    fn places(&self) -> Vec<PathBuf> {
        let variables =
            ["HOME", "XDG_RUNTIME_DIR"].into_iter().filter_map(std::env::var_os).map(PathBuf::from);
        let usual =
            [".", "/tmp", "/var/tmp", "/run/lock"].map(Path::new).into_iter().chain([self.program.path()]);
        let args = self.target.args.iter().map(|arg| command::path_in(arg));
        let named = args.chain(self.target.env.iter().map(|(_, value)| Path::new(value)));
        let paths = usual.chain(named).map(Path::to_owned).chain(variables);
        let root = self.program.root();
        let directory = |part: &Path| root.resolve(part).ok().filter(|found| root.on_host(found).is_dir());
        paths.filter_map(|path| path.ancestors().find_map(directory)).collect()
    }
}
