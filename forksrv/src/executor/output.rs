//! Keeping the target's stdout and stderr.

use std::io::{self, PipeReader, PipeWriter, Read};
use std::sync::{Arc, Mutex, PoisonError};

use rustix::event::{PollFd, PollFlags, poll};

use crate::config::MAX_OUTPUT_LEN;

struct Streams {
    pipes: [PipeReader; 2],
    unclaimed: Mutex<[Vec<u8>; 2]>,
}

impl Streams {
    /// Empties the pipes, hands what has gathered to `claim`, and tells whether anyone can still write.
    fn drain(&self, claim: impl FnOnce(&mut [Vec<u8>; 2])) -> bool {
        let mut unclaimed = self.unclaimed.lock().unwrap_or_else(PoisonError::into_inner);
        let mut open = false;
        for (pipe, bytes) in self.pipes.iter().zip(&mut *unclaimed) {
            // An empty pipe ends the reading with an error, a closed one without.
            open |= !matches!(pipe.take(MAX_OUTPUT_LEN as u64).read_to_end(bytes), Ok(..MAX_OUTPUT_LEN));
            bytes.truncate(MAX_OUTPUT_LEN);
        }
        claim(&mut unclaimed);
        open
    }
}

/// Two pipes, and a thread that keeps them from filling up until the target has gone.
pub struct OutputPipes {
    streams: Arc<Streams>,
    /// What the target wrote before the snapshot point, with which every run's output begins.
    prefix: [Vec<u8>; 2],
}

impl OutputPipes {
    /// Also gives the target's ends.
    pub fn new() -> io::Result<(Self, [PipeWriter; 2])> {
        let (stdout, stderr) = (io::pipe()?, io::pipe()?);
        let streams = Arc::new(Streams { pipes: [stdout.0, stderr.0], unclaimed: Mutex::default() });
        streams.pipes.iter().try_for_each(|pipe| rustix::io::ioctl_fionbio(pipe, true))?;
        let reader = Arc::clone(&streams);
        std::thread::Builder::new().spawn(move || {
            while reader.drain(|_| ()) {
                let _ = poll(&mut reader.pipes.each_ref().map(|pipe| PollFd::new(pipe, PollFlags::IN)), None);
            }
        })?;
        Ok((Self { streams, prefix: Default::default() }, [stdout.1, stderr.1]))
    }

    pub fn note_snapshot_point(&mut self) {
        self.streams.drain(|unclaimed| self.prefix = std::mem::take(unclaimed));
    }

    /// The output of the run that has just ended.
    pub fn take(&self) -> [Vec<u8>; 2] {
        let mut output = self.prefix.clone();
        self.streams
            .drain(|unclaimed| output.iter_mut().zip(unclaimed).for_each(|(all, new)| all.append(new)));
        output
    }
}
