//! Gathers flights into batches for the origin. A batch takes more flights for as long as it waits for
//! its permit, so a busy origin gets few large calls, and a lone flight is never delayed.
//!
//! Suspects have batches of their own, which are many and may be slow. So they take turns, and leave
//! the other keys half of the permits.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use super::flight::Purpose;
use super::suspects::Suspicion;
use super::ticket::Ticket;
use crate::base::{Error, Time};
use crate::origin::{Breaker, Lane, Permit, Priority};

/// Flights that began to wait this close together are turned away together.
const SAME_WAIT: u64 = 20_000;

pub(super) struct Batches {
    lane: Arc<Lane>,
    breaker: Arc<Breaker>,
    /// The number of background flights that a caller waits for.
    awaited_in_background: Arc<AtomicUsize>,
    /// The turns of keys that failed with others, and of those that failed alone. The latter may all
    /// be slow, and must not keep the former waiting.
    doubtful_turns: Arc<Semaphore>,
    failing_turns: Arc<Semaphore>,
    /// The batches that still take flights.
    open: Mutex<Vec<Arc<Gathered>>>,
}

/// Only flights that agree in this share a batch.
#[derive(Clone, Copy, PartialEq)]
struct BatchKind {
    period: Timestamp,
    background: bool,
    suspicion: Suspicion,
}

struct Gathered {
    kind: BatchKind,
    /// Each with the time at which it began to wait, on the budget's clock.
    tickets: Mutex<Vec<(Ticket, Time)>>,
}

/// A batch that somebody must run. If it is dropped instead, its flights fail.
pub(super) struct Batch {
    batches: Arc<Batches>,
    gathered: Arc<Gathered>,
    turn: Option<OwnedSemaphorePermit>,
}

impl Batches {
    pub fn new(
        lane: Arc<Lane>,
        breaker: Arc<Breaker>,
        awaited_in_background: Arc<AtomicUsize>,
    ) -> Self {
        let turns = || Arc::new(Semaphore::new((lane.budget.limits.max_concurrency / 4).max(2)));
        let (doubtful_turns, failing_turns, open) = (turns(), turns(), Mutex::default());
        Self { lane, breaker, awaited_in_background, doubtful_turns, failing_turns, open }
    }

    /// Puts flights into batches of up to `size`. Returns the batches that are new.
    pub fn add(self: &Arc<Self>, tickets: Vec<Ticket>, size: usize) -> Vec<Batch> {
        let mut new_batches = Vec::new();
        if tickets.is_empty() {
            return new_batches;
        }
        let since = self.lane.budget.queue_time();
        let mut open = self.open.lock();
        for ticket in tickets {
            let background = ticket.flight.purpose != Purpose::Caller;
            let kind =
                BatchKind { period: ticket.flight.period, background, suspicion: ticket.suspicion };
            let index = open.iter().position(|batch| batch.kind == kind).unwrap_or_else(|| {
                let gathered = Arc::new(Gathered { kind, tickets: Mutex::default() });
                new_batches.push(Batch {
                    batches: self.clone(),
                    gathered: gathered.clone(),
                    turn: None,
                });
                open.push(gathered);
                open.len() - 1
            });
            let mut tickets = open[index].tickets.lock();
            tickets.push((ticket, since));
            let is_full = tickets.len() >= kind.suspicion.batch_size(size);
            drop(tickets);
            if is_full {
                open.swap_remove(index);
            }
        }
        new_batches
    }

    fn turns(&self, suspicion: Suspicion) -> Option<Arc<Semaphore>> {
        match suspicion {
            Suspicion::None => None,
            Suspicion::FailedInBatch | Suspicion::FailedInGroup => {
                Some(self.doubtful_turns.clone())
            }
            Suspicion::FailedAlone => Some(self.failing_turns.clone()),
        }
    }
}

impl Batch {
    /// Waits for a permit, and gives it with the batch's flights. Without one, it gives the reason and
    /// the flights that have waited too long; the others go on waiting in the next call. `None` once no
    /// flight is left.
    pub async fn next(&mut self) -> Option<(Vec<Ticket>, Result<Permit, Error>)> {
        let since = self.gathered.tickets.lock().first()?.1;
        let permit = self.permit(since).await;
        let waited_too_long = matches!(permit, Err(Error::Overloaded));
        Some((self.take(if waited_too_long { since + SAME_WAIT } else { Time::MAX }), permit))
    }

    async fn permit(&mut self, since: Time) -> Result<Permit, Error> {
        let Batches { lane, breaker, awaited_in_background, .. } = &*self.batches;
        let kind = self.gathered.kind;
        breaker.check(kind.suspicion.call_kind())?;
        if let (Some(turns), None) = (self.batches.turns(kind.suspicion), &self.turn) {
            let waited = Duration::from_micros(lane.budget.queue_time().saturating_sub(since));
            let turn =
                timeout(lane.budget.limits.queue_wait.saturating_sub(waited), turns.acquire_owned());
            self.turn = turn.await.map_err(|_| Error::Overloaded)?.ok();
        }
        let priority = if kind.background {
            Priority::Background(awaited_in_background.clone())
        } else {
            Priority::Caller
        };
        lane.permit(since, priority).await
    }

    /// Takes the flights that were waiting by `time`, and closes the batch if those are all.
    fn take(&self, time: Time) -> Vec<Ticket> {
        let mut open = self.batches.open.lock();
        let mut tickets = self.gathered.tickets.lock();
        let taken = tickets.extract_if(.., |(_, since)| *since <= time);
        let taken = taken.map(|(ticket, _)| ticket).collect();
        if tickets.is_empty() {
            open.retain(|batch| !Arc::ptr_eq(batch, &self.gathered));
        }
        taken
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        self.take(Time::MAX);
    }
}
