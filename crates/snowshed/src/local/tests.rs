//! The table and eviction under hashes that no caller can bring about. They are outside `table/` since
//! the `loom` tests include that folder.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use triomphe::Arc;

use super::entry::{EntryState, EvictionQueue, LocalEntry};
use super::entry_table::EntryTable;
use super::eviction::Evictor;
use super::table::{Garbage, ReadGuard, Table};
use crate::base::KeyBytes;

#[test]
fn a_table_agrees_with_a_map_however_its_hashes_crowd() {
    // All in one bucket, with few fingerprints; in one shard; and anywhere.
    for (seed, mask) in [(1, 0xff03), (2, !0x1f_0000), (3, u64::MAX)] {
        let mut random = fastrand::Rng::with_seed(seed);
        let hashes = Vec::from_iter((0..800).map(|_| random.u64(..) & mask));
        let (table, mut map) = (Table::new(|item: &(u64, u32)| item.0), BTreeMap::new());
        let (mut garbage, guard) = (Garbage::default(), ReadGuard::new());
        for step in 0..8000 {
            let hash = hashes[random.usize(..hashes.len())];
            assert_eq!(table.get(hash, &guard).map(|item| &item.1), map.get(&hash), "seed {seed}");
            // It grows for the first half, and then shrinks.
            if random.u8(..10) < if step < 4000 { 9 } else { 1 } {
                table.insert(Arc::new((hash, step)), &mut garbage, &guard);
                map.insert(hash, step);
            } else {
                table.remove(hash, &mut garbage, &guard);
                map.remove(&hash);
            }
        }
        assert_eq!(table.len(), map.len());
        assert_eq!(BTreeMap::from_iter(table.iter(&guard).copied()), map);
    }
}

#[test]
fn eviction_keeps_to_the_limit_when_many_keys_share_a_hash() {
    const LIMIT: usize = 10_000;
    let hash_of = |entry: &LocalEntry<u64>| entry.value % 200;
    let (mut evictor, guard) = (Evictor::new(LIMIT), ReadGuard::new());
    let table = evictor.add_table(|id| EntryTable { id, entries: Table::new(hash_of) });
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..5000 {
        let key = random.u64(..2000);
        let entry = Arc::new(LocalEntry::new(KeyBytes::from(key).into(), key));
        let pinned = random.u8(..4) == 0;
        entry.prepare(0, EntryState::new(0, false, pinned), random.usize(..500), false);
        evictor.insert(&table, hash_of(&entry), entry, EvictionQueue::Probation, &guard);
        evictor.evict(&guard);
        let held: usize = table.headers(&guard).map(|entry| entry.size()).sum();
        assert!(evictor.usage().0 == held && held <= LIMIT);
    }
}

/// Says when it has been dropped, in memory that outlives it.
struct Canary(&'static AtomicBool);

impl Drop for Canary {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

#[test]
fn what_a_thread_is_reading_is_freed_after_it_has_finished_and_not_before() {
    static DROPPED: [AtomicBool; 20_000] = [const { AtomicBool::new(false) }; _];
    let (table, done) = (Table::<Canary>::new(|_| 0), AtomicBool::new(false));
    let read = || {
        while !done.load(SeqCst) {
            let guard = ReadGuard::new();
            let dropped = table.get(0, &guard).map(|canary| canary.0);
            std::thread::yield_now();
            assert!(!dropped.is_some_and(|dropped| dropped.load(SeqCst)));
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(read);
        }
        for flag in &DROPPED {
            table.insert(Arc::new(Canary(flag)), &mut Garbage::default(), &ReadGuard::new());
        }
        table.remove(0, &mut Garbage::default(), &ReadGuard::new());
        done.store(true, SeqCst);
    });
    testkit::eventually("all are freed", || {
        drop(Garbage::default());
        DROPPED.iter().all(|dropped| dropped.load(SeqCst))
    });
}

#[test]
fn a_guard_that_is_alive_as_its_thread_ends_shares_its_record_with_no_other_thread() {
    /// Has another thread read while it still holds its guard.
    struct Late(ReadGuard, std::sync::mpsc::Sender<[usize; 2]>);

    impl Drop for Late {
        fn drop(&mut self) {
            let other = std::thread::spawn(|| ReadGuard::new().thread()).join().unwrap();
            self.1.send([self.0.thread(), other]).unwrap();
        }
    }

    thread_local!(static LATE: RefCell<Option<Late>> = const { RefCell::new(None) });
    let (sender, numbers) = std::sync::mpsc::channel();
    // `LATE` is touched before the first guard is made, so it is destroyed after the table's own.
    std::thread::spawn(|| {
        LATE.with_borrow_mut(|late| *late = Some(Late(ReadGuard::new(), sender)))
    });
    let [own, other] = numbers.recv().unwrap();
    assert_ne!(own, other);
}
