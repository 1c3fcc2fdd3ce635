//! Filters in caches, which must never hide a row.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use snowshed::testing::Control as _;
use snowshed::{Filter, FilterKind, FilterStatus, Scan, Shed, Source};
use tokio::time::sleep;

use crate::fleet::*;

const KINDS: [FilterKind; 3] = [FilterKind::Bloom, FilterKind::Counting, FilterKind::Cuckoo];

struct Filtered {
    fleet: Fleet,
    kind: FilterKind,
    rate: f64,
    scans: Arc<AtomicUsize>,
    broken: Arc<AtomicBool>,
}

impl Filtered {
    fn new(kind: FilterKind, rows: usize) -> Self {
        Self {
            fleet: Fleet::with_rows(rows),
            kind,
            rate: 0.001,
            scans: Arc::default(),
            broken: Arc::default(),
        }
    }

    /// A scan sees the rows at its start, and takes 200 ms.
    async fn node(&self) -> (Shed, Rows) {
        let (origin, scans, broken) =
            (self.fleet.origin.clone(), self.scans.clone(), self.broken.clone());
        let filter = Filter::new(move |scan: Scan<String>, _| {
            scans.fetch_add(1, SeqCst);
            origin.keys().iter().for_each(|key| scan.add(key));
            let broken = broken.load(SeqCst);
            async move {
                sleep(millis(200)).await;
                if broken { Err("no such table") } else { Ok(()) }
            }
        });
        self.fleet
            .batching(|rows| rows.filter(filter.kind(self.kind).false_positive_rate(self.rate)))
            .await
    }

    fn scans(&self) -> usize {
        self.scans.load(SeqCst)
    }

    async fn insert(&self, rows: &Rows, keys: &[String]) {
        keys.iter().for_each(|key| self.fleet.origin.set(key, key));
        rows.invalidate_many(keys).await.unwrap();
    }
}

fn status(shed: &Shed) -> FilterStatus {
    shed.status().caches.remove(0).filter.unwrap()
}

/// Reads after junk that uses up the spot checks, which would otherwise cover for a hidden row.
async fn sources(rows: &Rows, keys: &[String]) -> Vec<Source> {
    let junk = (0..20).map(|_| format!("junk {}", fastrand::u64(..)));
    let answers = rows.get_each(&junk.chain(keys.iter().cloned()).collect::<Vec<_>>(), None).await;
    answers.into_iter().skip(20).map(|answer| answer.unwrap().source).collect()
}

async fn assert_none_hidden(rows: &Rows, keys: &[String]) {
    let hidden =
        keys.iter().zip(sources(rows, keys).await).find(|(_, source)| *source == Source::Filter);
    assert_eq!(hidden, None);
}

#[tokio::test(start_paused = true)]
async fn one_node_scans_and_every_node_turns_missing_keys_away() {
    for kind in KINDS {
        let it = Filtered::new(kind, 2000);
        let ((_, one), (_, other)) = tokio::join!(it.node(), it.node());
        for (rows, missing) in [(one, 10_000..20_000), (other, 20_000..30_000)] {
            assert!(rows.get_many(&keys(missing)).await.unwrap().iter().all(Option::is_none));
            assert_none_hidden(&rows, &keys(0..2000)).await;
        }
        assert!(it.fleet.origin.total_loads() < 2000 + 60 && it.scans() == 1);
    }
}

#[tokio::test(start_paused = true)]
async fn rows_inserted_during_a_rebuild_are_not_hidden_and_the_old_filter_serves_meanwhile() {
    let it = Filtered::new(FilterKind::Bloom, 100);
    let ((_, one), (_, other)) = (it.node().await, it.node().await);
    let traffic = async {
        for batch in 10..60 {
            it.insert(&other, &keys(batch * 10..batch * 10 + 10)).await;
            assert_eq!(sources(&one, &["tea".into()]).await, [Source::Filter]);
            sleep(millis(40)).await;
        }
    };
    tokio::join!(one.rebuild(), traffic).0.unwrap();
    for rows in [&one, &other, &it.node().await.1] {
        assert_none_hidden(rows, &keys(0..600)).await;
    }
    assert_eq!(it.scans(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_snapshot_that_is_evicted_or_cut_short_is_rebuilt() {
    for (part, evict) in
        [("bits", true), ("bits", false), ("delta", true), ("head", true), ("head", false)]
    {
        let it = Filtered::new(FilterKind::Bloom, 1000);
        let _first = it.node().await;
        if evict {
            it.fleet.evict(part).await;
        } else {
            let key = &it.fleet.stored(part)[0];
            let blob = it.fleet.store.read_blob(key, None).await.unwrap();
            it.fleet.store.write_blob(key, &blob[..blob.len() - 1], None).await.unwrap();
        }
        let (shed, rows) = it.node().await;
        assert!(status(&shed).active && it.scans() == 2, "{part}");
        assert_none_hidden(&rows, &keys(0..1000)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn ten_times_the_planned_keys_lose_no_member_and_bring_the_rebuild_forward() {
    let it = Filtered::new(FilterKind::Cuckoo, 1200);
    let (shed, rows) = it.node().await;
    it.insert(&rows, &keys(1200..13_200)).await;
    assert_none_hidden(&rows, &keys(0..13_200)).await;
    sleep(seconds(12)).await;
    assert_eq!((status(&shed).keys, status(&shed).announced, it.scans()), (13_201, 0, 2));
}

#[tokio::test(start_paused = true)]
async fn one_key_announced_a_million_times_takes_one_place_and_a_new_node_needs_no_scan() {
    let it = Filtered::new(FilterKind::Counting, 10);
    let (shed, rows) = it.node().await;
    it.insert(&rows, &["early".into()]).await;
    let again = vec!["a key announced again".to_owned(); 50_000];
    for _ in 0..20 {
        rows.invalidate_many(&again).await.unwrap();
        sleep(seconds(1)).await;
    }
    assert_eq!(status(&shed).announced, 2);
    // The log has been trimmed by now.
    assert_none_hidden(&it.node().await.1, &["early".into()]).await;
    assert_eq!(it.scans(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_spot_check_finds_and_announces_a_row_that_nobody_announced() {
    let it = Filtered::new(FilterKind::Bloom, 10);
    let ((_, one), (_, other)) = (it.node().await, it.node().await);
    it.fleet.origin.set("quiet", "row");
    assert_eq!(read(&one, "quiet").await, "row");
    sleep(millis(10)).await;
    assert_none_hidden(&other, &["quiet".into()]).await;
    sleep(seconds(12)).await;
    assert_eq!(it.scans(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_cutover_ends_the_filters_absences_too() {
    let it = Filtered::new(FilterKind::Bloom, 10);
    let (shed, rows) = it.node().await;
    keys(10..100).iter().for_each(|key| it.fleet.origin.set(key, key));
    rows.cutover().await.unwrap();
    assert_none_hidden(&rows, &keys(0..100)).await;
    sleep(seconds(2)).await;
    assert_eq!(status(&shed).keys, 101);
}

#[tokio::test(start_paused = true)]
async fn a_failed_scan_keeps_the_old_filter_and_says_why() {
    let it = Filtered::new(FilterKind::Bloom, 10);
    let (shed, rows) = it.node().await;
    it.broken.store(true, SeqCst);
    assert!(rows.rebuild().await.unwrap_err().to_string().contains("no such table"));
    assert!(status(&shed).active && status(&shed).error.unwrap().contains("no such table"));
}

#[tokio::test(start_paused = true)]
async fn remove_takes_out_a_deleted_row_and_leaves_one_that_still_exists() {
    for kind in [FilterKind::Counting, FilterKind::Cuckoo] {
        let it = Filtered::new(kind, 100);
        let ((_, one), (_, other)) = (it.node().await, it.node().await);
        it.fleet.origin.delete("1");
        one.remove(&keys(1..3)).await.unwrap();
        for rows in [&other, &it.node().await.1] {
            assert_eq!(sources(rows, &keys(1..3)).await, [Source::Filter, Source::Shared]);
        }
    }
}

/// The filters are crowded, so that taking out a key that never went in would soon hide another.
#[tokio::test(start_paused = true)]
async fn no_order_of_calls_and_losses_hides_a_row() {
    for seed in 0..45 {
        let mut random = fastrand::Rng::with_seed(seed);
        let it = Filtered { rate: 0.3, ..Filtered::new(KINDS[seed as usize % 3], 60) };
        let mut nodes = [it.node().await, it.node().await];
        let mut promised = BTreeSet::from_iter(keys(0..60));
        for _ in 0..25 {
            let (index, start) = (random.usize(..2), random.usize(..100));
            let (rows, some) = (nodes[index].1.clone(), keys(start..start + random.usize(1..20)));
            match random.u8(..10) {
                0 | 1 => {
                    it.insert(&rows, &some).await;
                    promised.extend(some);
                }
                2 | 3 => {
                    some.iter().for_each(|key| it.fleet.origin.delete(key));
                    promised.retain(|key| !some.contains(key));
                    rows.remove(&some).await.unwrap();
                }
                4 | 5 => rows.remove(&[some, keys(1000..1200)].concat()).await.unwrap(),
                6 => drop(tokio::spawn(async move { rows.rebuild().await })),
                7 => it.fleet.evict(["bits", "hashes", "delta", "head"][random.usize(..4)]).await,
                8 => it.fleet.store.restore(it.fleet.store.backup()),
                _ => nodes[index] = it.node().await,
            }
            sleep(millis(random.u64(..400))).await;
            // A node with no local copies, since those would answer before its filter.
            let (_, fresh) = it.node().await;
            for rows in [&fresh, &nodes[random.usize(..2)].1].into_iter().take(random.usize(1..=2))
            {
                assert_none_hidden(rows, &Vec::from_iter(promised.iter().cloned())).await;
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_row_that_is_valid_from_a_scheduled_cutover_is_served_at_the_instant() {
    let (fleet, scans) = (Fleet::new(), Arc::new(AtomicUsize::new(0)));
    let node = async || {
        let scans = scans.clone();
        let filter = Filter::new(move |scan: Scan<String>, call: snowshed::Call| {
            scans.fetch_add(1, SeqCst);
            scan.add(if call.as_of() == midnight() { "new" } else { "old" });
            async {
                sleep(millis(200)).await;
                Ok::<_, std::convert::Infallible>(())
            }
        });
        let cutover = snowshed::Cutover::new("0 0 * * *", "UTC").unwrap().hold(millis(0));
        fleet.batching(|rows| rows.filter(filter).cutover(cutover)).await.1
    };
    let (nodes, old, new) = ([node().await, node().await], ["old".into()], ["new".into()]);
    fleet.sleep_until(midnight() - millis(150)).await;
    for rows in &nodes {
        assert_eq!(sources(rows, &new).await, [Source::Filter]);
    }
    // This scan is of the old period, and ends in the new one.
    let rebuilding = nodes[0].clone();
    tokio::spawn(async move { rebuilding.rebuild().await });
    fleet.sleep_until(midnight()).await;
    for _ in 0..40 {
        for rows in &nodes {
            assert_none_hidden(rows, &new).await;
        }
        sleep(millis(50)).await;
    }
    for rows in &nodes {
        assert_eq!(sources(rows, &old).await, [Source::Filter]);
    }
    // One for each period, the one that came too late, and perhaps its repeat.
    assert!(scans.load(SeqCst) <= 4);
}
