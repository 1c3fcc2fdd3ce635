//! A node's only source of chance, so that a seeded node repeats itself exactly.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use xxhash_rust::xxh3::xxh3_64_with_seed;

/// A number that no other call or process is likely to get.
pub(crate) fn seed() -> u64 {
    RandomState::new().hash_one((std::process::id(), std::time::SystemTime::now()))
}

pub(crate) struct Random {
    seed: u64,
    count: AtomicU64,
}

impl Random {
    pub fn new(seed: u64) -> Self {
        Self { seed, count: AtomicU64::new(0) }
    }

    /// Never zero.
    pub fn next(&self) -> u64 {
        xxh3_64_with_seed(&self.count.fetch_add(1, Relaxed).to_le_bytes(), self.seed).max(1)
    }

    /// From 0 up to 1.
    pub fn fraction(&self) -> f64 {
        (self.next() >> 11) as f64 / (1u64 << 53) as f64
    }
}
