//! A cache: a named key space with one way to load from an origin.

use std::borrow::Borrow;
use std::sync::Arc;

use super::Shed;
use super::get::Get;
use crate::base::{Error, Key, KeyBuf, KeyBytes, Value};
use crate::engine::{Allowance, Answer, Counters, Hits, Outcome, Peeked, Source};
use crate::local::Cached;
use crate::tasks::{self, CacheParts, Succession, Tasks};

/// Misses of one call that start together, unless the origin can take more at once.
const MIN_WINDOW: usize = 256;

/// A cache of `V` by `K`, made with [`Shed::cache`]. Clones are the same cache.
pub struct Cache<K: Key, V> {
    pub(super) hits: Arc<Hits<K, V>>,
    pub(super) running: Arc<RunningCache>,
}

/// All of a cache that doesn't depend on its key and value types. It keeps the node open, and the
/// cache's tasks running.
pub(super) struct RunningCache {
    pub parts: CacheParts,
    pub counters: Arc<Counters>,
    pub tasks: Tasks,
    pub succession: Arc<Succession>,
    pub shed: Shed,
}

impl<K: Key, V: Value> Cache<K, V> {
    /// The row with this key, or `None` if there is none. Dropping the future cancels no load. A cache
    /// without a loader gives [`Error::NotCached`] for a miss.
    #[inline(always)]
    pub fn get<'a>(
        &'a self,
        key: &'a K::Ref,
    ) -> impl Future<Output = Result<Option<Cached<V>>, Error>> + Send + 'a {
        Get { cache: self, key, missed: None }
    }

    pub(super) async fn get_missed(&self, key: &K::Ref) -> Result<Option<Cached<V>>, Error> {
        let key = self.hits.spelling.held_as(key);
        Ok(typed(self.running.parts.misses.read(&key).await)?.value)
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
        self.get_each_with(keys, allowance, |answer| answer).await
    }

    /// As [`Cache::get_each`], but passes each answer through `map` while the later ones load, so that
    /// large values needn't all be held at once. Answers from the node's memory are passed first.
    pub async fn get_each_with<T>(
        &self,
        keys: &[K],
        allowance: Option<&Allowance>,
        mut map: impl FnMut(Result<Answer<V>, Error>) -> T,
    ) -> Vec<T> {
        let in_memory = |key: &K| {
            self.hits.get(key.borrow()).map(|(value, source)| map(Ok(Answer { value, source })))
        };
        let mut answers: Vec<_> = keys.iter().map(in_memory).collect();
        let missed: Vec<_> = (0..keys.len()).filter(|&index| answers[index].is_none()).collect();
        for indexes in missed.chunks(self.running.tasks.background.wave_size().max(MIN_WINDOW)) {
            let keys: Vec<_> = indexes
                .iter()
                .map(|&index| self.hits.spelling.held_as(keys[index].borrow()))
                .collect();
            let deliver = |at: usize, outcome| answers[indexes[at]] = Some(map(typed(outcome)));
            self.running.parts.misses.read_many(&keys, allowance, deliver).await;
        }
        answers.into_iter().flatten().collect()
    }

    /// Shows `visit` the answer if the node's memory has it, and otherwise returns `None` and loads
    /// nothing. It counts no reference, so reads of one key from many cores don't slow each other.
    /// While `visit` runs, no evicted value is freed, so it should be brief. Inside a loader it
    /// always returns `None`, unless the key breaks the cache's rule.
    #[inline(always)]
    pub fn peek<R>(&self, key: &K::Ref, visit: impl FnOnce(Option<&V>, Source) -> R) -> Option<R> {
        self.hits.peek(key, visit)
    }

    /// As [`Cache::peek`] for many keys, whose answers `visit` gets in order, a few at a time. It is
    /// quicker than one by one, since the processor fetches those few from memory at once.
    #[inline]
    pub fn peek_many<Q: Borrow<K::Ref>>(&self, keys: &[Q], visit: impl FnMut(&[Peeked<'_, V>])) {
        self.hits.peek_many(keys, visit)
    }

    /// Call this once a change to the key's row, or its insertion, is committed. After it returns
    /// `Ok`, no read that starts on any node gets what was loaded before the call. After an error the
    /// node goes on retrying by itself.
    pub async fn invalidate(&self, key: &K::Ref) -> Result<(), Error> {
        let key = K::with_bytes(key, |bytes| KeyBuf::from(bytes));
        self.running.parts.fleet.writer.invalidate(self.name(), std::iter::once(key)).await
    }

    /// Drops this node's own copy of a key, and nothing else. Its next read goes to the shared tier.
    pub fn evict(&self, key: &K::Ref) {
        self.running.parts.contents.local.drop_keys(&[self.hits.spelling.held_as(key)]);
    }

    /// Invalidates any number of keys, in few round trips.
    pub async fn invalidate_many(&self, keys: &[K]) -> Result<(), Error> {
        self.running.shed.invalidate(self.name(), keys).await
    }

    /// Invalidates every key, in constant time. Each node then reloads its hot keys in batches, and
    /// any filter is rebuilt.
    pub async fn cutover(&self) -> Result<(), Error> {
        self.running.shed.cutover(self.name()).await
    }

    /// Loads the keys that aren't cached, in batches behind callers' loads, in bounded memory. It
    /// tries them all, and returns the first error.
    pub async fn warm(&self, keys: impl IntoIterator<Item = K>) -> Result<(), Error> {
        self.check_has_loader()?;
        self.running
            .tasks
            .background
            .warm(keys.into_iter().filter_map(|key| self.hits.spelling.accept(key)))
            .await
    }

    /// Loads these keys, and keeps them loaded in the local tier of every node, present and future,
    /// until they are unpinned. A cache can have 100,000 pins.
    pub async fn pin(&self, keys: &[K]) -> Result<(), Error> {
        self.check_has_loader()?;
        let keys: Vec<_> =
            keys.iter().filter_map(|key| self.hits.spelling.canonical(key.clone())).collect();
        self.set_pinned(&keys, true).await?;
        self.warm(keys).await
    }

    /// Lets these keys expire and be evicted again.
    pub async fn unpin(&self, keys: &[K]) -> Result<(), Error> {
        let canonical =
            |key: &K| self.hits.spelling.canonical(key.clone()).unwrap_or_else(|| key.clone());
        self.set_pinned(&keys.iter().map(canonical).collect::<Vec<_>>(), false).await
    }

    fn check_has_loader(&self) -> Result<(), Error> {
        let refusal =
            || Error::invalid(format_args!("the cache {} is loaded by its callers", self.name()));
        self.running.parts.misses.has_loader.then_some(()).ok_or_else(refusal)
    }

    async fn set_pinned(&self, keys: &[K], pinned: bool) -> Result<(), Error> {
        let pins: Vec<_> =
            keys.iter().map(|key| KeyBytes::from(&key.to_pin()[..]).into()).collect();
        self.running.tasks.pins.set_pinned(&pins, pinned).await
    }

    /// Call this instead of [`Cache::invalidate`] once rows are deleted. It invalidates the keys and,
    /// if the origin agrees that they are gone, takes them out of a counting or cuckoo filter.
    pub async fn remove(&self, keys: &[K]) -> Result<(), Error> {
        let RunningCache { parts, tasks, .. } = &*self.running;
        let as_given = keys.iter().map(KeyBuf::of).filter(|key| !key.bytes().is_too_long());
        let own = keys.iter().filter_map(|key| self.hits.spelling.accept(key.clone())).collect();
        tasks::remove(&parts.fleet.writer, self.name(), tasks, as_given, own).await
    }

    /// Scans the origin for a new filter now. Other nodes load it within a second or two.
    pub async fn rebuild(&self) -> Result<(), Error> {
        let filter = self.running.tasks.filter.as_ref();
        filter.ok_or_else(|| Error::invalid("the cache has no filter"))?.rebuild().await
    }

    /// The keys most read on this node in the last ten seconds, hits or not; the hottest first.
    pub fn hot_keys(&self, limit: usize) -> Vec<K> {
        self.hot_key_shares(limit).into_iter().map(|(key, _)| key).collect()
    }

    /// The same, each with its share of the cache's reads, from 0 to 1. They come from a sample.
    pub fn hot_key_shares(&self, limit: usize) -> Vec<(K, f64)> {
        let hottest = self.running.counters.hottest(&*self.running.parts.contents.local);
        hottest.filter_map(|(key, share)| Some((key.to_key()?, share))).take(limit).collect()
    }

    /// The cache's name.
    pub fn name(&self) -> &str {
        self.running.parts.contents.name()
    }

    /// [`Cache::get`] for code without async. [`Shed::block_on`] runs any other call.
    pub fn blocking_get(&self, key: &K::Ref) -> Result<Option<Cached<V>>, Error> {
        match self.hits.get(key) {
            Some((value, _)) => Ok(value),
            None => self.running.shed.block_on(self.get_missed(key)),
        }
    }

    /// [`Cache::get_many`] for code without async.
    pub fn blocking_get_many(&self, keys: &[K]) -> Result<Vec<Option<Cached<V>>>, Error> {
        self.running.shed.block_on(self.get_many(keys))
    }

    /// [`Cache::invalidate`] for code without async.
    pub fn blocking_invalidate(&self, key: &K::Ref) -> Result<(), Error> {
        self.running.shed.block_on(self.invalidate(key))
    }
}

pub(super) fn typed<V: Value>(outcome: Outcome) -> Result<Answer<V>, Error> {
    outcome.map(|(value, source)| Answer { value: value.as_ref().map(Cached::of), source })
}

impl<K: Key, V> Clone for Cache<K, V> {
    fn clone(&self) -> Self {
        Self { hits: self.hits.clone(), running: self.running.clone() }
    }
}

impl<K: Key, V> std::fmt::Debug for Cache<K, V> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_tuple("Cache").field(&self.running.parts.contents.name()).finish()
    }
}
