//! The pipes behind a target's stdout and stderr.

use std::collections::VecDeque;
use std::io::{self, PipeReader, PipeWriter};
use std::mem::MaybeUninit;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, read};

use crate::config::MAX_OUTPUT_LEN;

/// So many reads of so many bytes empty the largest pipe that a target can ask for, and a flood cannot prolong them.
const MAX_READS: usize = 16;
const READ_LEN: usize = 64 << 10;

/// The start of stdout and the end of stderr, up to [`MAX_OUTPUT_LEN`] of each.
#[derive(Default)]
pub(crate) struct Streams {
    pub stdout: Vec<u8>,
    pub stderr: VecDeque<u8>,
}

/// The fuzzer's ends.
pub(crate) struct Pipes([PipeReader; 2]);

impl Pipes {
    /// Also gives the target's stdout and stderr.
    pub fn new() -> io::Result<(Self, [PipeWriter; 2])> {
        let (stdout, stderr) = (io::pipe()?, io::pipe()?);
        // The target can reopen a pipe through /proc, and take the bytes that `poll` has just reported.
        for reader in [&stdout.0, &stderr.0] {
            rustix::io::ioctl_fionbio(reader, true)?;
        }
        Ok((Self([stdout.0, stderr.0]), [stdout.1, stderr.1]))
    }

    /// Waits until there may be something to drain, or `limit` has passed.
    pub fn wait(&self, limit: Option<Duration>) -> io::Result<()> {
        let limit = limit.and_then(|limit| limit.try_into().ok());
        match poll(&mut self.0.each_ref().map(|pipe| PollFd::new(pipe, PollFlags::IN)), limit.as_ref()) {
            Ok(_) | Err(Errno::INTR) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Takes what has been written, and tells whether anyone can still write.
    pub fn drain(&self, Streams { stdout, stderr }: &mut Streams) -> io::Result<bool> {
        let keep_start =
            |bytes: &[u8]| stdout.extend(&bytes[..bytes.len().min(MAX_OUTPUT_LEN - stdout.len())]);
        let keep_end = |bytes: &[u8]| {
            stderr.drain(..(stderr.len() + bytes.len()).saturating_sub(MAX_OUTPUT_LEN));
            stderr.extend(bytes);
        };
        Ok(drain(&self.0[0], keep_start)? | drain(&self.0[1], keep_end)?)
    }
}

fn drain(pipe: &PipeReader, mut keep: impl FnMut(&[u8])) -> io::Result<bool> {
    let mut buffer = [MaybeUninit::uninit(); READ_LEN];
    for _ in 0..MAX_READS {
        match read(pipe, &mut buffer) {
            Ok(([], _)) => return Ok(false),
            Ok((bytes, _)) => keep(bytes),
            Err(Errno::AGAIN) => break,
            Err(errno) => return Err(errno.into()),
        }
    }
    Ok(true)
}
