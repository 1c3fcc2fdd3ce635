//! A node's only source of chance, so that a seeded node repeats itself exactly.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hasher, RandomState};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use foldhash::SharedSeed;
use foldhash::fast::FoldHasher;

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

    /// Never zero. It comes from SipHash, so a number that is shown, such as a node's id, does not
    /// give away the others, such as the seed of a [`SecretHasher`].
    pub fn next(&self) -> u64 {
        let input = (self.seed, self.count.fetch_add(1, Relaxed));
        BuildHasherDefault::<DefaultHasher>::new().hash_one(input).max(1)
    }

    /// From 0 up to 1.
    pub fn fraction(&self) -> f64 {
        (self.next() >> 11) as f64 / (1u64 << 53) as f64
    }
}

/// A fast hasher for keys that callers choose. Both of foldhash's seeds come from the one given here:
/// with its fixed shared seed, anyone can write down keys that collide under every other seed.
#[derive(Clone)]
pub(crate) struct SecretHasher {
    seed: u64,
    shared_seed: SharedSeed,
}

impl SecretHasher {
    pub fn with_seed(seed: u64) -> Self {
        let random = Random::new(seed);
        Self { seed: random.next(), shared_seed: SharedSeed::from_u64(random.next()) }
    }

    /// Starts on one hash. Unlike `build_hasher`, this does not copy the seeds.
    #[inline(always)]
    pub fn start(&self) -> FoldHasher<'_> {
        FoldHasher::with_seed(self.seed, &self.shared_seed)
    }
}

impl BuildHasher for SecretHasher {
    type Hasher = Self;

    fn build_hasher(&self) -> Self {
        self.clone()
    }
}

/// A map's hasher can't borrow its seeds, so it is a copy in which each write replaces `seed`.
impl Hasher for SecretHasher {
    #[inline]
    fn write(&mut self, bytes: &[u8]) {
        let mut hasher = self.start();
        hasher.write(bytes);
        self.seed = hasher.finish();
    }

    #[inline]
    fn write_u64(&mut self, number: u64) {
        let mut hasher = self.start();
        hasher.write_u64(number);
        self.seed = hasher.finish();
    }

    fn finish(&self) -> u64 {
        self.seed
    }
}
