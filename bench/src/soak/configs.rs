//! The nodes' config, of which there are several editions, and the reloads that go from one to the next.

use std::time::Duration;

use futures_util::future::join_all;
use testkit::Redis;
use tokio::time::{Instant, sleep_until};

use super::neighbours;
use crate::database::Database;
use crate::machine::Core;
use crate::server::{Reloader, Setup};

/// Each round goes through them all, and ends with the first.
const EDITIONS: u32 = 4;

pub const TABLES: &str = "ALTER TABLE items ADD version bigint DEFAULT 0;
    CREATE TABLE followed AS SELECT id, version FROM items;
    CREATE TABLE tagged AS TABLE followed;
    ALTER TABLE followed ADD PRIMARY KEY (id), REPLICA IDENTITY FULL;
    ALTER TABLE tagged ADD PRIMARY KEY (id);
    CREATE PUBLICATION snowshed FOR TABLE followed";

/// From one edition to the next the budget changes, and so does the query of `tagged`. In every other one a
/// second followed cache comes or goes, which gives `followed` a new follower.
pub fn edition(number: u32, redis: &Redis, database: &Database) -> Setup {
    let cache = |name: &str, table: &str, more: &str| {
        let padding = if name == "tagged" { 100 + number % 2 } else { 100 };
        format!(
            "[cache.{name}]\norigin = 'shop'\nkey.type = 'int'\nttl = '10s'\n{more}\n\
             query = \"SELECT id, version, repeat('.', {padding}) AS padding FROM {table} WHERE id = :key\""
        )
    };
    let passing = if number < 2 { String::new() } else { cache("passing", "followed", "") };
    Setup::selecting("version, repeat('.', 4000) AS padding", redis, database)
        .origin(&format!("follow = true\nmax_concurrency = {}", 16 - number % 2))
        .with(
            "follow = false\nttl = '10s'\nabsent_ttl = '5s'\nfilter.keys = 'SELECT id FROM items'",
        )
        .with(&cache("followed", "followed", "filter.keys = 'SELECT id FROM followed'"))
        .with(&cache("tagged", "tagged", "follow = false\ntags = ['row:{key}']"))
        .with(&passing)
        .with(neighbours::CACHES)
        .on(Core::Both)
}

/// Takes each node through all editions within `time`. Gives how many reloads passed, and how many failed.
pub async fn reload(
    nodes: &[Reloader],
    redis: &Redis,
    database: &Database,
    time: Duration,
) -> (usize, usize) {
    let started = Instant::now();
    let reload = async |node: &Reloader| {
        let mut passed = 0;
        for step in 1..=EDITIONS {
            sleep_until(started + time * step / (EDITIONS + 1)).await;
            passed += usize::from(node.reload(&edition(step % EDITIONS, redis, database)).await);
        }
        passed
    };
    let passed = join_all(nodes.iter().map(reload)).await.into_iter().sum();
    (passed, nodes.len() * EDITIONS as usize - passed)
}
