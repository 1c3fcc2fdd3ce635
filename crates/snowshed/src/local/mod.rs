//! The local tier: lock-free tables that a hit reads without writing to anything shared, under one
//! limit in bytes for the whole node.

mod eviction;
mod held;

mod table;

use std::any::Any;
use std::sync::Arc;

use foldhash::fast::FixedState;
use seize::{Collector, Guard, LocalGuard};

pub(crate) use self::eviction::{Class, Memory};
pub(crate) use self::held::{Held, Life};
use self::table::Table;
use crate::KeyBytes;
use crate::clock::Time;
use crate::name::Name;

/// A value of the cache's own type.
pub(crate) type Object = Arc<dyn Any + Send + Sync>;

pub(crate) fn downcast<V: Send + Sync + 'static>(object: Object) -> Arc<V> {
    object.downcast().unwrap_or_else(|_| unreachable!("a cache has one value type"))
}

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

/// One cache's part of the local tier.
pub(crate) struct Local<V> {
    collector: Arc<Collector>,
    hasher: FixedState,
    /// Values of even and odd tags, then absences likewise.
    tables: [Arc<Table<V>>; 4],
}

/// A key and its hash.
#[derive(Clone, Copy)]
pub(crate) struct Hashed<'a> {
    pub key: KeyBytes<'a>,
    /// By which [`Tier::name_of`] can find the key again.
    pub hash: u64,
}

impl<V: Send + Sync + 'static> Local<V> {
    pub fn new(memory: &Memory, seed: u64) -> Self {
        let (hasher, collector) = (FixedState::with_seed(seed), memory.collector());
        let tables = [(); 4]
            .map(|()| memory.add_table(|id| Table::new(id, hasher.clone(), collector.clone())));
        Self { collector, hasher, tables }
    }

    #[inline(always)]
    pub fn guard(&self) -> LocalGuard<'_> {
        self.collector.enter()
    }

    #[inline(always)]
    pub fn hashed<'a>(&self, key: KeyBytes<'a>) -> Hashed<'a> {
        Hashed { key, hash: table::hash(&self.hasher, key) }
    }

    /// A key's value or absence under a tag. It may have expired.
    #[inline(always)]
    pub fn find<'g>(
        &self,
        class: Class,
        key: Hashed<'_>,
        tag: Tag,
        guard: &'g LocalGuard<'_>,
    ) -> Option<&'g Held<V>> {
        let held = self.table(class, tag).get(key.key, key.hash, guard)?;
        (held.tag == tag && !held.life().is_buried()).then_some(held)
    }

    /// Brings the entries of up to `N` hashes into the processor's cache. Each loop is short and has
    /// no load that waits for another, so many are under way at once.
    #[inline]
    pub fn prefetch<const N: usize>(&self, hashes: &[u64], tag: Tag, guard: &LocalGuard<'_>) {
        let (table, mut likely) = (self.table(Class::Value, tag), [None; N]);
        for (held, &hash) in likely.iter_mut().zip(hashes) {
            *held = table.likely(hash, guard);
        }
        let values = likely[..hashes.len()].iter().flatten().filter_map(|held| held.value.as_ref());
        std::hint::black_box(values.map(Arc::strong_count).sum::<usize>());
    }

    fn find_either<'g>(
        &self,
        name: &Name,
        tag: Tag,
        guard: &'g LocalGuard<'_>,
    ) -> Option<&'g Held<V>> {
        let key = self.hashed(name.bytes());
        self.find(Class::Value, key, tag, guard)
            .or_else(|| self.find(Class::Absence, key, tag, guard))
    }

    #[inline(always)]
    fn table(&self, class: Class, tag: Tag) -> &Table<V> {
        &self.tables[2 * usize::from(class == Class::Absence) + (tag & 1) as usize]
    }
}

/// [`Local`], for code that doesn't know the value's type.
pub(crate) trait Tier: Send + Sync {
    /// What is held for a key, even if it has expired.
    fn get(&self, name: &Name, tag: Tag) -> Option<(Option<Object>, Life)>;

    fn put(&self, memory: &Memory, puts: &mut dyn Iterator<Item = Put<'_>>);

    /// Drops these keys under every tag.
    fn drop_keys(&self, memory: &Memory, names: &[Name]);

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
        let guard = self.guard();
        let held = self.find_either(name, tag, &guard)?;
        Some((held.value.clone().map(|value| value as Object), held.life()))
    }

    fn put(&self, memory: &Memory, puts: &mut dyn Iterator<Item = Put<'_>>) {
        let guard = self.guard();
        let mut ledger = memory.lock();
        for put in puts {
            let value = put.row.object.clone().map(downcast);
            let (class, other) = match value {
                Some(_) => (Class::Value, Class::Absence),
                None => (Class::Absence, Class::Value),
            };
            let (hash, held) = (self.hashed(put.name.bytes()).hash, Held::new(value, &put));
            self.table(other, put.tag).bury(put.name, hash, other, &mut ledger, &guard);
            if ledger.has_room_for(held.weight()) {
                self.table(class, put.tag).put(put.name, hash, held, class, &mut ledger, &guard);
            } else {
                self.table(class, put.tag).bury(put.name, hash, class, &mut ledger, &guard);
            }
        }
        ledger.evict(&guard);
    }

    fn drop_keys(&self, memory: &Memory, names: &[Name]) {
        let guard = self.guard();
        let mut ledger = memory.lock();
        for name in names {
            let hash = self.hashed(name.bytes()).hash;
            for (class, tag) in [Class::Value, Class::Absence]
                .into_iter()
                .flat_map(|class| [(class, 0), (class, 1)])
            {
                self.table(class, tag).bury(name, hash, class, &mut ledger, &guard);
            }
        }
        ledger.evict(&guard);
    }

    fn set_pinned(&self, name: &Name, pinned: bool) {
        let (guard, Hashed { key, hash }) = (self.guard(), self.hashed(name.bytes()));
        let held = self.tables.iter().filter_map(|table| table.get(key, hash, &guard));
        held.for_each(|held| held.set_pinned(pinned));
    }

    fn refresh_failed(&self, name: &Name, tag: Tag) {
        self.find_either(name, tag, &self.guard()).inspect(|held| held.end_refresh());
    }

    fn hot(&self, since: Tag, expiry: Time, most: usize) -> Vec<Name> {
        self.table(Class::Value, since).hot(since, expiry, most, &self.guard())
    }

    fn name_of(&self, hash: u64) -> Option<Name> {
        let guard = self.guard();
        self.tables.iter().find_map(|table| table.name_of(hash, &guard))
    }

    fn len(&self) -> usize {
        self.tables.iter().map(|table| table.len()).sum()
    }

    fn release(&self, memory: &Memory) {
        let (guard, mut ledger) = (self.guard(), memory.lock());
        ledger.remove_tables(&self.tables.each_ref().map(|table| table.id), &guard);

        drop(ledger);
        guard.flush();
    }
}
