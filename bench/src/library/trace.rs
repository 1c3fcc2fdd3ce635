//! Recorded reads through the library.

use snowshed::Shed;

use super::cache_aside::CacheAside;
use super::callers::{Caller, rate};
use super::local::moka;
use super::origin::Origin;
use super::{Node, on, redis};
use crate::database::Database;
use crate::item::SIZE;
use crate::keys::Trace;
use crate::measure::medians;
use crate::table::{Row, Unit};

/// The whole trace from a cold start, by 256 callers.
pub async fn speed(path: String) {
    let Trace { name, reads, distinct } = Trace::read(&path);
    let (database, redis) = (Database::with(distinct.clone()).await, redis());
    let origin = Origin::postgres(&database);
    let [ours, queries, theirs, their_queries] = medians(3, async || {
        redis.command(&["FLUSHALL"]);
        let node = Node::start(on(&redis), &origin).await;
        let ours = rate(&node.items, &reads).await;
        node.shed.close().await;
        let loads = database.take_loads().await;
        assert_eq!(loads.rows, distinct.len() as u64, "each key loads once");
        redis.command(&["FLUSHALL"]);
        let theirs = rate(&CacheAside::connect(&redis, &origin).await, &reads).await;
        [ours, loads.queries as f64, theirs, database.take_loads().await.queries as f64]
    })
    .await;
    let (what, peer) = (format!("Trace {name}, PostgreSQL"), "cache-aside on Redis");
    Row::new(&what, Unit::PerSecond, ours).beside(peer, theirs).times(10.0).print();
    Row::new(format!("{what}, queries"), Unit::Count, queries).beside(peer, their_queries).print();
}

/// One read at a time. The store has no say in eviction, so the embedded one saves time here.
pub async fn hit_ratio(path: String) {
    let Trace { name, reads, distinct } = Trace::read(&path);
    let origin = Origin::instant(SIZE);
    let memory = Node::memory_for(distinct.len().div_ceil(10), &origin).await;
    let mut node = Node::start(Shed::builder().memory(memory), &origin).await;
    for &id in &reads {
        node.items.call(id).await;
    }
    let status = node.status();
    let (moka, quick) =
        (moka(status.entries as u64), quick_cache::sync::Cache::new(status.entries));
    let (mut moka_hits, mut quick_hits) = (0, 0);
    for &id in &reads {
        moka_hits += u64::from(!moka.entry(id).or_insert(()).await.is_fresh());
        // Left to itself, moka evicts late, and so holds more than its capacity.
        moka.run_pending_tasks().await;
        match quick.get(&id) {
            Some(()) => quick_hits += 1,
            None => quick.insert(id, ()),
        }
    }
    let [ours, moka, quick] =
        [status.reads.local, moka_hits, quick_hits].map(|hits| hits as f64 / reads.len() as f64);
    let what = format!("Trace {name}, local hit ratio with {} entries", status.entries);
    for (peer, theirs) in [("moka", moka), ("quick_cache", quick)] {
        let row = Row::new(&what, Unit::HitRatio, ours).beside(peer, theirs);
        row.at_least(theirs - 0.01).print();
    }
}
