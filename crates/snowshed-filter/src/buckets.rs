//! A cuckoo filter's table: buckets of four fingerprints, packed with no bits between them.

use crate::{Error, limits};

pub(crate) const SLOTS: usize = 4;

/// What an empty slot holds. No fingerprint has this value.
pub(crate) const EMPTY: u32 = 0;

/// Spare bytes after the last slot, so that any slot can be read as part of a whole `u64`.
const PADDING: usize = 8;

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Buckets {
    bytes: Vec<u8>,
    len: usize,
    bits: u8,
    /// The lowest bit of each slot of a bucket, or zero if a bucket is wider than a `u64`.
    lowest: u64,
    /// The highest bit of each slot, likewise.
    highest: u64,
}

impl Buckets {
    /// `len` empty buckets, for fingerprints of up to 32 `bits`.
    pub(crate) fn new(len: u64, bits: u8) -> Result<Self, Error> {
        let size = (len * SLOTS as u64 * u64::from(bits)).div_ceil(8);
        let bytes = limits::allocate(size + PADDING as u64)?;
        let slots = if bits <= 16 { SLOTS as u8 } else { 0 };
        let lowest: u64 = (0..slots).map(|slot| 1 << (slot * bits)).sum();
        Ok(Self { bytes, len: len as usize, bits, lowest, highest: lowest << (bits - 1) })
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn bits(&self) -> u8 {
        self.bits
    }

    #[inline]
    pub(crate) fn max_fingerprint(&self) -> u32 {
        u32::MAX >> (32 - self.bits)
    }

    pub(crate) fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.bytes.len() - PADDING]
    }

    pub(crate) fn copy_from(&mut self, table: &[u8]) {
        self.bytes[..table.len()].copy_from_slice(table);
    }

    pub(crate) fn get(&self, bucket: usize, slot: usize) -> u32 {
        self.starting_at(bucket, slot) as u32 & self.max_fingerprint()
    }

    pub(crate) fn set(&mut self, bucket: usize, slot: usize, fingerprint: u32) {
        let (byte, shift) = self.position(bucket, slot);
        let others = self.word(byte) & !(u64::from(self.max_fingerprint()) << shift);
        let word = others | u64::from(fingerprint) << shift;
        self.bytes[byte..byte + 8].copy_from_slice(&word.to_le_bytes());
    }

    /// The first slot of `bucket` that holds `fingerprint`.
    pub(crate) fn find(&self, bucket: usize, fingerprint: u32) -> Option<usize> {
        (0..SLOTS).find(|&slot| self.get(bucket, slot) == fingerprint)
    }

    /// Whether either bucket holds `fingerprint`.
    #[inline]
    pub(crate) fn either_holds(&self, [first, second]: [usize; 2], fingerprint: u32) -> bool {
        if self.lowest == 0 {
            return self.find(first, fingerprint).or(self.find(second, fingerprint)).is_some();
        }
        // All eight slots are compared with no branch: a slot that matches becomes zero, and only
        // zero gains its top bit when one is subtracted.
        let wanted = self.lowest * u64::from(fingerprint);
        let matches = |bucket| {
            let difference = self.starting_at(bucket, 0) ^ wanted;
            difference.wrapping_sub(self.lowest) & !difference
        };
        (matches(first) | matches(second)) & self.highest != 0
    }

    /// The table's bits from a slot onwards.
    #[inline]
    fn starting_at(&self, bucket: usize, slot: usize) -> u64 {
        let (byte, shift) = self.position(bucket, slot);
        self.word(byte) >> shift
    }

    #[inline]
    fn position(&self, bucket: usize, slot: usize) -> (usize, u64) {
        let bit = (bucket as u64 * SLOTS as u64 + slot as u64) * u64::from(self.bits);
        ((bit / 8) as usize, bit % 8)
    }

    #[inline]
    fn word(&self, byte: usize) -> u64 {
        u64::from_le(bytemuck::pod_read_unaligned(&self.bytes[byte..byte + 8]))
    }
}
