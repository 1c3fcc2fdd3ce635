//! A miss, from start to end, in two functions. [`Misses::read`] is the caller's side: it joins the
//! key's flight, or starts one, and waits. [`Misses::fetch`] is the flights' side: it gets their values
//! from the shared tier or the origin. That runs in tasks of its own, so no caller can cancel a load.

use std::slice;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use futures_util::future::join;
use futures_util::stream::{FuturesUnordered, StreamExt};
use smallvec::SmallVec;
use tokio::time::sleep;

use super::answer::{Outcome, Source};
use super::batches::Batches;
use super::contents::{Contents, FlightEnd};
use super::counters::Counters;
use super::expiry::Expiry;
use super::flight::{NewFlight, Purpose};
use super::gate::Gate;
use super::loads::{BatchEnd, Loads};
use super::miss_budget::Allowance;
use super::periods::Periods;
use super::reading::{Intent, Pending};
use super::shared_tier::SharedTier;
use super::suspects::Suspects;
use super::tagging::Tagging;
use super::ticket::Ticket;
use super::typed::AnyLoader;
use crate::base::{
    BatchQueue, Error, Host, KeyBuf, LoadAccount, LoadMemory, SendsBatches, Turn, until, weight_of,
};
use crate::fleet::{Fleet, StoreClock, Writer};
use crate::local::Row;
use crate::origin::{Breaker, Lane};

/// A list that needs no allocation for the usual single key.
pub(super) type Few<T> = SmallVec<[T; 1]>;

pub(crate) struct Misses {
    pub(super) host: Arc<Host>,
    pub(super) store_clock: Arc<StoreClock>,
    pub(super) writer: Arc<Writer>,
    pub(super) gate: Gate,
    pub(super) contents: Arc<Contents>,
    pub(super) periods: Arc<Periods>,
    pub(super) expiry: Arc<Expiry>,
    pub(super) counters: Arc<Counters>,
    pub(super) max_wait: Option<Duration>,
    /// Without one, only [`Misses::claim`] gets a key loaded.
    pub has_loader: bool,
    /// Flights that start together wait here, and are fetched together.
    claim_queue: BatchQueue<Ticket>,
    pub(super) shared_tier: SharedTier,
    /// The flights that this node must load wait here, in batches of another size, for the origin.
    pub(super) origin_batches: Arc<Batches>,
    pub loads: Loads,
}

impl Misses {
    /// Gets one key's outcome. `reading.rs` has each step.
    pub async fn read(self: &Arc<Self>, key: &KeyBuf) -> Outcome {
        let mut reading = self.begin_reading(1, Intent::Read);

        // 1. Wait while presence is being renewed, or a cutover is under way.
        let passed = self.pass_gate(&reading).await;

        // 2. Answer the key from memory after all, or join its flight, or start one.
        let pending = self.join_flights(slice::from_ref(key), &mut reading, passed, None).remove(0);

        // 3. Wait for the flight. If it is slow or fails, `stale_for` may have an answer.
        let found = match pending {
            Pending::Known(found) => *found,
            Pending::InFlight(ref place) => {
                self.or_stale(self.wait(place, &reading).await, key, &reading)
            }
        };
        self.end_reading(key, found, &reading)
    }

    /// The same for many keys, whose flights all start before any is waited for. Each key's index and outcome
    /// is delivered as soon as it is known, so that large values don't pile up behind a slow key.
    pub async fn read_many(
        self: &Arc<Self>,
        keys: &[KeyBuf],
        allowance: Option<&Allowance>,
        mut deliver: impl FnMut(usize, Outcome),
    ) {
        let mut reading = self.begin_reading(keys.len(), Intent::Read);
        let passed = self.pass_gate(&reading).await;
        let pending = self.join_flights(keys, &mut reading, passed, allowance);
        let (reading, mut waits) = (&reading, FuturesUnordered::new());
        for (index, (key, pending)) in keys.iter().zip(pending).enumerate() {
            match pending {
                Pending::Known(found) => deliver(index, self.end_reading(key, *found, reading)),
                Pending::InFlight(place) => waits.push(async move {
                    (index, self.or_stale(self.wait(&place, reading).await, key, reading))
                }),
            }
        }
        while let Some((index, found)) = waits.next().await {
            deliver(index, self.end_reading(&keys[index], found, reading));
        }
    }

    /// Gets the values of flights that started together.
    async fn fetch(self: &Arc<Self>, tickets: Vec<Ticket>) {
        // 1. In one round trip, read each key in the shared tier, or take its lease.
        let mut claims = self.shared_tier.claim(tickets).await;

        // 2. Keep the values that were there in the local tier, and answer their callers.
        let answered = claims.answered;
        self.claim_queue
            .answer_in_turn(answered.len(), || self.finish(answered, Source::Shared))
            .await;
        drop(claims.memory);

        // 3. Where another node has the lease, start again at 1 once that ends.
        for (ticket, at_the_latest) in claims.waiting {
            self.fetch_again(ticket, at_the_latest);
        }

        // 4. The rest are this node's to load, apart from the others if they failed last time.
        if !claims.to_load.is_empty() {
            self.loads.mark_suspects(&mut claims.to_load);
            self.loads.tagging.refresh_position().await;
            self.load(claims.to_load);
        }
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
        self.counters.note_errors(ended.iter().filter_map(|(_, found)| found.as_ref().err()));
        let ends: Few<_> = ended
            .iter()
            .map(|(ticket, found)| FlightEnd { flight: &ticket.flight, stamp: ticket.stamp, found })
            .collect();
        let queued =
            self.contents.finish(&ends, source, self.gate.may_use_tiers(), &self.host.clock);
        if !queued.is_empty() {
            self.start(queued);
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

    async fn send(self: Arc<Self>, mut tickets: Vec<Ticket>, _turn: Turn<Self>) {
        let only_reads = |ticket: &mut Ticket| ticket.flight.purpose == Purpose::ReadOnly;
        let reads = tickets.extract_if(.., only_reads).collect();
        join(self.fetch(tickets), self.fetch(reads)).await;
    }
}

/// What [`Misses`] is made from.
pub(crate) struct MissesSetup<'a> {
    pub fleet: &'a Fleet,
    pub has_peers: bool,
    pub has_loader: bool,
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
        let tagging = Arc::new(Tagging::new(contents.name(), fleet));
        Arc::new(Misses {
            host: fleet.host.clone(),
            store_clock: fleet.store_clock.clone(),
            periods: periods.clone(),
            has_loader: self.has_loader,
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
                tagging: tagging.clone(),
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
                store_clock: fleet.store_clock.clone(),
                loader: loader.clone(),
                breaker,
                suspects: Suspects::new(fleet.host.random.next()),
                budget: lane.budget.clone(),
                tagging,
                most_keys: AtomicUsize::new(usize::MAX),
                contents: contents.clone(),
                periods: periods.clone(),
                expiry: expiry.clone(),
                calls: Default::default(),
                keys: Default::default(),
            },
        })
    }
}
