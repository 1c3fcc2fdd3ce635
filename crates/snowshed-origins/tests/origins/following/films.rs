//! A film catalogue.

use std::time::Duration;

use snowshed_origins::Origin;
use testkit::{Database, MariaDb, Postgres, Redis, eventually_async};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::fleet::{CacheSettings, Fleet, Node};
use crate::fixture::INT;

/// Film `n` has the code `100 + n`, and the actors `n` and `n + 1`.
fn catalogue(database: &Database) -> CacheSettings {
    let rows = |row: fn(u32) -> String| (1..=20).map(row).collect::<Vec<_>>().join(", ");
    database.execute(&format!(
        "CREATE TABLE film (id int PRIMARY KEY, code int, title varchar(20), plays int);
         CREATE TABLE actor (id int PRIMARY KEY, name varchar(20));
         CREATE TABLE part (film_id int, actor_id int, PRIMARY KEY (actor_id, film_id));
         CREATE VIEW billing AS SELECT film_id, name FROM part JOIN actor ON id = actor_id;
         INSERT INTO film VALUES {}; INSERT INTO actor VALUES {}; INSERT INTO part VALUES {}",
        rows(|n| format!("({n}, {}, 'Film {n}', 0)", 100 + n)),
        rows(|n| format!("({n}, 'Actor {n}')")),
        rows(|n| format!("({n}, {n}), ({n}, {})", n + 1)),
    ));
    let query = "SELECT title, name FROM film LEFT JOIN billing ON film_id = id WHERE code = :key";
    let filter = Some("SELECT code FROM film".into());
    CacheSettings { name: "film".into(), key: INT, query: query.into(), filter }
}

async fn film(node: &Node, code: u32) -> String {
    let found = node.caches[0].get(code.to_string().as_bytes()).await.unwrap();
    found.map_or("absent".into(), |json| String::from_utf8(json.to_vec()).unwrap())
}

/// Reads every film on each node, and returns those that had to be loaded.
async fn reloaded(fleet: &Fleet) -> Vec<String> {
    for node in &fleet.nodes {
        for code in 101..=120 {
            film(node, code).await;
        }
    }
    fleet.take_loaded()
}

async fn renaming_an_actor_reloads_that_actor_s_films_and_no_others(database: Database) {
    let redis = Redis::start();
    let fleet = Fleet::start(&redis, &database, &[catalogue(&database)]).await;
    eventually_async("all films are cached", async || reloaded(&fleet).await.is_empty()).await;

    let slow_joins = || fleet.cutovers().iter().filter_map(|it| it.get("slow_join")).sum::<u64>();
    // On a busy machine a query back may run out of time, which is rightly a cutover.
    eventually_async("a query back is in time", async || {
        let before = slow_joins();
        database.execute(&format!(
            "UPDATE actor SET name = 'Renamed {before}' WHERE id = 7; UPDATE film SET plays = plays + 1"
        ));
        fleet.sync(1).await;
        let reloaded = reloaded(&fleet).await;
        assert!(reloaded == ["106", "107"] || slow_joins() > before, "{reloaded:?}");
        slow_joins() == before
    })
    .await;
    for node in &fleet.nodes {
        assert!(film(node, 106).await.contains("Renamed"));
        assert!(film(node, 107).await.contains("Renamed"));
    }

    let mut missing = 1000;
    for node in &fleet.nodes {
        eventually_async("the filter is on", async || {
            missing += 1;
            let answers = node.caches[0].get_each(&[missing.to_string().into()], None).await;
            answers[0].as_ref().unwrap().source == snowshed::Source::Filter
        })
        .await;
    }
    database.execute("INSERT INTO film VALUES (99, 999, 'New', 0)");
    fleet.sync(0).await;
    for node in &fleet.nodes {
        assert!(film(node, 999).await.contains("New"));
    }
    fleet.close().await;
}

#[tokio::test]
async fn renaming_an_actor_on_postgres() {
    let database = Postgres::start().database();
    renaming_an_actor_reloads_that_actor_s_films_and_no_others(database).await;
}

#[tokio::test]
async fn renaming_an_actor_on_mariadb() {
    // Some of what other tests do to a server is a cutover for all who follow it.
    let database = MariaDb::start().database();
    renaming_an_actor_reloads_that_actor_s_films_and_no_others(database).await;
}

/// Locks hold up each query back, so that the actor's runs just after its link has gone, and the
/// link's own is still waiting when the first marker is through.
#[tokio::test]
async fn sync_covers_a_link_that_goes_before_the_query_back_can_find_it() {
    let (redis, database) = (Redis::start(), Postgres::start().database());
    database.execute(
        "CREATE TABLE shop (id int PRIMARY KEY, town int); CREATE TABLE gate ();
         CREATE TABLE town (id int PRIMARY KEY, name text); INSERT INTO town VALUES (1, 'A')",
    );
    let query = "SELECT name FROM shop JOIN town ON town.id = shop.town WHERE shop.id = :key";
    let shops = CacheSettings { name: "shop".into(), key: INT, query: query.into(), filter: None };
    let fleet = Fleet::start(&redis, &database, &[catalogue(&database), shops]).await;
    eventually_async("all films are cached", async || reloaded(&fleet).await.is_empty()).await;

    let locks = Locks(Origin::from_url(&database.url()).unwrap());
    let (shop, films, gate) =
        (locks.hold("shop").await, locks.hold("film").await, locks.hold("gate").await);
    let unlink = locks.run("LOCK part; DELETE FROM part WHERE actor_id = 7; TABLE gate".into());
    eventually_async("the delete waits", async || locks.has("gate", false).await).await;

    // While this waits, the rename and the marker gather in one batch.
    locks.0.rows("UPDATE town SET name = 'B'").await.unwrap();
    locks.let_a_query_reach("shop").await;
    locks.0.rows("UPDATE actor SET name = 'Renamed' WHERE id = 7").await.unwrap();
    let read = async {
        fleet.sync(0).await;
        film(&fleet.nodes[1], 107).await
    };
    let release = async {
        sleep(Duration::from_millis(200)).await;
        shop.abort();
        locks.let_a_query_reach("part").await;
        gate.abort();
        unlink.await.unwrap();
        sleep(Duration::from_millis(300)).await;
        films.abort();
    };
    let (found, ()) = tokio::join!(read, release);
    assert!(found.contains("Actor 8") && !found.contains("Actor 7"), "{found}");
    fleet.close().await;
}

struct Locks(Origin);

impl Locks {
    fn run(&self, transaction: String) -> JoinHandle<()> {
        let origin = self.0.clone();
        tokio::spawn(async move { origin.execute(&transaction).await.unwrap() })
    }

    /// The lock lasts until the task is aborted.
    async fn hold(&self, table: &str) -> JoinHandle<()> {
        let holder = self.run(format!("LOCK {table}; SELECT pg_sleep(120)"));
        eventually_async("the table is locked", async || self.has(table, true).await).await;
        holder
    }

    async fn has(&self, table: &str, is_granted: bool) -> bool {
        let mode = if is_granted { "AccessExclusiveLock" } else { "AccessShareLock" };
        let query = format!(
            "SELECT 1 FROM pg_locks JOIN pg_database d ON d.oid = database
             WHERE datname = current_database() AND relation = '{table}'::regclass
               AND mode = '{mode}' AND granted = {is_granted}"
        );
        !self.0.rows(&query).await.unwrap().is_empty()
    }

    /// On a slow machine the query may give up first. That is a cutover, and the test still holds.
    async fn let_a_query_reach(&self, table: &str) {
        let reached = eventually_async("a query waits", async || self.has(table, false).await);
        let _ = timeout(Duration::from_secs(1), reached).await;
    }
}
