//! Real Redis as people run it, and links to it that fail.

use snowshed::{Error, Shed, ShedBuilder, Source};
use testkit::{Cluster, CountingOrigin, Proxy, Redis, Sentinel, eventually_async};

use crate::fleet::*;

pub fn origin() -> CountingOrigin {
    CountingOrigin::with_rows(keys(0..200).into_iter().chain(["k".into()]).map(|key| (key, "v1")))
}

pub async fn node_with(builder: ShedBuilder, origin: &CountingOrigin) -> (Shed, Rows) {
    let shed = builder.build().unwrap();
    let rows = in_batches(shed.cache("rows"), origin);
    eventually_async("the node is ready", async || shed.ready().await.is_ok()).await;
    (shed, rows)
}

pub async fn node(url: String, origin: &CountingOrigin) -> Rows {
    node_with(Shed::builder().redis(url), origin).await.1
}

pub async fn all_read(rows: &Rows, expected: &str) {
    assert!(
        rows.get_many(&keys(0..200))
            .await
            .unwrap()
            .iter()
            .all(|row| row.as_deref().unwrap() == expected)
    );
}

pub async fn change_all(rows: &Rows, origin: &CountingOrigin, value: &str) {
    keys(0..200).iter().for_each(|key| origin.set(key, value));
    rows.invalidate_many(&keys(0..200)).await.unwrap();
}

#[tokio::test]
async fn a_node_starts_while_redis_is_down_and_retries_its_invalidations() {
    let (redis, origin) = (Redis::start(), origin());
    let proxy = Proxy::to(redis.port());
    let other = node(redis.url(), &origin).await;
    read(&other, "k").await;
    proxy.refuse();
    let shed = Shed::connect(&redis.url_through(proxy.port())).await.unwrap();
    let rows = in_batches(shed.cache("rows"), &origin);
    origin.set("k", "v2");
    assert_eq!(read(&rows, "k").await, "v2");
    assert!(!is_held(&rows, "k") && !shed.status().attached);
    assert!(matches!(rows.invalidate("k").await, Err(Error::Store(_))));
    assert_eq!(shed.status().pending_invalidations, 1);

    proxy.restore();
    eventually_async("the retry arrives", async || read(&other, "k").await == "v2").await;
    eventually_async("none is pending", async || shed.status().pending_invalidations == 0).await;
}

#[tokio::test]
async fn too_many_failed_invalidations_are_retried_as_a_cutover() {
    let (redis, origin) = (Redis::start(), origin());
    let proxy = Proxy::to(redis.port());
    let rows = node(redis.url(), &origin).await;
    read(&rows, "k").await;
    proxy.refuse();
    let writer = Shed::builder()
        .redis(redis.url_through(proxy.port()))
        .liveness(millis(200))
        .build()
        .unwrap();
    assert!(writer.invalidate("rows", &Vec::from_iter(0..150_000u32)).await.is_err());
    eventually_async("they are merged", async || writer.status().pending_invalidations == 1).await;
    origin.set("k", "v2");
    proxy.restore();
    eventually_async("the cutover arrives", async || read(&rows, "k").await == "v2").await;
}

#[tokio::test]
async fn a_node_whose_link_drops_serves_nothing_old_and_comes_back_warm() {
    let (redis, origin) = (Redis::start(), origin());
    let proxy = Proxy::to(redis.port());
    let (shed, cut_off) =
        node_with(Shed::builder().redis(redis.url_through(proxy.port())), &origin).await;
    let writer = node(redis.url(), &origin).await;
    cut_off.get_many(&keys(0..2)).await.unwrap();
    // Past the first epoch's wait, so that only the node's presence holds the writer back.
    writer.invalidate("k").await.unwrap();
    proxy.silence();
    origin.set("0", "v2");
    writer.invalidate("0").await.unwrap();
    assert_eq!(read(&cut_off, "0").await, "v2");

    proxy.restore();
    eventually_async("it attaches again", async || shed.status().attached).await;
    assert_eq!(read(&cut_off, "0").await, "v2");
    assert!(is_held(&cut_off, "1"));
}

#[tokio::test]
async fn a_reply_that_arrives_after_the_invalidation_never_enters_the_local_tier() {
    let (redis, origin) = (Redis::start(), origin());
    let proxy = Proxy::to(redis.port());
    let (slow, writer) =
        (node(redis.url_through(proxy.port()), &origin).await, node(redis.url(), &origin).await);
    writer.invalidate("k").await.unwrap();
    read(&writer, "k").await;
    read(&node(redis.url(), &origin).await, "k").await;
    read(&slow, "0").await;
    let held = proxy.hold_next_reply("e/rows/k");
    let early = start_read(&slow, "k");
    eventually_async("the reply is held", async || held.tripped()).await;
    origin.set("k", "v2");
    writer.invalidate("k").await.unwrap();
    proxy.release();
    finish(early).await;
    assert_eq!(read(&slow, "k").await, "v2");
}

#[tokio::test]
async fn a_caller_cancelled_with_its_claim_on_the_wire_leaves_no_lease() {
    let (redis, origin) = (Redis::start(), origin());
    let proxy = Proxy::to(redis.port());
    let rows = node(redis.url_through(proxy.port()), &origin).await;
    let held = proxy.hold_next("e/rows/k");
    let caller = start_read(&rows, "k");
    eventually_async("the request is held", async || held.tripped()).await;
    caller.abort();
    proxy.release();
    // A value lives for minutes, and a lease for seconds.
    let life = || redis.query::<i64>(&["TTL", "snowshed:e/rows/k"]).unwrap();
    eventually_async("the lease becomes a value", async || life() > 200).await;
    let touches = proxy.count("e/rows/k");
    tokio::time::sleep(LIVENESS / 3).await;
    assert_eq!((touches.hits(), origin.calls()), (0, 1));
}

#[tokio::test]
async fn one_failed_renewal_ends_no_lease() {
    let (redis, origin) = (Redis::start(), origin());
    let proxy = Proxy::to(redis.port());
    let (holder, waiter) =
        (node(redis.url_through(proxy.port()), &origin).await, node(redis.url(), &origin).await);
    let gate = origin.gate();
    let mut reads = vec![start_read(&holder, "k"), start_read(&holder, "0")];
    eventually_async("both load", async || origin.total_loads() == 2).await;
    let failed = proxy.fail_next("e/rows/k");
    reads.extend([start_read(&waiter, "k"), start_read(&waiter, "0")]);
    tokio::time::sleep(LIVENESS + seconds(1)).await;
    gate.release();
    for read in reads {
        assert_eq!(finish(read).await, "v1");
    }
    assert!(failed.tripped() && origin.total_loads() == 2);
}

#[tokio::test]
async fn lost_scripts_lost_connections_and_damaged_entries_reach_no_caller() {
    let (redis, origin) = (Redis::start(), origin());
    let (one, other) = (node(redis.url(), &origin).await, node(redis.url(), &origin).await);
    let faults: [&[&str]; 4] = [
        &["SCRIPT", "FLUSH"],
        &["CLIENT", "KILL", "TYPE", "normal"],
        &["CLIENT", "KILL", "TYPE", "pubsub"],
        &["SET", "snowshed:e/rows/7", "junk"],
    ];
    for (round, fault) in faults.into_iter().enumerate() {
        redis.command(fault);
        change_all(&one, &origin, &round.to_string()).await;
        redis.command(fault);
        all_read(&other, &round.to_string()).await;
        all_read(&one, &round.to_string()).await;
    }
}

#[tokio::test]
async fn a_full_redis_still_serves_hits_and_takes_invalidations() {
    let (redis, origin) = (Redis::start(), origin());
    let (one, other) = (node(redis.url(), &origin).await, node(redis.url(), &origin).await);
    read(&one, "k").await;
    read(&node(redis.url(), &origin).await, "k").await;
    redis.command(&["CONFIG", "SET", "maxmemory", "1"]);
    assert_eq!(
        other.get_each(&["k".into()], None).await[0].as_ref().unwrap().source,
        Source::Shared
    );
    all_read(&other, "v1").await;
    change_all(&one, &origin, "v2").await;
    all_read(&other, "v2").await;
    assert!(is_held(&other, "0"));
}

#[tokio::test]
async fn a_restored_backup_brings_no_deleted_value_back() {
    let (redis, origin) = (Redis::start(), origin());
    let rows = node(redis.url(), &origin).await;
    all_read(&rows, "v1").await;
    all_read(&node(redis.url(), &origin).await, "v1").await;
    redis.save();
    change_all(&rows, &origin, "v2").await;
    redis.restart();
    assert!(redis.query::<usize>(&["DBSIZE"]).unwrap() > 200);
    all_read(&rows, "v2").await;
    all_read(&node(redis.url(), &origin).await, "v2").await;
}

#[tokio::test]
async fn a_sentinel_failover_between_two_calls_reaches_no_caller() {
    let (sentinel, origin) = (Sentinel::start(), origin());
    let (one, other) = (node(sentinel.url(), &origin).await, node(sentinel.url(), &origin).await);
    all_read(&one, "v1").await;
    sentinel.fail_over();
    change_all(&other, &origin, "v2").await;
    all_read(&one, "v2").await;
}

#[tokio::test]
async fn a_batch_spans_a_clusters_slots_while_they_move_and_after_a_failover() {
    let (cluster, origin) = (Cluster::start(), origin());
    let (one, other) = (node(cluster.url(), &origin).await, node(cluster.url(), &origin).await);
    all_read(&one, "v1").await;
    all_read(&other, "v1").await;
    assert_eq!(origin.total_loads(), 200);
    for key in ["snowshed:e/rows/7", "snowshed:control/fleet"] {
        let migration = cluster.begin_migration(cluster.slot_of(key));
        change_all(&one, &origin, "before").await;
        all_read(&other, "before").await;
        migration.move_keys(1000);
        change_all(&one, &origin, "during").await;
        all_read(&other, "during").await;
        migration.finish();
    }
    cluster.fail_over(cluster.slot_of("snowshed:control/fleet"));
    change_all(&one, &origin, "after").await;
    all_read(&other, "after").await;
}

#[tokio::test]
async fn a_node_that_keeps_its_presence_but_can_get_no_permit_gives_up_in_time() {
    let (redis, origin) = (Redis::start(), origin());
    let (_, rows) = node_with(Shed::builder().redis(redis.url()), &origin).await;
    // Only the script that grants permits reads this field.
    redis.command(&["HSET", "snowshed:control/fleet", "permits:rows", "damaged"]);
    let read = tokio::time::timeout(testkit::PATIENCE, rows.get("k")).await;
    assert!(matches!(read, Ok(Err(Error::Overloaded))), "{read:?}");
}

#[test]
fn a_cache_that_outlives_its_runtime_fails_its_misses_with_or_without_redis() {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (redis, origin) = (Redis::start(), origin());
    let refusing = Proxy::to(redis.port());
    refusing.refuse();
    for url in [redis.url(), redis.url_through(refusing.port())] {
        let rows = runtime().block_on(async {
            let shed = Shed::connect(&url).await.unwrap();
            let rows = in_batches(shed.cache("rows"), &origin);
            assert_eq!(read(&rows, "k").await, "v1");
            rows
        });
        let miss = async { tokio::time::timeout(testkit::PATIENCE, rows.get("7")).await };
        assert!(matches!(runtime().block_on(miss), Ok(Err(Error::Closed))), "on {url}");
    }
}

#[tokio::test]
async fn a_crowd_of_fills_is_not_sent_on_a_connection_that_a_firewall_has_forgotten() {
    let (redis, origin) = (Redis::start(), origin());
    let proxy = Proxy::to(redis.port());
    let (shed, rows) =
        node_with(Shed::builder().redis(redis.url_through(proxy.port())), &origin).await;
    let other = node(redis.url(), &origin).await;
    rows.get_many(&keys(0..100)).await.unwrap();
    other.get_many(&keys(0..100)).await.unwrap();
    proxy.strand();
    // This gives the node's other connections time to fail and be replaced.
    rows.invalidate("k").await.ok();
    eventually_async("the node is back", async || {
        rows.invalidate("k").await.is_ok() && shed.status().attached
    })
    .await;
    rows.get_many(&keys(100..200)).await.unwrap();
    other.get_many(&keys(100..200)).await.unwrap();
    assert_eq!(origin.total_loads(), 200);
}

#[tokio::test]
async fn a_crowd_of_fills_is_stored_although_redis_takes_no_more_clients() {
    let (redis, origin) = (Redis::start(), origin());
    let proxy = Proxy::to(redis.port());
    // No other connection may time out, since it could not be made again.
    let patient = |url| Shed::builder().redis(url).liveness(seconds(30));
    let (_, rows) = node_with(patient(redis.url_through(proxy.port())), &origin).await;
    let (_, other) = node_with(patient(redis.url()), &origin).await;
    redis.command(&["CONFIG", "SET", "maxclients", "1"]);
    let connections = proxy.connections();
    rows.get_many(&keys(0..100)).await.unwrap();
    other.get_many(&keys(0..100)).await.unwrap();
    assert!(proxy.connections() > connections, "the fills tried no connection of their own");
    assert_eq!(origin.total_loads(), 100);
}
