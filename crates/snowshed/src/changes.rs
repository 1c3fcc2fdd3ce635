//! Invalidation by polling, for writers that can't call the cache. One node of the fleet polls; it
//! leaves its place in the store, so that the next one misses nothing.

use std::collections::BTreeSet;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use jiff::{SignedDuration, Timestamp};
use tokio::time::sleep;

use crate::cache::Core;
use crate::clock::micros;
use crate::key::name_of;
use crate::name::Name;
use crate::{BoxError, Call, Error, Key};

type Rows = Result<Vec<(Name, Timestamp)>, BoxError>;

/// How to find the rows that other programs have changed.
#[must_use]
pub struct Changes<K> {
    pub(crate) poll: Poll,
    key: PhantomData<fn(K)>,
}

pub(crate) struct Poll {
    ask: Box<dyn Fn(Timestamp, Call) -> BoxFuture<'static, Rows> + Send + Sync>,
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
        let ask = move |time, call| -> BoxFuture<'static, Rows> {
            let rows = since(time, call);
            Box::pin(async {
                Ok(rows
                    .await
                    .map_err(Into::into)?
                    .iter()
                    .map(|(key, time)| (name_of(key), *time))
                    .collect())
            })
        };
        let poll = Poll {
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

/// What the polling node remembers.
#[derive(Default)]
struct Seen {
    /// When the last poll that was wholly invalidated began.
    polled: Option<Timestamp>,
    rows: BTreeSet<(Name, Timestamp)>,
}

fn before(time: Timestamp, span: Duration) -> Timestamp {
    (time - SignedDuration::from_micros(micros(span) as i64)).max(Timestamp::UNIX_EPOCH)
}

impl Poll {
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

impl Core {
    pub async fn follow_changes(self: Arc<Self>, poll: Poll) {
        let lead = async || {
            let mut seen = Seen::default();
            loop {
                if let Err(error) = self.poll_changes(&poll, &mut seen).await {
                    tracing::warn!(cache = self.name, %error, "a poll for changes failed");
                }
                sleep(poll.every).await;
            }
        };
        loop {
            self.node.reattachment().await;
            let _: Result<Option<()>, _> =
                self.node.alone(self.store_key("changes", "lease"), lead()).await;
            sleep(poll.every.min(self.node.liveness / 3)).await;
        }
    }

    async fn poll_changes(&self, poll: &Poll, seen: &mut Seen) -> Result<(), Error> {
        let (node, key) = (&self.node, self.store_key("changes", "polled"));
        let now = node.time();
        let polled = match seen.polled {
            Some(polled) => Some(polled),
            None => node
                .read_value::<i64>(&key)
                .await?
                .and_then(|micros| Timestamp::from_microsecond(micros).ok()),
        };
        // Nothing that is held is older than the epoch, or than its own life.
        let age = Duration::from_micros(
            (node.clock.now() as i64 - node.follower.lock().born).max(0) as u64,
        );
        let lives = self.expiry.lives;
        let filter_life =
            self.filter.as_ref().map_or(Duration::ZERO, |filter| filter.snapshot_life());
        let oldest = before(now, age.min(lives.ttl.max(lives.absent_ttl).max(filter_life)));
        let since = poll.since(polled.unwrap_or(oldest).max(oldest));
        let rows = self
            .budget
            .call(now, self.budget.limits.timeout, |call| (poll.ask)(since, call))
            .await?;

        let rows: BTreeSet<_> = rows.into_iter().collect();
        let due = rows.iter().filter(|row| !seen.rows.contains(row) || poll.repeats(row.1, now));
        let names: Vec<_> = due.map(|(name, _)| name.clone()).collect();
        node.invalidate(&self.name, names.into_iter()).await?;

        (seen.polled, seen.rows) = (Some(now), rows);
        node.write_value(&key, &now.as_microsecond(), Duration::from_secs(7 * 86_400)).await
    }
}
