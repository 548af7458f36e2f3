//! Reads a native run's stdout and stderr, and keeps its time.

use std::collections::VecDeque;
use std::io::{self, PipeReader, PipeWriter};
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, read};

use crate::config::MAX_OUTPUT_LEN;

pub(super) struct Capture([PipeReader; 2]);

pub(super) struct Output {
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
    pub timed_out: bool,
}

impl Capture {
    /// Also gives the target's stdout and stderr.
    pub(super) fn new() -> io::Result<(Self, [PipeWriter; 2])> {
        let (stdout, stderr) = (io::pipe()?, io::pipe()?);
        // The target can reopen a pipe through /proc, and take the bytes that `poll` has just reported.
        for reader in [&stdout.0, &stderr.0] {
            rustix::io::ioctl_fionbio(reader, true)?;
        }
        Ok((Self([stdout.0, stderr.0]), [stdout.1, stderr.1]))
    }

    /// Reads until every writer has closed. Calls `end_run` at `deadline`, or if reading fails.
    pub(super) fn collect(self, deadline: Option<Instant>, end_run: impl Fn()) -> io::Result<Output> {
        self.read_all(deadline, &end_run).inspect_err(|_| end_run())
    }

    fn read_all(&self, mut deadline: Option<Instant>, end_run: impl Fn()) -> io::Result<Output> {
        let (mut stdout, mut stderr, mut timed_out) = (Vec::new(), VecDeque::new(), false);
        let mut buffer = vec![0; 1 << 16];
        loop {
            if deadline.take_if(|deadline| *deadline <= Instant::now()).is_some() {
                timed_out = true;
                end_run();
            }
            let left = deadline.and_then(|at| at.saturating_duration_since(Instant::now()).try_into().ok());
            match poll(&mut self.0.each_ref().map(|pipe| PollFd::new(pipe, PollFlags::IN)), left.as_ref()) {
                Ok(_) | Err(Errno::INTR) => {}
                Err(errno) => return Err(errno.into()),
            }
            let mut closed = 0;
            for (stream, pipe) in self.0.iter().enumerate() {
                match read(pipe, &mut buffer[..]) {
                    Ok(0) => closed += 1,
                    Ok(len) if stream == 0 => {
                        stdout.extend(&buffer[..len.min(MAX_OUTPUT_LEN - stdout.len())])
                    }
                    Ok(len) => {
                        stderr.drain(..(stderr.len() + len).saturating_sub(MAX_OUTPUT_LEN));
                        stderr.extend(&buffer[..len]);
                    }
                    Err(Errno::AGAIN) => {}
                    Err(errno) => return Err(errno.into()),
                }
            }
            if closed == self.0.len() {
                return Ok(Output { stdout, stderr: stderr.into(), timed_out });
            }
        }
    }
}
