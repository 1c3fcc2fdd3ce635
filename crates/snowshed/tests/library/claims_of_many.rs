//! Callers who load many keys at once, and the other calls that a binding needs.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use futures_util::FutureExt;
use snowshed::{BatchGuard, Claims, Error, Loaded, Shed, Source};
use tokio::time::{Instant, sleep};

use crate::fleet::*;

async fn node(fleet: &Fleet) -> Rows {
    let shed = fleet.shed();
    ready(&shed, shed.cache("pages").build_without_loader()).await
}

/// Makes each key its own value, and returns those keys.
fn fill(guard: BatchGuard<String>, keys: &[String]) -> Vec<String> {
    let loaded: Vec<_> = guard.indexes().map(|index| keys[index].clone()).collect();
    guard.fill(loaded.iter().cloned().map(Loaded::Row));
    loaded
}

async fn values(mut claims: Claims<String>) -> Vec<String> {
    assert!(claims.next().await.is_none());
    let value = |answer: Result<snowshed::Answer<String>, _>| answer.unwrap().value.unwrap();
    claims.into_answers().into_iter().map(|answer| value(answer).to_string()).collect()
}

/// The batches that this caller had to load.
async fn load_all(pages: &Rows, keys: &[String]) -> Vec<Vec<String>> {
    let (mut claims, mut batches) = (pages.claim_many(keys).unwrap(), Vec::new());
    while let Some(guard) = claims.next().await {
        sleep(millis(10)).await;
        batches.push(fill(guard, keys));
    }
    assert_eq!(values(claims).await, keys);
    batches
}

#[tokio::test(start_paused = true)]
async fn only_the_misses_are_loaded_together_and_a_repeated_key_once() {
    let fleet = Fleet::new();
    let (one, other) = (node(&fleet).await, node(&fleet).await);
    load_all(&one, &keys(0..2)).await;
    load_all(&other, &keys(2..4)).await;
    assert_eq!(load_all(&one, &[keys(0..7), keys(5..6)].concat()).await, [keys(4..7)]);
}

#[tokio::test(start_paused = true)]
async fn callers_whose_keys_overlap_load_each_once_in_bounded_batches() {
    let fleet = Fleet::new();
    let (one, other) = (node(&fleet).await, node(&fleet).await);
    let (rising, shifted) = (keys(0..2500), keys(500..3000));
    let falling: Vec<_> = rising.iter().rev().cloned().collect();
    let (a, b, c) =
        tokio::join!(load_all(&one, &rising), load_all(&one, &shifted), load_all(&other, &falling));
    let batches = [a, b, c].concat();
    assert!(batches.iter().all(|batch| batch.len() <= 1000));
    assert_eq!(batches.concat().len(), 3000);
}

#[tokio::test(start_paused = true)]
async fn a_dropped_batch_is_handed_on_at_once() {
    let fleet = Fleet::new();
    let (one, other, keys) = (node(&fleet).await, node(&fleet).await, keys(0..3));
    let mut claims = one.claim_many(&keys).unwrap();
    let (guard, started) = (claims.next().await.unwrap(), Instant::now());
    let give_up = async {
        sleep(seconds(1)).await;
        drop((guard, claims));
    };
    let (batches, ()) = tokio::join!(load_all(&other, &keys), give_up);
    assert_eq!(batches.concat().len(), 3);
    assert!(started.elapsed() < millis(1100));
}

#[tokio::test(start_paused = true)]
async fn a_failed_batch_fails_its_keys_and_caches_nothing() {
    let fleet = Fleet::new();
    let (pages, keys) = (node(&fleet).await, keys(0..3));
    let mut claims = pages.claim_many(&keys).unwrap();
    claims.next().await.unwrap().fail("no database");
    assert!(claims.next().await.is_none());
    assert!(claims.into_answers().iter().all(|it| matches!(it, Err(Error::Origin { .. }))));
    assert_eq!(load_all(&pages, &keys).await.concat().len(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_key_that_is_invalidated_while_its_batch_loads_is_not_stored() {
    let fleet = Fleet::new();
    let (one, other, keys) = (node(&fleet).await, node(&fleet).await, keys(0..3));
    let mut claims = one.claim_many(&keys).unwrap();
    let guard = claims.next().await.unwrap();
    other.invalidate("1").await.unwrap();
    fill(guard, &keys);
    assert_eq!(values(claims).await, keys);
    assert!(!is_held(&one, "1"));
    assert_eq!(load_all(&other, &keys).await, [["1"]]);
}

#[tokio::test(start_paused = true)]
async fn a_batch_ends_with_what_its_recorder_saw_in_another_task() {
    let (fleet, keys) = (Fleet::new(), keys(0..2));
    let shed = fleet.shed();
    let rows = one_by_one(shed.cache("rows"), &fleet.origin);
    let pages: Rows = ready(&shed, shed.cache("pages").build_without_loader()).await;
    let mut claims = pages.claim_many(&keys).unwrap();
    let (guard, source) = (claims.next().await.unwrap(), rows.clone());
    tokio::spawn(guard.recorder().run(async move { read(&source, "k").await })).await.unwrap();
    fill(guard, &keys);
    values(claims).await;
    assert!(load_all(&pages, &keys).await.is_empty());
    rows.invalidate("k").await.unwrap();
    assert_eq!(load_all(&pages, &keys).await.concat().len(), 2);
}

#[tokio::test(start_paused = true)]
async fn an_evicted_key_is_read_from_the_shared_tier() {
    let fleet = Fleet::new();
    let rows = fleet.node().await;
    read(&rows, "k").await;
    sleep(millis(10)).await;
    rows.evict("k");
    let answer = rows.get_each(&["k".into()], None).await.remove(0).unwrap();
    assert_eq!((answer.source, fleet.origin.calls()), (Source::Shared, 1));
}

#[tokio::test]
async fn the_task_that_keeps_presence_in_redis_is_wrapped_too() {
    let (redis, running) = (testkit::Redis::start(), Arc::new(AtomicUsize::new(0)));
    let counter = running.clone();
    let builder = Shed::builder().redis(redis.url()).wrap_tasks(Arc::new(move |task| {
        let counter = counter.clone();
        let note_thread = async move {
            let is_fleets = std::thread::current().name() == Some("snowshed-fleet");
            counter.fetch_add(usize::from(is_fleets), Relaxed);
        };
        note_thread.then(|()| task).boxed()
    }));
    let shed = builder.build().unwrap();
    shed.check().await.unwrap();
    assert_eq!(running.load(Relaxed), 1);
}
