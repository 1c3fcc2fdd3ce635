//! The scenes: what each caches, what is asked and when, and what the right answer is.

use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;
use snowshed::BoxError;

use super::measure::count;
use super::meter::Cost;
use super::repricing::REPRICED_ONE_IN;
use super::sandbox::{ID_STEP, PRODUCTS, ids};
use super::workload::Workload;

/// The missing ids that a flood asks for again and again.
const DELETED: u64 = 100;
const LONG_TTL: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, PartialEq)]
pub enum Scene {
    HotKey,
    FrontPage,
    Penetration,
    MassExpiry,
    Midnight,
    OutsideWrite,
}

pub struct Request {
    /// When it is due, from the start of the load.
    pub due: Duration,
    pub id: u64,
}

/// A scene at a given size.
#[derive(Clone, Copy)]
pub struct Plan {
    pub scene: Scene,
    pub load: Workload,
    pub length: Duration,
    /// How many rows, from the first, are cached before the load starts.
    pub warm: u64,
    pub ttl: Duration,
    pub cost: Cost,
}

impl Scene {
    const ALL: [Self; 6] = [
        Self::HotKey,
        Self::FrontPage,
        Self::Penetration,
        Self::MassExpiry,
        Self::Midnight,
        Self::OutsideWrite,
    ];

    /// A name that is refused is not repeated, since it may be a URL with a password.
    pub fn named(names: &[String]) -> Result<Vec<Self>, BoxError> {
        let is = |scene: &Self, name: &String| {
            [scene.name(), scene.disaster()].contains(&&*name.trim().to_lowercase())
        };
        if !names.iter().all(|name| Self::ALL.iter().any(|scene| is(scene, name))) {
            let scenes = Self::ALL.map(Self::name).join(", ");
            let hint = "a URL goes after --redis or --database";
            return Err(format!(
                "NAME must be one of breakdown, avalanche, staleness, {scenes}; {hint}"
            )
            .into());
        }
        let wanted = |scene: &Self| names.is_empty() || names.iter().any(|name| is(scene, name));
        Ok(Self::ALL.into_iter().filter(wanted).collect())
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::HotKey => "hot-key",
            Self::FrontPage => "front-page",
            Self::Penetration => "penetration",
            Self::MassExpiry => "mass-expiry",
            Self::Midnight => "midnight",
            Self::OutsideWrite => "outside-write",
        }
    }

    pub fn disaster(self) -> &'static str {
        match self {
            Self::HotKey | Self::FrontPage => "breakdown",
            Self::Penetration => "penetration",
            Self::MassExpiry | Self::Midnight => "avalanche",
            Self::OutsideWrite => "staleness",
        }
    }

    pub fn title(self) -> &'static str {
        match self {
            Self::HotKey => "Breakdown: one hot key expires",
            Self::FrontPage => "Breakdown: a page of hot keys expires",
            Self::Penetration => "Penetration: ids that don't exist",
            Self::MassExpiry => "Avalanche: everything expires at once",
            Self::Midnight => "Avalanche: the rate changes at midnight",
            Self::OutsideWrite => "Staleness: another program writes",
        }
    }

    pub fn plan(self, load: Workload) -> Plan {
        let length = Duration::from_secs(load.seconds.into());
        let (many, usual) =
            (u64::from(load.rate / 2), Duration::from_millis(load.query_cost.into()));
        let (warm, ttl, cost) = match self {
            Self::HotKey => (1, length / 2, usual * 5),
            Self::FrontPage => (50, length / 2, usual * 5),
            Self::Penetration => (many / 2, LONG_TTL, usual),
            Self::MassExpiry => (many, length * 3 / 5, usual),
            Self::Midnight => (many, length * 2, usual),
            Self::OutsideWrite => (many / 2, LONG_TTL, usual),
        };
        Plan { scene: self, load, length, warm, ttl, cost: Cost::new(cost) }
    }
}

impl Plan {
    pub fn flood(&self) -> Range<Duration> {
        self.length / 3..self.length * 2 / 3
    }

    /// When the prices change.
    pub fn write_due(&self) -> Duration {
        self.length / 3
    }

    /// How long an old price may be served after that: snowshed's `max_lag`, compressed like the rest.
    pub fn max_lag(&self) -> Duration {
        self.length / 6
    }

    /// Exactly `rate` times `seconds` requests, at random times. The seed decides them all.
    pub fn requests(&self) -> Vec<Request> {
        let mut random = Rng::with_seed(self.load.seed);
        let mut request = |_| {
            let due = self.length.mul_f64(random.f64());
            Request { due, id: self.pick(due, &mut random) }
        };
        let mut requests: Vec<_> =
            (0..self.load.rate * self.load.seconds).map(&mut request).collect();
        requests.sort_by_key(|request| request.due);
        requests
    }

    pub fn warm_ids(&self) -> Vec<u64> {
        ids(self.warm).collect()
    }

    fn pick(&self, due: Duration, random: &mut Rng) -> u64 {
        let (flooded, percentile) = (self.flood().contains(&due), random.u8(..100));
        // How many real ids to choose from, and how far past the chosen one to ask.
        let (rows, offset) = match (self.scene, percentile) {
            (Scene::Penetration, 0) => (PRODUCTS, 0),
            (Scene::Penetration, 1..=30) if flooded => (DELETED, 1),
            (Scene::Penetration, 31..=60) if flooded => (PRODUCTS, random.u64(1..ID_STEP)),
            _ => (self.warm, 0),
        };
        random.u64(1..=rows) * ID_STEP + offset
    }

    pub fn story(&self) -> String {
        let (keys, ttl) = (count(self.warm as f64), self.ttl.as_secs_f64());
        match self.scene {
            Scene::HotKey => format!(
                "Every request asks for one key, which lives {ttl} s and has a slow query. One query \
                 for each reload is the least possible, and a lock achieves that too; what is left \
                 to differ is who waits for it."
            ),
            Scene::FrontPage => format!(
                "The requests are spread over {keys} hot keys with a slow query. They were cached \
                 together and live {ttl} s."
            ),
            Scene::Penetration => format!(
                "For the middle third of the run, 60% of the requests ask for rows that don't exist: \
                 half for {DELETED} deleted ids, half for random ids among the real ones. The rest \
                 ask for {keys} cached rows, and 1% for any real row."
            ),
            Scene::MassExpiry => format!(
                "{keys} keys were cached together, as after a deploy, and live {ttl} s. The requests \
                 are spread evenly over them."
            ),
            Scene::Midnight => format!(
                "The rate of {keys} accounts goes from 2% to 3% at one instant. Plain cache-aside has \
                 the day in its keys, so it is never stale but misses everything at once. The \
                 textbook spreads the expiry after midnight, and serves the old rate meanwhile."
            ),
            Scene::OutsideWrite => format!(
                "{keys} products are cached for {ttl} s. Another program raises one price in \
                 {REPRICED_ONE_IN} with a plain UPDATE, and tells no cache. The baselines can't know, so \
                 they spare the database and serve the old prices. snowshed follows the database, and \
                 loads again what has changed; on SQLite, which doesn't say what that is, every key. An \
                 old price counts as stale from {:.2} s after the commit.",
                self.max_lag().as_secs_f64()
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seed_always_gives_the_same_requests() {
        let requests = |seed| -> Vec<_> {
            let plan =
                Scene::Penetration.plan(Workload { rate: 100, seconds: 3, query_cost: 0, seed });
            plan.requests().iter().map(|request| (request.due, request.id)).collect()
        };
        assert_eq!(requests(1).len(), 300);
        assert_eq!(requests(1), requests(1));
        assert_ne!(requests(1), requests(2));
    }
}
