//! Gathers flights into batches for the origin. A batch takes more flights for as long as it waits for
//! its permit, so a busy origin gets few large calls, and a lone flight is never delayed.
//!
//! Suspects have batches of their own, which are many and may be slow. So they take turns, and leave
//! the other keys half of the permits.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use futures_util::future::{Either, select, select_all};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit};
use tokio::time::timeout;

use super::contents::Contents;
use super::handoff::ClaimKind;
use super::suspects::Suspicion;
use super::ticket::Ticket;
use crate::base::{Error, LoadAccount, Room, Time, until};
use crate::origin::{Breaker, Lane, Loan, Permit, Priority, Turns};

/// Flights that began to wait this close together are turned away together.
const SAME_WAIT: u64 = 20_000;
/// Batches of large values are cut to about this size.
const BATCH_BYTES: usize = 8 << 20;
/// The most keys that a claim of many has in flight at once, and so in one job.
const CLAIMED_AT_ONCE: usize = 1000;

pub(super) struct Batches {
    lane: Arc<Lane>,
    breaker: Arc<Breaker>,
    memory: Arc<LoadAccount>,
    contents: Arc<Contents>,
    /// The number of background flights that a caller waits for.
    awaited_in_background: Arc<AtomicUsize>,
    /// The turns of keys that failed with others, and of those that failed alone. The latter may all
    /// be slow, and must not keep the former waiting.
    doubtful_turns: Turns,
    failing_turns: Turns,
    /// The batches that still take flights.
    open: Mutex<Vec<Arc<Gathered>>>,
}

/// Only flights that agree in this share a batch.
#[derive(Clone, Copy, PartialEq)]
struct BatchKind {
    period: Timestamp,
    background: bool,
    suspicion: Suspicion,
    most_keys: usize,
    claim: Option<ClaimKind>,
}

struct Gathered {
    kind: BatchKind,
    /// Each with the time at which it began to wait, on the budget's clock.
    tickets: Mutex<Vec<(Ticket, Time)>>,
    /// Says that one of them has a new lender.
    lent: Arc<Notify>,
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
        memory: Arc<LoadAccount>,
        contents: Arc<Contents>,
    ) -> Self {
        let awaited_in_background = contents.flights().awaited_in_background();
        let turns = || Turns::new(&lane.budget, |permits| (permits / 4).max(2));
        let (doubtful_turns, failing_turns, open) = (turns(), turns(), Mutex::default());
        Self {
            lane,
            breaker,
            memory,
            contents,
            awaited_in_background,
            doubtful_turns,
            failing_turns,
            open,
        }
    }

    /// Puts flights into batches of up to `size`. Returns the batches that are new.
    pub fn add(self: &Arc<Self>, tickets: Vec<Ticket>, size: usize) -> Vec<Batch> {
        let mut new_batches = Vec::new();
        if tickets.is_empty() {
            return new_batches;
        }
        let since = self.lane.budget.queue_time();
        let (usual_size, claim_size) = (self.fitting(size), self.claim_size());
        let mut open = self.open.lock();
        for ticket in tickets {
            let background = ticket.flight.is_in_background();
            let kind = BatchKind {
                period: ticket.flight.period,
                background,
                suspicion: ticket.suspicion,
                most_keys: ticket.most_keys,
                claim: ticket.flight.handoff.as_ref().map(|handoff| handoff.started_by),
            };
            let is_of_many = matches!(kind.claim, Some(ClaimKind::ManyKeys(_)));
            let size = if is_of_many { claim_size } else { usual_size };
            let index = open.iter().position(|batch| batch.kind == kind).unwrap_or_else(|| {
                let gathered = Arc::new(Gathered {
                    kind,
                    tickets: Mutex::new(Vec::with_capacity(1)),
                    lent: Arc::default(),
                });
                new_batches.push(Batch {
                    batches: self.clone(),
                    gathered: gathered.clone(),
                    turn: None,
                });
                open.push(gathered);
                open.len() - 1
            });
            let Gathered { tickets, lent, .. } = &*open[index];
            let mut tickets = tickets.lock();
            let mut lenders = ticket.flight.lenders.lock();
            lenders.batch = Some(lent.clone());
            if !lenders.loans.is_empty() {
                lent.notify_one();
            }
            drop(lenders);
            tickets.push((ticket, since));
            let is_full = tickets.len() >= kind.suspicion.batch_size(size.min(kind.most_keys));
            drop(tickets);
            if is_full {
                open.swap_remove(index);
            }
        }
        new_batches
    }

    /// The most keys in one job of a claim of many.
    pub fn claim_size(&self) -> usize {
        self.fitting(CLAIMED_AT_ONCE)
    }

    fn fitting(&self, keys: usize) -> usize {
        keys.min(BATCH_BYTES / self.contents.sizes.mean().max(1)).max(1)
    }

    fn turns(&self, suspicion: Suspicion) -> Option<&Turns> {
        match suspicion {
            Suspicion::None => None,
            Suspicion::FailedInBatch | Suspicion::FailedInGroup => Some(&self.doubtful_turns),
            Suspicion::FailedAlone => Some(&self.failing_turns),
        }
    }
}

impl Batch {
    /// Waits for memory and a permit, and gives the permit with the flights that there is memory for.
    /// Without them, it gives the reason and the flights that have waited too long. The others go on
    /// waiting in the next call. `None` once no flight is left.
    pub async fn next(&mut self) -> Option<(Vec<Ticket>, Result<Permit, Error>)> {
        let since = self.gathered.tickets.lock().first()?.1;
        let granted = loop {
            let granted = self.wait(since).await;
            // During the wait for the permit, more flights may have joined, and the cache's values may
            // have turned out far larger.
            let size = self.batches.contents.sizes.mean();
            let fits = |room: &Room| {
                [self.len(), room.keys(), 1].into_iter().any(|keys| room.try_for(keys, size))
            };
            if granted.as_ref().ok().is_none_or(|(room, _)| fits(room)) {
                break granted;
            }
        };
        Some(match granted {
            Ok((room, permit)) => {
                let mut tickets = self.take(Time::MAX, room.keys());
                tickets.iter_mut().for_each(|ticket| ticket.room = Some(room.clone()));
                (tickets, Ok(permit))
            }
            Err(Error::Overloaded) => {
                (self.take(since + SAME_WAIT, usize::MAX), Err(Error::Overloaded))
            }
            Err(error) => (self.take(Time::MAX, usize::MAX), Err(error)),
        })
    }

    async fn wait(&mut self, mut since: Time) -> Result<(Arc<Room>, Permit), Error> {
        let Batches { lane, breaker, memory, contents, awaited_in_background, .. } = &*self.batches;
        let kind = self.gathered.kind;
        breaker.check(kind.suspicion.call_kind())?;
        let limits = lane.budget.limits();
        let time_left = |since| {
            let waited = Duration::from_micros(lane.budget.queue_time().saturating_sub(since));
            limits.queue_wait.saturating_sub(waited)
        };
        let mut borrowed = None;
        // The rare waits are boxed, since a loader of one key at a time has a task for each.
        if let (Some(turns), None) = (self.batches.turns(kind.suspicion), &self.turn) {
            // A healthy key must not fail for the time that it takes to find the slow ones.
            let is_doubtful = kind.suspicion.is_doubtful();
            let patience = if is_doubtful { limits.timeout } else { time_left(since) };
            // A lent permit needs no turn. The loads that wait for this one may hold them all.
            let turn_or_loan = async {
                match select(pin!(turns.take()), pin!(self.borrow())).await {
                    Either::Left((turn, _)) => (Some(turn), None),
                    Either::Right((permit, _)) => (None, Some(permit)),
                }
            };
            let granted = Box::pin(timeout(patience, turn_or_loan)).await;
            (self.turn, borrowed) = granted.map_err(|_| Error::Overloaded)?;
            if is_doubtful {
                since = lane.budget.queue_time();
            }
        }
        let (keys, size) = (self.len(), contents.sizes.mean());
        let room = match memory.free_room(keys, size) {
            Some(room) => room,
            None => {
                let room = Box::pin(timeout(time_left(since), memory.room(keys, size))).await;
                room.map_err(|_| Error::Overloaded)?
            }
        };
        if let Some(permit) = borrowed {
            return lane.budget.check_pause().map(|()| (room, permit));
        }
        let priority = if kind.background {
            Priority::Background(awaited_in_background.clone())
        } else {
            Priority::Caller
        };
        let permit = match select(pin!(self.borrow()), pin!(lane.permit(since, priority))).await {
            Either::Left((borrowed, _)) => lane.budget.check_pause().map(|()| borrowed),
            // The lender's permit is in use by another load that it waits for, and this one is next.
            Either::Right((Err(Error::Overloaded), borrowed)) if !self.loans().is_empty() => {
                Box::pin(timeout(limits.timeout, borrowed)).await.map_err(|_| Error::Overloaded)
            }
            Either::Right((own, _)) => own,
        };
        Ok((room, permit?))
    }

    /// Waits for the permit of any load that waits for one of these flights.
    async fn borrow(&self) -> Permit {
        loop {
            let loans = self.loans();
            if loans.is_empty() {
                self.gathered.lent.notified().await;
                continue;
            }
            let any =
                select_all(loans.iter().map(|loan| Box::pin(loan.borrow(&self.batches.lane))));
            if let Some((permit, ..)) = Box::pin(until(self.gathered.lent.notified(), any)).await {
                return permit;
            }
        }
    }

    fn loans(&self) -> Vec<Arc<Loan>> {
        let mut loans = Vec::<Arc<Loan>>::new();
        for (ticket, _) in self.gathered.tickets.lock().iter() {
            loans.extend(
                ticket.flight.lenders.lock().loans.iter().filter(|it| it.is_open()).cloned(),
            );
        }
        loans.dedup_by(|one, other| Arc::ptr_eq(one, other));
        loans
    }

    fn len(&self) -> usize {
        self.gathered.tickets.lock().len()
    }

    /// Takes up to `most` flights that were waiting by `time`, and closes the batch if those are all.
    fn take(&self, time: Time, most: usize) -> Vec<Ticket> {
        let mut open = self.batches.open.lock();
        let mut tickets = self.gathered.tickets.lock();
        let mut taken = Vec::with_capacity(tickets.len().min(most));
        let due = tickets.extract_if(.., |(_, since)| *since <= time).take(most);
        taken.extend(due.map(|(ticket, _)| ticket));
        if tickets.is_empty() {
            open.retain(|batch| !Arc::ptr_eq(batch, &self.gathered));
        }
        taken
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        self.take(Time::MAX, usize::MAX);
    }
}
