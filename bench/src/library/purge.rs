//! Tags: what a purge costs beside a Redis set of keys for each tag, and what a tag adds to a hit.

use snowshed::{BoxError, Call, Loaded, Loader};
use testkit::Redis;

use super::local::time_each;
use super::{Node, on, redis};
use crate::client;
use crate::item::{Item, SIZE, body};
use crate::keys::{KEYS, zipf};
use crate::machine::Pid;
use crate::measure::{medians, seconds};
use crate::table::{Row, Unit::Seconds};

const VALUES: u64 = 100_000;
const TAG: &str = "catalog";

/// Deletes a set's keys and the set, atomically, so that no key is added in between.
const PURGE_SET: &str = "
    local keys = redis.call('SMEMBERS', KEYS[1])
    for at = 1, #keys, 1000 do redis.call('UNLINK', unpack(keys, at, math.min(at + 999, #keys))) end
    redis.call('UNLINK', KEYS[1])
    return #keys";

/// Gives each row a tag of its own and one that all share, if `tags` is set.
struct Rows {
    tags: bool,
}

impl Loader<u64, Item> for Rows {
    async fn load(&self, ids: &[u64], _: &Call) -> Result<Vec<Loaded<Item>>, BoxError> {
        let load = |&id| {
            let row = Loaded::Row(Item::new(id, SIZE));
            if self.tags { row.tagged([TAG.to_owned(), format!("own:{id}")]) } else { row }
        };
        Ok(ids.iter().map(load).collect())
    }
}

async fn node(redis: &Redis, tags: bool) -> Node {
    let node = Node::with(on(redis), |cache| cache.build_with(Rows { tags })).await;
    node.outwait_epoch().await;
    node
}

pub async fn purge() {
    let (store, peer) = (redis(), redis());
    let fleet = [node(&store, true).await, node(&store, true).await];
    let [many, many_cpu, one_cpu, set, set_cpu] = medians(3, async || {
        let [many, many_cpu] = purge_ours(&fleet, &store, VALUES).await;
        let [_, one_cpu] = purge_ours(&fleet, &store, 1).await;
        let [set, set_cpu] = purge_set(&peer).await;
        [many, many_cpu, one_cpu, set, set_cpu]
    })
    .await;
    let what = "A purge of a tag on 100,000 values, 2 nodes";
    Row::new(what, Seconds, many).beside("a Redis set of keys", set).times(10.0).print();
    let cpu = || Row::new(format!("{what}, Redis CPU"), Seconds, many_cpu);
    cpu().beside("a Redis set of keys", set_cpu).print();
    cpu().beside("on one value", one_cpu).times(0.5).print();
}

/// The time until the purge returns, and Redis's CPU time meanwhile.
async fn purge_ours(fleet: &[Node], store: &Redis, values: u64) -> [f64; 2] {
    let held = || {
        let held_by =
            |node: &Node| (0..values).filter_map(|id| node.items.peek(&id, |_, _| ())).count();
        fleet.iter().map(held_by).sum::<usize>()
    };
    for node in fleet {
        node.items.warm(0..values).await.expect("warming");
    }
    assert_eq!(held(), fleet.len() * values as usize);
    let store = Pid::of(store);
    let before = store.cpu_seconds();
    let time = seconds(async { fleet[0].shed.purge([TAG]).await.expect("a purge") }).await;
    let cpu = store.cpu_seconds() - before;
    assert_eq!(held(), 0, "a node kept a purged value");
    [time, cpu]
}

async fn purge_set(peer: &Redis) -> [f64; 2] {
    let mut connection = client::connect(&peer.url()).await.expect("connect to Redis");
    for ids in Vec::from_iter(0..VALUES).chunks(1000) {
        let mut fills = redis::pipe();
        for &id in ids {
            fills.set_ex(client::key(id), body(id, SIZE), 300).sadd(TAG, client::key(id));
        }
        fills.exec_async(&mut connection).await.expect("SET and SADD");
    }
    let before = Pid::of(peer).cpu_seconds();
    let time = seconds(async {
        let mut purge = redis::cmd("EVAL");
        let deleted = purge.arg(PURGE_SET).arg(1).arg(TAG).query_async(&mut connection).await;
        assert_eq!(deleted, Ok(VALUES));
    })
    .await;
    [time, Pid::of(peer).cpu_seconds() - before]
}

pub async fn hits() {
    let (stores, ids) = ([redis(), redis()], zipf(KEYS, 1 << 18));
    let (tagged, plain) = tokio::join!(node(&stores[0], true), node(&stores[1], false));
    for node in [&tagged, &plain] {
        node.items.warm(0..KEYS).await.expect("warming");
        node.shed.purge(["unused"]).await.expect("a purge");
    }
    let time = async |node: &Node| {
        time_each(&ids, async |id| node.items.get(&id).await.expect("a read").expect("a row").id)
            .await
    };
    let [with, without] = medians(5, async || [time(&tagged).await, time(&plain).await]).await;
    let reads = tagged.status().reads;
    assert_eq!(reads.shared + reads.origin + reads.merged, 0, "some reads missed");
    Row::new("Local hit, two tags, `get`", Seconds, with)
        .beside("no tags", without)
        .times(0.95)
        .print();
}
