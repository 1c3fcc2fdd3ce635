//! Three servers on Redis and PostgreSQL, under reads, writes, cutovers, junk keys, reloads and faults,
//! beside caches that are in trouble. One cache is kept fresh by `DEL`, one by following and one by tags.
//!
//! It runs in rounds. Each has one fault, ends with every write invalidated, and has a history of
//! its own, so memory for checking doesn't grow. A stale read or any growth fails the run. So does
//! a read that fails for a neighbour's trouble, or more connections or memory than are promised.

mod configs;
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
use self::traffic::{ROWS, Traffic, Way};
use crate::database::Database;
use crate::library::redis;
use crate::server::Node;
use crate::table::{Row, Unit};

const ROUND: Duration = Duration::from_secs(10);
/// Each node's `memory`: the default, and a small one. The last node is the one that gets killed.
const MEMORY: [usize; 3] = [256 << 20, 32 << 20, 32 << 20];
/// What a node may use beyond its `memory`.
const MORE_MEMORY: usize = 512 << 20;
/// The default `max_concurrency`, two for each node as it reloads, and four each for a leader and its successor.
const CONNECTIONS: usize = 16 + 2 * MEMORY.len() + 2 * 4;

pub async fn run(minutes: String) {
    let rounds = minutes.parse().unwrap_or(20) * 60 / ROUND.as_secs() as usize;
    let (database, redis) = (Database::with(0..ROWS).await, redis());
    database.postgres.execute(configs::TABLES);
    database.postgres.execute(neighbours::TABLES);
    let setup = configs::edition(0, &redis, &database);
    let mut nodes =
        join_all(MEMORY.map(async |bytes| setup.clone().memory(bytes).start().await)).await;
    let traffic = Way::ALL.map(|way| Traffic::new(way, &nodes, &database));
    let reloaders: Vec<_> = nodes.iter().map(Node::reloader).collect();
    let urls: Vec<_> = nodes.iter().map(Node::url).collect();
    let (mut large_values, mut most_connections, mut all_reloads) = (0, 0, 0);
    let (mut samples, mut tallies) = (Samples::new(&nodes), Way::ALL.map(|_| Tally::default()));

    for round in 0..rounds {
        let (histories, fault) =
            (traffic.each_ref().map(Traffic::new_history), Fault::of(round, rounds));
        let (large, connections, (reloads, failed_reloads), ..) = tokio::join!(
            neighbours::read(&urls, ROUND),
            neighbours::peak_connections(&database, ROUND),
            configs::reload(&reloaders, &redis, &database, ROUND),
            join_all(traffic.iter().zip(&histories).map(|(it, history)| it.run(history, ROUND))),
            fault.strike(&mut nodes, &redis, &database),
        );
        let (mut reads, mut failed) = (0, 0);
        for ((way, history), tally) in Way::ALL.iter().zip(&histories).zip(&mut tallies) {
            history.check_no_stale_read().unwrap_or_else(|stale| panic!("{way:?}: {stale:?}"));
            let (answered, unanswered) = tally.add(history);
            (reads, failed) = (reads + answered, failed + unanswered);
        }
        large_values += large;
        all_reloads += reloads;
        assert!(failed_reloads == 0 || matches!(fault, Fault::KillNode), "a reload failed");
        if fault.is_contained() {
            assert_eq!(failed, 0, "the healthy caches failed reads");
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
            "Round {} of {rounds}, {fault:?}: {reads} reads, {failed} failed, {reloads} reloads, {connections} connections to PostgreSQL, {sample}",
            round + 1
        );
    }

    let (mut all_reads, mut all_failed) = (0, 0);
    for (way, Tally { answered, failed, writes }) in
        ["`DEL`", "following", "tags"].iter().zip(tallies)
    {
        Row::new(
            format!("Soak, with {way}, reads checked, none stale"),
            Unit::Count,
            answered as f64,
        )
        .print();
        Row::new(format!("Soak, with {way}, writes"), Unit::Count, writes as f64).print();
        (all_reads, all_failed) = (all_reads + answered + failed, all_failed + failed);
    }
    Row::new("Soak, reads that failed", Unit::Share, all_failed as f64 / all_reads as f64).print();
    Row::new("Soak, reloads", Unit::Count, all_reloads as f64).print();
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
