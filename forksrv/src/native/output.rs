//! Reads a native run's stdout and stderr, and keeps its time.

use std::io;
use std::time::Instant;

use crate::output::{Pipes, Streams};

pub(super) struct Output {
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
    pub timed_out: bool,
}

impl Output {
    /// Reads until every writer has closed. Calls `end_run` at `deadline`, or if reading fails.
    pub(super) fn collect(
        pipes: Pipes,
        mut deadline: Option<Instant>,
        end_run: impl Fn(),
    ) -> io::Result<Self> {
        let (mut streams, mut timed_out) = (Streams::default(), false);
        loop {
            if deadline.take_if(|deadline| *deadline <= Instant::now()).is_some() {
                timed_out = true;
                end_run();
            }
            let left = deadline.map(|at| at.saturating_duration_since(Instant::now()));
            if !pipes.wait(left).and_then(|()| pipes.drain(&mut streams)).inspect_err(|_| end_run())? {
                return Ok(Self { stdout: streams.stdout, stderr: streams.stderr.into(), timed_out });
            }
        }
    }
}
