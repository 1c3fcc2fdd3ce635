//! One entry of the local tier: a key, its life and its value in one allocation, so that a hit finds
//! them in one read of memory.

use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, Ordering::Relaxed};

use super::eviction::Class;
use super::{Put, Tag};
use crate::clock::Time;
use crate::name::Name;

/// What an entry costs beyond its value and a long key: its [`Held`], its reference count, its
/// places in a table and a queue, and what the allocator adds.
const OVERHEAD: usize = 96;

const FIRM: u64 = 1;
const PINNED: u64 = 2;
const REFRESHING: u64 = 4;
const BURIED: u64 = 8;
const FLAGS: u64 = 15;

const MAX_USES: u8 = 3;
const HOT: u8 = 4;

const CLASSES: [Class; 4] = [Class::Trial, Class::Main, Class::Absent, Class::Pinned];

/// An absence has the value `()`.
#[repr(C)]
pub(crate) struct Entry<V> {
    pub held: Held,
    pub value: V,
}

/// All of an entry but its value.
pub(crate) struct Held {
    pub name: Name,
    /// When it expires, with flags in the low bits.
    life: AtomicU64,
    tag: AtomicU32,
    /// The square root of 32 times its size, which spans 128 MiB in two bytes.
    root_weight: AtomicU16,
    /// Hits since eviction last passed it, and whether it has had any at all.
    uses: AtomicU8,
    /// Its place in [`CLASSES`]. Only the ledger's holder uses it.
    class: AtomicU8,
}

#[derive(Clone, Copy)]
pub(crate) struct Life(u64);

impl Life {
    #[inline]
    pub fn expires(self) -> Time {
        self.0 & !FLAGS
    }

    pub fn is_firm(self) -> bool {
        self.0 & FIRM != 0
    }

    pub fn is_pinned(self) -> bool {
        self.0 & PINNED != 0
    }

    /// A buried entry has been invalidated. It stays until it is replaced or evicted, which keeps
    /// its key's place in the eviction queues, and its heat.
    #[inline]
    fn is_buried(self) -> bool {
        self.0 & BURIED != 0
    }
}

impl<V> Entry<V> {
    /// An entry that is in no table yet.
    pub fn new(name: Name, value: V) -> Self {
        let (life, tag, root_weight, uses, class) = Default::default();
        Self { held: Held { name, life, tag, root_weight, uses, class }, value }
    }

    /// Readies it for a table.
    pub(super) fn prepare(&self, put: &Put<'_>) {
        let held = &self.held;
        let flags = (FIRM * u64::from(put.row.firm)) | (PINNED * u64::from(put.pinned));
        let size = OVERHEAD + size_of::<V>() + put.row.size + held.name.heap_size();
        held.life.store(put.row.expires & !FLAGS | flags, Relaxed);
        held.tag.store(put.tag, Relaxed);
        held.root_weight.store((size * 32).isqrt().min(u16::MAX.into()) as u16, Relaxed);
        held.uses.store(HOT * u8::from(put.hot), Relaxed);
    }
}

impl Held {
    /// Whether it may be served under this tag, if it has not expired.
    #[inline(always)]
    pub(super) fn is_under(&self, tag: Tag) -> bool {
        (self.tag.load(Relaxed) == tag) & !self.life().is_buried()
    }

    pub(super) fn bury(&self) {
        self.life.fetch_or(BURIED, Relaxed);
    }

    /// Takes over the standing with eviction of the entry that this one replaces.
    pub(super) fn succeed(&self, old: &Self) {
        let invalidated = old.tag.load(Relaxed) == self.tag.load(Relaxed) && old.life().is_buried();
        let kept = if invalidated { HOT | MAX_USES } else { MAX_USES };
        self.uses.store(self.uses.load(Relaxed) | old.uses.load(Relaxed) & kept, Relaxed);
        self.set_class(old.class());
    }

    pub(super) fn class(&self) -> Class {
        CLASSES[usize::from(self.class.load(Relaxed))]
    }

    pub(super) fn set_class(&self, class: Class) {
        self.class.store(class as u8, Relaxed);
    }

    #[inline]
    pub fn life(&self) -> Life {
        Life(self.life.load(Relaxed))
    }

    pub(super) fn weight(&self) -> usize {
        usize::from(self.root_weight.load(Relaxed)).pow(2) / 32
    }

    /// Counts a hit. A key that is already as hot as can be is not written to.
    #[inline]
    pub fn touch(&self) {
        let uses = self.uses.load(Relaxed);
        if uses != HOT | MAX_USES {
            self.uses.store(HOT | ((uses & MAX_USES) + 1).min(MAX_USES), Relaxed);
        }
    }

    /// Whether it was hit under `since` or a later tag.
    pub(super) fn is_hot_since(&self, since: Tag) -> bool {
        self.uses.load(Relaxed) & HOT != 0
            && self.tag.load(Relaxed).wrapping_sub(since).cast_signed() >= 0
    }

    /// The queue that it goes to when its turn has come, or `None` if it is to be evicted. Without
    /// `spare` its uses don't count, nor does a pin that has had its turn before.
    pub(super) fn next_class(&self, spare: bool) -> Option<Class> {
        match self.class() {
            Class::Pinned if !spare => None,
            _ if self.life().is_pinned() => Some(Class::Pinned),
            Class::Pinned => Some(Class::Main),
            Class::Absent => (spare && self.spend_use()).then_some(Class::Absent),
            Class::Trial | Class::Main => (spare && self.spend_use()).then_some(Class::Main),
        }
    }

    /// Spends one use, if there is one.
    fn spend_use(&self) -> bool {
        let uses = self.uses.load(Relaxed);
        let has_one = uses & MAX_USES > 0;
        self.uses.store(uses - u8::from(has_one), Relaxed);
        has_one
    }

    pub(super) fn set_pinned(&self, pinned: bool) {
        if pinned {
            self.life.fetch_or(PINNED, Relaxed);
        } else {
            self.life.fetch_and(!PINNED, Relaxed);
        }
    }

    /// True for the one hit that is to ask for a refresh.
    pub fn begin_refresh(&self) -> bool {
        self.life.load(Relaxed) & (FIRM | REFRESHING) == 0
            && self.life.fetch_or(REFRESHING, Relaxed) & REFRESHING == 0
    }

    pub(super) fn end_refresh(&self) {
        self.life.fetch_and(!REFRESHING, Relaxed);
    }
}

#[cfg(test)]
#[test]
fn a_count_an_entry_and_a_boxed_slice_fit_in_one_cache_line() {
    assert_eq!(size_of::<usize>() + size_of::<Entry<Box<[u8]>>>(), 64);
}
