//! Counts of how long something took, in buckets.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// Upper bounds, in seconds.
const BUCKETS: [f64; 12] =
    [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 2.5, 10.0];

#[derive(Default)]
pub struct Histogram {
    /// One for each of [`BUCKETS`], and one for all that is slower.
    counts: [AtomicU64; BUCKETS.len() + 1],
    microseconds: AtomicU64,
}

impl Histogram {
    pub fn record(&self, time: Duration, times: usize) {
        let bucket = BUCKETS.partition_point(|&bound| bound < time.as_secs_f64());
        self.counts[bucket].fetch_add(times as u64, Relaxed);
        self.microseconds.fetch_add(time.as_micros() as u64 * times as u64, Relaxed);
    }

    /// Each bucket's upper bound in seconds, with the count of all times up to that bound.
    pub fn buckets(&self) -> impl Iterator<Item = (f64, u64)> {
        let bounds = BUCKETS.into_iter().chain([f64::INFINITY]);
        bounds.zip(&self.counts).scan(0, |total, (bound, count)| {
            *total += count.load(Relaxed);
            Some((bound, *total))
        })
    }

    pub fn total_seconds(&self) -> f64 {
        self.microseconds.load(Relaxed) as f64 / 1e6
    }
}
