//! The cuckoo filter. Nothing moves until a chain of moves is known to end in an empty slot, so a
//! refused insert changes nothing and no member is lost.

use std::fmt;

use crate::buckets::{Buckets, EMPTY, SLOTS};
use crate::hash::{GOLDEN, scale};
use crate::snapshot::{Header, Snapshot};
use crate::{Error, KeyHash, Kind, limits};

/// With fewer bits, a large table has too few ways to move a key, and fills early.
const MIN_BITS: u8 = 8;
const MAX_BITS: u8 = 32;

/// The share of slots in use at the planned key count. Inserts start to fail at about 0.97.
const MAX_LOAD: f64 = 0.93;
/// Each bit of fingerprint halves the rate. Rates between those steps come from a lower load.
const MIN_LOAD: f64 = 0.7;

/// The most fingerprints that one insert moves.
const MAX_MOVES: u8 = 5;

/// How many seeds a build tries, each with more room than the last.
const SEEDS: u8 = 16;

/// A filter that can remove keys and is about as small as a [`Bloom`](crate::Bloom) filter.
///
/// It fills up a little past the keys it was sized for. It then refuses inserts, and keeps every
/// key it has. Its false-positive rate is at most about 3%, even when a higher one is asked for.
#[derive(Clone, PartialEq, Eq)]
pub struct Cuckoo {
    buckets: Buckets,
    seed: u8,
    /// `GOLDEN` to the power of `seed`. It is 1 at first, which keeps sorted hashes in order.
    multiplier: u64,
}

impl Cuckoo {
    /// An empty filter that has `false_positive_rate` once it holds `keys` keys.
    ///
    /// Very rarely an insert is refused before then. [`build`](Self::build) has no such risk.
    pub fn new(keys: usize, false_positive_rate: f64) -> Result<Self, Error> {
        limits::check(Kind::Cuckoo, keys, false_positive_rate)?;
        // A lookup meets `2 * SLOTS * load` fingerprints, each of which may match by chance.
        let load_at = |bits| false_positive_rate * ((1u64 << bits) - 1) as f64 / (2 * SLOTS) as f64;
        let bits = (MIN_BITS..MAX_BITS).find(|&bits| load_at(bits) >= MIN_LOAD).unwrap_or(MAX_BITS);
        // Small tables fill less evenly, so they need proportionally more room.
        let keys = keys as f64;
        let slots = (keys / load_at(bits)).max(keys / MAX_LOAD + 2.0 * keys.sqrt() + 16.0);
        Ok(Self::seeded(Buckets::new((slots / SLOTS as f64).ceil() as u64, bits)?, 0))
    }

    /// A filter sized for `hashes` that holds them all. Sorted hashes build fastest.
    ///
    /// A hash that is repeated takes a slot each time, so many repeats give [`Error::Full`].
    pub fn build(hashes: &[KeyHash], false_positive_rate: f64) -> Result<Self, Error> {
        limits::check(Kind::Cuckoo, hashes.len(), false_positive_rate)?;
        for seed in 0..SEEDS {
            let room = hashes.len() + hashes.len() / 16 * usize::from(seed);
            let room = room.min(limits::MAX_KEYS as usize);
            let mut filter = Self::seeded(Self::new(room, false_positive_rate)?.buckets, seed);
            if hashes.iter().all(|&hash| filter.insert(hash).is_ok()) {
                return Ok(filter);
            }
        }
        Err(Error::Full)
    }

    /// Adds a key, or returns [`Error::Full`] and changes nothing.
    ///
    /// A key added twice stays until it is removed twice. One key fits at most eight times.
    pub fn insert(&mut self, hash: KeyHash) -> Result<(), Error> {
        let (fingerprint, buckets) = self.locate(hash);
        // Shortest chains come first, so the chain that is found passes through no bucket twice.
        for moves in 0..=MAX_MOVES {
            if buckets.into_iter().any(|bucket| self.place(fingerprint, bucket, moves)) {
                return Ok(());
            }
        }
        Err(Error::Full)
    }

    /// Takes out a key, or returns false if the filter doesn't contain it.
    ///
    /// Remove only keys that you inserted. Removing a false positive would hide a real member.
    pub fn remove(&mut self, hash: KeyHash) -> bool {
        let (fingerprint, buckets) = self.locate(hash);
        buckets.into_iter().any(|bucket| self.replace(bucket, fingerprint, EMPTY))
    }

    /// True for every member, and for other keys at the false-positive rate.
    #[inline]
    pub fn contains(&self, hash: KeyHash) -> bool {
        let (fingerprint, buckets) = self.locate(hash);
        self.buckets.either_holds(buckets, fingerprint)
    }

    /// [`contains`](Self::contains) for each hash, in order.
    pub fn contains_many(&self, hashes: &[KeyHash]) -> Vec<bool> {
        hashes.iter().map(|&hash| self.contains(hash)).collect()
    }

    /// The memory that the table takes.
    pub fn size_in_bytes(&self) -> usize {
        self.buckets.as_bytes().len()
    }

    /// The filter as a [snapshot](crate#snapshot-format).
    pub fn to_bytes(&self) -> Vec<u8> {
        let (width, len) = (self.buckets.bits(), self.buckets.len() as u64);
        Header { kind: Kind::Cuckoo, width, seed: self.seed, len }
            .seal(self.size_in_bytes(), |out| out.extend_from_slice(self.buckets.as_bytes()))
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote, and refuses anything else.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Error> {
        Self::read(&Snapshot::open_as(Kind::Cuckoo, bytes)?)
    }

    pub(crate) fn read(snapshot: &Snapshot<'_>) -> Result<Self, Error> {
        let Header { width: bits, seed, len, .. } = snapshot.header;
        if !(MIN_BITS..=MAX_BITS).contains(&bits) {
            return Err(Error::Damaged("its fingerprint width is out of range"));
        }
        let table = snapshot.table(SLOTS * usize::from(bits))?;
        let mut buckets = Buckets::new(len, bits)?;
        buckets.copy_from(table);
        Ok(Self::seeded(buckets, seed))
    }

    fn seeded(buckets: Buckets, seed: u8) -> Self {
        Self { buckets, seed, multiplier: GOLDEN.wrapping_pow(seed.into()) }
    }

    /// A key's fingerprint, and the two buckets that may hold it.
    #[inline]
    fn locate(&self, hash: KeyHash) -> (u32, [usize; 2]) {
        let hash = hash.0.wrapping_mul(self.multiplier);
        let scaled = u64::from(hash as u32) * u64::from(self.buckets.max_fingerprint());
        let fingerprint = (scaled >> 32) as u32 + 1;
        let first = scale(hash, self.buckets.len());
        (fingerprint, [first, self.other_bucket(first, fingerprint)])
    }

    /// A fingerprint's two buckets have a fixed sum, so each leads to the other. Unlike the usual
    /// XOR, this works for any number of buckets, not only a power of two.
    #[inline]
    fn other_bucket(&self, bucket: usize, fingerprint: u32) -> usize {
        let len = self.buckets.len();
        // Squared, because evenly spaced sums would lead chains of moves back to the same buckets.
        let mixed = u64::from(fingerprint).wrapping_mul(GOLDEN);
        let other = scale(mixed.wrapping_mul(mixed), len).wrapping_sub(bucket);
        other.min(other.wrapping_add(len))
    }

    /// Puts `fingerprint` in `bucket` if a chain of exactly `moves` moves can make room.
    fn place(&mut self, fingerprint: u32, bucket: usize, moves: u8) -> bool {
        if moves == 0 {
            return self.replace(bucket, EMPTY, fingerprint);
        }
        for slot in 0..SLOTS {
            let occupant = self.buckets.get(bucket, slot);
            if self.place(occupant, self.other_bucket(bucket, occupant), moves - 1) {
                self.buckets.set(bucket, slot, fingerprint);
                return true;
            }
        }
        false
    }

    fn replace(&mut self, bucket: usize, old: u32, new: u32) -> bool {
        let Some(slot) = self.buckets.find(bucket, old) else { return false };
        self.buckets.set(bucket, slot, new);
        true
    }
}

impl fmt::Debug for Cuckoo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cuckoo")
            .field("buckets", &self.buckets.len())
            .field("fingerprint_bits", &self.buckets.bits())
            .field("seed", &self.seed)
            .finish()
    }
}
