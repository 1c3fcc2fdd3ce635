//! A film catalogue.

use testkit::{Database, MariaDb, Postgres, Redis, eventually_async};

use super::fleet::{CacheSettings, Fleet, Node};
use crate::fixture::{Db, INT};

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
    CacheSettings { name: "film".into(), key: INT, query: query.into(), many: true, filter }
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
    let fleet = Fleet::start(&redis, &database.url(), None, &[catalogue(&database)]).await;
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
async fn on_sqlite_a_closing_leader_hands_over_with_no_cutover() {
    let (redis, db) = (Redis::start(), Db::sqlite());
    db.run("CREATE TABLE film (code int, title text); INSERT INTO film VALUES (101, 'Old')").await;
    let query = "SELECT title FROM film WHERE code = :key".into();
    let cache = CacheSettings { name: "film".into(), key: INT, query, many: true, filter: None };
    let mut fleet = Fleet::start(&redis, &db.url, None, &[cache]).await;
    eventually_async("all films are cached", async || reloaded(&fleet).await.is_empty()).await;

    let leader = fleet.cutovers().iter().position(|causes| !causes.is_empty()).unwrap();
    fleet.nodes.remove(leader).shed.close().await;
    fleet.sync(0).await;
    assert_eq!((reloaded(&fleet).await, fleet.cutovers()), (vec![], vec![Default::default()]));
    db.run("UPDATE film SET title = 'New'").await;
    fleet.sync(0).await;
    assert!(film(&fleet.nodes[0], 101).await.contains("New"));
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
