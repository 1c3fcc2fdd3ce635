//! What `/status` and `/metrics` report, cut down to the caches that the caller may see.

use std::collections::BTreeMap;

use serde::Serialize;
use snowshed::{Status, Timestamp};

use crate::app::{App, VERSION};
use crate::callers::{Identity, Permission};
use crate::troubles::troubles;

const HOT_KEYS: usize = 10;
const HIDDEN_ERROR: &str = "the cause is shown to callers with the admin permission";

#[derive(Serialize)]
pub struct NodeReport {
    #[serde(flatten)]
    pub node: Status,
    pub version: &'static str,
    pub now: Timestamp,
    pub ready: bool,
    pub uptime_seconds: f64,
    pub connections: usize,
    pub tasks: usize,
    pub resident_bytes: Option<u64>,
    pub troubles: Vec<String>,
    /// By cache. Keys say who is reading what, so only an admin sees them.
    pub hot_keys: BTreeMap<String, Vec<String>>,
    /// Each of those keys' share of its cache's reads.
    pub hot_key_shares: BTreeMap<String, Vec<f64>>,
}

impl NodeReport {
    pub fn new(app: &App, identity: &Identity) -> Self {
        let mut node = app.shed.status();
        keep_newest(&mut node.caches, |cache| &cache.name);
        keep_newest(&mut node.following, |follow| &follow.origin);
        // A cache's figures and errors are those of all its tenants.
        node.caches.retain(|cache| {
            let route = app.routes.named(cache.name.as_bytes());
            route.is_some_and(|route| identity.sees(route.index()) && !identity.is_bound())
        });
        node.origins.retain(|origin| node.caches.iter().any(|cache| cache.origin == origin.name));
        node.following.retain(|follow| node.origins.iter().any(|it| it.name == follow.origin));
        Self {
            node,
            version: VERSION,
            now: Timestamp::now(),
            ready: app.is_ready(),
            uptime_seconds: app.started.elapsed().as_secs_f64(),
            connections: app.open_connections(),
            tasks: app.runtimes.iter().map(|runtime| runtime.metrics().num_alive_tasks()).sum(),
            resident_bytes: resident_bytes(),
            troubles: Vec::new(),
            hot_keys: BTreeMap::new(),
            hot_key_shares: BTreeMap::new(),
        }
    }

    /// Adds what only `/status` shows.
    pub fn with_details(mut self, app: &App, identity: &Identity) -> Self {
        for cache in &mut self.node.caches {
            let route = app.routes.named(cache.name.as_bytes());
            let Some(route) = route.filter(|it| identity.may(Permission::Admin, it.index())) else {
                // The origin's error may quote another caller's key.
                cache.load_error.iter_mut().for_each(|error| *error = HIDDEN_ERROR.into());
                continue;
            };
            let hottest = route.cache().hot_key_shares(HOT_KEYS).into_iter();
            let (keys, shares) =
                hottest.map(|(key, share)| (String::from_utf8_lossy(&key).into(), share)).unzip();
            self.hot_keys.insert(cache.name.clone(), keys);
            self.hot_key_shares.insert(cache.name.clone(), shares);
        }
        self.troubles = troubles(&self.node);
        self
    }
}

/// What a reload has replaced is listed just before its successor, until its work has ended.
fn keep_newest<T>(list: &mut Vec<T>, name: fn(&T) -> &String) {
    list.reverse();
    list.dedup_by(|one, other| name(one) == name(other));
    list.reverse();
}

/// The process's resident memory, where `/proc` gives it.
fn resident_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes = status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?;
    Some(kibibytes.trim().strip_suffix(" kB")?.parse::<u64>().ok()? * 1024)
}
