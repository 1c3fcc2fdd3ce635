//! Keys that no tier has, beside a lock for each key.

use snowshed::CacheBuilder;
use testkit::Redis;

use super::cache_aside::Locked;
use super::callers::{Caller, rate};
use super::origin::Origin;
use super::{Items, Node, on, redis};
use crate::database::Database;
use crate::item::{Item, SIZE};
use crate::keys::shuffled;
use crate::measure::{medians, seconds};
use crate::table::{Row, Unit::PerSecond};

pub async fn instant() {
    let (redis, origin, ids) = (redis(), Origin::instant(SIZE), shuffled(0..40_000));
    let [batches, singly, locked] = medians(5, async || {
        [
            ours(&redis, &origin, &ids, Origin::in_batches).await,
            ours(&redis, &origin, &ids, Origin::one_by_one).await,
            theirs(&redis, &origin, &ids).await,
        ]
    })
    .await;
    for (loader, ours) in [("batch", batches), ("one-key", singly)] {
        let what = format!("Cold keys, instant origin, {loader} loader");
        Row::new(what, PerSecond, ours).beside(Locked::NAME, locked).times(1.5).print();
    }
}

pub async fn postgres() {
    let database = Database::with(0..30_000).await;
    let (redis, origin, ids) = (redis(), Origin::postgres(&database), shuffled(0..30_000));
    let query = "SELECT body FROM items WHERE id = :key";
    let simple = Origin::query(&database, query);
    let limited = Origin::query(&database, &format!("{query} LIMIT 1"));
    let [closure, simple, limited, locked] = medians(5, async || {
        [
            ours(&redis, &origin, &ids, Origin::in_batches).await,
            ours(&redis, &simple, &ids, Origin::by_query).await,
            ours(&redis, &limited, &ids, Origin::by_query).await,
            theirs(&redis, &origin, &ids).await,
        ]
    })
    .await;
    for (how, ours) in
        [("", closure), (" by `:key`", simple), (" by `:key` with a `LIMIT`", limited)]
    {
        let what = format!("Cold keys{how}, PostgreSQL");
        Row::new(what, PerSecond, ours).beside(Locked::NAME, locked).times(5.0).print();
    }
}

async fn ours(
    redis: &Redis,
    origin: &Origin,
    ids: &[u64],
    build: fn(&Origin, CacheBuilder<u64, Item>) -> Items,
) -> f64 {
    redis.command(&["FLUSHALL"]);
    let node = Node::with(on(redis), |cache| build(origin, cache)).await;
    let rate = load_and_share(node, origin, ids).await;
    let stored: usize = redis.query(&["DBSIZE"]).expect("DBSIZE");
    assert!(stored >= ids.len(), "only {stored} keys reached the shared tier");
    rate
}

async fn theirs(redis: &Redis, origin: &Origin, ids: &[u64]) -> f64 {
    redis.command(&["FLUSHALL"]);
    load_once(&Locked::connect(redis, origin).await, origin, ids).await
}

/// The rate until the last fill has reached Redis, which closing waits for.
pub async fn load_and_share(node: Node, origin: &Origin, ids: &[u64]) -> f64 {
    let work = async {
        load_once(&node.items, origin, ids).await;
        node.shed.close().await;
    };
    ids.len() as f64 / seconds(work).await
}

async fn load_once(caller: &impl Caller, origin: &Origin, ids: &[u64]) -> f64 {
    let rate = rate(caller, ids).await;
    assert_eq!(origin.take_loads(), ids.len() as u64, "each key loads once");
    rate
}
