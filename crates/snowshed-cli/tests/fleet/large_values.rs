//! Large values that a new node knows nothing about, from the database and from Redis.

use std::thread::scope;

use testkit::{Postgres, Redis};

use crate::client::{Reply, command};
use crate::node::{Node, fleet};
use crate::overload::assert_stayed_within_its_memory;

/// A row of 1 MB is eight long numbers, which an unoptimised build writes far sooner than text.
const DIGITS: usize = 125_000;
const COLUMNS: [&str; 8] = ["a", "b", "c", "d", "e", "f", "g", "h"];
const CLIENTS: usize = 5;
const KEYS_EACH: usize = 128;

fn read_all_at_once(node: &Node) {
    let columns = COLUMNS.map(|name| format!(r#","{name}":{}"#, "7".repeat(DIGITS))).concat();
    let read = |first: usize| {
        let keys = first..first + KEYS_EACH;
        let values = node.call(&command("MGET", "big", keys.clone())).items();
        for (key, value) in keys.zip(values) {
            let row = format!(r#"{{"id":{key}{columns}}}"#);
            assert!(value == Reply::Text(row), "{key}");
        }
    };
    scope(|scope| {
        for client in 0..CLIENTS {
            scope.spawn(move || read(client * KEYS_EACH));
        }
    });
}

#[test]
fn new_nodes_read_large_rows_from_the_database_and_from_redis_within_their_memory() {
    // Redis drops a node that asks for too much at once, which then loads from the database.
    let redis = Redis::start();
    redis.command(&["CONFIG", "SET", "client-output-buffer-limit", "normal 64mb 0 0"]);
    let database = Postgres::shared().database();
    database.execute("CREATE TABLE t AS SELECT generate_series(0, 999) id");
    let columns =
        COLUMNS.map(|name| format!(", repeat('7', {DIGITS})::numeric AS {name}")).concat();
    // The long waits are for unoptimised builds on busy machines.
    let config = format!(
        r#"server.client_timeout = '10m'
           store.liveness = '20s'
           origin.db = {{ url = '{}', queue_wait = '10m', timeout = '10m' }}
           [cache.big]
           origin = 'db'
           key.type = 'int'
           query = "SELECT id{columns} FROM t WHERE id IN (:keys)""#,
        database.url()
    );
    let nodes = fleet::<2>(&redis.url(), &config);
    for node in &nodes {
        read_all_at_once(node);
        assert_stayed_within_its_memory(node);
    }
    assert_eq!(nodes[1].cache("big")["keys_loaded"], 0);
}
