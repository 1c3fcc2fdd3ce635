//! Writes changes to the fleet: deletes their entries, only then appends them to the log, and reports
//! success only once that is confirmed. An invalidation that fails is retried until it is.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio::time::sleep;
use tracing::Instrument;

use super::{Change, Record};
use crate::Error;
use crate::cache::entry_key;
use crate::clock::micros;
use crate::merge::{self, Merges, Queue};
use crate::name::Name;
use crate::node::Node;
use crate::signal::until;
use crate::store::{Append, Receipt};

/// Keys in one change, which keeps a record well within the log's size.
const KEYS_PER_CHANGE: usize = 500;
/// Changes of one call that are under way at once.
const CHANGES_PER_ROUND: usize = 200;
/// Keys that may wait for the store. Past this, a call fails at once.
const MAX_QUEUED: usize = 1_000_000;
/// Keys of one cache that may wait for a retry. Past this, the retry is a cutover.
const MAX_RETRIES: usize = 100_000;
const RETRY_AFTER: Duration = Duration::from_millis(100);

pub(crate) struct Writer {
    queue: Queue<Job>,
    /// The keys to retry by cache, or `None` to retry with a cutover.
    retries: Mutex<BTreeMap<String, Option<Vec<Name>>>>,
    /// How many keys and cutovers the retry under way holds.
    retrying: Mutex<usize>,
    failed: Notify,
}

pub(crate) struct Job {
    cache: String,
    change: Change,
    done: oneshot::Sender<Result<(), Error>>,
}

impl Writer {
    pub fn new() -> Self {
        let (retries, retrying) = Default::default();
        Self { queue: Queue::new(), retries, retrying, failed: Notify::new() }
    }

    /// The keys and cutovers that wait for a retry.
    pub fn pending(&self) -> usize {
        let retries = self.retries.lock();
        retries.values().map(|keys| keys.as_ref().map_or(1, Vec::len)).sum::<usize>()
            + *self.retrying.lock()
    }

    pub fn is_idle(&self) -> bool {
        self.queue.is_idle() && self.pending() == 0
    }
}

impl Merges<Job> for Node {
    const WORKERS: usize = 2;

    fn queue(&self) -> &Queue<Job> {
        &self.writer.queue
    }

    fn node(&self) -> &Node {
        self
    }

    fn weight(&self, job: &Job) -> usize {
        job.change.len()
    }

    async fn send(self: &Arc<Self>, jobs: Vec<Job>) {
        let split = |job: Job| ((job.cache, job.change), job.done);
        let (changes, callers): (Vec<_>, Vec<_>) = jobs.into_iter().map(split).unzip();
        let span = tracing::debug_span!("invalidate", changes = changes.len());
        let record = Record { writer: self.id, changes };
        let appended =
            self.persist(&record).instrument(span).await.map(|receipt| (receipt, self.clock.now()));
        if appended.is_err() {
            record.changes.iter().for_each(|(cache, change)| self.retry_later(cache, change));
        }
        // The wait for the fleet must not hold up the next batch.
        let node = self.clone();
        self.spawn(async move {
            if let Ok((receipt, received)) = &appended {
                node.confirm(receipt, *received).await;
            }
            let outcome = appended.map(drop);
            callers.into_iter().for_each(|caller| drop(caller.send(outcome.clone())));
        });
    }
}

impl Node {
    pub async fn invalidate(
        self: &Arc<Self>,
        cache: &str,
        names: impl Iterator<Item = Name>,
    ) -> Result<(), Error> {
        self.write_all(cache, names.filter(|name| !name.bytes().is_too_long()), Change::Invalidate)
            .await
    }

    pub async fn cutover(self: &Arc<Self>, cache: &str) -> Result<(), Error> {
        self.write(cache, Change::Cutover).await
    }

    /// Writes any number of items, as changes of a bounded size.
    pub async fn write_all<T>(
        self: &Arc<Self>,
        cache: &str,
        mut items: impl Iterator<Item = T>,
        change: impl Fn(Vec<T>) -> Change,
    ) -> Result<(), Error> {
        let mut next_change = || {
            let items: Vec<_> = items.by_ref().take(KEYS_PER_CHANGE).collect();
            (!items.is_empty()).then(|| change(items))
        };
        let mut changes = std::iter::from_fn(&mut next_change).collect::<Vec<_>>().into_iter();
        // What is left when this ends early, by an error or by being dropped, is not lost.
        let rest = Unsent { node: self, cache, changes: &mut changes };
        while rest.changes.len() > 0 {
            let round = rest.changes.by_ref().take(CHANGES_PER_ROUND);
            let writes: Vec<_> = round.map(|change| self.write(cache, change)).collect();
            join_all(writes).await.into_iter().collect::<Result<(), _>>()?;
        }
        Ok(())
    }

    /// Starts to write at once, and goes on even if the returned future is dropped.
    pub fn write(
        self: &Arc<Self>,
        cache: &str,
        change: Change,
    ) -> impl Future<Output = Result<(), Error>> + use<> {
        let (done, outcome) = oneshot::channel();
        if self.closed.initialized() {
            drop(done);
        } else if self.writer.queue.weight() > MAX_QUEUED {
            self.retry_later(cache, &change);
            let _ = done.send(Err(Error::store("too many invalidations are waiting for it")));
        } else {
            merge::submit(self, [Job { cache: cache.into(), change, done }]);
        }
        async { outcome.await.unwrap_or(Err(Error::Closed)) }
    }

    /// Tries for as long as `liveness`, which rides out a restart or a quick failover.
    async fn persist(&self, record: &Record) -> Result<Receipt, Error> {
        if !self.presence.is_listening() {
            // Without pushes the wait for the fleet would be a long one.
            until(sleep(self.liveness / 3), self.first_contact()).await;
        }
        let give_up = self.clock.now() + micros(self.liveness);
        loop {
            let known_down = self.follower.wants_presence() && !self.attachment().await;
            match self.attempt(record).await {
                Err(Error::Store(_)) if !known_down && self.clock.now() < give_up => {
                    sleep(RETRY_AFTER).await
                }
                Err(Error::Invalid(cause)) => return Err(Error::Store(cause)),
                outcome => return outcome,
            }
        }
    }

    async fn attempt(&self, record: &Record) -> Result<Receipt, Error> {
        let (mut keys, mut cutovers) = (Vec::new(), Vec::new());
        for (cache, change) in &record.changes {
            keys.extend(change.dropped().iter().map(|name| entry_key(cache, name)));
            cutovers.extend(matches!(change, Change::Cutover).then(|| cache.clone()));
        }
        if !keys.is_empty() {
            self.store.delete(&keys).await?;
        }
        let longest = self.follower.lock().longest;
        self.store.append(&Append { record: record.encode(), cutovers, longest }).await
    }

    fn retry_later(&self, cache: &str, change: &Change) {
        let cutover = matches!(change, Change::Cutover);
        if !cutover && change.dropped().is_empty() {
            return;
        }
        // This node at least knows, and must not serve them as stale values.
        self.each_cache(cache.as_bytes(), |core| {
            if cutover { core.void_all() } else { core.apply(change) }
        });
        let mut retries = self.writer.retries.lock();
        let keys = retries.entry(cache.into()).or_insert(Some(Vec::new()));
        match keys {
            Some(keys) if !cutover && keys.len() + change.len() <= MAX_RETRIES => {
                keys.extend_from_slice(change.dropped());
            }
            _ => *keys = None,
        }
        self.writer.failed.notify_one();
    }

    pub(super) async fn retry_writes(self: &Arc<Self>) {
        loop {
            self.writer.failed.notified().await;
            sleep(RETRY_AFTER).await;
            if !self.presence.is_listening() {
                self.writer.failed.notify_one();
                continue;
            }
            let retries = {
                let mut retries = self.writer.retries.lock();
                *self.writer.retrying.lock() =
                    retries.values().flatten().map(Vec::len).sum::<usize>().max(1);
                std::mem::take(&mut *retries)
            };
            // Whatever fails again goes back on the list.
            join_all(retries.into_iter().map(async |(cache, keys)| match keys {
                Some(keys) => self.invalidate(&cache, keys.into_iter()).await,
                None => self.cutover(&cache).await,
            }))
            .await;
            *self.writer.retrying.lock() = 0;
        }
    }
}

struct Unsent<'a> {
    node: &'a Node,
    cache: &'a str,
    changes: &'a mut std::vec::IntoIter<Change>,
}

impl Drop for Unsent<'_> {
    fn drop(&mut self) {
        self.changes.for_each(|change| self.node.retry_later(self.cache, &change));
    }
}
