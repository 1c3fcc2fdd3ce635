//! The two baselines. Plain cache-aside reads, and on a miss queries and stores. The textbook adds all
//! three usual remedies, in every scene: a `SETNX` lock with polling, cached absence, random expiry.

use std::time::Duration;

use futures_util::future::try_join_all;
use jiff::Timestamp;
use snowshed::{BoxError, Call};

use super::baseline_store::BaselineStore;
use super::meter::Meter;
use super::midnight::Midnight;
use super::sandbox::Row;
use super::workload::DEADLINE;

/// The share of `ttl` over which the textbook spreads expiry. snowshed's default is a tenth.
pub const JITTER: f64 = 0.3;
pub const POLL: Duration = Duration::from_millis(20);
/// The same as snowshed's default.
const ABSENT_TTL: Duration = Duration::from_secs(30);
/// The most keys in one query of the warm-up, as for snowshed.
pub const BATCH: usize = 1000;

#[derive(Clone, Copy, PartialEq)]
pub enum Style {
    Plain,
    Textbook,
}

pub struct Baseline {
    pub style: Style,
    /// One for each node.
    pub stores: Vec<BaselineStore>,
    pub prefix: String,
    pub meter: Meter,
    pub ttl: Duration,
    pub midnight: Option<Midnight>,
}

impl Baseline {
    pub async fn warm(&self, ids: &[u64]) -> Result<(), BoxError> {
        let batches = ids.chunks(BATCH).map(|ids| self.load(&self.stores[0], ids));
        try_join_all(batches).await.map(drop)
    }

    pub async fn get(&self, node: usize, id: u64) -> Result<Option<Row>, BoxError> {
        let (store, key) = (&self.stores[node], self.key(id, self.now()));
        loop {
            if let Some(row) = cached(store, &key).await? {
                return Ok(row);
            }
            if self.style == Style::Plain {
                return Ok(self.load(store, &[id]).await?[0]);
            }
            let (lock, token) = (format!("{key}:lock"), fastrand::u64(..).to_string());
            if store.lock(&lock, &token, DEADLINE).await? {
                // The last holder may have stored the row since the read above.
                let row = match cached(store, &key).await {
                    Ok(Some(row)) => Ok(row),
                    _ => self.load(store, &[id]).await.map(|rows| rows[0]),
                };
                store.unlock(&lock, &token).await?;
                return row;
            }
            tokio::time::sleep(POLL).await;
        }
    }

    async fn load(&self, store: &BaselineStore, ids: &[u64]) -> Result<Vec<Option<Row>>, BoxError> {
        let as_of = self.now();
        let rows = self.meter.query(ids, &Call::new(as_of, ())).await?;
        let writes = ids.iter().zip(&rows).map(|(&id, row)| async move {
            let Some(life) = self.life(row.is_some(), as_of) else { return Ok(()) };
            store.set(&self.key(id, as_of), serde_json::to_string(row)?, life).await
        });
        try_join_all(writes).await?;
        Ok(rows)
    }

    fn key(&self, id: u64, time: Timestamp) -> String {
        let new_day = self.midnight.is_some_and(|midnight| time >= midnight.instant);
        let day = u8::from(new_day && self.style == Style::Plain);
        format!("{}:{day}:{id}", self.prefix)
    }

    /// How long to keep what was loaded for `as_of`, if at all.
    fn life(&self, is_row: bool, as_of: Timestamp) -> Option<Duration> {
        let spread = self.ttl.mul_f64(JITTER * fastrand::f64());
        match (self.style, self.midnight) {
            (Style::Plain, _) => is_row.then_some(self.ttl),
            (Style::Textbook, _) if !is_row => Some(ABSENT_TTL),
            (Style::Textbook, Some(Midnight { instant, .. })) if as_of < instant => {
                // Half the usual spread, since every moment of it is stale.
                self.now().duration_until(instant + spread / 2).try_into().ok()
            }
            (Style::Textbook, _) => Some(self.ttl - spread),
        }
    }

    fn now(&self) -> Timestamp {
        self.midnight.map_or_else(Timestamp::now, |midnight| midnight.earliest_now())
    }
}

/// `Some(None)` is a cached absence.
async fn cached(store: &BaselineStore, key: &str) -> Result<Option<Option<Row>>, BoxError> {
    Ok(store.get(key).await?.map(|text| serde_json::from_str(&text)).transpose()?)
}
