//! The local tier's limit, and the small share that absences have of each tier.

use std::borrow::Cow;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use snowshed::{BoxError, Cache, Shed, Value};
use testkit::eventually;
use tokio::time::sleep;

use crate::fleet::*;

const LIMIT: usize = 200_000;

#[tokio::test(start_paused = true)]
async fn caches_share_one_limit_and_a_scan_does_not_evict_the_keys_in_use() {
    let fleet = Fleet::with_rows(20_000);
    let shed = fleet.shed_with(Shed::builder().memory(LIMIT));
    let hot = in_batches(shed.cache("hot"), &fleet.origin);
    let scanned = in_batches(shed.cache("scanned"), &fleet.origin);
    for _ in 0..2 {
        hot.get_many(&keys(0..500)).await.unwrap();
    }
    scanned.get_many(&keys(0..20_000)).await.unwrap();
    assert!((LIMIT / 2..=LIMIT).contains(&shed.status().memory_used));
    assert!(keys(0..500).iter().all(|key| is_held(&hot, key)));

    drop((hot, scanned));
    sleep(millis(10)).await;
    let status = shed.status();
    assert_eq!((status.memory_used, status.caches.len()), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn a_flood_of_absences_evicts_no_row_and_takes_little_of_the_store() {
    let fleet = Fleet::with_rows(1000);
    let shed = fleet.shed_with(Shed::builder().memory(LIMIT));
    let rows = in_batches(shed.cache("rows"), &fleet.origin);
    rows.get_many(&keys(0..1000)).await.unwrap();
    assert!(rows.get_many(&keys(1000..41_000)).await.unwrap().iter().all(Option::is_none));
    sleep(millis(10)).await;
    assert!(
        keys(0..1000).iter().all(|key| is_held(&rows, key)) && shed.status().memory_used <= LIMIT
    );
    assert!(fleet.stored("e/rows/").len() < 21_100);
}

#[tokio::test(start_paused = true)]
async fn reloading_a_key_again_and_again_takes_no_more_memory() {
    let fleet = Fleet::new();
    let (shed, rows) = fleet.batching(|rows| rows).await;
    read(&rows, "k").await;
    let used = shed.status().memory_used;
    for _ in 0..100 {
        rows.invalidate("k").await.unwrap();
        read(&rows, "k").await;
    }
    assert_eq!((shed.status().memory_used, shed.status().caches[0].entries), (used, 1));
}

#[tokio::test(start_paused = true)]
async fn the_hottest_keys_are_listed_first() {
    let fleet = Fleet::with_rows(10);
    let rows = fleet.node().await;
    for round in 0..3000 {
        read(&rows, if round % 4 == 0 { "3" } else { "7" }).await;
    }
    assert_eq!(rows.hot_keys(5), ["7", "3"]);
    assert!((0.6..0.9).contains(&rows.hot_key_shares(1)[0].1));
}

#[tokio::test(start_paused = true)]
async fn keys_stop_being_hot_and_reads_that_fail_count_too() {
    let fleet = Fleet::with_rows(10);
    let (shed, rows) = fleet.batching(|rows| rows).await;
    for _ in 0..100_000 {
        read(&rows, "7").await;
    }
    tokio::time::sleep(seconds(11)).await;
    assert_eq!(rows.hot_keys(5), [""; 0]);

    fleet.origin.set_failing(true);
    for _ in 0..300 {
        try_read(&rows, "3").await.unwrap_err();
    }
    assert_eq!(rows.hot_key_shares(5), [("3".into(), 1.0)]);
    let load_error = || shed.status().caches.remove(0).load_error;
    assert!(load_error().unwrap().contains("the origin is down"));
    tokio::time::sleep(seconds(61)).await;
    assert_eq!(load_error(), None);
}

#[tokio::test(start_paused = true)]
async fn a_few_large_cold_values_evict_neither_pins_nor_small_hot_ones() {
    // Pins and hot rows take a small part of the limit, and then nearly all of it.
    for (limit, large_bytes) in [(4 << 20, 100_000), (280_000, 5000)] {
        let fleet = Fleet::with_rows(2000);
        let shed = fleet.shed_with(Shed::builder().memory(limit));
        let rows = in_batches(shed.cache("rows"), &fleet.origin);
        let load = move |_: u64| async move { Ok::<_, Infallible>(Some("x".repeat(large_bytes))) };
        let large = ready(&shed, shed.cache("large").build(load)).await;
        rows.pin(&keys(0..1000)).await.unwrap();
        rows.get_many(&keys(1000..2000)).await.unwrap();
        for id in 0..100 {
            assert!(keys(1000..2000).iter().all(|key| is_held(&rows, key)), "{limit}, {id}");
            large.get(&id).await.unwrap();
        }
        assert!(keys(0..1000).iter().all(|key| is_held(&rows, key)), "{limit}");
        assert!(shed.status().memory_used <= limit);
    }
}

#[tokio::test(start_paused = true)]
async fn pins_push_out_used_values_and_unpinned_ones_and_only_then_each_other() {
    let fleet = Fleet::new();
    let shed = fleet.shed_with(Shed::builder().memory(1 << 20));
    let load = async |_: u64| Ok::<_, Infallible>(Some("x".repeat(10_000)));
    let rows = ready(&shed, shed.cache("rows").build(load)).await;
    let held = |ids: &[u64]| ids.iter().filter(|id| rows.peek(id, |_, _| ()).is_some()).count();
    let [first, used, second, third] = [0..92, 100..105, 200..295, 300..400].map(Vec::from_iter);
    rows.pin(&first).await.unwrap();
    for _ in 0..3 {
        rows.get_many(&used).await.unwrap();
    }
    rows.pin(&[92]).await.unwrap();
    assert_eq!(held(&first) + held(&[92]), 93);

    rows.unpin(&[&first[..], &[92]].concat()).await.unwrap();
    rows.pin(&second).await.unwrap();
    assert_eq!(held(&second), 95);

    rows.pin(&third).await.unwrap();
    assert!(held(&second) + held(&third) >= 95 && shed.status().memory_used <= 1 << 20);
}

#[tokio::test(start_paused = true)]
async fn a_new_value_gets_its_trial_although_all_the_others_are_in_use() {
    let fleet = Fleet::with_rows(10_000);
    let shed = fleet.shed_with(Shed::builder().memory(LIMIT));
    let rows = in_batches(shed.cache("rows"), &fleet.origin);
    for key in keys(0..3000) {
        for _ in 0..4 {
            read(&rows, &key).await;
        }
        assert_eq!(fleet.origin.loads(&key), 1, "{key}");
    }
}

/// Calls a function when it is dropped.
struct Watched(String, Arc<dyn Fn() + Send + Sync>);

impl Drop for Watched {
    fn drop(&mut self) {
        self.1();
    }
}

impl Value for Watched {
    fn encode(&self) -> Result<Cow<'_, [u8]>, BoxError> {
        Ok(self.0.as_bytes().into())
    }

    fn decode(_: &[u8]) -> Result<Self, BoxError> {
        Err("only the loader makes these".into())
    }
}

fn watched(shed: &Shed, on_drop: impl Fn() + Send + Sync + 'static) -> Cache<u64, Watched> {
    let on_drop = Arc::new(on_drop);
    shed.cache("rows").build_batch(move |ids: Vec<u64>| {
        let row = |id: u64| (id, Watched(id.to_string(), on_drop.clone()));
        std::future::ready(Ok::<Vec<_>, Infallible>(ids.into_iter().map(row).collect()))
    })
}

/// What a reader elsewhere in the process held up is freed when any cache goes.
fn free_what_was_held_up(shed: &Shed) {
    drop(watched(shed, || {}));
}

#[test]
fn an_evicted_value_may_use_the_node_or_panic_as_it_is_dropped() {
    let shed = Shed::builder().memory(LIMIT).build().unwrap();
    let drops = Arc::new(AtomicUsize::new(0));
    let (node, count) = (shed.clone(), drops.clone());
    let rows = watched(&shed, move || {
        node.status();
        assert!(count.fetch_add(1, Relaxed) > 0, "the first drop panics");
    });
    let reads = std::thread::spawn(move || (0..3000).all(|id| rows.blocking_get(&id).is_ok()));
    eventually("the reads end", || reads.is_finished());
    assert!(reads.join().unwrap());
    eventually("values were dropped", || {
        free_what_was_held_up(&shed);
        drops.load(Relaxed) > 1
    });
}

#[test]
fn threads_get_their_own_rows_while_others_evict_and_every_value_is_freed_in_the_end() {
    const KEYS: u64 = 5000;
    let (shed, drops) =
        (Shed::builder().memory(LIMIT).build().unwrap(), Arc::new(AtomicUsize::new(0)));
    let count = drops.clone();
    let rows = watched(&shed, move || _ = count.fetch_add(1, Relaxed));
    let kept = rows.blocking_get(&KEYS).unwrap().unwrap();
    std::thread::scope(|scope| {
        let read = |seed| {
            let mut random = fastrand::Rng::with_seed(seed);
            for _ in 0..50 {
                let ids: Vec<_> = (0..100).map(|_| random.u64(..KEYS)).collect();
                for (id, row) in ids.iter().zip(rows.blocking_get_many(&ids).unwrap()) {
                    assert_eq!((*row.unwrap()).0, id.to_string());
                }
                for id in (0..2000).map(|_| random.u64(..KEYS)) {
                    rows.peek(&id, |row, _| assert_eq!(row.unwrap().0, id.to_string()));
                }
            }
        };
        (0..4).for_each(|seed| drop(scope.spawn(move || read(seed))));
    });
    let loaded = shed.status().caches[0].keys_loaded;
    assert!(loaded > 2 * KEYS, "little was evicted");
    drop(rows);
    eventually("only the kept value is alive", || {
        free_what_was_held_up(&shed);
        drops.load(Relaxed) as u64 == loaded - 1
    });
    assert_eq!((*kept).0, KEYS.to_string());
}

/// Each of these once shared its hash with another, whatever the node's seed.
fn keys_chosen_to_collide() -> Vec<Vec<u8>> {
    let numbers = (1..=100u64).flat_map(|size| [format!("-{size}"), (!size).to_string()]);
    // foldhash's fixed shared seed. A text that ends with it is multiplied by zero.
    let seed = 0x3f84_d5b5_b547_0917_u64.to_ne_bytes();
    let texts = (0..100).map(|id| [format!("key-{id:04}").as_bytes(), &seed].concat());
    numbers.map(String::into_bytes).chain(texts).collect()
}

#[tokio::test(start_paused = true)]
async fn keys_chosen_to_collide_are_all_held_and_then_evicted() {
    let shed = Shed::builder().memory(LIMIT).build().unwrap();
    let load = |key: Vec<u8>| async move { Ok::<_, Infallible>(Some(key)) };
    let echo = ready(&shed, shed.cache::<Vec<u8>, Vec<u8>>("echo").build(load)).await;
    let chosen = keys_chosen_to_collide();
    echo.get_many(&chosen).await.unwrap();
    for key in &chosen {
        assert_eq!(echo.peek(key, |value, _| value.cloned()), Some(Some(key.clone())));
    }

    for round in 0..20 {
        let others = Vec::from_iter((0..500).map(|id| format!("{round}/{id}").into_bytes()));
        for _ in 0..3 {
            echo.get_many(&others).await.unwrap();
        }
    }
    assert!(chosen.iter().all(|key| echo.peek(key, |_, _| ()).is_none()));
    assert!(shed.status().memory_used <= LIMIT);
}
