//! One hash table of the local tier. Reads take no lock. Writes hold the ledger, which knows each
//! entry by its hash alone, so keys are not kept twice.

use std::hash::Hasher;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use smallvec::SmallVec;
use triomphe::{Arc, ArcBorrow};

use super::buckets::{Buckets, Spot};
use super::eviction::{Class, Evictable, Ledger};
use super::guard::Guard;
use super::slot::Slot;
use super::{Entry, Hashed, Held};
use crate::KeyBytes;
use crate::random::SecretHasher;

/// Each part is resized on its own, which keeps a writer's pause short and its spare copy small.
const PARTS: usize = 32;
/// A part doubles up to this many entries, and then grows by about half.
const SMALL_PART: usize = 4096;

pub struct Table<V> {
    parts: [Slot<Buckets<Entry<V>>>; PARTS],
    lens: [AtomicUsize; PARTS],
    pub id: u16,
    holds_absences: bool,
    hasher: SecretHasher,
}

#[inline(always)]
pub fn hash(hasher: &SecretHasher, key: KeyBytes<'_>) -> u64 {
    let mut state = hasher.start();
    key.feed(&mut state);
    state.finish()
}

/// By bits that buckets don't use.
#[inline(always)]
fn part_of(hash: u64) -> usize {
    (hash >> 16) as usize % PARTS
}

impl<V: Send + Sync + 'static> Table<V> {
    pub fn new(id: u16, holds_absences: bool, hasher: SecretHasher) -> Self {
        Self { parts: Default::default(), lens: Default::default(), id, holds_absences, hasher }
    }

    pub fn len(&self) -> usize {
        self.lens.iter().map(|len| len.load(Relaxed)).sum()
    }

    #[inline(always)]
    fn buckets<'g>(&'g self, hash: u64, guard: &'g Guard) -> Option<&'g Buckets<Entry<V>>> {
        self.parts[part_of(hash)].load(guard).map(|buckets| buckets.get())
    }

    #[inline(always)]
    fn find<'g>(
        &'g self,
        hash: u64,
        is_it: impl Fn(&Entry<V>) -> bool,
        guard: &'g Guard,
    ) -> Option<(ArcBorrow<'g, Entry<V>>, Spot)> {
        self.buckets(hash, guard)?.find(hash, is_it, guard)
    }

    /// A key's entry under any tag, even if it is buried.
    #[inline(always)]
    pub fn get<'g>(&'g self, key: Hashed<'_>, guard: &'g Guard) -> Option<ArcBorrow<'g, Entry<V>>> {
        let found = self.find(
            key.hash,
            #[inline(always)]
            |entry| entry.held.name.is(key.key),
            guard,
        );
        Some(found?.0)
    }

    /// The first entry that could have this hash, which is not itself read.
    #[inline(always)]
    pub fn likely<'g>(&'g self, hash: u64, guard: &'g Guard) -> Option<&'g Entry<V>> {
        Some(self.find(hash, |_| true, guard)?.0.get())
    }

    fn hash_of(&self, entry: &Entry<V>) -> u64 {
        hash(&self.hasher, entry.held.name.bytes())
    }

    fn by_hash<'g>(
        &'g self,
        hash: u64,
        guard: &'g Guard,
    ) -> Option<(ArcBorrow<'g, Entry<V>>, Spot)> {
        self.find(hash, |entry| self.hash_of(entry) == hash, guard)
    }

    /// Replaces any entry with this hash, even another key's, so that a hash names one entry.
    pub fn put(&self, hash: u64, entry: Arc<Entry<V>>, ledger: &mut Ledger, guard: &Guard) {
        let (new, len) = (&entry.held, &self.lens[part_of(hash)]);
        if let Some(buckets) = self.buckets(hash, guard)
            && let Some((old, spot)) = self.by_hash(hash, guard)
        {
            new.succeed(&old.held);
            ledger.reweigh(new.class(), old.held.weight(), new.weight());
            return ledger.retire(buckets.replace(spot, Some(entry)), old.held.weight());
        }
        new.set_class(ledger.add(self.holds_absences, self.id, hash, new.weight()));
        len.store(len.load(Relaxed) + 1, Relaxed);
        self.fit(hash, ledger, guard).insert(hash, entry);
    }

    /// The buckets for this hash, made anew if they are too few or too many for their entries.
    fn fit<'g>(
        &'g self,
        hash: u64,
        ledger: &mut Ledger,
        guard: &'g Guard,
    ) -> &'g Buckets<Entry<V>> {
        let (old, len) = (self.buckets(hash, guard), self.lens[part_of(hash)].load(Relaxed));
        if let Some(old) = old.filter(|old| (len..=3 * len + 10).contains(&old.room())) {
            return old;
        }
        // Each part has its own step, so that they don't all pause, and leave their old memory, at once.
        let step = len * (20 + part_of(hash)) / 72;
        let new = Buckets::with_room_for(len + step.max(len.min(SMALL_PART)));
        // A few are hashed before any is inserted, so the processor fetches them from memory at once.
        let mut entries = old.iter().flat_map(|old| old.iter(guard)).peekable();
        while entries.peek().is_some() {
            let few = entries.by_ref().take(64).map(|entry| (self.hash_of(&entry), entry));
            for (hash, entry) in few.collect::<SmallVec<[_; 64]>>() {
                new.insert(hash, entry.clone_arc());
            }
        }
        ledger.retire_now(self.parts[part_of(hash)].replace(Some(Arc::new(new))));
        self.buckets(hash, guard).expect("only the ledger's holder writes")
    }

    /// Takes it out of the ledger, once nothing can be put in it any more.
    pub fn release(&self, ledger: &mut Ledger, guard: &Guard) {
        self.entries(guard).for_each(|held| ledger.reweigh(held.class(), held.weight(), 0));
    }

    pub fn entries<'g>(&'g self, guard: &'g Guard) -> impl Iterator<Item = &'g Held> {
        let parts = self.parts.iter().filter_map(|part| part.load(guard));
        parts.flat_map(|buckets| buckets.get().iter(guard)).map(|entry| &entry.get().held)
    }
}

/// [`Table`], for code that doesn't know the value's type.
pub trait AnyTable {
    fn held<'g>(&'g self, key: Hashed<'_>, guard: &'g Guard) -> Option<&'g Held>;
    fn held_by_hash<'g>(&'g self, hash: u64, guard: &'g Guard) -> Option<&'g Held>;
}

impl<V: Send + Sync + 'static> AnyTable for Table<V> {
    fn held<'g>(&'g self, key: Hashed<'_>, guard: &'g Guard) -> Option<&'g Held> {
        Some(&self.get(key, guard)?.get().held)
    }

    fn held_by_hash<'g>(&'g self, hash: u64, guard: &'g Guard) -> Option<&'g Held> {
        Some(&self.by_hash(hash, guard)?.0.get().held)
    }
}

impl<V: Send + Sync + 'static> Evictable for Table<V> {
    fn judge(&self, hash: u64, spare: bool, ledger: &mut Ledger, guard: &Guard) -> Option<Class> {
        let listed = "the ledger lists only what the tables hold";
        let buckets = self.buckets(hash, guard).expect(listed);
        let (entry, spot) = self.by_hash(hash, guard).expect(listed);
        let (held, weight, len) = (&entry.held, entry.held.weight(), &self.lens[part_of(hash)]);
        ledger.reweigh(held.class(), weight, 0);
        if let Some(next) = held.next_class(spare) {
            held.set_class(next);
            ledger.reweigh(next, 0, weight);
            return Some(next);
        }
        ledger.retire(buckets.remove(hash, spot), weight);
        len.store(len.load(Relaxed) - 1, Relaxed);
        self.fit(hash, ledger, guard);
        None
    }
}
