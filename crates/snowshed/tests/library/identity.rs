//! Nodes whose origins have one name and one URL, but may be different databases.

use std::convert::Infallible;
use std::future::ready as now;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use snowshed::{Changes, Filter, Scan, Shed};
use testkit::CountingOrigin;
use tokio::time::{Instant, sleep};

use crate::fleet::*;

/// A database with the row "k", and a row of its own name.
#[derive(Clone)]
struct Database {
    name: &'static str,
    rows: CountingOrigin,
    /// While this is set, it leaves the question of what it is unanswered.
    is_silent: Arc<AtomicBool>,
}

impl Database {
    fn new(name: &'static str) -> Self {
        let rows = CountingOrigin::with_rows([("k", name), (name, name)]);
        Self { name, rows, is_silent: Arc::default() }
    }

    /// A new node with a cache on this database. It may not be ready yet.
    fn node(&self, fleet: &Fleet, set: impl FnOnce(Settings) -> Settings) -> (Shed, Rows) {
        let (shed, Self { name, is_silent, .. }) = (fleet.shed(), self.clone());
        let origin = shed.origin("shop").identity("localhost").ask_identity(move |_| {
            let is_silent = is_silent.clone();
            async move {
                while is_silent.load(Relaxed) {
                    sleep(millis(10)).await;
                }
                Ok::<_, Infallible>(name.to_owned())
            }
        });
        let rows = in_batches(set(shed.cache("rows").origin(&origin.build())), &self.rows);
        (shed, rows)
    }

    async fn ready_node(&self, fleet: &Fleet, set: impl FnOnce(Settings) -> Settings) -> Rows {
        let (shed, rows) = self.node(fleet, set);
        ready(&shed, rows).await
    }

    fn filtered(&self) -> impl FnOnce(Settings) -> Settings {
        let rows = self.rows.clone();
        let filter = Filter::new(move |scan: Scan<String>, _| {
            rows.keys().iter().for_each(|key| scan.add(key));
            now(Ok::<_, Infallible>(()))
        });
        |cache| cache.filter(filter)
    }
}

#[tokio::test(start_paused = true)]
async fn a_wrong_guess_ends_with_the_answer_and_leaves_nothing_under_the_other_stamp() {
    let (fleet, live, staging) = (Fleet::new(), Database::new("live"), Database::new("staging"));
    let on_live = live.ready_node(&fleet, |cache| cache).await;
    assert_eq!(read(&on_live, "live").await, "live");

    staging.is_silent.store(true, Relaxed);
    let (_shed, on_staging) = staging.node(&fleet, |cache| cache);
    let under_the_guess = start_read(&on_staging, "k");
    sleep(seconds(2)).await;
    assert_eq!(read(&on_staging, "live").await, "live", "the guess is the other database");
    assert_eq!(staging.rows.calls(), 0);
    staging.is_silent.store(false, Relaxed);

    assert_eq!(finish(under_the_guess).await, "staging");
    sleep(millis(100)).await;
    assert_eq!(read(&on_live, "k").await, "live");
    assert_eq!(read(&on_staging, "live").await, "absent");
}

#[tokio::test(start_paused = true)]
async fn a_scan_that_began_under_a_wrong_guess_does_not_become_the_other_filter() {
    let (fleet, live, staging) = (Fleet::new(), Database::new("live"), Database::new("staging"));
    let _recorder = live.ready_node(&fleet, |cache| cache).await;
    staging.is_silent.store(true, Relaxed);
    let (shed, on_staging) = staging.node(&fleet, staging.filtered());
    sleep(seconds(2)).await;
    staging.is_silent.store(false, Relaxed);
    let on_staging = ready(&shed, on_staging).await;
    sleep(seconds(1)).await;

    let on_live = live.ready_node(&fleet, live.filtered()).await;
    for (rows, own) in [(&on_live, "live"), (&on_staging, "staging")] {
        // These use up the spot checks, which would find a hidden row.
        rows.get_many(&keys(0..20)).await.unwrap();
        assert_eq!(read(rows, own).await, own);
    }
    assert!(shed.status().caches[0].filter.as_ref().unwrap().active);
}

#[tokio::test(start_paused = true)]
async fn a_node_whose_database_is_silent_gets_shared_hits_after_a_second() {
    let (fleet, live) = (Fleet::new(), Database::new("live"));
    let first = live.ready_node(&fleet, |cache| cache).await;
    read(&first, "k").await;
    live.is_silent.store(true, Relaxed);

    let (started, (_shed, second)) = (Instant::now(), live.node(&fleet, |cache| cache));
    assert_eq!(read(&second, "k").await, "live");
    assert!(started.elapsed() < millis(1100));
    assert_eq!(live.rows.calls(), 1);
}

#[tokio::test(start_paused = true)]
async fn there_is_no_guess_while_the_question_waits_for_a_permit() {
    let (fleet, live, staging) = (Fleet::new(), Database::new("live"), Database::new("staging"));
    let on_live = live.ready_node(&fleet, |cache| cache).await;
    assert_eq!(read(&on_live, "live").await, "live");
    live.rows.set_delay(seconds(4));
    let mut slow = Vec::new();
    for key in keys(0..40) {
        slow.push(start_read(&on_live, &key));
        sleep(millis(10)).await;
    }

    let (_shed, on_staging) = staging.node(&fleet, |cache| cache);
    sleep(millis(2500)).await;
    assert!(
        !matches!(on_staging.get("live").await, Ok(Some(_))),
        "it read the other database's row"
    );
}

#[tokio::test(start_paused = true)]
async fn there_is_no_guess_where_two_databases_have_answered_at_one_url() {
    let (fleet, live, staging) = (Fleet::new(), Database::new("live"), Database::new("staging"));
    let _on_staging = staging.ready_node(&fleet, |cache| cache).await;
    let on_live = live.ready_node(&fleet, |cache| cache).await;
    assert_eq!(read(&on_live, "k").await, "live");

    staging.is_silent.store(true, Relaxed);
    let (_shed, newcomer) = staging.node(&fleet, |cache| cache);
    assert!(matches!(newcomer.get("k").await, Err(snowshed::Error::Timeout)));
}

#[tokio::test(start_paused = true)]
async fn each_database_and_each_version_has_one_poller() {
    let (fleet, live, staging) = (Fleet::new(), Database::new("live"), Database::new("staging"));
    let mut nodes = Vec::new();
    for (database, version) in [(&live, 1), (&live, 1), (&live, 2), (&staging, 1)] {
        let polls = Arc::new(AtomicUsize::new(0));
        let counted = polls.clone();
        let changes = Changes::new(move |_, _| {
            counted.fetch_add(1, Relaxed);
            now(Ok::<_, Infallible>(Vec::new()))
        });
        let rows = database.ready_node(&fleet, |cache| cache.version(version).changes(changes));
        nodes.push((rows.await, polls));
    }
    sleep(seconds(10)).await;
    let polled: Vec<_> = nodes.iter().map(|(_, polls)| polls.load(Relaxed) > 0).collect();
    assert_eq!(polled, [true, false, true, true]);
}
