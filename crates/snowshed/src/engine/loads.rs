//! Calls one cache's loader for a batch of flights. Every flight gets an outcome, whether the loader
//! answers, fails, panics or hangs.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use tracing::Instrument;

use super::contents::Contents;
use super::expiry::Expiry;
use super::flight::ParentLoad;
use super::periods::Periods;
use super::suspects::{Suspects, Suspicion};
use super::ticket::Ticket;
use super::typed::{AnyLoader, FreshRow};
use crate::base::{Call, Clock, Error, RetryAfter};
use crate::origin::{Breaker, Permit};

pub(crate) struct Loads {
    pub(super) clock: Clock,
    pub(super) loader: Arc<dyn AnyLoader>,
    pub(super) breaker: Arc<Breaker>,
    pub(super) suspects: Suspects,
    /// The origin's `timeout`.
    pub(super) timeout: Duration,
    pub(super) contents: Arc<Contents>,
    pub(super) periods: Arc<Periods>,
    pub(super) expiry: Arc<Expiry>,
    pub(super) calls: AtomicU64,
    pub(super) keys: AtomicU64,
}

/// What came of a batch.
pub(super) enum BatchEnd {
    /// One outcome for each flight.
    Outcomes(Vec<LoadOutcome>),
    /// Its flights must be loaded again, in other batches.
    Split,
}

/// How one flight's load ended.
pub(super) enum LoadOutcome {
    Loaded(FreshRow),
    Failed(Error),
    /// The origin was never asked, for this reason.
    TurnedAway(Error),
}

impl Loads {
    /// The number of calls to the loader so far.
    pub fn calls(&self) -> u64 {
        self.calls.load(Relaxed)
    }

    /// The number of keys in those calls.
    pub fn keys(&self) -> u64 {
        self.keys.load(Relaxed)
    }

    pub fn is_breaker_open(&self) -> bool {
        self.breaker.is_open()
    }

    pub(super) fn batch_size(&self) -> usize {
        self.loader.batch_size()
    }

    /// Adds what this node holds against these keys to what the shared tier said.
    pub(super) fn mark_suspects(&self, tickets: &mut [Ticket]) {
        if self.suspects.is_empty() {
            return;
        }
        for ticket in tickets.iter_mut().filter(|ticket| ticket.suspicion == Suspicion::None) {
            ticket.suspicion = self.suspects.get(&ticket.flight.key);
        }
    }

    /// Loads one batch, and brings its tickets' suspicion up to date.
    pub(super) async fn load(
        &self,
        tickets: &mut [Ticket],
        permit: Result<Permit, Error>,
    ) -> BatchEnd {
        let (count, suspicion) = (tickets.len(), tickets[0].suspicion);
        let for_all = |outcome: fn(Error) -> LoadOutcome, error: Error| {
            BatchEnd::Outcomes((0..count).map(|_| outcome(error.clone())).collect())
        };
        let admit = |permit| self.breaker.admit(suspicion.call_kind()).map(|()| permit);
        let permit = match permit.and_then(admit) {
            Ok(permit) => permit,
            Err(error) => return for_all(LoadOutcome::TurnedAway, error),
        };
        for ticket in tickets.iter().filter(|ticket| ticket.stamp.is_none()) {
            self.contents.flights().begin_detached_load(&ticket.flight);
        }
        let timeout = if suspicion.is_doubtful() { self.doubtful_timeout() } else { self.timeout };
        let rows = self.call_loader(tickets, permit, timeout).await;
        let room = tickets[0].room.clone().expect("a batch with a permit has room");
        room.record(rows.iter().flatten().flatten().map(FreshRow::size).sum());
        if let (Err(_), Some(value_size)) = (&rows, room.overflow()) {
            // The origin did answer.
            self.breaker.report(suspicion.call_kind(), None);
            self.contents.sizes.note(std::iter::once(value_size));
            tickets.iter_mut().for_each(|ticket| ticket.most_keys = count.div_ceil(4));
            return BatchEnd::Split;
        }
        self.report(suspicion, count, rows.as_ref().err());
        self.periods.wait_out_early_change().await;
        match rows {
            Ok(rows) => {
                self.set_suspicion(tickets, Suspicion::None);
                let outcome =
                    |row: Result<_, _>| row.map_or_else(LoadOutcome::Failed, LoadOutcome::Loaded);
                BatchEnd::Outcomes(rows.into_iter().map(outcome).collect())
            }
            Err(error) if asks_for_pause(&error) => for_all(LoadOutcome::Failed, error),
            Err(_) if suspicion.is_doubtful() && count > 1 => {
                tickets.iter_mut().for_each(|ticket| ticket.suspicion = Suspicion::FailedInGroup);
                BatchEnd::Split
            }
            // The key may only be slow, so it gets the whole timeout, among the keys that fail.
            Err(Error::Timeout) if timeout < self.timeout => {
                self.set_suspicion(tickets, Suspicion::FailedAlone);
                BatchEnd::Split
            }
            Err(error) => {
                let found =
                    if count == 1 { Suspicion::FailedAlone } else { Suspicion::FailedInBatch };
                self.set_suspicion(tickets, found);
                for_all(LoadOutcome::Failed, error)
            }
        }
    }

    /// Such a call is given up early, so that the other suspects don't wait for a slow key.
    fn doubtful_timeout(&self) -> Duration {
        (2 * self.expiry.load_time()).clamp(self.timeout / 10, self.timeout)
    }

    fn set_suspicion(&self, tickets: &mut [Ticket], suspicion: Suspicion) {
        for ticket in tickets.iter_mut().filter(|ticket| ticket.suspicion != suspicion) {
            ticket.suspicion = suspicion;
            self.suspects.set(&ticket.flight.key, suspicion);
        }
    }

    async fn call_loader(
        &self,
        tickets: &[Ticket],
        permit: Permit,
        timeout: Duration,
    ) -> Result<Vec<Result<FreshRow, Error>>, Error> {
        self.calls.fetch_add(1, Relaxed);
        self.keys.fetch_add(tickets.len() as u64, Relaxed);
        let (cache, started) = (self.contents.name(), self.clock.now());
        let keys: Vec<_> = tickets.iter().map(|ticket| &ticket.flight.key).collect();
        let parent = ParentLoad(tickets.iter().map(|ticket| ticket.flight.clone()).collect());
        let as_of = self.periods.as_of(tickets[0].flight.period);

        let room = tickets[0].room.clone();
        let load =
            async |call: Call| parent.run(self.loader.load(&keys, &call.with_room(room))).await;
        let span = tracing::debug_span!("load", cache, keys = keys.len());
        let rows = permit.call_within(timeout, as_of, load).instrument(span).await;

        if rows.is_ok() {
            self.expiry.note_load(self.clock.now() - started);
        }
        rows
    }

    fn report(&self, suspicion: Suspicion, keys: usize, failure: Option<&Error>) {
        let cache = self.contents.name();
        if self.breaker.report(suspicion.call_kind(), failure) {
            tracing::warn!(cache, "loads keep failing, so the breaker is open");
        }
        if let Some(error) = failure {
            tracing::warn!(cache, keys, %error, "a load failed");
        }
    }
}

/// Such an error is about the origin, whatever the keys.
fn asks_for_pause(error: &Error) -> bool {
    matches!(error, Error::Origin { source: Some(cause), .. } if cause.is::<RetryAfter>())
}
