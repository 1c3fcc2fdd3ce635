//! A contender's only way to the database. It applies the pool's limit and the emulated cost, and
//! notes every query that gets a connection, whoever asked and why.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::Serialize;
use snowshed::{BoxError, Call, Loaded, Loader, Scan};
use snowshed_origins::{KeyRule, KeySettings, KeyType, Origin, Source, SourceSettings};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{Instant, sleep, timeout};

use super::sandbox::{CACHE, PRODUCTS, Row};

/// The connections of one contender, over all its nodes: snowshed's default `max_concurrency`.
pub const POOL: usize = 16;
/// How long a query waits for one: snowshed's default `queue_wait`.
pub const POOL_WAIT: Duration = Duration::from_secs(2);

/// The time for which a query holds its connection, on top of what it really takes.
#[derive(Clone, Copy, Serialize)]
pub struct Cost {
    pub query_ms: f64,
    /// For each key asked for, so that a batch is not free.
    pub row_ms: f64,
    /// For each key that a scan reads, in index order.
    pub scanned_row_ms: f64,
}

impl Cost {
    pub fn new(query: Duration) -> Self {
        let query_ms = query.as_millis() as f64;
        Self { query_ms, row_ms: query_ms / 40.0, scanned_row_ms: query_ms / 400.0 }
    }

    /// The time of one query for this many keys.
    pub fn of_batch(&self, keys: u64) -> Duration {
        Duration::from_secs_f64((self.query_ms + keys as f64 * self.row_ms) / 1e3)
    }
}

#[derive(Clone, Copy)]
pub struct Query {
    pub start: Instant,
    /// `None` while it runs.
    pub end: Option<Instant>,
    pub rows: u64,
    pub as_of: jiff::Timestamp,
    /// The queries running once it had started.
    pub concurrency: usize,
}

#[derive(Clone)]
pub struct Meter(Arc<MeterState>);

struct MeterState {
    source: Source,
    cost: Cost,
    pool: Semaphore,
    queries: Mutex<Vec<Query>>,
}

/// A query's hold on a connection.
struct RunningQuery<'a> {
    meter: &'a MeterState,
    index: usize,
    _connection: SemaphorePermit<'a>,
}

impl Drop for RunningQuery<'_> {
    fn drop(&mut self) {
        self.meter.queries.lock()[self.index].end = Some(Instant::now());
    }
}

/// A query by integer keys.
pub fn source(database: &Origin, query: String) -> Result<Source, BoxError> {
    let key = KeyRule::new(&KeySettings { kind: Some(KeyType::Int), ..KeySettings::default() })?;
    let (query, followed_as) = (Some(query), Some(CACHE.into()));
    Ok(database.source(&SourceSettings { query, key, followed_as, ..SourceSettings::default() })?)
}

impl Meter {
    pub fn new(database: &Origin, query: String, cost: Cost) -> Result<Self, BoxError> {
        let (source, pool) = (source(database, query)?, Semaphore::new(POOL));
        Ok(Self(Arc::new(MeterState { source, cost, pool, queries: Mutex::default() })))
    }

    pub async fn query(&self, ids: &[u64], call: &Call) -> Result<Vec<Option<Row>>, BoxError> {
        let _running = self.start(ids.len() as u64, self.0.cost.row_ms, call).await?;
        let keys: Vec<_> = ids.iter().map(|id| id.to_string().into_bytes()).collect();
        let row = |loaded: Loaded<Vec<u8>>| match loaded {
            Loaded::Row(json) | Loaded::RowUntil(json, _) => Ok(serde_json::from_slice(&json)?),
            Loaded::Absent | Loaded::AbsentUntil(_) => Ok(None),
            Loaded::Tagged(..) => unreachable!("the drill's cache has no tags"),
            Loaded::Failed(error) => Err(error),
        };
        self.0.source.load(&keys, call).await?.into_iter().map(row).collect()
    }

    /// Reads the id of every product.
    pub async fn scan(self, query: String, keys: Scan<u64>, call: Call) -> Result<(), BoxError> {
        let _running = self.start(PRODUCTS, self.0.cost.scanned_row_ms, &call).await?;
        let add = move |key: &[u8]| {
            keys.add(&serde_json::from_slice(key).expect("the key rule lets only integers through"))
        };
        Ok(self.0.source.key_scan(&query)?.run(add, call).await?)
    }

    pub fn queries(&self) -> Vec<Query> {
        self.0.queries.lock().clone()
    }

    async fn start(
        &self,
        rows: u64,
        row_ms: f64,
        call: &Call,
    ) -> Result<RunningQuery<'_>, BoxError> {
        let MeterState { pool, queries, cost, .. } = &*self.0;
        let connection = timeout(POOL_WAIT, pool.acquire()).await;
        let _connection = connection.map_err(|_| "no connection came free in time")??;
        let running = {
            let (mut queries, concurrency) = (queries.lock(), POOL - pool.available_permits());
            let (start, as_of) = (Instant::now(), call.as_of());
            queries.push(Query { start, end: None, rows, as_of, concurrency });
            RunningQuery { meter: &self.0, index: queries.len() - 1, _connection }
        };
        if cost.query_ms > 0.0 {
            sleep(Duration::from_secs_f64((cost.query_ms + rows as f64 * row_ms) / 1e3)).await;
        }
        Ok(running)
    }
}

impl Loader<u64, Row> for Meter {
    async fn load(&self, ids: &[u64], call: &Call) -> Result<Vec<Loaded<Row>>, BoxError> {
        Ok(self.query(ids, call).await?.into_iter().map(Loaded::from).collect())
    }

    fn takes_as_of(&self) -> bool {
        self.0.source.takes_as_of()
    }
}
