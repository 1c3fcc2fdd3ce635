//! Keeps a node's local tier within its limit, by S3-FIFO: a new value gets a short trial, and joins
//! the main queue only if it is hit then, or comes back soon after. Absences have a small share and a
//! queue of their own, so a flood of them evicts no value.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use seize::{Collector, Guard, LocalGuard};

/// Absences get one part in this many of the limit.
const ABSENCE_SHARE: usize = 16;
/// One value in this many is on trial.
const TRIAL_SHARE: usize = 10;
/// Removed entries are freed in batches, each of which costs a system call, or once they are this large.
const RETIRED_ENTRIES: usize = 512;
const RETIRED_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Class {
    Value,
    Absence,
}

pub enum Verdict {
    Pinned,
    Used,
    /// With the weight that it had.
    Evicted(usize),
}

pub trait Evictable: Send + Sync {
    /// Evicts the entry with this hash, unless `spare` is set and it is pinned or has a use to spend.
    fn judge(&self, hash: u64, spare: bool, guard: &LocalGuard<'_>) -> Verdict;
}

#[derive(Clone, Copy)]
#[repr(C, packed)]
struct Place {
    hash: u64,
    table: u16,
}

pub(crate) struct Memory {
    collector: Arc<Collector>,
    ledger: Mutex<Ledger>,
}

/// Has one place for each entry of each table.
#[derive(Default)]
pub struct Ledger {
    limit: usize,
    values: usize,
    absences: usize,
    retired: usize,
    trial: VecDeque<Place>,
    main: VecDeque<Place>,
    absent: VecDeque<Place>,
    /// Parts of the hashes of values that lately failed their trial, each overwritten by a later one.
    ghosts: Vec<u16>,
    tables: Vec<Option<Arc<dyn Evictable>>>,
}

impl Memory {
    pub fn new(limit: usize) -> Self {
        let collector = Arc::new(Collector::new().batch_size(RETIRED_ENTRIES));
        Self { collector, ledger: Mutex::new(Ledger { limit, ..Ledger::default() }) }
    }

    /// The bytes in use, and the limit.
    pub fn usage(&self) -> (usize, usize) {
        let ledger = self.lock();
        (ledger.values + ledger.absences, ledger.limit)
    }

    pub(super) fn collector(&self) -> Arc<Collector> {
        self.collector.clone()
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock()
    }

    pub(super) fn add_table<T: Evictable + 'static>(&self, make: impl FnOnce(u16) -> T) -> Arc<T> {
        let tables = &mut self.lock().tables;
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
        if queue.len() == queue.capacity() {
            // Doubling would leave up to half of it unused.
            queue.reserve_exact(queue.len() / 8 + 64);
        }
        queue.push_back(Place { hash, table });
    }

    pub fn replace(&mut self, class: Class, old: usize, new: usize) {
        *self.used(class) = *self.used(class) + new - old;
        self.retired += old;
    }

    fn ghost(&mut self, hash: u64) -> Option<&mut u16> {
        let index = ((hash >> 32) * self.ghosts.len() as u64) >> 32;
        self.ghosts.get_mut(index as usize)
    }

    fn judge(
        &mut self,
        place: Place,
        class: Class,
        spare: bool,
        guard: &LocalGuard<'_>,
    ) -> Verdict {
        let table = self.tables[usize::from(place.table)].as_ref().expect("a place has a table");
        let verdict = table.judge(place.hash, spare, guard);
        if let Verdict::Evicted(weight) = verdict {
            self.replace(class, weight, 0);
        }
        verdict
    }

    /// Evicts until both shares are within their limits. If pinned entries alone pass one, they go too.
    pub fn evict(&mut self, guard: &LocalGuard<'_>) {
        let absence_limit = self.limit / ABSENCE_SHARE;
        // Enough turns to spend every use that is not made meanwhile.
        let mut patience = 4 * self.absent.len();
        while self.absences > absence_limit
            && let Some(place) = self.absent.pop_front()
        {
            patience = patience.saturating_sub(1);
            if !matches!(
                self.judge(place, Class::Absence, patience > 0, guard),
                Verdict::Evicted(_)
            ) {
                self.absent.push_back(place);
            }
        }
        let mut patience = 4 * (self.trial.len() + self.main.len());
        while self.values > self.limit - absence_limit {
            patience = patience.saturating_sub(1);
            let count = self.trial.len() + self.main.len();
            let on_trial = self.trial.len() * TRIAL_SHARE >= count;
            let queue = if on_trial { &mut self.trial } else { &mut self.main };
            let Some(place) = queue.pop_front() else { break };
            match self.judge(place, Class::Value, patience > 0, guard) {
                Verdict::Pinned | Verdict::Used => self.main.push_back(place),
                Verdict::Evicted(_) if on_trial => self.remember(place.hash, count),
                Verdict::Evicted(_) => {}
            }
        }
        if self.retired > RETIRED_BYTES {
            self.retired = 0;
            guard.flush();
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

    pub fn remove_tables(&mut self, ids: &[u16], guard: &LocalGuard<'_>) {
        type Pick = fn(&mut Ledger) -> &mut VecDeque<Place>;
        let queues: [(Pick, Class); 3] = [
            (|ledger| &mut ledger.trial, Class::Value),
            (|ledger| &mut ledger.main, Class::Value),
            (|ledger| &mut ledger.absent, Class::Absence),
        ];
        for (pick, class) in queues {
            let mut queue = std::mem::take(pick(self));
            queue.retain(|&place| {
                !ids.contains(&{ place.table })
                    || !matches!(self.judge(place, class, false, guard), Verdict::Evicted(_))
            });
            *pick(self) = queue;
        }
        ids.iter().for_each(|&id| self.tables[usize::from(id)] = None);
    }
}
