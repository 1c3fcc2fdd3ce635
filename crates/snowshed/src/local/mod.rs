//! The local tier: lock-free tables that a hit reads without writing to anything shared, under one
//! limit in bytes for the whole node.

mod buckets;
mod cached;
mod entry;
mod eviction;
mod guard;
mod queue;
mod slot;
mod table;

use std::sync::Arc;

use triomphe::ArcBorrow;

pub use self::cached::Cached;
pub(crate) use self::cached::Object;
pub(crate) use self::entry::{Entry, Held, Life};
use self::eviction::Ledger;
pub(crate) use self::eviction::Memory;
pub(crate) use self::guard::Guard;
use self::table::{AnyTable, Table};
use crate::KeyBytes;
use crate::clock::Time;
use crate::name::Name;
use crate::random::SecretHasher;

/// Stands for a stamp on this node. The next period's tag is one more than the current one's, and the
/// two are in different tables, so a key can be staged beside its current value.
pub(crate) type Tag = u32;

/// What a flight found.
#[derive(Clone)]
pub(crate) struct Row {
    /// `None` for an absence.
    pub object: Option<Object>,
    /// The length of its encoding.
    pub size: usize,
    pub expires: Time,
    /// Whether it ends at a fixed instant: it is neither refreshed nor served stale.
    pub firm: bool,
}

pub(crate) struct Put<'a> {
    pub name: &'a Name,
    pub tag: Tag,
    pub row: &'a Row,
    pub pinned: bool,
    pub hot: bool,
}

/// One cache's part of the local tier. Each pair of tables is for even and odd tags.
pub(crate) struct Local<V> {
    hasher: SecretHasher,
    values: [Arc<Table<V>>; 2],
    absences: [Arc<Table<()>>; 2],
}

/// A key and its hash.
#[derive(Clone, Copy)]
pub(crate) struct Hashed<'a> {
    pub key: KeyBytes<'a>,
    /// By which [`Tier::name_of`] can find the key again.
    pub hash: u64,
}

#[inline(always)]
fn side(tag: Tag) -> usize {
    (tag & 1) as usize
}

impl<V: Send + Sync + 'static> Local<V> {
    pub fn new(memory: &Memory, seed: u64) -> Self {
        let hasher = SecretHasher::with_seed(seed);
        let values = |_| memory.add_table(|id| Table::new(id, false, hasher.clone()));
        let absences = |_| memory.add_table(|id| Table::new(id, true, hasher.clone()));
        Self { values: [0, 1].map(values), absences: [0, 1].map(absences), hasher }
    }

    #[inline(always)]
    pub fn hashed<'a>(&self, key: KeyBytes<'a>) -> Hashed<'a> {
        Hashed { key, hash: table::hash(&self.hasher, key) }
    }

    /// A key's value under a tag. It may have expired.
    #[inline(always)]
    pub fn value<'g>(
        &'g self,
        key: Hashed<'_>,
        tag: Tag,
        guard: &'g Guard,
    ) -> Option<ArcBorrow<'g, Entry<V>>> {
        self.values[side(tag)].get(key, guard).filter(|entry| entry.held.is_under(tag))
    }

    /// A key's absence under a tag. It may have expired.
    pub fn absence<'g>(&'g self, key: Hashed<'_>, tag: Tag, guard: &'g Guard) -> Option<&'g Held> {
        self.absences[side(tag)].held(key, guard).filter(|held| held.is_under(tag))
    }

    /// Brings the entries of up to `N` hashes into the processor's cache. Each loop is short and has
    /// no load that waits for another, so many are under way at once.
    #[inline]
    pub fn prefetch<const N: usize>(&self, hashes: &[u64], tag: Tag, guard: &Guard) {
        let (table, mut likely) = (&self.values[side(tag)], [None; N]);
        for (entry, &hash) in likely.iter_mut().zip(hashes) {
            *entry = table.likely(hash, guard);
        }
        let entries = likely[..hashes.len()].iter().flatten();
        std::hint::black_box(entries.fold(0, |sum, entry| sum ^ entry.held.life().expires()));
    }

    fn tables(&self) -> [&dyn AnyTable; 4] {
        [&*self.values[0], &*self.values[1], &*self.absences[0], &*self.absences[1]]
    }

    /// A key's entries under every tag.
    fn all_held<'g>(&'g self, name: &'g Name, guard: &'g Guard) -> impl Iterator<Item = &'g Held> {
        let key = self.hashed(name.bytes());
        self.tables().into_iter().filter_map(move |table| table.held(key, guard))
    }

    /// Puts an entry in a table, and buries what `other` has for its key.
    fn put_in<T: Send + Sync + 'static>(
        &self,
        (table, other): (&Table<T>, &dyn AnyTable),
        entry: triomphe::Arc<Entry<T>>,
        put: &Put<'_>,
        ledger: &mut Ledger,
        guard: &Guard,
    ) {
        let key = self.hashed(put.name.bytes());
        entry.prepare(put);
        other.held(key, guard).inspect(|held| held.bury());
        if ledger.has_room_for(entry.held.weight()) {
            table.put(key.hash, entry, ledger, guard);
        } else {
            table.held(key, guard).inspect(|held| held.bury());
        }
    }
}

/// [`Local`], for code that doesn't know the value's type.
pub(crate) trait Tier: Send + Sync {
    /// What is held for a key, even if it has expired.
    fn get(&self, name: &Name, tag: Tag) -> Option<(Option<Object>, Life)>;

    /// Call [`Memory::free`] afterwards.
    fn put(&self, memory: &Memory, puts: &mut dyn Iterator<Item = Put<'_>>);

    /// Drops these keys under every tag. No `put` may run meanwhile.
    fn drop_keys(&self, names: &[Name]);

    fn set_pinned(&self, name: &Name, pinned: bool);

    /// Lets the next late hit ask for a refresh again.
    fn refresh_failed(&self, name: &Name, tag: Tag);

    /// The keys that were hit under `since` or a later tag in its table, and expire after `expiry`.
    fn hot(&self, since: Tag, expiry: Time, most: usize) -> Vec<Name>;

    fn name_of(&self, hash: u64) -> Option<Name>;

    fn len(&self) -> usize;

    /// Gives all of its memory back.
    fn release(&self, memory: &Memory);
}

impl<V: Send + Sync + 'static> Tier for Local<V> {
    fn get(&self, name: &Name, tag: Tag) -> Option<(Option<Object>, Life)> {
        let (guard, key) = (Guard::new(), self.hashed(name.bytes()));
        match self.value(key, tag, &guard) {
            Some(entry) => Some((Some(Arc::new(Cached(entry.clone_arc()))), entry.held.life())),
            None => Some((None, self.absence(key, tag, &guard)?.life())),
        }
    }

    fn put(&self, memory: &Memory, puts: &mut dyn Iterator<Item = Put<'_>>) {
        memory.write(|ledger, guard| {
            for put in puts {
                let (values, absences) =
                    (&*self.values[side(put.tag)], &*self.absences[side(put.tag)]);
                match put.row.object.as_ref().map(Cached::of) {
                    Some(Cached(entry)) => {
                        self.put_in((values, absences), entry, &put, ledger, guard)
                    }
                    None => {
                        let entry = triomphe::Arc::new(Entry::new(put.name.clone(), ()));
                        self.put_in((absences, values), entry, &put, ledger, guard)
                    }
                }
            }
        });
    }

    fn drop_keys(&self, names: &[Name]) {
        let guard = Guard::new();
        names.iter().flat_map(|name| self.all_held(name, &guard)).for_each(Held::bury);
    }

    fn set_pinned(&self, name: &Name, pinned: bool) {
        self.all_held(name, &Guard::new()).for_each(|held| held.set_pinned(pinned));
    }

    fn refresh_failed(&self, name: &Name, tag: Tag) {
        let guard = Guard::new();
        self.all_held(name, &guard).filter(|held| held.is_under(tag)).for_each(Held::end_refresh);
    }

    fn hot(&self, since: Tag, expiry: Time, most: usize) -> Vec<Name> {
        let guard = Guard::new();
        let is_hot = |held: &&Held| held.is_hot_since(since) && held.life().expires() > expiry;
        let hot = self.values[side(since)].entries(&guard).filter(is_hot);
        hot.map(|held| held.name.clone()).take(most).collect()
    }

    fn name_of(&self, hash: u64) -> Option<Name> {
        let guard = Guard::new();
        let held = self.tables().into_iter().find_map(|table| table.held_by_hash(hash, &guard));
        held.map(|held| held.name.clone())
    }

    fn len(&self) -> usize {
        (0..2).map(|side| self.values[side].len() + self.absences[side].len()).sum()
    }

    fn release(&self, memory: &Memory) {
        let ids = [0, 1].map(|side| [self.values[side].id, self.absences[side].id]);
        memory.write(|ledger, guard| {
            self.values.iter().for_each(|table| table.release(ledger, guard));
            self.absences.iter().for_each(|table| table.release(ledger, guard));
            ledger.remove_tables(ids.as_flattened());
        });
        memory.free();
    }
}
