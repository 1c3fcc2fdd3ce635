//! How many keys a call takes. Where each key costs a query, a call gets as many as take a tenth of a
//! second, so that slow keys are spread over the origin's permits and don't add up to its timeout.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::BATCH_SIZE;
use crate::Kind;

const CALL_TIME: Duration = Duration::from_millis(100);

pub(crate) struct Pace(AtomicUsize);

/// Sets the pace when it is dropped, which is also how a call times out.
pub(super) struct CallTimer<'a> {
    pace: &'a Pace,
    keys: usize,
    started: Instant,
}

impl Pace {
    pub(super) fn new(is_simple: bool, kind: Kind) -> Self {
        Self(AtomicUsize::new(match kind {
            _ if is_simple => BATCH_SIZE,
            // Its keys share a round trip.
            Kind::Postgres => 8,
            _ => 1,
        }))
    }

    pub(crate) fn batch_size(&self) -> usize {
        self.0.load(Relaxed)
    }

    /// For keys that share one `IN`, which fewer keys might make no quicker.
    pub(super) fn allow_full_batches(&self) {
        self.0.store(BATCH_SIZE, Relaxed);
    }

    pub(super) fn time(&self, keys: usize) -> CallTimer<'_> {
        CallTimer { pace: self, keys, started: Instant::now() }
    }
}

impl Drop for CallTimer<'_> {
    fn drop(&mut self) {
        let took = self.started.elapsed();
        let fitting = self.keys as f64 * CALL_TIME.div_duration_f64(took);
        // A few keys pay a whole round trip, so a quick call says nothing against a larger size.
        let least = if took < CALL_TIME { self.pace.batch_size() } else { 1 };
        self.pace.0.store((fitting as usize).clamp(least, BATCH_SIZE), Relaxed);
    }
}
