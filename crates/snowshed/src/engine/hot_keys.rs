//! Finds the keys that are read most, from a sample of the last seconds' reads. Every read is sampled
//! while they are few, and fewer as they come faster, so a busy hit pays only for a countdown.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_64;

use crate::base::{KeyBuf, KeyBytes, Time};

/// How long a sample counts.
const WINDOW: Time = 10_000_000;
const SAMPLES: usize = 512;
/// How many keys' names are kept for the samples of reads that were not hits.
const NAMES: usize = 128;
/// The mean gap between samples grows by one read for this many samples.
const SAMPLES_PER_STEP: u64 = 16;
const MAX_MEAN_GAP: u64 = 127;
/// Each pause of this length halves it.
const PAUSE: Time = 100_000;

/// Picks the reads of one thread to sample. If threads share it, a race only skews the sample.
#[derive(Default)]
pub(super) struct Sampler {
    /// The reads to skip before the next sample.
    countdown: AtomicU64,
    /// What `countdown` started from.
    skipped: AtomicU64,
    /// The samples taken lately.
    pace: AtomicU64,
    last_sample: AtomicU64,
}

impl Sampler {
    /// Counts a read, and says whether to sample it.
    #[inline(always)]
    pub fn is_due(&self) -> bool {
        let left = self.countdown.load(Relaxed);
        self.countdown.store(left.saturating_sub(1), Relaxed);
        left == 0
    }

    /// Starts a new gap, whose length is random so that no cycle of keys keeps step with it. Returns
    /// how many reads the sample stands for.
    fn restart(&self, now: Time, random: u64) -> u64 {
        let pauses = now.saturating_sub(self.last_sample.swap(now, Relaxed)) / PAUSE;
        let pace = self.pace.load(Relaxed) >> pauses.min(63);
        self.pace.store((pace + 1).min(MAX_MEAN_GAP * SAMPLES_PER_STEP), Relaxed);
        let gap = random % (2 * (pace / SAMPLES_PER_STEP) + 1);
        self.countdown.store(gap, Relaxed);
        1 + self.skipped.swap(gap, Relaxed)
    }
}

#[derive(Default)]
struct Sample {
    hash: AtomicU64,
    /// The reads that it stands for, which is under 256, in the low byte. The rest is its time.
    time_and_weight: AtomicU64,
}

pub(super) struct HotKeys {
    samples: Box<[Sample]>,
    taken: AtomicU64,
    /// The latest last. The local tier has the names of the keys that were hit.
    names: Mutex<VecDeque<(u64, KeyBuf)>>,
}

impl HotKeys {
    pub fn new() -> Self {
        let samples = (0..SAMPLES).map(|_| Sample::default()).collect();
        Self { samples, taken: AtomicU64::new(0), names: Mutex::default() }
    }

    /// It takes no lock and allocates nothing.
    pub fn add(&self, sampler: &Sampler, hash: u64, now: Time) {
        let number = self.taken.fetch_add(1, Relaxed);
        let weight = sampler.restart(now, xxh3_64(&number.to_le_bytes()));
        let sample = &self.samples[number as usize % SAMPLES];
        sample.hash.store(hash, Relaxed);
        sample.time_and_weight.store(now << 8 | weight, Relaxed);
    }

    /// Notes which key has this hash, unless another thread is doing so.
    pub fn name(&self, hash: u64, key: KeyBytes<'_>) {
        let Some(mut names) = self.names.try_lock().filter(|_| !key.is_too_long()) else { return };
        let known = names.iter().position(|(known, _)| *known == hash);
        let name = known.and_then(|at| names.remove(at)).unwrap_or_else(|| (hash, key.into()));
        if names.len() == NAMES {
            names.pop_front();
        }
        names.push_back(name);
    }

    pub fn key_of(&self, hash: u64) -> Option<KeyBuf> {
        self.names.lock().iter().find(|(known, _)| *known == hash).map(|(_, key)| key.clone())
    }

    /// Each sampled hash with its share of the reads, the largest first.
    pub fn shares(&self, now: Time) -> Vec<(u64, f64)> {
        let mut reads = BTreeMap::<u64, u64>::new();
        for sample in &self.samples {
            let packed = sample.time_and_weight.load(Relaxed);
            let (time, weight) = (packed >> 8, packed & 0xff);
            if weight > 0 && now < time + WINDOW {
                *reads.entry(sample.hash.load(Relaxed)).or_default() += weight;
            }
        }
        let total = reads.values().sum::<u64>() as f64;
        let mut shares: Vec<_> =
            reads.into_iter().map(|(hash, reads)| (hash, reads as f64 / total)).collect();
        shares.sort_by(|one, other| other.1.total_cmp(&one.1));
        shares
    }
}
