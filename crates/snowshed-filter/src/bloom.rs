//! The split-block Bloom filter. Bits are only ever set, so no member is lost.

use std::fmt;

use crate::block::{self, Block};
use crate::hash::{GOLDEN, scale};
use crate::snapshot::{Header, Snapshot};
use crate::{Error, KeyHash, Kind, limits};

const MAX_PROBES: u8 = 4;

/// How many blocks a batch lookup fetches before it tests the first.
const BATCH: usize = 32;

/// A Bloom filter that answers from one cache line, with vector instructions.
///
/// It never fills up: past the keys it was sized for, only its false-positive rate rises.
///
/// At rates of 0.01% and below, one block for each key would waste memory, so a key gets two to
/// four. A lookup stops at the first that refuses it, so most absent keys still cost one cache line.
#[derive(Clone, PartialEq, Eq)]
pub struct Bloom {
    pub(crate) blocks: Vec<Block>,
    probes: u8,
}

impl Bloom {
    /// An empty filter that has `false_positive_rate` once it holds `keys` keys.
    pub fn new(keys: usize, false_positive_rate: f64) -> Result<Self, Error> {
        limits::check(Kind::Bloom, keys, false_positive_rate)?;
        // A block makes the best use of its bits when it passes about 1% of keys.
        let extra = [1e-4, 1e-6, 1e-8].into_iter().filter(|&step| false_positive_rate <= step);
        let probes = 1 + extra.count() as u8;
        let load = block::load_for(false_positive_rate.powf(1.0 / f64::from(probes)));
        let blocks = (keys as f64 * f64::from(probes) / load).ceil().max(1.0);
        Ok(Self { blocks: limits::allocate(blocks as u64)?, probes })
    }

    /// A filter sized for `hashes` that holds them all. Sorted hashes build fastest.
    pub fn build(hashes: &[KeyHash], false_positive_rate: f64) -> Result<Self, Error> {
        let mut filter = Self::new(hashes.len(), false_positive_rate)?;
        hashes.iter().for_each(|&hash| filter.insert(hash));
        Ok(filter)
    }

    /// Adds a key. Adding it again changes nothing.
    #[inline]
    pub fn insert(&mut self, hash: KeyHash) {
        for (index, mask) in self.places(hash) {
            self.blocks[index] |= mask;
        }
    }

    /// True for every member, and for other keys at the false-positive rate.
    #[inline]
    pub fn contains(&self, hash: KeyHash) -> bool {
        self.contains_given(hash, self.first_block(hash))
    }

    /// [`contains`](Self::contains) for each hash, in order. The reads overlap, which is faster
    /// when the filter is larger than the processor's caches.
    pub fn contains_many(&self, hashes: &[KeyHash]) -> Vec<bool> {
        let mut answers = Vec::with_capacity(hashes.len());
        let mut fetched = [Block::ZERO; BATCH];
        for batch in hashes.chunks(BATCH) {
            for (block, &hash) in fetched.iter_mut().zip(batch) {
                *block = self.first_block(hash);
            }
            let pairs = batch.iter().zip(&fetched);
            answers.extend(pairs.map(|(&hash, &block)| self.contains_given(hash, block)));
        }
        answers
    }

    /// The memory that the table takes.
    pub fn size_in_bytes(&self) -> usize {
        size_of_val(self.blocks.as_slice())
    }

    /// The filter as a [snapshot](crate#snapshot-format).
    pub fn to_bytes(&self) -> Vec<u8> {
        self.header(Kind::Bloom).seal(self.size_in_bytes(), |out| block::write(&self.blocks, out))
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote, and refuses anything else.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Error> {
        Self::read(&Snapshot::open_as(Kind::Bloom, bytes)?, 1)
    }

    pub(crate) fn header(&self, kind: Kind) -> Header {
        Header { kind, width: self.probes, seed: 0, len: self.blocks.len() as u64 }
    }

    /// Reads the front of a table that is `planes` times as long as the filter.
    pub(crate) fn read(snapshot: &Snapshot<'_>, planes: usize) -> Result<Self, Error> {
        let Header { width: probes, seed, len, .. } = snapshot.header;
        if !(1..=MAX_PROBES).contains(&probes) || seed != 0 {
            return Err(Error::Damaged("its Bloom parameters are out of range"));
        }
        let table = snapshot.table(planes * block::BYTES * 8)?;
        let mut blocks = limits::allocate(len)?;
        block::read(&mut blocks, table);
        Ok(Self { blocks, probes })
    }

    /// The index of each block that a key owns bits of, and those bits.
    #[inline]
    pub(crate) fn places(&self, hash: KeyHash) -> impl Iterator<Item = (usize, Block)> + use<> {
        let (len, mut next) = (self.blocks.len(), hash.0);
        (0..self.probes).map(move |_| {
            let hash = next;
            next = (hash ^ (hash >> 32)).wrapping_mul(GOLDEN);
            (scale(hash, len), block::mask(hash))
        })
    }

    #[inline]
    fn first_block(&self, hash: KeyHash) -> Block {
        self.blocks[scale(hash.0, self.blocks.len())]
    }

    #[inline]
    fn contains_given(&self, hash: KeyHash, first: Block) -> bool {
        let passed = block::covers(first, block::mask(hash.0));
        if self.probes == 1 { passed } else { passed && self.passes_later_probes(hash) }
    }

    fn passes_later_probes(&self, hash: KeyHash) -> bool {
        self.places(hash).skip(1).all(|(index, mask)| block::covers(self.blocks[index], mask))
    }
}

impl fmt::Debug for Bloom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Bloom")
            .field("blocks", &self.blocks.len())
            .field("probes", &self.probes)
            .finish()
    }
}
