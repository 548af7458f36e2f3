//! Starts a target where it cannot hurt the host.
//!
//! The fuzzer plans a launch as a list of [`Step`]s and starts an init process, which builds the sandbox,
//! starts the target, and ends everything when the fuzzer hangs up or dies. See `docs/sandbox.md`.

mod census;
mod child;
mod command;
mod fifos;
pub(crate) mod guard;
mod init;
mod input_path;
mod instance;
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

use std::fmt;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use ptfuzz_abi::identity::Identity;
use rustix::fs::OFlags;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use rustix::process::{getegid, geteuid, getgroups};
use rustix::thread::CapabilitySet;

pub(crate) use self::census::{Census, OpenSocket};
use self::child::{Plan, Strings};
use self::command::c_string;
use self::guard::Guard;
use self::init::Init;
pub(crate) use self::init::{KillSwitch, ends_within};
pub use self::instance::Instance;
pub(crate) use self::network::{ClientSockets, unix_address};
use self::network::{HostSocketFile, SocketPlan};
use self::scratch::Scratch;
use self::seccomp::Filter;
use self::service::ServiceFiles;
use self::step::Step;
pub(crate) use self::sys::ShortPath;
pub use self::tracee::ProcessMemory;
use crate::{Activation, Error, Listen, Program, Target};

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

/// The settings of one launch.
#[derive(Clone, Copy, Debug, Default)]
pub struct Launch<'a> {
    /// `None` is `/dev/null`. The sandbox does not protect a file that is handed in, so use a pipe or memfd.
    pub stdout: Option<BorrowedFd<'a>>,
    /// As `stdout`.
    pub stderr: Option<BorrowedFd<'a>>,
    /// More descriptors, each with the number above 2 that it gets in the target.
    pub extra_fds: &'a [(BorrowedFd<'a>, RawFd)],
    /// The core to pin the target to; with `None` it runs wherever the calling thread may.
    pub cpu: Option<usize>,
    /// Gives the same addresses and `AT_RANDOM` bytes each time, and hides the vDSO.
    pub steady: bool,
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
        // On the host's network, another instance may have the socket just now.
        let activation = sandbox.target.activation.take_if(|_| kind == SandboxKind::None);
        sandbox.spawn(&Launch::default())?;
        sandbox.target.activation = sandbox.target.activation.or(activation);
        Ok(match sandbox.target.guarded_end {
            Some(end) => sandbox.guarded(end)?,
            None => sandbox,
        })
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

    /// Starts the target and leaves it before its first instruction, at the syscall-exit stop of `execve`.
    ///
    /// The calling thread has seized it with the options `TRACEEXEC`, `TRACESYSGOOD` and `EXITKILL`.
    pub fn spawn(&self, launch: &Launch) -> Result<Instance, Error> {
        self.spawn_filtered(launch, None)
    }

    /// As [`spawn`](Self::spawn), under one more seccomp filter.
    pub(crate) fn spawn_filtered(&self, launch: &Launch, filter: Option<Filter>) -> Result<Instance, Error> {
        let image = self.guard.as_ref().map(Guard::file).transpose();
        let image = image.map_err(Error::setup("store the guarded allocator"))?;
        let image_fd = image.as_ref().map(|image| (image.as_fd(), guard::IMAGE_FD));
        let launch = &Launch { extra_fds: &[launch.extra_fds, image_fd.as_slice()].concat(), ..*launch };
        let input = self.input_location();
        let scratch = match self.kind {
            SandboxKind::Namespaces => Scratch::InView,
            _ => Scratch::on_host(&input)?,
        };
        let input = scratch.path().join(input);
        let (ours, theirs) =
            net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)
                .and_then(|pair| net::sockopt::set_socket_passcred(&pair.0, true).map(|()| pair))
                .map_err(Error::setup("create a socket pair"))?;
        let mut passed = Passed { copies: Vec::new(), taken: launch.extra_fds };
        let channel = passed.add(theirs.as_fd())?;

        let mut steps = self.init_steps(&input)?;
        let first_target_step = steps.len();
        steps.extend(self.launch_steps(launch, &input, &mut passed)?);
        let courier =
            self.listen().map(|listen| self.plan_sockets(listen, &mut steps, &mut passed)).transpose()?;
        steps.extend(self.confining_steps(&scratch, &mut passed)?);
        steps.extend(filter.map(Step::Seccomp));
        let plan = Plan {
            steps,
            first_target_step,
            program: c_string(self.program.path())?,
            argv: Strings::new(command::arguments(&self.target, &input)?),
            envp: Strings::new(command::environment(&self.target, &scratch.temporary())?),
            tells_pid: self.target.activation == Some(Activation::Systemd),
            channel,
            descriptors: passed.numbers(),
            host_scratch: scratch.host_path().map(c_string).transpose()?,
            resident_limit: self.target.resident_limit.unwrap_or_else(watch::default_resident_limit),
        };
        let init = Init::start(plan, ours)?;
        // Now only the children hold their end, so their death is seen.
        drop((passed, theirs));
        let mut instance = Instance::attach(init, scratch, input, self.input_is_stdin(), launch.steady)?;
        instance.client = courier.map(|courier| ClientSockets::receive(courier.as_fd())).unwrap_or_default();
        if self.kind == SandboxKind::None && self.target.activation.is_some() {
            instance.socket_file =
                self.listen().and_then(Listen::file).map(|path| HostSocketFile(path.into()));
        }
        if let Some(guard) = &self.guard {
            guard
                .install(instance.pid())
                .map_err(Error::setup("put the guarded allocator into the target"))?;
        }
        Ok(instance)
    }

    /// Adds the step that makes a daemon's sockets, and gives the end on which the client's arrive.
    fn plan_sockets(
        &self,
        listen: &Listen,
        steps: &mut Vec<Step>,
        passed: &mut Passed,
    ) -> Result<OwnedFd, Error> {
        let (ours, theirs) = ClientSockets::courier().map_err(Error::setup("create a socket pair"))?;
        let has_own_network = self.kind == SandboxKind::Namespaces;
        let plan =
            SocketPlan::new(listen, self.target.activation, has_own_network, passed.add(theirs.as_fd())?);
        steps.push(Step::Sockets(plan.map_err(Error::setup("use the socket that --listen names"))?));
        Ok(ours)
    }

    /// The input file's name in the scratch directory, or its absolute path.
    fn input_location(&self) -> PathBuf {
        let named =
            || Path::new("input").with_added_extension(self.target.extension.as_deref().unwrap_or_default());
        self.target.input_path.clone().unwrap_or_else(named)
    }

    fn init_steps(&self, input: &Path) -> Result<Vec<Step>, Error> {
        if self.kind != SandboxKind::Namespaces {
            return Ok(Vec::new());
        }
        let low_ports = Step::Write { path: c"/proc/sys/net/ipv4/ip_unprivileged_port_start", value: b"0" };
        // A closed connection would otherwise keep the client from using its port again.
        let no_lingering = Step::Write { path: c"/proc/sys/net/ipv4/tcp_max_tw_buckets", value: b"0" };
        let mut steps = vec![low_ports.optional(), no_lingering.optional()];
        steps.extend(view::plan(self.program.root(), &self.places(), &self.service, input)?);
        steps.push(Step::LoopbackUp);
        if let Ok(directory) = self.program.root().resolve(Path::new(".")) {
            steps.push(Step::ChangeDir(c_string(directory)?).optional());
        }
        Ok(steps)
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

    fn launch_steps(&self, launch: &Launch, input: &Path, passed: &mut Passed) -> Result<Vec<Step>, Error> {
        // These are opened inside, where the target cannot change the host's /dev/null through them.
        let stdin = if self.input_is_stdin() { input } else { Path::new("/dev/null") };
        let mut steps = vec![
            Step::NewSession,
            Step::NoCoreDumps,
            Step::Open { fd: 0, path: c_string(stdin)?, flags: OFlags::RDONLY },
        ];
        let extra = launch.extra_fds.iter().map(|&(from, fd)| (Some(from), fd));
        for (from, fd) in [(launch.stdout, 1), (launch.stderr, 2)].into_iter().chain(extra) {
            steps.push(match from {
                Some(from) => Step::Duplicate { fd, from: passed.add(from)? },
                None => Step::Open { fd, path: c"/dev/null".into(), flags: OFlags::WRONLY },
            });
        }
        steps.extend(launch.cpu.map(Step::Pin));
        steps.extend(launch.steady.then(|| Step::NoAddressRandomization.optional()));
        Ok(steps)
    }

    fn confining_steps(&self, scratch: &Scratch, passed: &mut Passed) -> Result<Vec<Step>, Error> {
        // Root's target must reach files of other users, such as the home directory that sudo was run in.
        // The sandbox keeps it from changing them.
        let kept = if geteuid().is_root() { CapabilitySet::DAC_OVERRIDE } else { CapabilitySet::empty() };
        let mut steps = vec![Step::NoNewPrivileges];
        match self.kind {
            SandboxKind::Namespaces => {
                // It reaches no further than the sandbox's own process ids, which it lets the agent choose.
                let chooses_ids = CapabilitySet::CHECKPOINT_RESTORE;
                steps.extend([
                    Step::KeepOnlyCapabilities(kept | chooses_ids),
                    Step::PassOnCapability(chooses_ids).optional(),
                    Step::Seccomp(policy::namespace_filter()),
                ]);
            }
            SandboxKind::Landlock => steps.extend([
                Step::KeepOnlyCapabilities(kept),
                Step::Landlock {
                    ruleset: passed.add(
                        policy::landlock_ruleset(self.landlock, &self.readable, scratch.path())?.as_fd(),
                    )?,
                },
                Step::Seccomp(policy::landlock_filter(self.landlock)),
            ]),
            SandboxKind::None => {}
        }
        steps.push(Step::DieWithInit);
        Ok(steps)
    }
}

/// Copies of descriptors for the children, at numbers that setting up the target does not overwrite.
struct Passed<'a> {
    copies: Vec<OwnedFd>,
    taken: &'a [(BorrowedFd<'a>, RawFd)],
}

impl Passed<'_> {
    fn add(&mut self, fd: BorrowedFd) -> Result<RawFd, Error> {
        let mut lowest = network::SYSTEMD_FD + 1;
        loop {
            let copy =
                rustix::io::fcntl_dupfd_cloexec(fd, lowest).map_err(Error::setup("copy a descriptor"))?;
            let number = copy.as_raw_fd();
            if self.taken.iter().all(|&(_, taken)| taken != number) {
                self.copies.push(copy);
                return Ok(number);
            }
            lowest = number + 1;
        }
    }

    fn numbers(&self) -> Vec<RawFd> {
        let mut numbers: Vec<_> = self.copies.iter().map(AsRawFd::as_raw_fd).collect();
        numbers.sort_unstable();
        numbers
    }
}
