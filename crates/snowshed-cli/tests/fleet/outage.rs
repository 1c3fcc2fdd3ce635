//! Redis stalls, dies or was never up, and nodes leave.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread::sleep;
use std::time::{Duration, Instant};

use testkit::{CountingOrigin, HttpOrigin, Redis, Signal, eventually};

use crate::client::{Reply, command};
use crate::node::{Node, fleet, rows_from, wait_until_whole};
use crate::while_repeating;

/// Each row's value is its key.
fn numbers(count: usize) -> HttpOrigin {
    HttpOrigin::serving(CountingOrigin::with_rows((0..count).map(|key| (key, key))))
}

#[test]
fn a_stall_of_two_seconds_fails_no_read_and_leaves_local_hits_untouched() {
    const STALL: Duration = Duration::from_secs(2);
    let (redis, origin) = (Redis::start(), numbers(100));
    let nodes = fleet::<3>(&redis.url(), &rows_from(&origin, ""));
    let mut warm = nodes.each_ref().map(Node::client);
    let mut read_warm_key =
        || warm.iter_mut().for_each(|client| assert_eq!(client.call("GET row:0"), Reply::text(0)));
    read_warm_key();

    let (mut cold, mut slowest) = (Vec::new(), Duration::ZERO);
    let stalled = Instant::now();
    redis.pause();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            sleep(STALL.saturating_sub(stalled.elapsed()));
            redis.resume();
        });
        while stalled.elapsed() < STALL {
            let mut client = nodes[cold.len() % nodes.len()].client();
            client.send(&format!("GET row:{}", cold.len() + 1)).unwrap();
            cold.push(client);
            let started = Instant::now();
            read_warm_key();
            slowest = slowest.max(started.elapsed());
            sleep(STALL / 40);
        }
    });

    for (client, key) in cold.iter_mut().zip(1..) {
        assert_eq!(client.receive().unwrap(), Reply::text(key));
    }
    println!("{} cold reads; the slowest round of local hits took {slowest:.2?}", cold.len());
    assert!(cold.len() > 1, "local hits waited for Redis");
    assert_eq!(origin.total_loads(), 1 + cold.len());
    for node in &nodes {
        assert_eq!(node.cache("row")["reads"]["local"], cold.len());
    }
}

#[test]
fn with_redis_dead_a_flood_of_cold_keys_is_answered_within_max_concurrency() {
    const ROWS: usize = 10_000;
    const PAGE: usize = 25;
    let (redis, origin) = (Redis::start(), numbers(ROWS));
    origin.set_delay(Duration::from_millis(20));
    let nodes = fleet::<3>(&redis.url(), &rows_from(&origin, "max_concurrency = 6"));
    let (next, overloaded) = (&AtomicUsize::new(0), &AtomicUsize::new(0));
    let answered = [const { AtomicUsize::new(0) }; 3];
    let callers = nodes.iter().zip(&answered).cycle().take(12).map(|(node, answered)| {
        let mut client = node.client();
        move || {
            let first = next.fetch_add(PAGE, Relaxed) % ROWS;
            let gets: Vec<_> =
                (first..first + PAGE).map(|key| command("GET", "row", [key])).collect();
            client.send(&gets.join("\r\n")).unwrap();
            for key in first..first + PAGE {
                let reply = client.receive().unwrap();
                let refused = reply.is_error("OVERLOADED");
                assert!(refused || reply == Reply::text(key), "row {key} is {reply:?}");
                (if refused { overloaded } else { answered }).fetch_add(1, Relaxed);
            }
        }
    });

    redis.kill();
    while_repeating(Duration::ZERO, callers, || {
        eventually("every node answers", || {
            answered.iter().all(|count| count.load(Relaxed) >= 100)
        });
    });

    let peak = origin.peak_concurrency();
    println!("answered {answered:?}, overloaded {overloaded:?}, at most {peak} calls at once");
    assert!(peak <= 6, "{peak} calls ran at once");
}

#[test]
fn a_node_starts_while_redis_is_down_and_joins_once_it_is_up() {
    let (redis, origin) = (Redis::start(), numbers(1));
    redis.kill();
    let nodes = [Node::start(&redis.url(), &rows_from(&origin, ""))];
    let mut client = nodes[0].client();

    assert_eq!(client.call("GET row:0"), Reply::text(0));
    origin.set(0, "new");
    assert_eq!(client.call("GET row:0"), Reply::text("new"), "a detached node keeps nothing");
    assert!(client.call("DEL row:0").is_error("STORE"));

    redis.restart();
    wait_until_whole(&nodes);
    assert_eq!(client.call("DEL row:0"), Reply::text(1));
    origin.reset_counts();
    (0..3).for_each(|_| assert_eq!(client.call("GET row:0"), Reply::text("new")));
    assert_eq!(origin.calls(), 1);
}

#[test]
fn a_node_that_gets_sigterm_delays_no_later_invalidation() {
    let (redis, origin) = (Redis::start(), numbers(1));
    let [writer, leavers @ ..] = fleet::<4>(&redis.url(), &rows_from(&origin, ""));
    // The first one waits for the epoch to come of age.
    assert_eq!(writer.call("DEL row:0"), Reply::text(1));

    let delays = leavers.map(|node| {
        let signalled = Instant::now();
        node.process().signal(Signal::TERM);
        assert!(node.process().wait().success());
        assert_eq!(writer.call("DEL row:0"), Reply::text(1));
        signalled.elapsed()
    });

    // Each would be nearly `liveness` (3 s) if it were waited for, so the quickest tells, even on a busy machine.
    println!("from SIGTERM to a confirmed invalidation: {delays:.2?}");
    assert!(delays.iter().any(|delay| *delay < Duration::from_secs(2)), "{delays:?}");
}
