//! One cache's trouble leaves the others their share of the database.

use std::thread::{scope, sleep};
use std::time::Duration;

use testkit::{Database, HttpOrigin, Postgres, Redis, eventually};

use crate::node::{Node, fleet, rows_from, wait_until_whole};

/// A table of 1,000 rows, and the config of a cache on it.
fn table(database: &Database, name: &str, settings: &str) -> String {
    database.execute(&format!("CREATE TABLE {name} AS SELECT generate_series(1, 1000) id"));
    let query = format!("SELECT id FROM {name} WHERE id IN (:keys)");
    format!("cache.{name} = {{ origin = 'db', key.type = 'int', query = '{query}'{settings} }}\n")
}

/// Runs `test` while `table` is locked.
fn while_locked(database: &Database, table: &str, test: impl FnOnce()) {
    struct Unlock<'a>(&'a Database);
    impl Drop for Unlock<'_> {
        fn drop(&mut self) {
            self.0.execute("INSERT INTO unlocked VALUES (1)");
        }
    }
    database.execute("CREATE TABLE unlocked (n int)");
    let lock = format!(
        "DO $$ BEGIN LOCK {table}; WHILE NOT EXISTS (TABLE unlocked) LOOP PERFORM pg_sleep(0.05); END LOOP; END $$"
    );
    let held = format!("SELECT count(*) FROM pg_locks WHERE relation = '{table}'::regclass");
    scope(|scope| {
        scope.spawn(|| database.execute(&lock));
        let _unlock = Unlock(database);
        eventually("the table is locked", || database.value(&held) != "0");
        test()
    });
}

fn waiting_for_locks(database: &Database) -> String {
    database.value(
        "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'",
    )
}

#[test]
fn a_locked_table_fails_no_read_of_another_cache() {
    let (redis, database) = (Redis::start(), Postgres::shared().database());
    let caches = table(&database, "locked", "") + &table(&database, "free", "");
    let origin = format!("origin.db = {{ url = '{}', timeout = '2m' }}", database.url());
    let nodes = fleet::<3>(&redis.url(), &format!("{origin}\n{caches}"));
    while_locked(&database, "locked", || {
        let mut stuck = Vec::new();
        for (key, node) in (1..=40).zip(nodes.iter().cycle()) {
            stuck.push(node.client());
            stuck.last_mut().unwrap().send(&format!("GET locked:{key}")).unwrap();
            sleep(Duration::from_millis(50));
            assert_eq!(node.call(&format!("GET free:{key}")).number("id"), key);
        }
        eventually("it has all that it may", || waiting_for_locks(&database) == "12");
    });
}

#[test]
fn twenty_slow_scans_fail_no_read() {
    let (redis, database) = (Redis::start(), Postgres::shared().database());
    let filter = ", filter.keys = 'SELECT id FROM slow'";
    let caches: String =
        (0..20).map(|number| table(&database, &format!("t{number}"), filter)).collect();
    let caches = caches + &table(&database, "free", "");
    let config = format!("origin.db.url = '{}'\n{caches}", database.url());
    database.execute("CREATE TABLE slow AS TABLE free");
    let mut nodes = Vec::new();
    while_locked(&database, "slow", || {
        nodes.extend([(); 2].map(|()| Node::start(&redis.url(), &config)));
        eventually("scans run", || waiting_for_locks(&database) != "0");
        for (key, node) in (1..=40).zip(nodes.iter().cycle()) {
            assert_eq!(node.call(&format!("GET free:{key}")).number("id"), key);
            sleep(Duration::from_millis(50));
        }
        assert!(waiting_for_locks(&database).parse::<u32>().unwrap() <= 4);
    });
    wait_until_whole(&nodes);
    assert!(
        (0..20).all(|number| nodes[0].cache(&format!("t{number}"))["filter"]["active"] == true)
    );
}

#[test]
fn a_node_that_starts_without_redis_is_not_ready_while_it_turns_reads_away() {
    let (redis, origin) = (Redis::start(), HttpOrigin::start());
    redis.kill();
    let nodes = [Node::start(&redis.url(), &rows_from(&origin, "queue_wait = '100ms'"))];
    let is_ready = || nodes[0].status()["ready"] == true;
    eventually("it is ready", is_ready);

    let (gate, mut first) = (origin.gate(), nodes[0].client());
    first.send("GET row:1").unwrap();
    gate.blocking_reached();
    assert!(nodes[0].call("GET row:2").is_error("OVERLOADED"));
    eventually("it is not ready", || !is_ready());

    redis.restart();
    wait_until_whole(&nodes);
}
