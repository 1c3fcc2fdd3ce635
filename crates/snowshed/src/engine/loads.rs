//! Calls one cache's loader for a batch of flights. Every flight gets an outcome, whether the loader
//! answers, fails, panics or hangs.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tracing::Instrument;

use super::contents::Contents;
use super::expiry::Expiry;
use super::flight::ParentLoad;
use super::periods::Periods;
use super::ticket::Ticket;
use super::typed::{AnyLoader, FreshRow};
use crate::base::{Clock, Error};
use crate::origin::{Breaker, Permit};

/// Batches of large values are cut to about this size.
const BATCH_BYTES: usize = 8 << 20;

pub(crate) struct Loads {
    pub(super) clock: Clock,
    pub(super) loader: Arc<dyn AnyLoader>,
    pub(super) breaker: Arc<Breaker>,
    pub(super) contents: Arc<Contents>,
    pub(super) periods: Arc<Periods>,
    pub(super) expiry: Arc<Expiry>,
    pub(super) calls: AtomicU64,
    pub(super) keys: AtomicU64,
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
        self.loader.batch_size().min(BATCH_BYTES / self.contents.mean_value_size().max(1))
    }

    /// One outcome for each of `tickets`, which are all of one period.
    pub(super) async fn load(
        &self,
        tickets: &[Ticket],
        permit: Result<Permit, Error>,
    ) -> Vec<LoadOutcome> {
        let permit = match permit.and_then(|permit| self.breaker.admit().map(|()| permit)) {
            Ok(permit) => permit,
            Err(error) => {
                return tickets.iter().map(|_| LoadOutcome::TurnedAway(error.clone())).collect();
            }
        };
        for ticket in tickets.iter().filter(|ticket| ticket.stamp.is_none()) {
            self.contents.flights().begin_detached_load(&ticket.flight);
        }
        let rows = self.call_loader(tickets, permit).await;
        self.periods.wait_out_early_change().await;
        match rows {
            Ok(rows) => rows
                .into_iter()
                .map(|row| row.map_or_else(LoadOutcome::Failed, LoadOutcome::Loaded))
                .collect(),
            Err(error) => tickets.iter().map(|_| LoadOutcome::Failed(error.clone())).collect(),
        }
    }

    async fn call_loader(
        &self,
        tickets: &[Ticket],
        permit: Permit,
    ) -> Result<Vec<Result<FreshRow, Error>>, Error> {
        self.calls.fetch_add(1, Relaxed);
        self.keys.fetch_add(tickets.len() as u64, Relaxed);
        let (cache, started) = (self.contents.name(), self.clock.now());
        let keys: Vec<_> = tickets.iter().map(|ticket| &ticket.flight.key).collect();
        let parent = ParentLoad(tickets.iter().map(|ticket| ticket.flight.clone()).collect());
        let as_of = self.periods.as_of(tickets[0].flight.period);

        let load = async |call| parent.run(self.loader.load(&keys, &call)).await;
        let span = tracing::debug_span!("load", cache, keys = keys.len());
        let rows = permit.call(as_of, load).instrument(span).await;

        if self.breaker.report(keys[0], rows.as_ref().err()) {
            tracing::warn!(cache, "loads keep failing, so the breaker is open");
        }
        match &rows {
            Ok(_) => self.expiry.note_load(self.clock.now() - started),
            Err(error) => tracing::warn!(cache, keys = keys.len(), %error, "a load failed"),
        }
        rows
    }
}
