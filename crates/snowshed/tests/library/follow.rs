//! Following, with a follower that reads a log in memory.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use futures_util::FutureExt;
use parking_lot::Mutex;
use snowshed::{BoxError, Error, Filter, Follow, FollowStatus, Follower, Lead, Shed, Start};
use tokio::time::{Instant, sleep};

use crate::fleet::*;

const MAX_LAG: std::time::Duration = std::time::Duration::from_secs(5);

/// The keys that have been written, in order.
#[derive(Clone, Default)]
struct ChangeLog {
    keys: Arc<Mutex<Vec<String>>>,
    is_stuck: Arc<AtomicBool>,
    is_broken: Arc<AtomicBool>,
    opened: Arc<AtomicUsize>,
    has_no_handover: bool,
}

impl Follower for ChangeLog {
    async fn lead(&self, lead: &Lead) -> Result<Infallible, BoxError> {
        let resumed = lead.handover().map(|bytes| usize::from_le_bytes(bytes.try_into().unwrap()));
        let mut read = resumed.unwrap_or(self.keys.lock().len());
        let check = || if self.is_broken.load(SeqCst) { Err("the log is broken") } else { Ok(()) };
        check()?;
        self.opened.fetch_add(1, SeqCst);
        lead.begin(if resumed.is_some() { Start::Resumed } else { Start::Fresh }).await?;
        loop {
            sleep(millis(5)).await;
            check()?;
            if self.is_stuck.load(SeqCst) {
                continue;
            }
            let point = lead.next_sync().now_or_never();
            let keys: Vec<_> =
                self.keys.lock()[read..].iter().map(|key| key.clone().into()).collect();
            read += keys.len();
            lead.invalidate("rows", keys).await?;
            if !self.has_no_handover {
                lead.offer_handover(read.to_le_bytes().into());
            }
            if let Some(point) = point {
                lead.synced(point).await?;
            }
        }
    }
}

struct Followed {
    fleet: Fleet,
    log: ChangeLog,
}

impl Followed {
    fn new() -> Self {
        Self { fleet: Fleet::new(), log: ChangeLog::default() }
    }

    async fn node_with(
        &self,
        fingerprint: &str,
        set: impl FnOnce(Settings) -> Settings,
    ) -> (Shed, Rows) {
        let shed = self.fleet.shed();
        let origin = shed.origin("db").build();
        let rows = in_batches(set(shed.cache("rows").origin(&origin)), &self.fleet.origin);
        shed.follow(Follow::new(&origin, fingerprint).cache(&rows), self.log.clone());
        let rows = ready(&shed, rows).await;
        (shed, rows)
    }

    async fn node(&self) -> (Shed, Rows) {
        self.node_with("", |rows| rows).await
    }

    fn write(&self, key: &str, value: impl ToString) {
        self.fleet.origin.set(key, value);
        self.log.keys.lock().push(key.into());
    }
}

fn status(shed: &Shed) -> FollowStatus {
    shed.status().following.remove(0)
}

#[tokio::test(start_paused = true)]
async fn one_node_leads_and_a_sync_on_any_node_shows_earlier_commits_at_once() {
    let it = Followed::new();
    let nodes = [it.node().await, it.node().await];
    let stranger = it.fleet.shed();
    for (value, shed) in [&nodes[0].0, &nodes[1].0, &stranger].into_iter().enumerate() {
        tokio::join!(read(&nodes[0].1, "k"), read(&nodes[1].1, "k"));
        it.write("k", value);
        let started = Instant::now();
        shed.sync_origin("db").await.unwrap();
        assert!(started.elapsed() < millis(20));
        for (_, rows) in &nodes {
            assert_eq!(read(rows, "k").await, value.to_string());
        }
    }
    sleep(seconds(60)).await;
    read(&nodes[1].1, "k").await;
    assert_eq!((it.log.opened.load(SeqCst), it.fleet.origin.loads("k")), (1, 4));
    assert_eq!(nodes.each_ref().map(|(shed, _)| status(shed).leading), [true, false]);
    assert!(matches!(stranger.sync_origin("other").await, Err(Error::Invalid(_))));
}

#[tokio::test(start_paused = true)]
async fn while_the_log_is_stuck_or_broken_nothing_lags_by_more_and_the_origin_is_spared() {
    for is_broken in [false, true] {
        let it = Followed::new();
        let origin = it.fleet.origin.clone();
        let filter = || -> Filter<String> {
            let origin = origin.clone();
            Filter::new(move |scan: snowshed::Scan<String>, _| {
                origin.keys().iter().for_each(|key| scan.add(key));
                async { Ok::<_, BoxError>(()) }
            })
        };
        let nodes = [
            it.node_with("", |rows| rows.filter(filter())).await,
            it.node_with("", |rows| rows.filter(filter())).await,
        ];
        let fault = if is_broken { &it.log.is_broken } else { &it.log.is_stuck };
        it.write("k", 0);
        nodes[0].0.sync().await.unwrap();
        fault.store(true, SeqCst);
        it.fleet.origin.reset_counts();

        // A tick is 100 ms.
        for tick in 1..300 {
            it.write("k", tick);
            it.write(&format!("new{tick}"), "row");
            for (_, rows) in &nodes {
                assert!(read(rows, "k").await.parse::<i32>().unwrap() >= tick - 50);
                for new in (tick - 60..tick - 50).filter(|new| *new > 0) {
                    assert_eq!(read(rows, &format!("new{new}")).await, "row");
                }
            }
            sleep(millis(100)).await;
        }
        assert!(it.fleet.origin.loads("k") <= 10, "{}", it.fleet.origin.loads("k"));
        let behind = status(&nodes[1].0);
        assert!(behind.behind && behind.error.is_some() == is_broken, "{behind:?}");

        it.write("k", "synced");
        let started = Instant::now();
        nodes[0].0.sync().await.unwrap();
        assert!(started.elapsed() < MAX_LAG + millis(50));
        assert_eq!(read(&nodes[1].1, "k").await, "synced");

        it.write("k", "last");
        fault.store(false, SeqCst);
        sleep(seconds(6)).await;
        assert!(nodes.iter().all(|(shed, _)| !status(shed).behind));
        assert_eq!(read(&nodes[1].1, "k").await, "last");
    }
}

#[tokio::test(start_paused = true)]
async fn a_value_that_was_built_from_a_followed_row_lags_no_more_than_the_row() {
    let it = Followed::new();
    let (shed, rows) = it.node().await;
    let pages = shed.cache::<String, String>("pages").build(move |key| {
        let rows = rows.clone();
        async move { try_read(&rows, &key).await }
    });
    // As for a cache whose only key has no parts.
    let named = one_by_one(shed.cache("named").tags(|_, _| ["rows"]), &it.fleet.origin);
    it.log.is_stuck.store(true, SeqCst);
    for value in ["a", "b", "c"] {
        tokio::join!(read(&pages, "k"), read(&named, "k"));
        it.write("k", value);
        sleep(MAX_LAG).await;
        assert_eq!([read(&pages, "k").await, read(&named, "k").await], [value; 2]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_rolling_restart_misses_nothing_and_loads_nothing_else() {
    let it = Followed::new();
    let mut nodes = vec![it.node().await, it.node().await];
    it.write("quiet", "row");
    nodes[0].0.sync().await.unwrap();
    for round in 0..4 {
        tokio::join!(read(&nodes[1].1, "k"), read(&nodes[1].1, "quiet"));
        let (leaving, _rows) = nodes.remove(0);
        let write = async { it.write("k", round) };
        tokio::join!(leaving.close(), write);
        nodes.push(it.node().await);
        nodes[1].0.sync().await.unwrap();
        assert_eq!(read(&nodes[0].1, "k").await, round.to_string());
        assert!(nodes.iter().all(|(shed, _)| status(shed).cutovers.is_empty()));
    }
    assert_eq!((it.log.opened.load(SeqCst), it.fleet.origin.loads("quiet")), (5, 1));
}

#[tokio::test(start_paused = true)]
async fn each_config_has_a_leader_and_one_that_is_gone_delays_no_sync_for_long() {
    let it = Followed::new();
    let (old, new) =
        (it.node_with("old", |rows| rows).await, it.node_with("new", |rows| rows).await);
    assert!(status(&old.0).leading && status(&new.0).leading);
    old.0.close().await;
    sleep(MAX_LAG + seconds(1)).await;
    let started = Instant::now();
    new.0.sync().await.unwrap();
    assert!(started.elapsed() < millis(20));
}

/// A node that follows nothing, and tags its values with the keys of `rows`.
async fn pages(fleet: &Fleet) -> (Shed, Rows) {
    let shed = fleet.shed();
    let settings: Settings = shed.cache("pages");
    let pages = in_batches(settings.tags(|key, _| [format!("rows:{key}")]), &fleet.origin);
    let pages = ready(&shed, pages).await;
    (shed, pages)
}

async fn follower_of(fleet: &Fleet, origin: &str, cache: &str) -> (Shed, Rows) {
    let shed = fleet.shed();
    let origin = shed.origin(origin).build();
    let rows = in_batches(shed.cache(cache).origin(&origin), &fleet.origin);
    shed.follow(Follow::new(&origin, "").cache(&rows), ChangeLog::default());
    let rows = ready(&shed, rows).await;
    (shed, rows)
}

#[tokio::test(start_paused = true)]
async fn a_sync_ends_tagged_values_itself_while_no_node_is_left_to_follow_their_cache() {
    let it = Followed::new();
    let ((follower, _rows), (shed, pages)) = (it.node().await, pages(&it.fleet).await);
    let _on_the_same_origin = follower_of(&it.fleet, "db", "orders").await;
    let _on_another = follower_of(&it.fleet, "billing", "bills").await;
    follower.close().await;
    for round in 0..4 {
        read(&pages, "k").await;
        it.write("k", round);
        if round % 2 == 0 { shed.sync().await } else { shed.sync_origin("db").await }.unwrap();
        assert_eq!(read(&pages, "k").await, round.to_string());
    }
}

#[tokio::test(start_paused = true)]
async fn a_sync_leaves_tagged_values_once_their_cache_is_followed_again_under_any_name() {
    let it = Followed::new();
    it.node().await.0.close().await;
    let _successor = follower_of(&it.fleet, "renamed", "rows").await;
    sleep(2 * MAX_LAG).await;
    // It has heard nothing of the first group, not even that it has gone quiet.
    let (shed, pages) = pages(&it.fleet).await;
    read(&pages, "k").await;
    shed.sync().await.unwrap();
    assert!(is_held(&pages, "k"));
}

#[tokio::test(start_paused = true)]
async fn following_resumes_after_the_store_is_flushed() {
    let it = Followed::new();
    let nodes = [it.node().await, it.node().await];
    it.fleet.store.flush();
    sleep(seconds(10)).await;
    read(&nodes[1].1, "k").await;
    it.write("k", "new");
    sleep(millis(20)).await;
    assert_eq!(read(&nodes[1].1, "k").await, "new");
    assert!(nodes.iter().all(|(shed, _)| !status(shed).behind));
}

/// Follows `rows` anew, beside a new cache.
async fn follow_anew(shed: &Shed, rows: &Rows, fingerprint: &str, log: &ChangeLog) -> Rows {
    let origin = shed.origin("db").build();
    let more = in_batches(shed.cache("more").origin(&origin), &testkit::CountingOrigin::new());
    shed.follow(Follow::new(&origin, fingerprint).cache(rows).cache(&more), log.clone());
    more
}

#[tokio::test(start_paused = true)]
async fn a_cache_that_is_followed_anew_stays_warm_and_misses_nothing() {
    let it = Followed::new();
    let nodes = [it.node().await, it.node().await];
    it.write("quiet", "row");
    nodes[0].0.sync().await.unwrap();
    let mut others = Vec::new();
    // The same fingerprint twice is a handover within one group.
    for (round, fingerprint) in ["a", "b", "b", "a"].into_iter().enumerate() {
        tokio::join!(read(&nodes[1].1, "k"), read(&nodes[1].1, "quiet"));
        // Only the old leader will read this.
        it.write("k", round);
        let mut new = Vec::new();
        for (shed, rows) in &nodes {
            new.push(follow_anew(shed, rows, fingerprint, &it.log).await);
        }
        others = new;
        sleep(seconds(8)).await;
        for (shed, rows) in &nodes {
            assert_eq!(read(rows, "k").await, round.to_string());
            assert_eq!(shed.status().following.len(), 1, "the old member has ended");
            assert!(!status(shed).behind);
        }
    }
    assert_eq!((others.len(), it.fleet.origin.loads("quiet")), (2, 1));
}

#[tokio::test(start_paused = true)]
async fn a_member_that_starts_during_a_handover_takes_it_up() {
    for delay in (0..100).step_by(3) {
        let it = Followed::new();
        let nodes = [it.node().await, it.node().await];
        assert_eq!(read(&nodes[0].1, "k").await, "v1");
        for (shed, rows) in &nodes {
            let origin = shed.origin("db").build();
            shed.follow(Follow::new(&origin, "").cache(rows), it.log.clone());
            sleep(millis(delay)).await;
        }
        sleep(seconds(8)).await;
        assert!(is_held(&nodes[0].1, "k"), "with the second node {delay} ms later");
    }
}

#[tokio::test(start_paused = true)]
async fn a_cache_is_cut_over_if_its_old_follower_is_stuck_when_the_new_one_starts() {
    let it = Followed::new();
    let (shed, rows) = it.node().await;
    assert_eq!(read(&rows, "k").await, "v1");
    it.log.is_stuck.store(true, SeqCst);
    it.write("k", "v2");
    let working = ChangeLog { keys: it.log.keys.clone(), ..ChangeLog::default() };
    let _more = follow_anew(&shed, &rows, "new", &working).await;
    sleep(MAX_LAG).await;
    assert_eq!(read(&rows, "k").await, "v2");
}

#[tokio::test(start_paused = true)]
async fn a_cache_stays_with_its_old_follower_while_the_new_one_fails() {
    let it = Followed::new();
    let (shed, rows) = it.node().await;
    let broken = ChangeLog { is_broken: Arc::new(true.into()), ..ChangeLog::default() };
    let _more = follow_anew(&shed, &rows, "new", &broken).await;
    read(&rows, "k").await;
    sleep(seconds(30)).await;
    assert!(is_held(&rows, "k"));
    it.write("k", "v2");
    sleep(millis(20)).await;
    assert_eq!((&*read(&rows, "k").await, it.fleet.origin.loads("k")), ("v2", 2));
}

#[tokio::test(start_paused = true)]
async fn a_sync_does_not_wait_for_a_group_that_every_node_has_left() {
    let it = Followed::new();
    let nodes = [it.node().await, it.node().await];
    let mut others = Vec::new();
    for (shed, rows) in &nodes {
        others.push(follow_anew(shed, rows, "new", &it.log).await);
    }
    for value in 0..200 {
        it.write("k", value);
        let started = Instant::now();
        nodes[value % 2].0.sync().await.unwrap();
        assert!(started.elapsed() < seconds(1), "{:?}", started.elapsed());
        for (_, rows) in &nodes {
            assert_eq!(read(rows, "k").await, value.to_string());
        }
        sleep(millis(10)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_member_that_is_left_in_a_group_that_has_ended_serves_nothing_old_after_a_sync() {
    let it = Followed::new();
    let node = async |log: ChangeLog| {
        let shed = it.fleet.shed();
        let origin = shed.origin("db").build();
        let rows = in_batches(shed.cache("rows").origin(&origin), &it.fleet.origin);
        shed.follow(Follow::new(&origin, "").max_lag(seconds(60)).cache(&rows), log);
        (ready(&shed, rows).await, shed)
    };
    let (leaders_rows, _leader) = node(ChangeLog { has_no_handover: true, ..it.log.clone() }).await;
    let (rows, shed) =
        node(ChangeLog { is_broken: Arc::new(true.into()), ..ChangeLog::default() }).await;
    assert_eq!(read(&rows, "k").await, "v1");
    it.log.is_stuck.store(true, SeqCst);
    it.write("k", "v2");
    let started = Instant::now();
    drop(leaders_rows);
    shed.sync().await.unwrap();
    assert!(started.elapsed() < seconds(1));
    assert_eq!(read(&rows, "k").await, "v2");
}

/// A node whose tasks stop for good once the flag is set.
fn stoppable(fleet: &Fleet, seed: u64) -> (Shed, Arc<AtomicBool>) {
    let is_stopped = Arc::<AtomicBool>::default();
    let flag = is_stopped.clone();
    let builder = Shed::builder().simulated(
        fleet.store.clone(),
        seed,
        Arc::new(move |mut task| {
            let flag = flag.clone();
            Box::pin(std::future::poll_fn(move |context| match flag.load(SeqCst) {
                true => std::task::Poll::Pending,
                false => task.poll_unpin(context),
            }))
        }),
    );
    (builder.build().unwrap(), is_stopped)
}

#[tokio::test(start_paused = true)]
async fn a_sync_that_another_overtakes_still_waits_until_every_node_has_the_end() {
    let it = Followed::new();
    let follow = async |shed: &Shed, log: ChangeLog| {
        let origin = shed.origin("db").build();
        let rows = in_batches(shed.cache("rows").origin(&origin), &it.fleet.origin);
        shed.follow(Follow::new(&origin, "").max_lag(seconds(60)).cache(&rows), log);
        ready(shed, rows).await
    };
    let (leader, asker) = (it.fleet.shed(), it.fleet.shed());
    let ((slow, stop_slow), (member, stop_member)) =
        (stoppable(&it.fleet, 1), stoppable(&it.fleet, 2));
    let leaders_rows = follow(&leader, ChangeLog { has_no_handover: true, ..it.log.clone() }).await;
    let rows = follow(&member, it.log.clone()).await;
    tokio::try_join!(slow.sync(), asker.sync()).unwrap();
    assert_eq!(read(&rows, "k").await, "v1");
    it.log.is_stuck.store(true, SeqCst);
    it.write("k", "v2");

    // The first request is confirmed when `slow` has lapsed. By then the end and a second request have come.
    stop_slow.store(true, SeqCst);
    sleep(LIVENESS / 2).await;
    let first = async {
        asker.sync().await.unwrap();
        assert!(!is_held(&rows, "k"));
    };
    let second = async {
        sleep(millis(100)).await;
        stop_member.store(true, SeqCst);
        drop(leaders_rows);
        sleep(millis(100)).await;
        asker.sync().await.unwrap();
    };
    tokio::join!(first, second);
}
