//! Slow and failing keys are told from a failing origin, and fail no other key twice.

use std::ops::Range;

use snowshed::Source;
use tokio::time::{Instant, sleep};

use crate::fleet::*;

/// Those of the keys whose reads fail.
async fn failures(rows: &Rows, numbers: Range<usize>) -> Vec<usize> {
    let answers = rows.get_each(&keys(numbers.clone()), None).await;
    numbers.zip(answers).filter(|(_, answer)| answer.is_err()).map(|(key, _)| key).collect()
}

#[tokio::test(start_paused = true)]
async fn a_slow_key_fails_alone_on_the_next_try_on_any_node_in_few_calls() {
    let fleet = Fleet::with_rows(1000);
    fleet.origin.hang_for(50);
    fleet.origin.set_delay(millis(20));
    let (_one, one) = fleet.batching(|rows| rows).await;
    let (_other, other) = fleet.batching(|rows| rows).await;
    assert!(failures(&one, 0..1000).await.len() >= 500);

    sleep(seconds(30)).await;
    fleet.origin.reset_counts();
    assert_eq!(failures(&other, 0..1000).await, [50]);
    assert!(fleet.origin.calls() <= 65, "{}", fleet.origin.calls());
    assert_eq!(fleet.origin.peak_concurrency(), 4);

    // Long after the shared tier has forgotten it, and the other values have expired.
    sleep(seconds(3600)).await;
    fleet.origin.reset_counts();
    assert_eq!(failures(&other, 0..100).await, [50]);
    assert_eq!(fleet.origin.calls(), 2);
}

#[tokio::test(start_paused = true)]
async fn many_slow_keys_in_a_batch_fail_no_other_on_the_next_try() {
    let fleet = Fleet::with_rows(100);
    let slow: Vec<_> = (0..100).step_by(10).collect();
    slow.iter().for_each(|key| fleet.origin.hang_for(key));
    let (_shed, rows) = fleet.batching(|rows| rows).await;
    assert_eq!(failures(&rows, 0..100).await.len(), 100);
    assert_eq!(failures(&rows, 0..100).await, slow);
}

#[tokio::test(start_paused = true)]
async fn keys_that_make_a_batch_fail_are_found_without_opening_the_breaker() {
    let fleet = Fleet::with_rows(100);
    let bad: Vec<_> = (0..100).step_by(5).collect();
    bad.iter().for_each(|key| fleet.origin.fail_for(key));
    let (shed, rows) = fleet.batching(|rows| rows).await;
    assert_eq!(failures(&rows, 0..100).await.len(), 100);
    for _ in 0..5 {
        assert_eq!(failures(&rows, 0..100).await, bad);
        assert!(!shed.status().origins[0].breaker_open);
    }
}

#[tokio::test(start_paused = true)]
async fn hundreds_of_failing_keys_fail_no_healthy_one() {
    let fleet = Fleet::with_rows(1000);
    (0..300).for_each(|key| fleet.origin.fail_for(key));
    let rows = fleet.node().await;
    for round in 0..20 {
        assert!(failures(&rows, 500 + round..501 + round).await.is_empty());
        let first = round * 50 % 300;
        assert_eq!(failures(&rows, first..first + 50).await.len(), 50);
        sleep(millis(500)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn slow_keys_leave_the_other_keys_their_permits() {
    let fleet = Fleet::with_rows(200);
    (0..6).for_each(|key| fleet.origin.hang_for(key));
    let rows = fleet.node().await;
    assert_eq!(failures(&rows, 0..6).await.len(), 6);
    let again: Vec<_> = keys(0..6).iter().map(|key| start_read(&rows, key)).collect();
    sleep(millis(100)).await;
    assert_eq!(fleet.origin.running(), 4);
    assert!(failures(&rows, 100..200).await.is_empty());
    drop(again);
}

#[tokio::test(start_paused = true)]
async fn a_dead_origin_opens_the_breaker_of_a_cache_that_asks_for_the_same_batch_and_recovers() {
    for hangs in [false, true] {
        let fleet = Fleet::with_rows(500);
        let (shed, rows) = fleet.batching(|rows| rows).await;
        fleet.origin.set_failing(true);
        fleet.origin.set_delay(if hangs { seconds(3600) } else { millis(1) });
        for _ in 0..2 {
            assert_eq!(failures(&rows, 0..500).await.len(), 500);
        }
        assert!(shed.status().origins[0].breaker_open);
        assert!(fleet.origin.calls() < 40, "{}", fleet.origin.calls());

        fleet.origin.set_failing(false);
        fleet.origin.set_delay(millis(1));
        sleep(seconds(3)).await;
        fleet.origin.reset_counts();
        assert!(failures(&rows, 0..500).await.len() < 500, "the probe succeeds");
        assert!(failures(&rows, 0..500).await.is_empty());
        assert!(fleet.origin.calls() < 40, "{}", fleet.origin.calls());
    }
}

#[tokio::test(start_paused = true)]
async fn failing_keys_do_not_use_up_the_probes_of_an_open_breaker() {
    let fleet = Fleet::with_rows(100);
    (0..32).for_each(|key| fleet.origin.fail_for(key));
    let rows = fleet.node().await;
    for key in (0..32).cycle().take(500) {
        assert_eq!(failures(&rows, key..key + 1).await, [key]);
        sleep(millis(20)).await;
    }
    assert!(fleet.origin.calls() < 50, "the breaker is open");
    assert_eq!(read(&rows, "99").await, "99");
}

#[tokio::test(start_paused = true)]
async fn a_stale_value_is_served_while_its_load_hangs_unless_it_was_invalidated() {
    let fleet = Fleet::new();
    let rows = fleet.node_with(|rows| rows.ttl(seconds(10)).stale_for(seconds(60))).await;
    assert_eq!(read(&rows, "k").await, "v1");
    sleep(seconds(11)).await;
    fleet.origin.set("k", "v2");
    let gate = fleet.origin.gate();
    let started = Instant::now();
    for _ in 0..10 {
        let answer = rows.get_each(&["k".into()], None).await.remove(0).unwrap();
        assert_eq!((answer.value.unwrap().as_str(), answer.source), ("v1", Source::Stale));
    }
    assert!(started.elapsed() < millis(200));

    rows.invalidate("k").await.unwrap();
    let waiting = start_read(&rows, "k");
    sleep(seconds(1)).await;
    gate.release();
    assert_eq!(finish(waiting).await, "v2");
}
