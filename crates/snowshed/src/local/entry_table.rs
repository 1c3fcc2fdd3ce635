//! A table of entries, found by key, and a view of it for code that doesn't know the value's type.

use std::hash::Hasher;

use triomphe::ArcBorrow;

use super::entry::{EntryHeader, LocalEntry};
use super::table::{Garbage, ReadGuard, Table};
use crate::base::{KeyBytes, SecretHasher};

/// A key and its hash.
#[derive(Clone, Copy)]
pub(crate) struct HashedKey<'a> {
    pub key: KeyBytes<'a>,
    /// A table has one entry at most for each hash, so the hash alone finds it again. Should two
    /// keys ever share one, each pushes the other out.
    pub hash: u64,
}

impl<'a> HashedKey<'a> {
    #[inline(always)]
    pub(super) fn new(key: KeyBytes<'a>, hasher: &SecretHasher) -> Self {
        let mut state = hasher.start();
        key.feed(&mut state);
        Self { key, hash: state.finish() }
    }
}

/// Identifies a table among all those of a node.
pub(super) type TableId = u16;

pub(super) struct EntryTable<V> {
    pub id: TableId,
    pub entries: Table<LocalEntry<V>>,
}

impl<V: Send + Sync + 'static> EntryTable<V> {
    pub fn new(id: TableId, hasher: SecretHasher) -> Self {
        let hash_of =
            move |entry: &LocalEntry<V>| HashedKey::new(entry.header.key.bytes(), &hasher).hash;
        Self { id, entries: Table::new(hash_of) }
    }

    /// A key's entry under any stamp, even if it has been invalidated.
    #[inline(always)]
    pub fn get<'g>(
        &'g self,
        key: HashedKey<'_>,
        guard: &'g ReadGuard,
    ) -> Option<ArcBorrow<'g, LocalEntry<V>>> {
        self.entries.find(
            key.hash,
            #[inline(always)]
            |entry| entry.header.key.is(key.key),
            guard,
        )
    }

    pub fn headers<'g>(&'g self, guard: &'g ReadGuard) -> impl Iterator<Item = &'g EntryHeader> {
        self.entries.iter(guard).map(|entry| &entry.header)
    }
}

/// An [`EntryTable`] of any value type.
pub(super) trait AnyEntryTable: Send + Sync {
    fn header<'g>(&'g self, key: HashedKey<'_>, guard: &'g ReadGuard) -> Option<&'g EntryHeader>;
    fn header_by_hash<'g>(&'g self, hash: u64, guard: &'g ReadGuard) -> Option<&'g EntryHeader>;
    fn remove(&self, hash: u64, garbage: &mut Garbage, guard: &ReadGuard);
    fn len(&self) -> usize;
}

impl<V: Send + Sync + 'static> AnyEntryTable for EntryTable<V> {
    fn header<'g>(&'g self, key: HashedKey<'_>, guard: &'g ReadGuard) -> Option<&'g EntryHeader> {
        Some(&self.get(key, guard)?.get().header)
    }

    fn header_by_hash<'g>(&'g self, hash: u64, guard: &'g ReadGuard) -> Option<&'g EntryHeader> {
        Some(&self.entries.get(hash, guard)?.header)
    }

    fn remove(&self, hash: u64, garbage: &mut Garbage, guard: &ReadGuard) {
        self.entries.remove(hash, garbage, guard);
    }

    fn len(&self) -> usize {
        self.entries.len()
    }
}
