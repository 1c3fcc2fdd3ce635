//! A hash table that any number of threads read without a lock, and without writing to shared memory,
//! while one at a time changes it.
//!
//! Its interface asks nothing of its callers. What a reader finds is borrowed from both the table and a
//! [`ReadGuard`]. What a writer takes out goes into [`Garbage`], which frees it only after every guard
//! that could have seen it is gone. The table hashes items itself, and has its own lock for writers.
//!
//! This folder imports nothing from the crate but `sync`, so that the tests in `loom/` can include it.

mod buckets;
mod guard;
mod slot;

use smallvec::SmallVec;
use triomphe::{Arc, ArcBorrow};

use self::buckets::{Buckets, SlotIndex};
pub use self::guard::ReadGuard;
pub use self::slot::Garbage;
use self::slot::Slot;
use super::sync::Mutex;

/// Each shard is resized on its own, which keeps a writer's pause short and its spare copy small.
const SHARDS: usize = 32;
/// A shard doubles up to this many items, and then grows by about half.
const DOUBLING_LIMIT: usize = 4096;

/// Holds at most one item for each hash.
pub struct Table<T> {
    shards: [Slot<Buckets<T>>; SHARDS],
    /// The number of items in each shard. Writers hold this lock. It is boxed to keep it out of the
    /// cache lines that readers use.
    lens: Box<Mutex<[usize; SHARDS]>>,
    hash_of: Box<dyn Fn(&T) -> u64 + Send + Sync>,
}

/// Goes by bits of the hash that buckets don't use.
#[inline(always)]
fn shard_of(hash: u64) -> usize {
    (hash >> 16) as usize % SHARDS
}

impl<T: Send + Sync + 'static> Table<T> {
    pub fn new(hash_of: impl Fn(&T) -> u64 + Send + Sync + 'static) -> Self {
        let lens = Box::new(Mutex::new([0; SHARDS]));
        Self { shards: Default::default(), lens, hash_of: Box::new(hash_of) }
    }

    pub fn len(&self) -> usize {
        self.lens.lock().iter().sum()
    }

    /// The first item that passes `is_match`, of the few that could have this hash.
    #[inline(always)]
    pub fn find<'g>(
        &'g self,
        hash: u64,
        is_match: impl Fn(&T) -> bool,
        guard: &'g ReadGuard,
    ) -> Option<ArcBorrow<'g, T>> {
        Some(self.buckets(hash, guard)?.find(hash, is_match, guard)?.0)
    }

    /// The item with this hash.
    pub fn get<'g>(&'g self, hash: u64, guard: &'g ReadGuard) -> Option<&'g T> {
        Some(self.locate(hash, guard)?.1.get())
    }

    pub fn iter<'g>(&'g self, guard: &'g ReadGuard) -> impl Iterator<Item = &'g T> {
        let shards = self.shards.iter().filter_map(|shard| shard.load(guard));
        shards.flat_map(|buckets| buckets.get().iter(guard)).map(|item| item.get())
    }

    /// Adds an item, in place of any that has the same hash.
    pub fn insert(&self, item: Arc<T>, garbage: &mut Garbage, guard: &ReadGuard) {
        let (hash, mut lens) = ((self.hash_of)(&item), self.lens.lock());
        if let Some((buckets, _, index)) = self.locate(hash, guard) {
            return buckets.replace(index, item, garbage);
        }
        let len = &mut lens[shard_of(hash)];
        *len += 1;
        self.resize_for(*len, hash, garbage, guard).insert(hash, item, garbage);
    }

    /// Takes out the item with this hash, if there is one.
    pub fn remove(&self, hash: u64, garbage: &mut Garbage, guard: &ReadGuard) {
        let mut lens = self.lens.lock();
        if let Some((buckets, _, index)) = self.locate(hash, guard) {
            buckets.remove(hash, index, garbage);
            let len = &mut lens[shard_of(hash)];
            *len -= 1;
            self.resize_for(*len, hash, garbage, guard);
        }
    }

    #[inline(always)]
    fn buckets<'g>(&'g self, hash: u64, guard: &'g ReadGuard) -> Option<&'g Buckets<T>> {
        Some(self.shards[shard_of(hash)].load(guard)?.get())
    }

    fn locate<'g>(
        &'g self,
        hash: u64,
        guard: &'g ReadGuard,
    ) -> Option<(&'g Buckets<T>, ArcBorrow<'g, T>, SlotIndex)> {
        let buckets = self.buckets(hash, guard)?;
        let (item, index) = buckets.find(hash, |item| (self.hash_of)(item) == hash, guard)?;
        Some((buckets, item, index))
    }

    /// The buckets of this hash's shard, made anew if they are too few or far too many for `len` items.
    /// The caller holds the writers' lock.
    fn resize_for<'g>(
        &'g self,
        len: usize,
        hash: u64,
        garbage: &mut Garbage,
        guard: &'g ReadGuard,
    ) -> &'g Buckets<T> {
        let (shard, old) = (shard_of(hash), self.buckets(hash, guard));
        if let Some(old) = old
            && (len..=3 * len + 10).contains(&old.capacity())
        {
            return old;
        }
        // Each shard grows by its own share, from 28% to 71%. Otherwise all of them would pause, and
        // hold a second copy, at the same time.
        let growth = len * (20 + shard) / 72;
        let new = Buckets::with_capacity(len + growth.max(len.min(DOUBLING_LIMIT)));
        if let Some(old) = old {
            self.copy_items(old, &new, garbage, guard);
            garbage.add_bytes(old.size());
        }
        self.shards[shard].replace(Some(Arc::new(new)), garbage);
        self.buckets(hash, guard).expect("only the lock's holder writes")
    }

    fn copy_items(
        &self,
        old: &Buckets<T>,
        new: &Buckets<T>,
        garbage: &mut Garbage,
        guard: &ReadGuard,
    ) {
        // Many are hashed before any is inserted, so that the processor fetches them from memory at once.
        const AT_ONCE: usize = 64;
        let mut items = old.iter(guard).peekable();
        while items.peek().is_some() {
            let hashed = items.by_ref().take(AT_ONCE).map(|item| ((self.hash_of)(&item), item));
            for (hash, item) in hashed.collect::<SmallVec<[_; AT_ONCE]>>() {
                new.insert(hash, item.clone_arc(), garbage);
            }
        }
    }
}
