//! Resident memory for each of a million entries, beyond its 8-byte key and 100-byte value.

use std::borrow::Cow;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use snowshed::{BoxError, Value};

use super::local::moka;
use super::{on, redis};
use crate::item::{SIZE, body};
use crate::machine::Pid;
use crate::measure::apart;
use crate::table::{Row, Unit::Bytes};

const ENTRIES: u64 = 1_000_000;
const STEP: u64 = 5000;

/// A value that takes exactly its size, so that all else is the cache's.
#[derive(PartialEq)]
struct Flat([u8; SIZE]);

impl Flat {
    fn new(id: u64) -> Self {
        Self::decode(&body(id, SIZE)).expect("a body")
    }
}

impl Value for Flat {
    fn encode(&self) -> Result<Cow<'_, [u8]>, BoxError> {
        Ok(Cow::Borrowed(&self.0))
    }

    fn decode(bytes: &[u8]) -> Result<Self, BoxError> {
        Ok(Self(bytes.try_into()?))
    }
}

pub async fn run() {
    let [ours, counted] = apart("snowshed", in_snowshed()).await;
    let [moka] = apart("moka", in_moka()).await;
    let [quick] = apart("quick_cache", in_quick_cache()).await;
    let what = "Memory an entry, beyond key and value";
    Row::new(what, Bytes, ours).beside("moka", moka).at_most(100.0).print();
    Row::new(what, Bytes, ours).beside("bare quick_cache", quick).print();
    Row::new(format!("{what}, as counted against `memory`"), Bytes, counted).print();
}

fn overhead(bytes: f64) -> f64 {
    bytes / ENTRIES as f64 - (size_of::<u64>() + SIZE) as f64
}

async fn in_snowshed() -> [f64; 2] {
    let redis = redis();
    let shed = on(&redis).memory(1 << 30).build().expect("valid settings");
    let cache = shed.cache::<u64, Flat>("item").build_batch(async |ids: Vec<u64>| {
        Ok::<_, Infallible>(ids.into_iter().map(|id| (id, Flat::new(id))))
    });
    shed.ready().await.expect("the node attaches");
    let before = Pid::own().rss();
    // In steps, so that what waits for Redis is not taken for the entries' memory.
    for first in (0..ENTRIES).step_by(STEP as usize) {
        cache.warm(first..first + STEP).await.expect("warming");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    let held = |id| cache.peek(&id, |value, _| value == Some(&Flat::new(id))) == Some(true);
    assert!((0..ENTRIES).all(held), "the local tier lacks some entries");
    let counted = shed.status().memory_used as f64;
    [Pid::own().rss() - before, counted].map(overhead)
}

async fn in_moka() -> [f64; 1] {
    let before = Pid::own().rss();
    let cache = moka(ENTRIES);
    for id in 0..ENTRIES {
        cache.insert(id, Arc::new(Flat::new(id))).await;
    }
    cache.run_pending_tasks().await;
    assert_eq!(cache.entry_count(), ENTRIES);
    [overhead(Pid::own().rss() - before)]
}

async fn in_quick_cache() -> [f64; 1] {
    let before = Pid::own().rss();
    let cache = quick_cache::sync::Cache::new(ENTRIES as usize * 21 / 20);
    (0..ENTRIES).for_each(|id| cache.insert(id, Arc::new(Flat::new(id))));
    assert_eq!(cache.len() as u64, ENTRIES);
    [overhead(Pid::own().rss() - before)]
}
