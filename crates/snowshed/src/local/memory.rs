//! A node's one limit in bytes for the local tier of all its caches. Every write to a table goes
//! through here, and ends by evicting whatever is over the limit.

use std::sync::Arc;

use parking_lot::Mutex;

use super::entry_table::EntryTable;
use super::eviction::Evictor;
use super::table::ReadGuard;
use super::tag_index::TagIndex;
use crate::base::{SecretHasher, TagId};

pub(crate) struct Memory(Mutex<Evictor>);

impl Memory {
    pub fn new(limit: usize) -> Self {
        Self(Mutex::new(Evictor::new(limit)))
    }

    /// The bytes in use, and the limit.
    pub fn usage(&self) -> (usize, usize) {
        self.0.lock().usage()
    }

    /// Runs `write`, and evicts to make room for what it added. Call [`Memory::free`] afterwards.
    pub(super) fn write(&self, write: impl FnOnce(&mut Evictor, &ReadGuard)) {
        let (mut evictor, guard) = (self.0.lock(), ReadGuard::new());
        write(&mut evictor, &guard);
        evictor.evict(&guard);
    }

    /// Invalidates the entries of every cache that have any of these tags.
    pub fn purge(&self, ids: impl Iterator<Item = TagId>) {
        let (mut evictor, guard) = (self.0.lock(), ReadGuard::new());
        ids.for_each(|id| evictor.purge(id, &guard));
    }

    /// Runs `look` while no entry is added or evicted.
    pub(super) fn with_tag_index<T>(&self, look: impl FnOnce(&TagIndex) -> T) -> T {
        look(&self.0.lock().tag_index)
    }

    /// Frees what has left the tables, once there is enough of it. This drops users' values, so no
    /// lock may be held.
    pub fn free(&self) {
        let garbage = self.0.lock().take_garbage_if_due();
        drop(garbage);
    }

    pub(super) fn new_table<V: Send + Sync + 'static>(
        &self,
        hasher: &SecretHasher,
    ) -> Arc<EntryTable<V>> {
        self.0.lock().add_table(|id| EntryTable::new(id, hasher.clone()))
    }
}
