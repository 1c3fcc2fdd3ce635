//! What `/status` and `/metrics` report, cut down to the caches that the caller may see.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use serde::Serialize;
use snowshed::{Status, Timestamp};

use crate::app::{App, VERSION};
use crate::callers::{Identity, Permission};

const HOT_KEYS: usize = 10;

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
    /// By cache. Keys say who is reading what, so only an admin sees them.
    pub hot_keys: BTreeMap<String, Vec<String>>,
}

impl NodeReport {
    pub fn new(app: &App, identity: &Identity) -> Self {
        let mut node = app.shed.status();
        node.caches.retain(|cache| {
            let route = app.routes.named(cache.name.as_bytes());
            route.is_some_and(|route| identity.sees(route.index()))
        });
        node.origins.retain(|origin| node.caches.iter().any(|cache| cache.origin == origin.name));
        node.following.retain(|follow| node.origins.iter().any(|it| it.name == follow.origin));
        Self {
            node,
            version: VERSION,
            now: Timestamp::now(),
            ready: app.ready.load(Relaxed),
            uptime_seconds: app.started.elapsed().as_secs_f64(),
            connections: app.open_connections(),
            tasks: app.runtimes.iter().map(|runtime| runtime.metrics().num_alive_tasks()).sum(),
            resident_bytes: resident_bytes(),
            hot_keys: BTreeMap::new(),
        }
    }

    pub fn with_hot_keys(mut self, app: &App, identity: &Identity) -> Self {
        let routes =
            self.node.caches.iter().filter_map(|cache| app.routes.named(cache.name.as_bytes()));
        for route in routes.filter(|route| identity.may(Permission::Admin, route.index())) {
            let keys = route.cache().hot_keys(HOT_KEYS);
            let keys = keys.iter().map(|key| String::from_utf8_lossy(key).into_owned());
            self.hot_keys.insert(route.name().into(), keys.collect());
        }
        self
    }
}

/// The process's resident memory, where `/proc` gives it.
fn resident_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes = status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?;
    Some(kibibytes.trim().strip_suffix(" kB")?.parse::<u64>().ok()? * 1024)
}
