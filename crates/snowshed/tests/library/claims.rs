//! Caches whose callers load them.

use futures_util::future::join_all;
use snowshed::{Error, LoadGuard, Loaded, Shed, ValueOrGuard};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};

use crate::fleet::*;

async fn node(fleet: &Fleet, set: impl FnOnce(Settings) -> Settings) -> (Shed, Rows) {
    let shed = fleet.shed();
    let pages = ready(&shed, set(shed.cache("pages")).build_without_loader()).await;
    (shed, pages)
}

async fn guard(pages: &Rows, key: &str) -> LoadGuard<String> {
    match pages.claim(key, None).await.unwrap() {
        ValueOrGuard::Guard(guard) => guard,
        ValueOrGuard::Value(answer) => panic!("{answer:?}"),
    }
}

fn start_get(fleet: &Fleet, pages: &Rows) -> JoinHandle<Result<Option<String>, Error>> {
    let (pages, origin) = (pages.clone(), fleet.origin.clone());
    tokio::spawn(
        async move { Ok(pages.get_with("k", origin.load("k")).await?.as_deref().cloned()) },
    )
}

fn row(text: &str) -> Loaded<String> {
    Loaded::Row(text.into())
}

#[tokio::test(start_paused = true)]
async fn of_200_callers_on_four_nodes_one_loads_also_for_seven_seconds() {
    let fleet = Fleet::new();
    fleet.origin.set_delay(seconds(7));
    let nodes = join_all([(); 4].map(|()| node(&fleet, |it| it))).await;
    let reads: Vec<_> = (0..200).map(|index| start_get(&fleet, &nodes[index % 4].1)).collect();
    assert!(join_all(reads.into_iter().map(finish)).await.iter().all(|value| value == "v1"));
    assert_eq!(fleet.origin.calls(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_dropped_guard_hands_the_right_on_at_once_on_any_node() {
    for waits_elsewhere in [false, true] {
        let fleet = Fleet::new();
        let nodes = [node(&fleet, |it| it).await, node(&fleet, |it| it).await];
        let held = guard(&nodes[0].1, "k").await;
        let waiting = [(); 5].map(|()| start_get(&fleet, &nodes[usize::from(waits_elsewhere)].1));
        sleep(seconds(9)).await;
        let dropped = Instant::now();
        drop(held);
        assert_eq!(join_all(waiting.map(finish)).await, ["v1"; 5]);
        assert!(dropped.elapsed() < millis(10) && fleet.origin.calls() == 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_claim_that_is_given_up_at_any_point_leaves_the_key_free() {
    let fleet = Fleet::new();
    let ((_one, one), (_other, other)) = (node(&fleet, |it| it).await, node(&fleet, |it| it).await);
    for polls in 0..12 {
        let key = polls.to_string();
        let mut claim = Box::pin(one.claim(&key, None));
        for _ in 0..polls {
            if futures_util::FutureExt::now_or_never(claim.as_mut()).is_some() {
                break;
            }
            tokio::task::yield_now().await;
        }
        drop(claim);
        let started = Instant::now();
        assert!(guard(&other, &key).await.fill(row("v")).await && started.elapsed() < millis(50));
    }
}

#[tokio::test(start_paused = true)]
async fn a_fill_is_refused_after_an_invalidation_a_purge_a_cutover_or_the_timeout() {
    let fleet = Fleet::new();
    let ((_one, one), (shed, other)) = (node(&fleet, |it| it).await, node(&fleet, |it| it).await);
    for key in ["invalidate", "purge", "cutover", "timeout", "nothing"] {
        let held = guard(&one, key).await;
        match key {
            "invalidate" => other.invalidate(key).await.unwrap(),
            "purge" => shed.purge(["tag"]).await.unwrap(),
            "cutover" => other.cutover().await.unwrap(),
            "timeout" => sleep(seconds(11)).await,
            _ => shed.purge(["another tag"]).await.unwrap(),
        }
        assert_eq!(held.fill(row("v").tagged(["tag"])).await, key == "nothing", "{key}");
        for pages in [&one, &other] {
            let read = try_read(pages, key).await;
            assert_eq!(matches!(read, Err(Error::NotCached)), key != "nothing", "{key}: {read:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_claim_that_follows_a_purge_does_not_get_the_fill_from_before_it() {
    let fleet = Fleet::new();
    let (shed, pages) = node(&fleet, |it| it).await;
    let (held, earlier) = (guard(&pages, "k").await, start_get(&fleet, &pages));
    sleep(millis(1)).await;
    shed.purge(["tag"]).await.unwrap();
    let later = start_get(&fleet, &pages);
    sleep(millis(1)).await;
    assert!(!held.fill(row("old").tagged(["tag"])).await);
    assert_eq!([finish(earlier).await, finish(later).await], ["old", "v1"]);
}

#[tokio::test(start_paused = true)]
async fn a_plain_read_neither_loads_nor_waits_and_nothing_loads_in_the_background() {
    let fleet = Fleet::new();
    let ((_one, one), (_other, other)) = (node(&fleet, |it| it).await, node(&fleet, |it| it).await);
    assert!(
        matches!(one.get("k").await, Err(Error::NotCached)) && fleet.stored("pages/k").is_empty()
    );
    let (held, started) = (guard(&one, "k").await, Instant::now());
    assert!(matches!(
        tokio::join!(one.get("k"), other.get("k")),
        (Err(Error::NotCached), Err(Error::NotCached))
    ));
    assert!(held.fill(Loaded::Absent).await && started.elapsed() < millis(10));
    assert_eq!(read(&other, "k").await, "absent");

    assert!(matches!(one.warm(keys(0..1)).await, Err(Error::Invalid(_))));
    assert!(matches!(one.pin(&keys(0..1)).await, Err(Error::Invalid(_))));
    assert!(matches!(fleet.node().await.claim("k", None).await, Err(Error::Invalid(_))));
}

/// If a read counted as a waiter, it would find the copy that is kept a second for waiters, and that is due a refresh.
#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn plain_reads_that_overlap_a_fill_cause_no_second_load() {
    let shed = Shed::embedded();
    let pages: Rows = ready(&shed, shed.cache("pages").build_without_loader()).await;
    for key in keys(0..2000) {
        let held = guard(&pages, &key).await;
        assert!(matches!(pages.get(&key).await, Err(Error::NotCached)));
        let readers = [(); 4].map(|()| {
            let (pages, key) = (pages.clone(), key.clone());
            tokio::spawn(async move { while pages.get(&key).await.is_err() {} })
        });
        assert!(held.fill(row("v")).await);
        join_all(readers).await;
        assert!(matches!(pages.claim(&key, None).await, Ok(ValueOrGuard::Value(_))), "{key}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_failure_reaches_those_who_wait_and_is_not_kept() {
    let fleet = Fleet::new();
    let ((_one, one), (_other, other)) = (node(&fleet, |it| it).await, node(&fleet, |it| it).await);
    let (held, waiting) = (guard(&one, "k").await, [&one, &other].map(|it| start_get(&fleet, it)));
    sleep(millis(1)).await;
    assert!(held.fail("no luck").await);
    for read in waiting {
        assert_eq!(read.await.unwrap().unwrap_err().to_string(), "the origin failed: no luck");
    }
    assert_eq!(finish(start_get(&fleet, &other)).await, "v1");
}

#[tokio::test(start_paused = true)]
async fn one_caller_refreshes_a_late_key_while_the_others_get_the_old_value() {
    let fleet = Fleet::new();
    let short = |it: Settings| it.ttl(seconds(10)).jitter(0.0);
    let ((_one, one), (_other, other)) = (node(&fleet, short).await, node(&fleet, short).await);
    join_all([&one, &other].map(|it| finish(start_get(&fleet, it)))).await;
    sleep(seconds(9)).await;
    fleet.origin.set("k", "v2");
    let (gate, refresher) = (fleet.origin.gate(), start_get(&fleet, &one));
    gate.reached().await;
    for pages in [&one, &other, &other] {
        assert_eq!(finish(start_get(&fleet, pages)).await, "v1");
    }
    gate.release();
    assert_eq!(finish(refresher).await, "v2");
    sleep(seconds(2)).await;
    assert_eq!((finish(start_get(&fleet, &other)).await, fleet.origin.calls()), ("v2".into(), 2));
}

#[tokio::test(start_paused = true)]
async fn the_budget_the_timeout_and_stale_for_apply() {
    let fleet = Fleet::new();
    let shed = fleet.shed();
    let origin = shed.origin("app").max_concurrency(1).build();
    let pages = shed.cache("pages").origin(&origin).ttl(seconds(1)).stale_for(seconds(60));
    let pages: Rows = ready(&shed, pages.build_without_loader()).await;
    finish(start_get(&fleet, &pages)).await;
    let held = guard(&pages, "a").await;
    assert!(matches!(pages.claim("b", None).await, Err(Error::Overloaded)));
    drop(held);

    fleet.origin.set_failing(true);
    assert_eq!((finish(start_get(&fleet, &pages)).await, fleet.origin.calls()), ("v1".into(), 2));
    let hung = pages.get_with("c", std::future::pending::<Result<_, Error>>()).await;
    assert!(matches!(hung, Err(Error::Timeout)));
}

#[tokio::test(start_paused = true)]
async fn nested_calls_share_one_permit_and_the_outer_value_ends_with_the_inner() {
    let fleet = Fleet::new();
    let shed = fleet.shed();
    let origin = shed.origin("app").max_concurrency(1).build();
    let pages: Rows = shed.cache("pages").origin(&origin).build_without_loader();
    let outer = async || {
        let inner = async {
            Ok::<_, Error>(pages.get_with("k", fleet.origin.load("k")).await?.as_deref().cloned())
        };
        pages.get_with("outer", inner).await.unwrap().unwrap().to_string()
    };
    assert_eq!(outer().await, "v1");
    fleet.origin.set("k", "v2");
    assert_eq!(outer().await, "v1");
    pages.invalidate("k").await.unwrap();
    assert_eq!(outer().await, "v2");

    let own_key = async {
        Ok::<_, Error>(pages.get_with("a", fleet.origin.load("a")).await?.as_deref().cloned())
    };
    assert!(pages.get_with("a", own_key).await.unwrap_err().to_string().contains("its own key"));
}
