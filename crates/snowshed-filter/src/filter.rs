//! One type for a filter whose kind is chosen at run time.

use crate::snapshot::Snapshot;
use crate::{Bloom, CountingBloom, Cuckoo, Error, KeyHash, Kind};

/// A filter of any [`Kind`].
#[derive(Clone, PartialEq, Eq, Debug)]
pub enum Filter {
    /// A Bloom filter.
    Bloom(Bloom),
    /// A counting Bloom filter.
    Counting(CountingBloom),
    /// A cuckoo filter.
    Cuckoo(Cuckoo),
}

/// Makes the same call on whichever filter is inside.
macro_rules! forward {
    ($filter:ident.$method:ident($($argument:expr),*)) => {
        match $filter {
            Filter::Bloom(inner) => inner.$method($($argument),*),
            Filter::Counting(inner) => inner.$method($($argument),*),
            Filter::Cuckoo(inner) => inner.$method($($argument),*),
        }
    };
}

impl Filter {
    /// A filter sized for `hashes` that holds them all. They should be distinct, and build fastest
    /// when sorted.
    pub fn build(kind: Kind, hashes: &[KeyHash], false_positive_rate: f64) -> Result<Self, Error> {
        match kind {
            Kind::Bloom => Bloom::build(hashes, false_positive_rate).map(Self::Bloom),
            Kind::Counting => CountingBloom::build(hashes, false_positive_rate).map(Self::Counting),
            Kind::Cuckoo => Cuckoo::build(hashes, false_positive_rate).map(Self::Cuckoo),
        }
    }

    /// True for every member, and for other keys at the false-positive rate.
    #[inline]
    pub fn contains(&self, hash: KeyHash) -> bool {
        forward!(self.contains(hash))
    }

    /// [`contains`](Self::contains) for each hash, in order.
    pub fn contains_many(&self, hashes: &[KeyHash]) -> Vec<bool> {
        forward!(self.contains_many(hashes))
    }

    /// Takes out a key. Returns false if the filter doesn't contain it, or is a Bloom filter.
    ///
    /// Remove only members, once each. Removing a false positive would hide real members.
    pub fn remove(&mut self, hash: KeyHash) -> bool {
        match self {
            Self::Bloom(_) => false,
            Self::Counting(inner) => inner.remove(hash),
            Self::Cuckoo(inner) => inner.remove(hash),
        }
    }

    /// Which kind of filter this is.
    pub fn kind(&self) -> Kind {
        match self {
            Self::Bloom(_) => Kind::Bloom,
            Self::Counting(_) => Kind::Counting,
            Self::Cuckoo(_) => Kind::Cuckoo,
        }
    }

    /// The memory that the table takes. Its snapshot is 24 bytes longer.
    pub fn size_in_bytes(&self) -> usize {
        forward!(self.size_in_bytes())
    }

    /// The filter as a [snapshot](crate#snapshot-format).
    pub fn to_bytes(&self) -> Vec<u8> {
        forward!(self.to_bytes())
    }

    /// Reads a snapshot of any kind. Damaged bytes give an error, never a panic, and the table that
    /// is allocated is no larger than `bytes`.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Error> {
        let snapshot = Snapshot::open(bytes)?;
        match snapshot.header.kind {
            Kind::Bloom => Bloom::read(&snapshot, 1).map(Self::Bloom),
            Kind::Counting => CountingBloom::read(&snapshot).map(Self::Counting),
            Kind::Cuckoo => Cuckoo::read(&snapshot).map(Self::Cuckoo),
        }
    }
}
