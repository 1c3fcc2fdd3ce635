//! Invalidation by polling, for writers that never call `DEL`.

use std::time::{Duration, Instant};

use testkit::{MariaDb, Postgres, Redis, eventually};

use crate::client::Reply;
use crate::node::{Node, fleet};

#[test]
fn rows_changed_in_postgresql_are_invalidated_on_every_node() {
    let (redis, database) = (Redis::start(), Postgres::shared().database());
    database.execute(
        "CREATE TABLE items (id int PRIMARY KEY, price int, changed timestamptz);
         INSERT INTO items VALUES (1, 10, '2020-01-01'), (2, 20, '2020-01-01')",
    );
    let config = format!(
        "origin.shop.url = '{}'
         [cache.item]
         origin = 'shop'
         key.type = 'int'
         ttl = '1h'
         absent_ttl = '1h'
         query = 'SELECT id, price FROM items WHERE id IN (:keys)'
         changes.query = 'SELECT id, changed FROM items WHERE changed >= :since'",
        database.url()
    );
    let nodes = fleet::<3>(&redis.url(), &config);
    for node in &nodes {
        let items = node.call("MGET item:1 item:2 item:3").items();
        assert_eq!((items[0].number("price"), &items[2]), (10, &Reply::Nil));
    }

    // Only a poll can bring these in: row 2 changes too, but doesn't say so.
    database.execute(
        "BEGIN;
         UPDATE items SET price = 21 WHERE id = 2;
         UPDATE items SET price = 11, changed = now() WHERE id = 1;
         INSERT INTO items VALUES (3, 30, now());
         COMMIT",
    );
    let changed = Instant::now();

    for node in &nodes {
        let mut client = node.client();
        eventually("the new row shows", || client.call("GET item:3") != Reply::Nil);
        eventually("the new price shows", || client.call("GET item:1").number("price") == 11);
        assert_eq!(client.call("GET item:2").number("price"), 20);
    }
    println!("a change showed on every node after {:.2?}", changed.elapsed());
}

#[test]
fn a_later_commit_that_gives_a_row_the_same_whole_second_is_seen() {
    let (redis, database) = (Redis::start(), MariaDb::shared().database());
    database.execute("CREATE TABLE items (id int PRIMARY KEY, price int, changed timestamp NULL)");
    // The overlap is long only so that a busy machine can't make the second commit too late for it.
    let config = format!(
        "origin.shop.url = '{}'
         [cache.item]
         origin = 'shop'
         key.type = 'int'
         ttl = '1h'
         query = 'SELECT id, price FROM items WHERE id IN (:keys)'
         changes.query = 'SELECT id, changed FROM items WHERE changed >= :since'
         changes.overlap = '60s'",
        database.url()
    );
    let [node] = fleet::<1>(&redis.url(), &config);
    database.execute("INSERT INTO items VALUES (1, 10, now())");
    eventually("a poll finds the row", || node.cache("item")["invalidations"] != 0);
    std::thread::sleep(Duration::from_secs(3));
    assert_eq!(node.call("GET item:1").number("price"), 10);

    database.execute("UPDATE items SET price = 11");
    eventually("the second change shows", || node.call("GET item:1").number("price") == 11);
}

#[test]
fn the_poller_invalidates_keys_that_only_another_nodes_rule_takes() {
    let (redis, database) = (Redis::start(), Postgres::shared().database());
    database.execute(
        "CREATE TABLE items (id int PRIMARY KEY, price int, changed timestamptz);
         INSERT INTO items VALUES (7, 10, now() + '1 hour'), (700, 10, '2020-01-01')",
    );
    let node_with_max = |max: u32| {
        let config = format!(
            "origin.shop.url = '{}'
             [cache.item]
             origin = 'shop'
             key = {{ type = 'int', max = {max} }}
             ttl = '1h'
             query = 'SELECT id, price FROM items WHERE id IN (:keys)'
             changes.query = 'SELECT id, changed FROM items WHERE changed >= :since'",
            database.url()
        );
        Node::start(&redis.url(), &config)
    };
    let poller = node_with_max(500);
    eventually("the first node polls", || poller.cache("item")["invalidations"] != 0);
    let reader = node_with_max(5000);
    assert_eq!(reader.call("GET item:700").number("price"), 10);

    database.execute("UPDATE items SET price = 11, changed = now() WHERE id = 700");
    eventually("the change shows", || reader.call("GET item:700").number("price") == 11);
}
