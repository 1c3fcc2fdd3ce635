//! Invalidation in a large fleet where every node has a writer, as with a fleet of application workers.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use redis::aio::MultiplexedConnection;
use redis::cmd;

use super::Node;
use super::rows::Rows;
use crate::client;
use crate::library::redis;
use crate::machine::{Core, Pid};
use crate::measure::{medians, percentile, seconds};
use crate::table::Row;
use crate::table::Unit::{PerSecond, Seconds};

const NODES: usize = 64;
const PASS: Duration = Duration::from_secs(2);

/// `earlier` is the `snowshed` binary of another release, to run as the peer.
pub async fn run(earlier: String) {
    let ours = measure(None).await;
    let peer = if earlier.is_empty() { None } else { Some(measure(Some(earlier.into())).await) };
    let row = |index: usize, what, unit| {
        let row = Row::new(
            format!("`DEL` from a writer on each of {NODES} servers, {what}"),
            unit,
            ours[index],
        );
        peer.iter().fold(row, |row, peer| row.beside("the other release", peer[index]))
    };
    row(0, "calls", PerSecond).times(peer.map(|_| 4.0)).print();
    row(1, "p50", Seconds).print();
    row(2, "p99", Seconds).at_most(0.03).print();
    row(3, "Redis CPU for each", Seconds).print();
}

async fn measure(program: Option<PathBuf>) -> [f64; 4] {
    let (rows, redis) = (Rows::usual(), redis());
    let mut nodes = Vec::<Node>::new();
    for core in [Core::Client, Core::Server].into_iter().cycle().take(NODES) {
        nodes.push(rows.setup(&redis).on(core).program(program.clone()).start().await);
    }
    let mut writers = join_all(nodes.iter().map(Node::client)).await;
    // The first ones wait until the fleet's epoch is old enough.
    join_all(writers.iter_mut().map(delete)).await;

    let (redis, mut calls) = (Pid::of(&redis), NODES);
    let figures = medians(5, async || {
        let (started, cpu) = (Instant::now(), redis.cpu_seconds());
        let write = async |writer: &mut MultiplexedConnection| {
            let mut times = Vec::new();
            while started.elapsed() < PASS {
                times.push(seconds(delete(writer)).await);
            }
            times
        };
        let times = join_all(writers.iter_mut().map(write)).await.concat();
        let (count, rate) = (times.len(), times.len() as f64 / started.elapsed().as_secs_f64());
        calls += count;
        let cpu = (redis.cpu_seconds() - cpu) / count as f64;
        [rate, percentile(times.clone(), 50), percentile(times, 99), cpu]
    })
    .await;
    for node in &nodes {
        assert_eq!(
            node.metric("snowshed_invalidations_total").await,
            calls as f64,
            "a node missed some"
        );
    }
    figures
}

async fn delete(writer: &mut MultiplexedConnection) {
    let mut command = cmd("DEL");
    command.arg(client::key(fastrand::u32(..)));
    assert_eq!(command.query_async::<usize>(writer).await.expect("DEL"), 1);
}
