//! A key's hash is the same on every platform and in every build, so filters can be stored.

/// 2^64 divided by the golden ratio. Multiplying by it moves every bit's effect into the top bits.
pub(crate) const GOLDEN: u64 = 0x9E37_79B9_7F4A_7C15;

/// What a filter knows of a key. Hash once, and ask as many filters as you like.
///
/// A hash made some other way than [`KeyHash::of`] must be uniform over all 64 bits. One that isn't
/// loses no member, but raises the false-positive rate.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Debug)]
pub struct KeyHash(pub u64);

impl KeyHash {
    /// The 64-bit XXH3 hash of `bytes`, with no seed.
    #[inline]
    pub fn of(bytes: &[u8]) -> Self {
        Self(xxhash_rust::xxh3::xxh3_64(bytes))
    }
}

/// Maps a hash onto `0..len`, keeping order, so that sorted hashes walk a table from front to back.
#[inline]
pub(crate) fn scale(hash: u64, len: usize) -> usize {
    ((u128::from(hash) * len as u128) >> 64) as usize
}
