//! Getting a target to its snapshot point, or saying why it does not get there.

use std::time::Duration;

use ptfuzz_abi::mailbox::End;

use super::session::{EarlyForks, Lost, Session};
use super::watch::Watch;
use crate::printable::printable_path;
use crate::{Config, Error, Native, Sandbox, Tracer, printable_tail};

/// How long the target may take to get to its input.
pub const START_LIMIT: Duration = Duration::from_secs(10);

pub fn start_session(
    sandbox: &Sandbox,
    config: &Config,
    tracer: Tracer,
    cpu: usize,
    early_forks: EarlyForks,
    watch: Option<Watch>,
) -> Result<Session, Error> {
    let translate = matches!(tracer, Tracer::Soft | Tracer::PtEmulated);
    let mut session = Session::launch(sandbox, config, translate, cpu, early_forks, watch)?;
    let path = printable_path(sandbox.program().path());
    let stop = session.await_snapshot_point(START_LIMIT);
    if let Ok(None) = stop {
        return Ok(session);
    }
    let sockets = session.sockets();
    let ending = match stop {
        _ if config.target.listen.is_none() && !sockets.is_empty() => {
            return Err(Error::ForgotListen { path, sockets });
        }
        _ if session.early_forks == EarlyForks::Made => {
            let watch = session.watch.take();
            drop(session);
            return start_session(sandbox, config, tracer, cpu, EarlyForks::Refused, watch);
        }
        Ok(Some(End::Exited(status))) => format!("exited with status {status}"),
        Ok(Some(End::Signalled(signal))) => format!("died of signal {signal}"),
        Ok(Some(End::Stopped)) if config.target.listen.is_some() => "went idle".into(),
        Ok(_) | Err(Lost::Stuck) => format!("ran for {} s", START_LIMIT.as_secs()),
        Err(Lost::Died) => "was killed".into(),
        Err(Lost::Broken(why)) => return Err(Error::Agent { path, why }),
        Err(Lost::Fatal(error)) => return Err(error),
    };
    if let Some(error) = session.breakpoints.explain(&ending) {
        return Err(error);
    }
    drop(session);
    // The campaign's stderr is /dev/null, so ask the untouched binary what it has to say.
    let run = Native::from(sandbox.clone()).run(&[], Duration::from_secs(1), true)?;
    let said = printable_tail(&run.stderr);
    let stderr = if said.is_empty() { said } else { format!("\nits stderr:\n{said}") };
    let blames_memory =
        ["failed to map", "memory", "alloc"].iter().any(|sign| stderr.to_lowercase().contains(sign));
    Err(if config.target.memory_limit.is_some() && blames_memory {
        Error::TooLittleMemory { path, ending, stderr }
    } else if stderr.contains("error while loading shared libraries") {
        Error::MissingLibrary { path, stderr }
    } else if let Some(socket) = config.target.listen.clone() {
        // The native run has got further, or it would have said why not.
        Error::Agent { path, why: format!("under ptfuzz it {ending} before it waited on {socket}") }
    } else if let Some(input) = config.target.input_path.as_ref().filter(|_| !config.target.has_placeholder())
    {
        Error::InputPathNotOpened { path, ending, input: printable_path(input), stderr }
    } else {
        Error::InputNotRead { path, ending, stderr }
    })
}
