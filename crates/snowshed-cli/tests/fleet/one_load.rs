//! However many callers on however many processes miss a key, the origin loads it once.

use std::time::{Duration, Instant};

use testkit::{HttpOrigin, Postgres, Redis, eventually};

use crate::client::{Client, Reply};
use crate::node::{Node, fleet, rows_from};

pub const CALLERS: usize = 200;

/// Sends `command` from every caller, spread over the nodes in turn.
pub fn stampede(nodes: &[Node], command: &str) -> Vec<Client> {
    let mut callers: Vec<_> = nodes.iter().cycle().take(CALLERS).map(Node::client).collect();
    callers.iter_mut().for_each(|caller| caller.send(command).unwrap());
    callers
}

#[test]
fn two_hundred_callers_on_four_processes_cause_one_query_however_long_it_takes() {
    let (redis, database) = (Redis::start(), Postgres::shared().database());
    database.execute(
        "CREATE TABLE jobs (id int PRIMARY KEY, millis int); INSERT INTO jobs VALUES (1, 200), (2, 7000)",
    );
    let config = format!(
        "origin.shop = {{ url = '{}', timeout = '1m' }}
         [cache.job]
         origin = 'shop'
         key.type = 'int'
         query = 'SELECT id, millis FROM jobs, pg_sleep(millis / 1000.0) WHERE id IN (:keys)'",
        database.url()
    );
    let nodes = fleet::<4>(&redis.url(), &config);

    // Unoptimised, signing in to PostgreSQL can stall a node on a busy machine for longer than a lease lasts.
    for (node, absent) in nodes.iter().zip(100..) {
        assert_eq!(node.call(&format!("GET job:{absent}")), Reply::Nil);
    }

    for (id, millis) in [(1, 200), (2, 7000)] {
        database.reset_usage();
        let started = Instant::now();
        for mut caller in stampede(&nodes, &format!("GET job:{id}")) {
            assert_eq!(caller.receive().unwrap().number("millis"), millis);
        }
        println!("a load of {millis} ms: all answered in {:.2?}", started.elapsed());
        eventually("no load runs", || {
            nodes.iter().all(|node| node.status()["origins"][0]["running"] == 0)
        });
        assert_eq!(database.usage("FROM jobs").queries, 1);
    }
}

#[test]
fn when_the_loading_process_is_killed_one_other_loads_and_everyone_is_answered() {
    let (redis, origin) = (Redis::start(), HttpOrigin::start());
    origin.set(1, "one");
    origin.set_delay(Duration::from_millis(200));
    let nodes = fleet::<4>(&redis.url(), &rows_from(&origin, "timeout = '1m'"));
    let gate = origin.gate_next();
    let callers = stampede(&nodes, "GET row:1");
    gate.blocking_reached();
    let loader = nodes.iter().position(|node| node.cache("row")["origin_calls"] == 1).unwrap();

    let killed = Instant::now();
    nodes[loader].process().kill();

    let mut cut_off = 0;
    for mut caller in callers {
        let reply = caller.receive().unwrap_or_else(|_| {
            cut_off += 1;
            nodes[(loader + 1) % nodes.len()].call("GET row:1")
        });
        assert_eq!(reply, Reply::text("one"));
    }
    println!("all answered {:.2?} after the loader was killed", killed.elapsed());
    assert_eq!(cut_off, CALLERS / nodes.len(), "only the dead node's callers ask again");
    assert_eq!(origin.calls(), 2);
}
