//! Chooses what to evict, by S3-FIFO. A new value starts in a short probation queue, and moves to the
//! main queue only if it is hit there, or comes back soon after it was evicted. So a scan can't push
//! out the values in use.
//!
//! Absences have a queue and a small share of their own, so a flood of them evicts no value. Pins have
//! a queue too, which is evicted last.
//!
//! Each entry of each table is in exactly one queue, where it is known by its hash, so that keys are
//! not kept twice. Eviction always ends, since its turns are counted out before it starts.

use std::sync::Arc;

use smallvec::SmallVec;

use super::chunked_queue::ChunkedQueue;
use super::entry::EvictionQueue::{self, Absences, Main, Pins, Probation};
use super::entry::{EntryHeader, LocalEntry};
use super::entry_table::{AnyEntryTable, EntryTable, TableId};
use super::table::{Garbage, ReadGuard};
use super::tag_index::TagIndex;
use crate::base::TagId;

/// Absences get one part in this many of the limit.
const ABSENCE_SHARE: usize = 16;
/// Probation gets one part in this many of the bytes of unpinned values.
const PROBATION_SHARE: usize = 10;
/// One entry may take one part in this many of the limit, at most.
const ENTRY_SHARE: usize = 4;

/// For this many rounds of the queues, an entry with credit is kept. That is enough to spend all the
/// credit there was at the start, but hits may earn more all the while.
const LENIENT_ROUNDS: usize = 4;

/// Garbage is freed together, once there is this much of it.
const GARBAGE_COUNT: usize = 128;
const GARBAGE_BYTES: usize = 128 << 10;

#[derive(Clone, Copy)]
#[repr(C, packed)]
struct QueuedEntry {
    hash: u64,
    table: TableId,
}

/// How to treat the entry at the front of a queue.
#[derive(Clone, Copy, PartialEq)]
enum Mode {
    /// Keep it if it is pinned or has credit.
    Lenient,
    /// Credit doesn't count. A pin moves to the queue of pins, or is evicted if it is there already.
    Strict,
}

impl Mode {
    fn lenient_if(condition: bool) -> Self {
        if condition { Self::Lenient } else { Self::Strict }
    }
}

/// The queue that an entry joins after its turn, or `None` if it is to be evicted.
fn next_queue(entry: &EntryHeader, mode: Mode) -> Option<EvictionQueue> {
    let is_kept_by_credit = || mode == Mode::Lenient && entry.spend_credit();
    match entry.queue() {
        Pins if mode == Mode::Strict => None,
        _ if entry.life().is_pinned() => Some(Pins),
        Pins => Some(Main),
        Absences => is_kept_by_credit().then_some(Absences),
        Probation | Main => is_kept_by_credit().then_some(Main),
    }
}

/// For each [`EvictionQueue`], its entries in order and their bytes.
#[derive(Default)]
struct Queues {
    entries: [ChunkedQueue<QueuedEntry>; 4],
    bytes: [usize; 4],
}

impl Queues {
    fn push(&mut self, queue: EvictionQueue, queued: QueuedEntry, entry: &EntryHeader) {
        entry.set_queue(queue);
        self.entries[queue as usize].push(queued);
        self.add_bytes(entry);
    }

    fn add_bytes(&mut self, entry: &EntryHeader) {
        self.bytes[entry.queue() as usize] += entry.size();
    }

    fn subtract_bytes(&mut self, entry: &EntryHeader) {
        self.bytes[entry.queue() as usize] -= entry.size();
    }

    fn len(&self, queue: EvictionQueue) -> usize {
        self.entries[queue as usize].len()
    }
}

#[derive(Default)]
pub(super) struct Evictor {
    limit: usize,
    queues: Queues,
    recently_evicted: RecentlyEvicted,
    /// By [`TableId`].
    tables: Vec<Option<Arc<dyn AnyEntryTable>>>,
    garbage: Garbage,
    /// It has only entries that are in their tables.
    pub tag_index: TagIndex,
}

impl Evictor {
    pub fn new(limit: usize) -> Self {
        Self { limit, ..Self::default() }
    }

    /// The bytes in use, and the limit.
    pub fn usage(&self) -> (usize, usize) {
        (self.queues.bytes.iter().sum(), self.limit)
    }

    pub fn add_table<T: AnyEntryTable + 'static>(
        &mut self,
        make: impl FnOnce(TableId) -> T,
    ) -> Arc<T> {
        let id = self.tables.iter().position(Option::is_none).unwrap_or(self.tables.len());
        if id == self.tables.len() {
            self.tables.push(None);
        }
        let table = Arc::new(make(id.try_into().expect("the number of caches is limited")));
        self.tables[id] = Some(table.clone());
        table
    }

    /// Stops counting these tables and their `entries`. Nothing may be put in them afterwards.
    pub fn remove_tables<'a>(
        &mut self,
        ids: &[TableId],
        entries: impl Iterator<Item = &'a EntryHeader>,
    ) {
        for entry in entries {
            self.queues.subtract_bytes(entry);
        }
        for queue in &mut self.queues.entries {
            queue.retain(|&QueuedEntry { table, .. }| !ids.contains(&table));
        }
        self.tag_index.remove_tables(ids);
        for &id in ids {
            self.tables[usize::from(id)] = None;
        }
        // This makes the garbage due, since there may be no later write to free it.
        self.garbage.add_bytes(GARBAGE_BYTES);
    }

    pub fn is_too_large(&self, entry: &EntryHeader) -> bool {
        entry.size() > self.limit / ENTRY_SHARE
    }

    /// Puts an entry in a table, and in the queue `first` unless it has earned another.
    pub fn insert<V: Send + Sync + 'static>(
        &mut self,
        table: &EntryTable<V>,
        hash: u64,
        entry: triomphe::Arc<LocalEntry<V>>,
        first: EvictionQueue,
        guard: &ReadGuard,
    ) {
        let new = &entry.header;
        if let Some(old) = table.header_by_hash(hash, guard) {
            new.inherit(old);
            self.tag_index.remove((table.id, hash));
            self.queues.subtract_bytes(old);
            self.queues.add_bytes(new);
            self.garbage.add_bytes(old.size());
        } else {
            let came_back = first == Probation && self.recently_evicted.contains(hash);
            let queue = if came_back { Main } else { first };
            self.queues.push(queue, QueuedEntry { hash, table: table.id }, new);
        }
        table.entries.insert(entry, &mut self.garbage, guard);
    }

    /// Invalidates the entries that have this tag.
    pub fn purge(&mut self, id: TagId, guard: &ReadGuard) {
        for some in self.tag_index.take(id).chunks(64) {
            let find = |&(table, hash): &(TableId, u64)| {
                self.tables[usize::from(table)].as_ref()?.header_by_hash(hash, guard)
            };
            // Setting a flag waits for memory, so finding them first lets those reads overlap.
            let entries: SmallVec<[_; 64]> = some.iter().filter_map(find).collect();
            entries.into_iter().for_each(EntryHeader::invalidate);
        }
    }

    pub fn take_garbage_if_due(&mut self) -> Option<Garbage> {
        let is_due = self.garbage.count() >= GARBAGE_COUNT || self.garbage.bytes() >= GARBAGE_BYTES;
        is_due.then(|| std::mem::take(&mut self.garbage))
    }

    /// Evicts until both absences and values are within their shares of the limit.
    pub fn evict(&mut self, guard: &ReadGuard) {
        let absence_limit = self.limit / ABSENCE_SHARE;
        self.evict_absences(absence_limit, guard);
        self.evict_values(self.limit - absence_limit, guard);
    }

    fn evict_absences(&mut self, limit: usize, guard: &ReadGuard) {
        let count = self.queues.len(Absences);
        for turn in 0..(LENIENT_ROUNDS + 1) * count {
            if self.queues.bytes[Absences as usize] <= limit {
                return;
            }
            self.take_turn(Absences, Mode::lenient_if(turn < LENIENT_ROUNDS * count), guard);
        }
    }

    fn evict_values(&mut self, limit: usize, guard: &ReadGuard) {
        let count = self.queues.len(Probation) + self.queues.len(Main);
        // In strict mode an entry has two turns at most: one to join the pins, and one to be evicted.
        for turn in 0..(LENIENT_ROUNDS + 2) * (count + self.queues.len(Pins)) {
            let [on_probation, in_main, _, pinned] = self.queues.bytes;
            let unpinned = on_probation + in_main;
            if unpinned + pinned <= limit {
                return;
            }
            // While there is anything else to evict, the pins' turn only finds those that were unpinned.
            self.take_turn(Pins, Mode::lenient_if(unpinned > 0), guard);

            let mode = Mode::lenient_if(turn < LENIENT_ROUNDS * count);
            if on_probation * PROBATION_SHARE < unpinned {
                self.take_turn(Main, mode, guard);
            } else if let Some(evicted) = self.take_turn(Probation, mode, guard) {
                self.recently_evicted.insert(evicted, count);
            }
        }
    }

    /// Moves the first entry of a queue to the back of its next queue, or evicts it and gives its hash.
    fn take_turn(&mut self, queue: EvictionQueue, mode: Mode, guard: &ReadGuard) -> Option<u64> {
        let queued = self.queues.entries[queue as usize].pop()?;
        let table = self.tables[usize::from(queued.table)].as_ref().expect("its table is listed");
        let entry = table.header_by_hash(queued.hash, guard).expect("its table holds it");
        self.queues.subtract_bytes(entry);
        if let Some(next) = next_queue(entry, mode) {
            self.queues.push(next, queued, entry);
            return None;
        }
        self.garbage.add_bytes(entry.size());
        self.tag_index.remove((queued.table, queued.hash));
        table.remove(queued.hash, &mut self.garbage, guard);
        Some(queued.hash)
    }
}

/// The values that were lately evicted from probation: S3-FIFO's ghost queue. It keeps 16 bits of
/// each one's hash, until a later one takes its place, so its answers are only likely to be right.
#[derive(Default)]
struct RecentlyEvicted(Vec<u16>);

impl RecentlyEvicted {
    fn index(&self, hash: u64) -> usize {
        (((hash >> 32) * self.0.len() as u64) >> 32) as usize
    }

    fn contains(&self, hash: u64) -> bool {
        self.0.get(self.index(hash)) == Some(&(hash as u16))
    }

    /// It starts afresh if its capacity is far from the number of `values` that are held.
    fn insert(&mut self, hash: u64, values: usize) {
        if !(values / 2..values * 2).contains(&self.0.len()) {
            self.0 = vec![0; values];
        }
        let index = self.index(hash);
        if let Some(place) = self.0.get_mut(index) {
            *place = hash as u16;
        }
    }
}
