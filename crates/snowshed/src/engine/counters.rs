//! Counts where a cache's reads were answered, and samples its hits to find the hot keys.
//! Each thread writes its own stripe, so counting hits doesn't stop them scaling.

use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use serde::{Deserialize, Serialize};

use super::answer::{Outcome, Source};
use crate::base::Error;

/// One hit in this many leaves its key's hash among the samples. It is prime, so that no cycle of
/// keys keeps step with it.
const SAMPLE_EVERY: u64 = 127;
const SAMPLES: usize = 512;

#[derive(Clone, Copy)]
enum ReadEnd {
    Answered(Source),
    Throttled,
    Failed,
}

impl ReadEnd {
    fn of(outcome: &Outcome) -> Self {
        match outcome {
            Ok((_, source)) => Self::Answered(*source),
            Err(Error::Throttled) => Self::Throttled,
            Err(_) => Self::Failed,
        }
    }

    #[inline]
    fn index(self) -> usize {
        match self {
            Self::Failed => 0,
            Self::Throttled => 1,
            Self::Answered(source) => 2 + source as usize,
        }
    }
}

#[derive(Default)]
#[repr(align(128))]
struct Stripe([AtomicU64; 9]);

pub(crate) struct Counters {
    /// Each is written only by the thread with its number, which then needs no atomic addition.
    owned: Box<[Stripe]>,
    shared: Stripe,
    samples: Box<[AtomicU64; SAMPLES]>,
}

impl Counters {
    pub fn new() -> Self {
        static STRIPES: LazyLock<usize> =
            LazyLock::new(|| 16 + 3 * std::thread::available_parallelism().map_or(1, usize::from));
        let owned = (0..*STRIPES).map(|_| Stripe::default()).collect();
        let samples = Box::new([const { AtomicU64::new(0) }; SAMPLES]);
        Self { owned, shared: Stripe::default(), samples }
    }

    pub(super) fn count_outcome(&self, outcome: &Outcome) {
        // The key's claim is counted instead.
        if !matches!(outcome, Err(Error::NotCached)) {
            self.count(ReadEnd::of(outcome));
        }
    }

    /// Returns the count before.
    fn count(&self, read: ReadEnd) -> u64 {
        self.shared.0[read.index()].fetch_add(1, Relaxed)
    }

    /// `thread` is a small number that no other living thread has.
    #[inline(always)]
    pub fn count_on(&self, thread: usize, source: Source) -> u64 {
        let read = ReadEnd::Answered(source);
        let Some(stripe) = self.owned.get(thread) else { return self.count(read) };
        let before = stripe.0[read.index()].load(Relaxed);
        stripe.0[read.index()].store(before + 1, Relaxed);
        before
    }

    #[inline(always)]
    pub fn count_hit(&self, thread: usize, hash: u64) {
        let hits = self.count_on(thread, Source::Local);
        if hits.is_multiple_of(SAMPLE_EVERY) {
            self.samples[((hits / SAMPLE_EVERY) as usize + 61 * thread) % SAMPLES]
                .store(hash, Relaxed);
        }
    }

    /// The sampled hashes, the most frequent first.
    pub fn hottest(&self) -> Vec<u64> {
        let mut counts = BTreeMap::<u64, usize>::new();
        let samples = self.samples.iter().map(|sample| sample.load(Relaxed));
        samples.filter(|&hash| hash != 0).for_each(|hash| *counts.entry(hash).or_default() += 1);
        let mut hashes: Vec<_> = counts.keys().copied().collect();
        hashes.sort_by_key(|hash| std::cmp::Reverse(counts[hash]));
        hashes
    }

    pub fn reads(&self) -> Reads {
        let total = |read: ReadEnd| {
            self.owned
                .iter()
                .chain([&self.shared])
                .map(|stripe| stripe.0[read.index()].load(Relaxed))
                .sum()
        };
        let answered = |source| total(ReadEnd::Answered(source));
        Reads {
            local: answered(Source::Local),
            key_rule: answered(Source::KeyRule),
            filter: answered(Source::Filter),
            shared: answered(Source::Shared),
            origin: answered(Source::Origin),
            merged: answered(Source::Merged),
            stale: answered(Source::Stale),
            throttled: total(ReadEnd::Throttled),
            failed: total(ReadEnd::Failed),
        }
    }
}

/// Reads of single keys, by how they ended. [`Source`] explains the first seven.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Reads {
    pub local: u64,
    pub key_rule: u64,
    pub filter: u64,
    pub shared: u64,
    pub origin: u64,
    pub merged: u64,
    pub stale: u64,
    /// Refused by a caller's budget of misses.
    pub throttled: u64,
    /// Ended with any other error.
    pub failed: u64,
}

impl Reads {
    /// Each count with its field's name.
    pub fn by_name(&self) -> [(&'static str, u64); 9] {
        [
            ("local", self.local),
            ("key_rule", self.key_rule),
            ("filter", self.filter),
            ("shared", self.shared),
            ("origin", self.origin),
            ("merged", self.merged),
            ("stale", self.stale),
            ("throttled", self.throttled),
            ("failed", self.failed),
        ]
    }
}
