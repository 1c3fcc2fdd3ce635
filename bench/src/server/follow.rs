//! Servers that follow PostgreSQL.

use redis::aio::MultiplexedConnection;
use redis::cmd;
use testkit::{Redis, eventually_async};

use super::{Node, Setup};
use crate::client;
use crate::database::Database;
use crate::library::redis;
use crate::machine::Core;
use crate::measure::{medians, percentile, seconds};
use crate::table::Row;
use crate::table::Unit::{Bytes, Seconds};

const UPDATE: &str = "SET LOCAL synchronous_commit = on; UPDATE items SET body = reverse(body)";

pub async fn sync() {
    let (database, redis) = (Database::with([1]).await, redis());
    database.postgres.execute("CREATE TABLE unread AS SELECT * FROM items");
    let fleet = start(3, &database, &redis).await;
    let writer = database.pool.get().await.expect("a connection");
    let mut clients = futures_util::future::join_all(fleet.iter().map(Node::client)).await;
    let [ours, commit, delete] = medians(3, async || {
        let mut times = [const { Vec::new() }; 3];
        for turn in 0..300 {
            let client = &mut clients[turn % fleet.len()];
            times[0].push(seconds(sync_on(client)).await);
            let update = UPDATE.replace("items", "unread");
            times[1]
                .push(seconds(async { writer.batch_execute(&update).await.expect("SQL") }).await);
            let mut delete = cmd("DEL");
            let delete = delete.arg(client::key(1)).exec_async(client);
            times[2].push(seconds(async { delete.await.expect("DEL") }).await);
        }
        times.map(|times| percentile(times, 50))
    })
    .await;
    Row::new("`SHED.SYNC` on 3 idle nodes, p50", Seconds, ours)
        .beside("a commit and a `DEL`", commit + delete)
        .times(0.33)
        .print();
}

pub async fn huge_transaction(millions: String) {
    let millions: u64 = millions.parse().unwrap_or(10);
    let (database, redis) = (Database::with([]).await, redis());
    database.postgres.execute("ALTER SYSTEM SET max_wal_size = '16GB'; SELECT pg_reload_conf()");
    let node = start(1, &database, &redis).await.remove(0);
    let (mut client, rows) = (node.client().await, millions * 1_000_000);
    assert_eq!(client::get_all(&mut client, &[rows]).await, [None]);

    // PostgreSQL takes about ten seconds to decode each million.
    client.set_response_timeout(std::time::Duration::from_secs(600));
    let before = node.pid().reset_peak_rss();
    database
        .postgres
        .execute(&format!("INSERT INTO items SELECT n, 'new' FROM generate_series(1, {rows}) n"));
    let time = seconds(sync_on(&mut client)).await;
    assert_ne!(client::get_all(&mut client, &[rows]).await, [None], "the last row was missed");
    assert_eq!(node.metric(r#"cause="bulk""#).await, 1.0, "the leader didn't read it to its end");

    let what = format!("A transaction of {millions} million rows");
    Row::new(
        format!("{what}, growth of the leader's memory"),
        Bytes,
        node.pid().peak_rss() - before,
    )
    .at_most(64e6)
    .print();
    Row::new(format!("{what}, from its commit until `SHED.SYNC` returns"), Seconds, time).print();
}

pub(super) async fn start(nodes: usize, database: &Database, redis: &Redis) -> Vec<Node> {
    let publish =
        "ALTER TABLE items REPLICA IDENTITY FULL; CREATE PUBLICATION snowshed FOR TABLE items";
    database.postgres.execute(publish);
    let mut fleet = Vec::new();
    for _ in 0..nodes {
        fleet.push(Setup::postgres(redis, database).following().on(Core::Client).start().await);
    }
    for node in &fleet {
        eventually_async("it follows", async || node.metric("follow_behind").await == 0.0).await;
    }
    fleet
}

async fn sync_on(client: &mut MultiplexedConnection) {
    cmd("SHED.SYNC").exec_async(client).await.expect("SHED.SYNC");
}
