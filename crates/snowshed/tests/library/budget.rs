//! The origin's budget, and callers' budgets of misses.

use futures_util::future::join_all;
use snowshed::{Error, MissBudget, OriginBuilder, RetryAfter, Shed};
use tokio::time::{Instant, sleep};

use crate::fleet::*;

async fn limited(fleet: &Fleet, limit: impl Fn(OriginBuilder) -> OriginBuilder) -> Rows {
    let shed = fleet.shed();
    let origin = limit(shed.origin("db")).build();
    ready(&shed, one_by_one(shed.cache("rows").origin(&origin), &fleet.origin)).await
}

#[tokio::test(start_paused = true)]
async fn the_fleet_shares_max_concurrency_fairly_and_the_rest_is_overloaded() {
    let fleet = Fleet::with_rows(600);
    fleet.origin.set_delay(millis(100));
    let mut floods = Vec::new();
    for node in 0..3 {
        let rows = limited(&fleet, |origin| origin.max_concurrency(6)).await;
        floods.push(async move { rows.get_each(&keys(node * 200..node * 200 + 200), None).await });
    }
    let started = Instant::now();
    for answers in join_all(floods).await {
        let served = answers.iter().filter(|answer| answer.is_ok()).count();
        assert!((25..=60).contains(&served), "{served}");
        assert!(answers.iter().all(|answer| matches!(answer, Ok(_) | Err(Error::Overloaded))));
    }
    assert_eq!(fleet.origin.peak_concurrency(), 6);
    assert!(fleet.origin.calls() >= 110 && started.elapsed() < millis(2200));
}

#[tokio::test(start_paused = true)]
async fn max_per_second_is_fleet_wide() {
    let fleet = Fleet::with_rows(400);
    let one = limited(&fleet, |origin| origin.max_per_second(50)).await;
    let other = limited(&fleet, |origin| origin.max_per_second(50)).await;
    let (first, second) = (keys(0..200), keys(200..400));
    tokio::join!(one.get_each(&first, None), other.get_each(&second, None));
    assert!((90..=104).contains(&fleet.origin.calls()), "{} in two seconds", fleet.origin.calls());
}

#[tokio::test(start_paused = true)]
async fn a_callers_load_goes_before_background_ones() {
    let fleet = Fleet::with_rows(100);
    fleet.origin.set_delay(millis(100));
    let rows = limited(&fleet, |origin| origin.max_concurrency(1)).await;
    let warming = rows.clone();
    let warming = tokio::spawn(async move { warming.warm(keys(0..100)).await });
    sleep(millis(250)).await;
    let started = Instant::now();
    rows.get_many(&keys(97..100)).await.unwrap();
    assert!(started.elapsed() < millis(400));
    warming.await.unwrap().unwrap();
    assert_eq!(fleet.origin.calls(), 100);
}

#[tokio::test(start_paused = true)]
async fn the_breaker_opens_probes_with_one_call_and_shuts() {
    let fleet = Fleet::with_rows(100);
    let rows = fleet.node().await;
    fleet.origin.set_failing(true);
    for key in keys(0..50) {
        assert!(rows.get(&key).await.unwrap_err().to_string().contains("the origin is down"));
    }
    assert_eq!(fleet.origin.calls(), 32);

    fleet.origin.set_failing(false);
    fleet.origin.set_delay(millis(10));
    sleep(seconds(1)).await;
    assert_eq!(rows.get_each(&keys(50..60), None).await.iter().flatten().count(), 1);
    assert_eq!(rows.get_many(&keys(0..100)).await.unwrap().len(), 100);
}

#[tokio::test(start_paused = true)]
async fn an_origin_that_asks_for_a_pause_gets_it() {
    let (shed, started) = (Shed::embedded(), Instant::now());
    let rows = shed.cache::<u8, u8>("rows").build(move |key| async move {
        let pause = RetryAfter { pause: seconds(30), error: "slow down".into() };
        if started.elapsed() < seconds(1) { Err(pause) } else { Ok(Some(key)) }
    });
    assert!(rows.get(&1).await.is_err());
    sleep(seconds(29)).await;
    assert!(rows.get(&2).await.unwrap_err().to_string().contains("slow down"));
    sleep(seconds(2)).await;
    assert!(rows.get(&2).await.is_ok());
    assert_eq!(shed.status().origins[0].calls, 2);
}

#[tokio::test(start_paused = true)]
async fn a_subject_that_floods_misses_is_throttled_alone_and_never_on_hits() {
    let fleet = Fleet::with_rows(100);
    let rows = fleet.node().await;
    let budget = MissBudget::per_second(10);
    let served = async |numbers, subject: &str| {
        let answers = rows.get_each(&keys(numbers), Some(&budget.of(subject))).await;
        assert!(answers.iter().all(|answer| matches!(answer, Ok(_) | Err(Error::Throttled))));
        answers.iter().flatten().count()
    };
    assert_eq!(served(0..50, "flood").await, 10);
    assert_eq!(served(0..10, "flood").await, 10, "hits");
    assert_eq!(served(50..60, "polite").await, 10);
    sleep(millis(500)).await;
    assert_eq!(served(60..100, "flood").await, 5);
    assert_eq!(fleet.origin.calls(), 25);
}

#[tokio::test(start_paused = true)]
async fn a_cache_that_is_dropped_and_built_again_loads_at_once() {
    let fleet = Fleet::with_rows(200);
    let shed = fleet.shed();
    for round in 0..2 {
        let (rows, started) = (one_by_one(shed.cache("rows"), &fleet.origin), Instant::now());
        for key in keys(round * 100..round * 100 + 100) {
            assert_eq!(read(&rows, &key).await, key);
            sleep(millis(10)).await;
        }
        assert!(started.elapsed() < millis(1200));
        drop(rows);
        sleep(millis(100)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn after_a_flush_the_permits_that_were_held_still_count() {
    let fleet = Fleet::with_rows(8);
    let one = limited(&fleet, |origin| origin.max_concurrency(4)).await;
    let other = limited(&fleet, |origin| origin.max_concurrency(4)).await;
    sleep(seconds(1)).await;
    let gate = fleet.origin.gate();
    let mut reads: Vec<_> = keys(0..4).iter().map(|key| start_read(&one, key)).collect();
    gate.reached_by(4).await;
    fleet.store.flush();
    reads.extend(keys(4..8).iter().map(|key| start_read(&other, key)));
    sleep(seconds(1)).await;
    gate.release();
    for read in reads {
        finish(read).await;
    }
    assert_eq!(fleet.origin.peak_concurrency(), 4);
}

#[tokio::test(start_paused = true)]
async fn an_origin_that_has_moved_shares_its_budget_but_not_its_rows_and_takes_new_limits() {
    let fleet = Fleet::with_rows(400);
    fleet.origin.set_delay(millis(10));
    let shed = fleet.shed();
    let settings = |place, calls| shed.origin("db").identity(place).max_concurrency(calls);
    let rows = |origin| one_by_one(shed.cache("rows").origin(&origin), &fleet.origin);
    let (old, new) = (rows(settings("old", 4).build()), rows(settings("new", 4).build_anew()));
    shed.ready().await.unwrap();
    assert_eq!([read(&old, "k").await, read(&new, "k").await], ["v1"; 2]);
    assert_eq!(fleet.origin.loads("k"), 2);

    for (start, calls) in [(0, 4), (100, 12), (200, 2)] {
        settings("", calls).set_limits();
        fleet.origin.reset_counts();
        let (first, second) = (keys(start..start + 50), keys(start + 50..start + 100));
        let (first, second) = tokio::join!(old.get_many(&first), new.get_many(&second));
        assert!(first.is_ok() && second.is_ok());
        assert_eq!(fleet.origin.peak_concurrency(), calls);
    }
    settings("", 8).set_limits();
    new.warm(keys(300..400)).await.unwrap();
    assert_eq!(fleet.origin.peak_concurrency(), 4, "background loads have half");
}
