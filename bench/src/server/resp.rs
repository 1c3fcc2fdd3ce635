//! RESP hits beside Redis and Valkey, by the server's CPU time for each request.

use std::path::PathBuf;

use testkit::Redis;

use super::exchange::{CONNECTIONS, Load, Script};
use super::rows::Rows;
use super::wire::Port;
use super::{Node, Setup};
use crate::client::key;
use crate::keys::KEYS;
use crate::library::redis;
use crate::machine::{Core, Pid};
use crate::measure::medians;
use crate::table::{Row, Unit::Seconds};

const DEPTH: usize = 64;

/// A node and its peers, which all hold the rows. The node's store is another Redis.
struct Rivals<'a> {
    rows: &'a Rows,
    ours: (Load, Node),
    peers: Vec<(Load, Redis)>,
}

/// The servers in `BENCH_PEERS`, where `scripts/bench` puts Redis 8 and Valkey.
fn newest_peers() -> Vec<Redis> {
    let programs = std::env::var_os("BENCH_PEERS").unwrap_or("redis-server".into());
    let start = |program: PathBuf| Core::Server.start(|| Redis::of_program(program.as_os_str()));
    std::env::split_paths(&programs).map(start).collect()
}

fn name_of(peer: &Redis) -> String {
    let named = |name, field| Some(format!("{name} {}", peer.info(field)?));
    named("Valkey", "valkey_version")
        .or_else(|| named("Redis", "redis_version"))
        .expect("a version")
}

impl<'a> Rivals<'a> {
    async fn new(rows: &'a Rows, setup: Setup, connections: usize) -> Self {
        let (node, ours) = primed(rows, setup, connections).await;
        let (tls, mut peers) = (node.resp.tls, Vec::new());
        for peer in if tls { vec![Core::Server.start(Redis::with_tls)] } else { newest_peers() } {
            let port = Port { number: peer.port(), tls };
            let mut load = Load::open(port, Pid::of(&peer), connections).await;
            load.prime(&rows.sets()).await;
            peers.push((load, peer));
        }
        Self { rows, ours: (ours, node), peers }
    }

    /// Beside the peer that comes closest.
    async fn row(&mut self, what: &str, script: Script) -> Row {
        let mut results = Vec::new();
        for (load, peer) in &mut self.peers {
            let times = self.rows.without_loads(compare([&mut self.ours.0, load], &script)).await;
            results.push((times, name_of(peer)));
        }
        let ratio = |([ours, theirs], _): &([f64; 2], String)| theirs / ours;
        let closest = results.into_iter().min_by(|one, other| ratio(one).total_cmp(&ratio(other)));
        let ([ours, theirs], peer) = closest.expect("a peer");
        Row::new(format!("RESP hit, {what}"), Seconds, ours).beside(peer, theirs)
    }
}

async fn primed(rows: &Rows, setup: Setup, connections: usize) -> (Node, Load) {
    let node = setup.start().await;
    Load::open(node.resp, node.pid(), CONNECTIONS).await.prime(&rows.gets(1)).await;
    let load = Load::open(node.resp, node.pid(), connections).await;
    (node, load)
}

async fn compare([one, other]: [&mut Load; 2], script: &Script) -> [f64; 2] {
    medians(3, async || [one.cpu_per_request(script).await, other.cpu_per_request(script).await])
        .await
}

pub async fn hits() {
    let (rows, store) = (Rows::usual(), redis());
    let mut rivals = Rivals::new(&rows, rows.setup(&store), CONNECTIONS).await;
    rivals.row("64 deep", rows.gets(DEPTH)).await.times(2.5).print();
    rivals.row("`MGET` of 100", rows.mgets(100)).await.times(2.0).print();
    rivals.row("not pipelined", rows.gets(1)).await.times(1.0).print();
}

pub async fn sizes() {
    for (what, rows, depth) in [
        ("64 deep, 16-byte values", Rows::sized(KEYS, 16), DEPTH),
        ("64 deep, 200-byte text keys", Rows::with_long_keys(), DEPTH),
        ("not pipelined, 1 MB values", Rows::sized(50, 1_000_000), 1),
    ] {
        let store = redis();
        let mut rivals = Rivals::new(&rows, rows.setup(&store), CONNECTIONS).await;
        rivals.row(what, rows.gets(depth)).await.print();
    }
}

pub async fn setups() {
    let (rows, store) = (Rows::usual(), redis());
    let setup = || rows.setup(&store);
    let what = "not pipelined, 5,000 connections";
    Rivals::new(&rows, setup(), 5000).await.row(what, rows.gets(1)).await.print();

    let mut rivals = Rivals::new(&rows, setup().tls(), CONNECTIONS).await;
    rivals.row("64 deep, TLS", rows.gets(DEPTH)).await.print();
    rivals.row("not pipelined, TLS", rows.gets(1)).await.print();
    drop(rivals);

    let (_wide, mut two) = primed(&rows, setup().on(Core::Both), CONNECTIONS).await;
    let (_narrow, mut one) = primed(&rows, setup(), CONNECTIONS).await;
    let [two, one] = rows.without_loads(compare([&mut two, &mut one], &rows.gets(DEPTH))).await;
    Row::new("RESP hit, 64 deep, two threads", Seconds, two).beside("one thread", one).print();
}

pub async fn refusal() {
    let (rows, store) = (Rows::usual(), redis());
    let setup = rows.setup(&store).with("filter = { keys = '/keys' }");
    let (node, mut load) = primed(&rows, setup, CONNECTIONS).await;
    let hits = rows.gets(DEPTH);
    let missing = rows.pipelines(DEPTH, |to, name, _| {
        to.command(&["GET", &key(format!("-1{name}"))], "$-1\r\n");
    });
    let [refusal, hit] = medians(3, async || {
        [load.cpu_per_request(&missing).await, load.cpu_per_request(&hits).await]
    })
    .await;
    assert!(node.metric(r#"source="filter""#).await > KEYS as f64, "the filter refused too little");
    Row::new("A refusal by a Bloom filter, RESP, 64 deep", Seconds, refusal)
        .beside("a local hit", hit)
        .times(1.0)
        .print();
}
