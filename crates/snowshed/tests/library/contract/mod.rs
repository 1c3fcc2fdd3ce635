//! One suite for every store.

mod entries;
mod fleet;
mod shares;

use std::sync::Arc;
use std::time::Duration;

use snowshed::Timestamp;
use snowshed::testing::Embedded;
use snowshed::testing::*;
use snowshed::testing::{Redis, Settings};
use testkit::{PATIENCE, eventually_async};
use tokio::sync::mpsc;

use self::entries::*;
use self::fleet::*;
use self::shares::*;

const WRITER: u64 = 9;
const LONG: Duration = Duration::from_secs(60);

/// A store, and the ways in which it can lose things.
pub struct Subject {
    store: Arc<dyn Store>,
    flush: Box<dyn Fn()>,
    /// Keeps the data, under a new replication id.
    restart: Box<dyn Fn()>,
}

fn embedded() -> Subject {
    let store = Arc::new(Embedded::starting_at(Timestamp::now(), 1));
    let (flushed, restarted) = (store.clone(), store.clone());
    let restart = Box::new(move || restarted.restore(restarted.backup()));
    Subject { store, flush: Box::new(move || flushed.flush()), restart }
}

fn on_redis(url: String, on_primaries: impl Fn(&[&str]) + 'static) -> Subject {
    let settings = Settings { url, ..Settings::default() };
    let store = Arc::new(Redis::new(&settings, "contract", LONG).unwrap());
    let run = std::rc::Rc::new(on_primaries);
    let flush = run.clone();
    let restart = Box::new(move || run(&["DEBUG", "CHANGE-REPL-ID"]));
    Subject { store, flush: Box::new(move || flush(&["FLUSHALL"])), restart }
}

fn standalone() -> Subject {
    let redis = testkit::Redis::with(&["--enable-debug-command", "local"]);
    on_redis(redis.url(), move |words| drop(redis.command(words)))
}

fn cluster() -> Subject {
    let cluster = testkit::Cluster::start();
    on_redis(cluster.url(), move |words| drop(cluster.on_primaries(words)))
}

macro_rules! contract {
    ($($test:ident),* $(,)?) => {
        mod embedded {
            $(#[tokio::test] async fn $test() { super::$test(&super::embedded()).await })*
        }
        mod redis {
            $(#[tokio::test] async fn $test() { super::$test(&super::standalone()).await })*
        }
        /// A cluster is slow to start, so they share one.
        #[tokio::test]
        async fn a_cluster_keeps_the_whole_contract() {
            let subject = cluster();
            $((subject.flush)(); $test(&subject).await;)*
        }
    };
}

contract!(
    only_the_first_claim_gets_the_lease_and_its_fill_wakes_the_rest,
    inspecting_shows_a_slot_and_leaves_it_as_it_was,
    any_bytes_come_back_as_they_are,
    a_fill_after_a_delete_is_refused,
    a_lease_that_ran_out_is_taken_over_and_its_holder_fenced,
    stamps_live_side_by_side_until_one_delete_ends_them,
    a_refresh_leases_beside_the_value_and_its_failure_keeps_it,
    an_error_reaches_waiters_and_pauses_loads_only_when_repeated,
    a_fill_for_waiters_is_kept_only_if_there_are_some,
    nothing_counts_under_another_replication_id,
    a_fill_for_a_lease_from_another_primary_is_never_read,
    the_log_is_consecutive_and_pushed,
    a_trimmed_log_shows_a_gap,
    a_round_waits_for_every_present_node_and_gathers_the_next,
    a_round_ends_without_a_node_that_leaves_or_runs_out_of_presence,
    a_record_is_taken_only_from_a_writer_that_has_read_the_catalog,
    permits_are_bounded_and_go_to_whoever_waited_longest,
    permits_keep_to_the_rate,
    each_lane_leaves_room_for_the_others,
    idle_connections_keep_their_permits_until_another_node_needs_them,
    a_node_from_another_epoch_holds_every_permit_until_it_reports,
    blobs_can_be_read_in_part_and_deleted,
);

fn key(text: &str) -> StoreKey {
    text.as_bytes().into()
}

fn lease(stamp: u64, token: u64) -> Lease {
    Lease { key: key("k"), stamp, token }
}

fn claim(lease: Lease) -> Claim {
    Claim::first(lease)
}

fn value(bytes: &[u8]) -> Ending {
    Ending::Fill { bytes: bytes.into(), life: LONG, ends: None }
}

fn value_of(claimed: Claimed) -> Vec<u8> {
    let Claimed::Hit { bytes, .. } = claimed else { panic!("not a hit: {claimed:?}") };
    bytes
}

fn granted(counts: &[u32], recalled: u32) -> Grant {
    Grant::Permits { granted: counts.into(), recalled }
}

fn permit_request(node: u64, epoch: u64, serial: u64, held: u32, wanted: u32) -> PermitRequest {
    PermitRequest {
        origin: "db".into(),
        node,
        epoch,
        serial,
        lanes: vec![LaneRequest { lane: LaneId(1), held, wanted }],
        kept: 0,
        is_shared: false,
        limit: 4,
        per_second: None,
    }
}

impl Subject {
    async fn ask(&self, claim: Claim) -> Claimed {
        self.store.claim(&[claim], LONG).await.remove(0).unwrap()
    }

    async fn claim(&self, stamp: u64, token: u64) -> Claimed {
        self.ask(claim(lease(stamp, token))).await
    }

    async fn settle(&self, lease: Lease, ending: Ending) -> bool {
        self.store
            .settle(&[Settlement { lease, ending, for_waiters: false }])
            .await
            .remove(0)
            .unwrap()
    }

    async fn fill(&self, stamp: u64, bytes: &[u8]) {
        assert_eq!(self.claim(stamp, 99).await, Claimed::Leased);
        assert!(self.settle(lease(stamp, 99), value(bytes)).await);
    }

    async fn renew(&self, node: u64, from: Position) -> Page {
        let renewal = Renewal { node, liveness: LONG, longest: LONG, from, ..Renewal::default() };
        self.store.renew(&renewal).await.unwrap()
    }

    async fn append(&self, record: &[u8], cutovers: &[&str]) -> Receipt {
        let cutovers = cutovers.iter().map(|&cache| cache.into()).collect();
        let mut append = Append {
            writer: WRITER,
            record: record.into(),
            cutovers,
            longest: LONG,
            ..Append::default()
        };
        loop {
            match self.store.append(&append).await.unwrap() {
                Appended::Done(receipt) => return receipt,
                Appended::CatalogUnread(page) => append.catalog = page.end,
            }
        }
    }

    /// The nodes that the round under way waits for.
    async fn awaited(&self) -> Vec<u64> {
        let nodes = self.store.nodes().await.unwrap().into_iter();
        let mut awaited: Vec<_> = nodes.filter(|it| it.report_due).map(|it| it.node).collect();
        awaited.sort();
        awaited
    }

    async fn permits(&self, request: PermitRequest) -> Grant {
        self.store.permits(&request).await.unwrap()
    }

    async fn listen(&self, node: u64) -> Pushes {
        let (store, (sender, pushes)) = (self.store.clone(), mpsc::unbounded_channel());
        tokio::spawn(async move {
            store.listen(node, Arc::new(move |push| drop(sender.send(push)))).await
        });
        let mut pushes = Pushes(pushes);
        pushes.expect(Push::Listening).await;
        pushes
    }
}

struct Pushes(mpsc::UnboundedReceiver<Push>);

impl Pushes {
    async fn expect(&mut self, expected: Push) {
        let arrival = async { while self.0.recv().await.unwrap() != expected {} };
        tokio::time::timeout(PATIENCE, arrival).await.unwrap_or_else(|_| panic!("no {expected:?}"));
    }
}
