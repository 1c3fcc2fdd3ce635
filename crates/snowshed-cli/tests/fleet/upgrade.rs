//! Replaces a fleet's nodes one by one and back, under readers and writers. The first nodes run the binary that
//! `SNOWSHED_TEST_OLD` names, as `scripts/check-upgrade` has them do; without it this is a rolling restart.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU16, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use testkit::{Database, Postgres, Redis, Signal, eventually};

use crate::client::{Client, Reply, command};
use crate::node::{Node, wait_until_whole};
use crate::while_repeating;

const NEW: &str = env!("CARGO_BIN_EXE_snowshed");
const NODES: usize = 3;
const PINNED: Range<usize> = 0..20;

/// Each node's writer changes one row, which has the node's number as its key.
struct Shop {
    database: Database,
    ports: [AtomicU16; NODES],
    /// The version of each row whose invalidation last succeeded.
    confirmed: [AtomicU64; NODES],
    /// How many reads each node has answered.
    answered: [AtomicU64; NODES],
    stale_reads: Mutex<Vec<String>>,
}

impl Shop {
    fn call(&self, node: usize, command: &str) -> Option<Reply> {
        Client::connect(self.ports[node].load(SeqCst)).ok()?.try_call(command).ok()
    }

    fn read(&self, node: usize, key: usize) {
        let oldest = self.confirmed[key].load(SeqCst);
        let reply = self.call(node, &format!("GET item:{key}"));
        let Some(row) = reply.filter(|reply| !matches!(reply, Reply::Error(_))) else { return };
        self.answered[node].fetch_add(1, SeqCst);
        if row == Reply::Nil || row.number("version") < oldest {
            let fault = format!("node {node} gave {row:?} after version {oldest}");
            self.stale_reads.lock().unwrap().push(fault);
        }
    }

    fn write(&self, node: usize) {
        let update =
            format!("UPDATE items SET version = version + 1 WHERE id = {node} RETURNING version");
        let version = self.database.value(&update).parse().unwrap();
        if self.call(node, &format!("DEL item:{node}")) == Some(Reply::text(1)) {
            self.confirmed[node].store(version, SeqCst);
        }
    }

    /// Waits until each of `writers` has confirmed more invalidations, and each of `readers` has then
    /// answered more reads. None so far may have been stale.
    fn work(&self, stage: &str, writers: Range<usize>, readers: Range<usize>) {
        println!("{stage}");
        for _ in 0..2 {
            wait_for_more("an invalidation succeeds", &self.confirmed[writers.clone()], 1);
        }
        wait_for_more("reads are answered", &self.answered[readers], 30);
        assert_eq!(*self.stale_reads.lock().unwrap(), [""; 0], "{stage}");
    }
}

fn wait_for_more(what: &str, counts: &[AtomicU64], more: u64) {
    let goals: Vec<_> = counts.iter().map(|count| count.load(SeqCst) + more).collect();
    eventually(what, || counts.iter().zip(&goals).all(|(count, goal)| count.load(SeqCst) >= *goal));
}

fn wait_for_pins(node: &Node) {
    eventually("a node has the pins, and has loaded them unasked", || {
        let cache = node.cache("item");
        cache["pins"] == PINNED.len() && cache["entries"] == PINNED.len()
    });
}

#[test]
fn through_an_upgrade_and_back_the_pins_survive_and_no_invalidation_leaves_a_stale_value() {
    let (redis, database) = (Redis::start(), Postgres::shared().database());
    database.execute("CREATE TABLE items AS SELECT generate_series(0, 99) AS id, 0 AS version");
    let config = format!(
        "origin.shop.url = '{}'
         [cache.item]
         origin = 'shop'
         key.type = 'int'
         ttl = '1h'
         query = 'SELECT id, version FROM items WHERE id IN (:keys)'",
        database.url()
    );
    let old = std::env::var("SNOWSHED_TEST_OLD").unwrap_or(NEW.into());
    let mut nodes = [(); NODES].map(|()| Node::of_binary(&old, &redis.url(), &config));
    wait_until_whole(&nodes);
    assert_eq!(nodes[0].call(&command("SHED.PIN", "item", PINNED)), Reply::text(PINNED.len()));

    let ports = nodes.each_ref().map(|node| node.port.into());
    let (confirmed, answered, stale_reads) = Default::default();
    let shop = &Shop { database, ports, confirmed, answered, stale_reads };
    let restart = |nodes: &mut [Node], index: usize, binary: &str| {
        nodes[index].process().signal(Signal::TERM);
        nodes[index].process().wait();
        nodes[index] = Node::of_binary(binary, &redis.url(), &config);
        shop.ports[index].store(nodes[index].port, SeqCst);
    };
    let replace = |nodes: &mut [Node], index: usize| {
        restart(nodes, index, NEW);
        shop.work(&format!("node {index} is new"), 0..index + 1, 0..NODES);
        wait_for_pins(&nodes[index]);
    };
    let upgrade = || {
        shop.work("all nodes are old", 0..NODES, 0..NODES);
        replace(&mut nodes, 0);

        redis.command(&["FLUSHALL"]);
        shop.work("after FLUSHALL", 0..1, 0..NODES);
        // With the new node out of the way, the old ones make the control key again in their format.
        nodes[0].process().pause();
        redis.command(&["FLUSHALL"]);
        shop.work("the old nodes have the fleet again", 1..NODES, 1..NODES);
        nodes[0].process().resume();
        shop.work("the new node is back", 0..1, 0..NODES);

        (1..NODES).for_each(|index| replace(&mut nodes, index));

        // The changelog's way back.
        (0..NODES).for_each(|index| restart(&mut nodes, index, &old));
        redis.command(&["DEL", "snowshed:control/fleet"]);
        shop.work("all nodes are old again", 0..NODES, 0..NODES);
    };
    // A reader for each node and row, so that one which waits for a miss hides no stale hit.
    let readers = (0..NODES * NODES).map(|index| move || shop.read(index / NODES, index % NODES));
    let writers = (0..NODES).map(|node| move || shop.write(node));
    while_repeating(Duration::from_millis(50), readers, || {
        while_repeating(Duration::from_millis(100), writers, upgrade);
    });
    wait_until_whole(&nodes);
    nodes.iter().for_each(wait_for_pins);
}
