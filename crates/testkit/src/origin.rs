//! An in-memory table that counts what is asked of it.
//!
//! A call is counted, reads its rows, waits at a gate, sleeps for the delay, and then fails if the origin is failing.
//! So a slow load returns the rows as they were when it began.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::gate::{Barrier, Gate};

/// The error of an origin that was told to fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OriginDown;

impl std::fmt::Display for OriginDown {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("the origin is down")
    }
}

impl std::error::Error for OriginDown {}

/// A table of text keys and values. Clones share it.
#[derive(Clone, Default)]
pub struct CountingOrigin(Arc<Mutex<Table>>);

#[derive(Default)]
struct Table {
    rows: BTreeMap<String, String>,
    delay: Duration,
    failing: bool,
    failing_keys: HashSet<String>,
    hanging_keys: HashSet<String>,
    barriers: Vec<Barrier>,
    calls: usize,
    loads: HashMap<String, usize>,
    running: usize,
    peak: usize,
}

impl CountingOrigin {
    /// An empty table.
    pub fn new() -> Self {
        Self::default()
    }

    /// A table with these rows.
    pub fn with_rows(rows: impl IntoIterator<Item = (impl ToString, impl ToString)>) -> Self {
        let origin = Self::new();
        rows.into_iter().for_each(|(key, value)| origin.set(key, value));
        origin
    }

    /// Inserts or changes a row.
    pub fn set(&self, key: impl ToString, value: impl ToString) {
        self.0.lock().rows.insert(key.to_string(), value.to_string());
    }

    /// Deletes a row.
    pub fn delete(&self, key: impl ToString) {
        self.0.lock().rows.remove(&key.to_string());
    }

    /// A row's value, with no load counted.
    pub fn row(&self, key: impl ToString) -> Option<String> {
        self.0.lock().rows.get(&key.to_string()).cloned()
    }

    /// Every key, in order, with no load counted.
    pub fn keys(&self) -> Vec<String> {
        self.0.lock().rows.keys().cloned().collect()
    }

    /// Makes calls that begin from now on take this long, on tokio's clock.
    pub fn set_delay(&self, delay: Duration) {
        self.0.lock().delay = delay;
    }

    /// Makes calls that end from now on fail, or succeed again.
    pub fn set_failing(&self, failing: bool) {
        self.0.lock().failing = failing;
    }

    /// Makes every call that has this key fail.
    pub fn fail_for(&self, key: impl ToString) {
        self.0.lock().failing_keys.insert(key.to_string());
    }

    /// Makes every call that has this key run for ever.
    pub fn hang_for(&self, key: impl ToString) {
        self.0.lock().hanging_keys.insert(key.to_string());
    }

    /// Holds every call from now on.
    pub fn gate(&self) -> Gate {
        self.add_gate(usize::MAX)
    }

    /// Holds the next call only, so that later ones overtake it. Of several gates, the oldest takes a call.
    pub fn gate_next(&self) -> Gate {
        self.add_gate(1)
    }

    /// Loads one row.
    pub async fn load(&self, key: impl ToString) -> Result<Option<String>, OriginDown> {
        Ok(self.call(vec![key.to_string()]).await?.into_values().next())
    }

    /// Loads the rows that exist among `keys`, in one call.
    pub async fn load_many(
        &self,
        keys: impl IntoIterator<Item = impl ToString>,
    ) -> Result<HashMap<String, String>, OriginDown> {
        let keys = keys.into_iter().map(|key| key.to_string()).collect();
        self.call(keys).await
    }

    /// How many calls have begun. A batch is one call.
    pub fn calls(&self) -> usize {
        self.0.lock().calls
    }

    /// How many times `key` was asked for.
    pub fn loads(&self, key: impl ToString) -> usize {
        self.0.lock().loads.get(&key.to_string()).copied().unwrap_or(0)
    }

    /// How many keys were asked for, over all calls.
    pub fn total_loads(&self) -> usize {
        self.0.lock().loads.values().sum()
    }

    /// How many calls have begun, and neither ended nor been cancelled.
    pub fn running(&self) -> usize {
        self.0.lock().running
    }

    /// The most calls that ever ran at once.
    pub fn peak_concurrency(&self) -> usize {
        self.0.lock().peak
    }

    /// Starts the counts afresh.
    pub fn reset_counts(&self) {
        let mut table = self.0.lock();
        (table.calls, table.peak) = (0, table.running);
        table.loads.clear();
    }

    fn add_gate(&self, capacity: usize) -> Gate {
        let (gate, barrier) = Gate::new(capacity);
        self.0.lock().barriers.push(barrier);
        gate
    }

    async fn call(&self, keys: Vec<String>) -> Result<HashMap<String, String>, OriginDown> {
        let (rows, barrier, delay) = {
            let mut table = self.0.lock();
            table.count(&keys);
            let rows = keys
                .iter()
                .filter_map(|key| Some((key.clone(), table.rows.get(key)?.clone())))
                .collect();
            (rows, table.barriers.iter().find(|barrier| barrier.catches()).cloned(), table.delay)
        };
        let _running = Running(self);
        if let Some(barrier) = barrier {
            barrier.released().await;
        }
        if !delay.is_zero() {
            tokio::time::sleep(delay).await;
        }
        let has_any = |bad: &HashSet<String>| keys.iter().any(|key| bad.contains(key));
        if has_any(&self.0.lock().hanging_keys) {
            std::future::pending::<()>().await;
        }
        let table = self.0.lock();
        if table.failing || has_any(&table.failing_keys) { Err(OriginDown) } else { Ok(rows) }
    }
}

impl Table {
    fn count(&mut self, keys: &[String]) {
        self.calls += 1;
        self.running += 1;
        self.peak = self.peak.max(self.running);
        for key in keys {
            *self.loads.entry(key.clone()).or_default() += 1;
        }
    }
}

struct Running<'a>(&'a CountingOrigin);

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.0.0.lock().running -= 1;
    }
}
