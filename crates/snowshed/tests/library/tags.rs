//! Tags, and purges of them.

use snowshed::testing::{Control, Renewal};
use snowshed::{BoxError, Error, MAX_TAG_BYTES, MAX_TAGS, Shed};
use tokio::time::sleep;

use crate::fleet::*;

/// Each key has the tag `even` or `odd`, and `actor:KEY`.
fn tagged(settings: Settings) -> Settings {
    let tags = |key: &str| {
        let is_even = key.bytes().last().is_some_and(|digit| digit % 2 == 0);
        [if is_even { "even" } else { "odd" }.into(), format!("actor:{key}")]
    };
    settings.tags(move |key, _| tags(key))
}

async fn read_all(rows: &Rows, count: usize) {
    rows.get_many(&keys(0..count)).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_purge_reloads_only_its_values_once_and_a_new_node_uses_the_rest() {
    let fleet = Fleet::with_rows(100);
    let ((shed, one), (_other, other)) =
        (fleet.batching(tagged).await, fleet.batching(tagged).await);
    tokio::join!(read_all(&one, 100), read_all(&other, 100));
    fleet.origin.set(7, "new");
    fleet.origin.reset_counts();

    shed.purge(["odd"]).await.unwrap();
    let (_new, new) = fleet.batching(tagged).await;
    tokio::join!(read_all(&other, 100), read_all(&new, 100), read_all(&one, 100));
    assert!((0..100).all(|key| fleet.origin.loads(key) == key % 2));
    for rows in [&one, &other, &new] {
        assert_eq!(read(rows, "7").await, "new");
    }
}

#[tokio::test(start_paused = true)]
async fn a_purge_ends_an_absence() {
    let fleet = Fleet::new();
    let (shed, rows) = fleet.batching(tagged).await;
    assert_eq!(read(&rows, "1").await, "absent");
    fleet.origin.set(1, "new");
    shed.purge(["actor:1"]).await.unwrap();
    assert_eq!(read(&rows, "1").await, "new");
}

#[tokio::test(start_paused = true)]
async fn a_purge_during_a_load_answers_earlier_callers_and_reloads_for_later_ones() {
    let fleet = Fleet::new();
    let ((shed, one), (_other, other)) =
        (fleet.batching(tagged).await, fleet.batching(tagged).await);
    let gate = fleet.origin.gate_next();
    let first = start_read(&one, "k");
    gate.reached().await;
    let earlier = [first, start_read(&one, "k"), start_read(&other, "k")];
    sleep(millis(10)).await;

    fleet.origin.set("k", "v2");
    shed.purge(["actor:k"]).await.unwrap();
    let later = [start_read(&one, "k"), start_read(&other, "k")];
    sleep(millis(10)).await;
    gate.release();
    for (reads, value) in [(Vec::from(earlier), "v1"), (later.into(), "v2")] {
        for read in reads {
            assert_eq!(finish(read).await, value);
        }
    }
    assert_eq!(read(&one, "k").await, "v2");
    assert_eq!(fleet.origin.loads("k"), 2);
}

#[tokio::test(start_paused = true)]
async fn constant_purges_keep_no_reader_waiting() {
    let fleet = Fleet::new();
    fleet.origin.set_delay(millis(50));
    let ((shed, one), (_other, other)) =
        (fleet.batching(tagged).await, fleet.batching(tagged).await);
    let purges = tokio::spawn(async move {
        loop {
            shed.purge(["actor:k"]).await.unwrap();
            sleep(millis(5)).await;
        }
    });
    let reads = async |rows: &Rows| {
        for _ in 0..20 {
            tokio::time::timeout(millis(250), read(rows, "k")).await.unwrap();
        }
    };
    tokio::join!(reads(&one), reads(&one), reads(&other), reads(&other));
    purges.abort();
}

#[tokio::test(start_paused = true)]
async fn a_purge_within_one_cache_leaves_the_others() {
    let (fleet, others) = (Fleet::with_rows(2), testkit::CountingOrigin::with_rows([(1, 1)]));
    let (shed, rows) = fleet.batching(tagged).await;
    let other = ready(&shed, in_batches(tagged(shed.cache("other")), &others)).await;
    for _ in 0..2 {
        tokio::join!(read(&rows, "1"), read(&other, "1"));
        shed.purge_in(&["rows"], ["odd", "other:1"]).await.unwrap();
    }
    assert_eq!((fleet.origin.loads(1), others.loads(1)), (2, 1));
}

#[tokio::test(start_paused = true)]
async fn a_keys_full_name_is_a_tag_both_ways() {
    let (fleet, actors) = (Fleet::with_rows(3), testkit::CountingOrigin::with_rows([(1, 1)]));
    let (shed, rows) = fleet.batching(tagged).await;
    let actor = ready(&shed, in_batches(shed.cache("actor"), &actors)).await;
    tokio::join!(read_all(&rows, 3), read(&actor, "1"));
    let loads = || [0, 1, 2].map(|key| fleet.origin.loads(key));

    // This process has no cache, and has not heard of any.
    fleet.shed().invalidate("actor", &[2]).await.unwrap();
    read_all(&rows, 3).await;
    assert_eq!(loads(), [1, 1, 2]);

    fleet.shed().purge(["actor:1"]).await.unwrap();
    tokio::join!(read_all(&rows, 3), read(&actor, "1"));
    assert_eq!((loads(), actors.loads(1)), ([1, 2, 2], 2));

    actor.cutover().await.unwrap();
    read_all(&rows, 3).await;
    assert_eq!(loads(), [2, 3, 3]);
}

#[tokio::test(start_paused = true)]
async fn marks_are_forgotten_only_for_tags_and_that_costs_only_loads() {
    let fleet = Fleet::with_rows(2);
    let (shed, rows) = fleet.batching(tagged).await;
    let _plain = ready(&shed, in_batches(shed.cache("plain"), &fleet.origin)).await;
    read_all(&rows, 2).await;
    let many = Vec::from_iter(0..300_000u32);

    shed.invalidate("plain", &many).await.unwrap();
    read_all(&fleet.batching(tagged).await.1, 2).await;
    assert_eq!(fleet.origin.total_loads(), 2);

    let (_idle, idle) = fleet.batching(tagged).await;
    fleet.origin.set(1, "new");
    shed.purge(["odd"]).await.unwrap();
    shed.purge(many.into_iter().map(u32::to_le_bytes)).await.unwrap();
    assert!(is_held(&rows, "0"), "what a node holds doesn't depend on remembered marks");
    let (_new, new) = fleet.batching(tagged).await;
    let (from_new, from_idle) = tokio::join!(read(&new, "1"), read(&idle, "1"));
    assert_eq!([from_new, from_idle], ["new", "new"]);
}

#[tokio::test(start_paused = true)]
async fn a_value_past_the_limits_fails_alone_and_says_why() {
    let shed = Shed::embedded();
    let rows = shed.cache::<(usize, usize), u8>("rows").tags(|&(count, length), _| {
        (0..count)
            .map(move |tag| format!("{tag:0length$}")[..length].to_owned())
            .collect::<Vec<_>>()
    });
    let rows =
        rows.build_batch(async |keys| Ok::<_, BoxError>(keys.into_iter().map(|key| (key, 0))));
    let keys =
        [(MAX_TAGS, 5), (1, MAX_TAG_BYTES), (MAX_TAGS + 1, 5), (1, MAX_TAG_BYTES + 1), (1, 0)];
    let outcomes = rows.get_each(&keys, None).await.into_iter();
    let errors: Vec<_> = outcomes.map(|it| it.err().map(|error| error.to_string())).collect();
    let causes = ["10001 tags, over the limit of 10000", "2048 bytes long, not 2049", "not 0"];
    assert_eq!(errors[..2], [None, None]);
    for (error, cause) in errors[2..].iter().zip(causes) {
        assert!(error.as_ref().is_some_and(|error| error.contains(cause)), "{error:?}");
    }
    assert!(matches!(shed.purge([""]).await, Err(Error::Invalid(_))));

    shed.purge(["09999"]).await.unwrap();
    assert!(rows.peek(&keys[0], |_, _| ()).is_none() && rows.peek(&keys[1], |_, _| ()).is_some());
}

#[tokio::test(start_paused = true)]
async fn tags_count_towards_memory() {
    let held = async |tags: u64| {
        let shed = Shed::builder().memory(1 << 20).build().unwrap();
        let rows = shed.cache::<u64, u8>("rows");
        let rows = rows.tags(move |&key, _| (0..tags).map(move |tag| format!("{key}/{tag}")));
        let rows = rows.build(async |_| Ok::<_, BoxError>(Some(0)));
        rows.get_many(&Vec::from_iter(0..500)).await.unwrap();
        (0..500).filter(|key| rows.peek(key, |_, _| ()).is_some()).count()
    };
    assert_eq!(held(0).await, 500);
    assert!((50..100).contains(&held(100).await));
}

#[tokio::test(start_paused = true)]
async fn a_value_that_names_a_key_ends_at_that_caches_scheduled_cutover_on_any_node() {
    let fleet = Fleet::new();
    let (other, daily) = (fleet.shed(), snowshed::Cutover::new("0 0 * * *", "UTC").unwrap());
    let _actor =
        ready(&other, in_batches(other.cache("actor").cutover(daily), &fleet.origin)).await;
    let (_shed, rows) = fleet.batching(tagged).await;
    read(&rows, "k").await;
    fleet.origin.set("k", "v2");
    fleet.sleep_until(midnight() - millis(100)).await;
    assert_eq!(read(&rows, "k").await, "v1");
    fleet.sleep_until(midnight()).await;
    assert_eq!(read(&rows, "k").await, "v2");
}

/// Until the purge returns, the origin stands for a node of the old epoch that still has the old row.
#[tokio::test(start_paused = true)]
async fn a_purge_ends_what_was_loaded_through_a_node_that_a_flush_left_behind() {
    for is_flushed_first in [true, false] {
        let fleet = Fleet::new();
        let left_behind =
            Renewal { node: 1, liveness: LIVENESS, longest: LIVENESS, ..Renewal::default() };
        fleet.store.renew(&left_behind).await.unwrap();
        let writer = fleet.shed();
        if is_flushed_first {
            fleet.store.flush();
        }
        let meanwhile = async {
            sleep(millis(100)).await;
            if !is_flushed_first {
                fleet.store.flush();
            }
            let (_, rows) = fleet.batching(tagged).await;
            assert_eq!(read(&rows, "k").await, "v1");
            fleet.origin.set("k", "v2");
            rows
        };
        let (purged, rows) = tokio::join!(writer.purge(["actor:k"]), meanwhile);
        assert_eq!(
            (purged.is_ok(), read(&rows, "k").await),
            (true, "v2".into()),
            "{is_flushed_first}"
        );
    }
}
