//! A fixed number of slots for items, found by hash. Any thread may read while one writes. An item
//! never moves, so a reader finds every item that is there throughout its search.
//!
//! An item goes in the first bucket with an empty slot, starting from the one that its hash keys.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use triomphe::{Arc, ArcBorrow};

use super::super::sync::AtomicU64;
use super::guard::ReadGuard;
use super::slot::{Garbage, Slot};

const SLOTS_PER_BUCKET: usize = 7;
/// The mean number of items in a bucket at which searches start to get long.
const MAX_MEAN_LOAD: usize = 5;

/// One cache line.
#[repr(align(64))]
struct Bucket<T> {
    summary: AtomicU64,
    slots: [Slot<T>; SLOTS_PER_BUCKET],
}

/// What a search needs to know of a bucket, in one word.
///
/// Each of the low seven bytes is a slot's fingerprint: zero if the slot is empty, or else the high bit
/// and seven bits of the hash. The top byte counts the overflows: the items that found this bucket full
/// and are in a later one. Once it reaches 255 it stays there.
#[derive(Clone, Copy)]
struct Summary(u64);

impl Summary {
    /// The lowest and the highest bit of each fingerprint.
    const LOW_BITS: u64 = 0x0001_0101_0101_0101;
    const HIGH_BITS: u64 = Self::LOW_BITS << 7;
    const ONE_OVERFLOW: u64 = 1 << 56;

    #[inline(always)]
    fn fingerprint(hash: u64) -> u64 {
        hash & 0x7f | 0x80
    }

    /// The slots that have this hash's fingerprint, and now and then another.
    #[inline(always)]
    fn candidates(self, hash: u64) -> SlotSet {
        let differences = self.0 ^ (Self::fingerprint(hash) * Self::LOW_BITS);
        // Subtracting one sets the high bit of each byte that was zero.
        SlotSet(differences.wrapping_sub(Self::LOW_BITS) & !differences & Self::HIGH_BITS)
    }

    fn empty_slots(self) -> SlotSet {
        SlotSet(!self.0 & Self::HIGH_BITS)
    }

    #[inline(always)]
    fn has_overflows(self) -> bool {
        self.0 >= Self::ONE_OVERFLOW
    }

    fn with_item(self, slot: usize, hash: u64) -> Self {
        Self(self.0 | Self::fingerprint(hash) << (8 * slot))
    }

    fn without_item(self, slot: usize) -> Self {
        Self(self.0 & !(0xff << (8 * slot)))
    }

    fn with_one_more_overflow(self) -> Self {
        self.0.checked_add(Self::ONE_OVERFLOW).map_or(self, Self)
    }

    fn with_one_less_overflow(self) -> Self {
        let has_lost_count = self.0 / Self::ONE_OVERFLOW == 255;
        if has_lost_count { self } else { Self(self.0 - Self::ONE_OVERFLOW) }
    }
}

/// Some of a bucket's slots, each as the high bit of its byte.
struct SlotSet(u64);

impl Iterator for SlotSet {
    type Item = usize;

    #[inline(always)]
    fn next(&mut self) -> Option<usize> {
        if self.0 == 0 {
            return None;
        }
        let slot = self.0.trailing_zeros() as usize / 8;
        self.0 &= self.0 - 1;
        Some(slot)
    }
}

/// Where an item was found.
#[derive(Clone, Copy)]
pub struct SlotIndex {
    bucket: usize,
    slot: usize,
}

pub struct Buckets<T>(Box<[Bucket<T>]>);

impl<T: Send + Sync + 'static> Buckets<T> {
    pub fn with_capacity(items: usize) -> Self {
        let bucket = |_| Bucket { summary: AtomicU64::new(0), slots: Default::default() };
        Self((0..items.div_ceil(MAX_MEAN_LOAD).max(1)).map(bucket).collect())
    }

    pub fn capacity(&self) -> usize {
        self.0.len() * MAX_MEAN_LOAD
    }

    /// In bytes, without the items.
    pub fn size(&self) -> usize {
        size_of_val(&*self.0)
    }

    #[inline(always)]
    fn first_bucket(&self, hash: u64) -> usize {
        ((u128::from(hash) * self.0.len() as u128) >> 64) as usize
    }

    #[inline(always)]
    fn next_bucket(&self, bucket: usize) -> usize {
        if bucket + 1 == self.0.len() { 0 } else { bucket + 1 }
    }

    /// The first item that passes `is_match`, of those that could have this hash.
    #[inline(always)]
    pub fn find<'g>(
        &'g self,
        hash: u64,
        is_match: impl Fn(&T) -> bool,
        guard: &'g ReadGuard,
    ) -> Option<(ArcBorrow<'g, T>, SlotIndex)> {
        let first = self.first_bucket(hash);
        let mut bucket = first;
        loop {
            let Bucket { summary, slots } = &self.0[bucket];
            let summary = Summary(summary.load(Acquire));
            for slot in summary.candidates(hash) {
                if let Some(item) = slots[slot].load(guard)
                    && is_match(&item)
                {
                    return Some((item, SlotIndex { bucket, slot }));
                }
            }
            bucket = self.next_bucket(bucket);
            if !summary.has_overflows() || bucket == first {
                return None;
            }
        }
    }

    pub fn iter<'g>(&'g self, guard: &'g ReadGuard) -> impl Iterator<Item = ArcBorrow<'g, T>> {
        self.0.iter().flat_map(|bucket| &bucket.slots).filter_map(|slot| slot.load(guard))
    }

    /// The item must be within the [capacity](Self::capacity).
    pub fn insert(&self, hash: u64, item: Arc<T>, garbage: &mut Garbage) {
        let mut bucket = self.first_bucket(hash);
        loop {
            if let Some(slot) = Summary(self.0[bucket].summary.load(Relaxed)).empty_slots().next() {
                self.replace(SlotIndex { bucket, slot }, item, garbage);
                return self.update_summary(bucket, |summary| summary.with_item(slot, hash));
            }
            self.update_summary(bucket, Summary::with_one_more_overflow);
            bucket = self.next_bucket(bucket);
        }
    }

    pub fn replace(&self, index: SlotIndex, item: Arc<T>, garbage: &mut Garbage) {
        self.0[index.bucket].slots[index.slot].replace(Some(item), garbage);
    }

    pub fn remove(&self, hash: u64, index: SlotIndex, garbage: &mut Garbage) {
        let mut bucket = self.first_bucket(hash);
        while bucket != index.bucket {
            self.update_summary(bucket, Summary::with_one_less_overflow);
            bucket = self.next_bucket(bucket);
        }
        self.update_summary(bucket, |summary| summary.without_item(index.slot));
        self.0[bucket].slots[index.slot].replace(None, garbage);
    }

    fn update_summary(&self, bucket: usize, change: impl FnOnce(Summary) -> Summary) {
        let summary = &self.0[bucket].summary;
        summary.store(change(Summary(summary.load(Relaxed))).0, Release);
    }
}
