//! Writes changes to the fleet. A change succeeds only once no node can answer from before it, and an
//! invalidation that fails is retried until it does succeed. [`Writer::publish`] is the whole story.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::oneshot;
use tokio::time::sleep;
use tracing::Instrument;

use super::confirm::{Confirmations, Waited};
use super::retries::{Retries, Retry};
use super::{Catalog, Change, Log, Presence, Purges, Roster};
use crate::base::{BatchQueue, Error, Host, KeyBuf, SendsBatches, Turn, micros, until};
use crate::store::{Append, Appended, Receipt, Store};

/// Keys in one change, which keeps a record well within the log's size.
const KEYS_PER_CHANGE: usize = 500;
/// Changes of one call that are under way at once.
const CHANGES_AT_ONCE: usize = 200;
/// Keys that may wait for the store. Past this, a call fails at once.
const MAX_QUEUED: usize = 1_000_000;
/// How many epochs in a row may end under one invalidation before it fails.
const EPOCHS_TRIED: usize = 3;
const RETRY_AFTER: Duration = Duration::from_millis(100);

pub(crate) struct Writer {
    pub(super) node: u64,
    pub(super) host: Arc<Host>,
    pub(super) store: Arc<dyn Store>,
    pub(super) presence: Arc<Presence>,
    pub(super) roster: Arc<Roster>,
    pub(super) log: Arc<Log>,
    pub(super) catalog: Arc<Catalog>,
    pub(super) purges: Arc<Purges>,
    pub(super) confirmations: Arc<Confirmations>,
    /// Changes that wait here together become one record.
    pub(super) queue: BatchQueue<QueuedChange>,
    pub(super) retries: Retries,
}

pub(crate) struct QueuedChange {
    cache: String,
    change: Change,
    caller: oneshot::Sender<Result<(), Error>>,
}

impl Writer {
    /// An invalidation or a purge, from its start to its success.
    async fn publish(&self, changes: &[(String, Change)], turn: Turn<Self>) -> Result<(), Error> {
        let mut turn = Some(turn);
        for _ in 0..EPOCHS_TRIED {
            let receipt = self.keep_trying(|| self.append(changes)).await?;
            // The next batch can be written while this one waits.
            drop(turn.take());

            // 4. Wait until each node has dropped its copy, or has lost the right to answer.
            let waited = self.confirmations.wait_for(&receipt).await;

            // 5. If the store lost the record meanwhile, a value may have been built from a copy that was
            //    not dropped yet, and nothing in the new epoch would end it. So start again.
            if waited == Waited::ForReports
                || self.keep_trying(|| self.confirmations.refresh()).await? == receipt.at.epoch
            {
                return Ok(());
            }
        }
        Err(Error::store("it keeps losing its data, as it does when it evicts keys of any kind"))
    }

    /// The first steps of [`Writer::publish`].
    async fn append(&self, changes: &[(String, Change)]) -> Result<Receipt, Error> {
        loop {
            // 1. Add the other spellings under which any node may have stored these keys, and the marks
            //    that end the values which are tagged with them.
            let (record, catalog) = self.catalog.record_of(changes);

            // 2. Delete the keys in the shared tier. That also ends their leases, so a load that
            //    began earlier can't store its value there.
            let entries = record.entry_keys();
            if !entries.is_empty() {
                self.store.delete(&entries).await?;
            }

            // 3. Only then put them in the log, from which each node applies them (see
            //    `engine/contents.rs`). A node that heard sooner could drop its own copy, and read
            //    the old value back from the shared tier.
            let append = Append {
                writer: self.node,
                record: record.encode(),
                cutovers: record.cutovers(),
                marks: record.marks,
                family_marks: record.family_marks,
                catalog,
                longest: self.roster.longest_liveness(),
            };
            match self.store.append(&append).await? {
                Appended::Done(receipt) => return Ok(receipt),
                // A node has a cache or a key rule that step 1 didn't know of, so start again.
                Appended::CatalogUnread(page) => self.catalog.extend(catalog, page),
            }
        }
    }

    /// Tries for as long as `liveness`, which rides out a restart or a quick failover.
    async fn keep_trying<T, F: Future<Output = Result<T, Error>>>(
        &self,
        attempt: impl Fn() -> F,
    ) -> Result<T, Error> {
        let (clock, presence) = (&self.host.clock, &self.presence);
        if !presence.is_listening() {
            // Without pushes the wait for the fleet would be a long one.
            until(sleep(presence.liveness() / 3), presence.first_contact()).await;
        }
        let give_up = clock.now() + micros(presence.liveness());
        loop {
            // A node without caches takes no presence, so it can't tell that the store is down.
            let may_be_up =
                if presence.is_wanted() { presence.wait_out_lapse().await } else { true };
            match attempt().await {
                Err(Error::Store(_)) if may_be_up && clock.now() < give_up => {
                    sleep(RETRY_AFTER).await
                }
                // The store refuses this node, as for a wrong format. That is no fault of the caller's keys.
                Err(Error::Invalid(cause)) => return Err(Error::Store(cause)),
                outcome => return outcome,
            }
        }
    }

    pub async fn invalidate(
        self: &Arc<Self>,
        cache: &str,
        keys: impl Iterator<Item = KeyBuf>,
    ) -> Result<(), Error> {
        let keys = keys.filter(|key| !key.bytes().is_too_long());
        self.write_all(cache, keys, Change::Invalidate).await
    }

    /// Ends the values with these tags in one cache, or in [`ALL_CACHES`](super::ALL_CACHES).
    pub async fn purge(self: &Arc<Self>, cache: &str, tags: Vec<KeyBuf>) -> Result<(), Error> {
        self.write_all(cache, tags.into_iter(), Change::Purge).await
    }

    pub async fn cutover(self: &Arc<Self>, cache: &str) -> Result<(), Error> {
        self.write(cache, Change::Cutover).await
    }

    /// Brings this node's copy of the catalog up to date, by writing a change that changes nothing.
    pub async fn read_catalog(self: &Arc<Self>) -> Result<(), Error> {
        self.write("", Change::Announce(Vec::new())).await
    }

    /// Writes any number of items, as changes of a bounded size.
    pub async fn write_all<T>(
        self: &Arc<Self>,
        cache: &str,
        mut items: impl Iterator<Item = T>,
        change_of: impl Fn(Vec<T>) -> Change,
    ) -> Result<(), Error> {
        let next_change = || {
            let items: Vec<_> = items.by_ref().take(KEYS_PER_CHANGE).collect();
            (!items.is_empty()).then(|| change_of(items))
        };
        let changes = std::iter::from_fn(next_change).collect::<Vec<_>>().into_iter();
        let mut unsent = Unsent { writer: self, cache, changes };
        while unsent.changes.len() > 0 {
            let some = unsent.changes.by_ref().take(CHANGES_AT_ONCE);
            let writes: Vec<_> = some.map(|change| self.write(cache, change)).collect();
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
        let (caller, outcome) = oneshot::channel();
        if self.host.closed.is_set() {
            let _ = caller.send(Err(Error::Closed));
        } else if self.queue.weight() > MAX_QUEUED {
            self.retry_later(cache, &change);
            let _ = caller.send(Err(Error::store("too many invalidations are waiting for it")));
        } else {
            self.submit([QueuedChange { cache: cache.into(), change, caller }]);
        }
        async { outcome.await.unwrap_or(Err(Error::Closed)) }
    }

    /// Keeps a failed invalidation for another try. This node drops its own copies now, so that
    /// `stale_for` can't serve them meanwhile.
    fn retry_later(&self, name: &str, change: &Change) {
        let retry = match change.clone() {
            Change::Cutover => Retry::Cutover,
            Change::Invalidate(keys) | Change::InvalidateDeleted(keys) => {
                Retry::Some { keys, tags: Vec::new() }
            }
            Change::Purge(tags) => Retry::Some { keys: Vec::new(), tags },
            _ => return,
        };
        let (record, _) = self.catalog.record_of(&[(name.into(), change.clone())]);
        for (name, change) in &record.changes {
            for cache in self.log.caches().named(name) {
                match change {
                    Change::Cutover => cache.forget_all(),
                    change => cache.apply(change),
                }
            }
        }
        self.purges.drop_entries(record.all_marks());
        self.retries.add(name, retry);
    }

    pub(super) async fn keep_retrying(self: &Arc<Self>) {
        loop {
            self.retries.added().await;
            sleep(RETRY_AFTER).await;
            while !self.presence.is_listening() {
                sleep(RETRY_AFTER).await;
            }
            // Whatever fails again goes back on the list.
            join_all(self.retries.take().into_iter().map(async |(cache, retry)| match retry {
                Retry::Some { keys, tags } => {
                    let invalidated = self.invalidate(&cache, keys.into_iter()).await;
                    invalidated.and(self.purge(&cache, tags).await)
                }
                Retry::Cutover => self.cutover(&cache).await,
            }))
            .await;
            self.retries.tried();
        }
    }

    /// The number of keys and cutovers that failed, and will be tried again.
    pub fn awaiting_retry(&self) -> usize {
        self.retries.count()
    }

    pub(super) fn is_idle(&self) -> bool {
        self.queue.is_idle() && self.awaiting_retry() == 0
    }
}

impl SendsBatches for Writer {
    type Item = QueuedChange;
    const TURNS: usize = 2;

    fn queue(&self) -> &BatchQueue<QueuedChange> {
        &self.queue
    }

    fn weight(&self, queued: &QueuedChange) -> usize {
        queued.change.len()
    }

    async fn send(self: Arc<Self>, batch: Vec<QueuedChange>, turn: Turn<Self>) {
        let split = |queued: QueuedChange| ((queued.cache, queued.change), queued.caller);
        let (changes, callers): (Vec<_>, Vec<_>) = batch.into_iter().map(split).unzip();
        let span = tracing::debug_span!("invalidate", changes = changes.len());
        let outcome = self.publish(&changes, turn).instrument(span).await;
        if outcome.is_err() {
            changes.iter().for_each(|(cache, change)| self.retry_later(cache, change));
        }
        for caller in callers {
            let _ = caller.send(outcome.clone());
        }
    }
}

/// The changes that a call has not sent yet. If it fails or is dropped, they are retried.
struct Unsent<'a> {
    writer: &'a Writer,
    cache: &'a str,
    changes: std::vec::IntoIter<Change>,
}

impl Drop for Unsent<'_> {
    fn drop(&mut self) {
        for change in &mut self.changes {
            self.writer.retry_later(self.cache, &change);
        }
    }
}
