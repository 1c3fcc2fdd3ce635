//! Runs the local tier's table, from its own source files, under `loom`: in every order of its threads'
//! steps with up to three preemptions, and with every old value that a load may see.
#![cfg(test)]

mod sync;
#[path = "../../crates/snowshed/src/local/table/mod.rs"]
#[allow(dead_code, reason = "the models need only a part of it")]
mod table;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use loom::cell::Cell;
use loom::thread;

use self::table::{Garbage, ReadGuard, Table};

/// Stands for an item's memory, and outlives it. Unless the table orders each read of it after the
/// item was made and before it is freed, loom fails the read or the write.
struct Tracked(Cell<bool>);

// SAFETY: loom runs one thread at a time, and reports any use that would be a data race.
unsafe impl Sync for Tracked {}

struct Item {
    hash: u64,
    is_alive: Arc<Tracked>,
}

/// The table catches a panic in an item's `drop`, so loom's report of a race there is noted here.
struct NotePanic<'a>(&'a AtomicBool);

impl Drop for NotePanic<'_> {
    fn drop(&mut self) {
        self.0.fetch_or(std::thread::panicking(), Relaxed);
    }
}

std::thread_local!(static FREED_IN_A_RACE: AtomicBool = const { AtomicBool::new(false) });

impl Drop for Item {
    fn drop(&mut self) {
        FREED_IN_A_RACE.with(|flag| {
            let _note = NotePanic(flag);
            self.is_alive.0.set(false);
        });
    }
}

/// Small hashes all fall in one shard, and start at its first bucket.
#[derive(Clone)]
struct Subject(Arc<Table<Item>>);

impl Subject {
    fn new() -> Self {
        Self(Arc::new(Table::new(|item: &Item| item.hash)))
    }

    /// Like every write here, it then frees whatever it can.
    fn insert(&self, hash: u64) -> Arc<Tracked> {
        let is_alive = Arc::new(Tracked(Cell::new(true)));
        let item = triomphe::Arc::new(Item { hash, is_alive: is_alive.clone() });
        let mut garbage = Garbage::default();
        self.0.insert(item, &mut garbage, &ReadGuard::new());
        is_alive
    }

    fn remove(&self, hash: u64) {
        let mut garbage = Garbage::default();
        self.0.remove(hash, &mut garbage, &ReadGuard::new());
    }

    /// Says whether the item is there, after running `meanwhile` with it in hand.
    fn read(&self, hash: u64, meanwhile: impl FnOnce()) -> bool {
        let guard = ReadGuard::new();
        let Some(item) = self.0.get(hash, &guard) else { return false };
        let is_alive = item.is_alive.clone();
        meanwhile();
        assert!(is_alive.0.get(), "an item was freed while it was being read");
        true
    }

    fn spawn(&self, run: impl FnOnce(Self) + 'static) -> thread::JoinHandle<()> {
        let subject = self.clone();
        thread::spawn(move || run(subject))
    }
}

fn model(run: fn(Subject)) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(move || {
        sync::reset_statics();
        run(Subject::new());
        assert!(!FREED_IN_A_RACE.with(|flag| flag.load(Relaxed)), "freeing raced with a read");
    });
}

#[test]
fn a_replaced_item_is_freed_after_its_last_reader_and_not_before() {
    model(|table| {
        let first = table.insert(1);
        let reader = table.spawn(|table| assert!(table.read(1, || ())));
        table.insert(1);
        // This frees the first item, if the reader was busy with it and has finished since.
        drop(Garbage::default());
        reader.join().unwrap();
        drop(Garbage::default());
        assert!(!first.0.get(), "it was never freed");
    });
}

#[test]
fn a_reader_sees_a_new_item_whole_or_not_at_all_until_it_is_removed() {
    model(|table| {
        let reader = table.spawn(|table| _ = table.read(1, || ()));
        table.insert(1);
        table.remove(1);
        reader.join().unwrap();
        assert!(!table.read(1, || ()));
    });
}

#[test]
fn an_item_is_kept_until_the_outermost_guard_is_dropped() {
    model(|table| {
        table.insert(1);
        let reader = table.spawn(|table| _ = table.read(1, || drop(ReadGuard::new())));
        table.remove(1);
        drop(Garbage::default());
        reader.join().unwrap();
    });
}

#[test]
fn a_reader_finds_an_item_while_the_table_grows() {
    model(|table| {
        for hash in 1..=5 {
            table.insert(hash);
        }
        let reader = table.spawn(|table| assert!(table.read(5, || ())));
        table.insert(6);
        reader.join().unwrap();
    });
}

#[test]
fn two_writers_lose_neither_item() {
    model(|table| {
        let other = table.spawn(|table| _ = table.insert(1));
        table.insert(2);
        other.join().unwrap();
        assert!(table.read(1, || ()) && table.read(2, || ()) && table.0.len() == 2);
    });
}
