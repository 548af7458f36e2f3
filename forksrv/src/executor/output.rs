//! Keeping the target's stdout and stderr, run by run.

use std::io::{self, PipeWriter};
use std::sync::{Arc, Mutex, PoisonError};

use crate::output::{Pipes, Streams};

struct Collector {
    pipes: Pipes,
    unclaimed: Mutex<Streams>,
}

impl Collector {
    /// Tells whether anyone can still write.
    fn gather(&self) -> bool {
        let mut unclaimed = self.unclaimed.lock().unwrap_or_else(PoisonError::into_inner);
        self.pipes.drain(&mut unclaimed).unwrap_or(false)
    }

    /// All that has been written since the last call.
    fn claim(&self) -> [Vec<u8>; 2] {
        self.gather();
        let streams = std::mem::take(&mut *self.unclaimed.lock().unwrap_or_else(PoisonError::into_inner));
        [streams.stdout, streams.stderr.into()]
    }
}

/// Two pipes, and a thread that keeps them from filling up until the target has gone.
pub struct OutputPipes {
    collector: Arc<Collector>,
    /// What the target wrote before the snapshot point, with which every run's output begins.
    prefix: [Vec<u8>; 2],
}

impl OutputPipes {
    /// Also gives the target's ends.
    pub fn new() -> io::Result<(Self, [PipeWriter; 2])> {
        let (pipes, writers) = Pipes::new()?;
        let collector = Arc::new(Collector { pipes, unclaimed: Mutex::default() });
        let reader = Arc::clone(&collector);
        std::thread::Builder::new()
            .spawn(move || while reader.gather() && reader.pipes.wait(None).is_ok() {})?;
        Ok((Self { collector, prefix: Default::default() }, writers))
    }

    pub fn note_snapshot_point(&mut self) {
        self.prefix = self.collector.claim();
    }

    /// The output of the run that has just ended.
    pub fn take(&self) -> [Vec<u8>; 2] {
        let mut output = self.prefix.clone();
        output.iter_mut().zip(self.collector.claim()).for_each(|(all, new)| all.extend(new));
        output
    }
}
