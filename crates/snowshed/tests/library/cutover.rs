//! Scheduled cutovers, by the store's clock, which is years from the machine's.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use futures_util::future::join_all;
use snowshed::{Cutover, Error, Timestamp};
use tokio::time::{Instant, sleep};

use crate::fleet::*;

fn at_midnight() -> Cutover {
    Cutover::new("0 0 * * *", "UTC").unwrap()
}

/// A node whose loader takes `as_of`, and answers with the row and that day.
async fn staging(fleet: &Fleet) -> Rows {
    let (shed, origin) = (fleet.shed(), fleet.origin.clone());
    let rows = shed.cache("rows").cutover(at_midnight()).build_batch_as_of(
        move |keys, as_of: Timestamp| {
            let origin = origin.clone();
            async move {
                let rows = origin.load_many(keys).await?.into_iter();
                Ok::<_, testkit::OriginDown>(
                    rows.map(move |(key, row)| (key, format!("{row} {}", as_of.strftime("%d")))),
                )
            }
        },
    );
    ready(&shed, rows).await
}

#[tokio::test(start_paused = true)]
async fn unstaged_hot_keys_are_held_then_swept_once_in_few_calls() {
    let fleet = Fleet::with_rows(10_000);
    fleet.origin.set_delay(millis(20));
    let (all, mut nodes) = (keys(0..10_000), Vec::new());
    for _ in 0..3 {
        let (_, rows) = fleet.batching(|rows| rows.cutover(at_midnight())).await;
        rows.get_many(&all).await.unwrap();
        rows.get_many(&all).await.unwrap();
        nodes.push(rows);
    }
    fleet.sleep_until(midnight() - millis(5)).await;
    assert!(is_held(&nodes[0], "0"));
    fleet.sleep_until(midnight() + millis(1)).await;
    fleet.origin.reset_counts();
    let reads: Vec<_> =
        (0..300).map(|index| start_read(&nodes[index % 3], &all[index * 33])).collect();
    sleep(millis(900)).await;
    all.iter().for_each(|key| fleet.origin.set(key, "new"));
    for read in reads {
        assert_eq!(finish(read).await, "new");
    }
    sleep(millis(200)).await;
    assert!(nodes.iter().all(|rows| all.iter().all(|key| is_held(rows, key))));
    assert_eq!(fleet.origin.total_loads(), 10_000);
    assert!(fleet.origin.calls() <= 30, "{}", fleet.origin.calls());
}

#[tokio::test(start_paused = true)]
async fn a_change_that_comes_early_within_hold_is_not_served_early() {
    let fleet = Fleet::new();
    let rows = fleet.node_with(|rows| rows.cutover(at_midnight())).await;
    fleet.sleep_until(midnight() - millis(500)).await;
    fleet.origin.set("k", "v2");
    assert_eq!(read(&rows, "k").await, "v2");
    assert!(fleet.store.time() >= midnight());
}

#[tokio::test(start_paused = true)]
async fn a_load_that_straddles_the_instant_is_not_served_after_it() {
    let fleet = Fleet::new();
    let (one, other) = (staging(&fleet).await, staging(&fleet).await);
    fleet.sleep_until(midnight() - seconds(1)).await;
    let gate = fleet.origin.gate_next();
    let straddling = start_read(&one, "k");
    sleep(seconds(2)).await;
    assert_eq!(read(&one, "k").await, "v1 01");
    gate.release();
    assert_eq!(finish(straddling).await, "v1 31");
    assert_eq!([read(&one, "k").await, read(&other, "k").await], ["v1 01"; 2]);
}

#[tokio::test(start_paused = true)]
async fn staged_keys_cost_the_instant_nothing_even_one_that_was_invalidated() {
    let fleet = Fleet::with_rows(3000);
    let (all, nodes) = (keys(0..3000), [staging(&fleet).await, staging(&fleet).await]);
    for rows in nodes.iter().chain(&nodes) {
        rows.get_many(&all).await.unwrap();
    }
    fleet.sleep_until(midnight() - seconds(10)).await;
    assert_eq!(fleet.origin.total_loads(), 6000);
    fleet.origin.set("5", "changed");
    nodes[0].invalidate("5").await.unwrap();
    fleet.sleep_until(midnight() - millis(5)).await;
    assert_eq!(read(&nodes[1], "6").await, "6 31");
    fleet.origin.reset_counts();

    fleet.sleep_until(midnight()).await;
    let started = Instant::now();
    for rows in join_all(nodes.iter().map(|rows| rows.get_many(&all))).await {
        let rows: Vec<_> = rows.unwrap().into_iter().flatten().collect();
        assert!(rows.iter().all(|row| row.ends_with(" 01")) && *rows[5] == "changed 01");
    }
    assert!(started.elapsed() <= millis(2));
    sleep(seconds(5)).await;
    assert_eq!(fleet.origin.calls(), 0);
}

#[tokio::test(start_paused = true)]
async fn yesterdays_rate_is_never_cached_as_todays_when_the_batch_commits_late() {
    let (fleet, committed) = (Fleet::new(), Arc::new(AtomicBool::new(false)));
    let cutover = || {
        let committed = committed.clone();
        at_midnight().ready(move |call| {
            std::future::ready(Ok::<_, Infallible>(
                call.as_of() < midnight() || committed.load(SeqCst),
            ))
        })
    };
    let rows = fleet.node_with(|rows| rows.cutover(cutover()).stale_for(seconds(600))).await;
    assert_eq!([read(&rows, "k").await, read(&rows, "k").await], ["v1"; 2]);
    fleet.sleep_until(midnight() + seconds(1)).await;
    let latecomer = fleet.node_with(|rows| rows.cutover(cutover())).await;
    for rows in [&rows, &latecomer] {
        assert!(matches!(rows.get("k").await, Err(Error::NotReady)));
    }
    let waiting = start_read(&rows, "k");
    sleep(seconds(1)).await;
    fleet.origin.set("k", "v2");
    committed.store(true, SeqCst);
    assert_eq!([finish(waiting).await, read(&latecomer, "k").await], ["v2"; 2]);
    assert_eq!(fleet.origin.calls(), 2);
}

#[tokio::test(start_paused = true)]
#[should_panic(expected = "must be shorter than the time between cutovers")]
async fn a_hold_that_would_never_end_is_refused() {
    Fleet::new()
        .node_with(|rows| rows.cutover(Cutover::new("* * * * *", "UTC").unwrap().hold(seconds(60))))
        .await;
}
