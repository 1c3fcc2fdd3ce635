//! Warming a million keys from PostgreSQL, through a local tier that holds few of them.

use super::origin::Origin;
use super::{Node, on, redis};
use crate::database::Database;
use crate::machine::Pid;
use crate::measure::seconds;
use crate::table::{Row, Unit};

const KEYS: u64 = 1_000_000;
const MEMORY: usize = 16_000_000;

pub async fn run() {
    let (database, redis) = (Database::with(0..KEYS).await, redis());
    let node = Node::start(on(&redis).memory(MEMORY), &Origin::postgres(&database)).await;
    let before = Pid::own().reset_peak_rss();
    let warm = async |ids| {
        let time = seconds(async { node.items.warm(ids).await.expect("warming") }).await;
        (time, Pid::own().peak_rss() - before)
    };
    let ((first, early_peak), (rest, peak)) = (warm(0..KEYS / 4).await, warm(KEYS / 4..KEYS).await);
    node.shed.close().await;
    let loads = database.take_loads().await;
    assert_eq!(loads.rows, KEYS, "each key loads once");
    let checker = Node::start(on(&redis), &Origin::postgres(&database)).await;
    checker.items.warm((0..KEYS).step_by(50)).await.expect("warming");
    let missing = database.take_loads().await.rows as f64 / (KEYS / 50) as f64;

    let what = "Warming a million keys from PostgreSQL";
    Row::new(what, Unit::PerSecond, KEYS as f64 / (first + rest)).print();
    Row::new(format!("{what}, queries"), Unit::Count, loads.queries as f64).print();
    Row::new(format!("{what}, keys that Redis then lacks"), Unit::Share, missing)
        .at_most(0.0)
        .print();
    Row::new(format!("{what}, peak memory with a 16 MB local tier"), Unit::Bytes, peak)
        .beside("after a quarter of them", early_peak)
        .times(0.67)
        .print();
}
