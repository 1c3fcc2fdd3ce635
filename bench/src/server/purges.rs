//! The memory of a node and of Redis while millions of distinct tags are purged.

use redis::cmd;

use super::rows::Rows;
use crate::client::get_all;
use crate::library::redis;
use crate::machine::Pid;
use crate::measure::seconds;
use crate::table::Row;
use crate::table::Unit::{Bytes, PerSecond};

const TAGS_PER_CALL: u64 = 1000;
/// What the allocators alone may add.
const FLAT_BYTES: f64 = 2e6;

pub async fn memory(millions: String) {
    let tags = millions.parse().unwrap_or(10) * 1_000_000;
    let (rows, store) = (Rows::usual(), redis());
    let node = rows.setup(&store).with("tags = ['own:{key}']").start().await;
    let (mut connection, pids) = (node.client().await, [node.pid(), Pid::of(&store)]);
    get_all(&mut connection, &Vec::from_iter(0..1000)).await;
    let mut purge = async |tags: std::ops::Range<u64>| {
        for first in tags.step_by(TAGS_PER_CALL as usize) {
            let tags =
                Vec::from_iter((first..first + TAGS_PER_CALL).map(|tag| format!("gone:{tag}")));
            let purged = cmd("SHED.PURGE").arg(tags).query_async(&mut connection).await;
            assert_eq!(purged, Ok(TAGS_PER_CALL));
        }
    };
    let at_first = pids.map(Pid::rss);
    purge(0..tags / 2).await;
    let halfway = pids.map(Pid::rss);
    let time = seconds(purge(tags / 2..tags)).await;

    let what = format!("{} million distinct tags purged", tags / 1_000_000);
    for (side, name) in ["a node", "Redis"].into_iter().enumerate() {
        let growth = |since: [f64; 2]| (pids[side].rss() - since[side]).max(0.0);
        Row::new(format!("{what}, growth of {name}"), Bytes, growth(at_first)).print();
        Row::new(format!("{what}, growth of {name} in the second half"), Bytes, growth(halfway))
            .at_most(FLAT_BYTES)
            .print();
    }
    Row::new(format!("{what}, 1,000 to a call"), PerSecond, (tags / 2) as f64 / time).print();
}
