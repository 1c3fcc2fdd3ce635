//! Keys that always fail, a row that is slow, and an origin that hangs.

use std::thread::sleep;
use std::time::Duration;

use testkit::{CountingOrigin, HttpOrigin, Postgres, Redis, eventually};

use crate::client::Reply;
use crate::node::{Node, fleet, rows_from};

#[test]
fn twenty_failing_keys_fail_no_other_and_are_asked_for_less_often() {
    const ROUNDS: usize = 100;
    let rows = CountingOrigin::with_rows((0..ROUNDS).map(|key| (key, key)));
    let (redis, origin) = (Redis::start(), HttpOrigin::serving(rows));
    (0..20).for_each(|key| origin.fail_for(format!("bad{key}")));
    let nodes = fleet::<2>(&redis.url(), &rows_from(&origin, ""));
    let mut clients = nodes.each_ref().map(Node::client);
    for round in 0..ROUNDS {
        let client = &mut clients[round % 2];
        for key in 0..20 {
            assert!(client.call(&format!("GET row:bad{key}")).is_error("ORIGIN"));
        }
        assert_eq!(client.call(&format!("GET row:{round}")), Reply::text(round));
        sleep(Duration::from_millis(10));
    }
    let loads = origin.loads("bad0");
    println!("a failing key was read {ROUNDS} times, and loaded {loads} times");
    assert!(loads < ROUNDS / 2);
}

#[test]
fn a_slow_row_fails_only_its_own_key_from_the_next_try_on_whichever_node() {
    let (redis, database) = (Redis::start(), Postgres::shared().database());
    database.execute(
        "CREATE TABLE t AS SELECT id, 600 * (id = 50)::int AS seconds FROM generate_series(1, 100) id;
         CREATE VIEW slow AS SELECT id, pg_sleep(seconds)::text FROM t;
         ALTER TABLE t ADD PRIMARY KEY (id)",
    );
    let config = format!(
        "origin.db = {{ url = '{}', timeout = '3s', queue_wait = '30s' }}
         cache.row = {{ origin = 'db', key.type = 'int', query = 'SELECT * FROM slow WHERE id IN (:keys)' }}",
        database.url()
    );
    let nodes = fleet::<2>(&redis.url(), &config);
    let timeouts = |node: &Node| -> Vec<u64> {
        let (mut client, gets) = (node.client(), (1..=100).map(|key| format!("GET row:{key}")));
        client.send(&gets.collect::<Vec<_>>().join("\r\n")).unwrap();
        let timed_out = |key: &u64| {
            let reply = client.receive().unwrap();
            assert!(reply.is_error("TIMEOUT") || reply.number("id") == *key);
            reply.is_error("TIMEOUT")
        };
        (1..=100).filter(timed_out).collect()
    };
    assert!(timeouts(&nodes[0]).len() > 1, "the keys shared a query");
    // This reaches Redis after the failures do. A read that came before them would share them.
    assert_eq!(nodes[0].call("GET row:0"), Reply::Nil);
    assert_eq!(timeouts(&nodes[1]), [50]);
}

#[test]
fn readers_get_a_stale_value_while_its_load_hangs() {
    let (redis, origin) = (Redis::start(), HttpOrigin::start());
    let config = format!(
        "origin.table = {{ url = '{}', timeout = '10m' }}
         cache.row = {{ origin = 'table', path = '/rows/{{key}}', ttl = '1s', stale_for = '1h' }}",
        origin.url()
    );
    let [node] = fleet(&redis.url(), &config);
    origin.set("k", "old");
    assert_eq!(node.call("GET row:k"), Reply::text("old"));
    let gate = origin.gate();
    origin.set("k", "new");
    sleep(Duration::from_millis(1100));

    for _ in 0..5 {
        let started = std::time::Instant::now();
        assert_eq!(node.call("GET row:k"), Reply::text("old"));
        println!("the stale value took {:.1?}", started.elapsed());
    }
    eventually("the load goes on", || origin.running() == 1);
    assert_eq!((origin.calls(), node.cache("row")["reads"]["stale"].as_u64()), (2, Some(5)));
    gate.release();
    eventually("it is served", || node.call("GET row:k") == Reply::text("new"));
}
