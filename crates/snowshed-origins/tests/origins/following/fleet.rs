//! Two nodes that follow one database.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use snowshed::{BoxError, Cache, Call, Follow, Following, Loaded, Loader, Shed};
use snowshed_origins::{DatabaseFollower, FollowedCache, Origin, Source, SourceSettings};
use testkit::Redis;

use crate::fixture::rule;

const ORIGIN: &str = "db";
const HOUR: Duration = Duration::from_secs(3600);

pub struct CacheSettings {
    pub name: String,
    pub key: &'static str,
    pub query: String,
    pub many: bool,
    /// The `keys` of its filter.
    pub filter: Option<String>,
}

impl CacheSettings {
    pub fn source(&self, origin: &Origin) -> Result<Source, snowshed_origins::Error> {
        origin.source(&SourceSettings {
            query: Some(self.query.clone()),
            key: rule(self.key),
            many: self.many,
            followed_as: Some(self.name.clone()),
            ..SourceSettings::default()
        })
    }
}

pub struct Node {
    pub shed: Shed,
    pub caches: Vec<Cache<Vec<u8>, Vec<u8>>>,
    following: Following,
    origin: snowshed::Origin,
    follower: DatabaseFollower,
}

pub struct Fleet {
    pub nodes: Vec<Node>,
    loaded: Arc<Mutex<Vec<String>>>,
}

impl Fleet {
    /// Prepares the database, and waits until it is followed. Nothing but following ends a value
    /// within a test's time. With `log`, the leader reads the log at that URL.
    pub async fn start(
        redis: &Redis,
        url: &str,
        log: Option<&str>,
        caches: &[CacheSettings],
    ) -> Self {
        let mut fleet = Self { nodes: Vec::new(), loaded: Arc::default() };
        for number in 0..2 {
            let origin = Origin::from_url(url).unwrap();
            let shed = Shed::builder().redis(redis.url()).build().unwrap();
            let budget = origin.identify(shed.origin(ORIGIN)).build();
            let mut follower = DatabaseFollower::new(&origin).unwrap();
            if let Some(log) = log {
                follower = follower.direct(log).unwrap();
            }
            let mut built = Vec::new();
            for settings in caches {
                let source = settings.source(&origin).unwrap();
                let builder = shed.cache(&settings.name).origin(&budget).key(source.key_rule());
                let mut builder = builder.version(source.version()).ttl(HOUR).absent_ttl(HOUR);
                if let Some(keys) = &settings.filter {
                    builder = builder.filter(source.key_scan(keys).unwrap().filter());
                }
                built.push(builder.build_with(Recorded(source.clone(), fleet.loaded.clone())));
                let (name, has_filter) = (settings.name.clone(), settings.filter.is_some());
                follower = follower.cache(FollowedCache { name, source, has_filter });
            }
            if number == 0 {
                origin.execute(&follower.setup().await.unwrap()).await.unwrap();
            }
            let follow = Follow::new(&budget, &follower.fingerprint()).max_lag(HOUR / 12);
            let following = shed.follow(built.iter().fold(follow, Follow::cache), follower.clone());
            shed.ready().await.unwrap();
            fleet.nodes.push(Node { shed, caches: built, following, origin: budget, follower });
        }
        fleet.sync(0).await;
        fleet
    }

    /// Has each node follow the same caches in another group, as after a reload.
    pub fn follow_anew(&mut self) {
        for Node { shed, caches, following, origin, follower } in &mut self.nodes {
            let follow = Follow::new(origin, "anew").max_lag(HOUR / 12);
            *following = shed.follow(caches.iter().fold(follow, Follow::cache), follower.clone());
        }
    }

    pub async fn sync(&self, node: usize) {
        let Node { shed, following, .. } = &self.nodes[node];
        let synced = tokio::time::timeout(testkit::PATIENCE, shed.sync_origin(ORIGIN)).await;
        assert!(matches!(synced, Ok(Ok(()))), "{synced:?}: {:?}", following.status());
    }

    /// By cause, on each node.
    pub fn cutovers(&self) -> Vec<BTreeMap<String, u64>> {
        self.nodes.iter().map(|node| node.following.status().cutovers).collect()
    }

    /// The keys that have been loaded since the last call, sorted.
    pub fn take_loaded(&self) -> Vec<String> {
        let mut keys = std::mem::take(&mut *self.loaded.lock());
        keys.sort();
        keys
    }

    pub async fn close(self) {
        for node in self.nodes {
            node.shed.close().await;
        }
    }
}

/// Notes each key that it loads.
struct Recorded(Source, Arc<Mutex<Vec<String>>>);

impl Loader<Vec<u8>, Vec<u8>> for Recorded {
    async fn load(&self, keys: &[Vec<u8>], call: &Call) -> Result<Vec<Loaded<Vec<u8>>>, BoxError> {
        self.1.lock().extend(keys.iter().map(|key| String::from_utf8_lossy(key).into_owned()));
        self.0.load(keys, call).await
    }

    fn batch_size(&self) -> usize {
        self.0.batch_size()
    }
}
