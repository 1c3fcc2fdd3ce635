//! Polling for rows that other programs changed.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use snowshed::{Changes, Shed, Timestamp};
use tokio::time::sleep;

use crate::fleet::*;

/// The change time of the row "k", and the number of polls.
type Table = Arc<Mutex<(Option<Timestamp>, usize)>>;

async fn polling(fleet: &Fleet, table: &Table) -> (Shed, Rows) {
    let table = table.clone();
    let changes = Changes::new(move |since, _| {
        let mut table = table.lock().unwrap();
        table.1 += 1;
        let rows =
            table.0.filter(|changed| *changed >= since).map(|changed| ("k".to_owned(), changed));
        std::future::ready(Ok::<_, Infallible>(Vec::from_iter(rows)))
    });
    fleet.batching(|rows| rows.changes(changes.every(millis(200)))).await
}

#[tokio::test(start_paused = true)]
async fn one_node_polls_and_a_change_is_invalidated_once_even_if_it_commits_late() {
    let (fleet, table) = (Fleet::new(), Table::default());
    let ((shed, one), (_, other)) = (polling(&fleet, &table).await, polling(&fleet, &table).await);
    sleep(seconds(10)).await;
    assert!((45..=51).contains(&table.lock().unwrap().1));
    assert_eq!([read(&one, "k").await, read(&other, "k").await], ["v1"; 2]);

    fleet.origin.set("k", "v2");
    table.lock().unwrap().0 = Some(fleet.store.time() - Duration::from_micros(4_000_001));
    sleep(seconds(3)).await;
    assert_eq!([read(&one, "k").await, read(&other, "k").await], ["v2"; 2]);
    assert_eq!(shed.status().caches[0].invalidations, 1);
}

#[tokio::test(start_paused = true)]
async fn a_second_transaction_that_leaves_a_rows_time_as_it_was_is_not_missed() {
    // The row's time after midnight, when the second commits, and how soon that must show.
    for (changed, commits, shows) in
        [(0, 500, 300), (0, 3000, 300), (0, 5700, 400), (7, 3000, 4000)]
    {
        let (fleet, table) = (Fleet::new(), Table::default());
        let (shed, rows) = polling(&fleet, &table).await;
        fleet.sleep_until(midnight() + millis(changed)).await;
        table.lock().unwrap().0 = Some(midnight() + millis(changed));
        sleep(millis(commits)).await;
        assert_eq!(read(&rows, "k").await, "v1");
        fleet.origin.set("k", "v2");
        sleep(millis(shows)).await;
        assert_eq!(read(&rows, "k").await, "v2", "after {commits} ms");

        sleep(seconds(7)).await;
        let invalidations = shed.status().caches[0].invalidations;
        sleep(seconds(7)).await;
        assert_eq!(shed.status().caches[0].invalidations, invalidations);
    }
}

#[tokio::test(start_paused = true)]
async fn a_change_made_while_no_node_ran_is_found() {
    let (fleet, table) = (Fleet::new(), Table::default());
    let (first, rows) = polling(&fleet, &table).await;
    read(&rows, "k").await;
    sleep(seconds(1)).await;
    first.close().await;
    fleet.origin.set("k", "v2");
    table.lock().unwrap().0 = Some(fleet.store.time());
    sleep(seconds(60)).await;
    let (_, rows) = polling(&fleet, &table).await;
    sleep(seconds(1)).await;
    assert_eq!(read(&rows, "k").await, "v2");
}

#[tokio::test(start_paused = true)]
async fn with_a_filter_a_poll_reaches_back_as_far_as_a_snapshot_may_be_old() {
    let fleet = Fleet::new();
    let inserted = fleet.store.time() + seconds(60);
    let node = async || {
        let store = fleet.store.clone();
        let changes = Changes::new(move |since, _| {
            let rows =
                (since..store.time()).contains(&inserted).then(|| ("k".to_owned(), inserted));
            std::future::ready(Ok::<_, Infallible>(Vec::from_iter(rows)))
        });
        let filter = snowshed::Filter::new(async |_, _| Ok::<_, Infallible>(()));
        fleet.batching(|rows| rows.changes(changes).filter(filter)).await
    };
    node().await.0.close().await;
    sleep(seconds(1200)).await;
    let (shed, _rows) = node().await;
    sleep(seconds(1)).await;
    assert_eq!(shed.status().caches.remove(0).filter.unwrap().announced, 1);
}

#[tokio::test(start_paused = true)]
async fn a_failing_poll_shows_until_one_succeeds() {
    let fleet = Fleet::new();
    let recovers = fleet.store.time() + seconds(30);
    let store = fleet.store.clone();
    let changes = Changes::new(move |_, _| {
        std::future::ready(if store.time() < recovers { Err("no such column") } else { Ok(vec![]) })
    });
    let (shed, _rows) = fleet.batching(|rows| rows.changes(changes)).await;
    let error = || shed.status().caches.remove(0).changes.unwrap().error;
    sleep(seconds(10)).await;
    assert!(error().unwrap().contains("no such column"));
    sleep(seconds(30)).await;
    assert_eq!(error(), None);
}
