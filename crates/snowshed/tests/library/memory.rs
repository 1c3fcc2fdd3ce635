//! The local tier's limit, and the small share that absences have of each tier.

use snowshed::Shed;
use tokio::time::sleep;

use crate::fleet::*;

const LIMIT: usize = 200_000;

#[tokio::test(start_paused = true)]
async fn caches_share_one_limit_and_a_scan_does_not_evict_the_keys_in_use() {
    let fleet = Fleet::with_rows(20_000);
    let shed = fleet.shed_with(Shed::builder().memory(LIMIT));
    let hot = in_batches(shed.cache("hot"), &fleet.origin);
    let scanned = in_batches(shed.cache("scanned"), &fleet.origin);
    for _ in 0..2 {
        hot.get_many(&keys(0..500)).await.unwrap();
    }
    scanned.get_many(&keys(0..20_000)).await.unwrap();
    assert!((LIMIT / 2..=LIMIT).contains(&shed.status().memory_used));
    assert!(keys(0..500).iter().all(|key| is_held(&hot, key)));

    drop((hot, scanned));
    sleep(millis(10)).await;
    let status = shed.status();
    assert_eq!((status.memory_used, status.caches.len()), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn a_flood_of_absences_evicts_no_row_and_takes_little_of_the_store() {
    let fleet = Fleet::with_rows(1000);
    let shed = fleet.shed_with(Shed::builder().memory(LIMIT));
    let rows = in_batches(shed.cache("rows"), &fleet.origin);
    rows.get_many(&keys(0..1000)).await.unwrap();
    assert!(rows.get_many(&keys(1000..41_000)).await.unwrap().iter().all(Option::is_none));
    sleep(millis(10)).await;
    assert!(
        keys(0..1000).iter().all(|key| is_held(&rows, key)) && shed.status().memory_used <= LIMIT
    );
    assert!(fleet.stored("e/rows/").len() < 21_100);
}

#[tokio::test(start_paused = true)]
async fn reloading_a_key_again_and_again_takes_no_more_memory() {
    let fleet = Fleet::new();
    let (shed, rows) = fleet.batching(|rows| rows).await;
    read(&rows, "k").await;
    let used = shed.status().memory_used;
    for _ in 0..100 {
        rows.invalidate("k").await.unwrap();
        read(&rows, "k").await;
    }
    assert_eq!((shed.status().memory_used, shed.status().caches[0].entries), (used, 1));
}

#[tokio::test(start_paused = true)]
async fn the_hottest_keys_are_listed_first() {
    let fleet = Fleet::with_rows(10);
    let rows = fleet.node().await;
    for round in 0..3000 {
        read(&rows, if round % 4 == 0 { "3" } else { "7" }).await;
    }
    assert_eq!(rows.hot_keys(5), ["7", "3"]);
}
