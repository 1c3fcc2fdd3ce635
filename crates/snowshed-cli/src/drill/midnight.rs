//! Which rate is right, around the instant at which it changes.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};

use super::sandbox::{NEW_RATE, OLD_RATE};

/// The instant at which the rate changes, by the store's clock.
#[derive(Clone, Copy)]
pub struct Midnight {
    pub instant: Timestamp,
    /// The least and the most by which that clock is ahead of this machine's.
    pub lead: [SignedDuration; 2],
}

impl Midnight {
    pub fn earliest_now(&self) -> Timestamp {
        Timestamp::now() + self.lead[0]
    }

    /// Zero once it has passed.
    pub fn time_left(&self) -> Duration {
        self.earliest_now().duration_until(self.instant).try_into().unwrap_or_default()
    }

    /// A read that spans the instant may give either rate.
    pub fn allows(&self, rate: u64, started: Timestamp, ended: Timestamp) -> bool {
        (rate == OLD_RATE && started + self.lead[0] < self.instant)
            || (rate == NEW_RATE && ended + self.lead[1] >= self.instant)
    }
}
