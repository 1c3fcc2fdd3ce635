//! An origin's caches, scans and nodes leave each other their share of it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;
use snowshed::{BoxError, Call, Filter, Loaded, Loader, Scan, Seat};
use testkit::CountingOrigin;
use tokio::time::{Instant, sleep};

use crate::fleet::*;

/// For 20 s, reads new keys of each stuck cache and of a healthy one, 20 a second, on ten nodes in
/// turn. Returns the most calls that the stuck ones had at once.
async fn healthy_reads_succeed_beside(stuck_caches: usize) -> usize {
    let (fleet, locked) = (Fleet::with_rows(400), CountingOrigin::new());
    fleet.origin.set_delay(millis(20));
    let _lock = locked.gate();
    let mut nodes = Vec::new();
    for _ in 0..10 {
        let shed = fleet.shed();
        let cache = |name: &str| shed.cache(name).origin(&shed.origin("db").build());
        let stuck =
            (0..stuck_caches).map(|number| one_by_one(cache(&format!("stuck{number}")), &locked));
        let stuck: Vec<_> = stuck.collect();
        nodes.push(ready(&shed, (stuck, one_by_one(cache("healthy"), &fleet.origin))).await);
    }
    let mut reads = Vec::new();
    for (key, (stuck, healthy)) in keys(0..400).iter().zip(nodes.iter().cycle()) {
        stuck.iter().for_each(|cache| drop(start_read(cache, key)));
        reads.push(start_read(healthy, key));
        sleep(millis(50)).await;
    }
    for read in reads {
        finish(read).await;
    }
    locked.peak_concurrency()
}

#[tokio::test(start_paused = true)]
async fn stuck_caches_fail_no_read_of_a_healthy_one() {
    assert_eq!(healthy_reads_succeed_beside(1).await, 12);
    assert_eq!(healthy_reads_succeed_beside(6).await, 14);
}

#[tokio::test(start_paused = true)]
async fn three_caches_that_stick_one_after_another_leave_a_permit() {
    let (fleet, locked) = (Fleet::with_rows(1), CountingOrigin::new());
    let (shed, _lock) = (fleet.shed(), locked.gate());
    let cache = |name: &str| shed.cache(name).origin(&shed.origin("db").build());
    let stuck = ["a", "b", "c"].map(|name| one_by_one(cache(name), &locked));
    let healthy = ready(&shed, one_by_one(cache("healthy"), &fleet.origin)).await;
    for cache in &stuck {
        keys(0..20).iter().for_each(|key| drop(start_read(cache, key)));
        sleep(millis(100)).await;
    }
    assert_eq!(locked.running(), 15);
    assert_eq!(read(&healthy, "0").await, "0");
}

#[tokio::test(start_paused = true)]
async fn a_flooded_cache_comes_down_to_an_equal_share_when_another_is_as_busy() {
    let (fleet, other) = (Fleet::with_rows(1000), CountingOrigin::new());
    fleet.origin.set_delay(millis(100));
    other.set_delay(millis(100));
    let shed = fleet.shed();
    let cache = |name: &str| shed.cache(name).origin(&shed.origin("db").build());
    let caches = (one_by_one(cache("first"), &fleet.origin), one_by_one(cache("second"), &other));
    let ((first, second), flood) = (ready(&shed, caches).await, keys(0..1000));
    let later = async {
        sleep(millis(150)).await;
        second.get_each(&flood, None).await
    };
    tokio::join!(first.get_each(&flood, None), later);
    assert!(other.calls() > 120 && fleet.origin.calls() > 120, "{}", other.calls());
}

#[tokio::test(start_paused = true)]
async fn twenty_slow_scans_take_turns_and_delay_no_miss() {
    let (fleet, scans) = (Fleet::with_rows(500), CountingOrigin::new());
    scans.set_delay(seconds(4));
    let mut nodes = Vec::new();
    for _ in 0..3 {
        let shed = fleet.shed();
        let cache = |name: &str| shed.cache(name).origin(&shed.origin("db").build());
        let filtered = (0..20).map(|number| {
            let scans = scans.clone();
            let filter = Filter::new(move |_: Scan<String>, _| {
                let scans = scans.clone();
                async move { scans.load("all").await.map(drop) }
            });
            one_by_one(cache(&format!("filtered{number}")).filter(filter), &fleet.origin)
        });
        nodes.push((
            filtered.collect::<Vec<_>>(),
            one_by_one(cache("rows"), &fleet.origin),
            shed.clone(),
        ));
    }
    for (key, (_, rows, _)) in keys(0..500).iter().zip(nodes.iter().cycle()) {
        let started = Instant::now();
        assert_eq!(read(rows, key).await, *key);
        assert!(started.elapsed() < millis(10));
        sleep(millis(50)).await;
    }
    assert_eq!((scans.calls(), scans.peak_concurrency()), (20, 4));
    for (.., shed) in nodes {
        assert!(shed.status().caches.iter().flat_map(|it| &it.filter).all(|filter| filter.active));
    }
}

/// A loader with a pool, whose connections stay open until they are recalled.
#[derive(Clone)]
struct Pooled {
    idle: Arc<Mutex<Vec<Seat>>>,
    opened: Arc<AtomicUsize>,
}

impl Loader<String, String> for Pooled {
    async fn load(&self, _: &[String], call: &Call) -> Result<Vec<Loaded<String>>, BoxError> {
        let (idle, pool) = (self.idle.lock().pop(), self.idle.clone());
        let seat = idle.or_else(|| {
            self.opened.fetch_add(1, Relaxed);
            call.seat(move || drop(pool.lock().pop()))
        });
        sleep(millis(fastrand::Rng::with_seed(call.as_of().as_millisecond() as u64).u64(20..40)))
            .await;
        self.idle.lock().extend(seat);
        Ok(vec![Loaded::Absent])
    }

    fn batch_size(&self) -> usize {
        1
    }
}

async fn pooled_nodes(fleet: &Fleet, count: usize) -> (Vec<(Rows, Pooled)>, Arc<AtomicUsize>) {
    let (mut nodes, opened) = (Vec::new(), Arc::<AtomicUsize>::default());
    for _ in 0..count {
        let (shed, pooled) =
            (fleet.shed(), Pooled { idle: Arc::default(), opened: opened.clone() });
        nodes.push((ready(&shed, shed.cache("rows").build_with(pooled.clone())).await, pooled));
    }
    (nodes, opened)
}

#[tokio::test(start_paused = true)]
async fn idle_connections_make_way_at_once_for_another_node_s_burst() {
    let (nodes, _) = pooled_nodes(&Fleet::new(), 10).await;
    for (number, (rows, _)) in nodes.iter().enumerate() {
        let started = Instant::now();
        rows.get_many(&keys(number * 16..number * 16 + 16)).await.unwrap();
        assert!(started.elapsed() < millis(50), "{:?}", started.elapsed());
        let open: usize = nodes.iter().map(|(_, pooled)| pooled.idle.lock().len()).sum();
        assert!((16..=17 + number).contains(&open), "{open} on {} nodes", number + 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_saturated_fleet_seldom_opens_a_connection_and_starves_no_node() {
    for count in [1, 2, 3, 10, 20] {
        let (nodes, opened) = pooled_nodes(&Fleet::new(), count).await;
        let flood = async |(number, (rows, _)): (usize, &(Rows, Pooled))| {
            let answers = rows.get_each(&keys(number * 10_000..number * 10_000 + 1200), None).await;
            answers.iter().flatten().count()
        };
        let served = futures_util::future::join_all(nodes.iter().enumerate().map(flood)).await;
        let (total, opened) = (served.iter().sum::<usize>(), opened.load(Relaxed));
        println!("{count} nodes: {total} calls, {opened} connections opened; {served:?}");
        assert!(total > 950 && opened < total / 10, "{count} nodes: {opened} for {total} calls");
        assert!(served.iter().all(|calls| *calls > total / count / 2), "{served:?}");
    }
}
