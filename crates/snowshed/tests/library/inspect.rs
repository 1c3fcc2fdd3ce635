//! What a node says of one key.

use std::convert::Infallible;

use snowshed::{Filter, Inspection, Scan, Shed, TurnedAwayBy};
use tokio::time::sleep;

use crate::fleet::*;

async fn inspect(rows: &Rows, key: &str) -> Inspection {
    rows.inspect(key).await.unwrap()
}

fn tagged(settings: Settings) -> Settings {
    settings.ttl(seconds(3600)).tags(|key, _| ["all".into(), format!("actor:{key}")])
}

#[tokio::test(start_paused = true)]
async fn every_node_tells_a_values_age_and_tags_without_loading_or_keeping_it() {
    let fleet = Fleet::with_rows(10);
    let ((shed, one), (other_shed, other)) =
        (fleet.batching(tagged).await, fleet.batching(tagged).await);
    let cold = inspect(&one, "7").await;
    assert_eq!((cold.local, cold.shared, cold.age_ms, cold.ttl_ms), (false, false, None, None));
    read(&one, "7").await;
    sleep(seconds(90)).await;

    let (own, shared) = (inspect(&one, "7").await, inspect(&other, "7").await);
    assert_eq!([own.local, own.shared, shared.local, shared.shared], [true, true, false, true]);
    assert!(!inspect(&other, "7").await.local);
    assert_eq!(other_shed.status().caches[0].reads, Default::default());
    read(&other, "7").await;
    for found in [own, shared, inspect(&other, "7").await] {
        assert!(found.age_ms.unwrap().abs_diff(90_000) <= 5, "{found:?}");
        assert!((3_149_000..=3_510_000).contains(&found.ttl_ms.unwrap()), "{found:?}");
        assert_eq!(found.tags, ["actor:7", "all"]);
        assert!(!found.tags_truncated && !found.absent && !found.leased && !found.loading);
    }
    assert_eq!(fleet.origin.calls(), 1);

    shed.purge(["all"]).await.unwrap();
    let purged = inspect(&other, "7").await;
    assert_eq!((purged.local, purged.shared, purged.tags.len()), (false, false, 0));
}

#[tokio::test(start_paused = true)]
async fn a_load_under_way_and_its_error_show_on_other_nodes() {
    let fleet = Fleet::with_rows(10);
    let (one, other) = (fleet.node().await, fleet.node().await);
    let gate = fleet.origin.gate();
    let reading = start_read(&one, "7");
    gate.reached().await;
    let (own, others) = (inspect(&one, "7").await, inspect(&other, "7").await);
    assert_eq!([own.loading, own.leased, others.loading, others.leased], [true, true, false, true]);

    fleet.origin.set_failing(true);
    drop(gate);
    reading.await.unwrap().unwrap_err();
    sleep(millis(1)).await;
    assert!(inspect(&other, "7").await.last_error.unwrap().contains("the origin is down"));
    fleet.origin.set_failing(false);
    read(&one, "7").await;
    sleep(millis(1)).await;
    assert_eq!(inspect(&other, "7").await.last_error, None);
}

#[tokio::test(start_paused = true)]
async fn absences_pins_and_keys_that_are_turned_away_are_told_apart() {
    let fleet = Fleet::with_rows(1);
    let filter = Filter::new(async |keys: Scan<String>, _| {
        ["0", "deleted"].into_iter().for_each(|key| keys.add(key));
        Ok::<_, Infallible>(())
    });
    let rows = fleet.node_with(|rows| rows.filter(filter).key_rule(|key| key != "bad")).await;
    rows.pin(&keys(0..1)).await.unwrap();
    read(&rows, "deleted").await;

    let (pinned, deleted) = (inspect(&rows, "0").await, inspect(&rows, "deleted").await);
    assert_eq!(
        [pinned.pinned, pinned.absent, deleted.pinned, deleted.absent],
        [true, false, false, true]
    );
    assert_eq!((pinned.turned_away_by, deleted.turned_away_by), (None, None));
    assert_eq!(inspect(&rows, "bad").await.turned_away_by, Some(TurnedAwayBy::KeyRule));
    assert_eq!(inspect(&rows, "never").await.turned_away_by, Some(TurnedAwayBy::Filter));
    assert!(rows.inspect(&"k".repeat(1025)).await.is_err());
}

#[tokio::test(start_paused = true)]
async fn an_expired_copy_shows_only_while_stale_for_would_serve_it() {
    let fleet = Fleet::with_rows(1);
    let rows = fleet.node_with(|rows| rows.ttl(seconds(10)).stale_for(seconds(20))).await;
    read(&rows, "0").await;
    sleep(seconds(15)).await;
    let found = inspect(&rows, "0").await;
    assert_eq!((found.local, found.stale, found.ttl_ms), (false, true, Some(0)));
    assert!(found.age_ms.unwrap().abs_diff(15_000) <= 5, "{found:?}");
    sleep(seconds(20)).await;
    let found = inspect(&rows, "0").await;
    assert_eq!((found.stale, found.age_ms), (false, None));
}

#[tokio::test(start_paused = true)]
async fn a_value_lists_the_keys_that_it_was_built_from() {
    let fleet = Fleet::with_rows(10);
    let (shed, rows) = fleet.batching(tagged).await;
    let pages = shed.cache::<String, String>("page").build_without_loader();
    let render = async { rows.get("7").await.map(|_| Some("page".to_owned())) };
    pages.get_with("home", render).await.unwrap();
    let source = format!("{}:7", rows.name());
    assert_eq!(inspect(&pages, "home").await.tags, ["actor:7", "all", &source]);
}

#[tokio::test(start_paused = true)]
async fn tags_past_the_room_for_names_still_end_their_value_and_names_count_as_memory() {
    let fleet = Fleet::with_rows(1);
    let tag = |number: usize| format!("{number:01000}");
    let (shed, rows): (Shed, _) =
        fleet.batching(|rows| rows.tags(move |_, _| (0..100).map(tag))).await;
    read(&rows, "0").await;
    let found = inspect(&rows, "0").await;
    assert_eq!((found.tags.len(), found.tags_truncated), (16, true));
    assert!(shed.status().memory_used > 200 * 64 + 16_000);
    shed.purge([tag(99)]).await.unwrap();
    assert!(!inspect(&rows, "0").await.local);
}
