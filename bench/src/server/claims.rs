//! `SHED.CLAIM`: a hit beside a `GET`, and a claim with its fill beside a lock on Redis.

use redis::aio::MultiplexedConnection;
use redis::cmd;
use tokio::task::JoinSet;

use super::exchange::{CONNECTIONS, Load, bulk};
use super::rows::Rows;
use super::{Node, Setup};
use crate::client::{self, key};
use crate::item::{SIZE, body};
use crate::library::{UNLOCK, redis};
use crate::measure::{medians, seconds};
use crate::table::Row;
use crate::table::Unit::{PerSecond, Seconds};

/// Each caller's, in one pass.
const LOADS: u64 = 400;

pub async fn run() {
    let (store, peer) = (redis(), redis());
    let node = Setup::new(&store, "client://", "key = { type = 'int' }").start().await;
    hits(&node).await;

    let mut passes = 1..;
    for callers in [1, 16] {
        let unlock = peer.command(&["SCRIPT", "LOAD", UNLOCK]);
        let [ours, theirs] = medians(5, async || {
            let first = passes.next().expect("no end") << 32;
            let locked = |mut connection, id| {
                let unlock = unlock.clone();
                async move { lock_and_set(&mut connection, &unlock, id).await }
            };
            let claimed =
                |mut connection, id| async move { claim_and_fill(&mut connection, id).await };
            [
                rate(&node.url(), callers, first, claimed).await,
                rate(&peer.url(), callers, first, locked).await,
            ]
        })
        .await;
        Row::new(format!("Claim and fill, {callers} at a time"), PerSecond, ours)
            .beside("`SET NX`, `SET` and unlock on Redis", theirs)
            .times(1.0)
            .print();
    }
}

async fn hits(node: &Node) {
    let (rows, mut connection) = (Rows::usual(), node.client().await);
    for (name, _) in &rows.pairs {
        claim_and_fill(&mut connection, name.parse().expect("an id")).await;
    }
    let mut load = Load::open(node.resp, node.pid(), CONNECTIONS).await;
    for (what, depth) in [("64 deep", 64), ("not pipelined", 1)] {
        let gets = rows.gets(depth);
        let claims = rows.pipelines(depth, |to, name, value| {
            to.command(&["SHED.CLAIM", &key(name)], &format!("*2\r\n$3\r\nhit\r\n{}", bulk(value)));
        });
        let [claim, get] = medians(5, async || {
            [load.cpu_per_request(&claims).await, load.cpu_per_request(&gets).await]
        })
        .await;
        Row::new(format!("`SHED.CLAIM` hit, {what}"), Seconds, claim)
            .beside("`GET`", get)
            .times(0.9)
            .print();
    }
}

/// Cold keys a second, for callers that each have a connection.
async fn rate<F: Future<Output = ()> + Send + 'static>(
    url: &str,
    callers: u64,
    first: u64,
    load: impl Fn(MultiplexedConnection, u64) -> F,
) -> f64 {
    let mut work = Vec::new();
    for caller in 0..callers {
        let connection = client::connect(url).await.expect("a connection");
        let ids = (0..LOADS).map(|turn| first + caller * LOADS + turn);
        work.push(Vec::from_iter(ids.map(|id| load(connection.clone(), id))));
    }
    let in_turn = async |loads: Vec<F>| {
        for load in loads {
            load.await;
        }
    };
    (callers * LOADS) as f64
        / seconds(JoinSet::from_iter(work.into_iter().map(in_turn)).join_all()).await
}

async fn claim_and_fill(connection: &mut MultiplexedConnection, id: u64) {
    let (outcome, token): (String, String) =
        cmd("SHED.CLAIM").arg(key(id)).query_async(connection).await.expect("a claim");
    assert_eq!(outcome, "load");
    let filled = cmd("SHED.FILL").arg(token).arg(body(id, SIZE)).query_async(connection).await;
    assert_eq!(filled, Ok(1));
}

/// As few round trips as a claim has: the read goes with the lock, and the unlock with the fill.
async fn lock_and_set(connection: &mut MultiplexedConnection, unlock: &str, id: u64) {
    let (lock, token) = (format!("lock:{id}"), fastrand::u64(..));
    let mut take = redis::pipe();
    take.cmd("SET").arg(&lock).arg(token).arg(&["NX", "PX", "3000"]).get(key(id));
    assert_eq!(take.query_async(connection).await, Ok((true, None::<Vec<u8>>)));
    let mut finish = redis::pipe();
    finish
        .set_ex(key(id), body(id, SIZE), 300)
        .cmd("EVALSHA")
        .arg(unlock)
        .arg(1)
        .arg(&lock)
        .arg(token);
    finish.exec_async(connection).await.expect("SET and unlock");
}
