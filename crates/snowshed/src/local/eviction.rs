//! Keeps a node's local tier within its limit, by S3-FIFO: a new value gets a short trial, and joins
//! the main queue only if it is hit then, or comes back soon after. Absences have a small share and a
//! queue of their own, so a flood of them evicts no value.

use std::sync::Arc;

use parking_lot::Mutex;

use super::guard::Guard;
use super::queue::Queue;
use super::slot::{self, Retired};

/// Absences get one part in this many of the limit.
const ABSENCE_SHARE: usize = 16;
/// One value in this many is on trial.
const TRIAL_SHARE: usize = 10;
/// What has left the tables is freed together, once it is this many things or this large.
const RETIRED_THINGS: usize = 128;
const RETIRED_BYTES: usize = 128 << 10;

#[derive(Clone, Copy)]
pub enum Class {
    Value,
    Absence,
}

#[derive(PartialEq)]
pub enum Verdict {
    Spared,
    Evicted,
}

pub trait Evictable: Send + Sync {
    /// Evicts the entry with this hash, unless `spare` is set and it is pinned or has a use to spend.
    fn judge(&self, hash: u64, spare: bool, ledger: &mut Ledger, guard: &Guard) -> Verdict;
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
    values: usize,
    absences: usize,
    retired: Vec<Retired>,
    retired_bytes: usize,
    trial: Queue<Place>,
    main: Queue<Place>,
    absent: Queue<Place>,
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
        (ledger.values + ledger.absences, ledger.limit)
    }

    /// Runs `write`, and evicts to make room for what it added.
    pub(super) fn write(&self, write: impl FnOnce(&mut Ledger, &Guard)) {
        let mut ledger = self.0.lock();
        let guard = Guard::new();
        write(&mut ledger, &guard);
        ledger.evict(&guard);
        if ledger.retired.len() >= RETIRED_THINGS || ledger.retired_bytes >= RETIRED_BYTES {
            ledger.retired_bytes = 0;
            let retired = std::mem::take(&mut ledger.retired);
            drop((guard, ledger));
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

    fn used(&mut self, class: Class) -> &mut usize {
        match class {
            Class::Value => &mut self.values,
            Class::Absence => &mut self.absences,
        }
    }

    pub fn add(&mut self, class: Class, table: u16, hash: u64, weight: usize) {
        *self.used(class) += weight;
        let queue = match class {
            Class::Absence => &mut self.absent,
            Class::Value if self.ghost(hash).is_some_and(|ghost| *ghost == hash as u16) => {
                &mut self.main
            }
            Class::Value => &mut self.trial,
        };
        queue.push(Place { hash, table });
    }

    pub fn reweigh(&mut self, class: Class, old: usize, new: usize) {
        *self.used(class) = *self.used(class) + new - old;
    }

    pub fn retire(&mut self, retired: Option<Retired>, bytes: usize) {
        self.retired.extend(retired);
        self.retired_bytes += bytes;
    }

    /// Has this, and all that is retired, freed at the end of this write.
    pub fn retire_now(&mut self, retired: Option<Retired>) {
        self.retire(retired, RETIRED_BYTES);
    }

    fn ghost(&mut self, hash: u64) -> Option<&mut u16> {
        let index = ((hash >> 32) * self.ghosts.len() as u64) >> 32;
        self.ghosts.get_mut(index as usize)
    }

    fn judge(&mut self, place: Place, spare: bool, guard: &Guard) -> Verdict {
        let id = usize::from(place.table);
        let table = self.tables[id].take().expect("a place has a table");
        let verdict = table.judge(place.hash, spare, self, guard);
        self.tables[id] = Some(table);
        verdict
    }

    /// Evicts until both shares are within their limits. If pinned entries alone pass one, they go too.
    fn evict(&mut self, guard: &Guard) {
        let absence_limit = self.limit / ABSENCE_SHARE;
        // Enough turns to spend every use that is not made meanwhile.
        let mut patience = 4 * self.absent.len();
        while self.absences > absence_limit
            && let Some(place) = self.absent.pop()
        {
            patience = patience.saturating_sub(1);
            if self.judge(place, patience > 0, guard) == Verdict::Spared {
                self.absent.push(place);
            }
        }
        let mut patience = 4 * (self.trial.len() + self.main.len());
        while self.values > self.limit - absence_limit {
            patience = patience.saturating_sub(1);
            let count = self.trial.len() + self.main.len();
            let on_trial = self.trial.len() * TRIAL_SHARE >= count;
            let queue = if on_trial { &mut self.trial } else { &mut self.main };
            let Some(place) = queue.pop() else { break };
            match self.judge(place, patience > 0, guard) {
                Verdict::Spared => self.main.push(place),
                Verdict::Evicted if on_trial => self.remember(place.hash, count),
                Verdict::Evicted => {}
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
        for queue in [&mut self.trial, &mut self.main, &mut self.absent] {
            queue.retain(|place| !ids.contains(&{ place.table }));
        }
        ids.iter().for_each(|&id| self.tables[usize::from(id)] = None);
        // There may be no later write to free them.
        self.retire_now(None);
    }
}
