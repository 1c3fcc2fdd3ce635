//! One cache's part of the local tier: its values and its absences, each under the stamp that it was
//! loaded with. An entry is served only under that stamp, so a new stamp hides all the old entries.

use std::sync::Arc;

use triomphe::ArcBorrow;

use super::cached::{AnyCached, Cached};
use super::entry::{EntryHeader, EntryState, EvictionQueue, LifeSteps, LocalEntry, StampId};
use super::entry_table::{AnyEntryTable, EntryTable, HashedKey};
use super::eviction::Evictor;
use super::memory::Memory;
use super::table::ReadGuard;
use super::tag_index::ValueTags;
use crate::base::{KeyBuf, KeyBytes, SecretHasher, Time};

/// What a flight found.
#[derive(Clone, Default)]
pub(crate) struct Row {
    /// `None` for an absence.
    pub value: Option<AnyCached>,
    /// The length of its encoding.
    pub size: usize,
    pub expires: Time,
    pub life: LifeSteps,
    /// Whether it ends at a fixed instant, so that it is neither refreshed nor served stale.
    pub fixed_end: bool,
    pub tags: Option<Arc<ValueTags>>,
}

impl Row {
    /// What is held for a key, without its size and tags.
    pub fn held((value, life): (Option<AnyCached>, EntryState)) -> Self {
        Self {
            value,
            size: 0,
            expires: life.expires(),
            life: life.steps(),
            fixed_end: life.has_fixed_end(),
            tags: None,
        }
    }

    /// The time since its load, in a cache with this `ttl`. `None` if its expiry is further off than an
    /// entry can say.
    pub fn age(&self, ttl: u64, now: Time) -> Option<u64> {
        let age = (now + self.life.micros(ttl)).saturating_sub(self.expires);
        (self.expires < EntryState::EXPIRY).then_some(age)
    }
}

/// A row to store, and how.
pub(crate) struct Put<'a> {
    pub key: &'a KeyBuf,
    pub stamp_id: StampId,
    pub row: &'a Row,
    pub pinned: bool,
    /// Whether a sweep should reload it even if it is never hit.
    pub hot: bool,
}

pub(crate) struct LocalTier<V> {
    hasher: SecretHasher,
    /// For even and for odd stamps. So the next period's value of a key can be loaded ahead of time,
    /// beside the current one.
    by_parity: [Tables<V>; 2],
}

struct Tables<V> {
    values: Arc<EntryTable<V>>,
    absences: Arc<EntryTable<()>>,
}

impl<V: Send + Sync + 'static> LocalTier<V> {
    pub fn new(memory: &Memory, seed: u64) -> Self {
        let hasher = SecretHasher::with_seed(seed);
        let tables =
            || Tables { values: memory.new_table(&hasher), absences: memory.new_table(&hasher) };
        Self { by_parity: [tables(), tables()], hasher }
    }

    #[inline(always)]
    pub fn hashed<'a>(&self, key: KeyBytes<'a>) -> HashedKey<'a> {
        HashedKey::new(key, &self.hasher)
    }

    #[inline(always)]
    fn tables_for(&self, stamp: StampId) -> &Tables<V> {
        &self.by_parity[stamp as usize % 2]
    }

    /// A key's value under a stamp. It may have expired.
    #[inline(always)]
    pub fn value<'g>(
        &'g self,
        key: HashedKey<'_>,
        stamp: StampId,
        guard: &'g ReadGuard,
    ) -> Option<ArcBorrow<'g, LocalEntry<V>>> {
        self.tables_for(stamp)
            .values
            .get(key, guard)
            .filter(|entry| entry.header.is_valid_for(stamp))
    }

    /// A key's absence under a stamp. It may have expired.
    pub fn absence<'g>(
        &'g self,
        key: HashedKey<'_>,
        stamp: StampId,
        guard: &'g ReadGuard,
    ) -> Option<&'g EntryHeader> {
        let header = self.tables_for(stamp).absences.header(key, guard)?;
        header.is_valid_for(stamp).then_some(header)
    }

    /// Brings the entries of up to `N` hashes into the processor's cache: first their buckets, and
    /// then the entries. In each loop no read depends on another, so many are under way at once.
    #[inline]
    pub fn prefetch<const N: usize>(&self, hashes: &[u64], stamp: StampId, guard: &ReadGuard) {
        let (table, mut candidates) = (&self.tables_for(stamp).values.entries, [None; N]);
        for (candidate, &hash) in candidates.iter_mut().zip(hashes) {
            *candidate = table.find(hash, |_| true, guard);
        }
        let entries = candidates[..hashes.len()].iter().flatten();
        std::hint::black_box(entries.fold(0, |sum, entry| sum ^ entry.header.life().expires()));
    }

    fn all_tables(&self) -> [&dyn AnyEntryTable; 4] {
        let [even, odd] = &self.by_parity;
        [&*even.values, &*odd.values, &*even.absences, &*odd.absences]
    }

    /// A key's entries under every stamp.
    fn all_entries_of<'g>(
        &'g self,
        key: &'g KeyBuf,
        guard: &'g ReadGuard,
    ) -> impl Iterator<Item = &'g EntryHeader> {
        let key = self.hashed(key.bytes());
        self.all_tables().into_iter().filter_map(move |table| table.header(key, guard))
    }

    fn put_one(&self, put: &Put<'_>, evictor: &mut Evictor, guard: &ReadGuard) {
        let Tables { values, absences } = self.tables_for(put.stamp_id);
        let key = self.hashed(put.key.bytes());
        // A key must not have both a value and an absence.
        match &put.row.value {
            Some(value) => {
                invalidate_in(&**absences, key, guard);
                let Cached(entry) = Cached::of(value);
                store(values, key, entry, put, evictor, guard);
            }
            None => {
                invalidate_in(&**values, key, guard);
                let entry = triomphe::Arc::new(LocalEntry::new(put.key.clone(), ()));
                store(absences, key, entry, put, evictor, guard);
            }
        }
    }
}

fn invalidate_in(table: &impl AnyEntryTable, key: HashedKey<'_>, guard: &ReadGuard) {
    if let Some(entry) = table.header(key, guard) {
        entry.invalidate();
    }
}

fn store<V: Send + Sync + 'static>(
    table: &EntryTable<V>,
    key: HashedKey<'_>,
    entry: triomphe::Arc<LocalEntry<V>>,
    put: &Put<'_>,
    evictor: &mut Evictor,
    guard: &ReadGuard,
) {
    let Put { row, .. } = put;
    entry.prepare(
        put.stamp_id,
        EntryState::new(row.expires, row.fixed_end, put.pinned).with_steps(row.life),
        row.size + row.tags.as_ref().map_or(0, |tags| tags.size()),
        put.hot,
    );
    if evictor.is_too_large(&entry.header) {
        // The key's older value must not be served in its place.
        return invalidate_in(table, key, guard);
    }
    let queue = match row.value {
        Some(_) => EvictionQueue::Probation,
        None => EvictionQueue::Absences,
    };
    evictor.insert(table, key.hash, entry, queue, guard);
    if let Some(tags) = &row.tags {
        evictor.tag_index.add((table.id, key.hash), tags.clone());
    }
}

/// A [`LocalTier`] of any value type.
pub(crate) trait AnyLocalTier: Send + Sync {
    /// A key's value, or `None` for its absence, even if it has expired.
    fn get(&self, key: &KeyBuf, stamp: StampId) -> Option<(Option<AnyCached>, EntryState)>;

    /// The same, with its tags. This takes the lock on the node's memory.
    fn get_with_tags(&self, memory: &Memory, key: &KeyBuf, stamp: StampId) -> Option<Row>;

    /// Call [`Memory::free`] afterwards.
    fn put(&self, memory: &Memory, puts: &mut dyn Iterator<Item = Put<'_>>);

    /// Invalidates these keys under every stamp. No `put` may run meanwhile.
    fn drop_keys(&self, keys: &[KeyBuf]);

    fn set_pinned(&self, key: &KeyBuf, pinned: bool);

    /// True for the one caller who is to refresh the key.
    fn begin_refresh(&self, key: &KeyBuf, stamp: StampId) -> bool;

    /// Lets the next hit that comes near the key's expiry ask for a refresh again.
    fn refresh_failed(&self, key: &KeyBuf, stamp: StampId);

    /// Up to `most` keys that expire after `expiry`, and were hit under `since` or a later stamp of
    /// the same parity.
    fn hot(&self, since: StampId, expiry: Time, most: usize) -> Vec<KeyBuf>;

    fn hash_of(&self, key: &KeyBuf) -> u64;

    /// The key that [`LocalTier::hashed`] gives this hash, if it has an entry.
    fn key_of(&self, hash: u64) -> Option<KeyBuf>;

    fn len(&self) -> usize;

    /// Gives all of its memory back. No `put` may follow.
    fn release(&self, memory: &Memory);
}

impl<V: Send + Sync + 'static> AnyLocalTier for LocalTier<V> {
    fn get(&self, key: &KeyBuf, stamp: StampId) -> Option<(Option<AnyCached>, EntryState)> {
        let (guard, key) = (ReadGuard::new(), self.hashed(key.bytes()));
        match self.value(key, stamp, &guard) {
            Some(entry) => Some((Some(Arc::new(Cached(entry.clone_arc()))), entry.header.life())),
            None => Some((None, self.absence(key, stamp, &guard)?.life())),
        }
    }

    fn get_with_tags(&self, memory: &Memory, key: &KeyBuf, stamp: StampId) -> Option<Row> {
        let Tables { values, absences } = self.tables_for(stamp);
        memory.with_tag_index(|index| {
            let row = Row::held(self.get(key, stamp)?);
            let table = if row.value.is_some() { values.id } else { absences.id };
            Some(Row { tags: index.tags_of((table, self.hashed(key.bytes()).hash)), ..row })
        })
    }

    fn put(&self, memory: &Memory, puts: &mut dyn Iterator<Item = Put<'_>>) {
        memory.write(|evictor, guard| {
            for put in puts {
                self.put_one(&put, evictor, guard);
            }
        });
    }

    fn drop_keys(&self, keys: &[KeyBuf]) {
        let guard = ReadGuard::new();
        for key in keys {
            self.all_entries_of(key, &guard).for_each(EntryHeader::invalidate);
        }
    }

    fn set_pinned(&self, key: &KeyBuf, pinned: bool) {
        self.all_entries_of(key, &ReadGuard::new()).for_each(|entry| entry.set_pinned(pinned));
    }

    fn begin_refresh(&self, key: &KeyBuf, stamp: StampId) -> bool {
        let guard = ReadGuard::new();
        let entry = self.all_entries_of(key, &guard).find(|entry| entry.is_valid_for(stamp));
        entry.is_some_and(EntryHeader::begin_refresh)
    }

    fn refresh_failed(&self, key: &KeyBuf, stamp: StampId) {
        let guard = ReadGuard::new();
        let entries = self.all_entries_of(key, &guard);
        entries.filter(|entry| entry.is_valid_for(stamp)).for_each(EntryHeader::end_refresh);
    }

    fn hot(&self, since: StampId, expiry: Time, most: usize) -> Vec<KeyBuf> {
        let guard = ReadGuard::new();
        let entries = self.tables_for(since).values.headers(&guard);
        let hot =
            entries.filter(|entry| entry.is_hot_since(since) && entry.life().expires() > expiry);
        hot.map(|entry| entry.key.clone()).take(most).collect()
    }

    fn hash_of(&self, key: &KeyBuf) -> u64 {
        self.hashed(key.bytes()).hash
    }

    fn key_of(&self, hash: u64) -> Option<KeyBuf> {
        let guard = ReadGuard::new();
        let entry =
            self.all_tables().into_iter().find_map(|table| table.header_by_hash(hash, &guard));
        entry.map(|entry| entry.key.clone())
    }

    fn len(&self) -> usize {
        self.all_tables().iter().map(|table| table.len()).sum()
    }

    fn release(&self, memory: &Memory) {
        let ids = self.by_parity.each_ref().map(|tables| [tables.values.id, tables.absences.id]);
        memory.write(|evictor, guard| {
            let entries = (self.by_parity.iter()).flat_map(|tables| {
                tables.values.headers(guard).chain(tables.absences.headers(guard))
            });
            evictor.remove_tables(ids.as_flattened(), entries);
        });
        memory.free();
    }
}
