//! A cache's filter. It turns away only keys that were not in a complete scan of the origin in the
//! current period and have not been announced since; whenever that is in doubt, it turns away
//! nothing.

mod keep;
mod membership;
mod remove;
mod snapshot;

use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use snowshed_filter::KeyHash;

pub(crate) use self::membership::{Membership, Verdict};
use crate::{BoxError, Call, FilterKind, Key};

/// The most keys in one scan. Each takes eight bytes until the filter is built.
const MAX_KEYS: usize = 1_000_000_000;

type Hashes = Arc<Mutex<Vec<KeyHash>>>;
type Covers = Box<dyn Fn(&[u8]) -> bool + Send + Sync>;
type Scanning = BoxFuture<'static, Result<(), BoxError>>;

/// A filter's settings, for [`CacheBuilder::filter`](crate::CacheBuilder::filter).
#[must_use]
pub struct Filter<K> {
    pub(crate) settings: Settings,
    key: PhantomData<fn(K)>,
}

pub(crate) struct Settings {
    scan: Box<dyn Fn(Hashes, Call) -> Scanning + Send + Sync>,
    covers: Option<Covers>,
    kind: FilterKind,
    false_positive_rate: f64,
    rebuild: Duration,
    timeout: Duration,
    version: String,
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
        let hash = K::with_bytes(key, |bytes| bytes.filter_hash());
        let mut hashes = self.hashes.lock();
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
        let settings = Settings {
            scan: Box::new(scan),
            covers: None,
            kind: FilterKind::default(),
            false_positive_rate: 0.001,
            rebuild: Duration::from_secs(3600),
            timeout: Duration::from_secs(600),
            version: String::new(),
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
    pub fn kind(mut self, kind: FilterKind) -> Self {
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
