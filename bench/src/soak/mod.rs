//! Three servers on Redis and PostgreSQL, under reads, writes, cutovers, junk keys and faults, beside
//! caches that are in trouble.
//!
//! It runs in rounds. Each has one fault, ends with every write invalidated, and has a history of
//! its own, so memory for checking doesn't grow. A stale read or any growth fails the run. So does
//! a read that fails for a neighbour's trouble, or more connections or memory than are promised.

mod faults;
mod growth;
mod neighbours;
mod traffic;

use std::time::Duration;

use futures_util::future::join_all;
use testkit::eventually_async;
use testkit::history::{Action, Answer, History};

use self::faults::Fault;
use self::growth::Samples;
use self::traffic::{ROWS, Traffic};
use crate::database::Database;
use crate::library::redis;
use crate::machine::Core;
use crate::server::{Node, Setup};
use crate::table::{Row, Unit};

const ROUND: Duration = Duration::from_secs(10);
/// Each node's `memory`: the default, and a small one. The last node is the one that gets killed.
const MEMORY: [usize; 3] = [256 << 20, 32 << 20, 32 << 20];
/// What a node may use beyond its `memory`.
const MORE_MEMORY: usize = 512 << 20;
/// The default `max_concurrency`, and one for each node.
const CONNECTIONS: usize = 16 + MEMORY.len();

pub async fn run(minutes: String) {
    let rounds = minutes.parse().unwrap_or(20) * 60 / ROUND.as_secs() as usize;
    let (database, redis) = (Database::with(0..ROWS).await, redis());
    database.postgres.execute("ALTER TABLE items ADD version bigint DEFAULT 0");
    database.postgres.execute(neighbours::TABLES);
    let setup = Setup::selecting("version, repeat('.', 4000) AS padding", &redis, &database)
        .with("ttl = '10s'\nabsent_ttl = '5s'\nfilter = { keys = 'SELECT id FROM items' }")
        .with(neighbours::CACHES)
        .on(Core::Both);
    let mut nodes =
        join_all(MEMORY.map(async |bytes| setup.clone().memory(bytes).start().await)).await;
    let traffic = Traffic::new(&nodes, &database);
    let urls: Vec<_> = nodes.iter().map(Node::url).collect();
    let (mut large_values, mut most_connections) = (0, 0);
    let (mut samples, mut tally) = (Samples::new(&nodes), Tally::default());

    for round in 0..rounds {
        let (history, fault) = (traffic.new_history(), Fault::of(round, rounds));
        let (large, connections, ..) = tokio::join!(
            neighbours::read(&urls, ROUND),
            neighbours::peak_connections(&database, ROUND),
            traffic.run(&history, ROUND),
            fault.strike(&mut nodes, &redis, &database),
        );
        history.check_no_stale_read().expect("no stale read");
        let (reads, failed) = tally.add(&history);
        large_values += large;
        if fault.is_contained() {
            assert_eq!(failed, 0, "the healthy cache failed reads");
            assert!((1..=CONNECTIONS).contains(&connections), "{connections} connections");
            most_connections = most_connections.max(connections);
        }
        for (node, memory) in nodes.iter().zip(MEMORY) {
            let peak = node.pid().peak_rss();
            assert!(peak <= (memory + MORE_MEMORY) as f64, "a node has had {peak} bytes");
        }
        for node in &nodes {
            let attached = async || node.metric("snowshed_attached").await == 1.0;
            eventually_async("every node is attached again", attached).await;
        }
        let sample = samples.take(&nodes, &redis).await;
        eprintln!(
            "Round {} of {rounds}, {fault:?}: {reads} reads, {failed} failed, {connections} connections to PostgreSQL, {sample}",
            round + 1
        );
    }

    let Tally { answered, failed, writes } = tally;
    Row::new("Soak, reads checked, none stale", Unit::Count, answered as f64).print();
    Row::new("Soak, writes", Unit::Count, writes as f64).print();
    Row::new("Soak, reads that failed", Unit::Share, failed as f64 / (answered + failed) as f64)
        .print();
    Row::new("Soak, values of 1 MB read", Unit::Count, large_values as f64).print();
    Row::new("Soak, connections while a table was locked", Unit::Count, most_connections as f64)
        .at_most(CONNECTIONS as f64)
        .print();
    assert!(large_values > 0, "no large value arrived");
    assert!(samples.report(), "something grew");
}

#[derive(Default)]
struct Tally {
    answered: usize,
    failed: usize,
    writes: usize,
}

impl Tally {
    /// Gives the number of reads that were answered, and that failed.
    fn add(&mut self, history: &History) -> (usize, usize) {
        let (mut answered, mut failed) = (0, 0);
        for event in history.events() {
            match (event.action, event.answer) {
                (_, Some(Answer::Failed)) => failed += 1,
                (_, Some(_)) => answered += 1,
                (Action::Write { .. }, _) => self.writes += 1,
                _ => {}
            }
        }
        assert!(answered > failed, "most of a round's reads failed: {failed} of them");
        self.answered += answered;
        self.failed += failed;
        (answered, failed)
    }
}
