//! Moves a cache from period to period on the store's clock. Reads are held from the first moment at
//! which a cutover may have come until the last, plus `hold`, and until the origin is ready.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::Notify;
use tokio::time::sleep;

use crate::cache::Core;
use crate::clock::{Time, micros};
use crate::flight::Purpose;
use crate::signal::{until, when};
use crate::{Cutover, Error};

/// How often the end of the period is worked out again from the latest offset.
const RECHECK: u64 = 250_000;
/// How often `ready` is asked until it says yes.
const ASK_EVERY: Duration = Duration::from_millis(250);
/// The earliest that staging begins before a cutover.
const MAX_LEAD: Duration = Duration::from_secs(30);

pub(crate) struct Periods {
    pub cutover: Cutover,
    hold: Duration,
    takes_as_of: bool,
    pub recheck: Notify,
    opened: Notify,
}

impl Periods {
    pub fn new(cutover: Cutover, takes_as_of: bool) -> Result<Self, Error> {
        let told = takes_as_of || cutover.ready.is_some();
        let hold = cutover.hold.unwrap_or(Duration::from_secs(if told { 0 } else { 1 }));
        let instants: Vec<_> = cutover.upcoming(Timestamp::now()).take(64).collect();
        if instants.windows(2).any(|pair| pair[0].duration_until(&pair[1]).unsigned_abs() <= hold) {
            return Err(Error::invalid(format_args!(
                "hold ({hold:?}) must be shorter than the time between cutovers"
            )));
        }
        let (recheck, opened) = Default::default();
        Ok(Self { cutover, hold, takes_as_of, recheck, opened })
    }
}

impl Core {
    /// Waits until a period is open.
    pub async fn period_open(&self) -> Result<(), Error> {
        let Some(periods) = &self.periods else { return Ok(()) };
        let is_open =
            || (self.node.clock.now() < self.open_until.load(Ordering::Acquire)).then_some(());
        let opened = when(&periods.opened, is_open);
        if periods.cutover.ready.is_none() {
            opened.await;
            return Ok(());
        }
        let patience = periods.hold.saturating_add(self.budget.limits.queue_wait.max(ASK_EVERY));
        until(sleep(patience), opened).await.ok_or(Error::NotReady)
    }

    /// Returns when `period` ends. A load that ends within `hold` before a cutover may have read the
    /// next period's data, so it is kept from everybody until the instant has passed.
    pub async fn wait_out_early_change(&self, period: Timestamp) -> Option<Timestamp> {
        let periods = self.periods.as_ref()?;
        if !periods.takes_as_of {
            // A slow load can outlast its own period, and end just before a later cutover.
            let coming = periods.cutover.next_after(self.node.time())?;
            let (first, last) = self.node.offset().window(coming);
            if self.node.clock.now() + micros(periods.hold) >= first {
                self.node.clock.sleep_until(last).await;
            }
        }
        periods.cutover.next_after(period)
    }

    pub async fn keep_periods(self: Arc<Self>) {
        let (Some(periods), node) = (&self.periods, &self.node) else { return };
        node.attachment().await;
        let (mut start, mut end, mut ready) = (Timestamp::MAX, Timestamp::MAX, false);
        loop {
            let epoch = self.flights.lock().view.epoch;
            let (offset, now) = (node.offset(), node.clock.now());
            let time = offset.earliest(now);
            if !(start..end).contains(&time) {
                start = periods.cutover.last_by(time).unwrap_or_default();
                end = periods.cutover.next_after(time).unwrap_or(Timestamp::MAX);
                ready = periods.cutover.ready.is_none();
                if self.flights.lock().view.period < start {
                    self.open_until.store(0, Ordering::Release);
                }
            }
            let opens = offset.window(start).1 + micros(periods.hold);
            let (closes, closed) = offset.window(end);
            let next_look = if now < opens {
                opens
            } else if now >= closes {
                closed
            } else if ready {
                self.open(start, end, closes, epoch);
                periods.opened.notify_waiters();
                closes
            } else {
                ready = self.ask_if_ready(periods, start).await;
                continue;
            };
            until(periods.recheck.notified(), node.clock.sleep_until(next_look.min(now + RECHECK)))
                .await;
        }
    }

    /// Asks once, and if the answer is no, waits until it is time to ask again.
    async fn ask_if_ready(&self, periods: &Periods, start: Timestamp) -> bool {
        let Some(ask) = &periods.cutover.ready else { return true };
        match self.budget.call(start, self.budget.limits.timeout, |call| ask(call)).await {
            Ok(true) => return true,
            Ok(false) => {}
            Err(error) => {
                tracing::warn!(cache = self.name, %error, "could not ask whether the origin is ready")
            }
        }
        sleep(ASK_EVERY).await;
        false
    }

    /// Opens a period until `closes`, unless the epoch whose clock said so is over.
    fn open(&self, start: Timestamp, end: Timestamp, closes: Time, epoch: u64) {
        let mut flights = self.flights.lock();
        let view = &mut flights.view;
        if view.epoch != epoch {
            return;
        }
        if let Some(filter) = self.filter.as_ref().filter(|_| view.period != start) {
            // The new period may have rows that the last one's scan did not see.
            filter.switch_off();
        }
        if view.next_period == Some(start) {
            self.background.ask_for_sweep(view.tag);
            view.tag = view.tag.wrapping_add(1);
            self.tag.store(view.tag, Ordering::Release);
        } else if view.period != start {
            self.forget_all(&mut flights);
        }
        (flights.view.period, flights.view.next_period) = (start, Some(end));
        self.open_until.store(closes, Ordering::Release);
    }

    /// Shortly before each cutover, loads the hot keys for the next period. It goes round until the
    /// instant, for keys that turn hot or are invalidated meanwhile.
    pub async fn keep_staging(self: Arc<Self>) {
        let Some(periods) = &self.periods else { return };
        if !periods.takes_as_of || periods.cutover.ready.is_some() {
            return;
        }
        let (clock, lives) = (&self.node.clock, self.expiry.lives);
        loop {
            let _ = self.period_open().await;
            let (tag, start, next) = {
                let view = &self.flights.lock().view;
                (view.tag, view.period, view.next_period.unwrap_or(Timestamp::MAX))
            };
            // Staged values must have most of their life left at the instant.
            let most = lives
                .ttl
                .mul_f64((1.0 - lives.jitter) / 3.0)
                .min(start.duration_until(next).unsigned_abs() / 2);
            let lead = micros(most.min(MAX_LEAD));
            let (now, closes) = (clock.now(), self.open_until.load(Ordering::Acquire));
            if now + lead < closes {
                clock.sleep_until((closes - lead).min(now + 4 * RECHECK)).await;
                continue;
            }
            let hot = self.hot_keys(tag).await;
            let pause = (lead / 16).max(10 * (clock.now() - now)).max(10_000);
            // Keys that fail are left to the next round, and then to the sweep.
            let _ = self.load_in_background(hot.into_iter(), Some(next), Purpose::Warm).await;
            sleep(Duration::from_micros(pause)).await;
        }
    }
}
