//! The socket between a worker and the supervisor. No run and no find goes through it.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::{Mutex, OnceLock, PoisonError};

use anyhow::{Context, Result, ensure};
use nix::sys::prctl;
use nix::sys::signal::Signal;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::journal::encode;
use crate::campaign::{Parcel, Source};
use crate::logging;
use crate::output::Stats;

/// A worker is this program, started under this name with the campaign's arguments, and its link as stdin.
pub const WORKER_NAME: &str = "ptfuzz-worker";

/// The board, the journal and the log of slots.
pub type SharedFiles = [File; 3];
const CONTROL_LEN: usize = rustix::cmsg_space!(ScmRights(3));

static TO_SUPERVISOR: OnceLock<Link> = OnceLock::new();

/// From a worker.
#[derive(Serialize, Deserialize)]
pub enum Message {
    Log(String),
    /// Its figures, and how far it had read the journal.
    Figures(Box<Stats>, u64),
    /// Asks for an `Option<Parcel>`.
    Fetch,
    Acknowledge,
    Panicked(String),
    Ended(Ending),
}

#[derive(Serialize, Deserialize)]
pub enum Ending {
    /// The others may still have runs to make.
    OutOfRuns,
    /// What ends the campaign has come about.
    Done,
    Interrupted,
    Failed(String),
}

pub struct Link {
    stream: UnixStream,
    sending: Mutex<()>,
}

impl Link {
    pub fn new(stream: UnixStream) -> Self {
        Self { stream, sending: Mutex::new(()) }
    }

    /// In a worker, ties its life, its log and its panics to the supervisor. Elsewhere it does nothing.
    pub fn attach_if_worker() -> io::Result<()> {
        if std::env::args_os().next().is_none_or(|name| name != WORKER_NAME) {
            return Ok(());
        }
        prctl::set_pdeathsig(Signal::SIGKILL)?;
        prctl::set_name(c"ptfuzz-worker")?;
        let stream = io::stdin().as_fd().try_clone_to_owned()?.into();
        nix::unistd::dup2_stdin(File::open("/dev/null")?)?;
        let link = TO_SUPERVISOR.get_or_init(|| Self::new(stream));
        logging::forward(|line| drop(link.send(&Message::Log(line))));
        std::panic::set_hook(Box::new(|panic| drop(link.send(&Message::Panicked(panic.to_string())))));
        Ok(())
    }

    /// `None` unless this process is a worker.
    pub fn to_supervisor() -> Option<&'static Self> {
        TO_SUPERVISOR.get()
    }

    pub fn send(&self, message: &impl Serialize) -> Result<()> {
        let bytes = encode(message)?;
        let frame = [&bytes.len().to_le_bytes(), &bytes[..]].concat();
        let _sending = self.sending.lock().unwrap_or_else(PoisonError::into_inner);
        Ok(io::Write::write_all(&mut &self.stream, &frame)?)
    }

    pub fn receive<T: DeserializeOwned>(&self) -> Result<T> {
        let mut len = [0; 8];
        (&self.stream).read_exact(&mut len)?;
        let mut bytes = Vec::new();
        (&self.stream).take(u64::from_le_bytes(len)).read_to_end(&mut bytes)?;
        Ok(postcard::from_bytes(&bytes)?)
    }

    pub fn send_files(&self, files: &SharedFiles) -> Result<()> {
        let (descriptors, mut space) =
            (files.each_ref().map(File::as_fd), [MaybeUninit::uninit(); CONTROL_LEN]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        ensure!(control.push(SendAncillaryMessage::ScmRights(&descriptors)));
        rustix::net::sendmsg(&self.stream, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?;
        Ok(())
    }

    pub fn receive_files(&self) -> Result<SharedFiles> {
        let mut space = [MaybeUninit::uninit(); CONTROL_LEN];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        rustix::net::recvmsg(
            &self.stream,
            &mut [IoSliceMut::new(&mut [0])],
            &mut control,
            RecvFlags::CMSG_CLOEXEC,
        )?;
        let files: Vec<File> = match control.drain().next() {
            Some(RecvAncillaryMessage::ScmRights(descriptors)) => descriptors.map(File::from).collect(),
            _ => Vec::new(),
        };
        files.try_into().ok().context("the supervisor has sent no files")
    }
}

/// The supervisor's sources, as seen by the one worker that imports.
impl Source for &'static Link {
    fn fetch(&mut self) -> Result<Option<Parcel>> {
        self.send(&Message::Fetch)?;
        self.receive()
    }

    fn acknowledge(&mut self) {
        let _ = self.send(&Message::Acknowledge);
    }
}
