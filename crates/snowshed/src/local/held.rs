//! One entry of the local tier. With its key it is 48 bytes.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering::Relaxed};

use super::{Put, Tag};
use crate::clock::Time;

/// What an entry costs beyond its key and value: itself, its place in a table and a queue, and the
/// value's reference counts.
const OVERHEAD: usize = 96;

const FIRM: u64 = 1;
const PINNED: u64 = 2;
const REFRESHING: u64 = 4;
const BURIED: u64 = 8;
const FLAGS: u64 = 15;

const MAX_USES: u8 = 3;
const HOT: u8 = 4;

pub(crate) struct Held<V> {
    /// `None` for an absence, and once buried.
    pub value: Option<Arc<V>>,
    /// When it expires, with flags in the low bits.
    life: AtomicU64,
    pub tag: Tag,
    /// The square root of 32 times its size, which spans 128 MiB in two bytes.
    root_weight: u16,
    /// Hits since eviction last passed it, and whether it has had any at all.
    uses: AtomicU8,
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

    /// A buried entry has been invalidated. It stays only to keep its key's place in the eviction
    /// queues, and its heat.
    #[inline]
    pub fn is_buried(self) -> bool {
        self.0 & BURIED != 0
    }
}

fn root_weight(bytes: usize) -> u16 {
    ((bytes + OVERHEAD) * 32).isqrt().min(u16::MAX.into()) as u16
}

impl<V> Held<V> {
    pub(super) fn new(value: Option<Arc<V>>, put: &Put<'_>) -> Self {
        let size = value.as_ref().map_or(0, |_| size_of::<V>() + put.row.size);
        let flags = (FIRM * u64::from(put.row.firm)) | (PINNED * u64::from(put.pinned));
        Self {
            value,
            life: AtomicU64::new(put.row.expires & !FLAGS | flags),
            tag: put.tag,
            root_weight: root_weight(size + put.name.heap_size()),
            uses: AtomicU8::new(HOT * u8::from(put.hot)),
        }
    }

    pub(super) fn buried(&self, key_size: usize) -> Self {
        Self {
            value: None,
            life: AtomicU64::new(self.life().expires() | BURIED),
            tag: self.tag,
            root_weight: root_weight(key_size),
            uses: AtomicU8::new(self.uses.load(Relaxed)),
        }
    }

    /// Takes over the standing with eviction of the entry that this one replaces.
    pub(super) fn succeed(&self, old: &Self) {
        let kept =
            if old.tag == self.tag && old.life().is_buried() { HOT | MAX_USES } else { MAX_USES };
        self.uses.store(self.uses.load(Relaxed) | old.uses.load(Relaxed) & kept, Relaxed);
    }

    #[inline]
    pub fn life(&self) -> Life {
        Life(self.life.load(Relaxed))
    }

    pub(super) fn weight(&self) -> usize {
        usize::from(self.root_weight).pow(2) / 32
    }

    /// Counts a hit. A key that is already as hot as can be is not written to.
    #[inline]
    pub fn touch(&self) {
        let uses = self.uses.load(Relaxed);
        if uses != HOT | MAX_USES {
            self.uses.store(HOT | ((uses & MAX_USES) + 1).min(MAX_USES), Relaxed);
        }
    }

    pub(super) fn is_hot(&self) -> bool {
        self.uses.load(Relaxed) & HOT != 0
    }

    /// Spends one use, if there is one.
    pub(super) fn spend_use(&self) -> bool {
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
fn an_entry_and_its_key_fit_in_48_bytes() {
    assert_eq!(size_of::<(crate::name::Name, Held<String>)>(), 48);
}
