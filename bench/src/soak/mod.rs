//! Three servers on Redis and PostgreSQL, under reads, writes, cutovers, junk keys and faults.
//!
//! It runs in rounds. Each has one fault, ends with every write invalidated, and has a history of
//! its own, so memory for checking doesn't grow. A stale read or any growth fails the run.

mod faults;
mod growth;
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
use crate::server::Setup;
use crate::table::{Row, Unit};

const ROUND: Duration = Duration::from_secs(10);
/// Each node's `memory`: the default, and a small one. The last node is the one that gets killed.
const MEMORY: [usize; 3] = [256 << 20, 32 << 20, 32 << 20];

pub async fn run(minutes: String) {
    let rounds = minutes.parse().unwrap_or(20) * 60 / ROUND.as_secs() as usize;
    let (database, redis) = (Database::with(0..ROWS).await, redis());
    database.postgres.execute("ALTER TABLE items ADD version bigint DEFAULT 0");
    let setup = Setup::selecting("version, repeat('.', 4000) AS padding", &redis, &database)
        .with("ttl = '10s'\nabsent_ttl = '5s'\nfilter = { keys = 'SELECT id FROM items' }")
        .on(Core::Both);
    let mut nodes =
        join_all(MEMORY.map(async |bytes| setup.clone().memory(bytes).start().await)).await;
    let traffic = Traffic::new(&nodes, &database);
    let (mut samples, mut tally) = (Samples::new(&nodes), Tally::default());

    for round in 0..rounds {
        let (history, fault) = (traffic.new_history(), Fault::of(round, rounds));
        tokio::join!(traffic.run(&history, ROUND), fault.strike(&mut nodes, &redis, &database));
        history.check_no_stale_read().expect("no stale read");
        let reads = tally.add(&history);
        for node in &nodes {
            let attached = async || node.metric("snowshed_attached").await == 1.0;
            eventually_async("every node is attached again", attached).await;
        }
        let sample = samples.take(&nodes, &redis).await;
        eprintln!("Round {} of {rounds}, {fault:?}: {reads} reads, {sample}", round + 1);
    }

    let Tally { answered, failed, writes } = tally;
    Row::new("Soak, reads checked, none stale", Unit::Count, answered as f64).print();
    Row::new("Soak, writes", Unit::Count, writes as f64).print();
    Row::new("Soak, reads that failed", Unit::Share, failed as f64 / (answered + failed) as f64)
        .print();
    assert!(samples.report(), "something grew");
}

#[derive(Default)]
struct Tally {
    answered: usize,
    failed: usize,
    writes: usize,
}

impl Tally {
    /// Gives the number of reads that were answered.
    fn add(&mut self, history: &History) -> usize {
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
        answered
    }
}
