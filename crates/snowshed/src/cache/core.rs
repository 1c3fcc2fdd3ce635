//! A cache apart from its key and value types, and what the log does to it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio::sync::SetOnce;

use super::load::Boarding;
use super::rows::Rows;
use super::ticket::Ticket;
use crate::KeyBytes;
use crate::background::Background;
use crate::counters::Counters;
use crate::expiry::Expiry;
use crate::filter::Membership;
use crate::fleet::Change;
use crate::flight::Flights;
use crate::local::Tier;
use crate::merge::Queue;
use crate::name::Name;
use crate::node::Node;
use crate::origin::{Breaker, Budget};
use crate::period::Periods;
use crate::pin::Pins;
use crate::signal::until;
use crate::store::StoreKey;

/// Locks are taken in this order: the follower, `flights`, then the filter or the pins, then memory.
pub(crate) struct Core {
    /// The view's tag, for hits. It changes only under the lock on `flights`.
    pub tag: AtomicU32,
    /// When the current period may end. Reads after that wait for the next to open.
    pub open_until: AtomicU64,
    pub expiry: Expiry,
    pub counters: Counters,
    pub node: Arc<Node>,
    pub name: String,
    pub max_wait: Option<Duration>,
    pub rows: Box<dyn Rows>,
    pub tier: Arc<dyn Tier>,
    pub flights: Mutex<Flights>,
    pub claims: Queue<Ticket>,
    pub boarding: Mutex<Boarding>,
    /// The mean size of recent values, which keeps batches of large ones short.
    pub value_size: AtomicUsize,
    pub budget: Arc<Budget>,
    pub breaker: Breaker,
    pub background: Background,
    pub pins: Pins,
    pub periods: Option<Periods>,
    pub filter: Option<Membership>,
    /// Set once the last handle to the cache is gone.
    pub dropped: SetOnce<()>,
}

/// The key of a cache's entry. No cache's name has a slash, so no two entries share one.
pub(crate) fn entry_key(cache: &str, name: &Name) -> StoreKey {
    let mut key = SmallVec::<[u8; 128]>::from_slice(b"e/");
    key.extend_from_slice(cache.as_bytes());
    key.push(b'/');
    name.bytes().with_slice(|bytes| key.extend_from_slice(bytes));
    key[..].into()
}

impl Core {
    /// The key of something else that the cache keeps in the store.
    pub fn store_key(&self, kind: &str, rest: impl std::fmt::Display) -> StoreKey {
        format!("{kind}/{}/{rest}", self.name).as_bytes().into()
    }

    /// Runs `work` for as long as the cache and its node live.
    pub fn spawn<F: Future + Send + 'static>(self: &Arc<Self>, work: impl FnOnce(Arc<Self>) -> F) {
        let (core, work) = (self.clone(), work(self.clone()));
        self.node.spawn(async move {
            until(until(core.node.closing.wait(), core.dropped.wait()), work).await;
        });
    }

    /// Ends once the cache has its pins, and has a filter or has failed to make one.
    pub async fn loaded(&self) {
        let loaded = async {
            self.pins.loaded.wait().await;
            if let Some(filter) = &self.filter {
                filter.settled.wait().await;
            }
        };
        until(self.dropped.wait(), loaded).await;
    }

    pub fn apply(&self, change: &Change) {
        if let Some(filter) = &self.filter {
            filter.apply(change);
        }
        if let Change::Pin(marks) = change {
            self.merge_pins(marks.iter().cloned());
        }
        let names = change.dropped();
        if !names.is_empty() {
            // A flight stores under this lock, so it is either void by then or its value is dropped.
            let mut flights = self.flights.lock();
            names.iter().for_each(|name| flights.void(name));
            self.tier.drop_keys(names);
            self.counters.invalidations.fetch_add(names.len() as u64, Ordering::Relaxed);
        }
    }

    /// Moves to an epoch and generation with nothing held, after a cutover or a gap in the log.
    pub fn restart(&self, epoch: u64, generation: u64) {
        let mut flights = self.flights.lock();
        if let Some(periods) = self.periods.as_ref().filter(|_| flights.view.epoch != epoch) {
            // A new epoch may be on another machine's clock.
            self.open_until.store(0, Ordering::Release);
            periods.recheck.notify_one();
        }
        (flights.view.epoch, flights.view.generation) = (epoch, generation);
        self.forget_all(&mut flights);
        drop(flights);
        self.filter.iter().for_each(Membership::switch_off);
    }

    pub fn void_all(&self) {
        self.forget_all(&mut self.flights.lock());
    }

    pub fn forget_all(&self, flights: &mut Flights) {
        flights.void_all();
        self.background.ask_for_sweep(flights.view.tag);
        flights.view.skip_tags();
        self.tag.store(flights.view.tag, Ordering::Release);
    }

    /// Wakes the flights of those of `keys` that are this cache's.
    pub fn wake(&self, keys: &[StoreKey]) {
        let own = |key: &StoreKey| {
            let name =
                key.strip_prefix(b"e/")?.strip_prefix(self.name.as_bytes())?.strip_prefix(b"/")?;
            Some(Name::from(KeyBytes::from(name)))
        };
        let mut names = keys.iter().filter_map(own).peekable();
        if names.peek().is_some() {
            let flights = self.flights.lock();
            names.for_each(|name| flights.wake(&name));
        }
    }

    /// How many keys keep every permit of the origin busy.
    pub fn wave_size(&self) -> usize {
        self.rows.batch_size().saturating_mul(self.budget.limits.max_concurrency).min(16_384)
    }
}

impl Drop for Core {
    fn drop(&mut self) {
        self.tier.release(&self.node.memory);
    }
}
