//! Plans one launch as a list of steps, and has init carry it out.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;
use rustix::process::geteuid;
use rustix::thread::CapabilitySet;

use super::child::{Plan, Strings};
use super::command::{self, c_string};
use super::guard::{self, Guard};
use super::init::Init;
use super::network::{self, ClientSockets, HostSocketFile, SocketPlan, message_pair};
use super::scratch::Scratch;
use super::seccomp::Filter;
use super::step::Step;
use super::{Instance, Sandbox, SandboxKind, allowance, policy, view};
use crate::{Activation, Error, Listen};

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

impl Sandbox {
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
        let (ours, theirs) = message_pair()
            .and_then(|pair| rustix::net::sockopt::set_socket_passcred(&pair.0, true).map(|()| pair))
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
            resident_limit: self.target.resident_limit.unwrap_or_else(allowance::default_resident_limit),
        };
        let init = Init::start(plan, ours)?;
        // Now only the children hold their end, so their death is seen.
        drop((passed, theirs));
        let mut instance = Instance::attach(init, scratch, input, self.input_is_stdin(), launch.steady)?;
        instance.client = courier.map_or_default(|courier| ClientSockets::receive(courier.as_fd()));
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
        let (ours, theirs) = message_pair().map_err(Error::setup("create a socket pair"))?;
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
        // A host's BBR would hold bytes back on a timer, while the daemon and its client both look idle.
        let no_pacing = Step::Write { path: c"/proc/sys/net/ipv4/tcp_congestion_control", value: b"reno" };
        let mut steps = vec![low_ports.optional(), no_lingering.optional(), no_pacing.optional()];
        steps.extend(view::plan(self.program.root(), &self.places(), &self.service, input)?);
        steps.push(Step::LoopbackUp);
        if let Ok(directory) = self.program.root().resolve(Path::new(".")) {
            steps.push(Step::ChangeDir(c_string(directory)?).optional());
        }
        Ok(steps)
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
