//! Keeps a node's local tier within its limit, by S3-FIFO: a new value gets a short trial, and joins
//! the main queue only if it is hit then, or comes back soon after. Absences have a small share and a
//! queue of their own, so a flood of them evicts no value. Pins have a queue too, which is evicted last.

use std::sync::Arc;

use parking_lot::Mutex;

use self::Class::{Absent, Main, Pinned, Trial};
use super::guard::Guard;
use super::queue::Queue;
use super::slot::{self, Retired};

/// Absences get one part in this many of the limit.
const ABSENCE_SHARE: usize = 16;
/// One part in this many of the values' bytes is on trial.
const TRIAL_SHARE: usize = 10;

/// Enough rounds of a queue to spend every use that is not made meanwhile.
const PATIENCE: usize = 4;
/// What has left the tables is freed together, once it is this many things or this large.
const RETIRED_THINGS: usize = 128;
const RETIRED_BYTES: usize = 128 << 10;

/// The queue that an entry is in.
#[derive(Clone, Copy, PartialEq)]
pub enum Class {
    Trial,
    Main,
    Absent,
    /// Found pinned when its turn came. It may have been unpinned since.
    Pinned,
}

pub trait Evictable: Send + Sync {
    /// Evicts the entry with this hash, or gives its [next class](super::Held::next_class).
    fn judge(&self, hash: u64, spare: bool, ledger: &mut Ledger, guard: &Guard) -> Option<Class>;
}

#[derive(Clone, Copy)]
#[repr(C, packed)]
struct Place {
    hash: u64,
    table: u16,
}

pub(crate) struct Memory(Mutex<Ledger>);

/// Has one place for each entry of each table.
#[derive(Default)]
pub struct Ledger {
    limit: usize,
    /// The bytes of each class, and its entries in order.
    bytes: [usize; 4],
    queues: [Queue<Place>; 4],
    retired: Vec<Retired>,
    retired_bytes: usize,
    /// Parts of the hashes of values that lately failed their trial, each overwritten by a later one.
    ghosts: Vec<u16>,
    tables: Vec<Option<Arc<dyn Evictable>>>,
}

impl Memory {
    pub fn new(limit: usize) -> Self {
        Self(Mutex::new(Ledger { limit, ..Ledger::default() }))
    }

    /// The bytes in use, and the limit.
    pub fn usage(&self) -> (usize, usize) {
        let ledger = self.0.lock();
        (ledger.bytes.iter().sum(), ledger.limit)
    }

    /// Runs `write`, and evicts to make room for what it added. Call [`Memory::free`] afterwards.
    pub(super) fn write(&self, write: impl FnOnce(&mut Ledger, &Guard)) {
        let (mut ledger, guard) = (self.0.lock(), Guard::new());
        write(&mut ledger, &guard);
        ledger.evict_absences(&guard);
        ledger.evict_values(&guard);
    }

    /// Frees what has left the tables, if it is enough. This drops users' values, so no lock may be held.
    pub fn free(&self) {
        let mut ledger = self.0.lock();
        if ledger.retired.len() >= RETIRED_THINGS || ledger.retired_bytes >= RETIRED_BYTES {
            ledger.retired_bytes = 0;
            let retired = std::mem::take(&mut ledger.retired);
            drop(ledger);
            slot::free(retired);
        }
    }

    pub(super) fn add_table<T: Evictable + 'static>(&self, make: impl FnOnce(u16) -> T) -> Arc<T> {
        let tables = &mut self.0.lock().tables;
        let id = tables.iter().position(Option::is_none).unwrap_or(tables.len());
        tables.resize(tables.len().max(id + 1), None);
        let table = Arc::new(make(id.try_into().expect("the number of caches is limited")));
        tables[id] = Some(table.clone());
        table
    }
}

impl Ledger {
    pub fn has_room_for(&self, weight: usize) -> bool {
        weight <= self.limit / 4
    }

    /// Gives a new entry its place, and says where.
    pub fn add(&mut self, absence: bool, table: u16, hash: u64, weight: usize) -> Class {
        let class = match absence {
            true => Absent,
            false if self.ghost(hash).is_some_and(|ghost| *ghost == hash as u16) => Main,
            false => Trial,
        };
        self.reweigh(class, 0, weight);
        self.queue(class).push(Place { hash, table });
        class
    }

    pub fn reweigh(&mut self, class: Class, old: usize, new: usize) {
        self.bytes[class as usize] = self.bytes[class as usize] + new - old;
    }

    fn queue(&mut self, class: Class) -> &mut Queue<Place> {
        &mut self.queues[class as usize]
    }

    pub fn retire(&mut self, retired: Option<Retired>, bytes: usize) {
        self.retired.extend(retired);
        self.retired_bytes += bytes;
    }

    /// Has this, and all that is retired, freed by the next [`Memory::free`].
    pub fn retire_now(&mut self, retired: Option<Retired>) {
        self.retire(retired, RETIRED_BYTES);
    }

    fn ghost(&mut self, hash: u64) -> Option<&mut u16> {
        let index = ((hash >> 32) * self.ghosts.len() as u64) >> 32;
        self.ghosts.get_mut(index as usize)
    }

    /// Judges the first entry of a queue, if there is one, and gives its hash if it was evicted.
    fn judge(&mut self, class: Class, spare: bool, guard: &Guard) -> Option<u64> {
        let place = self.queue(class).pop()?;
        let id = usize::from(place.table);
        let table = self.tables[id].take().expect("a place has a table");
        let next = table.judge(place.hash, spare, self, guard);
        self.tables[id] = Some(table);
        next.inspect(|&next| self.queue(next).push(place));
        next.is_none().then_some(place.hash)
    }

    fn evict_absences(&mut self, guard: &Guard) {
        let count = self.queue(Absent).len();
        for turn in 0..(PATIENCE + 1) * count {
            if self.bytes[Absent as usize] <= self.limit / ABSENCE_SHARE {
                return;
            }
            self.judge(Absent, turn < PATIENCE * count, guard);
        }
    }

    fn evict_values(&mut self, guard: &Guard) {
        let count = self.queue(Trial).len() + self.queue(Main).len();
        // Once uses no longer count, an entry has two turns at most: to join the pins, and to leave.
        for turn in 0..(PATIENCE + 2) * (count + self.queue(Pinned).len()) {
            let [trial, main, _, pinned] = self.bytes;
            if trial + main + pinned <= self.limit - self.limit / ABSENCE_SHARE {
                return;
            }
            // Going round the pins finds those that were unpinned.
            self.judge(Pinned, trial + main > 0, guard);
            let class = if trial * TRIAL_SHARE >= trial + main { Trial } else { Main };
            if let (Some(hash), Trial) = (self.judge(class, turn < PATIENCE * count, guard), class)
            {
                self.remember(hash, count);
            }
        }
    }

    fn remember(&mut self, hash: u64, count: usize) {
        if !(count / 2..count * 2).contains(&self.ghosts.len()) {
            self.ghosts = vec![0; count];
        }
        if let Some(ghost) = self.ghost(hash) {
            *ghost = hash as u16;
        }
    }

    pub fn remove_tables(&mut self, ids: &[u16]) {
        for queue in &mut self.queues {
            queue.retain(|place| !ids.contains(&{ place.table }));
        }
        ids.iter().for_each(|&id| self.tables[usize::from(id)] = None);
        // There may be no later write to free them.
        self.retire_now(None);
    }
}
