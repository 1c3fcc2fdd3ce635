//! Each operation through RESP, HTTP and the command line, on three nodes that follow PostgreSQL. Its peer is
//! Redis's `DEL` of as many keys, which is the least that a plain cache does, sent in the like way.

use std::process::Command;

use redis::cmd;
use testkit::Redis;

use super::{Node, Setup, follow};
use crate::client::{self, key};
use crate::database::Database;
use crate::library::redis;
use crate::machine;
use crate::measure::{medians, seconds};
use crate::table::Row;
use crate::table::Unit::Seconds;

const PASSES: usize = 21;

/// One operation, as each interface spells it.
struct Operation {
    what: String,
    /// The keys that the peer deletes.
    keys: Vec<String>,
    resp: Vec<String>,
    /// The method, the path and the body.
    http: (&'static str, &'static str, String),
    command: Vec<String>,
}

fn words(first: &str, rest: &[String]) -> Vec<String> {
    first.split(' ').map(String::from).chain(rest.iter().cloned()).collect()
}

fn operations() -> Vec<Operation> {
    let mut all = Vec::new();
    for count in [1, 10_000] {
        let ids: Vec<_> = (0..count).map(|id| id.to_string()).collect();
        let keys: Vec<_> = ids.iter().map(key).collect();
        let tags: Vec<_> = ids.iter().map(|id| format!("brand:{id}")).collect();
        all.push(Operation {
            what: format!("Invalidating {count}"),
            keys: keys.clone(),
            resp: words("DEL", &keys),
            http: ("POST", "/admin/item/invalidate", format!("{ids:?}")),
            command: words("invalidate item", &ids),
        });
        all.push(Operation {
            what: format!("Purging {count}"),
            keys,
            resp: words("SHED.PURGE", &tags),
            http: ("POST", "/admin/purge", format!("{tags:?}")),
            command: words("purge", &tags),
        });
    }
    for (what, resp, (method, path), command) in [
        ("A sync", "SHED.SYNC", ("POST", "/admin/sync"), "sync"),
        (
            "Inspecting",
            "SHED.INSPECT item:1",
            ("GET", "/admin/item/inspect?key=1"),
            "inspect item 1",
        ),
    ] {
        all.push(Operation {
            what: what.into(),
            keys: vec![key(1)],
            resp: words(resp, &[]),
            http: (method, path, String::new()),
            command: words(command, &[]),
        });
    }
    all
}

pub async fn run() {
    let (database, store, peer) = (Database::with([1]).await, redis(), redis());
    let fleet = follow::start(3, &database, &store).await;
    for operation in operations() {
        time(&operation, &fleet[0], &peer).await;
    }
    drop(fleet);
    for caches in [1, 1000] {
        let cache = |number| {
            format!(
                "[cache.c{number}]\norigin = 'shop'\nquery = 'SELECT body FROM items WHERE id = :key'\n"
            )
        };
        let node =
            Setup::postgres(&store, &database).with(&(1..caches).map(cache).collect::<String>());
        let node = node.start().await;
        let reload = async || node.request("POST", "/admin/reload", "").await.expect("a reload");
        let [time] = medians(PASSES, async || [seconds(reload()).await]).await;
        Row::new(format!("Reloading a config of {caches} caches, HTTP"), Seconds, time).print();
    }
}

async fn time(
    Operation { what, keys, resp, http, command }: &Operation,
    node: &Node,
    peer: &Redis,
) {
    let mut ours = node.client().await;
    let mut theirs = client::connect(&peer.url()).await.expect("connect to Redis");
    let (mut operation, mut delete) = (cmd(&resp[0]), cmd("DEL"));
    let (operation, delete) = (operation.arg(&resp[1..]), delete.arg(keys));
    let mut redis_cli = Command::new("redis-cli");
    redis_cli.args(["-p", &peer.port().to_string(), "DEL"]).args(keys);

    let [resp, http, command, delete, redis_cli] = medians(PASSES, async || {
        [
            seconds(async { operation.exec_async(&mut ours).await.expect("a reply") }).await,
            seconds(async { node.request(http.0, http.1, &http.2).await.expect("a success") })
                .await,
            seconds(async { machine::output(node.command().args(command)) }).await,
            seconds(async { delete.exec_async(&mut theirs).await.expect("DEL") }).await,
            seconds(async { machine::output(&mut redis_cli) }).await,
        ]
    })
    .await;
    let row = |interface, time| Row::new(format!("{what}, {interface}"), Seconds, time);
    row("RESP", resp).beside("`DEL` on Redis", delete).print();
    row("HTTP", http).beside("`DEL` on Redis", delete).print();
    row("command line", command).beside("`redis-cli DEL`", redis_cli).print();
}
