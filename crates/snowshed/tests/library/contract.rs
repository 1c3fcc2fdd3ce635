//! One suite for every store.

use std::sync::Arc;
use std::time::Duration;

use snowshed::Timestamp;
use snowshed::store::embedded::Embedded;
use snowshed::store::redis::{Redis, Settings};
use snowshed::store::*;
use testkit::{PATIENCE, eventually_async};
use tokio::sync::mpsc;

const LONG: Duration = Duration::from_secs(60);

/// A store, and the ways in which it can lose things.
struct Subject {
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
    any_bytes_come_back_as_they_are_and_apart_from_absence,
    a_fill_after_a_delete_is_refused,
    a_lease_that_ran_out_is_taken_over_and_its_holder_fenced,
    stamps_live_side_by_side_until_one_delete_ends_them,
    a_refresh_leases_beside_the_value_and_its_failure_keeps_it,
    an_error_reaches_waiters_and_pauses_loads_only_when_repeated,
    a_fill_for_waiters_is_kept_only_if_there_are_some,
    nothing_counts_under_another_replication_id,
    the_log_is_consecutive_and_pushed,
    a_trimmed_log_shows_a_gap,
    a_receipt_lists_those_who_are_present,
    permits_are_bounded_and_go_to_whoever_waited_longest,
    permits_keep_to_the_rate,
    blobs_can_be_read_in_part_and_deleted,
);

fn key(text: &str) -> StoreKey {
    text.as_bytes().into()
}

fn lease(stamp: u64, token: u64) -> Lease {
    Lease { key: key("k"), stamp, token }
}

fn claim(lease: Lease) -> Claim {
    Claim { lease, fresh_for: Duration::ZERO, failures_seen: None }
}

fn value(bytes: &[u8]) -> Ending {
    Ending::Fill(Fill { value: Some(bytes.into()), life: LONG, firm: false }, None)
}

fn value_of(claimed: Claimed) -> Option<Vec<u8>> {
    let Claimed::Hit(fill) = claimed else { panic!("not a hit: {claimed:?}") };
    fill.value
}

fn permit_request(node: u64, epoch: u64, serial: u64, held: u32, wanted: u32) -> PermitRequest {
    PermitRequest {
        origin: "db".into(),
        node,
        epoch,
        serial,
        held,
        wanted,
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
        let renewal = Renewal { node, liveness: LONG, longest: LONG, from, permits: Vec::new() };
        self.store.renew(&renewal).await.unwrap()
    }

    async fn append(&self, record: &[u8], cutovers: &[&str]) -> Receipt {
        let cutovers = cutovers.iter().map(|&cache| cache.into()).collect();
        self.store.append(&Append { record: record.into(), cutovers, longest: LONG }).await.unwrap()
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

async fn only_the_first_claim_gets_the_lease_and_its_fill_wakes_the_rest(it: &Subject) {
    let mut pushes = it.listen(1).await;
    assert_eq!(it.claim(1, 10).await, Claimed::Leased);
    assert!(matches!(it.claim(1, 11).await, Claimed::Busy { token: 10, failures: 0, .. }));
    assert!(!it.settle(lease(1, 11), value(b"intruder")).await);
    assert!(it.settle(lease(1, 10), value(b"row")).await);
    pushes.expect(Push::Wake(vec![key("k")])).await;
    assert_eq!(value_of(it.claim(1, 12).await).unwrap(), b"row");
}

async fn any_bytes_come_back_as_they_are_and_apart_from_absence(it: &Subject) {
    let mut values =
        vec![None, Some(vec![]), Some(b"null".into()), Some(vec![0; 43]), Some(vec![255; 1 << 20])];
    values.extend((0..1200).map(|number: u32| Some(number.to_string().into())));
    let leases = (0..values.len())
        .map(|index| Lease { key: key(&format!("{{{index}}} \0")), ..lease(1, 1) });
    let claims: Vec<_> = leases.map(claim).collect();
    assert!(
        it.store
            .claim(&claims, LONG)
            .await
            .iter()
            .all(|answer| matches!(answer, Ok(Claimed::Leased)))
    );
    let settlement = |(claim, value): (&Claim, &Option<Vec<u8>>)| {
        let ending = Ending::Fill(Fill { value: value.clone(), life: LONG, firm: false }, None);
        Settlement { lease: claim.lease.clone(), ending, for_waiters: false }
    };
    let settlements: Vec<_> = claims.iter().zip(&values).map(settlement).collect();
    assert!(it.store.settle(&settlements).await.into_iter().all(Result::unwrap));
    // Redis answers the first by script, having just seen only misses, and the second by plain reads.
    for _ in 0..2 {
        let read: Vec<_> = it
            .store
            .claim(&claims, LONG)
            .await
            .into_iter()
            .map(|hit| value_of(hit.unwrap()))
            .collect();
        assert!(read == values);
    }
}

async fn a_fill_after_a_delete_is_refused(it: &Subject) {
    it.claim(1, 10).await;
    it.store.delete(&[key("k")]).await.unwrap();
    assert!(!it.store.extend(&[lease(1, 10)], LONG).await.remove(0).unwrap());
    assert!(!it.settle(lease(1, 10), value(b"old")).await);
    assert_eq!(it.claim(1, 11).await, Claimed::Leased);
    assert!(!it.settle(lease(1, 10), value(b"old")).await);
}

async fn a_lease_that_ran_out_is_taken_over_and_its_holder_fenced(it: &Subject) {
    it.store.claim(&[claim(lease(1, 10))], Duration::from_secs(30)).await;
    assert!(it.store.extend(&[lease(1, 10)], LONG).await.remove(0).unwrap());
    assert!(
        matches!(it.claim(1, 11).await, Claimed::Busy { remaining, .. } if remaining > LONG / 2 && remaining <= LONG)
    );
    it.store.extend(&[lease(1, 10)], Duration::from_millis(5)).await;
    eventually_async("the lease runs out", async || it.claim(1, 11).await == Claimed::Leased).await;
    assert!(!it.settle(lease(1, 10), value(b"old")).await);
    assert!(it.settle(lease(1, 11), value(b"new")).await);
}

async fn stamps_live_side_by_side_until_one_delete_ends_them(it: &Subject) {
    for stamp in 0..=SLOTS as u8 {
        it.fill(stamp.into(), &[stamp]).await;
    }
    for stamp in 1..=SLOTS as u8 {
        assert_eq!(value_of(it.claim(stamp.into(), 1).await).unwrap(), [stamp]);
    }
    assert_eq!(it.claim(0, 1).await, Claimed::Leased, "the oldest gave way");
    it.store.delete(&[key("k")]).await.unwrap();
    assert_eq!((it.claim(3, 2).await, it.claim(4, 3).await), (Claimed::Leased, Claimed::Leased));
}

async fn a_refresh_leases_beside_the_value_and_its_failure_keeps_it(it: &Subject) {
    it.fill(1, b"row").await;
    let refresh = |token| Claim { fresh_for: 2 * LONG, ..claim(lease(1, token)) };
    assert_eq!(it.ask(refresh(10)).await, Claimed::Leased);
    assert_eq!(value_of(it.claim(1, 11).await).unwrap(), b"row");
    assert!(it.settle(lease(1, 10), Ending::Fail(b"down".into())).await);
    assert_eq!(value_of(it.claim(1, 11).await).unwrap(), b"row");

    assert_eq!(it.ask(refresh(12)).await, Claimed::Leased);
    it.settle(
        lease(1, 12),
        Ending::Fill(
            Fill { value: Some(b"firm".into()), life: 3 * LONG, firm: true },
            Some(Timestamp::now() + LONG),
        ),
    )
    .await;
    assert!(
        matches!(it.ask(refresh(13)).await, Claimed::Hit(Fill { firm: true, life, .. }) if life < 2 * LONG)
    );
}

async fn an_error_reaches_waiters_and_pauses_loads_only_when_repeated(it: &Subject) {
    it.claim(1, 10).await;
    it.settle(lease(1, 10), Ending::Fail(b"down".into())).await;
    assert_eq!(it.claim(1, 11).await, Claimed::Leased, "a new reader tries again");
    let waiter = Claim { failures_seen: Some(0), ..claim(lease(1, 12)) };
    assert_eq!(it.ask(waiter).await, Claimed::Failed(b"down".into()));

    let mut paused = false;
    for _ in 0..10 {
        it.settle(lease(1, 11), Ending::Fail(b"down".into())).await;
        paused = it.claim(1, 11).await == Claimed::Failed(b"down".into());
        if paused {
            break;
        }
    }
    assert!(paused);
    eventually_async("the pause ends", async || it.claim(1, 13).await == Claimed::Leased).await;
}

async fn a_fill_for_waiters_is_kept_only_if_there_are_some(it: &Subject) {
    let settle =
        |token| [Settlement { lease: lease(1, token), ending: value(b"row"), for_waiters: true }];
    it.claim(1, 10).await;
    it.store.settle(&settle(10)).await;
    assert_eq!(it.claim(1, 11).await, Claimed::Leased);
    it.claim(1, 12).await;
    it.store.settle(&settle(11)).await;
    assert!(matches!(it.claim(1, 12).await, Claimed::Hit(fill) if fill.life <= WAITERS_LIFE));
}

async fn nothing_counts_under_another_replication_id(it: &Subject) {
    it.fill(1, b"row").await;
    it.claim(2, 10).await;
    let before = it.renew(1, Position::default()).await.head;
    (it.restart)();
    assert!(!it.settle(lease(2, 10), value(b"row")).await);
    assert_eq!(it.claim(1, 11).await, Claimed::Leased);
    let receipt = it.append(b"x", &[]).await;
    assert!(receipt.at.epoch != before.epoch && receipt.present.is_empty() && receipt.age < LONG);
}

async fn the_log_is_consecutive_and_pushed(it: &Subject) {
    let (mut reader, mut writer) = (it.listen(1).await, it.listen(2).await);
    let start = it.renew(1, Position::default()).await;
    assert_eq!(start.records, Records::Gap(vec![]));
    assert!(start.time.duration_since(Timestamp::now()).unsigned_abs() < LONG);
    it.append(b"one", &[]).await;
    let at = it.append(b"two", &["rate"]).await.at;
    assert_eq!(at, Position { index: 2, ..start.head });
    reader.expect(Push::Record(at, b"two".into())).await;
    it.store.acknowledge(1, at, &[2]).await.unwrap();
    writer.expect(Push::Acknowledged(1, at)).await;

    assert_eq!(
        it.renew(1, start.head).await.records,
        Records::Following(vec![b"one".into(), b"two".into()])
    );
    assert_eq!(
        it.renew(3, Position::default()).await.records,
        Records::Gap(vec![("rate".into(), 2)])
    );
    (it.flush)();
    let after = it.renew(1, at).await;
    assert!(
        after.head.epoch != at.epoch && after.records == Records::Gap(vec![]) && after.nodes == [1]
    );
    writer.expect(Push::Epoch).await;
}

async fn a_trimmed_log_shows_a_gap(it: &Subject) {
    let start = it.renew(1, Position::default()).await.head;
    for _ in 0..=LOG_BYTES / PAGE_BYTES {
        it.append(&vec![7; PAGE_BYTES], &[]).await;
    }
    assert!(matches!(it.store.read_log(start).await.unwrap().records, Records::Gap(_)));
    let page = it.store.read_log(Position { index: 1, ..start }).await.unwrap();
    assert!(matches!(page.records, Records::Following(records) if records.len() == 1));
}

async fn a_receipt_lists_those_who_are_present(it: &Subject) {
    let mut pushes = it.listen(1).await;
    let brief = Duration::from_millis(5);
    let renewal = Renewal {
        node: 3,
        liveness: brief,
        longest: 2 * LONG,
        from: Position::default(),
        permits: vec![],
    };
    it.store.renew(&renewal).await.unwrap();
    it.renew(1, Position::default()).await;
    it.renew(2, Position::default()).await;
    it.store.leave(2).await.unwrap();
    pushes.expect(Push::Left(2)).await;
    eventually_async("the brief presence ends", async || {
        it.append(b"x", &[]).await.present.len() == 1
    })
    .await;
    let receipt = it.append(b"x", &[]).await;
    assert!(matches!(receipt.present[..], [(1, left)] if left > LONG / 2 && left <= LONG));
    assert_eq!(receipt.longest, 2 * LONG);
}

async fn permits_are_bounded_and_go_to_whoever_waited_longest(it: &Subject) {
    let mut pushes = it.listen(2).await;
    let epoch = it.renew(1, Position::default()).await.head.epoch;
    assert_eq!(it.permits(permit_request(2, epoch, 1, 0, 1)).await, Grant::Refused, "not present");
    let permits = vec![("db".into(), 1)];
    it.store
        .renew(&Renewal {
            node: 2,
            liveness: LONG,
            longest: LONG,
            from: Position::default(),
            permits,
        })
        .await
        .unwrap();
    assert_eq!(
        it.permits(permit_request(1, epoch ^ 1, 1, 0, 9)).await,
        Grant::Refused,
        "another epoch"
    );
    assert_eq!(it.permits(permit_request(1, epoch, 2, 0, 3)).await, Grant::Permits(3));
    assert_eq!(it.permits(permit_request(1, epoch, 1, 0, 0)).await, Grant::Refused, "late");

    assert_eq!(it.permits(permit_request(2, epoch, 2, 1, 1)).await, Grant::Permits(0));
    assert_eq!(it.permits(permit_request(1, epoch, 3, 2, 1)).await, Grant::Permits(0), "set aside");
    pushes.expect(Push::Permits).await;
    assert_eq!(it.permits(permit_request(2, epoch, 3, 1, 1)).await, Grant::Permits(1));
    it.store.leave(2).await.unwrap();
    assert_eq!(it.permits(permit_request(1, epoch, 4, 2, 9)).await, Grant::Permits(2));
}

async fn permits_keep_to_the_rate(it: &Subject) {
    let epoch = it.renew(1, Position::default()).await.head.epoch;
    let started = std::time::Instant::now();
    let mut granted = 0;
    for serial in 1..=50 {
        let request =
            PermitRequest { per_second: Some(40), ..permit_request(1, epoch, serial, 0, 4) };
        let Grant::Permits(more) = it.permits(request).await else { panic!("refused") };
        granted += more;
    }
    assert!((2..=3 + started.elapsed().as_millis() as u32 / 25).contains(&granted), "{granted}");
}

async fn blobs_can_be_read_in_part_and_deleted(it: &Subject) {
    let blob = key("blob");
    it.store.write_blob(&blob, b"abcdef", Some(LONG)).await.unwrap();
    assert_eq!(it.store.read_blob(&blob, None).await.unwrap(), b"abcdef");
    assert_eq!(it.store.read_blob(&blob, Some(2)).await.unwrap(), b"ab");
    it.store.delete(std::slice::from_ref(&blob)).await.unwrap();
    assert_eq!(it.store.read_blob(&blob, None).await.unwrap(), b"");
    it.store.write_blob(&blob, b"brief", Some(Duration::from_millis(5))).await.unwrap();
    eventually_async("it expires", async || {
        it.store.read_blob(&blob, None).await.unwrap().is_empty()
    })
    .await;
}
