//! A node's state and counters at one moment, for metrics and status pages. Counts start at zero with
//! the node, and are this node's alone.

use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::cache::RunningCache;
use super::shed::Node;
use crate::engine::Reads;
use crate::filter::FilterStatus;
use crate::origin::{Budget, OriginStatus};
use crate::tasks::{ChangesStatus, FollowStatus};

/// A node's state.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Status {
    /// Its random id.
    pub node: String,
    /// Whether it has presence, and so uses both tiers.
    pub attached: bool,
    /// The size of the fleet, as last heard; zero before that.
    pub nodes: usize,
    /// The fleet's epoch, which changes whenever Redis may have lost anything.
    pub epoch: String,
    /// The number of this epoch's log records that the node has applied or started after.
    pub log_position: u64,
    /// The size of the local tier, in bytes.
    pub memory_used: usize,
    /// The local tier's limit, in bytes.
    pub memory_limit: usize,
    /// Keys and cutovers whose invalidation failed and is being retried.
    pub pending_invalidations: usize,
    /// Each origin's budget.
    pub origins: Vec<OriginStatus>,
    /// Each cache.
    pub caches: Vec<CacheStatus>,
    /// Each origin that this node follows.
    #[serde(default)]
    pub following: Vec<FollowStatus>,
}

/// A cache's state.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CacheStatus {
    /// The cache's name.
    pub name: String,
    /// Its origin's name.
    pub origin: String,
    /// Where its reads were answered.
    pub reads: Reads,
    /// The keys asked of the origin, for callers and in the background.
    pub keys_loaded: u64,
    /// The calls that asked for them.
    pub origin_calls: u64,
    /// The keys whose invalidation the node has applied.
    pub invalidations: u64,
    /// Values and absences in this node's memory, with those that have ended but are not yet evicted.
    pub entries: usize,
    /// The fleet's pins.
    pub pins: usize,
    /// The next scheduled cutover.
    pub next_cutover: Option<Timestamp>,
    /// Its filter, if it has one.
    pub filter: Option<FilterStatus>,
    /// Its polling for changes, if it has any.
    #[serde(default)]
    pub changes: Option<ChangesStatus>,
    /// The error of the last load that failed, for a minute after that.
    #[serde(default)]
    pub load_error: Option<String>,
}

impl Status {
    pub(super) fn of(node: &Node) -> Self {
        let (fleet, caches) = (&node.fleet, node.caches.all());
        let at = fleet.log.position();
        let (memory_used, memory_limit) = node.memory.usage();
        let origin = |budget: &Arc<Budget>| {
            let mut own =
                caches.iter().filter(|cache| Arc::ptr_eq(&cache.parts.lane.budget, budget));
            budget.status(own.any(|cache| cache.parts.misses.loads.is_breaker_open()))
        };
        Self {
            node: format!("{:016x}", fleet.node),
            attached: fleet.host.clock.now() < fleet.presence.until(),
            nodes: fleet.roster.members().count,
            epoch: format!("{:016x}", at.epoch),
            log_position: at.index,
            memory_used,
            memory_limit,
            pending_invalidations: fleet.writer.awaiting_retry(),
            origins: node.budgets.all().iter().map(origin).collect(),
            caches: caches.iter().map(|cache| CacheStatus::of(cache)).collect(),
            following: node.followers.members().iter().map(|member| member.status()).collect(),
        }
    }
}

impl CacheStatus {
    fn of(cache: &RunningCache) -> Self {
        let (parts, contents) = (&cache.parts, &cache.parts.contents);
        let pins = contents.pins().pinned_count();
        Self {
            name: contents.name().into(),
            origin: parts.lane.budget.name.to_string(),
            reads: cache.counters.reads(),
            keys_loaded: parts.misses.loads.keys(),
            origin_calls: parts.misses.loads.calls(),
            invalidations: contents.invalidations(),
            entries: contents.local.len(),
            pins,
            next_cutover: parts.periods.next_cutover(),
            filter: cache.tasks.filter.as_ref().map(|filter| filter.status()),
            changes: cache.tasks.changes.as_ref().map(|health| health.status()),
            load_error: cache.counters.recent_error().map(|error| error.to_string()),
        }
    }
}
