//! Values that a loader builds from other cached values.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use snowshed::{BoxError, Cutover, Error, Shed};
use testkit::CountingOrigin;
use tokio::time::sleep;

use crate::fleet::*;

/// A cache whose value for `a+b` is the rows `a` and `b`. `renders` counts its loads.
fn pages(settings: Settings, rows: &Rows, renders: &CountingOrigin) -> Rows {
    let (rows, renders) = (rows.clone(), renders.clone());
    settings.build(move |key: String| {
        let (rows, renders) = (rows.clone(), renders.clone());
        async move {
            let mut parts = Vec::new();
            for part in key.split('+') {
                parts.push(
                    try_read(&rows, part).await.unwrap_or(Some("error".into())).unwrap_or_default(),
                );
            }
            renders.load(key).await.map(|_| Some(parts.join("+")))
        }
    })
}

async fn node(
    fleet: &Fleet,
    set: fn(Settings) -> Settings,
    renders: &CountingOrigin,
) -> (Shed, Rows, Rows) {
    let (shed, rows) = fleet.batching(set).await;
    let pages = ready(&shed, pages(shed.cache("pages").ttl(seconds(3600)), &rows, renders)).await;
    (shed, rows, pages)
}

#[tokio::test(start_paused = true)]
async fn a_page_ends_with_its_rows_their_tags_and_their_cutover_and_with_nothing_else() {
    let (fleet, renders) = (Fleet::with_rows(4), CountingOrigin::new());
    let tagged = |rows: Settings| rows.tags(|key, _| [format!("of {key}")]);
    let (shed, rows, one) = node(&fleet, tagged, &renders).await;
    // One row is a hit, one a miss, and one absent.
    read(&rows, "0").await;
    assert_eq!(read(&one, "0+1+9").await, "0+1+");
    let (_shed, _, other) = node(&fleet, tagged, &renders).await;
    let expect = async |value: &str, loads: usize| {
        assert_eq!([read(&other, "0+1+9").await, read(&one, "0+1+9").await], [value, value]);
        assert_eq!(renders.total_loads(), loads);
    };

    rows.invalidate("2").await.unwrap();
    shed.purge(["of 3"]).await.unwrap();
    expect("0+1+", 1).await;
    fleet.origin.set(9, "a");
    rows.invalidate("9").await.unwrap();
    expect("0+1+a", 2).await;
    fleet.origin.set(0, "b");
    shed.purge(["of 0"]).await.unwrap();
    expect("b+1+a", 3).await;
    fleet.origin.set(1, "c");
    rows.cutover().await.unwrap();
    expect("b+c+a", 4).await;
}

#[tokio::test(start_paused = true)]
async fn a_change_reaches_through_any_depth() {
    let (fleet, renders) = (Fleet::new(), CountingOrigin::new());
    let (shed, rows, mut top) = node(&fleet, |rows| rows, &renders).await;
    for depth in 0..5 {
        read(&top, "k").await;
        top = pages(shed.cache(&format!("level{depth}")), &top, &renders);
    }
    assert_eq!(read(&top, "k").await, "v1");
    fleet.origin.set("k", "v2");
    rows.invalidate("k").await.unwrap();
    assert_eq!(read(&top, "k").await, "v2");
}

#[tokio::test(start_paused = true)]
async fn a_page_expires_with_its_row_and_ends_with_its_period() {
    let (fleet, renders) = (Fleet::with_rows(2), CountingOrigin::new());
    let daily = |rows: Settings| {
        rows.ttl(seconds(40)).jitter(0.0).cutover(Cutover::new("0 0 * * *", "UTC").unwrap())
    };
    let (_shed, _, pages) = node(&fleet, daily, &renders).await;
    for (time, value) in [(seconds(60), "a"), (seconds(15), "b"), (millis(0), "c")] {
        fleet.sleep_until((midnight() - time).max(fleet.store.time())).await;
        fleet.origin.set(0, value);
        assert_eq!(
            (read(&pages, "0").await, read(&pages, "0").await),
            (value.into(), value.into())
        );
    }
    assert_eq!(renders.total_loads(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_page_that_was_built_on_an_error_or_a_stale_row_is_not_kept() {
    let (fleet, renders) = (Fleet::with_rows(2), CountingOrigin::new());
    let (_shed, rows, pages) =
        node(&fleet, |it| it.ttl(seconds(5)).stale_for(seconds(60)), &renders).await;
    read(&rows, "0").await;
    sleep(seconds(6)).await;
    fleet.origin.set_failing(true);
    assert_eq!([read(&pages, "0").await, read(&pages, "1").await], ["0", "error"]);

    fleet.origin.set_failing(false);
    fleet.origin.set(0, "new");
    assert_eq!([read(&pages, "0").await, read(&pages, "1").await], ["new", "1"]);
}

#[tokio::test(start_paused = true)]
async fn loaders_that_read_their_own_origin_neither_starve_nor_pass_its_limit() {
    let (fleet, renders) = (Fleet::with_rows(40), CountingOrigin::new());
    fleet.origin.set_delay(millis(20));
    let node = async || {
        let shed = fleet.shed();
        let origin = shed.origin("db").max_concurrency(2).build();
        let rows = one_by_one(shed.cache("rows").origin(&origin), &fleet.origin);
        (ready(&shed, pages(shed.cache("pages").origin(&origin), &rows, &renders)).await, rows)
    };
    let ((one, rows), (other, _)) = (node().await, node().await);
    let names: Vec<_> = (0..20).map(|key| format!("{key}+{}", key + 1)).collect();
    let plain = keys(0..40);
    let (first, second, plain) = tokio::join!(
        one.get_many(&names[..10]),
        other.get_many(&names[10..]),
        rows.get_many(&plain)
    );
    let values = first.unwrap().into_iter().chain(second.unwrap());
    assert_eq!(values.map(|page| page.unwrap().to_string()).collect::<Vec<_>>(), names);
    assert!(plain.is_ok() && fleet.origin.peak_concurrency() <= 2);
}

#[tokio::test(start_paused = true)]
async fn a_recursive_loader_needs_only_one_permit() {
    let shed = Shed::embedded();
    let cell = Arc::new(OnceLock::<snowshed::Cache<u64, u64>>::new());
    let (origin, own) = (shed.origin("sum").max_concurrency(1).build(), cell.clone());
    let fibonacci = shed.cache("fibonacci").origin(&origin).build(move |n: u64| {
        let own = own.get().unwrap().clone();
        async move {
            if n < 2 {
                return Ok::<_, Error>(Some(n));
            }
            Ok(Some(own.get_many(&[n - 1, n - 2]).await?.into_iter().map(|it| *it.unwrap()).sum()))
        }
    });
    let fibonacci = cell.get_or_init(|| fibonacci);
    assert_eq!(*fibonacci.get(&50).await.unwrap().unwrap(), 12_586_269_025);
}

#[tokio::test(start_paused = true)]
async fn a_recursive_loader_recovers_after_all_its_keys_have_failed() {
    let shed = Shed::embedded();
    let cell = Arc::new(OnceLock::<snowshed::Cache<u64, u64>>::new());
    let is_down = Arc::new(AtomicBool::new(true));
    let (own, is_failing) = (cell.clone(), is_down.clone());
    let depth = shed.cache("depth").build(move |n: u64| {
        let (own, is_failing) = (own.get().unwrap().clone(), is_failing.load(Relaxed));
        async move {
            match n {
                0 if is_failing => Err(BoxError::from("down")),
                0 => Ok(Some(0)),
                _ => Ok(Some(*own.get(&(n - 1)).await?.unwrap() + 1)),
            }
        }
    });
    let depth = cell.get_or_init(|| depth);
    depth.get(&10).await.unwrap_err();
    is_down.store(false, Relaxed);
    assert_eq!(*depth.get(&10).await.unwrap().unwrap(), 10);
}

#[tokio::test(start_paused = true)]
async fn large_batches_of_pages_are_split_and_a_page_with_too_many_sources_fails() {
    let fleet = Fleet::with_rows(1);
    let (shed, rows) = fleet.batching(|rows| rows).await;
    let sums = shed.cache::<(usize, usize), usize>("sums").build_batch(move |ranges| {
        let rows = rows.clone();
        async move {
            let wanted: Vec<_> = ranges.iter().flat_map(|&(from, to)| keys(from..to)).collect();
            rows.get_many(&wanted).await?;
            Ok::<_, BoxError>(ranges.into_iter().map(|range| (range, 0)))
        }
    });
    let ranges: Vec<_> = (0..1000).map(|key| (key, key + 1)).collect();
    sums.get_many(&ranges).await.unwrap();
    shed.invalidate("rows", &[5]).await.unwrap();
    let ended = ranges.iter().filter(|range| sums.peek(range, |_, _| ()).is_none()).count();
    assert!((1..150).contains(&ended), "{ended}");

    let error = sums.get(&(0, 41_000)).await.unwrap_err().to_string();
    assert!(error.contains("over 10000 tags"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn a_permit_is_lent_through_a_cache_of_another_origin() {
    let (fleet, renders) = (Fleet::new(), CountingOrigin::new());
    let shed = fleet.shed();
    let db = shed.origin("db").max_concurrency(1).build();
    let rows = one_by_one(shed.cache("rows").origin(&db), &fleet.origin);
    let fragments = pages(shed.cache("fragments"), &rows, &renders);
    assert_eq!(
        read(&pages(shed.cache("pages").origin(&db), &fragments, &renders), "k").await,
        "v1"
    );
}
