//! Following a backlog in MariaDB's binary log, on three nodes that each hold some of the changed keys.

use std::process::Command;
use std::time::{Duration, Instant};

use testkit::{Database, MariaDb, PASSWORD, USER};

use super::follow::{BACKLOG, Node, ROWS_IN_A_COMMIT, catch_up, cutovers, hold, sample, start};
use super::{on, redis};
use crate::item::SIZE;
use crate::machine::{self, Core};
use crate::measure::medians;
use crate::table::Row;
use crate::table::Unit::PerSecond;

pub async fn run() {
    let (database, redis) = (Core::Server.start(MariaDb::start).database(), redis());
    database.execute(&format!(
        "SET GLOBAL innodb_buffer_pool_size = 128 << 20;
         CREATE TABLE items (id bigint PRIMARY KEY, body text);
         INSERT INTO items SELECT seq, rpad(seq, {SIZE}, '.') FROM seq_0_to_{}",
        BACKLOG - 1
    ));
    // The backlog is written while the nodes' thread is blocked, which must not cost the leader its lease.
    // A new fleet waits for this long too.
    let node = || on(&redis).liveness(Duration::from_secs(30));
    let fleet = start(&database, &(database.url() + "?sslmode=disable"), node).await;
    let at_the_start = cutovers(&fleet);

    let [ours, theirs] = medians(3, async || backlog(&database, &fleet).await).await;
    let row =
        || Row::new("Following a backlog in the binary log on 3 nodes, rows", PerSecond, ours);
    row().beside("`mariadb-binlog --verbose`", theirs).times(0.7).print();
    row().at_least(100_000.0).print();
    assert_eq!(cutovers(&fleet), at_the_start, "rows were not followed one by one");
}

/// Both sides read the same file of the log from the server, and decode its rows.
async fn backlog(database: &Database, fleet: &[Node]) -> [f64; 2] {
    let file = database.query("FLUSH BINARY LOGS; SHOW MASTER STATUS").remove(0).remove(0);
    hold(fleet, sample()).await;
    fleet[0].shed.sync().await.expect("a sync");
    let commits = (0..BACKLOG).step_by(ROWS_IN_A_COMMIT as usize).map(|low| {
        format!(
            "UPDATE items SET body = concat(reverse(body), '!') WHERE id >= {low} AND id < {low} + {ROWS_IN_A_COMMIT};\n"
        )
    });
    database.execute(&commits.collect::<String>());
    let ours = catch_up(fleet).await;

    let mut peer = Command::new("mariadb-binlog");
    peer.args(
        "--no-defaults --read-from-remote-server --host=127.0.0.1 --skip-ssl --verbose \
         --base64-output=DECODE-ROWS --result-file=/dev/null"
            .split(' '),
    );
    peer.args([format!("--port={}", database.port()), format!("--user={USER}"), file]);
    peer.env("MYSQL_PWD", PASSWORD);
    let started = Instant::now();
    let peer =
        tokio::task::spawn_blocking(move || Core::Client.start(|| machine::output(&mut peer)));
    peer.await.expect("mariadb-binlog");
    [ours, started.elapsed().as_secs_f64()].map(|time| BACKLOG as f64 / time)
}
