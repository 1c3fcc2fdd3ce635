//! Gathers flights into batches for the origin. A batch takes more flights for as long as it waits for
//! its permit, so a busy origin gets few large calls, and a lone flight is never delayed.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use jiff::Timestamp;
use parking_lot::Mutex;

use super::flight::Purpose;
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
    /// The batches that still take flights.
    open: Mutex<Vec<Arc<Gathered>>>,
}

/// Only flights that agree in this share a batch.
#[derive(Clone, Copy, PartialEq)]
struct BatchKind {
    period: Timestamp,
    background: bool,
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
}

impl Batches {
    pub fn new(
        lane: Arc<Lane>,
        breaker: Arc<Breaker>,
        awaited_in_background: Arc<AtomicUsize>,
    ) -> Self {
        Self { lane, breaker, awaited_in_background, open: Mutex::default() }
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
            let flight = &ticket.flight;
            let kind =
                BatchKind { period: flight.period, background: flight.purpose != Purpose::Caller };
            let index = open.iter().position(|batch| batch.kind == kind).unwrap_or_else(|| {
                let gathered = Arc::new(Gathered { kind, tickets: Mutex::default() });
                new_batches.push(Batch { batches: self.clone(), gathered: gathered.clone() });
                open.push(gathered);
                open.len() - 1
            });
            let mut tickets = open[index].tickets.lock();
            tickets.push((ticket, since));
            let is_full = tickets.len() >= size;
            drop(tickets);
            if is_full {
                open.swap_remove(index);
            }
        }
        new_batches
    }
}

impl Batch {
    /// Waits for a permit, and gives it with the batch's flights. Without one, it gives the reason and
    /// the flights that have waited too long; the others go on waiting in the next call. `None` once no
    /// flight is left.
    pub async fn next(&self) -> Option<(Vec<Ticket>, Result<Permit, Error>)> {
        let Batches { lane, breaker, awaited_in_background, .. } = &*self.batches;
        let since = self.gathered.tickets.lock().first()?.1;
        let priority = if self.gathered.kind.background {
            Priority::Background(awaited_in_background.clone())
        } else {
            Priority::Caller
        };
        let permit = match breaker.check() {
            Ok(()) => lane.permit(since, priority).await,
            Err(error) => Err(error),
        };
        let waited_too_long = matches!(permit, Err(Error::Overloaded));
        Some((self.take(if waited_too_long { since + SAME_WAIT } else { Time::MAX }), permit))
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
