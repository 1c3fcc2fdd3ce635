//! A stamp is what a value was loaded under: the epoch, the generation, the period, the cache's
//! version and its origin's identity. Only values with the current stamp are served, so a change in
//! any of these hides every older value in both tiers, in constant time.

use jiff::Timestamp;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::local::StampId;

#[derive(Clone, Copy)]
pub(crate) struct Stamp {
    /// Stands for it in the shared tier, so it is the same on every node.
    pub hash: u64,
    /// Stands for it in this node's local tier. `None` if its period is over.
    pub id: Option<StampId>,
    /// The origin's identity in it, which may be only a guess.
    pub origin: u64,
    pub epoch: u64,
}

/// What a cache's current stamp is made of.
pub(crate) struct Stamps {
    pub epoch: u64,
    /// Changes with each cutover on demand.
    pub generation: u64,
    /// While a followed cache gets no heartbeats, the record after which values must have been loaded.
    pub window: Option<u64>,
    version: u64,
    /// The origin's identity.
    pub origin: u64,
    /// The period's start; the Unix epoch if there is no schedule.
    pub period: Timestamp,
    pub next_period: Option<Timestamp>,
    /// The current period's. The next one's is one more.
    pub id: StampId,
}

impl Stamps {
    pub fn new(version: &str, origin: u64) -> Self {
        let (version, period) = (xxh3_64(version.as_bytes()), Timestamp::UNIX_EPOCH);
        Self {
            epoch: 0,
            generation: 0,
            window: None,
            version,
            origin,
            period,
            next_period: None,
            id: 0,
        }
    }

    pub fn of(&self, period: Timestamp) -> Stamp {
        let Self { epoch, generation, version, origin, .. } = *self;
        let parts = [epoch, generation, period.as_second() as u64, version, origin];
        let bytes = parts.map(u64::to_le_bytes);
        let hash = xxh3_64_with_seed(bytes.as_flattened(), self.window.unwrap_or_default());
        Stamp { hash, id: self.id_of(period), origin, epoch }
    }

    /// `None` unless the period is the current one or the next.
    pub fn id_of(&self, period: Timestamp) -> Option<StampId> {
        if period == self.period {
            Some(self.id)
        } else if Some(period) == self.next_period {
            Some(self.id.wrapping_add(1))
        } else {
            None
        }
    }
}

#[cfg(test)]
#[test]
fn stamps_stay_the_same_between_releases() {
    let stamps = Stamps { epoch: 1, generation: 2, ..Stamps::new("v", 4) };
    assert_eq!(stamps.of(Timestamp::from_second(3).unwrap()).hash, 0x08e1f22c35ed058f);
}
