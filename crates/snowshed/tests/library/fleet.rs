//! A fleet for tests on tokio's paused clock: nodes on one embedded store, before one counting origin.

use std::sync::Arc;
use std::time::Duration;

use snowshed::testing::Embedded;
use snowshed::testing::{Entries, StoreKey};
use snowshed::{Cache, CacheBuilder, Error, Shed, ShedBuilder, Timestamp};
use testkit::CountingOrigin;
use tokio::task::JoinHandle;

pub type Rows = Cache<String, String>;
pub type Settings = CacheBuilder<String, String>;

pub const LIVENESS: Duration = Duration::from_secs(3);

pub struct Fleet {
    pub store: Arc<Embedded>,
    pub origin: CountingOrigin,
    random: std::cell::RefCell<fastrand::Rng>,
}

impl Fleet {
    /// The store's clock starts a minute before a midnight that is far from the machine's time.
    pub fn new() -> Self {
        let store = Arc::new(Embedded::starting_at(midnight() - seconds(60), 1));
        let origin = CountingOrigin::with_rows([("k", "v1")]);
        Self { store, origin, random: fastrand::Rng::with_seed(7).into() }
    }

    /// With the rows "0", "1" and so on, each its own value.
    pub fn with_rows(count: usize) -> Self {
        let fleet = Self::new();
        keys(0..count).iter().for_each(|key| fleet.origin.set(key, key));
        fleet
    }

    pub fn shed_with(&self, builder: ShedBuilder) -> Shed {
        let seed = self.random.borrow_mut().u64(..);
        builder.simulated(self.store.clone(), seed, Arc::new(|task| task)).build().unwrap()
    }

    pub fn shed(&self) -> Shed {
        self.shed_with(Shed::builder())
    }

    /// A new node's cache, which loads key by key.
    pub async fn node(&self) -> Rows {
        self.node_with(|settings| settings).await
    }

    pub async fn node_with(&self, set: impl FnOnce(Settings) -> Settings) -> Rows {
        let shed = self.shed();
        ready(&shed, one_by_one(set(shed.cache("rows")), &self.origin)).await
    }

    /// A new node's cache, which loads in batches.
    pub async fn batching(&self, set: impl FnOnce(Settings) -> Settings) -> (Shed, Rows) {
        let shed = self.shed();
        let rows = ready(&shed, in_batches(set(shed.cache("rows")), &self.origin)).await;
        (shed, rows)
    }

    /// The store's keys that contain `part`.
    pub fn stored(&self, part: &str) -> Vec<StoreKey> {
        self.store
            .keys()
            .into_iter()
            .filter(|key| String::from_utf8_lossy(key).contains(part))
            .collect()
    }

    pub async fn evict(&self, part: &str) {
        self.store.delete(&self.stored(part)).await.unwrap();
    }

    /// Sleeps until the store's clock reads `time`.
    pub async fn sleep_until(&self, time: Timestamp) {
        tokio::time::sleep(self.store.time().duration_until(time).try_into().unwrap()).await;
    }
}

pub async fn ready<T>(shed: &Shed, cache: T) -> T {
    shed.ready().await.unwrap();
    cache
}

pub fn one_by_one(settings: Settings, origin: &CountingOrigin) -> Rows {
    let origin = origin.clone();
    settings.build(move |key| {
        let origin = origin.clone();
        async move { origin.load(key).await }
    })
}

pub fn in_batches(settings: Settings, origin: &CountingOrigin) -> Rows {
    let origin = origin.clone();
    settings.build_batch(move |keys| {
        let origin = origin.clone();
        async move { origin.load_many(keys).await }
    })
}

pub fn midnight() -> Timestamp {
    "2040-01-01T00:00Z".parse().unwrap()
}

pub fn keys(numbers: std::ops::Range<usize>) -> Vec<String> {
    numbers.map(|number| number.to_string()).collect()
}

pub async fn try_read(rows: &Rows, key: &str) -> Result<Option<String>, Error> {
    Ok(rows.get(key).await?.as_deref().cloned())
}

/// The value, or "absent".
pub async fn read(rows: &Rows, key: &str) -> String {
    try_read(rows, key).await.unwrap().unwrap_or_else(|| "absent".into())
}

pub fn start_read(rows: &Rows, key: &str) -> JoinHandle<Result<Option<String>, Error>> {
    let (rows, key) = (rows.clone(), key.to_owned());
    tokio::spawn(async move { try_read(&rows, &key).await })
}

pub async fn finish(read: JoinHandle<Result<Option<String>, Error>>) -> String {
    read.await.unwrap().unwrap().unwrap()
}

pub fn is_held(rows: &Rows, key: &str) -> bool {
    rows.peek(key, |value, _| value.is_some()) == Some(true)
}

pub fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}
