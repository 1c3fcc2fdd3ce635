//! Pins, which belong to the fleet.

use snowshed::Shed;
use tokio::time::sleep;

use crate::fleet::*;

#[tokio::test(start_paused = true)]
async fn a_pinned_key_that_nobody_reads_stays_on_every_node_until_unpinned() {
    let fleet = Fleet::new();
    let (_, one) = fleet.batching(|rows| rows.ttl(seconds(10))).await;
    let (_, other) = fleet.batching(|rows| rows.ttl(seconds(10))).await;
    one.pin(&["k".into()]).await.unwrap();
    assert!(is_held(&one, "k"));
    sleep(seconds(100)).await;
    assert!(is_held(&one, "k") && is_held(&other, "k"));
    assert!((11..=15).contains(&fleet.origin.calls()), "{}", fleet.origin.calls());

    fleet.origin.set("k", "v2");
    one.invalidate("k").await.unwrap();
    sleep(millis(1100)).await;
    assert_eq!(other.peek("k", |row, _| row.cloned()).flatten().unwrap(), "v2");
    other.unpin(&["k".into()]).await.unwrap();
    sleep(seconds(30)).await;
    assert!(!is_held(&one, "k") && !is_held(&other, "k"));
}

#[tokio::test(start_paused = true)]
async fn pins_outlive_a_flush_and_every_node_that_knew_them() {
    let fleet = Fleet::with_rows(3);
    let (first, rows) = fleet.batching(|rows| rows).await;
    let (second, _rows) = fleet.batching(|rows| rows).await;
    rows.pin(&keys(0..3)).await.unwrap();
    rows.unpin(&keys(2..3)).await.unwrap();
    first.close().await;
    fleet.store.flush();
    sleep(seconds(2)).await;
    second.close().await;

    let (_, newcomer) = fleet.batching(|rows| rows).await;
    assert!(is_held(&newcomer, "0") && is_held(&newcomer, "1") && !is_held(&newcomer, "2"));
}

#[tokio::test(start_paused = true)]
async fn a_rollback_does_not_bring_back_an_unpinned_key() {
    let fleet = Fleet::new();
    let (shed, rows) = fleet.batching(|rows| rows).await;
    rows.pin(&["k".into()]).await.unwrap();
    let backup = fleet.store.backup();
    rows.unpin(&["k".into()]).await.unwrap();
    fleet.store.restore(backup);
    sleep(seconds(3)).await;
    let (newcomer, _rows) = fleet.batching(|rows| rows).await;
    assert_eq!((shed.status().caches[0].pins, newcomer.status().caches[0].pins), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn eviction_passes_pinned_keys_by() {
    let fleet = Fleet::with_rows(5000);
    let shed = fleet.shed_with(Shed::builder().memory(50_000));
    let rows = ready(&shed, in_batches(shed.cache("rows"), &fleet.origin)).await;
    rows.pin(&keys(0..100)).await.unwrap();
    rows.get_many(&keys(100..5000)).await.unwrap();
    assert!(keys(0..100).iter().all(|key| is_held(&rows, key)) && !is_held(&rows, "100"));

    rows.pin(&keys(0..5000)).await.unwrap();
    assert!(shed.status().memory_used <= 50_000, "even pins keep to the limit");
    assert!(rows.pin(&keys(0..100_001)).await.unwrap_err().to_string().contains("100000 pinned"));
}
