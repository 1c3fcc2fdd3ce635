//! Reads that the shared tier answers, beside the `redis` crate.

use std::sync::Arc;

use snowshed::ShedBuilder;
use testkit::{Redis, eventually_async};

use super::cache_aside::CacheAside;
use super::callers::{Caller, rate};
use super::local::moka;
use super::origin::Origin;
use super::{Node, on, redis};
use crate::item::{Item, SIZE};
use crate::keys::{shuffled, zipf};
use crate::measure::medians;
use crate::table::{Row, Unit::PerSecond};

const PEER: &str = "`redis` crate `GET`";

pub async fn hits() {
    beside_get("", SIZE, 100_000).await.times(1.0).print();
}

pub async fn sizes() {
    beside_get(", 16-byte values", 16, 50_000).await.print();
    beside_get(", 1 MB values", 1_000_000, 300).await.print();
}

async fn beside_get(variant: &str, size: usize, keys: u64) -> Row {
    let (redis, origin, ids) = (redis(), Origin::instant(size), shuffled(0..keys));
    let peer = CacheAside::connect(&redis, &origin).await;
    rate(&peer, &ids).await;
    fill(&redis, &origin, keys).await;
    let [ours, theirs] =
        medians(5, async || [read_once(on(&redis), &origin, &ids).await, rate(&peer, &ids).await])
            .await;
    assert_eq!(origin.take_loads(), 0, "some reads missed");
    Row::new(format!("Shared-tier hit, 256 callers{variant}"), PerSecond, ours).beside(PEER, theirs)
}

/// Puts the ids below `keys` in the shared tier. A node may drop fills when Redis falls behind, so
/// new ones go on until none has anything to load.
async fn fill(redis: &Redis, origin: &Origin, keys: u64) {
    eventually_async("the shared tier has every key", async || {
        origin.take_loads();
        let node = Node::start(on(redis), origin).await;
        node.items.warm(0..keys).await.expect("warming");
        node.shed.close().await;
        origin.take_loads() == 0
    })
    .await;
}

/// The rate at which a new node reads each id once. It pays for filling its local tier.
pub async fn read_once(settings: ShedBuilder, origin: &Origin, ids: &[u64]) -> f64 {
    let node = Node::start(settings, origin).await;
    let rate = rate(&node.items, ids).await;
    let reads = node.status().reads;
    assert_eq!(reads.shared, ids.len() as u64, "some reads were not shared hits: {reads:?}");
    node.shed.close().await;
    rate
}

#[derive(Clone)]
struct TwoTiers(moka::future::Cache<u64, Arc<Item>>, CacheAside);

impl Caller for TwoTiers {
    async fn call(&mut self, id: u64) {
        let Self(local, shared) = self;
        assert_eq!(local.get_with(id, async { Arc::new(shared.get(id).await) }).await.id, id);
    }
}

pub async fn overflow() {
    const KEYS: u64 = 100_000;
    let (redis, origin, ids) = (redis(), Origin::instant(SIZE), zipf(KEYS, 400_000));
    let memory = Node::memory_for(KEYS as usize / 10, &origin).await;
    let shared = CacheAside::connect(&redis, &origin).await;
    rate(&shared, &shuffled(0..KEYS)).await;
    fill(&redis, &origin, KEYS).await;
    let node = Node::start(on(&redis).memory(memory), &origin).await;
    let peer = TwoTiers(moka(KEYS / 10), shared);
    let [ours, theirs] =
        medians(3, async || [rate(&node.items, &ids).await, rate(&peer, &ids).await]).await;
    assert_eq!(origin.take_loads(), 0, "some reads missed the shared tier");
    Row::new("Zipf reads of ten times the local tier", PerSecond, ours)
        .beside("moka before Redis", theirs)
        .print();
}
