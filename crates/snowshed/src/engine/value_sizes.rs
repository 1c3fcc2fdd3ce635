//! What a node has seen of the sizes of one cache's values, which keeps batches of large ones short.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// After this many values and absences, the largest is taken as the most that the next may have.
const SAMPLE: usize = 1000;

#[derive(Default)]
pub(super) struct ValueSizes {
    mean: AtomicUsize,
    largest: AtomicUsize,
    seen: AtomicUsize,
}

impl ValueSizes {
    /// Of the values that came last.
    pub fn mean(&self) -> usize {
        self.mean.load(Relaxed)
    }

    /// `None` while too few have been seen.
    pub fn largest(&self) -> Option<usize> {
        (self.seen.load(Relaxed) >= SAMPLE).then(|| self.largest.load(Relaxed))
    }

    pub fn note(&self, sizes: impl Iterator<Item = usize>) {
        let add = |(count, sum, largest): (usize, usize, usize), size| {
            (count + 1, sum + size, largest.max(size))
        };
        let (count, sum, largest) = sizes.fold((0, 0, 0), add);
        if let Some(mean) = sum.checked_div(count) {
            self.mean.store(mean, Relaxed);
            self.largest.fetch_max(largest, Relaxed);
            self.seen.fetch_add(count, Relaxed);
        }
    }
}
