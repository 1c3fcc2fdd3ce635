//! A node's standing with an origin's budget, and the one place where the origin is called.

use std::any::Any;
use std::collections::BTreeMap;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use futures_util::FutureExt;
use jiff::Timestamp;
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, oneshot};

use super::lines::{Lines, Priority, Waiter};
use super::seats::Seats;
use super::{Limits, OriginIdentity};
use crate::base::{BoxError, Call, Error, Host, RetryAfter, Time, micros, until};
use crate::fleet::{Fleet, Presence, Roster};
use crate::store::{LaneId, Store};

const MAX_PAUSE: Duration = Duration::from_secs(300);

pub(crate) struct Budget {
    pub name: Arc<str>,
    limits: RwLock<Limits>,
    /// The identity that it was last given. Each lane keeps the one that its cache was built with.
    pub last_identity: Mutex<Arc<OriginIdentity>>,
    pub(super) node: u64,
    pub(super) host: Arc<Host>,
    pub(super) store: Arc<dyn Store>,
    pub(super) presence: Arc<Presence>,
    pub(super) roster: Arc<Roster>,
    /// The number of the node's last request for permits, at any origin.
    pub(super) requests: Arc<AtomicU64>,
    pub(super) state: Mutex<BudgetState>,
    pub(super) changed: Notify,
}

#[derive(Default)]
pub(super) struct BudgetState {
    pub lines: Lines,
    pub seats: Seats,
    /// How many of the node's caches use each lane.
    pub caches: BTreeMap<LaneId, usize>,
    /// Whether the store may want idle connections closed, and has not been asked since.
    pub may_be_recalled: bool,
    /// The permits that the store has granted or is being asked for, and has not had back.
    pub booked: u32,
    pub dispatching: bool,
    /// Whether the log has been told that requests for permits fail.
    pub warned: bool,
    /// The time spent waiting for a stalled store, which doesn't count against `queue_wait`.
    pub stalled: u64,
    /// When the present stall began, and when it starts to count after all.
    pub stall: Option<(Time, Time)>,
    /// For a detached node's share of `max_per_second`.
    pub due: Time,

    /// The origin asked to be left alone until this time.
    paused: Option<(Time, Error)>,
    calls: u64,
    failures: u64,
    refused: u64,
    busy: u64,
}

impl Budget {
    pub(super) fn new(
        fleet: &Fleet,
        requests: Arc<AtomicU64>,
        name: Arc<str>,
        limits: Limits,
        identity: Arc<OriginIdentity>,
    ) -> Self {
        let Fleet { node, host, store, presence, roster, .. } = fleet.clone();
        let (state, changed) = Default::default();
        Self {
            name,
            limits: limits.into(),
            last_identity: identity.into(),
            node,
            host,
            store,
            presence,
            roster,
            requests,
            state,
            changed,
        }
    }

    pub fn limits(&self) -> Limits {
        *self.limits.read()
    }

    /// Calls that are running keep their permits, and their deadlines.
    pub fn set_limits(&self, limits: Limits) {
        *self.limits.write() = limits;
        self.wake_dispatch();
    }

    /// The time on the clock that `queue_wait` runs on, which stands still while the store is stalled.
    pub fn queue_time(&self) -> Time {
        self.state.lock().queue_time(self.host.clock.now())
    }

    /// Waits for a permit, as one who has waited `since` that queue time.
    pub(super) async fn permit(
        self: &Arc<Self>,
        lane: LaneId,
        identity: &Arc<OriginIdentity>,
        since: Time,
        priority: Priority,
    ) -> Result<Permit, Error> {
        self.check_pause()?;
        let (granted, permit) = oneshot::channel();
        self.state.lock().lines.join(lane, since, Waiter { priority, granted });
        self.start_dispatch();
        let booking = permit.await.map_err(|_| {
            self.state.lock().refused += 1;
            Error::Overloaded
        })?;
        self.check_pause().map(|()| Permit { booking, identity: identity.clone() })
    }

    /// A dispatcher that starts, or finds that the node has been away, tells the store what it holds.
    pub fn start_dispatch(self: &Arc<Self>) {
        let was_running = std::mem::replace(&mut self.state.lock().dispatching, true);
        if !was_running {
            self.host.spawn(self.clone().dispatch());
        }
        self.wake_dispatch();
    }

    /// A push doesn't say whether it offers a permit or wants one back, nor for which origin.
    pub(super) fn heed_push(self: &Arc<Self>) {
        let mut state = self.state.lock();
        let keeps_idle = state.seats.kept() > state.lines.running();
        state.may_be_recalled |= keeps_idle;
        drop(state);
        if keeps_idle { self.start_dispatch() } else { self.wake_dispatch() }
    }

    pub fn check_pause(&self) -> Result<(), Error> {
        match &self.state.lock().paused {
            Some((until, error)) if self.host.clock.now() < *until => Err(error.clone()),
            _ => Ok(()),
        }
    }

    pub fn wake_dispatch(&self) {
        self.changed.notify_one();
    }

    /// The most permits that this node may hold.
    pub(super) fn held(&self) -> u32 {
        let state = self.state.lock();
        state.lines.running().max(state.booked)
    }

    pub fn status(&self, breaker_open: bool) -> OriginStatus {
        let breaker_open = breaker_open || self.check_pause().is_err();
        let state = self.state.lock();
        OriginStatus {
            name: self.name.to_string(),
            running: state.lines.running() as usize,
            queued: state.lines.queued(),
            max_concurrency: self.limits().max_concurrency,
            breaker_open,
            calls: state.calls,
            failures: state.failures,
            refused: state.refused,
            seconds: state.busy as f64 / 1e6,
        }
    }
}

impl BudgetState {
    pub fn queue_time(&self, now: Time) -> Time {
        now - self.stalled - self.stall.map_or(0, |(from, to)| now.clamp(from, to) - from)
    }
}

/// The right to make one call to the origin. Dropping it gives it back.
pub(crate) struct Permit {
    pub(super) booking: Booking,
    pub(super) identity: Arc<OriginIdentity>,
}

/// What counts a permit against its budget.
pub(super) struct Booking {
    pub(super) budget: Arc<Budget>,
    pub(super) lane: LaneId,
    /// If it is borrowed, what keeps the lender's permit.
    pub(super) lent: Option<Box<dyn Any + Send + Sync>>,
}

impl Drop for Booking {
    fn drop(&mut self) {
        if self.lent.is_some() {
            return;
        }
        let mut state = self.budget.state.lock();
        let time = state.queue_time(self.budget.host.clock.now());
        state.lines.finish(self.lane, time);
        drop(state);
        self.budget.wake_dispatch();
    }
}

impl Permit {
    /// Calls the origin, for as long as its `timeout`.
    pub fn call<T, F: Future<Output = Result<T, BoxError>>>(
        self,
        as_of: Timestamp,
        call: impl FnOnce(Call) -> F,
    ) -> impl Future<Output = Result<T, Error>> {
        let timeout = self.booking.budget.limits().timeout;
        self.call_within(timeout, as_of, call)
    }

    /// Calls the origin, turning a hang or a panic into an error.
    pub async fn call_within<T, F: Future<Output = Result<T, BoxError>>>(
        self,
        timeout: Duration,
        as_of: Timestamp,
        call: impl FnOnce(Call) -> F,
    ) -> Result<T, Error> {
        let (budget, identity) = (self.booking.budget.clone(), self.identity);
        let clock = &budget.host.clock;
        let started = clock.now();
        budget.state.lock().calls += 1;
        let held = Call::new(as_of, self.booking).within(budget.clone(), timeout);
        let work = async {
            if !identity.confirmed.initialized() {
                Box::pin(identity.confirm(&held)).await?;
            }
            call(held.clone()).await
        };
        let work = AssertUnwindSafe(work).catch_unwind();
        let outcome = until(clock.sleep_until(started + micros(timeout)), work).await;

        let mut pause = None;
        let outcome = match outcome {
            None => Err(Error::Timeout),
            Some(Err(_)) => Err(Error::origin("the loader panicked")),
            Some(Ok(outcome)) => outcome.map_err(|error| {
                pause = error.downcast_ref::<RetryAfter>().map(|asked| asked.pause.min(MAX_PAUSE));
                Error::origin(error)
            }),
        };
        let now = clock.now();
        let mut state = budget.state.lock();
        state.busy += now - started;
        state.failures += u64::from(outcome.is_err());
        if let (Some(pause), Err(error)) = (pause, &outcome) {
            state.paused = Some((now + micros(pause), error.clone()));
        }
        drop(state);
        drop(held);
        outcome
    }
}

/// The use of an origin's budget.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct OriginStatus {
    /// The origin's name.
    pub name: String,
    /// The permits held.
    pub running: usize,
    /// The calls that wait for a permit.
    pub queued: usize,
    /// The fleet's limit on calls at once.
    pub max_concurrency: usize,
    /// Whether any cache's loads are paused, after failures or at the origin's request.
    pub breaker_open: bool,
    /// The calls started: loads, scans and polls.
    pub calls: u64,
    /// The calls that failed or timed out.
    pub failures: u64,
    /// The calls that waited for `queue_wait` and got no permit.
    #[serde(default)]
    pub refused: u64,
    /// The time spent in calls that have ended.
    pub seconds: f64,
}
