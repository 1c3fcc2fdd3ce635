//! A million distinct missing ids against a million rows, on two nodes whose tiers are nearly full.
//! Rows have even ids and the missing ones are odd, so no key rule could tell them apart.

use futures_util::future::join_all;
use snowshed::FilterKind;

use super::{Node, Setup};
use crate::client::{check_rows, get_all};
use crate::database::Database;
use crate::keys::shuffled;
use crate::library::redis;
use crate::measure::seconds;
use crate::table::{Row, Unit};

const ROWS: u64 = 1_000_000;
const CACHED: usize = 100_000;
/// A little more than the cached rows need.
const MEMORY: usize = 28 << 20;
const DEPTH: usize = 1000;

pub async fn run() {
    let real: Vec<_> = (0..ROWS).map(|row| 2 * row).collect();
    let missing = shuffled(real.iter().map(|id| id + 1));
    let database = Database::with(real.clone()).await;
    for kind in FilterKind::ALL {
        attack(kind, &database, &real, &missing).await;
    }
}

async fn attack(kind: FilterKind, database: &Database, real: &[u64], missing: &[u64]) {
    let redis = redis();
    let filter = format!("filter = {{ keys = 'SELECT id FROM items', kind = '{kind}' }}");
    let setup = Setup::postgres(&redis, database).with(&filter).memory(MEMORY);
    let nodes = [setup.start().await, setup.start().await];
    let read_cached = async || join_all(nodes.iter().map(|node| read(node, &real[..CACHED]))).await;
    read_cached().await;
    let used: u64 = redis.info("used_memory").and_then(|used| used.parse().ok()).expect("a size");
    let limit = (used + used / 10).to_string();
    redis.command(&["CONFIG", "SET", "maxmemory-policy", "allkeys-lru", "maxmemory", &limit]);

    let total = async |metric| nodes[0].metric(metric).await + nodes[1].metric(metric).await;
    let (loaded, local) = ("snowshed_keys_loaded_total", r#"source="local""#);
    let before = total(loaded).await;
    database.take_loads().await;
    let halves = nodes.iter().zip(missing.chunks(missing.len() / 2));
    let time = seconds(join_all(halves.map(|(node, ids)| read_missing(node, ids)))).await;
    let (reached, queries) = (total(loaded).await - before, database.take_loads().await.queries);

    let before = total(local).await;
    read_cached().await;
    let lost_locally = (2 * CACHED) as f64 - (total(local).await - before);
    let evicted = redis.info("evicted_keys").and_then(|keys| keys.parse().ok()).expect("a count");
    redis.command(&["CONFIG", "SET", "maxmemory", "0"]);
    let served = join_all(nodes.iter().map(|node| read(node, real))).await.into_iter().min();

    let row =
        |what, unit, ours| Row::new(format!("Penetration, {kind} filter, {what}"), unit, ours);
    row("missing ids answered", Unit::PerSecond, ROWS as f64 / time).print();
    row("ids that reach PostgreSQL", Unit::Share, reached / ROWS as f64).at_most(0.003).print();
    row("queries", Unit::Count, queries as f64).print();
    row("rows evicted from local tiers", Unit::Count, lost_locally).at_most(0.0).print();
    row("keys evicted from Redis", Unit::Count, evicted).at_most(0.0).print();
    row("real rows that each node serves", Unit::Count, served.unwrap_or(0) as f64)
        .at_least(ROWS as f64)
        .print();
}

/// Gives the number of rows that it read and checked.
async fn read(node: &Node, ids: &[u64]) -> usize {
    let (mut client, mut checked) = (node.client().await, 0);
    for ids in ids.chunks(DEPTH) {
        check_rows(&mut client, ids).await;
        checked += ids.len();
    }
    checked
}

async fn read_missing(node: &Node, ids: &[u64]) {
    let mut client = node.client().await;
    for ids in ids.chunks(DEPTH) {
        assert!(get_all(&mut client, ids).await.iter().all(Option::is_none), "a row from nowhere");
    }
}
