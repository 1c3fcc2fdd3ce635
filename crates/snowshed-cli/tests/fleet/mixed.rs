//! Fleets whose nodes have different configs, as in every rollout.

use snowshed::Shed;
use testkit::{HttpOrigin, Redis, eventually};

use crate::client::Reply;
use crate::node::{Node, wait_until_whole};

/// A config with these caches, each a name and its further settings. All load the same rows.
fn config(origin: &HttpOrigin, caches: &[(&str, &str)]) -> String {
    let cache = |(name, settings): &(&str, &str)| {
        format!("[cache.'{name}']\norigin = 'table'\npath = '/rows/{{key}}'\n{settings}\n")
    };
    format!(
        "origin.table.url = '{}'\n{}",
        origin.url(),
        String::from_iter(caches.iter().map(cache))
    )
}

fn pair(redis: &Redis, origin: &HttpOrigin, caches: [&[(&str, &str)]; 2]) -> [Node; 2] {
    let nodes = caches.map(|caches| Node::start(&redis.url(), &config(origin, caches)));
    wait_until_whole(&nodes);
    nodes
}

/// Has `reader` cache a key, changes its row, and checks that `invalidate` makes it read the new one.
#[track_caller]
fn assert_reaches(
    reader: &Node,
    key: &str,
    origin: &HttpOrigin,
    row: &str,
    invalidate: impl FnOnce(),
) {
    origin.set(row, "old");
    assert_eq!(reader.call(&format!("GET {key}")), Reply::text("old"));
    origin.set(row, "new");
    assert_eq!(reader.call(&format!("GET {key}")), Reply::text("old"), "it is not cached");
    invalidate();
    assert_eq!(reader.call(&format!("GET {key}")), Reply::text("new"));
}

#[test]
fn a_del_reaches_keys_and_caches_that_only_another_node_has() {
    let (redis, origin) = (Redis::start(), HttpOrigin::start());
    let int = "key = { type = 'int' }";
    let on_a = [("id", "key = { type = 'int', max = 500 }"), ("name", ""), ("film", int)];
    let on_b = [
        ("id", "key = { type = 'int', max = 5000 }"),
        ("name", "key = { case = 'insensitive' }"),
        ("film", int),
        ("actor", int),
        ("film:cast", int),
    ];
    let [a, b] = pair(&redis, &origin, [&on_a, &on_b]);
    let del =
        |keys: &str, count: usize| assert_eq!(a.call(&format!("DEL {keys}")), Reply::text(count));

    assert_reaches(&b, "id:700", &origin, "700", || del("id:0700", 1));
    assert_reaches(&b, "name:Bob", &origin, "bob", || del("name:Bob", 1));
    assert_reaches(&b, "film:cast:1", &origin, "1", || del("film:cast:1", 1));
    assert_reaches(&b, "film:3", &origin, "3", || {
        assert_reaches(&b, "actor:2", &origin, "2", || del("film:3 actor:2", 2));
    });
    assert_reaches(&b, "actor:4", &origin, "4", || {
        assert!(a.request("DELETE", "/v1/actor/04").starts_with("HTTP/1.1 204"));
    });
    assert_reaches(&b, "actor:5", &origin, "5", || {
        assert!(a.call("DEL actro:5 actor:5").is_error("ERR unknown cache for the key 'actro:5'"));
    });

    del("film:1:* id:5001 id:5000", 1);
    assert!(a.get("/metrics").contains("\nsnowshed_invalidations_refused_total 2\n"));
    a.process().wait_for_output("no node's key rule takes");
}

#[test]
fn a_del_reaches_the_spelling_of_a_node_that_has_gone_and_comes_back() {
    let (redis, origin) = (Redis::start(), HttpOrigin::start());
    let caseless = [("name", "key = { case = 'insensitive' }")];
    let [_, b] = pair(&redis, &origin, [&[("name", "")], &caseless]);
    assert_reaches(&b, "name:Bob", &origin, "bob", || {
        b.process().kill();
        // This node has never been in a fleet with the other.
        let later = Node::start(&redis.url(), &config(&origin, &[("name", "")]));
        assert_eq!(later.call("DEL name:Bob"), Reply::text(1));
        b.restart();
    });
}

#[test]
fn a_program_with_no_cache_spells_keys_as_the_server_does() {
    let (redis, origin) = (Redis::start(), HttpOrigin::start());
    let caches = [
        ("slot", "key = { parts = [{ type = 'int' }, { type = 'text' }] }"),
        ("name", "key = { case = 'insensitive' }"),
    ];
    let node = Node::start(&redis.url(), &config(&origin, &caches));
    let shed = Shed::builder().redis(redis.url()).build().unwrap();
    assert_reaches(&node, "slot:7:12:30", &origin, "7:12:30", || {
        shed.block_on(shed.invalidate("slot", &[(7, "12:30".to_owned())])).unwrap();
    });
    assert_reaches(&node, "name:bob", &origin, "bob", || {
        shed.block_on(shed.invalidate("name", &["Bob".to_owned()])).unwrap();
    });
}

#[test]
fn a_node_serves_nothing_older_than_its_own_ttl() {
    let (redis, origin) = (Redis::start(), HttpOrigin::start());
    let [hour, second] =
        pair(&redis, &origin, [&[("row", "ttl = '1h'")], &[("row", "ttl = '1s'")]]);
    origin.set(1, "old");
    assert_eq!(hour.call("GET row:1"), Reply::text("old"));
    origin.set(1, "new");
    std::thread::sleep(std::time::Duration::from_millis(1100));
    assert_eq!(second.call("GET row:1"), Reply::text("new"));
    assert_eq!(hour.call("GET row:1"), Reply::text("old"));
}

#[test]
fn the_node_that_delays_an_invalidation_is_named_and_the_wait_is_measured() {
    let (redis, origin) = (Redis::start(), HttpOrigin::start());
    let [writer, paused] = pair(&redis, &origin, [&[("row", "")]; 2]);
    let (id, process) = (paused.status()["node"].take(), paused.process().id());
    // A machine that is busy enough may have let its presence run low, so that nobody waits long.
    eventually("the paused node is named", || {
        paused.process().pause();
        assert_eq!(writer.call("DEL row:1"), Reply::text(1));
        paused.process().resume();
        let log = writer.process().output();
        let names_it = |line: &str| {
            line.contains(id.as_str().unwrap()) && line.contains(&format!("process {process}"))
        };
        log.lines().any(|line| line.contains("invalidations are waiting") && names_it(line))
    });
    let metrics = writer.get("/metrics");
    let sum =
        metrics.lines().find_map(|line| line.strip_prefix("snowshed_invalidation_seconds_sum "));
    assert!(sum.unwrap().parse::<f64>().unwrap() >= 0.5);
}
