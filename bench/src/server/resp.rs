//! RESP hits beside redis-server, by the server's CPU time for each request.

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

/// A node and a redis-server that both hold the rows. The node's store is another Redis.
struct Pair<'a> {
    rows: &'a Rows,
    loads: [Load; 2],
    _servers: (Node, Redis),
}

impl<'a> Pair<'a> {
    async fn new(rows: &'a Rows, setup: Setup, connections: usize) -> Self {
        let (node, ours) = primed(rows, setup, connections).await;
        let tls = node.resp.tls;
        let peer = Core::Server.start(if tls { Redis::with_tls } else { Redis::start });
        let port = Port { number: peer.port(), tls };
        let mut theirs = Load::open(port, Pid::of(&peer), connections).await;
        theirs.prime(&rows.sets()).await;
        Self { rows, loads: [ours, theirs], _servers: (node, peer) }
    }

    async fn row(&mut self, what: &str, script: Script) -> Row {
        let [ours, theirs] = self.rows.without_loads(compare(&mut self.loads, &script)).await;
        Row::new(format!("RESP hit, {what}"), Seconds, ours).beside("redis-server", theirs)
    }
}

async fn primed(rows: &Rows, setup: Setup, connections: usize) -> (Node, Load) {
    let node = setup.start().await;
    Load::open(node.resp, node.pid(), CONNECTIONS).await.prime(&rows.gets(1)).await;
    let load = Load::open(node.resp, node.pid(), connections).await;
    (node, load)
}

async fn compare([one, other]: &mut [Load; 2], script: &Script) -> [f64; 2] {
    medians(3, async || [one.cpu_per_request(script).await, other.cpu_per_request(script).await])
        .await
}

pub async fn hits() {
    let (rows, store) = (Rows::usual(), redis());
    let mut pair = Pair::new(&rows, rows.setup(&store), CONNECTIONS).await;
    pair.row("64 deep", rows.gets(DEPTH)).await.times(2.5).print();
    pair.row("`MGET` of 100", rows.mgets(100)).await.times(2.5).print();
    pair.row("not pipelined", rows.gets(1)).await.times(1.0).print();
}

pub async fn sizes() {
    for (what, rows, depth) in [
        ("64 deep, 16-byte values", Rows::sized(KEYS, 16), DEPTH),
        ("64 deep, 200-byte text keys", Rows::with_long_keys(), DEPTH),
        ("not pipelined, 1 MB values", Rows::sized(50, 1_000_000), 1),
    ] {
        let store = redis();
        let mut pair = Pair::new(&rows, rows.setup(&store), CONNECTIONS).await;
        pair.row(what, rows.gets(depth)).await.print();
    }
}

pub async fn setups() {
    let (rows, store) = (Rows::usual(), redis());
    let setup = || rows.setup(&store);
    let what = "not pipelined, 5,000 connections";
    Pair::new(&rows, setup(), 5000).await.row(what, rows.gets(1)).await.print();

    let mut pair = Pair::new(&rows, setup().tls(), CONNECTIONS).await;
    pair.row("64 deep, TLS", rows.gets(DEPTH)).await.print();
    pair.row("not pipelined, TLS", rows.gets(1)).await.print();
    drop(pair);

    let (_wide, two) = primed(&rows, setup().on(Core::Both), CONNECTIONS).await;
    let (_narrow, one) = primed(&rows, setup(), CONNECTIONS).await;
    let [two, one] = rows.without_loads(compare(&mut [two, one], &rows.gets(DEPTH))).await;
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
