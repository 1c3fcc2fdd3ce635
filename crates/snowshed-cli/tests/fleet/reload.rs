//! A fleet on Redis and PostgreSQL whose config is reloaded, and whose nodes are restarted behind a balancer.

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use testkit::{Database, Postgres, Redis, Signal, eventually};

use crate::client::Reply;
use crate::node::{Node, fleet, wait_until_whole};
use crate::while_repeating;

const NODES: usize = 3;
const PAUSE: Duration = Duration::from_millis(10);

const TABLES: &str = "
    CREATE TABLE items AS SELECT generate_series(0, 3) AS id, 0 AS version;
    ALTER TABLE items ADD PRIMARY KEY (id), REPLICA IDENTITY FULL;
    CREATE PUBLICATION snowshed FOR TABLE items";

/// Each cache, the row that is read through it, and the command that makes a write to that row show.
const WAYS: [(&str, usize, &str); 3] = [
    ("followed", 0, "SHED.SYNC"),
    ("deleted", 1, "DEL deleted:1"),
    ("tagged", 2, "SHED.PURGE all"),
];

fn cache(name: &str, columns: &str, settings: &str) -> String {
    format!(
        "[cache.{name}]
         origin = 'shop'
         key.type = 'int'
         query = 'SELECT {columns} FROM items WHERE id = :key'
         {settings}\n"
    )
}

/// Some caches stay, one comes and goes, and two go back to a query whose values Redis still has.
fn config(database: &Database, edition: u64) -> String {
    let (url, permits, turn) = (database.url(), 8 + edition % 3, edition % 2);
    let going_back = format!("version, {turn} AS turn");
    [
        format!(
            "server.shutdown_delay = '2s'
             [origin.shop]
             url = '{url}'
             follow = true
             max_lag = '2s'
             max_concurrency = {permits}
             queue_wait = '30s'\n"
        ),
        cache("followed", "version", ""),
        cache("deleted", &going_back, "follow = false"),
        cache("tagged", &going_back, "follow = false\ntags = ['all']"),
        cache("edition", &format!("{edition} AS edition"), "follow = false"),
        if edition % 8 < 4 { cache("passing", "id", "") } else { String::new() },
    ]
    .concat()
}

#[derive(Default)]
struct Traffic {
    /// For each of the ways, the last version that the fleet has confirmed.
    confirmed: [AtomicU64; WAYS.len()],
    /// For each node, the last config that it has confirmed.
    editions: [AtomicU64; NODES],
    reads: [AtomicU64; NODES],
}

impl Traffic {
    /// Reads each cache of one node with `get`. An error, or an old value, fails the test.
    fn read(&self, node: usize, mut get: impl FnMut(&str, usize) -> Reply) {
        for ((cache, row, _), confirmed) in WAYS.into_iter().zip(&self.confirmed) {
            let (oldest, answer) = (confirmed.load(SeqCst), get(cache, row));
            assert!(answer.number("version") >= oldest, "{cache} gave {answer:?} after {oldest}");
        }
        let (oldest, answer) = (self.editions[node].load(SeqCst), get("edition", 3));
        assert!(answer.number("edition") >= oldest, "{answer:?} came after edition {oldest}");
        self.reads[node].fetch_add(1, SeqCst);
    }

    fn write<'a>(&self, database: &Database, way: usize, node: impl FnOnce() -> &'a Node) {
        let (_, row, command) = WAYS[way];
        let update =
            format!("UPDATE items SET version = version + 1 WHERE id = {row} RETURNING version");
        let version = database.value(&update).parse().unwrap();
        let reply = node().call(command);
        assert!(matches!(reply, Reply::Text(_)), "{command} got {reply:?}");
        self.confirmed[way].store(version, SeqCst);
    }
}

fn wait_for_more(what: &str, counts: &[AtomicU64]) {
    let before: Vec<_> = counts.iter().map(|count| count.load(SeqCst)).collect();
    eventually(what, || counts.iter().zip(&before).all(|(count, old)| count.load(SeqCst) > *old));
}

/// Gives new connections to the nodes whose last `/readyz` passed, in turn.
struct Balancer<'a> {
    nodes: &'a [Node; NODES],
    is_ready: [AtomicBool; NODES],
    turn: AtomicUsize,
}

impl Balancer<'_> {
    fn probe(&self, node: usize) {
        let answer = self.nodes[node].try_request("GET", "/readyz");
        self.is_ready[node].store(answer.is_ok_and(|it| it.starts_with("HTTP/1.1 200")), SeqCst);
    }

    fn pick(&self) -> usize {
        let first = self.turn.fetch_add(1, SeqCst);
        let mut all = (first..first + NODES).map(|node| node % NODES);
        all.find(|node| self.is_ready[*node].load(SeqCst)).expect("some node is ready")
    }
}

fn get_over_http(node: &Node, cache: &str, row: usize) -> Reply {
    let response = node.get(&format!("/v1/{cache}/{row}"));
    assert!(response.starts_with("HTTP/1.1 200"), "{response}");
    Reply::text(response.split_once("\r\n\r\n").unwrap().1)
}

fn reload(node: &Node) {
    let response = node.request("POST", "/admin/reload");
    assert!(response.starts_with("HTTP/1.1 200"), "{response}");
}

#[test]
fn a_hundred_reloads_and_a_rolling_restart_fail_no_request_and_serve_nothing_stale() {
    let (redis, database) = (Redis::start(), &Postgres::start().database());
    database.execute(TABLES);
    let (nodes, traffic) = (&fleet(&redis.url(), &config(database, 0)), &Traffic::default());
    let is_ready = [true; NODES].map(AtomicBool::new);
    let balancer = &Balancer { nodes, is_ready, turn: 0.into() };

    let reload_all = || {
        for edition in 1..=34 {
            nodes.iter().for_each(|node| node.write_config(&config(database, edition)));
            nodes[0].process().signal(Signal::HUP);
            nodes[1..].iter().for_each(reload);
            let done = format!("\nsnowshed_reloads_total {edition}\n");
            eventually("SIGHUP has reloaded", || nodes[0].get("/metrics").contains(&done));
            traffic.editions.iter().for_each(|confirmed| confirmed.store(edition, SeqCst));
            wait_for_more("each node answers", &traffic.reads);
            wait_for_more("a DEL and a purge succeed", &traffic.confirmed[1..]);
        }
        wait_for_more("each kind of write succeeds", &traffic.confirmed);
    };
    let on_one_connection = (0..NODES).map(|node| {
        let mut client = nodes[node].client();
        move || traffic.read(node, |cache, row| client.call(&format!("GET {cache}:{row}")))
    });
    let reload_and_restart = || {
        while_repeating(PAUSE, on_one_connection, reload_all);
        for (index, node) in nodes.iter().enumerate() {
            node.process().signal(Signal::TERM);
            assert!(node.process().wait().success());
            node.restart();
            wait_until_whole(nodes);
            wait_for_more("the new node answers", &traffic.reads[index..=index]);
        }
        wait_for_more("each kind of write succeeds", &traffic.confirmed);
    };

    let mut chores: Vec<Box<dyn FnMut() + Send>> = Vec::new();
    chores.extend((0..NODES).map(|node| Box::new(move || balancer.probe(node)) as _));
    chores.extend((0..WAYS.len()).map(|way| {
        Box::new(move || traffic.write(database, way, || &nodes[balancer.pick()])) as _
    }));
    chores.push(Box::new(|| {
        let node = balancer.pick();
        let mut client = nodes[node].client();
        traffic.read(node, |cache, row| client.call(&format!("GET {cache}:{row}")));
    }));
    chores.push(Box::new(|| {
        let node = balancer.pick();
        traffic.read(node, |cache, row| get_over_http(&nodes[node], cache, row));
    }));
    while_repeating(2 * PAUSE, chores, reload_and_restart);
    println!("rounds of reads: {:?}; writes: {:?}", traffic.reads, traffic.confirmed);
}

#[test]
fn a_followed_cache_stays_warm_and_up_to_date_while_the_caches_beside_it_change() {
    let (redis, database) = (Redis::start(), Postgres::start().database());
    database.execute(TABLES);
    // With this `max_lag`, only following can make a write show in time.
    let config = |other: &str| {
        format!("origin.shop = {{ url = '{}', follow = true, max_lag = '10m' }}\n", database.url())
            + &cache("item", "version", "")
            + other
    };
    let nodes: [Node; 2] = fleet(&redis.url(), &config(""));
    let settle = || {
        eventually("one leader follows for all", || {
            let follows = |node: &Node| node.status()["following"][0]["behind"] == false;
            nodes.iter().all(follows)
                && database.value("SELECT count(*) FROM pg_replication_slots") == "1"
        })
    };
    let is_held = |node: &Node| node.get("/admin/item/inspect?key=0").contains(r#""local":true"#);
    settle();
    nodes.iter().for_each(|node| assert_eq!(node.call("MGET item:0 item:1").items().len(), 2));
    let loads = || -> u64 {
        nodes.iter().map(|node| node.cache("item")["keys_loaded"].as_u64().unwrap()).sum()
    };
    let first_loads = loads();

    let others = [
        cache("other", "id", ""),
        cache("other", "id", "ttl = '1h'"),
        cache("other", "id, version", ""),
        String::new(),
    ];
    for (version, other) in (1..).zip(others) {
        for node in &nodes {
            node.write_config(&config(&other));
            reload(node);
        }
        database.execute(&format!("UPDATE items SET version = {version} WHERE id = 1"));
        settle();
        assert_eq!(nodes[0].call("SHED.SYNC"), Reply::text("OK"));
        for node in &nodes {
            assert_eq!(node.call("GET item:1").number("version"), version);
            assert!(is_held(node), "after reload {version}");
        }
        assert_eq!(loads(), first_loads + version, "after reload {version}");
    }
}
