//! Following PostgreSQL, on three nodes that each hold the changed keys.

use std::process::Command;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use snowshed::{Cache, Follow, Following, Shed, ShedBuilder};
use snowshed_origins::{
    DatabaseFollower, FollowedCache, KeyRule, KeySettings, KeyType, Origin, SourceSettings,
};
use testkit::Postgres;

use super::{on, redis};
use crate::database::Database;
use crate::machine::{self, Core};
use crate::measure::{medians, open_loop, percentile, seconds};
use crate::table::Row;
use crate::table::Unit::{Bytes, PerSecond, Seconds};

const PASS: Duration = Duration::from_secs(3);
pub(super) const BACKLOG: u64 = 300_000;
pub(super) const ROWS_IN_A_COMMIT: u64 = 100;

pub(super) struct Node {
    pub shed: Shed,
    items: Cache<Vec<u8>, Vec<u8>>,
    following: Following,
}

pub async fn run() {
    let (database, redis) = (Database::with(0..BACKLOG).await, redis());
    // Its peer gets the same URL.
    let url = database.postgres.url() + "?sslmode=disable";
    let fleet = start(&database.postgres, &url, || on(&redis)).await;
    let at_the_start = cutovers(&fleet);

    let [p50, p99] = medians(3, async || commit_to_invalidated(&database, &fleet).await).await;
    let what = "Commit to invalidated on 3 nodes, 1,000 transactions a second";
    Row::new(format!("{what}, p50"), Seconds, p50).at_most(0.002).print();
    Row::new(format!("{what}, p99"), Seconds, p99).at_most(0.01).print();

    let [ours, theirs] = medians(3, async || backlog(&database, &url, &fleet).await).await;
    let row = || Row::new("Following a backlog on 3 nodes, rows", PerSecond, ours);
    row().beside("`pg_recvlogical`", theirs).times(0.7).print();
    row().at_least(100_000.0).print();
    assert_eq!(cutovers(&fleet), at_the_start, "rows were not followed one by one");
}

/// Three nodes that follow the table `items`.
pub(super) async fn start(
    database: &testkit::Database,
    url: &str,
    node: impl Fn() -> ShedBuilder,
) -> Vec<Node> {
    let mut fleet = Vec::new();
    for _ in 0..3 {
        fleet.push(Node::start(database, url, node()).await);
    }
    testkit::eventually_async("a node leads", async || {
        fleet.iter().all(|node| !node.following.status().behind)
    })
    .await;
    fleet
}

pub(super) fn cutovers(fleet: &[Node]) -> u64 {
    fleet.iter().flat_map(|node| node.following.status().cutovers.into_values()).sum()
}

impl Node {
    async fn start(database: &testkit::Database, url: &str, shed: ShedBuilder) -> Self {
        let origin = Origin::from_url(url).expect("a URL");
        let key = KeySettings { kind: Some(KeyType::Int), ..KeySettings::default() };
        let settings = SourceSettings {
            query: Some("SELECT id, body FROM items WHERE id = :key".into()),
            key: KeyRule::new(&key).expect("a rule"),
            followed_as: Some("item".into()),
            ..SourceSettings::default()
        };
        let source = origin.source(&settings).expect("a source");
        let cache =
            FollowedCache { name: "item".into(), source: source.clone(), has_filter: false };
        let follower = DatabaseFollower::new(&origin).expect("a follower").cache(cache);
        database.execute(&follower.setup().await.expect("the SQL"));

        let shed = shed.build().expect("valid settings");
        let budget = origin.identify(shed.origin("shop")).build();
        let items = shed.cache("item").origin(&budget).key(source.key_rule()).build_with(source);
        // The backlog holds the log up on purpose.
        let follow = Follow::new(&budget, &follower.fingerprint()).max_lag(Duration::from_secs(60));
        let following = shed.follow(follow.cache(&items), follower);
        shed.ready().await.expect("the node attaches");
        Self { shed, items, following }
    }
}

fn key(id: impl ToString) -> Vec<u8> {
    id.to_string().into()
}

pub(super) async fn hold(fleet: &[Node], keys: impl Iterator<Item = Vec<u8>> + Clone) {
    join_all(fleet.iter().map(async |node| node.items.warm(keys.clone()).await.expect("warming")))
        .await;
    let is_held =
        |key: Vec<u8>| fleet.iter().all(|node| node.items.peek(&key, |_, _| ()).is_some());
    assert!(keys.into_iter().all(is_held), "a node lacks a warmed key");
}

/// From the return of each commit until no node holds its key.
async fn commit_to_invalidated(database: &Database, fleet: &[Node]) -> [f64; 2] {
    hold(fleet, (0..PASS.as_millis()).map(key)).await;
    let times = open_loop(PASS, |id| {
        let caches: Vec<_> = fleet.iter().map(|node| node.items.clone()).collect();
        let pool = database.pool.clone();
        async move {
            let client = pool.get().await.expect("a connection");
            let update = format!(
                "SET LOCAL synchronous_commit = on; UPDATE items SET body = reverse(body) || '!' WHERE id = {id}"
            );
            client.batch_execute(&update).await.expect("an update");
            let (committed, key) = (Instant::now(), key(id));
            drop(client);
            while caches.iter().any(|cache| cache.peek(&key, |_, _| ()).is_some()) {
                assert!(committed.elapsed() < testkit::PATIENCE, "a change was missed");
                std::thread::yield_now();
                tokio::task::yield_now().await;
            }
            committed.elapsed().as_secs_f64()
        }
    })
    .await;
    [percentile(times.clone(), 50), percentile(times, 99)]
}

/// The keys of a backlog that the nodes hold.
pub(super) fn sample() -> impl Iterator<Item = Vec<u8>> + Clone {
    (0..BACKLOG).step_by(100).map(key)
}

/// How many seconds the fleet takes to follow a backlog.
pub(super) async fn catch_up(fleet: &[Node]) -> f64 {
    let time = seconds(async { fleet[0].shed.sync().await.expect("a sync") }).await;
    let is_held =
        |key: Vec<u8>| fleet.iter().any(|node| node.items.peek(&key, |_, _| ()).is_some());
    assert!(!sample().any(is_held), "a change was missed");
    time
}

/// Both sides read the same log, which is written while the process that sends it is stopped.
async fn backlog(database: &Database, url: &str, fleet: &[Node]) -> [f64; 2] {
    hold(fleet, sample()).await;
    let client = database.pool.get().await.expect("a connection");
    let sender = database.postgres.value("SELECT active_pid FROM pg_replication_slots");
    let signal =
        |name| machine::output(Command::new("sh").args(["-c", &format!("kill -{name} {sender}")]));
    let run = async |sql: &str| client.batch_execute(sql).await.expect("SQL");
    run("ALTER SYSTEM SET max_wal_size = '4GB'").await;
    run("SELECT pg_reload_conf(), pg_create_logical_replication_slot('peer', 'pgoutput')").await;
    signal("STOP");
    run(&format!(
        "DO $$ BEGIN FOR low IN 0..{BACKLOG} - 1 BY {ROWS_IN_A_COMMIT} LOOP
            UPDATE items SET body = reverse(body) || '!' WHERE id >= low AND id < low + {ROWS_IN_A_COMMIT};
            COMMIT;
        END LOOP; END $$"
    ))
    .await;
    let end = database
        .postgres
        .value("SET synchronous_commit = on; SELECT pg_logical_emit_message(true, '', '')");
    signal("CONT");
    let ours = catch_up(fleet).await;

    let mut peer = Command::new(Postgres::program("pg_recvlogical"));
    peer.args(["--dbname", url, "--slot=peer", "--start", "--endpos", &end]);
    peer.args(
        "--file=/dev/null --fsync-interval=0 -o proto_version=1 -o publication_names=snowshed"
            .split(' '),
    );
    let started = Instant::now();
    let peer =
        tokio::task::spawn_blocking(move || Core::Client.start(|| machine::output(&mut peer)));
    peer.await.expect("pg_recvlogical");
    let theirs = started.elapsed().as_secs_f64();
    let drop_slot = "SELECT pg_drop_replication_slot('peer')";
    testkit::eventually_async("it has gone", async || {
        client.batch_execute(drop_slot).await.is_ok()
    })
    .await;
    [ours, theirs].map(|time| BACKLOG as f64 / time)
}

/// What `setup` adds to the log, for rows of an integer and 100 bytes, without full-page images.
pub async fn log_size() {
    const ROWS: u32 = 20_000;
    let server = Postgres::start();
    let database = server.database();
    let measure = |level: &str, setup: &str| {
        database.execute(&format!("ALTER SYSTEM SET wal_level = {level}"));
        server.restart();
        database.execute(&format!(
            "DROP TABLE IF EXISTS items; CREATE TABLE items (id bigint PRIMARY KEY, stock int, body text) WITH (fillfactor = 50);
             {setup}"
        ));
        [
            format!("INSERT INTO items SELECT n, 0, rpad(n::text, 100, '.') FROM generate_series(1, {ROWS}) n"),
            "UPDATE items SET stock = 1".into(),
            "DELETE FROM items".into(),
        ]
        .map(|write| {
            let before = database.value("SELECT pg_current_wal_insert_lsn()");
            let size = format!("{write}; SELECT pg_current_wal_insert_lsn() - '{before}'");
            database.value(&size).parse::<f64>().expect("a size") / f64::from(ROWS)
        })
    };
    let plain = measure("replica", "");
    let followed = measure(
        "logical",
        "ALTER TABLE items REPLICA IDENTITY FULL; CREATE PUBLICATION snowshed FOR TABLE items",
    );
    for (at, write) in ["insert", "update of one integer", "delete"].into_iter().enumerate() {
        Row::new(format!("PostgreSQL's log after `setup`, for each {write}"), Bytes, followed[at])
            .beside("before", plain[at])
            .print();
    }
}
