//! A native run of a daemon: a client talks to it over a real socket. See `docs/conversations.md`.

mod client;
mod connection;
mod waiters;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{fmt, io, panic, thread};

use ebpf::Idleness;

use self::client::{Client, Stop};
use super::output::Output;
use crate::sandbox::KillSwitch;
use crate::{Error, Instance, Listen, Outcome, Sandbox, printable_path, printable_tail};

/// Idleness observers that no run is using. Loading one takes longer than most runs.
#[derive(Clone, Default)]
pub(super) struct Observers {
    spare: Arc<Mutex<Vec<Idleness>>>,
    pub declined: bool,
}

impl fmt::Debug for Observers {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_struct("Observers").field("declined", &self.declined).finish_non_exhaustive()
    }
}

impl Observers {
    fn spare(&self) -> MutexGuard<'_, Vec<Idleness>> {
        self.spare.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// One that follows `instance`, if eBPF is permitted.
    fn take_for(&self, instance: &Instance) -> Option<Idleness> {
        if self.declined {
            return None;
        }
        let spare = self.spare().pop();
        let mut observer = spare.or_else(|| Idleness::load().ok())?;
        observer.follow(instance.pidfd()).is_ok().then_some(observer)
    }

    fn put_back(&self, mut observer: Idleness) {
        observer.let_go();
        self.spare().push(observer);
    }
}

/// What the client has to report.
pub(super) struct Talk {
    stop: Option<Stop>,
    /// `None` if it never got to connect.
    pub replies: Option<Vec<u8>>,
    other_sockets: Vec<Listen>,
}

/// Ends the instance when the client is done, in whatever way.
struct HangUp(KillSwitch);

impl Drop for HangUp {
    fn drop(&mut self) {
        self.0.pull();
    }
}

/// One run's part for the client.
pub(super) struct Conversation<'a> {
    pub listen: &'a Listen,
    pub input: &'a [u8],
    pub limit: Duration,
    pub observers: &'a Observers,
}

impl Conversation<'_> {
    /// Talks to the daemon on another thread while this one, which traces it, runs `follow`.
    pub(super) fn hold<T>(
        &self,
        instance: &mut Instance,
        follow: impl FnOnce(&Instance) -> Result<T, Error>,
    ) -> Result<(T, Talk), Error> {
        let census = instance.census().map_err(Error::setup("look at the daemon in /proc"))?;
        let (ended, alive) = io::pipe().map_err(Error::setup("create a pipe"))?;
        let (sockets, hang_up) = (std::mem::take(&mut instance.client), HangUp(instance.kill_switch()));
        let mut observer = self.observers.take_for(instance);
        let mut client = Client::new(&census, observer.as_mut(), ended);
        let talk = move || {
            let stop = client.converse(self.listen, sockets, self.input, self.limit).err();
            drop(hang_up);
            let replies = client.connection.map(|mut connection| {
                // What a daemon has said just before its end.
                while matches!(stop, Some(Stop::Ended)) && connection.receive() {}
                connection.replies
            });
            Talk { stop, replies, other_sockets: client.other_sockets }
        };
        let result = thread::scope(|scope| {
            let client =
                thread::Builder::new().spawn_scoped(scope, talk).map_err(Error::setup("start a thread"))?;
            let ending = follow(instance);
            drop(alive);
            let talk = client.join().unwrap_or_else(|payload| panic::resume_unwind(payload));
            Ok((ending?, talk))
        });
        observer.into_iter().for_each(|observer| self.observers.put_back(observer));
        result
    }
}

impl Talk {
    /// The run's outcome and replies, given the outcome that the tracer saw.
    pub(super) fn conclude(
        self,
        traced: Outcome,
        sandbox: &Sandbox,
        listen: &Listen,
        output: &Output,
    ) -> Result<(Outcome, Vec<u8>), Error> {
        let ending = match (self.stop, self.replies, traced) {
            (_, Some(replies), Outcome::Crashed(_)) | (Some(Stop::Ended), Some(replies), _) => {
                return Ok((traced, replies));
            }
            (Some(Stop::Failed(cause)), ..) => return Err(Error::setup("talk to the daemon")(cause)),
            (None, Some(replies), _) => return Ok((Outcome::Exited(0), replies)),
            (_, Some(replies), _) => return Ok((Outcome::TimedOut, replies)),
            (_, None, Outcome::Crashed(_)) => "crashed".into(),
            (Some(Stop::Ended), None, Outcome::Exited(status)) => format!("exited with status {status}"),
            (Some(Stop::Ended), None, _) => "was killed".into(),
            (Some(Stop::Deaf), None, _) => "went idle".into(),
            (_, None, _) => "ran out of time".into(),
        };
        let said = [&output.stdout, &output.stderr].map(|stream| printable_tail(stream)).join("\n");
        Err(Error::NotListening {
            path: printable_path(sandbox.program().path()),
            ending,
            listen: listen.clone(),
            sockets: self.other_sockets,
            output: said.trim().to_owned(),
        })
    }
}
