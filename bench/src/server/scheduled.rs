//! Three nodes each read 10,000 hot keys a second from PostgreSQL, across a scheduled cutover.
//! Every row says which period it was loaded for, and every answer's period is checked.

use std::ops::Range;
use std::time::{Duration, SystemTime};

use futures_util::future::join_all;
use redis::aio::MultiplexedConnection;
use testkit::Usage;

use super::Setup;
use crate::client::get_all;
use crate::database::Database;
use crate::keys::KEYS;
use crate::library::redis;
use crate::measure::{open_loop, percentile};
use crate::table::{Row, Unit};

const NODES: usize = 3;
const KEYS_A_READ: usize = 30;
/// Seconds from the start to the cutover, and from there to the end.
const LEAD: u64 = 8;
const TAIL: f64 = 3.0;

struct Read {
    /// Seconds after the cutover.
    start: f64,
    latency: f64,
    wrong: usize,
}

struct Crossing {
    reads: Vec<Read>,
    /// From half a second before the cutover until the end.
    loads: Usage,
}

impl Crossing {
    fn p99(&self, starts: Range<f64>) -> f64 {
        let reads = self.reads.iter().filter(|read| starts.contains(&read.start));
        percentile(reads.map(|read| read.latency), 99)
    }

    fn report(&self, how: &str, most_queries: f64, latency_target: Option<f64>) {
        let wrong = self.reads.iter().map(|read| read.wrong).sum::<usize>();
        let row =
            |what, unit, ours| Row::new(format!("Scheduled cutover, {how}, {what}"), unit, ours);
        row("answers from the wrong period", Unit::Count, wrong as f64).at_most(0.0).print();
        row("queries at the instant", Unit::Count, self.loads.queries as f64)
            .at_most(most_queries)
            .print();
        if most_queries > 0.0 {
            row("loads a key", Unit::Count, self.loads.rows as f64 / KEYS as f64)
                .target("= 1", self.loads.rows == KEYS)
                .print();
        }
        row("p99 of the second around it", Unit::Seconds, self.p99(-0.5..0.5))
            .beside("the seconds before", self.p99(-2.5..-0.5))
            .times(latency_target)
            .print();
    }
}

pub async fn run() {
    let database = Database::with(0..KEYS).await;
    cross(&database, "clock_timestamp()").await.report(
        "unstaged, with its 1 s `hold`",
        100.0,
        None,
    );
    cross(&database, "CAST(:as_of AS timestamptz)").await.report("staged", 0.0, Some(0.5));
}

fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().expect("the time").as_secs_f64()
}

/// `time` is the SQL for the time by which the origin chooses a row's period.
async fn cross(database: &Database, time: &str) -> Crossing {
    let (redis, instant) = (redis(), now() as u64 + LEAD);
    let column = format!("extract(epoch FROM {time}) >= {instant} AS late");
    let cutover =
        format!("cutover = {{ schedule = '{} * * * * *', timezone = 'UTC' }}", instant % 60);
    let setup = Setup::selecting(&column, &redis, database).with(&cutover);
    let nodes = join_all((0..NODES).map(|_| setup.start())).await;
    let clients = join_all(nodes.iter().map(|node| node.client())).await;
    let ids: Vec<_> = (0..KEYS).collect();
    for client in &clients {
        read(client.clone(), ids.clone(), instant as f64).await;
    }

    let until = |offset: f64| Duration::from_secs_f64((instant as f64 + offset - now()).max(0.0));
    assert!(until(0.0) > Duration::from_secs(4), "the nodes took too long to start");
    let batches: Vec<_> = ids.chunks(KEYS_A_READ).collect();
    let reads = open_loop(until(TAIL), |tick| {
        let ids = batches[tick / NODES % batches.len()].to_vec();
        read(clients[tick % NODES].clone(), ids, instant as f64)
    });
    let start_counting = async {
        tokio::time::sleep(until(-0.5)).await;
        database.take_loads().await
    };
    let (reads, _) = tokio::join!(reads, start_counting);
    Crossing { reads, loads: database.take_loads().await }
}

async fn read(mut client: MultiplexedConnection, ids: Vec<u64>, instant: f64) -> Read {
    let start = now() - instant;
    let values = get_all(&mut client, &ids).await;
    let end = now() - instant;
    let is_right = |(id, value): &(&u64, Option<String>)| {
        let is = |late: bool| *value == Some(format!(r#"{{"id":{id},"late":{late}}}"#));
        is(start >= 0.0) || is(end >= 0.0)
    };
    let wrong = ids.len() - ids.iter().zip(values).filter(is_right).count();
    Read { start, latency: end - start, wrong }
}
