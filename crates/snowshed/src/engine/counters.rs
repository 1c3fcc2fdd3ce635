//! Counts where a cache's reads were answered, and samples them to find the hot keys.
//! Each thread writes its own stripe, so counting hits doesn't stop them scaling.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::answer::{Outcome, Source};
use super::hot_keys::{HotKeys, Sampler};
use crate::base::{Clock, Error, KeyBuf, KeyBytes, Time};
use crate::local::AnyLocalTier;

/// How long a failed load is reported.
const ERROR_LIFE: Time = 60_000_000;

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
struct Stripe {
    reads: [AtomicU64; 9],
    sampler: Sampler,
}

pub(crate) struct Counters {
    clock: Clock,
    /// Each is written only by the thread with its number, which then needs no atomic addition.
    owned: Box<[Stripe]>,
    shared: Stripe,
    hot_keys: HotKeys,
    last_error: Mutex<Option<(Time, Error)>>,
}

impl Counters {
    pub fn new(clock: Clock) -> Self {
        static STRIPES: LazyLock<usize> =
            LazyLock::new(|| 16 + 3 * std::thread::available_parallelism().map_or(1, usize::from));
        let owned = (0..*STRIPES).map(|_| Stripe::default()).collect();
        let (shared, last_error) = Default::default();
        Self { clock, owned, shared, hot_keys: HotKeys::new(), last_error }
    }

    pub(super) fn count_outcome(&self, outcome: &Outcome, key: &KeyBuf, local: &dyn AnyLocalTier) {
        // The key's claim is counted instead.
        if matches!(outcome, Err(Error::NotCached)) {
            return;
        }
        self.shared.reads[ReadEnd::of(outcome).index()].fetch_add(1, Relaxed);
        if self.shared.sampler.is_due() {
            self.sample_with_name(&self.shared, local.hash_of(key), key.bytes());
        }
    }

    /// `thread` is a small number that no other living thread has.
    #[inline(always)]
    fn count_on(&self, thread: usize, source: Source) -> &Stripe {
        let index = ReadEnd::Answered(source).index();
        let Some(stripe) = self.owned.get(thread) else {
            self.shared.reads[index].fetch_add(1, Relaxed);
            return &self.shared;
        };
        stripe.reads[index].store(stripe.reads[index].load(Relaxed) + 1, Relaxed);
        stripe
    }

    #[inline(always)]
    pub fn count_hit(&self, thread: usize, hash: u64) {
        let stripe = self.count_on(thread, Source::Local);
        if stripe.sampler.is_due() {
            self.sample(stripe, hash);
        }
    }

    /// Counts a key that the filter turned away. `hash` is called only if the read is sampled.
    #[inline(always)]
    pub fn count_filtered(&self, thread: usize, key: KeyBytes<'_>, hash: impl FnOnce() -> u64) {
        let stripe = self.count_on(thread, Source::Filter);
        if stripe.sampler.is_due() {
            self.sample_with_name(stripe, hash(), key);
        }
    }

    /// What breaks the rule is no key, and so is never a hot one.
    #[inline(always)]
    pub fn count_broken_rule(&self, thread: usize) {
        self.count_on(thread, Source::KeyRule);
    }

    #[cold]
    #[inline(never)]
    fn sample(&self, stripe: &Stripe, hash: u64) {
        self.hot_keys.add(&stripe.sampler, hash, self.clock.upper_bound());
    }

    #[cold]
    #[inline(never)]
    fn sample_with_name(&self, stripe: &Stripe, hash: u64, key: KeyBytes<'_>) {
        self.hot_keys.name(hash, key);
        self.sample(stripe, hash);
    }

    /// The keys that were read lately, each with its share of the reads, the hottest first.
    pub fn hottest(&self, local: &dyn AnyLocalTier) -> impl Iterator<Item = (KeyBuf, f64)> {
        self.hot_keys.shares(self.clock.upper_bound()).into_iter().filter_map(|(hash, share)| {
            Some((local.key_of(hash).or_else(|| self.hot_keys.key_of(hash))?, share))
        })
    }

    /// Notes the errors with which flights have ended.
    pub(super) fn note_errors<'a>(&self, mut errors: impl Iterator<Item = &'a Error>) {
        if let Some(error) = errors.find(|error| !matches!(error, Error::NotCached)) {
            *self.last_error.lock() = Some((self.clock.now(), error.clone()));
        }
    }

    /// The latest of those, unless it is old.
    pub fn recent_error(&self) -> Option<Error> {
        let (time, error) = self.last_error.lock().clone()?;
        (self.clock.now() < time + ERROR_LIFE).then_some(error)
    }

    pub fn reads(&self) -> Reads {
        let total = |read: ReadEnd| {
            self.owned
                .iter()
                .chain([&self.shared])
                .map(|stripe| stripe.reads[read.index()].load(Relaxed))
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
