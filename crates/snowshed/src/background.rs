//! The one paced queue behind refresh, `warm`, pins, sweeps and staging. Apart from the
//! first wave of a sweep, which callers wait for, it uses at most half of the origin's permits. Callers'
//! loads go first.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};
use tokio::time::sleep;

use crate::Error;
use crate::cache::Core;
use crate::clock::micros;
use crate::flight::{Asker, Boarded, Flight, Purpose};
use crate::local::Tag;
use crate::name::Name;
use crate::signal::{until, when};

/// The most keys of one cache that a node sweeps, stages, or has waiting for a refresh.
const MAX_HOT_KEYS: usize = 100_000;
/// A table with more entries than this is scanned off the runtime.
const SMALL_TABLE: usize = 50_000;
/// How long a miss waits for a sweep to start, so as to join it instead of loading alone.
const SWEEP_PATIENCE: Duration = Duration::from_millis(250);
/// The pause before a key whose refresh failed is tried again.
const RETRY_AFTER: Duration = Duration::from_millis(200);
/// The longest that a refresh waits for others to share its query.
const MAX_GATHER: Duration = Duration::from_millis(100);
/// How often a batch waits its `queue_wait` before it gives up.
const TRIES: usize = 5;

pub(crate) struct Background {
    /// One for each batch under way, granted in order.
    turns: Arc<Semaphore>,
    width: usize,
    /// The number of background flights that callers wait for.
    pub joined: Arc<AtomicUsize>,
    /// Keys that were hit late in life, and whether each is an absence.
    late: Mutex<VecDeque<(Name, bool)>>,
    hit_late: Notify,
    /// The tag whose hot keys are to be swept.
    sweep_from: Mutex<Option<Tag>>,
    sweep_due: AtomicBool,
    sweep_changed: Notify,
}

impl Background {
    pub fn new(max_concurrency: usize) -> Self {
        let width = (max_concurrency / 2).clamp(1, 64);
        let (joined, late, hit_late, sweep_from, sweep_due, sweep_changed) = Default::default();
        let turns = Arc::new(Semaphore::new(width));
        Self { turns, width, joined, late, hit_late, sweep_from, sweep_due, sweep_changed }
    }

    pub fn ask_for_refresh(&self, name: Name, absence: bool) {
        let mut late = self.late.lock();
        if late.len() < MAX_HOT_KEYS {
            late.push_back((name, absence));
            self.hit_late.notify_one();
        }
    }

    pub fn ask_for_sweep(&self, tag: Tag) {
        let mut from = self.sweep_from.lock();
        // An earlier tag in the same table covers this one.
        *from = from.filter(|earlier| earlier & 1 == tag & 1).or(Some(tag));
        self.sweep_due.store(true, Ordering::Release);
        self.sweep_changed.notify_waiters();
    }

    pub fn is_sweep_due(&self) -> bool {
        self.sweep_due.load(Ordering::Acquire)
    }

    pub async fn sweep_started(&self) {
        until(
            sleep(SWEEP_PATIENCE),
            when(&self.sweep_changed, || (!self.is_sweep_due()).then_some(())),
        )
        .await;
    }
}

impl Core {
    pub async fn warm(self: &Arc<Self>, names: impl Iterator<Item = Name>) -> Result<(), Error> {
        self.load_in_background(names.filter(|name| self.rows.accepts(name)), None, Purpose::Warm)
            .await
    }

    /// Loads what isn't held for `period`, or for the current one. Returns the first error.
    pub async fn load_in_background(
        self: &Arc<Self>,
        mut names: impl Iterator<Item = Name>,
        period: Option<Timestamp>,
        purpose: Purpose,
    ) -> Result<(), Error> {
        let mut batches = FuturesUnordered::new();
        let mut outcome = Ok(());
        loop {
            while batches.len() < self.background.width {
                let batch: Vec<_> = names.by_ref().take(self.rows.batch_size()).collect();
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

    async fn load_batch(
        self: &Arc<Self>,
        mut names: Vec<Name>,
        period: Option<Timestamp>,
        purpose: Purpose,
    ) -> Result<(), Error> {
        let _turn = self.background.turns.acquire().await;
        let mut outcome = Ok(());
        for _ in 0..TRIES {
            if !self.admit().await? {
                return Err(Error::store(self.node.presence.failure()));
            }
            let (flights, mut overloaded) =
                self.launch(names.drain(..).map(|name| (name, purpose)), period);
            for flight in flights {
                match flight.outcome.wait().await {
                    Err(Error::Overloaded) => overloaded.push(flight.name.clone()),
                    ended => outcome = outcome.and(ended.clone().map(drop)),
                }
            }
            if overloaded.is_empty() {
                return outcome;
            }
            names = overloaded;
            sleep(RETRY_AFTER).await;
        }
        outcome.and(Err(Error::Overloaded))
    }

    /// Starts or joins flights for the keys that need one. Also returns those that found no room.
    fn launch(
        self: &Arc<Self>,
        wanted: impl Iterator<Item = (Name, Purpose)>,
        period: Option<Timestamp>,
    ) -> (Vec<Arc<Flight>>, Vec<Name>) {
        let (mut boarded, mut starts, mut overloaded) = (Vec::new(), Vec::new(), Vec::new());
        let mut flights = self.flights.lock();
        let period = period.unwrap_or(flights.view.period);
        let tag = flights.view.tag_of(period).filter(|_| self.node.is_attached());
        let now = self.node.clock.now();
        for (name, purpose) in wanted {
            let Some(tag) = tag else {
                overloaded.push(name);
                continue;
            };
            let needed_for = match purpose {
                Purpose::Refresh { absence } => micros(self.expiry.fresh_for(absence)),
                _ => 0,
            };
            if self.tier.get(&name, tag).is_some_and(|(_, life)| now + needed_for < life.expires())
            {
                continue;
            }
            match flights.board(&name, &Asker { period, purpose, attached: true, family: None }) {
                Ok(Boarded::Started(start)) => {
                    boarded.push(start.flight.clone());
                    starts.push(start);
                }
                Ok(Boarded::Queued(flight) | Boarded::Joined(flight)) => boarded.push(flight),
                Err(_) => overloaded.push(name),
            }
        }
        drop(flights);
        self.take_off(starts);
        (boarded, overloaded)
    }

    /// Reloads the keys that are hit late in life.
    pub async fn keep_refreshing(self: Arc<Self>) {
        let background = &self.background;
        loop {
            while background.late.lock().is_empty() {
                background.hit_late.notified().await;
            }
            // Nobody waits for a refresh, so a little of its window is spent on filling the batch.
            if background.late.lock().len() < self.rows.batch_size() {
                let window = self.expiry.window(false).min(self.expiry.window(true));
                sleep(Duration::from_micros(window / 8).min(MAX_GATHER)).await;
            }
            let turn = background.turns.clone().acquire_owned().await;
            let late: Vec<_> = {
                let mut late = background.late.lock();
                let count = late.len().min(self.rows.batch_size());
                late.drain(..count).collect()
            };
            let core = self.clone();
            self.node.spawn(async move {
                let wanted = late
                    .iter()
                    .map(|(name, absence)| (name.clone(), Purpose::Refresh { absence: *absence }));
                for flight in core.launch(wanted, None).0 {
                    flight.outcome.wait().await;
                }
                drop(turn);
                // An entry that was not replaced may ask again.
                sleep(RETRY_AFTER).await;
                let tag = core.tag.load(Ordering::Acquire);
                late.iter().for_each(|(name, _)| core.tier.refresh_failed(name, tag));
            });
        }
    }

    /// Reloads the hot keys whenever all that was held has ended at once.
    pub async fn keep_sweeping(self: Arc<Self>) {
        let background = &self.background;
        let asked = || when(&background.sweep_changed, || *background.sweep_from.lock());
        loop {
            asked().await;
            self.node.reattachment().await;
            while self.period_open().await.is_err() {}
            let Some(from) = background.sweep_from.lock().take() else { continue };
            let mut hot = self.hot_keys(from).await.into_iter();
            // The first wave starts before the waiting misses do, so that they join it.
            self.launch(
                hot.by_ref().take(self.wave_size()).map(|name| (name, Purpose::Warm)),
                None,
            );
            {
                let from = background.sweep_from.lock();
                background.sweep_due.store(from.is_some(), Ordering::Release);
            }
            background.sweep_changed.notify_waiters();
            until(asked(), self.load_in_background(hot, None, Purpose::Warm)).await;
        }
    }

    /// The pins, then the keys that have been hit under `since` or a later tag, and not too long ago.
    pub async fn hot_keys(&self, since: Tag) -> Vec<Name> {
        let expiry = self.node.clock.now().saturating_sub(micros(self.expiry.lives.ttl));
        let tier = self.tier.clone();
        let scan = move || tier.hot(since, expiry, MAX_HOT_KEYS);
        let long = self.tier.len() > SMALL_TABLE;
        if long {
            // The acknowledgements of a cutover get the cores first.
            sleep(Duration::from_millis(5)).await;
        }
        let hot = crate::signal::compute(long, scan).await;
        self.pinned_keys().into_iter().chain(hot).collect()
    }
}
