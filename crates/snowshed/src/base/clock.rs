//! A node's monotonic clock, and its estimate of the store's clock.

use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

/// Microseconds on one node's monotonic clock.
pub(crate) type Time = u64;

/// The coarse clock trails the real one by a scheduler tick, or by a few when a core is held up.
const COARSE_LAG: Time = 50_000;

/// A span in microseconds, capped at a century so that sums never overflow.
pub(crate) fn micros(span: Duration) -> u64 {
    span.min(Duration::from_secs(100 * 365 * 86_400)).as_micros() as u64
}

#[derive(Clone, Copy)]
pub(crate) struct Clock {
    start: Instant,
    start_time: Time,
    /// Whether the kernel's coarse clock runs in step with this one.
    kernel: bool,
}

impl Clock {
    /// Follows tokio's clock, even when that is paused.
    pub fn tokio() -> Self {
        Self { start: Instant::now(), start_time: 1_000_000, kernel: false }
    }

    /// Follows the kernel, which makes [`Clock::upper_bound`] five times cheaper.
    pub fn kernel() -> Self {
        match kernel::precise() {
            Some(start_time) => Self { start: Instant::now(), start_time, kernel: true },
            None => Self::tokio(),
        }
    }

    pub fn follows_kernel(&self) -> bool {
        self.kernel
    }

    #[inline(never)]
    pub fn now(&self) -> Time {
        self.start_time + micros(self.start.elapsed())
    }

    /// A cheap reading that is never earlier than [`Clock::now`].
    #[inline(always)]
    pub fn upper_bound(&self) -> Time {
        if self.kernel { kernel::coarse() + COARSE_LAG } else { self.now() }
    }

    pub fn sleep_until(&self, time: Time) -> tokio::time::Sleep {
        let after_start = micros(Duration::from_micros(time.saturating_sub(self.start_time)));
        tokio::time::sleep_until(self.start + Duration::from_micros(after_start))
    }
}

#[cfg(target_os = "linux")]
mod kernel {
    use rustix::time::{ClockId, clock_gettime};

    #[inline(always)]
    fn read(clock: ClockId) -> u64 {
        let time = clock_gettime(clock);
        time.tv_sec as u64 * 1_000_000 + u64::from(time.tv_nsec as u32 / 1000)
    }

    pub fn precise() -> Option<u64> {
        Some(read(ClockId::Monotonic))
    }

    #[inline(always)]
    pub fn coarse() -> u64 {
        read(ClockId::MonotonicCoarse)
    }
}

#[cfg(not(target_os = "linux"))]
mod kernel {
    pub fn precise() -> Option<u64> {
        None
    }

    pub fn coarse() -> u64 {
        unreachable!("only a clock that follows the kernel reads this")
    }
}

/// How far the store's clock is from this node's, and how wrong that may be.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Offset {
    ahead: i64,
    error: u64,
    measured: Time,
}

impl Offset {
    /// Two clocks part by no more than one part in this many.
    const DRIFT: u64 = 5000;

    /// From one round trip, during which the store's clock read `store_time`.
    pub fn measure(sent: Time, received: Time, store_time: Timestamp) -> Self {
        let middle = sent.midpoint(received);
        let ahead = store_time.as_microsecond() - middle as i64;
        Self { ahead, error: received - middle + 1, measured: received }
    }

    /// The tighter of two measurements; the newer if they disagree, since a clock was then set.
    pub fn refine(self, newer: Self) -> Self {
        let error = self.error_at(newer.measured);
        let agree = self.ahead.abs_diff(newer.ahead) <= error + newer.error;
        if agree && error < newer.error { self } else { newer }
    }

    fn error_at(&self, time: Time) -> u64 {
        self.error + time.saturating_sub(self.measured) / Self::DRIFT
    }

    /// The store's time at `time`, at the earliest.
    pub fn earliest(&self, time: Time) -> Timestamp {
        let micros = time as i64 + self.ahead - self.error_at(time) as i64;
        Timestamp::from_microsecond(micros).unwrap_or(Timestamp::MAX)
    }

    /// The first and last moments at which the store's clock may read `instant`.
    pub fn window(&self, instant: Timestamp) -> Window {
        let time = (instant.as_microsecond() - self.ahead).max(0) as u64;
        let error = self.error_at(time);
        Window { first: time.saturating_sub(error), last: time + error + error / Self::DRIFT + 1 }
    }
}

/// A span of the node's clock.
pub(crate) struct Window {
    pub first: Time,
    pub last: Time,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(micros: i64) -> Timestamp {
        Timestamp::from_microsecond(micros).unwrap()
    }

    #[test]
    fn a_slow_round_trip_does_not_widen_the_window() {
        let fast = Offset::measure(1000, 1200, at(9_001_100));
        let slow = Offset::measure(2000, 50_000, at(9_002_100));
        let Window { first, last } = fast.refine(slow).window(at(9_100_000));
        assert!(first < 100_000 && 100_000 < last && last - first < 300, "{first} to {last}");
    }

    #[test]
    fn a_clock_that_was_set_is_followed_at_once() {
        let fast = Offset::measure(1000, 1200, at(9_001_100));
        let set = Offset::measure(2000, 4000, at(14_003_000));
        assert!(fast.refine(set).earliest(5000) > at(14_000_000));
    }
}
