//! What a node asks of an origin's budget, and the rule by which both stores share that out.
//!
//! Permits are counted in lanes: one for each cache, and one for all scans. No lane is given the
//! room that the others need, and within a lane the nodes that wait get equal shares.

use std::sync::Arc;
use std::time::Duration;

/// How long a node that was refused a permit keeps its place in line without asking again.
pub const PLACE_IN_LINE: Duration = Duration::from_millis(500);
/// A node that was asked to close idle connections, and says nothing for this long, is paused or
/// dead. They are then no longer counted.
pub const RECALL_WAIT: Duration = Duration::from_millis(250);

/// A class of calls to one origin.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LaneId(pub u32);

impl LaneId {
    /// The lane of every filter's scans.
    pub const SCANS: Self = Self(0);

    /// The lane of a cache. Two that collide merely share one.
    pub fn of_cache(name: &str) -> Self {
        Self((xxhash_rust::xxh3::xxh3_64(name.as_bytes()) as u32).max(1))
    }

    /// How many more permits this lane may have, if it has `held` and no call has the `unused` ones.
    /// `is_shared` says whether the origin has several caches.
    pub fn room(self, held: u32, unused: u32, limit: u32, is_shared: bool) -> u32 {
        let room = if self == Self::SCANS {
            // A quarter of the permits at most, and only one unless half are left for callers.
            let room = (limit / 4).saturating_sub(held).min(unused.saturating_sub(limit / 2));
            room.max(u32::from(held == 0))
        } else if is_shared {
            // A permit can't be taken back from a cache that turns out to be stuck. So each leaves
            // one unused for every three that it holds beyond its first.
            let room = (3 * unused + 1).saturating_sub(held) / 4;
            // The last eighth are only for caches that have none.
            room.min(unused.saturating_sub(limit / 8).max(u32::from(held == 0)))
        } else {
            unused
        };
        room.min(unused)
    }
}

/// A node's whole standing with one origin's budget.
#[derive(Clone, Debug)]
pub struct PermitRequest {
    /// The origin.
    pub origin: Arc<str>,
    /// The node.
    pub node: u64,
    /// The epoch in which the node believes that it is present.
    pub epoch: u64,
    /// Grows with each request, so that a late one is ignored.
    pub serial: u64,
    /// The lanes in which it holds or wants permits, the most pressing first. Any others are given back.
    pub lanes: Vec<LaneRequest>,
    /// Its open connections, less one. No other node is given those permits, even while they are idle.
    pub kept: u32,
    /// Whether it has several caches on this origin.
    pub is_shared: bool,
    /// The origin's `max_concurrency`.
    pub limit: u32,
    /// The origin's `max_per_second`.
    pub per_second: Option<u32>,
}

/// A node's standing in one lane.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LaneRequest {
    /// The lane.
    pub lane: LaneId,
    /// The permits that it still holds.
    pub held: u32,
    /// How many more it wants.
    pub wanted: u32,
}

/// The answer to a [`PermitRequest`].
#[derive(Clone, Debug, PartialEq)]
pub enum Grant {
    /// The request counts.
    Permits {
        /// This many more permits for each of its lanes, perhaps none. Nodes that have waited
        /// longer get one each first.
        granted: Vec<u32>,
        /// How many idle connections it must close, since other nodes wait for their permits.
        recalled: u32,
    },
    /// The node is not present in that epoch, or the request came late.
    Refused,
}
