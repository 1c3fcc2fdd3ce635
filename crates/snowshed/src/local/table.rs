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
    hasher: FixedState,
}

#[inline(always)]
pub fn hash(hasher: &FixedState, key: KeyBytes<'_>) -> u64 {
    let mut state = hasher.build_hasher();
    key.feed(&mut state);
    state.finish()
}

impl<V: Send + Sync + 'static> Table<V> {
    pub fn new(id: u16, hasher: FixedState, collector: Arc<Collector>) -> Self {
        let map = HashMap::builder().hasher(Hashing(hasher.clone())).shared_collector(collector);
        Self { id, map: map.build(), hasher }
    }

    pub fn len(&self) -> usize {
        self.map.len()
    }

    /// A key's entry under any tag, even if it is buried.
    #[inline(always)]
    pub fn get<'g>(
        &self,
        key: KeyBytes<'_>,
        hash: u64,
        guard: &'g LocalGuard<'_>,
    ) -> Option<&'g Held<V>> {
        self.map.get(
            &Query(
                hash,
                #[inline(always)]
                |name: &Name| name.is(key),
            ),
            guard,
        )
    }

    /// The first entry that could have this hash, which is not itself read.
    #[inline(always)]
    pub fn likely<'g>(&self, hash: u64, guard: &'g LocalGuard<'_>) -> Option<&'g Held<V>> {
        self.map.get(&Query(hash, |_: &Name| true), guard)
    }

    fn by_hash(&self, wanted: u64) -> Query<impl Fn(&Name) -> bool> {
        Query(wanted, move |name: &Name| hash(&self.hasher, name.bytes()) == wanted)
    }

    pub fn name_of(&self, hash: u64, guard: &LocalGuard<'_>) -> Option<Name> {
        self.map.get_key_value(&self.by_hash(hash), guard).map(|(name, _)| name.clone())
    }

    pub fn put(
        &self,
        name: &Name,
        hash: u64,
        held: Held<V>,
        class: Class,
        ledger: &mut Ledger,
        guard: &LocalGuard<'_>,
    ) {
        match self.get(name.bytes(), hash, guard) {
            Some(old) => {
                held.succeed(old);
                ledger.replace(class, old.weight(), held.weight());
            }
            None => ledger.add(class, self.id, hash, held.weight()),
        }
        self.map.insert(name.clone(), held, guard);
    }

    pub fn bury(
        &self,
        name: &Name,
        hash: u64,
        class: Class,
        ledger: &mut Ledger,
        guard: &LocalGuard<'_>,
    ) {
        if let Some(held) =
            self.get(name.bytes(), hash, guard).filter(|held| !held.life().is_buried())
        {
            self.put(name, hash, held.buried(name.heap_size()), class, ledger, guard);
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
        let key = self.by_hash(hash);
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

/// Finds the entry that has this hash and passes this test.
struct Query<F>(u64, F);

impl<F> Hash for Query<F> {
    #[inline(always)]
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u128(self.0.into());
    }
}

impl<F: Fn(&Name) -> bool> Equivalent<Name> for Query<F> {
    #[inline(always)]
    fn equivalent(&self, name: &Name) -> bool {
        self.1(name)
    }
}

/// Hashes names, and passes on a hash that it is given as a `u128`.
struct Hashing(FixedState);

struct State(FoldHasher<'static>, Option<u64>);

impl BuildHasher for Hashing {
    type Hasher = State;

    #[inline(always)]
    fn build_hasher(&self) -> State {
        State(self.0.build_hasher(), None)
    }
}

impl Hasher for State {
    fn write(&mut self, bytes: &[u8]) {
        self.0.write(bytes);
    }

    fn write_u64(&mut self, number: u64) {
        self.0.write_u64(number);
    }

    #[inline(always)]
    fn write_u128(&mut self, hash: u128) {
        self.1 = Some(hash as u64);
    }

    #[inline(always)]
    fn finish(&self) -> u64 {
        self.1.unwrap_or_else(|| self.0.finish())
    }
}
