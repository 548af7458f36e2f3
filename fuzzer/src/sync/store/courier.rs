//! The background thread: when to sync, what to do while the store is away, and the last flush.

use std::pin::pin;
use std::rc::Rc;
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::channel::oneshot;
use futures::future::{Either, select};
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::batch::Kind;
use super::bucket::{Bucket, Denied, Refusal};
use super::exchange::Exchange;
use super::{FLUSH_LIMIT, Plan};
use crate::campaign::Parcel;
use crate::output::Shelf;

const TICK: Duration = Duration::from_millis(50);
/// A finding does not wait for the next sync, only for this part of the period since the last.
const FINDINGS_HASTE: u32 = 10;
/// Periods between uploads of the statistics. The first few come sooner, since somebody may be watching.
const REPORT_PERIODS: u32 = 5;
/// The pause after a failure starts at this, and doubles up to the period.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const FLUSH_ATTEMPTS: usize = 3;

/// To the campaign.
pub enum Delivery {
    Parcel(Parcel),
    /// There is no point in waiting for more.
    Lull,
    Refusal(String),
}

pub struct Courier {
    plan: Plan,
    bucket: Rc<Bucket>,
    /// Once the store has answered.
    exchange: Option<Exchange>,
    deliveries: Sender<Delivery>,
    acknowledgements: Receiver<()>,
    last_sync: Option<Instant>,
    /// The period with some chance in it, so that hosts that start together drift apart.
    interval: Duration,
    last_report: Option<Instant>,
    report_interval: Duration,
    /// In a row.
    failures: u32,
    has_lulled: bool,
}

impl Courier {
    pub fn new(
        plan: Plan,
        bucket: Bucket,
        deliveries: Sender<Delivery>,
        acknowledgements: Receiver<()>,
    ) -> Self {
        Self {
            interval: plan.period,
            report_interval: plan.period / 8,
            plan,
            bucket: Rc::new(bucket),
            exchange: None,
            deliveries,
            acknowledgements,
            last_sync: None,
            last_report: None,
            failures: 0,
            has_lulled: false,
        }
    }

    /// Syncs until `stop`, then flushes.
    pub async fn run(mut self, stop: oneshot::Receiver<()>) -> Result<()> {
        let refusal = match select(stop, pin!(self.serve())).await {
            Either::Left(_) => None,
            Either::Right((refusal, _)) => Some(refusal),
        };
        if let Some(refusal) = refusal {
            let _ = self.deliveries.send(Delivery::Refusal(refusal.0.clone()));
            return Err(refusal.into());
        }
        let flushed = timeout(FLUSH_LIMIT, self.flush()).await.context("it is too slow").flatten();
        self.take_acknowledgements();
        flushed.and(self.exchange.as_ref().map_or(Ok(()), Exchange::save))
    }

    /// A command that cannot be fuzzed must not claim the store.
    fn has_campaign_begun(&self) -> bool {
        self.plan.instance.join(Shelf::Queue.name()).read_dir().is_ok_and(|mut files| files.next().is_some())
    }

    async fn serve(&mut self) -> Refusal {
        while !self.has_campaign_begun() {
            sleep(TICK).await;
        }
        let bucket = self.bucket.clone();
        let shown = &bucket.address.shown;
        loop {
            let is_first_try = self.exchange.is_none() && self.failures == 0;
            let stepped = self.step().await;
            if !self.has_lulled
                && (stepped.is_err() || self.exchange.as_ref().is_some_and(Exchange::is_up_to_date))
            {
                self.has_lulled = true;
                // A refusal has to come first, or the campaign would start.
                if !stepped.as_ref().is_err_and(|error| error.is::<Refusal>() || error.is::<Denied>()) {
                    let _ = self.deliveries.send(Delivery::Lull);
                }
            }
            match stepped {
                Ok(()) if std::mem::take(&mut self.failures) > 0 => info!("{shown} answers again"),
                Ok(()) => sleep(TICK).await,
                Err(error) if error.is::<Refusal>() => return Refusal(error.to_string()),
                // Later on, credentials may only be waiting for their renewal.
                Err(error) if error.is::<Denied>() && is_first_try => {
                    return Refusal(format!("cannot sync with {shown}: {error:#}"));
                }
                Err(error) => {
                    if self.failures == 0 {
                        warn!("cannot sync with {shown}, so finds wait here until it is back: {error:#}");
                    }
                    let pause = (FIRST_PAUSE * (1 << self.failures.min(16))).min(self.plan.period);
                    (self.failures, self.last_sync) = (self.failures + 1, None);
                    sleep(pause.mul_f64(rand::random_range(0.5..1.0))).await;
                }
            }
        }
    }

    async fn connect(&mut self) -> Result<()> {
        if self.exchange.is_none() {
            self.exchange = Some(Exchange::begin(self.bucket.clone(), &self.plan).await?);
        }
        self.take_acknowledgements();
        Ok(())
    }

    fn take_acknowledgements(&mut self) {
        if let Some(exchange) = &mut self.exchange {
            self.acknowledgements.try_iter().for_each(|()| exchange.acknowledge());
        }
    }

    /// Does what has come due.
    async fn step(&mut self) -> Result<()> {
        self.connect().await?;
        let Some(exchange) = &mut self.exchange else { return Ok(()) };
        exchange.outbox.look();
        let haste = if exchange.outbox.has(Kind::Findings) { FINDINGS_HASTE } else { 1 };
        let is_due = self.last_sync.is_none_or(|last| last.elapsed() >= self.interval / haste);
        if is_due {
            self.last_sync = Some(Instant::now());
            self.interval = self.plan.period.mul_f64(rand::random_range(0.75..1.25));
            exchange.read_log().await?;
            exchange.send(Kind::Findings).await?;
            exchange.send(Kind::Seeds).await?;
        }
        // Before our inputs go, since another host may have found the same.
        let received = async {
            while let Some(parcel) = exchange.receive().await? {
                let _ = self.deliveries.send(Delivery::Parcel(parcel));
            }
            Ok(())
        };
        let received = received.await;
        if is_due {
            exchange.send(Kind::Inputs).await?;
            exchange.save()?;
        }
        let report_period = self.plan.period * REPORT_PERIODS;
        if self.last_report.is_none_or(|last| last.elapsed() >= self.report_interval)
            && exchange.report(report_period.as_secs().max(1)).await?
        {
            self.last_report = Some(Instant::now());
            self.report_interval = report_period.min(2 * self.report_interval);
        }
        received
    }

    async fn flush(&mut self) -> Result<()> {
        if !self.has_campaign_begun() {
            return Ok(());
        }
        for _ in 1..FLUSH_ATTEMPTS {
            match self.send_all().await {
                Err(error) if !error.is::<Refusal>() => sleep(FIRST_PAUSE).await,
                done => return done,
            }
        }
        self.send_all().await
    }

    async fn send_all(&mut self) -> Result<()> {
        self.connect().await?;
        let Some(exchange) = &mut self.exchange else { return Ok(()) };
        exchange.outbox.look();
        for kind in [Kind::Findings, Kind::Seeds, Kind::Inputs] {
            exchange.send(kind).await?;
        }
        exchange.report(0).await?;
        ensure!(exchange.has_announced_all(), "other hosts kept overtaking this one");
        Ok(())
    }
}
