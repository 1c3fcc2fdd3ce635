//! A fixed number of places for entries, found by hash. Any thread may read while one writes. An
//! entry never moves, so a reader finds every entry that is there throughout its search.

use std::sync::atomic::{AtomicU64, Ordering};

use triomphe::{Arc, ArcBorrow};

use super::guard::Guard;
use super::slot::{Retired, Slot};

const SLOTS: usize = 7;
/// The mean number of entries in a bucket at which searches start to get long.
const FULL: usize = 5;

/// The lowest and the highest bit of each slot's mark.
const LOW: u64 = 0x0001_0101_0101_0101;
const HIGH: u64 = LOW << 7;
/// One in the count of entries that passed a bucket.
const PASSED: u64 = 1 << 56;

/// One cache line.
#[repr(align(64))]
struct Bucket<T> {
    /// A byte for each slot: zero if it is empty, or else the high bit and seven bits of the hash.
    /// The top byte counts the entries that found it full and went on; at 255 it stays.
    marks: AtomicU64,
    slots: [Slot<T>; SLOTS],
}

pub struct Buckets<T>(Box<[Bucket<T>]>);

/// Where an entry was found.
#[derive(Clone, Copy)]
pub struct Spot {
    bucket: usize,
    slot: usize,
}

#[inline(always)]
fn mark(hash: u64) -> u64 {
    hash & 0x7f | 0x80
}

impl<T: Send + Sync + 'static> Buckets<T> {
    pub fn with_room_for(entries: usize) -> Self {
        let bucket = |_| Bucket { marks: AtomicU64::new(0), slots: Default::default() };
        Self((0..entries.div_ceil(FULL).max(1)).map(bucket).collect())
    }

    pub fn room(&self) -> usize {
        self.0.len() * FULL
    }

    #[inline(always)]
    fn home(&self, hash: u64) -> usize {
        ((u128::from(hash) * self.0.len() as u128) >> 64) as usize
    }

    #[inline(always)]
    fn after(&self, bucket: usize) -> usize {
        if bucket + 1 == self.0.len() { 0 } else { bucket + 1 }
    }

    /// The first entry that may have this hash and that `is_it`.
    #[inline(always)]
    pub fn find<'g>(
        &'g self,
        hash: u64,
        is_it: impl Fn(&T) -> bool,
        guard: &'g Guard,
    ) -> Option<(ArcBorrow<'g, T>, Spot)> {
        let home = self.home(hash);
        let mut bucket = home;
        loop {
            let Bucket { marks, slots } = &self.0[bucket];
            let marks = marks.load(Ordering::Acquire);
            // Has the high bit of each byte that equals the mark, and now and then of another.
            let differences = marks ^ (mark(hash) * LOW);
            let mut likely = differences.wrapping_sub(LOW) & !differences & HIGH;
            while likely != 0 {
                let slot = likely.trailing_zeros() as usize / 8;
                if let Some(entry) = slots[slot].load(guard).filter(|entry| is_it(entry)) {
                    return Some((entry, Spot { bucket, slot }));
                }
                likely &= likely - 1;
            }
            bucket = self.after(bucket);
            if marks < PASSED || bucket == home {
                return None;
            }
        }
    }

    pub fn iter<'g>(&'g self, guard: &'g Guard) -> impl Iterator<Item = ArcBorrow<'g, T>> {
        self.0.iter().flat_map(|bucket| &bucket.slots).filter_map(|slot| slot.load(guard))
    }

    /// There must be [room](Self::room) for it.
    pub fn insert(&self, hash: u64, entry: Arc<T>) {
        let mut bucket = self.home(hash);
        loop {
            let empty = !self.0[bucket].marks.load(Ordering::Relaxed) & HIGH;
            if empty != 0 {
                let slot = empty.trailing_zeros() as usize / 8;
                self.replace(Spot { bucket, slot }, Some(entry));
                return self.mark_with(bucket, |marks| marks | mark(hash) << (8 * slot));
            }
            self.mark_with(bucket, |marks| marks.checked_add(PASSED).unwrap_or(marks));
            bucket = self.after(bucket);
        }
    }

    pub fn replace(&self, spot: Spot, entry: Option<Arc<T>>) -> Option<Retired> {
        self.0[spot.bucket].slots[spot.slot].replace(entry)
    }

    pub fn remove(&self, hash: u64, spot: Spot) -> Option<Retired> {
        let mut bucket = self.home(hash);
        while bucket != spot.bucket {
            self.mark_with(bucket, |marks| if marks >> 56 == 255 { marks } else { marks - PASSED });
            bucket = self.after(bucket);
        }
        self.mark_with(bucket, |marks| marks & !(0xff << (8 * spot.slot)));
        self.replace(spot, None)
    }

    fn mark_with(&self, bucket: usize, change: impl FnOnce(u64) -> u64) {
        let marks = &self.0[bucket].marks;
        marks.store(change(marks.load(Ordering::Relaxed)), Ordering::Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_are_found_exactly_while_they_are_there_however_their_hashes_collide() {
        let (guard, mut retired) = (Guard::new(), Vec::new());
        for (seed, distinct_hashes) in [(1, 1), (2, 3), (3, 40), (4, 1000)] {
            let hash = |id: u64| (id % distinct_hashes + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            let mut random = fastrand::Rng::with_seed(seed);
            let (buckets, mut present) = (Buckets::with_room_for(500), [false; 500]);
            for _ in 0..5000 {
                let id = random.u64(..500);
                let found = buckets.find(hash(id), |entry| *entry == id, &guard);
                assert_eq!(found.is_some(), present[id as usize], "seed {seed}");
                match found {
                    Some(_) if random.u8(..4) > 0 => continue,
                    Some((_, spot)) => retired.extend(buckets.remove(hash(id), spot)),
                    None => buckets.insert(hash(id), Arc::new(id)),
                }
                present[id as usize] ^= true;
            }
            assert_eq!(buckets.iter(&guard).count(), present.iter().filter(|is| **is).count());
        }
        super::super::slot::free(retired);
    }
}
