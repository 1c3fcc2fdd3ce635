//! A server's resident memory for each of a million entries, beyond the key's and value's bytes.

use super::Setup;
use crate::client::{self, check_rows};
use crate::database::Database;
use crate::item::json;
use crate::library::redis;
use crate::machine::Pid;
use crate::table::{Row, Unit::Bytes};

const ENTRIES: u64 = 1_000_000;
/// Loaded before the count starts, so that connections, buffers and code are not taken for entries.
const FIRST: u64 = 50_000;

pub async fn run() {
    let ids: Vec<_> = (0..FIRST + ENTRIES).collect();
    let (database, store, peer) = (Database::with(0..FIRST + ENTRIES).await, redis(), redis());
    let node = Setup::postgres(&store, &database).memory(1 << 30).start().await;
    let mut ours = node.client().await;
    let mut theirs = client::connect(&peer.url()).await.expect("connect to Redis");
    let pids = [node.pid(), Pid::of(&peer)];
    let mut before = [0.0; 2];
    for ids in ids.chunks(1000) {
        if ids[0] == FIRST {
            before = pids.map(Pid::rss);
        }
        check_rows(&mut ours, ids).await;
        let mut sets = redis::pipe();
        ids.iter().for_each(|&id| _ = sets.set_ex(client::key(id), json(id), 300));
        sets.exec_async(&mut theirs).await.expect("SET");
    }
    assert_eq!(node.metric("snowshed_entries").await, ids.len() as f64);
    let data: usize =
        (FIRST..FIRST + ENTRIES).map(|id| id.to_string().len() + json(id).len()).sum();
    let [ours, theirs] =
        [0, 1].map(|side| (pids[side].rss() - before[side] - data as f64) / ENTRIES as f64);
    Row::new("The server's memory an entry, beyond key and value", Bytes, ours)
        .beside("redis-server", theirs)
        .at_most(100.0)
        .print();
}
