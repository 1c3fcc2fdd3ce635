//! A cache's counts. Each thread writes its own stripe, so counting hits doesn't stop them scaling.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use crate::flight::Outcome;
use crate::{Error, Reads, Source};

const STRIPES: usize = 32;
/// One hit in this many leaves its key's hash among the samples.
const SAMPLE_EVERY: u64 = 29;
const SAMPLES: usize = 119;

#[derive(Clone, Copy)]
pub(crate) enum Read {
    Answered(Source),
    Throttled,
    Failed,
}

impl Read {
    pub fn of(outcome: &Outcome) -> Self {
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

#[repr(align(128))]
struct Stripe {
    reads: [AtomicU64; 9],
    samples: [AtomicU64; SAMPLES],
}

impl Default for Stripe {
    fn default() -> Self {
        Self { reads: Default::default(), samples: [const { AtomicU64::new(0) }; SAMPLES] }
    }
}

#[derive(Default)]
pub(crate) struct Counters {
    stripes: Box<[Stripe; STRIPES]>,
    pub keys_loaded: AtomicU64,
    pub origin_calls: AtomicU64,
    pub invalidations: AtomicU64,
}

impl Counters {
    #[inline]
    fn stripe(&self) -> &Stripe {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static THREAD: usize = THREADS.fetch_add(1, Relaxed));
        &self.stripes[THREAD.with(|thread| *thread) % STRIPES]
    }

    #[inline]
    pub fn count(&self, read: Read) {
        self.stripe().reads[read.index()].fetch_add(1, Relaxed);
    }

    #[inline]
    pub fn count_hit(&self, hash: impl FnOnce() -> u64) {
        let stripe = self.stripe();
        let hits = stripe.reads[Read::Answered(Source::Local).index()].fetch_add(1, Relaxed);
        if hits.is_multiple_of(SAMPLE_EVERY) {
            stripe.samples[(hits / SAMPLE_EVERY) as usize % SAMPLES].store(hash(), Relaxed);
        }
    }

    /// The sampled hashes, the most frequent first.
    pub fn hottest(&self) -> Vec<u64> {
        let mut counts = BTreeMap::<u64, usize>::new();
        let samples = self
            .stripes
            .iter()
            .flat_map(|stripe| &stripe.samples)
            .map(|sample| sample.load(Relaxed));
        samples.filter(|&hash| hash != 0).for_each(|hash| *counts.entry(hash).or_default() += 1);
        let mut hashes: Vec<_> = counts.keys().copied().collect();
        hashes.sort_by_key(|hash| std::cmp::Reverse(counts[hash]));
        hashes
    }

    pub fn reads(&self) -> Reads {
        let total = |read: Read| {
            self.stripes.iter().map(|stripe| stripe.reads[read.index()].load(Relaxed)).sum()
        };
        let answered = |source| total(Read::Answered(source));
        Reads {
            local: answered(Source::Local),
            key_rule: answered(Source::KeyRule),
            filter: answered(Source::Filter),
            shared: answered(Source::Shared),
            origin: answered(Source::Origin),
            merged: answered(Source::Merged),
            stale: answered(Source::Stale),
            throttled: total(Read::Throttled),
            failed: total(Read::Failed),
        }
    }
}
