//! Why one key is stale, slow or missing, as one node sees it.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Cache;
use crate::base::{Error, Key, KeyBuf, Value};
use crate::tasks::FollowStatus;

/// What [`Cache::inspect`] found. `absent`, `age_ms`, `ttl_ms` and `tags` are of the copy that a read on this
/// node would get: its own, or else the shared tier's, or else a stale one.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Inspection {
    /// The cache's name.
    pub cache: String,
    /// The key, as the cache spells it.
    pub key: String,
    /// The id of the node that answered.
    pub node: String,
    /// Whether this node's memory has a copy that it would serve.
    pub local: bool,
    /// Whether the shared tier has one. The embedded store keeps none.
    pub shared: bool,
    /// Whether this node has a copy that it would serve only under `stale_for`.
    pub stale: bool,
    /// Whether the copy says that there is no such row.
    pub absent: bool,
    /// The time since the copy was loaded. That of a local copy may be off by 0.003% of the cache's `ttl`.
    pub age_ms: Option<u64>,
    /// The time until it expires.
    pub ttl_ms: Option<u64>,
    /// Its tags, with the keys that it was built from and their tags.
    pub tags: Vec<String>,
    /// Whether it may have more tags than these. A value keeps 16 KiB of their names.
    pub tags_truncated: bool,
    /// Whether the key is pinned.
    pub pinned: bool,
    /// What answers for the key without asking the origin.
    pub turned_away_by: Option<TurnedAwayBy>,
    /// Whether this node is loading the key, or waiting for another node to.
    pub loading: bool,
    /// Whether any node holds the right to load it.
    pub leased: bool,
    /// The error of its last load on any node, for a minute after that failed.
    pub last_error: Option<String>,
    /// Whether the cache's loads are paused, after failures or at the origin's request.
    pub loads_paused: bool,
    /// Whether reads wait for a scheduled cutover to finish.
    pub held_for_cutover: bool,
    /// The next scheduled cutover.
    pub next_cutover: Option<Timestamp>,
    /// Why the shared tier could not be asked. `shared`, `leased` and `last_error` then say nothing.
    pub store_error: Option<String>,
    /// Why this node's last poll for changes failed.
    pub changes_error: Option<String>,
    /// How far following lags, if the cache is followed.
    pub following: Option<FollowStatus>,
}

/// What knows that a key has no row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TurnedAwayBy {
    /// The key breaks the cache's rule.
    KeyRule,
    /// The filter lacks the key.
    Filter,
}

impl<K: Key, V: Value> Cache<K, V> {
    /// Says what is held for a key, and what would keep a read of it waiting. It loads nothing and changes
    /// nothing, and answers even if Redis is out of reach.
    pub async fn inspect(&self, key: &K::Ref) -> Result<Inspection, Error> {
        let (running, parts) = (&self.running, &self.running.parts);
        let canonical = self.hits.spelling.held_unless_refused(key);
        let spelt =
            canonical.clone().unwrap_or_else(|| K::with_bytes(key, |bytes| KeyBuf::from(bytes)));
        if spelt.bytes().is_too_long() {
            return Err(Error::key_too_long());
        }
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let of_the_cache = Inspection {
            cache: self.name().into(),
            key: spelt.bytes().with_slice(text),
            node: format!("{:016x}", parts.fleet.node),
            loads_paused: parts.misses.loads.is_breaker_open()
                || parts.lane.budget.check_pause().is_err(),
            held_for_cutover: parts.fleet.host.clock.now() >= parts.contents.period_ends(),
            next_cutover: parts.periods.next_cutover(),
            changes_error: running.tasks.changes.as_ref().and_then(|health| health.status().error),
            following: running.succession.in_charge().map(|member| member.status()),
            ..Inspection::default()
        };
        let Some(key) = canonical else {
            return Ok(Inspection { turned_away_by: Some(TurnedAwayBy::KeyRule), ..of_the_cache });
        };

        let state = parts.misses.inspect(&key).await;
        let copy = state.local.as_ref().or(state.shared.copy.as_ref()).or(state.stale.as_ref());
        let names = copy.and_then(|copy| Some(&copy.tags.as_ref()?.names));
        Ok(Inspection {
            local: state.local.is_some(),
            shared: state.shared.copy.is_some(),
            stale: state.stale.is_some(),
            absent: copy.is_some_and(|copy| copy.is_absence),
            age_ms: copy.and_then(|copy| Some(copy.age? / 1000)),
            ttl_ms: copy.map(|copy| copy.life_left / 1000),
            tags: names.into_iter().flat_map(|names| names.sorted()).map(text).collect(),
            tags_truncated: names.is_some_and(|names| names.is_partial),
            pinned: state.is_pinned,
            turned_away_by: state.is_filtered_out.then_some(TurnedAwayBy::Filter),
            loading: state.is_loading,
            leased: state.shared.is_leased,
            last_error: state.shared.last_error.as_ref().map(Error::to_string),
            store_error: state.store_error.as_ref().map(Error::to_string),
            ..of_the_cache
        })
    }
}
