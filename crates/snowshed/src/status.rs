//! A node's state and counters at one moment, for metrics and status pages. Counts start at zero with
//! the node, and are this node's alone.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::cache::Core;
use crate::node::Node;
use crate::origin::Budget;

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
}

/// The use of an origin's budget.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct OriginStatus {
    /// The origin's name.
    pub name: String,
    /// The permits held.
    pub running: usize,
    /// The calls that wait for a permit.
    pub queued: usize,
    /// The fleet's limit on calls at once.
    pub max_concurrency: usize,
    /// Whether any cache's loads are paused, after failures or at the origin's request.
    pub breaker_open: bool,
    /// The calls started: loads, scans and polls.
    pub calls: u64,
    /// The calls that failed or timed out.
    pub failures: u64,
    /// The time spent in calls that have ended.
    pub seconds: f64,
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
    /// Entries in the local tier, with those that have ended but are not yet evicted.
    pub entries: usize,
    /// The fleet's pins.
    pub pins: usize,
    /// The next scheduled cutover.
    pub next_cutover: Option<Timestamp>,
    /// Its filter, if it has one.
    pub filter: Option<FilterStatus>,
}

/// Reads of single keys, by how they ended. [`Source`](crate::Source) explains the first seven.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Reads {
    pub local: u64,
    pub key_rule: u64,
    pub filter: u64,
    pub shared: u64,
    pub origin: u64,
    pub merged: u64,
    pub stale: u64,
    /// Refused by a caller's budget of misses.
    pub throttled: u64,
    /// Ended with any other error.
    pub failed: u64,
}

impl Reads {
    /// Each count with its field's name.
    pub fn by_name(&self) -> [(&'static str, u64); 9] {
        [
            ("local", self.local),
            ("key_rule", self.key_rule),
            ("filter", self.filter),
            ("shared", self.shared),
            ("origin", self.origin),
            ("merged", self.merged),
            ("stale", self.stale),
            ("throttled", self.throttled),
            ("failed", self.failed),
        ]
    }
}

/// A filter's health.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FilterStatus {
    /// `bloom`, `counting` or `cuckoo`.
    pub kind: String,
    /// Whether it is whole, and so turns keys away.
    pub active: bool,
    /// The keys that its scan found.
    pub keys: u64,
    /// Its size in memory.
    pub bytes: usize,
    /// The keys announced since its scan.
    pub announced: usize,
    /// When its scan began.
    pub scanned_at: Option<Timestamp>,
    /// Why the last attempt at a new one failed.
    pub error: Option<String>,
}

impl Status {
    pub(crate) fn of(node: &Node) -> Self {
        let (at, nodes) = {
            let followed = node.follower.lock();
            (followed.at, followed.nodes.len())
        };
        let (memory_used, memory_limit) = node.memory.usage();
        let caches = node.caches.all();
        let origin = |budget: &Arc<Budget>| {
            budget.status(
                caches
                    .iter()
                    .any(|core| Arc::ptr_eq(&core.budget, budget) && core.breaker.is_open()),
            )
        };
        Self {
            node: format!("{:016x}", node.id),
            attached: node.clock.now() < node.presence.until(),
            nodes,
            epoch: format!("{:016x}", at.epoch),
            log_position: at.index,
            memory_used,
            memory_limit,
            pending_invalidations: node.writer.pending(),
            origins: node.budgets.all().iter().map(origin).collect(),
            caches: caches.iter().map(|core| cache_status(core)).collect(),
        }
    }
}

fn cache_status(core: &Core) -> CacheStatus {
    let pins = core.pins.lock().count();
    CacheStatus {
        name: core.name.clone(),
        origin: core.budget.name.to_string(),
        reads: core.counters.reads(),
        keys_loaded: core.counters.keys_loaded.load(Relaxed),
        origin_calls: core.counters.origin_calls.load(Relaxed),
        invalidations: core.counters.invalidations.load(Relaxed),
        entries: core.tier.len(),
        pins,
        next_cutover: core
            .periods
            .as_ref()
            .and_then(|periods| periods.cutover.next_after(core.node.time())),
        filter: core.filter.as_ref().map(|filter| filter.status()),
    }
}
