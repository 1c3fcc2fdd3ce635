//! A failover after which the old primary stays up, and keeps its connections.

use testkit::{MariaDb, Postgres, Proxy, Redis, SqlServer, eventually, eventually_async};

use super::fleet::{CacheSettings, Fleet};
use crate::fixture::INT;

async fn every_node_moves_to_the_new_primary(
    old: SqlServer,
    replica_of: fn(u16) -> SqlServer,
    promote: &str,
    reloads: bool,
) {
    let (redis, link, database) = (Redis::start(), Proxy::to(old.port()), old.database());
    database.execute(
        "CREATE TABLE item (id int PRIMARY KEY, price int); INSERT INTO item VALUES (0, 1), (1, 1)",
    );
    let query = "SELECT price FROM item WHERE id = :key".into();
    let cache = CacheSettings { name: "item".into(), key: INT, query, many: true, filter: None };
    let mut fleet = Fleet::start(&redis, &database.url_through(link.port()), None, &[cache]).await;
    // Each node has a key of its own, and so loads through its own connections.
    let all_have = async |fleet: &Fleet, price: u32| {
        let mut prices = Vec::new();
        for (id, node) in fleet.nodes.iter().enumerate() {
            prices.push(
                node.caches[0].get(id.to_string().as_bytes()).await.unwrap().unwrap().to_vec(),
            );
        }
        prices.iter().all(|json| *json == format!(r#"[{{"price":{price}}}]"#).as_bytes())
    };
    let new = replica_of(old.port());
    let copy = new.copy_of(&database);
    eventually("the replica has the rows", || {
        copy.try_query("SELECT id FROM item").is_ok_and(|rows| rows.len() == 2)
    });
    assert!(all_have(&fleet, 1).await);

    copy.execute(promote);
    link.redirect(new.port());
    copy.execute("UPDATE item SET price = 2");
    if reloads {
        fleet.follow_anew();
    }
    eventually_async("both nodes have the new primary's rows", async || all_have(&fleet, 2).await)
        .await;
    copy.execute("UPDATE item SET price = 3");
    fleet.sync(1).await;
    assert!(all_have(&fleet, 3).await);
}

#[tokio::test(flavor = "multi_thread")]
async fn every_node_moves_to_the_new_postgres_primary() {
    every_node_moves_to_the_new_primary(
        Postgres::start(),
        Postgres::replica_of,
        "SELECT pg_promote()",
        false,
    )
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn every_node_moves_to_the_new_mariadb_primary() {
    let promote = "STOP REPLICA; RESET REPLICA ALL";
    every_node_moves_to_the_new_primary(MariaDb::start(), MariaDb::replica_of, promote, false)
        .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_leader_on_the_old_primary_does_not_spare_a_new_group_its_cutover() {
    let promote = "SELECT pg_promote()";
    every_node_moves_to_the_new_primary(Postgres::start(), Postgres::replica_of, promote, true)
        .await;
}
