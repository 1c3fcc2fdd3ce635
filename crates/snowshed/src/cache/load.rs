//! A flight's way through the origin. Flights gather in a batch while it waits for a permit; the load
//! runs in a task of its own, so no caller can cancel it; and its fill is fenced by the lease.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use jiff::Timestamp;
use parking_lot::Mutex;
use tracing::Instrument;

use super::rows::Fresh;
use super::ticket::Ticket;
use super::{Core, shared_error};
use crate::clock::micros;
use crate::flight::{Family, LOADING, Purpose};
use crate::local::Row;
use crate::origin::{Permit, Priority};
use crate::store::{Ending, Fill, Settlement};
use crate::{Error, Source};

/// Batches of large values are cut to about this size.
const BATCH_BYTES: usize = 8 << 20;
/// Flights that began to wait this close together are turned away together.
const SAME_WAIT: u64 = 20_000;

/// The batches that still take flights.
#[derive(Default)]
pub(crate) struct Boarding(Vec<Arc<Batch>>);

struct Batch {
    period: Timestamp,
    background: bool,
    tickets: Mutex<Vec<Ticket>>,
}

/// Closes a batch however its task ends, even with the runtime, so that its callers get an answer.
struct Duty(Arc<Core>, Arc<Batch>);

impl Drop for Duty {
    fn drop(&mut self) {
        self.0.disembark(&self.1, u64::MAX);
    }
}

impl Core {
    pub(super) fn load(self: &Arc<Self>, tickets: Vec<Ticket>) {
        if tickets.is_empty() {
            return;
        }
        if let Err(error) = self.breaker.check(self.node.clock.now()) {
            return self.turn_away(&tickets, &error);
        }
        let queued = self.budget.queue_time();
        let size = self.rows.batch_size().min(BATCH_BYTES / self.value_size.load(Relaxed).max(1));
        let mut new_batches = Vec::new();
        let mut boarding = self.boarding.lock();
        for mut ticket in tickets {
            ticket.queued = queued;
            let (period, background) =
                (ticket.flight.period, ticket.flight.purpose != Purpose::Caller);
            let open = &mut boarding.0;
            let index = open
                .iter()
                .position(|batch| (batch.period, batch.background) == (period, background));
            let index = index.unwrap_or_else(|| {
                open.push(Arc::new(Batch { period, background, tickets: Mutex::default() }));
                new_batches.extend(open.last().cloned());
                open.len() - 1
            });
            let mut tickets = open[index].tickets.lock();
            tickets.push(ticket);
            let full = tickets.len() >= size;
            drop(tickets);
            if full {
                open.swap_remove(index);
            }
        }
        drop(boarding);
        for batch in new_batches {
            let duty = Duty(self.clone(), batch);
            self.node.spawn(async move {
                duty.0.run_batch(&duty.1).await;
                drop(duty)
            });
        }
    }

    async fn run_batch(self: &Arc<Self>, batch: &Arc<Batch>) {
        let priority = if batch.background {
            Priority::Background(self.background.joined.clone())
        } else {
            Priority::Caller
        };
        loop {
            let since = batch.tickets.lock()[0].queued;
            let permit = self.budget.permit(since, priority.clone()).await;
            // Those who boarded later have not yet waited their time.
            let last =
                if matches!(permit, Err(Error::Overloaded)) { since + SAME_WAIT } else { u64::MAX };
            let (tickets, all) = self.disembark(batch, last);
            match permit {
                Ok(permit) => self.call_origin(permit, batch.period, tickets).await,
                Err(error) => self.turn_away(&tickets, &error),
            }
            if all {
                return;
            }
        }
    }

    /// Takes the flights that were queued by `last`, and closes the batch if those are all.
    fn disembark(&self, batch: &Arc<Batch>, last: u64) -> (Vec<Ticket>, bool) {
        let mut boarding = self.boarding.lock();
        let mut tickets = batch.tickets.lock();
        let later = tickets.extract_if(.., |ticket| ticket.queued > last).collect();
        let taken = std::mem::replace(&mut *tickets, later);
        if tickets.is_empty() {
            boarding.0.retain(|open| !Arc::ptr_eq(open, batch));
        }
        (taken, tickets.is_empty())
    }

    async fn call_origin(
        self: &Arc<Self>,
        permit: Permit,
        period: Timestamp,
        tickets: Vec<Ticket>,
    ) {
        let node = &self.node;
        let started = node.clock.now();
        if let Err(error) = self.breaker.admit(started) {
            return self.turn_away(&tickets, &error);
        }
        for ticket in tickets.iter().filter(|ticket| ticket.stamp.is_none()) {
            self.flights.lock().begin_load(&ticket.flight);
        }
        self.counters.origin_calls.fetch_add(1, Relaxed);
        self.counters.keys_loaded.fetch_add(tickets.len() as u64, Relaxed);

        let family: Family = tickets.iter().map(|ticket| ticket.flight.clone()).collect();
        let names: Vec<_> = tickets.iter().map(|ticket| &ticket.flight.name).collect();
        let as_of = if self.periods.is_some() { period } else { node.time() };
        let span = tracing::debug_span!("load", cache = self.name, keys = names.len());
        let load =
            |call| LOADING.scope(Some(family), async { self.rows.load(&names, &{ call }).await });
        let rows = permit.call(as_of, self.budget.limits.timeout, load).instrument(span).await;

        let now = node.clock.now();
        if self.breaker.report(names[0], rows.as_ref().err(), now) {
            tracing::warn!(cache = self.name, "loads keep failing, so the breaker is open");
        }
        let rows = match rows {
            Ok(rows) => {
                self.expiry.note_load(now - started);
                rows
            }
            Err(error) => {
                tracing::warn!(cache = self.name, keys = names.len(), %error, "a load failed");
                names.iter().map(|_| Err(error.clone())).collect()
            }
        };
        let period_end = self.wait_out_early_change(period).await;
        self.fill(&tickets, rows, period_end);
    }

    fn fill(
        self: &Arc<Self>,
        tickets: &[Ticket],
        rows: Vec<Result<Fresh, Error>>,
        period_end: Option<Timestamp>,
    ) {
        let node = &self.node;
        let (now, offset) = (node.clock.now(), node.offset());
        let period_end = period_end.map(|end| offset.window(end).1);
        let mut settlements = Vec::with_capacity(tickets.len());
        let mut landings = Vec::with_capacity(tickets.len());
        for (ticket, row) in tickets.iter().zip(rows) {
            let mut for_waiters = !node.has_peers;
            let (row, ending) = match row {
                Ok(Fresh { value, until }) => {
                    let valid_until = until.map(|until| offset.window(until).0);
                    let (life, firm) = self.expiry.life(
                        value.is_some(),
                        now,
                        valid_until,
                        period_end,
                        &node.random,
                    );
                    for_waiters |= value.is_none() && !self.expiry.may_share_absence(now);
                    let (object, value) = value.unzip();
                    let size = value.as_ref().map_or(0, Vec::len);
                    let row = Row { object, size, expires: now + micros(life), firm };
                    (Ok(row), Ending::Fill(Fill { value, life, firm }, until))
                }
                Err(error) => {
                    let ending = Ending::Fail(shared_error::encode(&error));
                    (Err(error), ending)
                }
            };
            settlements.extend(ticket.flight.lease.get().cloned().map(|lease| Settlement {
                lease,
                ending,
                for_waiters,
            }));
            landings.push((ticket, row));
        }
        node.settle(settlements);
        self.land(&landings, Source::Origin);
    }

    /// Fails flights that never reached the origin. Only those who waited for them share the error.
    fn turn_away(self: &Arc<Self>, tickets: &[Ticket], error: &Error) {
        let settlement = |ticket: &Ticket| {
            let ending = match ticket.flight.purpose {
                Purpose::Caller => Ending::Fail(shared_error::encode(error)),
                _ => Ending::Release,
            };
            Some(Settlement {
                lease: ticket.flight.lease.get()?.clone(),
                ending,
                for_waiters: true,
            })
        };
        self.node.settle(tickets.iter().filter_map(settlement).collect());
        let failed: Vec<_> = tickets.iter().map(|ticket| (ticket, Err(error.clone()))).collect();
        self.land(&failed, Source::Origin);
    }
}
