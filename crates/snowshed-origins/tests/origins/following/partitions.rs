//! Partitions that come and go between two heartbeats.

use testkit::{Postgres, Redis, eventually_async};

use super::fleet::{CacheSettings, Fleet};
use crate::fixture::INT;

#[tokio::test]
async fn a_partition_that_is_attached_and_dropped_again_leaves_no_row_and_a_handover_cuts_nothing_over()
 {
    // A server of its own, as other databases' changes of schema could cause cutovers.
    let (redis, server) = (Redis::start(), Postgres::start());
    let database = server.database();
    database.execute("CREATE TABLE sale (id int PRIMARY KEY) PARTITION BY RANGE (id)");
    let query = "SELECT id FROM sale WHERE id = :key".into();
    let cache = CacheSettings { name: "sale".into(), key: INT, query, many: true, filter: None };
    let mut fleet = Fleet::start(&redis, &database.url(), None, &[cache]).await;

    // A heartbeat may fall in between and see the partition, but hardly in every round.
    for id in 1..=5 {
        let has_row = async || {
            let rows = fleet.nodes[1].caches[0].get(id.to_string().as_bytes()).await.unwrap();
            rows.is_some_and(|rows| rows.len() > "[]".len())
        };
        database.execute(&format!(
            "CREATE TABLE brief (id int PRIMARY KEY); INSERT INTO brief VALUES ({id});
             ALTER TABLE sale ATTACH PARTITION brief FOR VALUES FROM (0) TO (10)"
        ));
        assert!(has_row().await);
        database.execute("DROP TABLE brief");
        fleet.sync(1).await;
        assert!(!has_row().await, "the row {id} outlived its partition");
    }

    fleet.nodes.remove(0).shed.close().await;
    eventually_async("the other leads", async || fleet.nodes[0].shed.status().following[0].leading)
        .await;
    fleet.sync(0).await;
    assert_eq!(fleet.cutovers(), [Default::default()]);
}
