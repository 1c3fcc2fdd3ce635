//! Lives, jitter, refresh ahead and warming.

use std::convert::Infallible;

use snowshed::{Source, Timestamp};
use tokio::time::{Instant, sleep};

use crate::fleet::*;

#[tokio::test(start_paused = true)]
async fn keys_loaded_in_one_second_reload_spread_over_the_jitter() {
    let fleet = Fleet::with_rows(100_000);
    let (_, rows) = fleet.batching(|rows| rows.ttl(seconds(100))).await;
    rows.warm(keys(0..100_000)).await.unwrap();
    sleep(millis(89_900)).await;
    assert_eq!(fleet.stored("e/rows/").len(), 100_000);
    // A different tenth is read in each second, so that no read finds what an earlier one refreshed.
    for tenth in 0..=10 {
        let answers = rows.get_each(&keys(tenth * 5000..tenth * 5000 + 5000), None).await;
        let expired =
            answers.iter().flatten().filter(|answer| answer.source != Source::Local).count();
        assert!(expired.abs_diff(tenth * 500) < 200, "{expired} of 5,000 after {tenth} s");
        sleep(seconds(1)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_hot_key_never_makes_a_reader_wait_and_loads_once_in_each_life() {
    for key in ["k", "missing"] {
        let fleet = Fleet::new();
        fleet.origin.set_delay(millis(200));
        let mut nodes = Vec::new();
        for _ in 0..3 {
            nodes.push(
                fleet
                    .node_with(|rows| rows.ttl(seconds(10)).absent_ttl(seconds(10)).jitter(0.0))
                    .await,
            );
            read(nodes.last().unwrap(), key).await;
        }
        for _ in 0..1000 {
            assert!(nodes.iter().all(|rows| rows.peek(key, |_, _| ()).is_some()));
            sleep(millis(100)).await;
        }
        // A life is cut short by the refresh window, a fifth of it.
        assert_eq!(fleet.origin.calls(), 13);
    }
}

#[tokio::test(start_paused = true)]
async fn a_failed_refresh_keeps_the_value_until_it_expires_and_is_tried_again() {
    let fleet = Fleet::new();
    let rows = fleet.node_with(|rows| rows.ttl(seconds(10)).jitter(0.0)).await;
    read(&rows, "k").await;
    fleet.origin.set_failing(true);
    for _ in 0..990 {
        sleep(millis(10)).await;
        assert!(is_held(&rows, "k"));
    }
    assert!((3..=10).contains(&fleet.origin.calls()), "{}", fleet.origin.calls());
    sleep(millis(200)).await;
    assert!(rows.get("k").await.is_err());
}

#[tokio::test(start_paused = true)]
async fn a_value_taken_from_the_shared_tier_gets_no_new_life() {
    let fleet = Fleet::new();
    let one = fleet.node_with(|rows| rows.ttl(seconds(10))).await;
    let other = fleet.node_with(|rows| rows.ttl(seconds(10))).await;
    read(&one, "k").await;
    fleet.origin.set("k", "v2");
    sleep(seconds(6)).await;
    assert_eq!(read(&other, "k").await, "v1");
    sleep(millis(4001)).await;
    assert_eq!(read(&other, "k").await, "v2");
}

#[tokio::test(start_paused = true)]
async fn a_row_is_not_served_past_its_own_instant_nor_reloaded_before() {
    let fleet = Fleet::new();
    let mut nodes = Vec::new();
    for _ in 0..2 {
        let (shed, store) = (fleet.shed(), fleet.store.clone());
        let settings = shed
            .cache::<u8, Timestamp>("offers")
            .stale_for(seconds(600))
            .valid_until(|ends| Some(*ends));
        let offers = settings.build(move |_| {
            let ends = if store.time() < midnight() { midnight() } else { Timestamp::MAX };
            async move { Ok::<_, Infallible>(Some(ends)) }
        });
        nodes.push((ready(&shed, offers).await, shed));
    }
    let started = Instant::now();
    while started.elapsed() < seconds(61) {
        for (offers, _) in &nodes {
            let before = fleet.store.time();
            assert!(before < *offers.get(&1).await.unwrap().unwrap());
        }
        sleep(millis(130)).await;
    }
    assert_eq!(nodes.iter().map(|(_, shed)| shed.status().origins[0].calls).sum::<u64>(), 2);
}

#[tokio::test(start_paused = true)]
async fn warm_loads_only_what_is_missing_with_half_the_permits() {
    let fleet = Fleet::with_rows(30_000);
    fleet.origin.set_delay(millis(100));
    let (_, rows) = fleet.batching(|rows| rows.key_rule(|key| key != "7")).await;
    rows.get_many(&keys(0..1000)).await.unwrap();
    rows.warm(keys(0..30_000)).await.unwrap();
    assert_eq!((fleet.origin.total_loads(), fleet.origin.peak_concurrency()), (29_999, 8));
    assert!(is_held(&rows, "29999"));
    fleet.origin.set_failing(true);
    assert!(rows.warm(keys(0..30_001)).await.is_err());
}
