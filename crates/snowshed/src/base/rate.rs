//! A rate limit whose whole state is one time: when its next event is due.

use super::Time;

#[derive(Clone, Copy)]
pub(crate) struct Rate {
    interval: u64,
    burst: u64,
}

impl Rate {
    pub fn new(per_second: f64, burst: u64) -> Self {
        Self { interval: (1e6 / per_second).ceil() as u64, burst: burst.max(1) }
    }

    /// An origin's limit. The burst is a twentieth of a second's worth.
    pub fn smooth(per_second: f64) -> Self {
        Self::new(per_second, (per_second / 20.0) as u64)
    }

    pub fn interval(&self) -> u64 {
        self.interval
    }

    pub fn burst(&self) -> u64 {
        self.burst
    }

    /// How many events may happen now.
    pub fn available(&self, due: Time, now: Time) -> u64 {
        self.burst.saturating_sub(due.saturating_sub(now).div_ceil(self.interval))
    }

    /// The first time at which an event may happen.
    pub fn next(&self, due: Time) -> Time {
        due.saturating_sub((self.burst - 1) * self.interval)
    }

    /// Takes up to `wanted` events, and returns how many.
    pub fn take(&self, due: &mut Time, now: Time, wanted: u64) -> u64 {
        let taken = wanted.min(self.available(*due, now));
        *due = now.max(*due) + taken * self.interval;
        taken
    }
}
