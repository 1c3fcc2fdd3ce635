//! 200 callers on four nodes miss one key. What does waiting for another node's load cost?

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use testkit::Redis;
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::cache_aside::Locked;
use super::callers::Caller;
use super::origin::{Load, Origin};
use super::{Node, redis};
use crate::measure::{medians, percentile};
use crate::table::{Row, Unit};

const NODES: usize = 4;
const CALLERS_EACH: usize = 50;
const PEER: &str = "`SET NX` lock, polled every 5 ms";

pub async fn run() {
    let (redis, load) = (redis(), watch::Sender::new(Load::Running));
    let origin = Origin::slow(&load);
    let ours: Vec<_> =
        Node::fleet(NODES, &redis, &origin).await.into_iter().map(|node| node.items).collect();
    let mut theirs = Vec::new();
    for _ in 0..NODES {
        theirs.push(Locked::connect(&redis, &origin).await);
    }

    let [p99, their_p99] =
        medians(3, async || [p99(&ours, &load).await, p99(&theirs, &load).await]).await;
    Row::new("A waiter on another node, p99 after the load ends", Unit::Seconds, p99)
        .beside(PEER, their_p99)
        .at_most(0.002)
        .print();

    let time = Duration::from_millis(200);
    let [sent, their_sent] = medians(3, async || {
        [
            commands(&redis, stampede(&ours, &load, time)).await,
            commands(&redis, stampede(&theirs, &load, time)).await,
        ]
    })
    .await;
    Row::new("Commands sent to Redis while 200 callers wait 200 ms", Unit::Count, sent)
        .beside(PEER, their_sent)
        .target("< 50", sent < 50.0)
        .print();
}

async fn p99(nodes: &[impl Caller], load: &watch::Sender<Load>) -> f64 {
    let mut delays = Vec::new();
    for round in 0..120 {
        // Loads of varied lengths don't fall into step with a poll.
        delays.extend(stampede(nodes, load, Duration::from_millis(3 + round % 6)).await);
    }
    percentile(delays, 99)
}

/// The first node loads a new key. Gives how long after the load each other node's callers returned.
async fn stampede(nodes: &[impl Caller], load: &watch::Sender<Load>, time: Duration) -> Vec<f64> {
    let id = fastrand::u64(..1 << 60);
    let call_on = |nodes: &[_]| {
        let callers = nodes.iter().cycle().take(nodes.len() * CALLERS_EACH).cloned();
        callers.map(|caller| call(caller, id)).collect::<JoinSet<_>>()
    };
    load.send_replace(Load::WillTake(time));
    let loaders = call_on(&nodes[..1]);
    drop(load.subscribe().wait_for(|load| !matches!(load, Load::WillTake(_))).await);
    let returns = call_on(&nodes[1..]).join_all().await;
    loaders.join_all().await;
    let Load::Ended(end) = *load.borrow() else { panic!("the load has not ended") };
    returns.into_iter().map(|time| (time - end).as_secs_f64()).collect()
}

async fn call(mut caller: impl Caller, id: u64) -> Instant {
    caller.call(id).await;
    Instant::now()
}

/// Counts all that clients send during `work`, presence included. A script is one command.
async fn commands(redis: &Redis, work: impl Future) -> f64 {
    let mut monitor = TcpStream::connect(("127.0.0.1", redis.port())).expect("connect to Redis");
    monitor.write_all(b"MONITOR\r\n").expect("MONITOR");
    let mut lines = BufReader::new(&monitor).lines().map(|line| line.expect("a line"));
    assert_eq!(lines.next().as_deref(), Some("+OK"));
    work.await;
    let mut marker = TcpStream::connect(("127.0.0.1", redis.port())).expect("connect to Redis");
    marker.write_all(b"ECHO the-end\r\n").expect("ECHO");
    let seen = lines.take_while(|line| !line.ends_with("\"the-end\""));
    seen.filter(|line| !line.contains(" lua] ")).count() as f64
}
