//! How long values and absences live, and from when a hit asks for a refresh.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;

use crate::base::{Random, Rate, Time, micros};
use crate::local::{EntryState, LifeSteps};
use crate::store::FAILURE_LIFE;

/// The absences of one cache that a node adds to the shared tier in each `absent_ttl`.
const SHARED_ABSENCES: u64 = 20_000;
/// The same for failures, in each [`FAILURE_LIFE`].
const SHARED_FAILURES: u64 = 20_000;
/// How long a period's values outlive it, for the waiters of a load that straddles its end.
const PERIOD_GRACE: u64 = 1_000_000;

#[derive(Clone, Copy)]
pub(crate) struct Lifetimes {
    pub ttl: Duration,
    pub jitter: f64,
    pub absent_ttl: Duration,
    pub stale_for: Option<Duration>,
}

impl Lifetimes {
    /// The longest that a value lives, or an absence.
    pub fn of(&self, absence: bool) -> Duration {
        if absence { self.absent_ttl } else { self.ttl }
    }
}

pub(crate) struct Expiry {
    /// The end of a value's life, and of an absence's, in which a hit asks for a refresh.
    windows: [AtomicU64; 2],
    pub lifetimes: Lifetimes,
    /// The slowest of the recent loads.
    load_time: AtomicU64,
    absences_due: Mutex<Time>,
    failures_due: Mutex<Time>,
}

impl Expiry {
    pub fn new(lifetimes: Lifetimes) -> Self {
        let (windows, load_time, absences_due, failures_due) = Default::default();
        let expiry = Self { windows, lifetimes, load_time, absences_due, failures_due };
        expiry.note_load(0);
        expiry
    }

    /// The end of a life in which a hit asks for a refresh, in microseconds.
    #[inline]
    pub fn refresh_window(&self, absence: bool) -> u64 {
        self.windows[usize::from(absence)].load(Relaxed)
    }

    /// The life that a shared entry must have left to spare a refresh its load. It is more than the
    /// window, or the next hit would ask again.
    pub fn fresh_for(&self, absence: bool) -> Duration {
        Duration::from_micros(self.refresh_window(absence) / 4 * 5)
    }

    /// How long the slowest of the recent loads took.
    pub fn load_time(&self) -> Duration {
        Duration::from_micros(self.load_time.load(Relaxed))
    }

    /// The window is a fifth of the shortest life, and up to half of it if loads are slow.
    pub fn note_load(&self, took: u64) {
        let load_time = took.max(self.load_time.load(Relaxed) / 16 * 15);
        self.load_time.store(load_time, Relaxed);
        for (window, ttl) in
            self.windows.iter().zip([self.lifetimes.ttl, self.lifetimes.absent_ttl])
        {
            let shortest = (micros(ttl) as f64 * (1.0 - self.lifetimes.jitter)) as u64;
            let wanted = (2 * load_time + 100_000).clamp(shortest / 5, shortest / 2);
            // Every hit reads it.
            if window.load(Relaxed) != wanted {
                window.store(wanted, Relaxed);
            }
        }
    }

    /// The life of what was loaded `now`, and whether a fixed instant ends it.
    pub fn life(
        &self,
        is_row: bool,
        now: Time,
        valid_until: Option<Time>,
        period_end: Option<Time>,
        random: &Random,
    ) -> (Duration, bool) {
        let ttl = micros(self.lifetimes.of(!is_row));
        let life = LifeSteps::at_least(1.0 - self.lifetimes.jitter * random.fraction()).micros(ttl);
        let period_end = period_end.map(|end| end.max(now) + PERIOD_GRACE);
        let left =
            valid_until.into_iter().chain(period_end).min().map(|end| end.saturating_sub(now));
        // A row that ends while it could still be served stale must not be.
        let served_for = life + self.lifetimes.stale_for.map_or(0, micros);
        let fixed_end = left.is_some_and(|left| left <= life)
            || valid_until.is_some_and(|end| end < now + served_for);
        (Duration::from_micros(life.min(left.unwrap_or(life))), fixed_end)
    }

    pub fn steps_of(&self, life: u64, absence: bool) -> LifeSteps {
        LifeSteps::nearest(life, micros(self.lifetimes.of(absence)))
    }

    pub fn may_share_absence(&self, now: Time) -> bool {
        let per_second =
            SHARED_ABSENCES as f64 / (micros(self.lifetimes.absent_ttl) as f64 / 1e6).max(1.0);
        Rate::new(per_second, SHARED_ABSENCES).take(&mut self.absences_due.lock(), now, 1) == 1
    }

    pub fn may_share_failure(&self, now: Time) -> bool {
        let per_second = SHARED_FAILURES as f64 / FAILURE_LIFE.as_secs_f64();
        Rate::new(per_second, SHARED_FAILURES).take(&mut self.failures_due.lock(), now, 1) == 1
    }

    /// Whether `stale_for` lets an entry be served when nothing better can be had.
    pub fn may_serve_stale(&self, life: EntryState, now: Time) -> bool {
        let extra = |stale_for| if life.has_fixed_end() { 0 } else { micros(stale_for) };
        self.lifetimes.stale_for.is_some_and(|stale_for| now < life.expires() + extra(stale_for))
    }
}
