//! One caller's latency while others keep the node busy, beside its latency when alone.

use std::cell::Cell;
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::{Value, cmd};

use super::Setup;
use crate::client::{self, check_rows};
use crate::database::Database;
use crate::keys::KEYS;
use crate::library::redis;
use crate::measure::{medians, open_loop, percentile, seconds};
use crate::table::{Row, Unit};

const PASS: Duration = Duration::from_secs(1);
const ROWS: u64 = 2 * KEYS;

/// Reads 1,000 rows a second. One in ten is cold, and the rest are local hits.
struct Reader {
    client: MultiplexedConnection,
    last_cold: Cell<u64>,
}

impl Reader {
    async fn new(mut client: MultiplexedConnection) -> Self {
        check_rows(&mut client, &Vec::from_iter(0..KEYS)).await;
        Self { client, last_cold: Cell::new(KEYS) }
    }

    async fn latency(&self) -> [f64; 2] {
        let times = open_loop(PASS, |tick| {
            self.last_cold.update(|id| id + u64::from(tick % 10 == 0));
            let id = if tick % 10 == 0 { self.last_cold.get() } else { fastrand::u64(..KEYS) };
            let mut client = self.client.clone();
            async move { seconds(check_rows(&mut client, &[id])).await }
        })
        .await;
        [percentile(times.clone(), 50), percentile(times, 99)]
    }

    async fn report(&self, what: &str, target: Option<f64>, noise: impl AsyncFn()) {
        let [p50, p99, quiet_p50, quiet_p99] = medians(3, async || {
            let [quiet_p50, quiet_p99] = self.latency().await;
            let ([p50, p99], ()) = tokio::join!(self.latency(), noise());
            [p50, p99, quiet_p50, quiet_p99]
        })
        .await;
        for (rank, ours, quiet) in [("p50", p50, quiet_p50), ("p99", p99, quiet_p99)] {
            let row = Row::new(format!("{what}, {rank}"), Unit::Seconds, ours);
            row.beside("alone", quiet).times(target).print();
        }
    }
}

pub async fn flood() {
    let (database, redis) = (Database::with(0..ROWS).await, redis());
    let caller = |name| format!("[caller.{name}]\ntoken = '{name}-token'\nmisses_per_second = 500");
    let setup = Setup::postgres(&redis, &database).with(&caller("flood"));
    // The hot rows are more than a budget, so a caller that has none loads them.
    let setup = setup.with("[caller.warmer]\ntoken = 'warmer-token'");
    let node = setup.with(&caller("polite")).start().await;
    let connect = async |name| {
        let url = node.url().replace("//", &format!("//{name}:{name}-token@"));
        client::connect(&url).await.expect("connect to the node")
    };
    let (polite, flooder) = (connect("polite").await, connect("flood").await);
    let reader = Reader::new(connect("warmer").await).await;
    let reader = Reader { client: polite, ..reader };
    let (sent, throttled) = (Cell::new(0), Cell::new(0));
    let what = "A polite caller while another sends 50,000 misses a second";
    reader
        .report(what, Some(0.5), async || {
            let bursts = open_loop(PASS, |_| {
                sent.update(|sent| sent + 50);
                send_misses(flooder.clone(), 50)
            });
            let refused: usize = bursts.await.into_iter().sum();
            throttled.update(|throttled| throttled + refused);
        })
        .await;
    let passed = 1.0 - throttled.get() as f64 / f64::from(sent.get());
    Row::new("The flood's misses that pass a budget of 500 a second", Unit::Share, passed).print();
}

/// Gives how many were throttled.
async fn send_misses(mut client: MultiplexedConnection, count: usize) -> usize {
    let ids: Vec<_> = (0..count).map(|_| fastrand::u64(ROWS..1 << 60)).collect();
    let replies = client::gets(&ids).ignore_errors().query_async::<Vec<Value>>(&mut client).await;
    let is_throttled = |reply: &Value| match reply {
        Value::ServerError(error) if error.code() == "THROTTLED" => true,
        Value::Nil => false,
        other => panic!("a missing row got {other:?}"),
    };
    replies.expect("replies").into_iter().filter(is_throttled).count()
}

pub async fn churn() {
    let (database, redis) = (Database::with(0..ROWS).await, redis());
    let setup = Setup::postgres(&redis, &database);
    let (node, other) = (setup.start().await, setup.start().await);
    let (reader, writer) = (Reader::new(node.client().await).await, other.client().await);
    // The first one waits until the fleet's epoch is old enough.
    invalidate_other_keys(writer.clone(), 1).await;
    let what = "Reads while another node invalidates 20,000 other keys a second";
    let noise = async || drop(open_loop(PASS, |_| invalidate_other_keys(writer.clone(), 20)).await);
    reader.report(what, None, noise).await;
    assert!(node.metric("snowshed_invalidations_total").await >= 60_000.0, "the node missed some");
}

async fn invalidate_other_keys(mut writer: MultiplexedConnection, count: usize) {
    let keys: Vec<_> = (0..count).map(|_| client::key(fastrand::u64(ROWS..1 << 60))).collect();
    assert_eq!(cmd("DEL").arg(keys).query_async::<usize>(&mut writer).await.expect("DEL"), count);
}
