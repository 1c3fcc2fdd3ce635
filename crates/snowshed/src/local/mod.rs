//! The local tier: lock-free tables that a hit reads without writing to anything shared, under one
//! limit in bytes for the whole node.

mod eviction;
mod held;
mod table;

use std::any::Any;
use std::sync::Arc;

use seize::{Collector, LocalGuard};

use self::eviction::Class;
pub(crate) use self::eviction::Memory;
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
    /// Values of even and odd tags, then absences likewise.
    tables: [Arc<Table<V>>; 4],
}

impl<V: Send + Sync + 'static> Local<V> {
    pub fn new(memory: &Memory, seed: u64) -> Self {
        let collector = memory.collector();
        let tables =
            [(); 4].map(|()| memory.add_table(|id| Table::new(id, seed, collector.clone())));
        Self { collector, tables }
    }

    #[inline]
    pub fn guard(&self) -> LocalGuard<'_> {
        self.collector.enter()
    }

    #[inline]
    pub fn value<'g>(
        &self,
        key: KeyBytes<'_>,
        tag: Tag,
        guard: &'g LocalGuard<'_>,
    ) -> Option<&'g Held<V>> {
        self.table(Class::Value, tag).get(key, tag, guard)
    }

    #[inline]
    pub fn absence<'g>(
        &self,
        key: KeyBytes<'_>,
        tag: Tag,
        guard: &'g LocalGuard<'_>,
    ) -> Option<&'g Held<V>> {
        self.table(Class::Absence, tag).get(key, tag, guard)
    }

    /// A number by which [`Tier::name_of`] can find the key again.
    pub fn hash(&self, key: KeyBytes<'_>) -> u64 {
        self.tables[0].hash(key)
    }

    #[inline]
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
        let held = self
            .value(name.bytes(), tag, &guard)
            .or_else(|| self.absence(name.bytes(), tag, &guard))?;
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
            self.table(other, put.tag).bury(put.name, other, &mut ledger, &guard);
            let held = Held::new(value, &put);
            if ledger.has_room_for(held.weight()) {
                self.table(class, put.tag).put(put.name, held, class, &mut ledger, &guard);
            } else {
                self.table(class, put.tag).bury(put.name, class, &mut ledger, &guard);
            }
        }
        ledger.evict(&guard);
    }

    fn drop_keys(&self, memory: &Memory, names: &[Name]) {
        let guard = self.guard();
        let mut ledger = memory.lock();
        for (table, class) in
            self.tables.iter().zip([Class::Value, Class::Value, Class::Absence, Class::Absence])
        {
            names.iter().for_each(|name| table.bury(name, class, &mut ledger, &guard));
        }
        ledger.evict(&guard);
    }

    fn set_pinned(&self, name: &Name, pinned: bool) {
        let guard = self.guard();
        let held = self.tables.iter().filter_map(|table| table.any(name, &guard));
        held.for_each(|held| held.set_pinned(pinned));
    }

    fn refresh_failed(&self, name: &Name, tag: Tag) {
        let guard = self.guard();
        let held = self
            .value(name.bytes(), tag, &guard)
            .or_else(|| self.absence(name.bytes(), tag, &guard));
        held.inspect(|held| held.end_refresh());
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
        memory.lock().remove_tables(&self.tables.each_ref().map(|table| table.id), &self.guard());
    }
}
