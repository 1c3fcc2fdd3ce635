//! Recorded reads, pipelined through two nodes on PostgreSQL. Every answer is checked.

use std::cell::RefCell;

use futures_util::future::join_all;

use super::Setup;
use crate::client::check_rows;
use crate::database::Database;
use crate::keys::Trace;
use crate::library::redis;
use crate::measure::seconds;
use crate::table::{Row, Unit};

const CLIENTS: usize = 8;
const DEPTH: usize = 64;

pub async fn run(path: String) {
    let Trace { name, reads, distinct } = Trace::read(&path);
    let (database, redis) = (Database::with(distinct.clone()).await, redis());
    let setup = Setup::postgres(&redis, &database);
    let nodes = [setup.start().await, setup.start().await];
    let clients = join_all(nodes.iter().cycle().take(CLIENTS).map(|node| node.client())).await;
    let pipelines = RefCell::new(reads.chunks(DEPTH));
    let next = || pipelines.borrow_mut().next();
    let time = seconds(join_all(clients.into_iter().map(async |mut client| {
        while let Some(ids) = next() {
            check_rows(&mut client, ids).await;
        }
    })))
    .await;

    let (loads, keys) = (database.take_loads().await, distinct.len() as u64);
    let row = |what, unit, ours| Row::new(format!("Trace {name}, two servers, {what}"), unit, ours);
    row("right answers", Unit::PerSecond, reads.len() as f64 / time).print();
    row("rows loaded", Unit::Count, loads.rows as f64)
        .target(format!("= {keys}"), loads.rows == keys)
        .print();
    row("queries", Unit::Count, loads.queries as f64).at_most((keys / 10) as f64).print();
}
