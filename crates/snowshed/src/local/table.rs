//! One hash table of the local tier. Reads take no lock. Writes hold the ledger, which knows each
//! entry by its hash alone, so keys are not kept twice.

use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::Arc;

use foldhash::fast::{FixedState, FoldHasher};
use papaya::{Equivalent, HashMap};
use seize::{Collector, LocalGuard};

use super::eviction::{Class, Evictable, Ledger, Verdict};
use super::{Held, Tag};
use crate::KeyBytes;
use crate::clock::Time;
use crate::name::Name;

pub struct Table<V> {
    pub id: u16,
    map: HashMap<Name, Held<V>, Hashing>,
    hashing: Hashing,
}

impl<V: Send + Sync + 'static> Table<V> {
    pub fn new(id: u16, seed: u64, collector: Arc<Collector>) -> Self {
        let hashing = Hashing(FixedState::with_seed(seed));
        let map = HashMap::builder().hasher(hashing.clone()).shared_collector(collector).build();
        Self { id, map, hashing }
    }

    pub fn hash(&self, key: KeyBytes<'_>) -> u64 {
        self.hashing.hash_one(key)
    }

    pub fn len(&self) -> usize {
        self.map.len()
    }

    #[inline]
    pub fn get<'g>(
        &self,
        key: KeyBytes<'_>,
        tag: Tag,
        guard: &'g LocalGuard<'_>,
    ) -> Option<&'g Held<V>> {
        self.map.get(&key, guard).filter(|held| held.tag == tag && !held.life().is_buried())
    }

    /// A key's entry under any tag, unless it is buried.
    pub fn any<'g>(&self, name: &Name, guard: &'g LocalGuard<'_>) -> Option<&'g Held<V>> {
        self.map.get(name, guard).filter(|held| !held.life().is_buried())
    }

    pub fn name_of(&self, hash: u64, guard: &LocalGuard<'_>) -> Option<Name> {
        self.map.get_key_value(&ByHash(hash, &self.hashing), guard).map(|(name, _)| name.clone())
    }

    pub fn put(
        &self,
        name: &Name,
        held: Held<V>,
        class: Class,
        ledger: &mut Ledger,
        guard: &LocalGuard<'_>,
    ) {
        let weight = held.weight();
        match self.map.insert(name.clone(), held, guard) {
            Some(old) => {
                self.map.get(name, guard).inspect(|new| new.succeed(old));
                ledger.replace(class, old.weight(), weight);
            }
            None => ledger.add(class, self.id, self.hash(name.bytes()), weight),
        }
    }

    pub fn bury(&self, name: &Name, class: Class, ledger: &mut Ledger, guard: &LocalGuard<'_>) {
        if let Some(held) = self.any(name, guard) {
            self.put(name, held.buried(name.heap_size()), class, ledger, guard);
        }
    }

    pub fn hot(&self, since: Tag, expiry: Time, most: usize, guard: &LocalGuard<'_>) -> Vec<Name> {
        let is_hot = |held: &Held<V>| {
            held.is_hot()
                && held.tag.wrapping_sub(since).cast_signed() >= 0
                && held.life().expires() > expiry
        };
        let hot = self.map.iter(guard).filter(|(_, held)| is_hot(held));
        hot.map(|(name, _)| name.clone()).take(most).collect()
    }
}

impl<V: Send + Sync + 'static> Evictable for Table<V> {
    fn judge(&self, hash: u64, spare: bool, guard: &LocalGuard<'_>) -> Verdict {
        let key = ByHash(hash, &self.hashing);
        let held = self.map.get(&key, guard).expect("the ledger lists only what the tables hold");
        if spare && held.life().is_pinned() {
            return Verdict::Pinned;
        }
        if spare && held.spend_use() {
            return Verdict::Used;
        }
        Verdict::Evicted(self.map.remove(&key, guard).map_or(0, Held::weight))
    }
}

#[derive(Clone)]
struct Hashing(FixedState);

/// Hashes keys, and passes on a hash that it is given as a `u128`.
struct Hashed(FoldHasher<'static>, Option<u64>);

impl BuildHasher for Hashing {
    type Hasher = Hashed;

    #[inline]
    fn build_hasher(&self) -> Hashed {
        Hashed(self.0.build_hasher(), None)
    }
}

impl Hasher for Hashed {
    #[inline]
    fn write(&mut self, bytes: &[u8]) {
        self.0.write(bytes);
    }

    #[inline]
    fn write_u64(&mut self, number: u64) {
        self.0.write_u64(number);
    }

    #[inline]
    fn write_u128(&mut self, hash: u128) {
        self.1 = Some(hash as u64);
    }

    #[inline]
    fn finish(&self) -> u64 {
        self.1.unwrap_or_else(|| self.0.finish())
    }
}

/// Finds the key that has this hash.
struct ByHash<'a>(u64, &'a Hashing);

impl Hash for ByHash<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u128(self.0.into());
    }
}

impl Equivalent<Name> for ByHash<'_> {
    fn equivalent(&self, name: &Name) -> bool {
        self.1.hash_one(name) == self.0
    }
}
