//! Calls one cache's loader for a batch of flights. Every flight gets an outcome, whether the loader
//! answers, fails, panics or hangs.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use jiff::Timestamp;
use tracing::Instrument;

use super::contents::Contents;
use super::expiry::Expiry;
use super::load_scope::{LoadScope, Sources};
use super::periods::Periods;
use super::suspects::{Suspects, Suspicion};
use super::tagging::Tagging;
use super::ticket::Ticket;
use super::typed::{AnyLoader, FreshRow};
use crate::base::{Call, Clock, Error, RetryAfter, micros};
use crate::fleet::StoreClock;
use crate::local::ValueTags;
use crate::origin::{Breaker, Budget, Permit};
use crate::store::Position;

/// Nothing says which key of a batch its loader read a cache for, so each takes on all those tags. A batch
/// is split if it would have more than this many in all.
const MAX_SHARED_TAGS: usize = 20_000;
/// A load is logged if it takes this long, or half of the origin's `timeout`.
const SLOW_LOAD: Duration = Duration::from_secs(1);

pub(crate) struct Loads {
    pub(super) clock: Clock,
    pub(super) store_clock: Arc<StoreClock>,
    pub(super) loader: Arc<dyn AnyLoader>,
    pub(super) breaker: Arc<Breaker>,
    pub(super) suspects: Suspects,
    pub(super) budget: Arc<Budget>,
    pub(super) tagging: Arc<Tagging>,
    /// The most keys in a batch, going by the tags that the last one took on.
    pub(super) most_keys: AtomicUsize,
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
    Loaded(FreshRow, Option<Arc<ValueTags>>),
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
        self.loader.batch_size().min(self.most_keys.load(Relaxed))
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
        let whole_timeout = self.budget.limits().timeout;
        let timeout = if suspicion.is_doubtful() { self.doubtful_timeout() } else { whole_timeout };
        let epoch = tickets.iter().filter_map(|ticket| ticket.stamp).next_back().map(|it| it.epoch);
        let since = self.tagging.position_in(epoch.unwrap_or_default());
        let began = self.store_clock.now();
        let (rows, sources) = self.call_loader(tickets, permit, timeout).await;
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
        if let (Ok(_), tags @ 1..) = (&rows, sources.tags.len()) {
            // Both the keys and their tags grow with the batch.
            let most_keys = ((MAX_SHARED_TAGS * count / tags).isqrt() * 3 / 4).max(1);
            self.most_keys.store(most_keys, Relaxed);
            if count > 1 && count * tags > MAX_SHARED_TAGS {
                tickets.iter_mut().for_each(|ticket| ticket.most_keys = most_keys);
                return BatchEnd::Split;
            }
        }
        // Asking first spares the other caches an allocation.
        if self.periods.schedule().is_some() {
            Box::pin(self.periods.wait_out_early_change()).await;
        }
        match rows {
            Ok(rows) => {
                self.set_suspicion(tickets, Suspicion::None);
                let outcome = |(row, ticket): (Result<_, _>, &Ticket)| {
                    // A batch may have flights from before a new epoch.
                    let epoch = ticket.stamp.map_or(since.epoch, |stamp| stamp.epoch);
                    let since =
                        if epoch == since.epoch { since } else { Position { epoch, index: 0 } };
                    row.and_then(|row| self.with_sources(row, &sources, since, began))
                        .unwrap_or_else(LoadOutcome::Failed)
                };
                BatchEnd::Outcomes(rows.into_iter().zip(&*tickets).map(outcome).collect())
            }
            Err(error) if asks_for_pause(&error) => for_all(LoadOutcome::Failed, error),
            Err(_) if suspicion.is_doubtful() && count > 1 => {
                tickets.iter_mut().for_each(|ticket| ticket.suspicion = Suspicion::FailedInGroup);
                BatchEnd::Split
            }
            // The key may only be slow, so it gets the whole timeout, among the keys that fail.
            Err(Error::Timeout) if timeout < whole_timeout => {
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

    fn with_sources(
        &self,
        mut row: FreshRow,
        sources: &Sources,
        since: Position,
        began: Timestamp,
    ) -> Result<LoadOutcome, Error> {
        let ends = [row.until, sources.end(), self.tagging.scheduled_end(&row.tags, began)];
        row.until = ends.into_iter().flatten().min();
        let tags = self.tagging.tags_for(std::mem::take(&mut row.tags), sources, since)?;
        Ok(LoadOutcome::Loaded(row, tags))
    }

    /// Such a call is given up early, so that the other suspects don't wait for a slow key.
    fn doubtful_timeout(&self) -> Duration {
        let timeout = self.budget.limits().timeout;
        (2 * self.expiry.load_time()).clamp(timeout / 10, timeout)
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
    ) -> (Result<Vec<Result<FreshRow, Error>>, Error>, Sources) {
        self.calls.fetch_add(1, Relaxed);
        self.keys.fetch_add(tickets.len() as u64, Relaxed);
        let (cache, started) = (self.contents.name(), self.clock.now());
        let keys: Vec<_> = tickets.iter().map(|ticket| &ticket.flight.key).collect();
        let as_of = self.periods.as_of(tickets[0].flight.period);

        let (room, mut sources) = (tickets[0].room.clone(), Sources::default());
        let load = async |call: Call| {
            let flights = tickets.iter().map(|ticket| ticket.flight.clone()).collect();
            let scope = LoadScope::new(flights, self.budget.clone(), &call);
            let rows = scope.clone().run(self.loader.load(&keys, &call.with_room(room))).await;
            sources = scope.take_sources();
            rows
        };
        let span = tracing::debug_span!("load", cache, keys = keys.len());
        let rows = permit.call_within(timeout, as_of, load).instrument(span).await;

        if rows.is_ok() {
            let took = self.clock.now() - started;
            self.expiry.note_load(took);
            if took >= micros(SLOW_LOAD.min(self.budget.limits().timeout / 2)) {
                // A key may be a session's token or a person's address, so none is named.
                let origin = &*self.budget.name;
                tracing::warn!(
                    cache,
                    origin,
                    keys = keys.len(),
                    ms = took / 1000,
                    "a load was slow"
                );
            }
        }
        (rows, sources)
    }

    fn report(&self, suspicion: Suspicion, keys: usize, failure: Option<&Error>) {
        let cache = self.contents.name();
        if self.breaker.report(suspicion.call_kind(), failure) {
            tracing::warn!(
                cache,
                "loads keep failing, so they are paused until a trial load succeeds"
            );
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
