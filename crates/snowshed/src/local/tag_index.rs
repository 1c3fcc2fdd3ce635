//! Which entries have which tags. A purge looks its entries up here and sets their flags, just as an
//! invalidation does, so a hit never has to look at tags.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use foldhash::fast::RandomState;

use super::entry_table::TableId;
use crate::base::{TagId, TagNames};
use crate::store::Position;

/// What the index needs for each entry and for each of its numbers, with the tables' spare room.
const BYTES_PER_ENTRY: usize = 112;
const BYTES_PER_ID: usize = 64;

/// The tags of a value or an absence. It is void once a record after `since` has marked any of them.
#[derive(Debug, PartialEq)]
pub(crate) struct ValueTags {
    pub ids: Box<[TagId]>,
    /// The confirmed position from before its load began.
    pub since: Position,
    pub names: TagNames,
}

impl ValueTags {
    /// The bytes that they count for against the node's limit.
    pub fn size(&self) -> usize {
        BYTES_PER_ENTRY + BYTES_PER_ID * self.ids.len() + self.names.size()
    }
}

/// An entry's table, and its hash there.
pub(super) type EntryId = (TableId, u64);

#[derive(Default)]
pub(super) struct TagIndex {
    tags: HashMap<EntryId, Arc<ValueTags>, RandomState>,
    holders: HashMap<TagId, Holders, RandomState>,
}

/// The entries with one tag. Most tags have one.
enum Holders {
    One(TableId, u64),
    #[expect(clippy::box_collection, reason = "it keeps the usual case small")]
    Many(Box<HashSet<EntryId, RandomState>>),
}

impl TagIndex {
    pub fn tags_of(&self, entry: EntryId) -> Option<Arc<ValueTags>> {
        self.tags.get(&entry).cloned()
    }

    pub fn add(&mut self, entry: EntryId, tags: Arc<ValueTags>) {
        for &id in &tags.ids {
            let add = |holders: &mut Holders| match holders {
                Holders::One(table, hash) => {
                    *holders =
                        Holders::Many(Box::new([(*table, *hash), entry].into_iter().collect()))
                }
                Holders::Many(entries) => _ = entries.insert(entry),
            };
            self.holders.entry(id).and_modify(add).or_insert(Holders::One(entry.0, entry.1));
        }
        self.tags.insert(entry, tags);
    }

    /// Forgets an entry that is being replaced or evicted.
    #[inline]
    pub fn remove(&mut self, entry: EntryId) {
        if self.tags.is_empty() {
            return;
        }
        let Some(tags) = self.tags.remove(&entry) else { return };
        for &id in &tags.ids {
            let Entry::Occupied(mut holders) = self.holders.entry(id) else { continue };
            let is_empty = match holders.get_mut() {
                Holders::One(table, hash) => (*table, *hash) == entry,
                Holders::Many(entries) => {
                    entries.remove(&entry);
                    if entries.len() < entries.capacity() / 4 {
                        entries.shrink_to(2 * entries.len());
                    }
                    entries.is_empty()
                }
            };
            if is_empty {
                holders.remove();
            }
        }
    }

    pub fn remove_tables(&mut self, tables: &[TableId]) {
        let entries = self.tags.keys().filter(|(table, _)| tables.contains(table));
        entries.copied().collect::<Vec<_>>().into_iter().for_each(|entry| self.remove(entry));
    }

    /// The entries with a tag. They are forgotten under it, so purging it again costs nothing.
    pub fn take(&mut self, id: TagId) -> Vec<EntryId> {
        match self.holders.remove(&id) {
            None => Vec::new(),
            Some(Holders::One(table, hash)) => vec![(table, hash)],
            Some(Holders::Many(entries)) => entries.into_iter().collect(),
        }
    }
}
