//! What this node knows of the tags that the log has marked. It can tell of any tagged value whether it
//! is void, and when it has forgotten too much to tell, it says that it is.
//!
//! A mark is noted before the entries with its tag are dropped, and a flight judges its value and stores it
//! under one lock. So either the flight sees the mark, or the mark drops what the flight stored.

use std::collections::HashMap;
use std::sync::Arc;

use foldhash::fast::RandomState;
use parking_lot::{RwLock, RwLockReadGuard};

use crate::base::TagId;
use crate::local::{Memory, ValueTags};
use crate::store::{MarkHistory, Position};

/// A node remembers the last marks of at least this many tags, and of twice as many at most.
pub(crate) const MARKS_KEPT: usize = 110_000;

pub(crate) struct Purges {
    memory: Arc<Memory>,
    marks: RwLock<KnownMarks>,
}

#[derive(Default)]
pub(crate) struct KnownMarks {
    /// The last record that marked anything.
    last: Position,
    /// The marks of the records up to this index may have been forgotten.
    floor: u64,
    /// The index of each tag's last mark. When `newer` is full, it takes the place of `older`.
    newer: HashMap<TagId, u64, RandomState>,
    older: HashMap<TagId, u64, RandomState>,
    last_in_older: u64,
    kept: usize,
}

impl KnownMarks {
    pub fn is_void(&self, ValueTags { ids, since, .. }: &ValueTags) -> bool {
        if since.has_reached(self.last) {
            return false;
        }
        let is_marked = |id| self.newer.get(id).or_else(|| self.older.get(id)) > Some(&since.index);
        since.epoch != self.last.epoch || since.index < self.floor || ids.iter().any(is_marked)
    }

    /// Marks must come in the order of their records.
    fn add(&mut self, index: u64, id: TagId) {
        if self.newer.len() >= self.kept {
            std::mem::swap(&mut self.newer, &mut self.older);
            self.newer.clear();
            self.floor = self.floor.max(self.last_in_older);
            self.last_in_older = self.last.index;
        }
        self.newer.insert(id, index);
        self.last.index = self.last.index.max(index);
    }
}

impl Purges {
    pub fn new(memory: Arc<Memory>, kept: usize) -> Self {
        Self { memory, marks: RwLock::new(KnownMarks { kept, ..KnownMarks::default() }) }
    }

    /// While this is held, no mark is added.
    pub fn marks(&self) -> RwLockReadGuard<'_, KnownMarks> {
        self.marks.read()
    }

    /// The last record that marked anything, of those that this node has applied.
    pub fn last(&self) -> Position {
        self.marks.read().last
    }

    /// Applies the marks of the record at `index`.
    pub(super) fn apply(&self, index: u64, ids: impl Iterator<Item = TagId> + Clone) {
        if ids.clone().next().is_some() {
            let mut marks = self.marks.write();
            ids.clone().for_each(|id| marks.add(index, id));
            drop(marks);
            self.drop_entries(ids);
        }
    }

    pub(super) fn drop_entries(&self, ids: impl Iterator<Item = TagId>) {
        self.memory.purge(ids);
    }

    /// Starts again from what the store remembers. Every cache must then drop all that it holds.
    pub(super) fn restore(&self, epoch: u64, MarkHistory { floor, mut marks }: MarkHistory) {
        let (last, kept) = (Position { epoch, index: floor }, self.marks.read().kept);
        let mut known = KnownMarks { last, floor, kept, ..KnownMarks::default() };
        marks.sort_by_key(|(index, _)| *index);
        marks.into_iter().for_each(|(index, id)| known.add(index, id));
        *self.marks.write() = known;
    }
}
