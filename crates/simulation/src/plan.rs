//! A run's settings. Each run has only some kinds of fault and call, so that rare ones meet each other often.

use std::time::Duration;

use snowshed::{FilterKind, Timestamp};

use crate::dice::Dice;
use crate::faults::Fault;

/// The time between scheduled cutovers, and its cron line.
pub const PERIOD: Duration = Duration::from_secs(2);
pub const SCHEDULE: &str = "*/2 * * * * *";
pub const HOLD: Duration = Duration::from_millis(200);

/// How the origin keeps its side of a scheduled cutover.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Schedule {
    AsOf,
    Ready,
    Hold,
}

#[derive(Clone, Debug)]
pub struct Plan {
    pub nodes: u64,
    pub keys: u64,
    pub liveness: Duration,
    pub memory: usize,
    pub ttl: Duration,
    pub batch_size: usize,
    pub max_concurrency: usize,
    /// Whether a second cache shares the origin, and is stuck.
    pub has_stuck_cache: bool,
    /// Whether nodes differ in their key rules, and in which caches they have.
    pub has_mixed_configs: bool,
    /// Set if the application announces no write, and the nodes follow the origin instead.
    pub max_lag: Option<Duration>,
    /// Whether rows have tags, and a second cache has pages that are built from them.
    pub has_tags: bool,
    /// Whether that cache has no loader.
    pub pages_are_claimed: bool,
    /// Whether nodes and the store keep only the last few marks.
    pub is_forgetful: bool,
    pub queue_wait: Duration,
    pub timeout: Duration,
    pub max_wait: Option<Duration>,
    pub schedule: Option<Schedule>,
    pub filter: Option<FilterKind>,
    pub rebuild: Duration,
    /// The store's clock when the run begins: years away from the machine's.
    pub store_start: Timestamp,
    /// How long the calls and faults go on.
    pub storm: Duration,
    pub faults: Vec<Fault>,
    /// The longest that a message takes on a healthy link.
    pub latency: Duration,
    pub load_time: Duration,
    /// The shares of loads that fail or hang, of calls that change a row, and of calls that are neither reads nor
    /// changes.
    pub bad_loads: f64,
    pub changes: f64,
    pub chores: f64,
    /// The share of polls that are put off.
    pub unfairness: f64,
}

impl Plan {
    pub fn new(dice: &Dice) -> Self {
        let millis = |choices: &[u64]| Duration::from_millis(dice.pick(choices));
        let liveness = millis(&[500, 500, 500, 500, 1000, 1000, 1000, 3000]);
        let kinds = [(); 3].map(|()| dice.pick(Fault::ALL));
        let count = dice.pick(&[0, 1, 2, 3, 4, 6, 8, 12]);
        let schedules = [Schedule::AsOf, Schedule::Ready, Schedule::Hold];
        let schedule = dice.chance(0.3).then(|| dice.pick(&schedules));
        let filters = [FilterKind::Bloom, FilterKind::Counting, FilterKind::Cuckoo];
        let year = dice.pick(&[1_000_000_000_000, 4_000_000_000_000]);
        let max_lag = dice.chance(0.2).then(|| liveness * dice.pick(&[1, 2, 4]) / 2);
        let has_tags = max_lag.is_none() && dice.chance(0.45);
        Self {
            nodes: dice.number(2..=4),
            keys: dice.pick(&[1, 2, 4, 8, 16]),
            liveness,
            memory: dice.pick(&[if has_tags { 4000 } else { 1000 }, 1 << 20, 1 << 20]),
            ttl: millis(&[600, 2000, 60_000, 60_000]),
            batch_size: dice.pick(&[1, 1, 3, 1000]),
            max_concurrency: dice.pick(&[1, 2, 4, 16]),
            has_stuck_cache: dice.chance(0.2),
            has_mixed_configs: dice.chance(0.3),
            max_lag,
            has_tags,
            pages_are_claimed: dice.chance(0.4),
            is_forgetful: dice.chance(0.4),
            queue_wait: millis(&[100, 500, 2000]),
            timeout: 2 * liveness,
            max_wait: dice.chance(0.1).then(|| millis(&[20, 500])),
            schedule,
            filter: dice.chance(0.35).then(|| dice.pick(&filters)),
            rebuild: millis(&[1000, 3_600_000]),
            store_start: Timestamp::UNIX_EPOCH + Duration::from_millis(year) + dice.up_to(PERIOD),
            storm: (3 * liveness).max(schedule.map_or(Duration::ZERO, |_| PERIOD + PERIOD / 2)),
            faults: (0..count).map(|_| dice.pick(&kinds)).collect(),
            latency: millis(&[0, 2, 5, 20]),
            load_time: dice.pick(&[Duration::ZERO, liveness / 50, liveness / 5, liveness * 3 / 2]),
            bad_loads: dice.pick(&[0.0, 0.0, 0.05, 0.5]),
            changes: dice.pick(&[0.0, 0.05, 0.2, 0.2, 0.4]),
            chores: dice.pick(&[0.0, 0.0, 0.03, 0.15]),
            unfairness: dice.pick(&[0.0, 0.05, 0.3]),
        }
    }

    /// The period at a time of the store's clock.
    pub fn period_at(&self, time: Timestamp) -> u64 {
        self.schedule.map_or(0, |_| time.as_second() as u64 / PERIOD.as_secs())
    }

    /// No entry is loaded again sooner than this, unless it is lost.
    pub fn time_to_refresh(&self) -> Duration {
        self.schedule.map_or(self.ttl, |_| self.ttl.min(PERIOD)) / 4
    }
}
