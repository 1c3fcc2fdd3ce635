//! A store in this process's memory, which keeps the same contract as Redis.

mod control;
mod entries;
mod marks;
mod permits;
mod rounds;

use std::collections::{BTreeMap, HashMap};
use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::mpsc;

use self::control::ControlKey;
use self::entries::Entry;
use super::*;
use crate::base::{Clock, Time, micros};

/// Expired keys are cleared out when the count has doubled, and at least this often.
const PURGE_EVERY: u64 = 10_000_000;

/// The embedded store.
pub struct Embedded {
    clock: Clock,
    /// The wall time at a reading of the clock, where the system's wall clock is not followed.
    origin: Option<(Time, Timestamp)>,
    state: Mutex<State>,
}

struct State {
    data: Backup,
    replication_id: u64,
    random: fastrand::Rng,
    purged: (Time, usize),
    listeners: BTreeMap<u64, mpsc::UnboundedSender<Push>>,
}

/// All that a store holds, as a backup would.
#[derive(Clone, Default)]
pub struct Backup {
    entries: HashMap<StoreKey, Entry, foldhash::fast::RandomState>,
    blobs: HashMap<StoreKey, (Arc<[u8]>, Time)>,
    control: Option<ControlKey>,
}

impl Embedded {
    pub(crate) fn new(clock: Clock, seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let control = ControlKey::first(random.u64(1..), clock.now());
        let data = Backup { control: Some(control), ..Backup::default() };
        let state =
            State { data, replication_id: 0, random, purged: (0, 0), listeners: BTreeMap::new() };
        let origin = (!clock.follows_kernel()).then(|| (clock.now(), Timestamp::now()));
        Self { clock, origin, state: Mutex::new(state) }
    }

    /// The store's wall clock.
    pub fn time(&self) -> Timestamp {
        self.origin.map_or_else(Timestamp::now, |(start, time)| {
            time + Duration::from_micros(self.clock.now() - start)
        })
    }

    fn step<'a, T: Send + 'a>(&self, step: impl FnOnce(&mut State, Time) -> T) -> BoxFuture<'a, T> {
        let mut state = self.state.lock();
        let now = self.clock.now();
        state.purge(now);
        let outcome = step(&mut state, now);
        state.send_outbox();
        Box::pin(ready(outcome))
    }
}

/// The ways in which tests make a store lose things.
#[cfg(feature = "testing")]
impl Embedded {
    /// A store on tokio's clock, whose wall clock now reads `time`.
    pub fn starting_at(time: Timestamp, seed: u64) -> Self {
        let clock = Clock::tokio();
        Self { origin: Some((clock.now(), time)), ..Self::new(clock, seed) }
    }

    /// A copy of all that the store holds.
    pub fn backup(&self) -> Backup {
        self.state.lock().data.clone()
    }

    /// Goes back to `data` under a new replication id, as a failover or a restart does.
    pub fn restore(&self, data: Backup) {
        let mut state = self.state.lock();
        state.data = data;
        state.replication_id += 1;
    }

    /// Drops every key.
    pub fn flush(&self) {
        self.state.lock().data = Backup::default();
    }

    /// Drops the control key, with the log and every presence.
    pub fn evict_control(&self) {
        self.state.lock().data.control = None;
    }

    /// The keys of all entries and blobs, in order.
    pub fn keys(&self) -> Vec<StoreKey> {
        let data = &self.state.lock().data;
        let mut keys: Vec<_> = data.entries.keys().chain(data.blobs.keys()).cloned().collect();
        keys.sort();
        keys
    }
}

impl State {
    fn purge(&mut self, now: Time) {
        let (when, left) = self.purged;
        if now > when + PURGE_EVERY || self.data.entries.len() > 2 * left + 1024 {
            self.data.entries.retain(|_, entry| entry.prune(now));
            self.data.blobs.retain(|_, (_, until)| *until > now);
            self.purged = (now, self.data.entries.len());
        }
    }

    /// Changes a key's entry, which is empty if another primary wrote it.
    fn entry<T>(&mut self, key: &StoreKey, now: Time, change: impl FnOnce(&mut Entry) -> T) -> T {
        let id = self.replication_id;
        let held = self.data.entries.remove(key).filter(|entry| entry.replication_id == id);
        let mut entry = held.unwrap_or_else(|| Entry::new(id));
        entry.prune(now);
        let outcome = change(&mut entry);
        if entry.prune(now) {
            self.data.entries.insert(key.clone(), entry);
        }
        outcome
    }

    /// The control key, in a new epoch if it was lost or another primary wrote it.
    fn control(&mut self, now: Time, longest: Duration) -> &mut ControlKey {
        let id = self.replication_id;
        let mut control = match self.data.control.take() {
            Some(control) if !control.is_over(id, now) => control,
            old => {
                self.broadcast(&Push::Epoch);
                let longest = old.map_or(Duration::ZERO, |old| old.longest);
                ControlKey::new(self.random.u64(1..), id, longest, now)
            }
        };
        control.observe(now, longest);
        self.data.control.insert(control)
    }

    fn send_outbox(&mut self) {
        let outbox = self.data.control.as_mut().map(|control| std::mem::take(&mut control.outbox));
        for (node, push) in outbox.into_iter().flatten() {
            match node {
                Some(node) => self.send(node, push),
                None => self.broadcast(&push),
            }
        }
    }

    fn send(&self, node: u64, push: Push) {
        if let Some(listener) = self.listeners.get(&node) {
            let _ = listener.send(push);
        }
    }

    fn broadcast(&mut self, push: &Push) {
        self.listeners.retain(|_, listener| listener.send(push.clone()).is_ok());
    }
}

impl Entries for Embedded {
    fn claim<'a>(&'a self, claims: &'a [Claim], length: Duration) -> Answers<'a, Claimed> {
        self.step(|state, now| {
            let claim = |claim: &Claim| {
                Ok(state.entry(&claim.lease.key, now, |entry| entry.claim(claim, length, now)))
            };
            claims.iter().map(claim).collect()
        })
    }

    fn extend<'a>(&'a self, leases: &'a [Lease], length: Duration) -> Answers<'a, bool> {
        self.step(|state, now| {
            let extend = |lease: &Lease| {
                Ok(state.entry(&lease.key, now, |entry| entry.extend(lease, now + micros(length))))
            };
            leases.iter().map(extend).collect()
        })
    }

    fn settle<'a>(&'a self, settlements: &'a [Settlement]) -> Answers<'a, bool> {
        self.step(|state, now| {
            let (mut awaited, time) = (Vec::new(), self.time());
            let mut settle = |settlement: &Settlement| {
                let key = &settlement.lease.key;
                let had_waiters =
                    state.entry(key, now, |entry| entry.settle(settlement, now, time));
                awaited.extend((had_waiters == Some(true)).then(|| key.clone()));
                Ok(had_waiters.is_some())
            };
            let answers = settlements.iter().map(&mut settle).collect();
            if !awaited.is_empty() {
                state.broadcast(&Push::Wake(awaited));
            }
            answers
        })
    }

    fn sizes<'a>(&'a self, keys: &'a [StoreKey]) -> Answers<'a, usize> {
        self.step(|state, _| {
            keys.iter().map(|key| Ok(state.data.entries.get(key).map_or(0, Entry::size))).collect()
        })
    }

    fn inspect<'a>(&'a self, key: &'a StoreKey, stamp: u64) -> Reply<'a, SlotContents> {
        self.step(|state, now| Ok(state.entry(key, now, |entry| entry.inspect(stamp, now))))
    }

    fn delete<'a>(&'a self, keys: &'a [StoreKey]) -> Reply<'a, ()> {
        self.step(|state, _| {
            for key in keys {
                state.data.entries.remove(key);
                state.data.blobs.remove(key);
            }
            Ok(())
        })
    }
}

impl Control for Embedded {
    fn renew<'a>(&'a self, renewal: &'a Renewal) -> Reply<'a, Page> {
        self.step(|state, now| {
            Ok(state.control(now, renewal.longest).renew(renewal, now, self.time()))
        })
    }

    fn read_log(&self, from: Position) -> Reply<'_, Records> {
        self.step(|state, now| Ok(state.control(now, Duration::ZERO).read_log(from)))
    }

    fn leave(&self, node: u64) -> Reply<'_, ()> {
        self.step(|state, now| {
            state.control(now, Duration::ZERO).leave(node, now);
            Ok(())
        })
    }

    fn append<'a>(&'a self, append: &'a Append) -> Reply<'a, Appended> {
        self.step(|state, now| Ok(state.control(now, append.longest).append(append, now)))
    }

    fn report(&self, node: u64, at: Position) -> Reply<'_, ()> {
        self.step(|state, now| {
            if state.data.control.as_mut().is_some_and(|control| control.report(node, at)) {
                state.control(now, Duration::ZERO).advance(now);
            }
            Ok(())
        })
    }

    fn confirmed(&self) -> Reply<'_, Confirmed> {
        self.step(|state, now| Ok(state.control(now, Duration::ZERO).confirmed(now)))
    }

    fn nodes(&self) -> Reply<'_, Vec<PresentNode>> {
        self.step(|state, now| Ok(state.control(now, Duration::ZERO).nodes()))
    }

    fn listen(&self, node: u64, sink: Sink) -> BoxFuture<'_, Error> {
        let (sender, mut pushes) = mpsc::unbounded_channel();
        self.state.lock().listeners.insert(node, sender);
        Box::pin(async move {
            sink(Push::Listening);
            while let Some(push) = pushes.recv().await {
                sink(push);
            }
            Error::store("another listener took this node's place")
        })
    }

    fn permits<'a>(&'a self, request: &'a PermitRequest) -> Reply<'a, Grant> {
        self.step(|state, now| {
            let (grant, to_wake) = state.control(now, Duration::ZERO).permits(request, now);
            for node in to_wake {
                state.send(node, Push::Permits);
            }
            Ok(grant)
        })
    }

    fn read_blob<'a>(&'a self, key: &'a StoreKey, most: Option<usize>) -> Reply<'a, Vec<u8>> {
        self.step(|state, now| {
            let blob = state.data.blobs.get(key).filter(|(_, until)| *until > now);
            let bytes = blob.map_or(&[][..], |(bytes, _)| bytes);
            Ok(bytes[..bytes.len().min(most.unwrap_or(usize::MAX))].to_vec())
        })
    }

    fn write_blob<'a>(
        &'a self,
        key: &'a StoreKey,
        bytes: &'a [u8],
        life: Option<Duration>,
    ) -> Reply<'a, ()> {
        self.step(|state, now| {
            let until = life.map_or(Time::MAX, |life| now + micros(life));
            state.data.blobs.insert(key.clone(), (bytes.into(), until));
            Ok(())
        })
    }
}
