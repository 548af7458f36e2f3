//! `--sync URL`: hosts share inputs and findings through an object store, and through nothing else.
//!
//! A [`courier`] thread makes all the requests, so the campaign only ever looks into a channel. It packs the
//! [`outbox`] into a [`batch`], and the [`log`] tells other hosts of it.

mod address;
mod batch;
mod bucket;
mod courier;
mod description;
mod exchange;
mod log;
mod outbox;
mod secrets;
mod survey;

use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

pub use address::Address;
use anyhow::{Context, Result, bail};
use bucket::{Bucket, Refusal};
use courier::{Courier, Delivery};
pub use description::Description;
use futures::channel::oneshot;
use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::signal::SigSet;
use nix::unistd::Pid;
pub use survey::Survey;
use tracing::{info, warn};

use crate::campaign::{Parcel, Source};

/// In the instance's folder: what has been sent and fetched, for each store.
const STATE_FOLDER: &str = ".store";
/// In the store: each host's statistics.
const HOSTS: &str = "hosts";
/// Added to the name of a session's last. Under one name, an upload that was given up could land on top of it.
const ENDED: &str = ".ended";
/// A key that is added to the statistics.
const NEXT_REPORT: &str = "next_report_in";
/// How long a campaign waits in all for the store's inputs before it starts without them.
const PATIENCE: Duration = Duration::from_secs(2);
/// Schedulers give a job 30 seconds between SIGTERM and SIGKILL.
const FLUSH_LIMIT: Duration = Duration::from_secs(20);

/// What a host syncs, and how often.
pub struct Plan {
    /// `OUT/NAME`.
    pub instance: PathBuf,
    pub seeds: Vec<PathBuf>,
    pub description: Description,
    pub period: Duration,
    /// Where the thread may run.
    pub cores: CpuSet,
}

/// The running thread.
pub struct Store {
    shown: String,
    stop: oneshot::Sender<()>,
    ended: Receiver<Result<()>>,
}

/// The campaign's end of the thread.
pub struct Inbox {
    deliveries: Receiver<Delivery>,
    acknowledgements: Sender<()>,
    patience: Duration,
}

impl Store {
    pub fn start(address: Address, plan: Plan) -> Result<(Self, Inbox)> {
        let (shown, bucket) = (address.shown.clone(), Bucket::open(address)?);
        let ((deliver, deliveries), (acknowledgements, acknowledged)) = (mpsc::channel(), mpsc::channel());
        let ((stop, stopped), (end, ended)) = (oneshot::channel(), mpsc::channel());
        let work = move || {
            // A signal has to wake the thread that waits for the target.
            let _ = SigSet::all().thread_block();
            let _ = sched_setaffinity(Pid::from_raw(0), &plan.cores);
            let _ = end.send(block_on(Courier::new(plan, bucket, deliver, acknowledged).run(stopped)));
        };
        std::thread::Builder::new()
            .name("sync".into())
            .spawn(work)
            .context("cannot start a thread for --sync")?;
        Ok((Self { shown, stop, ended }, Inbox { deliveries, acknowledgements, patience: PATIENCE }))
    }

    /// Uploads what is left, within a bound. Fails only if the store is not for this campaign.
    pub fn finish(self) -> Result<()> {
        let _ = self.stop.send(());
        // The thread keeps to the limit itself, unless a dead file server has it stuck in a system call.
        let flushed = self.ended.recv_timeout(Duration::from_secs(1)).or_else(|_| {
            info!("sending the last finds to {}, for {} seconds at most", self.shown, FLUSH_LIMIT.as_secs());
            self.ended.recv_timeout(FLUSH_LIMIT)
        });
        match flushed.context("it does not answer").flatten() {
            Err(error) if error.is::<Refusal>() => return Err(error),
            Err(error) => {
                warn!(
                    "some finds may not have reached {}; the same command sends them: {error:#}",
                    self.shown
                );
            }
            Ok(()) => {}
        }
        Ok(())
    }
}

impl Source for Inbox {
    fn fetch(&mut self) -> Result<Option<Parcel>> {
        let started = Instant::now();
        let delivery = self.deliveries.recv_timeout(self.patience);
        self.patience = self.patience.saturating_sub(started.elapsed());
        match delivery {
            Ok(Delivery::Parcel(parcel)) => Ok(Some(parcel)),
            Ok(Delivery::Refusal(reason)) => bail!(reason),
            Ok(Delivery::Lull) | Err(_) => {
                self.patience = Duration::ZERO;
                Ok(None)
            }
        }
    }

    fn acknowledge(&mut self) {
        let _ = self.acknowledgements.send(());
    }
}

/// Runs requests, and does not wait for any that are given up.
fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(work);
    runtime.shutdown_background();
    result
}
