//! What a node knows of the caches that other nodes have.

use super::Shed;
use crate::base::Error;

/// The caches that the nodes of a fleet have, or have had since Redis last lost its data. Get it from
/// [`Shed::fleet_caches`]. It may be a moment behind, but each invalidation that succeeds brings it up to
/// date.
pub struct FleetCaches<'a>(pub(super) &'a Shed);

impl FleetCaches<'_> {
    /// Whether a node has a cache of this name.
    pub fn has(&self, cache: &str) -> bool {
        self.0.node().fleet.catalog.has_cache(cache)
    }

    /// Whether a node has this cache, with no [`KeyRule`](crate::KeyRule) or one that takes this key.
    pub fn takes(&self, cache: &str, key: &[u8]) -> bool {
        self.0.node().fleet.catalog.takes(cache, key)
    }

    /// Whether a node has this cache with a rule of no parts, so that it holds only one value.
    pub fn is_keyless(&self, cache: &str) -> bool {
        self.0.node().fleet.catalog.is_keyless(cache)
    }

    /// A number that changes whenever this node hears of another cache or rule.
    pub fn revision(&self) -> u64 {
        self.0.node().fleet.catalog.len()
    }

    /// Brings it up to date now.
    pub async fn refresh(&self) -> Result<(), Error> {
        self.0.node().fleet.writer.read_catalog().await
    }
}
