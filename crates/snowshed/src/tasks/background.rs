//! Loads keys that no caller has asked for yet: for refreshes, `warm`, pins, sweeps and staging. These
//! use at most half of the origin's permits, and callers' loads go first.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use jiff::Timestamp;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::sleep;

use super::CacheParts;
use crate::base::{Clock, Error, KeyBuf, compute, micros};
use crate::engine::{
    AnyLoader, Contents, Expiry, Flight, Gate, Joined, KeyRequest, Misses, Purpose,
};
use crate::fleet::Presence;
use crate::local::StampId;
use crate::origin::{Budget, Turns};

/// The most hot keys of one cache that a node sweeps or stages.
const MAX_HOT_KEYS: usize = 100_000;
/// A table with more entries than this is searched off the runtime.
const SMALL_TABLE: usize = 50_000;
/// The pause before a key that could not be loaded is tried again.
pub(super) const RETRY_AFTER: Duration = Duration::from_millis(200);
/// How often a batch waits its `queue_wait` before it gives up.
const TRIES: usize = 5;

pub(crate) struct Background {
    clock: Clock,
    presence: Arc<Presence>,
    gate: Gate,
    loader: Arc<dyn AnyLoader>,
    contents: Arc<Contents>,
    expiry: Arc<Expiry>,
    misses: Arc<Misses>,
    budget: Arc<Budget>,
    /// One for each batch under way.
    turns: Turns,
}

/// What became of keys that were to be loaded.
#[derive(Default)]
pub(super) struct Started {
    pub flights: Vec<Arc<Flight>>,
    /// The keys for which no flight could start just now.
    refused: Vec<KeyBuf>,
}

impl Background {
    pub(super) fn new(parts: &CacheParts) -> Self {
        Self {
            clock: parts.fleet.host.clock,
            presence: parts.fleet.presence.clone(),
            gate: Gate::new(&parts.fleet, parts.contents.clone(), parts.periods.clone()),
            loader: parts.loader.clone(),
            contents: parts.contents.clone(),
            expiry: parts.expiry.clone(),
            misses: parts.misses.clone(),
            budget: parts.lane.budget.clone(),
            turns: Turns::new(&parts.lane.budget, |permits| (permits / 2).clamp(1, 64)),
        }
    }

    /// How many keys keep every permit of the origin busy.
    pub fn wave_size(&self) -> usize {
        self.loader.batch_size().saturating_mul(self.budget.limits().max_concurrency).min(16_384)
    }

    /// Loads those of the keys that aren't held. Returns the first error.
    pub async fn warm(&self, keys: impl Iterator<Item = KeyBuf>) -> Result<(), Error> {
        self.load(keys, None, Purpose::Warm).await
    }

    /// Loads what isn't held for `period`, or for the current one. Returns the first error.
    pub(super) async fn load(
        &self,
        mut keys: impl Iterator<Item = KeyBuf>,
        period: Option<Timestamp>,
        purpose: Purpose,
    ) -> Result<(), Error> {
        let mut batches = FuturesUnordered::new();
        let mut outcome = Ok(());
        loop {
            while batches.len() < self.turns.count() {
                let batch: Vec<_> = keys.by_ref().take(self.loader.batch_size()).collect();
                if batch.is_empty() {
                    break;
                }
                batches.push(self.load_batch(batch, period, purpose));
            }
            match batches.next().await {
                None => return outcome,
                Some(Err(error @ (Error::Store(_) | Error::Closed | Error::NotReady))) => {
                    return Err(error);
                }
                Some(ended) => outcome = outcome.and(ended),
            }
        }
    }

    /// Waits until another batch may start. Keep the turn until that has ended.
    pub(super) async fn turn(&self) -> OwnedSemaphorePermit {
        self.turns.take().await
    }

    async fn load_batch(
        &self,
        mut keys: Vec<KeyBuf>,
        period: Option<Timestamp>,
        purpose: Purpose,
    ) -> Result<(), Error> {
        let _turn = self.turn().await;
        let mut outcome = Ok(());
        for _ in 0..TRIES {
            if !self.gate.pass().await? {
                return Err(Error::store(self.presence.failure()));
            }
            let started = self.start(keys.into_iter().map(|key| (key, purpose)), period);
            keys = started.refused;
            for flight in started.flights {
                match flight.outcome.wait().await {
                    Err(Error::Overloaded) => keys.push(flight.key.clone()),
                    ended => outcome = outcome.and(ended.as_ref().map(drop).map_err(Error::clone)),
                }
            }
            if keys.is_empty() {
                return outcome;
            }
            sleep(RETRY_AFTER).await;
        }
        outcome.and(Err(Error::Overloaded))
    }

    /// Starts or joins flights for the keys that need one, without waiting for a turn.
    pub(super) fn start(
        &self,
        wanted: impl Iterator<Item = (KeyBuf, Purpose)>,
        period: Option<Timestamp>,
    ) -> Started {
        let (mut started, mut new_flights) = (Started::default(), Vec::new());
        if !self.misses.has_loader {
            return started;
        }
        let mut flights = self.contents.flights();
        let period = period.unwrap_or(flights.stamps.period);
        let Some(stamp_id) = flights.stamps.id_of(period).filter(|_| self.presence.is_attached())
        else {
            started.refused.extend(wanted.map(|(key, _)| key));
            return started;
        };
        let now = self.clock.now();
        for (key, purpose) in wanted {
            let needed_until = match purpose {
                Purpose::Refresh { absence } => now + micros(self.expiry.fresh_for(absence)),
                _ => now,
            };
            let held = self.contents.local.get(&key, stamp_id);
            if held.is_some_and(|(_, life)| needed_until < life.expires()) {
                continue;
            }
            match flights.join(&key, &KeyRequest::background(period, purpose)) {
                Ok(Joined::New(new)) => {
                    started.flights.push(new.flight.clone());
                    new_flights.push(new);
                }
                Ok(Joined::Queued(flight) | Joined::Shared(flight)) => started.flights.push(flight),
                Err(_) => started.refused.push(key),
            }
        }
        drop(flights);
        self.misses.start(new_flights);
        started
    }

    /// Whether the node holds an absence for this key.
    pub(super) fn is_absent(&self, key: &KeyBuf) -> bool {
        let stamp_id = self.gate.open_stamp(self.clock.now());
        stamp_id.is_some_and(|id| matches!(self.contents.local.get(key, id), Some((None, _))))
    }

    /// The pins, then the keys that have been hit under `since` or a later stamp, and not too long ago.
    pub(super) async fn hot_keys(&self, since: StampId) -> Vec<KeyBuf> {
        let expired_after = self.clock.now().saturating_sub(micros(self.expiry.lifetimes.ttl));
        let local = self.contents.local.clone();
        let is_long = local.len() > SMALL_TABLE;
        if is_long {
            // The writer of a cutover is waiting to hear from this node, so that gets the cores first.
            sleep(Duration::from_millis(5)).await;
        }
        let hot = compute(is_long, move || local.hot(since, expired_after, MAX_HOT_KEYS)).await;
        let pinned = self.contents.pins().pinned_keys();
        pinned.into_iter().chain(hot).collect()
    }
}
