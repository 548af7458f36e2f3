//! Answering the agent's events, and keeping the time while waiting for them.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use ptfuzz_abi::mailbox::{Event, STOP_RUN, STOP_SIGNAL, STOP_WORKER};
use ptfuzz_abi::obstacle::Obstacle;
use rustix::process::{Signal, pidfd_send_signal};

use super::{EarlyForks, Lost, Session};
use crate::config::MAX_OUTPUT_LEN;
use crate::coverage::Coverage;
use crate::executor::watch::Watch;

/// How often to look whether the target is still there. It also bounds how long a batch goes on.
const PULSE: Duration = Duration::from_millis(10);
/// How often to repeat a request to stop, which is lost if it comes just before a call that waits.
const NAG: Duration = Duration::from_millis(2);
/// How long after the time limit the worker is killed, and how long after it the whole target.
const WORKER_GRACE: Duration = Duration::from_millis(100);
pub const SERVER_GRACE: Duration = Duration::from_secs(5);
/// How much of a run's time may be put down to its requests for translation.
const LINK_GRACE: Duration = Duration::from_secs(5);

// SAFETY: libc reserves only the first few real-time signals, and this one goes to another process.
const STOP: Signal = unsafe { Signal::from_raw_unchecked(STOP_SIGNAL) };

impl Session {
    /// Gives the answer that is due, if any, and serves events until a run has ended or a worker is ready.
    pub(super) fn converse(
        &mut self,
        due: Option<([u64; 2], &mut Coverage)>,
        inputs: &[&[u8]],
        mut limit: Duration,
    ) -> Result<Event, Lost> {
        let (mut answer, mut coverage) = due.unzip();
        self.spent = Duration::ZERO;
        let longest = limit.saturating_add(LINK_GRACE);
        loop {
            let before = self.spent;
            let event = self.next_event(answer, limit, inputs.len(), coverage.is_some())?;
            self.watch.iter_mut().for_each(Watch::catch_up);
            if let Event::Done { .. } = event {
                return Ok(event);
            }
            answer = Some([0; 2]);
            // If it has been killed since, nobody needs the answer.
            let Some(sender) = self.shared.sender() else { continue };
            match (event, &mut coverage) {
                (Event::Ready { .. }, _) => {
                    self.worker = sender;
                    return Ok(event);
                }
                (Event::Failed { len }, _) => {
                    return Err(Lost::Broken(crate::printable_tail(self.shared.payload(len))));
                }
                (Event::Replied { len }, _) if self.replies.len() < MAX_OUTPUT_LEN => {
                    self.replies.extend(self.shared.payload(len));
                }
                (Event::Tainted(why), _) => self.taint = Some(why),
                (Event::WantInputFile, _) => self.write_input_file(inputs[self.position]),
                (Event::AboutToChange { directory, len }, _) => {
                    let path = self.shared.payload(len).to_vec();
                    self.instance.journal().note(sender, directory, &path);
                }
                (Event::Exec, coverage) => {
                    answer = None;
                    self.follow_exec(sender, coverage.as_deref_mut())?;
                }
                (Event::CodeMapped { .. }, None) => self
                    .breakpoints
                    .on_code_mapped(if self.settings.daemon.is_some() { sender } else { self.server() })?,
                (Event::WantHelper, None) if self.early_forks != EarlyForks::Refused => {
                    self.early_forks = EarlyForks::Made;
                    answer = Some([1, 0]);
                }
                (Event::SnapshotPoint { trap: 0, alone: false, .. }, None)
                    if self.early_forks == EarlyForks::Made =>
                {
                    return Err(Lost::Stuck);
                }
                (Event::SnapshotPoint { trap, code_cache, .. }, None) => {
                    answer = Some(self.on_snapshot_point(sender, trap, code_cache)?)
                }
                (Event::ExecFailed, _) | (_, None) => {}
                (_, Some(coverage)) => {
                    // On a busy core, each of a first run's thousands of requests may wait for its turn.
                    if matches!(event, Event::Link { .. }) && self.spent < limit {
                        limit = limit.saturating_add(self.spent.saturating_sub(before)).min(longest);
                    }
                    answer = Some(coverage.serve(event, sender, &self.shared)?);
                }
            }
        }
    }

    /// Gives `answer` and waits. Asks the target to stop once it has had `limit`.
    fn next_event(
        &mut self,
        answer: Option<[u64; 2]>,
        limit: Duration,
        batch_len: usize,
        has_snapshot: bool,
    ) -> Result<Event, Lost> {
        let mut since = Instant::now();
        answer.inspect(|&answer| self.shared.answer(answer));
        let mut is_stopping = false;
        loop {
            if let Some(patience) = self.patience.as_ref().filter(|_| self.spent >= limit && !is_stopping) {
                self.spent = patience.time_had(limit).map_or(self.spent, |had| had.min(self.spent));
            }
            is_stopping = self.spent >= limit;
            let overdue = self.spent.checked_sub(limit);
            if let Some(overdue) = overdue {
                if overdue > SERVER_GRACE {
                    return Err(Lost::Stuck);
                }
                self.shared
                    .mailbox()
                    .stop
                    .store(if overdue < WORKER_GRACE { STOP_RUN } else { STOP_WORKER }, Relaxed);
                if overdue >= WORKER_GRACE {
                    // The server may act on this late, and kill the next worker in the midst of another run.
                    self.taint = Some(Obstacle::WorkerDied);
                }
                let _ = pidfd_send_signal(&self.server.1, STOP);
            }
            let posted =
                self.shared.await_event(overdue.map_or_else(|| PULSE.min(limit - self.spent), |_| NAG));
            let now = Instant::now();
            self.spent += now - std::mem::replace(&mut since, now);
            let position = self.shared.close_batch().clamp(self.position, batch_len - 1);
            if std::mem::replace(&mut self.position, position) != position {
                self.spent = Duration::ZERO;
            }
            if posted {
                return self.shared.event().ok_or_else(|| Lost::Broken("it wrote over the agent".into()));
            }
            if self.server_has_ended(has_snapshot) {
                return Err(Lost::Died);
            }
        }
    }
}
