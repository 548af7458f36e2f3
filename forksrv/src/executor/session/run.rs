//! One batch of runs, from the order to the outcome.

use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use ptfuzz_abi::mailbox::{CRASHED, End, Event, Order};
use ptfuzz_abi::obstacle::Obstacle;

use super::conversation::SERVER_GRACE;
use super::{Lost, Session};
use crate::Outcome;
use crate::coverage::Coverage;
use crate::executor::watch::Watch;

/// How a run went.
pub struct Report {
    pub outcome: Outcome,
    /// Why the worker did not restore itself.
    pub obstacle: Option<Obstacle>,
}

impl Session {
    /// Runs `inputs` in turn until the fuzzer is needed. The report is on the one at [`Self::position`].
    pub fn run(
        &mut self,
        coverage: &mut Coverage,
        inputs: &[&[u8]],
        limit: Duration,
        restore_in_place: bool,
    ) -> Result<Report, Lost> {
        self.shared.set_batch(inputs);
        self.position = 0;
        self.replies.clear();
        self.shared.mailbox().wants_endings.store(coverage.wants_endings().into(), Relaxed);

        let order = Order { counters: coverage.counters_in_use(), restore_in_place };
        let event = self.converse(Some((order.encode(), coverage)), inputs, limit)?;
        let elapsed = self.spent;
        let (end, obstacle) = match event {
            Event::Done { end, obstacle } => {
                let grace = match end {
                    _ if obstacle.is_none() || self.shared.mailbox().forks.load(Relaxed) == 0 => SERVER_GRACE,
                    // What a run that exits leaves behind may use the rest of its time.
                    End::Exited(_) => limit.saturating_sub(elapsed),
                    _ => Duration::ZERO,
                };
                if obstacle.is_some()
                    && !matches!(self.converse(Some(([0; 2], coverage)), inputs, grace)?, Event::Ready { .. })
                {
                    return Err(Lost::Broken("a run ended twice".into()));
                }
                (end, obstacle)
            }
            Event::Ready { last_worker } if elapsed < limit => (last_worker, Some(Obstacle::WorkerDied)),
            _ => (End::Stopped, Some(Obstacle::WorkerDied)),
        };
        if !self.instance.journal().undo() {
            self.taint = Some(Obstacle::Files);
        }

        let reported = self.shared.mailbox().child_crash.load(Relaxed).checked_sub(CRASHED);
        let observed = self.watch.as_mut().and_then(Watch::take_crash);
        let elsewhere = reported.map(|signal| signal as i32).or(observed).map(Outcome::from_signal);
        let outcome = match end {
            _ if let Some(crash @ Outcome::Crashed(_)) = elsewhere => crash,
            End::Exited(status) => Outcome::Exited(status),
            End::Signalled(signal) => Outcome::from_signal(signal.into()),
            End::Stopped => Outcome::TimedOut,
        };
        Ok(Report { outcome, obstacle })
    }

    pub(super) fn write_input_file(&mut self, input: &[u8]) {
        let file = self.instance.input_file();
        // It fails if the target has filled its scratch space, which a new start empties.
        if file.write_all_at(input, 0).and_then(|()| file.set_len(input.len() as u64)).is_err() {
            self.taint = Some(Obstacle::Files);
        }
    }
}
