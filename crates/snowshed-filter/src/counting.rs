//! The counting Bloom filter. A counter that reaches its top stays there, so no member is lost.

use std::fmt;

use crate::block::{self, Block};
use crate::snapshot::Snapshot;
use crate::{Bloom, Error, KeyHash, Kind, limits};

const PLANES: usize = 3;

/// For each bit of a block, how many keys beyond the first have set it. Plane `n` holds bit `n` of
/// all 256 counters, so that a key's eight counters change at once.
type Counters = [Block; PLANES];

/// A [`Bloom`] filter that can also remove keys, at four times the size. Lookups never touch the
/// counters, so they are just as fast.
///
/// It never fills up. A bit that eight keys share stays set for good, which can keep a removed key
/// passing but can't hide a member.
#[derive(Clone, PartialEq, Eq)]
pub struct CountingBloom {
    bloom: Bloom,
    counters: Vec<Counters>,
}

impl CountingBloom {
    /// An empty filter that has `false_positive_rate` once it holds `keys` keys.
    pub fn new(keys: usize, false_positive_rate: f64) -> Result<Self, Error> {
        limits::check(Kind::Counting, keys, false_positive_rate)?;
        Self::around(Bloom::new(keys, false_positive_rate)?)
    }

    /// A filter sized for `hashes` that holds them all. Sorted hashes build fastest.
    pub fn build(hashes: &[KeyHash], false_positive_rate: f64) -> Result<Self, Error> {
        let mut filter = Self::new(hashes.len(), false_positive_rate)?;
        hashes.iter().for_each(|&hash| filter.insert(hash));
        Ok(filter)
    }

    /// Adds a key. A key added twice stays until it is removed twice.
    pub fn insert(&mut self, hash: KeyHash) {
        for (index, mask) in self.bloom.places(hash) {
            let (bits, counters) = (&mut self.bloom.blocks[index], &mut self.counters[index]);
            let mut carry = mask & *bits & !saturated(counters);
            *bits |= mask;
            for plane in counters {
                *plane ^= carry;
                carry &= !*plane;
            }
        }
    }

    /// Takes out a key, or returns false if the filter doesn't contain it.
    ///
    /// Remove only keys that you inserted. Removing a false positive would hide real members.
    pub fn remove(&mut self, hash: KeyHash) -> bool {
        if !self.contains(hash) {
            return false;
        }
        for (index, mask) in self.bloom.places(hash) {
            let (bits, counters) = (&mut self.bloom.blocks[index], &mut self.counters[index]);
            let shared = counters[0] | counters[1] | counters[2];
            *bits &= shared | !mask;
            let mut borrow = mask & shared & !saturated(counters);
            for plane in counters {
                *plane ^= borrow;
                borrow &= *plane;
            }
        }
        true
    }

    /// True for every member, and for other keys at the false-positive rate.
    #[inline]
    pub fn contains(&self, hash: KeyHash) -> bool {
        self.bloom.contains(hash)
    }

    /// [`contains`](Self::contains) for each hash, in order, as [`Bloom::contains_many`] does it.
    pub fn contains_many(&self, hashes: &[KeyHash]) -> Vec<bool> {
        self.bloom.contains_many(hashes)
    }

    /// The memory that the table takes.
    pub fn size_in_bytes(&self) -> usize {
        self.bloom.size_in_bytes() + size_of_val(self.counters.as_slice())
    }

    /// The filter as a [snapshot](crate#snapshot-format).
    pub fn to_bytes(&self) -> Vec<u8> {
        self.bloom.header(Kind::Counting).seal(self.size_in_bytes(), |out| {
            block::write(&self.bloom.blocks, out);
            block::write(self.counters.as_flattened(), out);
        })
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote, and refuses anything else.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Error> {
        Self::read(&Snapshot::open_as(Kind::Counting, bytes)?)
    }

    pub(crate) fn read(snapshot: &Snapshot<'_>) -> Result<Self, Error> {
        let mut filter = Self::around(Bloom::read(snapshot, 1 + PLANES)?)?;
        let table = snapshot.table((1 + PLANES) * block::BYTES * 8)?;
        block::read(filter.counters.as_flattened_mut(), &table[filter.bloom.size_in_bytes()..]);
        Ok(filter)
    }

    fn around(bloom: Bloom) -> Result<Self, Error> {
        Ok(Self { counters: limits::allocate(bloom.blocks.len() as u64)?, bloom })
    }
}

fn saturated(counters: &Counters) -> Block {
    counters[0] & counters[1] & counters[2]
}

impl fmt::Debug for CountingBloom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CountingBloom").field("bloom", &self.bloom).finish_non_exhaustive()
    }
}
