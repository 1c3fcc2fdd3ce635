//! A cache: a named key space with one way to load from an origin.

mod builder;
mod claim;
mod closures;
mod core;
mod get;
mod hit;
mod load;
mod read;
mod rows;
mod shared_error;
mod ticket;

use std::sync::Arc;

pub use self::builder::CacheBuilder;
pub(crate) use self::core::{Core, entry_key};
use self::get::Get;
pub use self::hit::Peeked;
use self::rows::Rule;
use crate::flight::Outcome;
use crate::key::{key_of, name_of};
use crate::local::{Local, Tier};
use crate::name::Name;
use crate::{Allowance, Cached, Error, Key, Shed, Value};

/// Misses of one call that start together, unless the origin can take more at once.
const MIN_WINDOW: usize = 256;

/// A cache of `V` by `K`, made with [`Shed::cache`]. Clones are the same cache.
pub struct Cache<K: Key, V> {
    core: Arc<Core>,
    local: Arc<Local<V>>,
    rule: Option<Rule<K>>,
    owner: Arc<Owner>,
}

/// Keeps the node open, and ends the cache's tasks when its last handle goes.
struct Owner {
    core: Arc<Core>,
    shed: Shed,
}

impl Drop for Owner {
    fn drop(&mut self) {
        let _ = self.core.dropped.set(());
    }
}

/// A value or an absence, and where it came from.
#[derive(Debug)]
pub struct Answer<V> {
    /// `None` if there is no such row.
    pub value: Option<Cached<V>>,
    /// Where the read was answered.
    pub source: Source,
}

/// Where a read was answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// In the node's memory.
    Local,
    /// The key breaks the cache's rule.
    KeyRule,
    /// The filter knows that there is no such row.
    Filter,
    /// In the shared tier, perhaps after waiting for another node's load.
    Shared,
    /// By a load that this read started.
    Origin,
    /// By a flight that was already under way on this node.
    Merged,
    /// From the node's memory under `stale_for`, since nothing better could be had.
    Stale,
}

impl<K: Key, V: Value> Cache<K, V> {
    /// The row with this key, or `None` if there is none. Dropping the future cancels no load.
    #[inline(always)]
    pub fn get<'a>(
        &'a self,
        key: &'a K::Ref,
    ) -> impl Future<Output = Result<Option<Cached<V>>, Error>> + Send + 'a {
        Get { cache: self, key, missed: None }
    }

    async fn get_missed(&self, key: &K::Ref) -> Result<Option<Cached<V>>, Error> {
        let name = [K::with_bytes(key, |bytes| bytes.into())];
        Ok(typed(self.core.read(&name, None).await.swap_remove(0))?.value)
    }

    /// The rows with these keys, in their order. The misses load together, and one that fails is the
    /// whole call's error.
    pub async fn get_many(&self, keys: &[K]) -> Result<Vec<Option<Cached<V>>>, Error> {
        self.get_each(keys, None).await.into_iter().map(|answer| Ok(answer?.value)).collect()
    }

    /// As [`Cache::get_many`], with an outcome for each key. With an allowance, each miss that the
    /// rule and the filter let through spends from it, or fails as throttled.
    pub async fn get_each(
        &self,
        keys: &[K],
        allowance: Option<&Allowance>,
    ) -> Vec<Result<Answer<V>, Error>> {
        let at_hand = |key: &K| {
            self.at_hand(key.borrow()).map(|(value, source)| Ok(Answer { value, source }))
        };
        let mut answers: Vec<_> = keys.iter().map(at_hand).collect();
        let missed: Vec<_> = (0..keys.len()).filter(|&index| answers[index].is_none()).collect();
        for indexes in missed.chunks(self.core.wave_size().max(MIN_WINDOW)) {
            let names: Vec<_> = indexes.iter().map(|&index| name_of(&keys[index])).collect();
            for (&index, outcome) in indexes.iter().zip(self.core.read(&names, allowance).await) {
                answers[index] = Some(typed(outcome));
            }
        }
        answers.into_iter().flatten().collect()
    }

    /// Call this once a change to the key's row, or its insertion, is committed. After it returns
    /// `Ok`, no read that starts on any node gets what was loaded before the call. After an error the
    /// node goes on retrying by itself.
    pub async fn invalidate(&self, key: &K::Ref) -> Result<(), Error> {
        let name = K::with_bytes(key, |bytes| Name::from(bytes));
        self.core.node.invalidate(self.name(), std::iter::once(name)).await
    }

    /// Invalidates any number of keys, in few round trips.
    pub async fn invalidate_many(&self, keys: &[K]) -> Result<(), Error> {
        self.owner.shed.invalidate(self.name(), keys).await
    }

    /// Invalidates every key, in constant time. Each node then reloads its hot keys in batches, and
    /// any filter is rebuilt.
    pub async fn cutover(&self) -> Result<(), Error> {
        self.core.node.cutover(self.name()).await
    }

    /// Loads the keys that aren't cached, in batches behind callers' loads, in bounded memory. It
    /// tries them all, and returns the first error.
    pub async fn warm(&self, keys: impl IntoIterator<Item = K>) -> Result<(), Error> {
        self.core.warm(keys.into_iter().map(|key| name_of(&key))).await
    }

    /// Loads these keys, and keeps them loaded in the local tier of every node, present and future,
    /// until they are unpinned. A cache can have 100,000 pins.
    pub async fn pin(&self, keys: &[K]) -> Result<(), Error> {
        let names: Vec<_> =
            keys.iter().map(name_of).filter(|name| self.core.rows.accepts(name)).collect();
        self.core.set_pinned(&names, true).await?;
        self.core.warm(names.into_iter()).await
    }

    /// Lets these keys expire and be evicted again.
    pub async fn unpin(&self, keys: &[K]) -> Result<(), Error> {
        self.core.set_pinned(&keys.iter().map(name_of).collect::<Vec<_>>(), false).await
    }

    /// Call this instead of [`Cache::invalidate`] once rows are deleted. It invalidates the keys and,
    /// if the origin agrees that they are gone, takes them out of a counting or cuckoo filter.
    pub async fn remove(&self, keys: &[K]) -> Result<(), Error> {
        self.core
            .remove(keys.iter().map(name_of).filter(|name| self.core.rows.accepts(name)).collect())
            .await
    }

    /// Scans the origin for a new filter now. Other nodes load it within a second or two.
    pub async fn rebuild(&self) -> Result<(), Error> {
        self.core.rebuild().await
    }

    /// The keys most read on this node lately, by a sample of its hits; the hottest first.
    pub fn hot_keys(&self, limit: usize) -> Vec<K> {
        let hashes = self.core.counters.hottest().into_iter();
        hashes.filter_map(|hash| key_of(&self.local.name_of(hash)?)).take(limit).collect()
    }

    /// The cache's name.
    pub fn name(&self) -> &str {
        &self.core.name
    }

    /// [`Cache::get`] for code without async. [`Shed::block_on`] runs any other call.
    pub fn blocking_get(&self, key: &K::Ref) -> Result<Option<Cached<V>>, Error> {
        match self.at_hand(key) {
            Some((value, _)) => Ok(value),
            None => self.owner.shed.block_on(self.get_missed(key)),
        }
    }

    /// [`Cache::get_many`] for code without async.
    pub fn blocking_get_many(&self, keys: &[K]) -> Result<Vec<Option<Cached<V>>>, Error> {
        self.owner.shed.block_on(self.get_many(keys))
    }

    /// [`Cache::invalidate`] for code without async.
    pub fn blocking_invalidate(&self, key: &K::Ref) -> Result<(), Error> {
        self.owner.shed.block_on(self.invalidate(key))
    }
}

fn typed<V: Value>(outcome: Outcome) -> Result<Answer<V>, Error> {
    outcome.map(|(object, source)| Answer { value: object.as_ref().map(Cached::of), source })
}

impl<K: Key, V> Clone for Cache<K, V> {
    fn clone(&self) -> Self {
        let Self { core, local, rule, owner } = self;
        Self { core: core.clone(), local: local.clone(), rule: rule.clone(), owner: owner.clone() }
    }
}

impl<K: Key, V> std::fmt::Debug for Cache<K, V> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_tuple("Cache").field(&self.core.name).finish()
    }
}
