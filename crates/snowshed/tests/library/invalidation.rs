//! No stale read, on a store that works. `redis.rs` and the simulation add the faults.

use snowshed::{Error, Source};
use tokio::time::{Instant, sleep};

use crate::fleet::*;

#[tokio::test(start_paused = true)]
async fn a_load_that_an_invalidation_overtakes_is_served_to_no_later_read() {
    for cutover in [false, true] {
        let fleet = Fleet::new();
        let nodes = [fleet.node().await, fleet.node().await, fleet.node().await];
        let gate = fleet.origin.gate_next();
        let early = start_read(&nodes[0], "k");
        gate.reached().await;
        fleet.origin.set("k", "v2");
        if cutover { nodes[1].cutover().await } else { nodes[1].invalidate("k").await }.unwrap();
        let during = start_read(&nodes[0], "k");
        sleep(millis(10)).await;
        gate.release();

        assert_eq!((finish(early).await.as_str(), finish(during).await.as_str()), ("v1", "v2"));
        for node in &nodes {
            assert_eq!(read(node, "k").await, "v2");
        }
        assert_eq!(fleet.origin.calls(), 2);
    }
}

#[tokio::test(start_paused = true)]
async fn the_fill_of_an_overtaken_load_is_refused() {
    let fleet = Fleet::new();
    let (slow, other) = (fleet.node().await, fleet.node().await);
    let gate = fleet.origin.gate_next();
    let early = start_read(&slow, "k");
    gate.reached().await;
    fleet.origin.set("k", "v2");
    other.invalidate("k").await.unwrap();
    assert_eq!(read(&other, "k").await, "v2");
    gate.release();
    finish(early).await;
    sleep(millis(10)).await;
    assert_eq!(read(&fleet.node().await, "k").await, "v2");
}

#[tokio::test(start_paused = true)]
async fn an_absence_ends_when_its_row_is_inserted_and_invalidated() {
    let fleet = Fleet::new();
    let (one, other) = (fleet.node().await, fleet.node().await);
    for node in [&one, &other, &one] {
        assert_eq!(read(node, "new").await, "absent");
    }
    assert_eq!(fleet.origin.calls(), 1);
    fleet.origin.set("new", "row");
    one.invalidate("new").await.unwrap();
    assert_eq!(read(&other, "new").await, "row");
}

#[tokio::test(start_paused = true)]
async fn stale_for_serves_an_expired_value_but_never_an_invalidated_one() {
    let fleet = Fleet::with_rows(3);
    let rows = fleet.node_with(|rows| rows.ttl(seconds(10)).stale_for(seconds(60))).await;
    rows.get_many(&keys(0..3)).await.unwrap();
    rows.invalidate("0").await.unwrap();
    fleet.origin.set_failing(true);
    sleep(seconds(20)).await;
    let answers = rows.get_each(&keys(0..2), None).await;
    assert!(matches!(answers[0], Err(Error::Origin { .. })));
    assert_eq!(answers[1].as_ref().unwrap().source, Source::Stale);

    sleep(seconds(51)).await;
    assert!(rows.get("1").await.is_err(), "past stale_for");
}

#[tokio::test(start_paused = true)]
async fn stale_for_serves_nothing_across_a_cutover() {
    let fleet = Fleet::new();
    let rows = fleet.node_with(|rows| rows.stale_for(seconds(600))).await;
    read(&rows, "k").await;
    fleet.origin.set_failing(true);
    rows.cutover().await.unwrap();
    assert!(rows.get("k").await.is_err());
}

#[tokio::test(start_paused = true)]
async fn a_storm_of_invalidations_neither_starves_readers_nor_multiplies_loads() {
    let fleet = Fleet::new();
    let nodes = [fleet.node().await, fleet.node().await];
    fleet.origin.set_delay(millis(100));
    let mut reads = Vec::new();
    for version in 0..200 {
        fleet.origin.set("k", version);
        nodes[0].invalidate("k").await.unwrap();
        let (rows, started) = (nodes[version % 2].clone(), Instant::now());
        reads.push(tokio::spawn(async move {
            assert!(read(&rows, "k").await.parse::<usize>().unwrap() >= version);
            assert!(started.elapsed() < millis(400));
        }));
        sleep(millis(10)).await;
    }
    for read in reads {
        read.await.unwrap();
    }
    assert!(fleet.origin.peak_concurrency() <= 2, "one for each node");
}

#[tokio::test(start_paused = true)]
async fn a_node_that_has_closed_or_only_invalidates_delays_nobody() {
    let fleet = Fleet::new();
    let (writer, rows) = (fleet.shed(), fleet.node().await);
    let (leaving, _rows) = fleet.batching(|rows| rows).await;
    read(&rows, "k").await;
    leaving.close().await;
    fleet.origin.set("k", "v2");
    let started = Instant::now();
    writer.invalidate("rows", &["k".to_owned()]).await.unwrap();
    assert!(started.elapsed() < millis(10) && !writer.status().attached);
    assert_eq!(read(&rows, "k").await, "v2");
}

#[tokio::test(start_paused = true)]
async fn a_new_epoch_sweeps_the_hot_keys_in_batches() {
    let fleet = Fleet::with_rows(3000);
    let (_, rows) = fleet.batching(|rows| rows).await;
    rows.get_many(&keys(0..3000)).await.unwrap();
    rows.get_many(&keys(0..2000)).await.unwrap();
    fleet.origin.reset_counts();
    fleet.store.flush();
    sleep(seconds(1)).await;
    assert_eq!((fleet.origin.calls(), fleet.origin.total_loads()), (2, 2000));
    assert!(is_held(&rows, "1999") && !is_held(&rows, "2000"));
}

#[tokio::test(start_paused = true)]
async fn every_invalidation_wakes_those_who_wait_for_another_nodes_load() {
    let fleet = Fleet::new();
    let (first, second, waiter) = (fleet.node().await, fleet.node().await, fleet.node().await);
    let _held = [fleet.origin.gate_next(), fleet.origin.gate_next()];
    let mut reads = Vec::new();
    for rows in [&first, &second, &waiter] {
        reads.push(start_read(rows, "k"));
        sleep(millis(10)).await;
    }
    let started = Instant::now();
    for _ in 0..2 {
        first.invalidate("k").await.unwrap();
        sleep(millis(10)).await;
    }
    // Whichever of the two took the second lease is held; the other must not sleep that lease out.
    assert!(reads[1].is_finished() != reads[2].is_finished() && started.elapsed() < seconds(1));
}

#[tokio::test(start_paused = true)]
async fn while_the_store_keeps_losing_its_data_an_invalidation_fails_and_is_retried() {
    let fleet = Fleet::new();
    let (shed, rows) = fleet.batching(|rows| rows).await;
    let mut invalidation = std::pin::pin!(rows.invalidate("k"));
    let outcome = loop {
        fleet.store.flush();
        if let Ok(outcome) = tokio::time::timeout(seconds(1), &mut invalidation).await {
            break outcome;
        }
    };
    assert!(outcome.unwrap_err().to_string().contains("keeps losing its data"));
    assert_eq!(shed.status().pending_invalidations, 1);
    tokio::time::sleep(3 * LIVENESS).await;
    assert_eq!(shed.status().pending_invalidations, 0);
}
