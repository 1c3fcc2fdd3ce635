//! A period is the time between two scheduled cutovers, by the store's clock. Reads are held from the
//! first moment at which a cutover may have come until the next period is opened. A cache without a
//! schedule has one period, which is always open.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::Notify;
use tokio::time::sleep;

use super::contents::Contents;
use crate::base::{Clock, Cutover, Error, Time, Window, micros, until, when};
use crate::fleet::{Fleet, StoreClock};
use crate::origin::Budget;

/// A cache's cutovers, and how its origin keeps to them.
pub(crate) struct Schedule {
    pub cutover: Cutover,
    /// How far from the instant the origin's data may change.
    pub hold: Duration,
    /// Whether the loader chooses its rows by the period's start.
    pub takes_as_of: bool,
    budget: Arc<Budget>,
}

impl Schedule {
    /// How often `ready` is asked until it says yes.
    pub const ASK_EVERY: Duration = Duration::from_millis(250);

    pub fn new(cutover: Cutover, takes_as_of: bool, budget: Arc<Budget>) -> Result<Self, Error> {
        let is_exact = takes_as_of || cutover.ready.is_some();
        let hold = cutover.hold.unwrap_or(Duration::from_secs(if is_exact { 0 } else { 1 }));
        let instants: Vec<_> = cutover.upcoming(Timestamp::now()).take(64).collect();
        if instants.windows(2).any(|pair| pair[0].duration_until(&pair[1]).unsigned_abs() <= hold) {
            return Err(Error::invalid(format_args!(
                "hold ({hold:?}) must be shorter than the time between cutovers"
            )));
        }
        Ok(Self { cutover, hold, takes_as_of, budget })
    }

    /// How long a read waits for the origin to say that it is ready.
    fn patience(&self) -> Duration {
        self.hold.saturating_add(self.budget.limits().queue_wait.max(Self::ASK_EVERY))
    }
}

pub(crate) struct Periods {
    schedule: Option<Schedule>,
    clock: Clock,
    store_clock: Arc<StoreClock>,
    contents: Arc<Contents>,
    opened: Notify,
}

impl Periods {
    pub fn new(schedule: Option<Schedule>, fleet: &Fleet, contents: Arc<Contents>) -> Self {
        let (clock, store_clock) = (fleet.host.clock, fleet.store_clock.clone());
        Self { schedule, clock, store_clock, contents, opened: Notify::new() }
    }

    pub fn schedule(&self) -> Option<&Schedule> {
        self.schedule.as_ref()
    }

    /// The time as of which to ask the origin for a period's rows: its start or, with no schedule, now.
    pub fn as_of(&self, period: Timestamp) -> Timestamp {
        if self.schedule.is_some() { period } else { self.store_clock.now() }
    }

    pub fn end_of(&self, period: Timestamp) -> Option<Timestamp> {
        self.schedule()?.cutover.next_after(period)
    }

    pub fn next_cutover(&self) -> Option<Timestamp> {
        self.schedule()?.cutover.next_after(self.store_clock.now())
    }

    /// See [`Contents::open_period`].
    pub fn open(&self, start: Timestamp, end: Timestamp, closes: Time, epoch: u64) {
        self.contents.open_period(start, end, closes, epoch);
        self.opened.notify_waiters();
    }

    pub async fn wait_until_open(&self) -> Result<(), Error> {
        let Some(schedule) = &self.schedule else { return Ok(()) };
        let is_open = || (self.clock.now() < self.contents.period_ends()).then_some(());
        let opened = when(&self.opened, is_open);
        if schedule.cutover.ready.is_none() {
            opened.await;
            return Ok(());
        }
        until(sleep(schedule.patience()), opened).await.ok_or(Error::NotReady)
    }

    /// Call this after reading the origin. Within `hold` before a cutover, the origin may already have
    /// given the next period's data, which nobody may get until the instant has passed.
    pub async fn wait_out_early_change(&self) {
        let Some(schedule) = self.schedule().filter(|schedule| !schedule.takes_as_of) else {
            return;
        };
        let Some(coming) = self.next_cutover() else { return };
        let Window { first, last } = self.store_clock.offset().window(coming);
        if self.clock.now() + micros(schedule.hold) >= first {
            self.clock.sleep_until(last).await;
        }
    }
}
