//! Proof that a tracer works on this machine, before a campaign relies on it.
//!
//! A built-in [`routine`] runs in a real [`Executor`], and its edges are known without running it. The software
//! tracer, our PT decoder and libipt must each report exactly those.

pub(crate) mod routine;
#[cfg(test)]
mod tests;
mod trial;

use std::path::Path;
use std::{fmt, fs, io, panic, thread};

use self::routine::Stored;
use crate::pt::{Setup, TracedCode};
use crate::{Config, Error, Executor, Sandbox, SandboxKind, Target, Tracer};

/// One way of tracing that did not work. It displays as the cause.
#[derive(Debug)]
pub struct Failure {
    /// The way of capturing that was tried.
    pub setup: Setup,
    /// What went wrong.
    pub cause: String,
    /// The PT trace at fault and its code.
    pub evidence: Option<Box<(Vec<u8>, TracedCode)>>,
}

impl Failure {
    /// Writes the cause, and any trace in the form that `ptfuzz decode` takes.
    pub fn save(&self, folder: &Path) -> io::Result<()> {
        fs::create_dir_all(folder)?;
        fs::write(folder.join("cause.txt"), format!("{}\n{:?}\n", self.cause, self.setup))?;
        let Some((trace, code)) = self.evidence.as_deref() else { return Ok(()) };
        fs::write(folder.join("trace.pt"), trace)?;
        code.save(folder)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.cause)
    }
}

/// What a check of PT found.
#[derive(Debug)]
pub struct Checked {
    /// The fastest way of capturing that passed.
    pub working: Option<Setup>,
    /// The faster ways, or all of them. The usual way is the first.
    pub failures: Vec<Failure>,
}

impl Checked {
    /// The verdict on one line.
    pub fn summary(&self) -> String {
        let Some(first) = self.failures.first() else { return "Intel PT passed its self-check".into() };
        let without = match self.working {
            None => return format!("Intel PT failed its self-check: {first}"),
            Some(Setup { no_filters: true, no_holder: true, .. }) => "address filters and a shared ring",
            Some(Setup { no_filters: true, .. }) => "address filters",
            Some(_) => "a shared ring",
        };
        format!("Intel PT passed its self-check only without {without}, which is slower: {first}")
    }
}

/// The routine, ready to be run as some other target would be.
pub struct SelfCheck {
    config: Config,
    _file: Stored,
}

impl SelfCheck {
    /// Takes the reset, the core, the way of capturing and the use of a sandbox from `like`.
    pub fn new(like: &Config) -> Result<Self, Error> {
        let file = Stored::new().map_err(Error::setup("store the self-check's program in TMPDIR"))?;
        let target =
            Target { program: file.path().into(), no_sandbox: like.target.no_sandbox, ..Target::default() };
        let config = Config {
            target,
            reset: like.reset,
            cpu: like.cpu,
            pt: like.pt,
            no_observer: true,
            ..Config::default()
        };
        Ok(Self { config, _file: file })
    }

    /// Tries to start the routine in one kind of sandbox.
    pub fn sandbox(&self, kind: SandboxKind) -> Result<(), Error> {
        when_not_busy(|| Sandbox::with_kind(&self.config.target, kind)).map(drop)
    }

    /// Checks the software tracer.
    pub fn soft(&self) -> Result<(), Failure> {
        self.try_out(Tracer::Soft, self.config.pt)
    }

    /// Checks [`Tracer::Pt`] or its emulation, giving up the address filters and the holder until it passes.
    pub fn pt(&self, tracer: Tracer) -> Checked {
        // If the software tracer too disagrees with the known edges, no way of capturing is to blame.
        if let Err(failure) = self.soft() {
            return Checked { working: None, failures: vec![failure] };
        }
        let (wanted, mut failures) = (self.config.pt, Vec::new());
        for (no_filters, no_holder) in [(false, false), (true, false), (false, true), (true, true)] {
            if wanted.no_filters && !no_filters || wanted.no_holder && !no_holder {
                continue;
            }
            let setup = Setup { no_filters, no_holder, ..wanted };
            match self.try_out(tracer, setup) {
                Ok(()) => return Checked { working: Some(setup), failures },
                Err(failure) => failures.push(failure),
            }
        }
        Checked { working: None, failures }
    }

    /// On a thread of its own, because an executor pins its thread and takes that thread's one PT event.
    fn try_out(&self, tracer: Tracer, setup: Setup) -> Result<(), Failure> {
        let failure = |cause| Failure { setup, cause, evidence: None };
        let pt = Setup { fixed_ring: Some(trial::RING_SIZE), ..setup };
        let config = Config { pt, ..self.config.clone() };
        let attempt = || {
            // Some runs are meant to lose their trace, and a failure is reported as a whole.
            let _quiet = tracing::subscriber::set_default(tracing::subscriber::NoSubscriber::new());
            let started = when_not_busy(|| Executor::start_unchecked(&config, (tracer, String::new())));
            let mut executor = started.map_err(|error| failure(error.to_string()))?;
            trial::run(&mut executor).map_err(|cause| {
                let evidence = executor.last_trace().map(<[u8]>::to_vec).zip(executor.traced_code());
                Failure { evidence: evidence.map(Box::new), ..failure(cause) }
            })
        };
        thread::scope(|scope| match thread::Builder::new().spawn_scoped(scope, attempt) {
            Ok(thread) => thread.join().unwrap_or_else(|payload| panic::resume_unwind(payload)),
            Err(error) => Err(failure(format!("cannot start a thread: {error}"))),
        })
    }
}

/// A child that another thread forked while the file was being written holds it open for a moment.
pub(crate) fn when_not_busy<T>(start: impl Fn() -> Result<T, Error>) -> Result<T, Error> {
    for _ in 0..100 {
        match start() {
            Err(Error::Exec { cause, .. }) if cause.kind() == io::ErrorKind::ExecutableFileBusy => {
                thread::sleep(std::time::Duration::from_millis(10));
            }
            settled => return settled,
        }
    }
    start()
}
