//! Tells whether settings are the same as at the last reading, without keeping their secrets.

use std::hash::Hash;

use xxhash_rust::xxh3::Xxh3;

/// Settings have the same digest whatever their order, quotes, comments and lines.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Digest(u128);

impl Digest {
    pub fn of(parts: impl Hash) -> Self {
        let mut hasher = Xxh3::new();
        parts.hash(&mut hasher);
        Self(hasher.digest128())
    }

    pub fn of_set(parts: impl IntoIterator<Item = Self>) -> Self {
        let mut parts = Vec::from_iter(parts);
        parts.sort();
        Self::of(parts)
    }
}
