//! Invalidation by polling, for writers that can't call the cache. Of the nodes that share a cache's
//! values, one polls; it leaves its place in the store, so that the next one misses nothing.

use std::collections::BTreeSet;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::CacheParts;
use crate::base::{BoxError, Call, Error, Key, KeyBuf, micros};
use crate::engine::Lifetimes;
use crate::fleet::Fleet;
use crate::origin::{Lane, OriginIdentity};
use crate::store::{StoreKey, blob, cache_key};

/// How long the store remembers when the last poll began.
const REMEMBER_FOR: Duration = Duration::from_secs(7 * 86_400);

type ChangedRows = Result<Vec<(KeyBuf, Timestamp)>, BoxError>;

/// How to find the rows that other programs have changed.
#[must_use]
pub struct Changes<K> {
    pub(crate) poll: PollSettings,
    key: PhantomData<fn(K)>,
}

pub(crate) struct PollSettings {
    ask: Box<dyn Fn(Timestamp, Call) -> BoxFuture<'static, ChangedRows> + Send + Sync>,
    pub every: Duration,
    overlap: Duration,
}

impl<K: Key> Changes<K> {
    /// `since` returns the key and change time of each row that was changed at or after a time.
    pub fn new<F, E>(since: impl Fn(Timestamp, Call) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Vec<(K, Timestamp)>, E>> + Send + 'static,
        E: Into<BoxError>,
    {
        let ask = move |time, call| -> BoxFuture<'static, ChangedRows> {
            let rows = since(time, call);
            Box::pin(async {
                Ok(rows
                    .await
                    .map_err(Into::into)?
                    .iter()
                    .map(|(key, time)| (KeyBuf::of(key), *time))
                    .collect())
            })
        };
        let poll = PollSettings {
            ask: Box::new(ask),
            every: Duration::from_secs(1),
            overlap: Duration::from_secs(5),
        };
        Self { poll, key: PhantomData }
    }

    /// The pause between polls (1 s).
    pub fn every(mut self, every: Duration) -> Self {
        self.poll.every = every;
        self
    }

    /// How far each poll reaches back before the last (5 s). It must cover the longest time between a
    /// row's change time and its commit, and how far the origin's clock may be behind the store's.
    pub fn overlap(mut self, overlap: Duration) -> Self {
        self.poll.overlap = overlap;
        self
    }
}

/// How a cache's polling for changes stands on one node.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ChangesStatus {
    /// Why the last poll failed, if this is the node that polls.
    pub error: Option<String>,
}

pub(crate) struct PollHealth {
    origin: Arc<OriginIdentity>,
    error: Mutex<Option<String>>,
}

impl PollHealth {
    pub(super) fn new(origin: Arc<OriginIdentity>) -> Self {
        Self { origin, error: Mutex::default() }
    }

    pub fn status(&self) -> ChangesStatus {
        // Polling can't begin until the origin has answered once.
        let is_silent = self.origin.failed.is_set() && !self.origin.confirmed.initialized();
        let silence = || is_silent.then(|| "the origin has not answered yet".into());
        ChangesStatus { error: self.error.lock().clone().or_else(silence) }
    }
}

/// The last poll whose rows were all invalidated.
#[derive(Default)]
struct LastPoll {
    began: Option<Timestamp>,
    rows: BTreeSet<(KeyBuf, Timestamp)>,
}

fn before(time: Timestamp, span: Duration) -> Timestamp {
    (time - SignedDuration::from_micros(micros(span) as i64)).max(Timestamp::UNIX_EPOCH)
}

impl PollSettings {
    /// Where the poll that follows one at `polled` starts. It is a whole second, because a column of
    /// whole seconds drops the fraction of a change's time.
    fn since(&self, polled: Timestamp) -> Timestamp {
        let since = before(polled, self.overlap);
        Timestamp::from_second(since.as_second()).unwrap_or(since)
    }

    /// Whether to invalidate a row again, although an earlier poll found it with the same time. Two
    /// transactions can give a row one time, and the second may commit up to `overlap` later.
    fn repeats(&self, changed: Timestamp, now: Timestamp) -> bool {
        match changed.subsec_nanosecond() {
            // That is common with whole seconds, so every poll repeats them.
            0 => changed <= now,
            // It is rare with milliseconds, so only the last poll that finds the row does.
            nanos if nanos % 1_000_000 == 0 => changed < self.since(now),
            _ => false,
        }
    }
}

/// Polls whenever this node is the one that holds the lease on it.
pub(super) fn keep_polling(
    parts: &CacheParts,
    settings: PollSettings,
    health: Arc<PollHealth>,
) -> impl Future + use<> {
    let Lifetimes { ttl, absent_ttl, .. } = parts.expiry.lifetimes;
    let filter_life = parts.contents.filter.as_ref().map(|filter| filter.settings.snapshot_life());
    let poller = Poller {
        fleet: parts.fleet.clone(),
        lane: parts.lane.clone(),
        cache: parts.contents.name().into(),
        version: parts.version.clone(),
        longest_life: ttl.max(absent_ttl).max(filter_life.unwrap_or_default()),
        settings,
        health,
    };
    async move {
        let Fleet { presence, leases, .. } = &poller.fleet;
        loop {
            presence.attached().await;
            let _ = leases.lead(poller.key("lease").await, poller.lead()).await;
            *poller.health.error.lock() = None;
            sleep(poller.settings.every.min(presence.liveness() / 3)).await;
        }
    }
}

struct Poller {
    fleet: Fleet,
    lane: Arc<Lane>,
    cache: String,
    version: String,
    /// The longest that anything which the cache has loaded stays in use.
    longest_life: Duration,
    settings: PollSettings,
    health: Arc<PollHealth>,
}

impl Poller {
    /// A poll says nothing of another database's rows, or another query's, so each has its own keys.
    async fn key(&self, part: &str) -> StoreKey {
        let origin = *self.lane.identity.confirmed.wait().await;
        let family = xxh3_64_with_seed(self.version.as_bytes(), origin);
        cache_key("changes", &self.cache, format_args!("{family:016x}/{part}"))
    }

    async fn lead(&self) {
        let mut last = LastPoll::default();
        loop {
            let error = self.poll(&mut last).await.err();
            if let Some(error) = &error {
                tracing::warn!(cache = self.cache, %error, "a poll for changes failed");
            }
            *self.health.error.lock() = error.map(|error| error.to_string());
            sleep(self.settings.every).await;
        }
    }

    async fn poll(&self, last: &mut LastPoll) -> Result<(), Error> {
        let Fleet { host, store, store_clock, roster, writer, .. } = &self.fleet;
        let (settings, key) = (&self.settings, self.key("polled").await);
        let now = store_clock.now();
        if last.began.is_none() {
            let stored = blob::read_value(&**store, &key).await?;
            last.began = stored.and_then(|micros| Timestamp::from_microsecond(micros).ok());
        }
        // Nothing that is held is older than the epoch, or than its own life.
        let oldest = before(now, roster.epoch_age(host.clock.now()).min(self.longest_life));
        let since = settings.since(last.began.unwrap_or(oldest).max(oldest));
        let ask = |call| (settings.ask)(since, call);
        let rows = BTreeSet::from_iter(self.lane.call(now, ask).await?);

        let due =
            rows.iter().filter(|row| !last.rows.contains(row) || settings.repeats(row.1, now));
        let keys: Vec<_> = due.map(|(key, _)| key.clone()).collect();
        writer.invalidate(&self.cache, keys.into_iter()).await?;

        *last = LastPoll { began: Some(now), rows };
        blob::write_value(&**store, &key, &now.as_microsecond(), REMEMBER_FOR).await
    }
}
