//! One load for each key, and errors that are never absences.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use snowshed::{Error, Shed};
use testkit::OriginDown;
use tokio::time::{Instant, sleep, timeout};

use crate::fleet::*;

#[tokio::test(start_paused = true)]
async fn a_load_five_times_as_long_as_the_lease_is_one_call() {
    let fleet = Fleet::new();
    fleet.origin.set_delay(5 * LIVENESS);
    let mut reads = Vec::new();
    for _ in 0..4 {
        let shed = fleet.shed();
        let origin = shed.origin("db").timeout(seconds(60)).build();
        let rows = one_by_one(shed.cache("rows").origin(&origin), &fleet.origin);
        reads.extend((0..50).map(|_| start_read(&rows, "k")));
    }
    let started = Instant::now();
    for read in reads {
        assert_eq!(finish(read).await, "v1");
    }
    assert_eq!(fleet.origin.calls(), 1);
    assert!(started.elapsed() < 5 * LIVENESS + millis(10), "waiters are woken, and don't poll");
}

#[tokio::test(start_paused = true)]
async fn callers_that_give_up_cancel_nothing() {
    let fleet = Fleet::new();
    let rows = fleet.node().await;
    fleet.origin.set_delay(millis(200));
    for _ in 0..3 {
        assert!(timeout(millis(50), rows.get("k")).await.is_err());
    }
    sleep(millis(100)).await;
    assert!(is_held(&rows, "k"));
    assert_eq!(read(&fleet.node().await, "k").await, "v1");
    assert_eq!(fleet.origin.calls(), 1);
}

#[tokio::test(start_paused = true)]
async fn max_wait_times_a_caller_out_and_the_load_goes_on() {
    let fleet = Fleet::new();
    let rows = fleet.node_with(|rows| rows.max_wait(millis(50))).await;
    fleet.origin.set_delay(millis(200));
    assert!(matches!(rows.get("k").await, Err(Error::Timeout)));
    sleep(millis(200)).await;
    assert_eq!((read(&rows, "k").await.as_str(), fleet.origin.calls()), ("v1", 1));
}

#[tokio::test(start_paused = true)]
async fn a_hung_loader_times_out_for_every_waiter_and_the_next_read_tries_again() {
    let fleet = Fleet::new();
    let (one, other) = (fleet.node().await, fleet.node().await);
    let _hang = fleet.origin.gate_next();
    let started = Instant::now();
    for read in [start_read(&one, "k"), start_read(&other, "k"), start_read(&other, "k")] {
        assert!(matches!(read.await.unwrap(), Err(Error::Timeout)));
    }
    assert!(started.elapsed() < seconds(10) + millis(10));
    assert_eq!((fleet.origin.calls(), fleet.origin.running()), (1, 0));
    assert_eq!(read(&other, "k").await, "v1");
    assert!(started.elapsed() < seconds(10) + millis(20), "no lease was left to wait for");
}

#[tokio::test(start_paused = true)]
async fn a_panic_is_an_error_and_the_next_read_tries_again() {
    let calls = AtomicUsize::new(0);
    let rows = Shed::embedded().cache::<u8, u8>("rows").build(move |key| {
        assert!(calls.fetch_add(1, SeqCst) > 0, "the first call panics");
        async move { Ok::<_, OriginDown>(Some(key)) }
    });
    let (first, second) = tokio::join!(rows.get(&1), rows.get(&1));
    for error in [first.unwrap_err(), second.unwrap_err()] {
        assert!(error.to_string().contains("panicked"), "{error}");
    }
    assert_eq!(rows.get(&1).await.unwrap().as_deref(), Some(&1));
}

#[tokio::test(start_paused = true)]
async fn a_failure_is_shared_with_its_waiters_and_is_not_cached() {
    let fleet = Fleet::new();
    let (one, other) = (fleet.node().await, fleet.node().await);
    fleet.origin.set_failing(true);
    let gate = fleet.origin.gate();
    let loading = start_read(&one, "k");
    gate.reached().await;
    let waiting = start_read(&other, "k");
    sleep(millis(10)).await;
    gate.release();

    let own = loading.await.unwrap().unwrap_err();
    assert!(std::error::Error::source(&own).unwrap().is::<OriginDown>());
    assert_eq!(
        waiting.await.unwrap().unwrap_err().to_string(),
        "the origin failed: the origin is down"
    );
    assert_eq!(fleet.origin.calls(), 1);
    fleet.origin.set_failing(false);
    assert_eq!(read(&other, "k").await, "v1");
}

#[tokio::test(start_paused = true)]
async fn a_loader_that_reads_its_own_key_gets_an_error_even_by_way_of_other_keys() {
    let cell = Arc::new(OnceLock::<snowshed::Cache<u8, u8>>::new());
    let inner = cell.clone();
    let rows = Shed::embedded().cache::<u8, u8>("rows").build(move |key| {
        let rows = inner.get().unwrap().clone();
        let next = match key {
            1 => 1,
            2..=4 => key % 3 + 2,
            _ => key + 1,
        };
        async move {
            if key == 9 {
                Ok(Some(9))
            } else {
                rows.get(&next).await.map(|row| row.as_deref().copied())
            }
        }
    });
    cell.set(rows.clone()).unwrap();
    let started = Instant::now();
    for key in [1, 2] {
        assert!(rows.get(&key).await.unwrap_err().to_string().contains("its own key"));
    }
    assert_eq!(rows.get(&5).await.unwrap().as_deref(), Some(&9), "other keys may be read");
    assert!(started.elapsed() < seconds(1));
}

#[tokio::test(start_paused = true)]
async fn misses_that_wait_together_load_together() {
    let fleet = Fleet::with_rows(2500);
    let (_, rows) = fleet.batching(|rows| rows).await;
    let reads: Vec<_> = keys(0..500).iter().map(|key| start_read(&rows, key)).collect();
    for (read, key) in reads.into_iter().zip(keys(0..500)) {
        assert_eq!(finish(read).await, key);
    }
    assert!(fleet.origin.calls() <= 5, "{}", fleet.origin.calls());

    fleet.origin.reset_counts();
    let page = rows.get_many(&keys(0..2501)).await.unwrap();
    assert!(page[2500].is_none() && page[2499].as_deref().unwrap() == "2499");
    assert_eq!((fleet.origin.calls(), fleet.origin.total_loads()), (3, 2001));
}

#[test]
fn code_without_async_can_use_a_cache() {
    let calls = AtomicUsize::new(0);
    let shed = Shed::embedded();
    let rows = shed
        .cache::<u8, usize>("rows")
        .build_blocking(move |_| Ok::<_, OriginDown>(Some(calls.fetch_add(1, SeqCst))));
    assert_eq!(rows.blocking_get(&1).unwrap().as_deref(), Some(&0));
    assert_eq!(rows.blocking_get_many(&[1]).unwrap()[0].as_deref(), Some(&0));
    rows.blocking_invalidate(&1).unwrap();
    assert_eq!(rows.blocking_get(&1).unwrap().as_deref(), Some(&1));
    shed.block_on(shed.close());
    assert!(matches!(rows.blocking_get(&1), Err(Error::Closed)));
    assert!(matches!(rows.blocking_invalidate(&1), Err(Error::Closed)));
}
