//! A node's memory and tasks while its config is reloaded under load, and how long a reload takes.

use std::cell::Cell;
use std::time::Duration;

use testkit::eventually_async;
use tokio::time::sleep;

use super::Setup;
use crate::client::get_all;
use crate::database::Database;
use crate::library::redis;
use crate::measure::{percentile, seconds};
use crate::table::Row;
use crate::table::Unit::{Bytes, Count, Seconds};

const ROWS: u64 = 10_000;
/// What the allocator alone may add.
const FLAT_BYTES: f64 = 4e6;

/// A followed cache that no earlier config had.
fn edition(number: usize) -> String {
    format!(
        "[cache.edition]\norigin = 'shop'\nkey.type = 'int'\n\
         query = 'SELECT {number} AS edition, body FROM items WHERE id = :key'"
    )
}

pub async fn run(reloads: String) {
    let reloads: usize = reloads.parse().unwrap_or(100);
    let (database, store) = (Database::with(0..ROWS).await, redis());
    let node = super::follow::start(1, &database, &store).await.remove(0);
    // A long run would outlast the default `ttl`.
    let setup = Setup::postgres(&store, &database).following().with("ttl = '1d'");
    assert!(node.reloader().reload(&setup).await);
    eventually_async("it follows", async || node.metric("follow_behind").await == 0.0).await;
    let (mut steady, mut changing) = (node.client().await, node.client().await);
    let (ids, reads) = (Vec::from_iter(0..ROWS), Cell::new(0));
    get_all(&mut steady, &ids).await;
    let read_on = async {
        for ids in ids.chunks(100).cycle() {
            assert!(get_all(&mut steady, ids).await.iter().all(Option::is_some));
            reads.update(|reads| reads + ids.len());
            sleep(Duration::from_millis(1)).await;
        }
    };

    let (mut times, mut number) = (Vec::new(), 0);
    let keys = Vec::from_iter((0..1000).map(|id| format!("edition:{id}")));
    // Gives the node's memory and tasks after that many reloads.
    let mut reload = async |count: usize| {
        for _ in 0..count {
            number += 1;
            let setup = setup.clone().with(&edition(number));
            times.push(seconds(async { assert!(node.reloader().reload(&setup).await) }).await);
            let values = redis::cmd("MGET").arg(&keys).query_async(&mut changing).await;
            let (values, start): (Vec<String>, _) =
                (values.expect("MGET"), format!(r#"{{"edition":{number},"#));
            assert!(values.iter().all(|value| value.starts_with(&start)), "an old query's value");
        }
        sleep(Duration::from_secs(2)).await;
        [node.pid().rss(), node.metric("snowshed_tasks").await]
    };
    let [first, last] = tokio::select! {
        () = read_on => unreachable!("it has no end"),
        samples = async { [reload(20).await, reload(reloads).await] } => samples,
    };

    let what = format!("{reloads} reloads of a followed cache");
    Row::new(format!("{what}, the node's memory"), Bytes, last[0])
        .beside("before them", first[0])
        .at_most(first[0] + FLAT_BYTES)
        .print();
    Row::new(format!("{what}, its tasks"), Count, last[1]).beside("before them", first[1]).print();
    Row::new(format!("{what}, reads of another, none failed"), Count, reads.get() as f64).print();
    let loaded = node.metric(r#"keys_loaded_total{cache="item"}"#).await;
    Row::new(format!("{what}, its keys that were loaded again"), Count, loaded - ROWS as f64)
        .at_most(0.0)
        .print();
    Row::new("A reload, p50", Seconds, percentile(times, 50)).print();
}
