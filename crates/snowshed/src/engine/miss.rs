//! A miss, from start to end, in two functions. [`Misses::read`] is the caller's side: it joins the
//! key's flight, or starts one, and waits. [`Misses::fetch`] is the flights' side: it gets their values
//! from the shared tier or the origin. That runs in tasks of its own, so no caller can cancel a load.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::Either;
use smallvec::SmallVec;
use tokio::time::sleep;

use super::answer::{Outcome, Source};
use super::batches::Batches;
use super::contents::{Contents, FlightEnd};
use super::counters::Counters;
use super::expiry::Expiry;
use super::flight::{Flight, Flights, Joined, KeyRequest, NewFlight, ParentLoad, Purpose};
use super::gate::Gate;
use super::loads::{BatchEnd, Loads};
use super::miss_budget::Allowance;
use super::periods::Periods;
use super::shared_tier::SharedTier;
use super::suspects::Suspects;
use super::ticket::Ticket;
use super::typed::AnyLoader;
use crate::base::{
    BatchQueue, Error, Host, KeyBuf, LoadAccount, LoadMemory, MAX_KEY_BYTES, SendsBatches, Time,
    Turn, micros, until, weight_of,
};
use crate::filter::Verdict;
use crate::fleet::{Change, Fleet, Presence, Writer};
use crate::local::{Row, StampId};
use crate::origin::{Breaker, Lane};

/// How long a read waits for a load, if `stale_for` has an answer for it.
const STALE_AFTER: u64 = 100_000;

/// A list that needs no allocation for the usual single key.
type Few<T> = SmallVec<[T; 1]>;

pub(crate) struct Misses {
    host: Arc<Host>,
    presence: Arc<Presence>,
    writer: Arc<Writer>,
    gate: Gate,
    contents: Arc<Contents>,
    expiry: Arc<Expiry>,
    counters: Arc<Counters>,
    max_wait: Option<Duration>,
    /// Flights that start together wait here, and are fetched together.
    claim_queue: BatchQueue<Ticket>,
    shared_tier: SharedTier,
    /// The flights that this node must load wait here, in batches of another size, for the origin.
    origin_batches: Arc<Batches>,
    pub loads: Loads,
}

/// How one key of a read will get its outcome.
enum Pending {
    Known(Outcome),
    InFlight { flight: Arc<Flight>, merged: bool, spot_check: bool },
}

impl Misses {
    /// Delivers one outcome for each key, in order. All their flights start before any is waited for.
    pub async fn read(
        self: &Arc<Self>,
        keys: &[KeyBuf],
        allowance: Option<&Allowance>,
        mut deliver: impl FnMut(Outcome),
    ) {
        let from_now = |wait| self.host.clock.now() + wait;
        let deadline = self.max_wait.map(micros).map(from_now);
        let stale_at = self.expiry.lifetimes.stale_for.map(|_| from_now(STALE_AFTER));

        // 1. Wait while presence is being renewed, or a cutover is under way.
        let passed = until(self.timeout(deadline), self.gate.pass()).await;

        // 2. Answer each key from memory after all, or join its flight, or start one.
        let (pending, stamp_id) = match passed.unwrap_or(Err(Error::Timeout)) {
            Ok(attached) => self.join_flights(keys, attached, allowance),
            Err(error) => {
                let failed = keys.iter().map(|_| Pending::Known(Err(error.clone())));
                (failed.collect(), self.contents.stamp_id())
            }
        };

        // 3. Wait for the flights. If one is slow or fails, `stale_for` may have an answer.
        for (key, pending) in keys.iter().zip(pending) {
            let outcome = match pending {
                Pending::Known(outcome) => outcome,
                Pending::InFlight { flight, merged, spot_check } => {
                    let outcome =
                        until(self.timeout(deadline), self.wait(&flight, stamp_id, stale_at));
                    match outcome.await.unwrap_or(Err(Error::Timeout)) {
                        stale @ Ok((_, Source::Stale)) => stale,
                        Ok((value, source)) => {
                            if spot_check && value.is_some() {
                                self.announce_hidden_row(key);
                            }
                            Ok((value, if merged { Source::Merged } else { source }))
                        }
                        Err(error) => self.stale(key, stamp_id).unwrap_or(Err(error)),
                    }
                }
            };
            self.counters.count_outcome(&outcome);
            deliver(outcome);
        }
    }

    /// Gets the values of flights that started together.
    async fn fetch(self: &Arc<Self>, tickets: Vec<Ticket>) {
        // 1. In one round trip, read each key in the shared tier, or take its lease.
        let mut claims = self.shared_tier.claim(tickets).await;

        // 2. Keep the values that were there in the local tier, and answer their callers.
        self.finish(claims.answered, Source::Shared);

        // 3. Where another node has the lease, start again at 1 once that ends.
        for (ticket, at_the_latest) in claims.waiting {
            self.fetch_again(ticket, at_the_latest);
        }

        // 4. The rest are this node's to load, apart from the others if they failed last time.
        self.loads.mark_suspects(&mut claims.to_load);
        self.load(claims.to_load);
    }

    /// The rest of [`Misses::fetch`], in a task for each batch.
    fn load(self: &Arc<Self>, tickets: Vec<Ticket>) {
        // 5. The flights join batches, which wait for memory and for the origin's permits.
        for mut batch in self.origin_batches.add(tickets, self.loads.batch_size()) {
            let this = self.clone();
            self.host.spawn(async move {
                while let Some((mut tickets, permit)) = batch.next().await {
                    // 6. Call the loader. If the batch has to be split, go back to 5.
                    let BatchEnd::Outcomes(outcomes) = this.loads.load(&mut tickets, permit).await
                    else {
                        this.load(tickets);
                        continue;
                    };
                    // 7. Give the values to the shared tier. It refuses any whose lease was ended
                    //    by an invalidation meanwhile.
                    let rows = this.shared_tier.settle(tickets, outcomes);
                    // 8. Keep them in the local tier, on the same condition, and answer the callers.
                    this.finish(rows, Source::Origin);
                }
            });
        }
    }

    /// Also returns the stamp that the read began under.
    fn join_flights(
        self: &Arc<Self>,
        keys: &[KeyBuf],
        attached: bool,
        allowance: Option<&Allowance>,
    ) -> (Few<Pending>, StampId) {
        let mut new_flights = Few::new();
        let mut flights = self.contents.flights();
        let (period, stamp_id) = (flights.stamps.period, flights.stamps.id);
        let request = KeyRequest {
            period,
            purpose: Purpose::Caller,
            attached,
            parent: ParentLoad::current(),
        };
        let join = |key| {
            self.join_flight(&mut flights, key, &request, allowance, &mut new_flights)
                .unwrap_or_else(|error| Pending::Known(Err(error)))
        };
        let pending = keys.iter().map(join).collect();
        drop(flights);
        self.start(new_flights);
        (pending, stamp_id)
    }

    fn join_flight(
        &self,
        flights: &mut Flights,
        key: &KeyBuf,
        request: &KeyRequest,
        allowance: Option<&Allowance>,
        new_flights: &mut Few<NewFlight>,
    ) -> Result<Pending, Error> {
        if key.bytes().is_too_long() {
            return Err(Error::invalid(format_args!(
                "the key is longer than {MAX_KEY_BYTES} bytes"
            )));
        }
        let (clock, stamp_id) = (&self.host.clock, flights.stamps.id);
        let mut verdict = Verdict::Passed;
        if request.attached {
            // A flight may have finished since the caller looked.
            if let Some((value, life)) = self.contents.local.get(key, stamp_id)
                && clock.now() < life.expires()
            {
                return Ok(Pending::Known(Ok((value, Source::Local))));
            }
            if let Some(filter) = &self.contents.filter {
                verdict = filter.admit(key.bytes(), clock);
            }
            if verdict == Verdict::Refused {
                return Ok(Pending::Known(Ok((None, Source::Filter))));
            }
        } else if let Some(stale) = self.stale(key, stamp_id) {
            return Ok(Pending::Known(stale));
        }
        if allowance.is_some_and(|allowance| !allowance.spend()) {
            return Err(Error::Throttled);
        }
        let (flight, merged) = match flights.join(key, request)? {
            Joined::New(new) => {
                let flight = new.flight.clone();
                new_flights.push(new);
                (flight, false)
            }
            Joined::Queued(flight) => (flight, false),
            Joined::Shared(flight) => (flight, true),
        };
        Ok(Pending::InFlight { flight, merged, spot_check: verdict == Verdict::SpotCheck })
    }

    /// Sends new flights on their way: `submit` gathers them into batches, and calls [`Misses::fetch`].
    pub fn start(self: &Arc<Self>, flights: impl IntoIterator<Item = NewFlight>) {
        self.submit(flights.into_iter().map(|new| Ticket::new(self.contents.clone(), new)));
    }

    fn fetch_again(self: &Arc<Self>, ticket: Ticket, at_the_latest: Duration) {
        if at_the_latest.is_zero() {
            return self.submit([ticket]);
        }
        let this = self.clone();
        self.host.spawn(async move {
            until(sleep(at_the_latest), ticket.flight.wake.notified()).await;
            this.submit([ticket]);
        });
    }

    fn finish(self: &Arc<Self>, ended: Vec<(Ticket, Result<Row, Error>)>, source: Source) {
        if ended.is_empty() {
            return;
        }
        let ends: Few<_> = ended
            .iter()
            .map(|(ticket, found)| FlightEnd { flight: &ticket.flight, stamp: ticket.stamp, found })
            .collect();
        let queued = self.contents.finish(&ends, source, self.presence.is_attached());
        if !queued.is_empty() {
            self.start(queued);
        }
    }

    /// A flight's outcome, or else the key's stale value if the flight is still under way at `stale_at`.
    async fn wait(&self, flight: &Flight, stamp_id: StampId, stale_at: Option<Time>) -> Outcome {
        // Once one caller has waited in vain, the others needn't.
        let stale_at = stale_at.map(|at| if flight.is_slow.load(Relaxed) { 0 } else { at });
        if let Some(outcome) = until(self.timeout(stale_at), flight.outcome.wait()).await {
            return outcome.clone();
        }
        flight.is_slow.store(true, Relaxed);
        match self.stale(&flight.key, stamp_id) {
            Some(stale) => stale,
            None => flight.outcome.wait().await.clone(),
        }
    }

    /// What is held for a key under the stamp that the read began with, if `stale_for` allows it.
    fn stale(&self, key: &KeyBuf, stamp_id: StampId) -> Option<Outcome> {
        if self.expiry.lifetimes.stale_for.is_none() || self.contents.stamp_id() != stamp_id {
            return None;
        }
        let (value, life) = self.contents.local.get(key, stamp_id)?;
        let allowed = self.expiry.may_serve_stale(life, self.host.clock.now());
        allowed.then_some(Ok((value, Source::Stale)))
    }

    /// The filter lets a few of the keys that it lacks through, and this one turned out to have a row.
    fn announce_hidden_row(&self, key: &KeyBuf) {
        let cache = self.contents.name();
        self.contents.filter.iter().for_each(|filter| filter.note_hidden_row(cache));
        // The write goes on in the background.
        drop(self.writer.write(cache, Change::Announce(vec![key.clone()])));
    }

    /// Ends at the deadline, if there is one.
    fn timeout(&self, deadline: Option<Time>) -> impl Future {
        match deadline {
            Some(deadline) => Either::Left(Box::pin(self.host.clock.sleep_until(deadline))),
            None => Either::Right(std::future::pending()),
        }
    }
}

impl SendsBatches for Misses {
    type Item = Ticket;
    const TURNS: usize = 3;

    fn queue(&self) -> &BatchQueue<Ticket> {
        &self.claim_queue
    }

    fn weight(&self, _: &Ticket) -> usize {
        weight_of(self.contents.sizes.mean())
    }

    async fn send(self: Arc<Self>, tickets: Vec<Ticket>, _turn: Turn<Self>) {
        self.fetch(tickets).await;
    }
}

/// What [`Misses`] is made from.
pub(crate) struct MissesSetup<'a> {
    pub fleet: &'a Fleet,
    pub has_peers: bool,
    pub load_memory: &'a Arc<LoadMemory>,
    pub lane: &'a Arc<Lane>,
    pub loader: &'a Arc<dyn AnyLoader>,
    pub contents: &'a Arc<Contents>,
    pub periods: &'a Arc<Periods>,
    pub expiry: &'a Arc<Expiry>,
    pub counters: &'a Arc<Counters>,
    pub max_wait: Option<Duration>,
}

impl MissesSetup<'_> {
    pub fn build(self) -> Arc<Misses> {
        let Self { fleet, lane, loader, contents, periods, expiry, .. } = self;
        let breaker = Arc::new(Breaker::new(fleet.host.clock));
        let memory = LoadAccount::new(self.load_memory.clone());
        Arc::new(Misses {
            host: fleet.host.clone(),
            presence: fleet.presence.clone(),
            writer: fleet.writer.clone(),
            gate: Gate::new(fleet, contents.clone(), periods.clone()),
            contents: contents.clone(),
            expiry: expiry.clone(),
            counters: self.counters.clone(),
            max_wait: self.max_wait,
            claim_queue: BatchQueue::new(fleet.host.clone()),
            shared_tier: SharedTier {
                host: fleet.host.clone(),
                leases: fleet.leases.clone(),
                store_clock: fleet.store_clock.clone(),
                loader: loader.clone(),
                contents: contents.clone(),
                periods: periods.clone(),
                expiry: expiry.clone(),
                memory: self.load_memory.clone(),
                has_peers: self.has_peers,
            },
            origin_batches: Arc::new(Batches::new(
                lane.clone(),
                breaker.clone(),
                memory,
                contents.clone(),
            )),
            loads: Loads {
                clock: fleet.host.clock,
                loader: loader.clone(),
                breaker,
                suspects: Suspects::new(fleet.host.random.next()),
                timeout: lane.budget.limits.timeout,
                contents: contents.clone(),
                periods: periods.clone(),
                expiry: expiry.clone(),
                calls: Default::default(),
                keys: Default::default(),
            },
        })
    }
}
