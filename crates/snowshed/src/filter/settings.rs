//! A filter's settings, and the user's scan of the origin.

use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use snowshed_filter::{KeyHash, Kind};
use xxhash_rust::xxh3::xxh3_64;

use crate::base::{BoxError, Call, Error, Key, KeyBytes, KeyRule};

/// The most keys in one scan. Each takes eight bytes until the filter is built.
const MAX_KEYS: usize = 1_000_000_000;

/// Where a scan puts its keys.
#[derive(Clone)]
struct Hashes {
    list: Arc<Mutex<Vec<KeyHash>>>,
    rule: Option<Arc<KeyRule>>,
}

type Covers = Box<dyn Fn(&[u8]) -> bool + Send + Sync>;
type Scanning = BoxFuture<'static, Result<(), BoxError>>;

/// A filter's settings, for [`CacheBuilder::filter`](crate::CacheBuilder::filter).
#[must_use]
pub struct Filter<K> {
    pub(crate) settings: FilterSettings,
    key: PhantomData<fn(K)>,
}

pub(crate) struct FilterSettings {
    scan: Box<dyn Fn(Hashes, Call) -> Scanning + Send + Sync>,
    pub(super) covers: Option<Covers>,
    pub kind: Kind,
    pub false_positive_rate: f64,
    pub rebuild: Duration,
    pub timeout: Duration,
    version: String,
    /// The cache's.
    key_rule: Option<Arc<KeyRule>>,
}

/// Takes the keys of a scan, in any order.
pub struct Scan<K> {
    hashes: Hashes,
    key: PhantomData<fn(K)>,
}

impl<K> Clone for Scan<K> {
    fn clone(&self) -> Self {
        Self { hashes: self.hashes.clone(), key: PhantomData }
    }
}

impl<K: Key> Scan<K> {
    /// Notes that the origin has a row with this key.
    pub fn add(&self, key: &K::Ref) {
        let hash = K::with_bytes(key, |key| match &self.hashes.rule {
            Some(rule) => key.with_slice(|bytes| {
                rule.canonical(bytes).map(|canonical| KeyBytes::from(&*canonical).filter_hash())
            }),
            None => Some(key.filter_hash()),
        });
        let Some(hash) = hash else { return };
        let mut hashes = self.hashes.list.lock();
        if hashes.len() <= MAX_KEYS {
            hashes.push(hash);
        }
    }
}

impl<K: Key> Filter<K> {
    /// `scan` adds the key of every row that the origin has. One node of the fleet runs it. With a
    /// schedule it runs again after each cutover, and [`Call::as_of`] is the period's start.
    pub fn new<F, E>(scan: impl Fn(Scan<K>, Call) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<(), E>> + Send + 'static,
        E: Into<BoxError>,
    {
        let scan = move |hashes, call| -> Scanning {
            let scanned = scan(Scan { hashes, key: PhantomData }, call);
            Box::pin(async { scanned.await.map_err(Into::into) })
        };
        let settings = FilterSettings {
            scan: Box::new(scan),
            covers: None,
            kind: Kind::default(),
            false_positive_rate: 0.001,
            rebuild: Duration::from_secs(3600),
            timeout: Duration::from_secs(600),
            version: String::new(),
            key_rule: None,
        };
        Self { settings, key: PhantomData }
    }

    /// The keys, by their bytes, that the filter may turn away (all). Leave out those that the origin
    /// could match to a row that the scan spells differently. `covers` must be quick and not block.
    pub fn covers(mut self, covers: impl Fn(&[u8]) -> bool + Send + Sync + 'static) -> Self {
        self.settings.covers = Some(Box::new(covers));
        self
    }

    /// The kind of filter (Bloom). Only the others can take keys out before a rebuild.
    pub fn kind(mut self, kind: Kind) -> Self {
        self.settings.kind = kind;
        self
    }

    /// The share of missing keys that get through (0.001).
    pub fn false_positive_rate(mut self, rate: f64) -> Self {
        self.settings.false_positive_rate = rate;
        self
    }

    /// How often to scan again (an hour; at least a second). A row that nobody announces may be
    /// hidden for this long.
    pub fn rebuild(mut self, every: Duration) -> Self {
        self.settings.rebuild = every;
        self
    }

    /// How long a scan may take (10 minutes).
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.settings.timeout = timeout;
        self
    }

    /// Stands for the scan's query. Nodes share a snapshot only if this and the cache's version agree.
    pub fn version(mut self, version: impl ToString) -> Self {
        self.settings.version = version.to_string();
        self
    }
}

impl FilterSettings {
    pub fn with_key_rule(self, key_rule: Option<Arc<KeyRule>>) -> Self {
        Self { key_rule, ..self }
    }

    pub fn check(&self) -> Result<(), Error> {
        self.kind.check_rate(self.false_positive_rate).map_err(Error::invalid)?;
        if self.rebuild < Duration::from_secs(1) {
            return Err(Error::invalid("rebuild must be at least a second"));
        }
        Ok(())
    }

    /// The hash of every key that the origin has.
    pub async fn scan(&self, call: Call) -> Result<Vec<KeyHash>, BoxError> {
        let hashes = Hashes { list: Arc::default(), rule: self.key_rule.clone() };
        (self.scan)(hashes.clone(), call).await?;
        let hashes = std::mem::take(&mut *hashes.list.lock());
        if hashes.len() > MAX_KEYS {
            return Err(format!("the scan found more than {MAX_KEYS} keys").into());
        }
        Ok(hashes)
    }

    /// Stands for all that nodes must agree on to share a snapshot.
    pub fn fingerprint(&self, cache_version: &str) -> u64 {
        let Self { kind, false_positive_rate: rate, version, .. } = self;
        let rule = self.key_rule.as_ref().map(|rule| serde_json::to_string(rule.settings()).ok());
        xxh3_64(format!("{:?}", (kind.name(), rate, version, rule, cache_version)).as_bytes())
    }

    /// How long the store keeps a snapshot: long enough to outlast a rebuild that is late.
    pub fn snapshot_life(&self) -> Duration {
        self.rebuild.saturating_mul(2).saturating_add(self.timeout)
    }
}
