//! A fleet's connections to its database: how many it has, and what it does when they go wrong.

use std::time::{Duration, Instant};

use testkit::{Database, MariaDb, PgBouncer, Postgres, Proxy, Redis, eventually};

use crate::client::Client;
use crate::node::{Node, fleet};

/// A cache `job`, whose loads run `work` for each row.
fn jobs(database: &Database, origin: &str, work: &str) -> String {
    let rows: Vec<_> = (0..200).map(|id| format!("({id})")).collect();
    database.execute(&format!(
        "CREATE TABLE jobs (id int PRIMARY KEY); INSERT INTO jobs VALUES {}",
        rows.join(",")
    ));
    format!(
        "origin.db = {{ {origin} }}
         [cache.job]
         origin = 'db'
         key.type = 'int'
         query = 'SELECT id, {work} AS work FROM jobs WHERE id IN (:keys)'"
    )
}

/// Reads each key once the one before has its permit, so that they are not batched.
fn one_call_each(node: &Node, keys: std::ops::Range<u64>) -> Vec<(u64, Client)> {
    let calls = || node.status()["origins"][0]["calls"].as_u64().unwrap();
    let start = |key| {
        let (before, mut client) = (calls(), node.client());
        client.send(&format!("GET job:{key}")).unwrap();
        eventually("the load starts", || calls() > before);
        (key, client)
    };
    keys.map(start).collect()
}

#[track_caller]
fn assert_answered(reads: Vec<(u64, Client)>) {
    for (key, mut client) in reads {
        assert_eq!(client.receive().unwrap().number("id"), key);
    }
}

fn is_postgres(database: &Database) -> bool {
    database.url().starts_with("postgres")
}

/// The server's ids of the nodes' sessions on `database`: all, or those that are running a load.
fn sessions(database: &Database, only_loading: bool) -> Vec<String> {
    let (all, loading) = match is_postgres(database) {
        true => (
            "pid FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'snowshed'",
            "state = 'active' AND query LIKE '%AS work%'",
        ),
        false => (
            "ID FROM information_schema.PROCESSLIST WHERE DB = DATABASE() AND ID <> CONNECTION_ID()",
            "INFO LIKE '%AS work%'",
        ),
    };
    let condition = if only_loading { loading } else { "true" };
    database.query(&format!("SELECT {all} AND {condition} ORDER BY 1")).concat()
}

#[test]
fn ten_nodes_that_burst_in_turn_share_their_connections_and_hold_none_once_quiet() {
    let (redis, database) = (Redis::start(), Postgres::shared().database());
    database.execute(
        "CREATE TABLE gate AS SELECT 0 AS open_below;
         CREATE FUNCTION pass(id int) RETURNS int AS $$ BEGIN
           WHILE id >= (SELECT open_below FROM gate) LOOP PERFORM pg_sleep(0.05); END LOOP; RETURN 1;
         END $$ LANGUAGE plpgsql",
    );
    let origin = format!("url = '{}', timeout = '1m'", database.url());
    let nodes = fleet::<10>(&redis.url(), &jobs(&database, &origin, "pass(id)"));
    for (node, busy) in nodes.iter().zip(1..) {
        let reads = one_call_each(node, 16 * (busy - 1)..16 * busy);
        eventually("all of its queries run", || sessions(&database, true).len() == 16);
        let open = sessions(&database, false).len() as u64;
        println!("{open} connections after a burst on each of {busy} nodes");
        // Each node may still have the one on which it asked the database what it is.
        assert!(open <= 16 + nodes.len() as u64, "{open} connections for {busy} busy nodes");
        database.execute(&format!("UPDATE gate SET open_below = {}", 16 * busy));
        assert_answered(reads);
    }
    let quiet = Instant::now();
    eventually("no connection is left", || {
        std::thread::sleep(Duration::from_millis(500));
        sessions(&database, false).is_empty()
    });
    println!("none after {:.0?}", quiet.elapsed());
}

/// A node whose way to the database is through a proxy, and perhaps then PgBouncer.
struct Proxied {
    node: Node,
    proxy: Proxy,
    database: Database,
    _servers: (Redis, Option<PgBouncer>),
}

impl Proxied {
    fn start(database: Database, pooled: bool, settings: &str, work: &str) -> Self {
        let (redis, bouncer) = (Redis::start(), pooled.then(|| PgBouncer::start(&database)));
        let proxy = Proxy::to(bouncer.as_ref().map_or(database.port(), PgBouncer::port));
        let url = database.url_through(proxy.port());
        let origin = format!("url = '{url}?sslmode=disable'{settings}");
        let [node] = fleet(&redis.url(), &jobs(&database, &origin, work));
        Self { node, proxy, database, _servers: (redis, bouncer) }
    }
}

#[test]
fn no_read_fails_when_the_idle_connections_fall_silent() {
    for (database, pooled, sleep) in [
        (Postgres::shared().database(), false, "pg_sleep(0.2)"),
        (Postgres::shared().database(), true, "pg_sleep(0.2)"),
        (MariaDb::shared().database(), false, "SLEEP(0.2)"),
    ] {
        let Proxied { node, proxy, .. } = &Proxied::start(database, pooled, "", sleep);
        assert_answered(one_call_each(node, 0..16));
        proxy.strand();
        // A connection that has only just answered is trusted.
        std::thread::sleep(Duration::from_millis(200));
        let silenced = Instant::now();
        assert_answered(one_call_each(node, 16..20));
        println!("answered {:.2?} after the idle connections fell silent", silenced.elapsed());
    }
}

#[test]
fn no_read_fails_when_every_connection_falls_silent_in_the_middle_of_a_query() {
    for (database, sleep, interrupt) in [
        (Postgres::shared().database(), "pg_sleep", "SELECT pg_cancel_backend(ID);"),
        (MariaDb::shared().database(), "SLEEP", "KILL QUERY ID;"),
    ] {
        database.execute("CREATE TABLE pause AS SELECT 100 AS seconds");
        let work = format!("{sleep}((SELECT seconds FROM pause))");
        let Proxied { node, proxy, database, .. } =
            &Proxied::start(database, false, ", timeout = '2m'", &work);
        let reads = one_call_each(node, 0..16);
        eventually("the queries run", || sessions(database, true).len() == 16);
        let running = sessions(database, true);
        proxy.strand();
        std::thread::sleep(Duration::from_secs(2));
        assert_eq!(sessions(database, true), running, "no query that still runs is started again");

        // They end, and their answers are lost.
        database.execute("UPDATE pause SET seconds = 0");
        database.execute(&running.iter().map(|id| interrupt.replace("ID", id)).collect::<String>());
        let ended = Instant::now();
        assert_answered(reads);
        println!("answered {:.2?} after the answers were lost", ended.elapsed());
    }
}

#[test]
fn the_database_ends_a_query_whose_cancel_never_arrives() {
    const CANCEL_REQUEST: &[u8] = &80_877_102_u32.to_be_bytes();
    for (database, pooled, cancel, endless) in [
        (Postgres::shared().database(), false, CANCEL_REQUEST, "pg_sleep(90)"),
        (Postgres::shared().database(), true, CANCEL_REQUEST, "pg_sleep(90)"),
        // Unlike `SLEEP`, this doesn't notice a closed connection.
        (MariaDb::shared().database(), false, b"KILL QUERY", "BENCHMARK(200000000, sha2(id, 256))"),
    ] {
        let settings = ", timeout = '1s', max_concurrency = 1, queue_wait = '1m'";
        let Proxied { node, proxy, database, .. } =
            &Proxied::start(database, pooled, settings, endless);
        let dropped: Vec<_> = (0..50).map(|_| proxy.fail_next(cancel)).collect();
        let (mut key, mut seen) = (0, 0);
        eventually("two queries were seen to run, and cancels were dropped", || {
            key += 1;
            let (_, mut client) = one_call_each(node, key..key + 1).remove(0);
            assert!(client.receive().unwrap().is_error("TIMEOUT"));
            let running = sessions(database, true).len();
            assert!(running <= 1, "{running} queries run at once");
            seen += running;
            seen >= 2 && dropped[1].tripped()
        });
        eventually("no query runs", || sessions(database, true).is_empty());
    }
}

#[test]
fn a_scan_has_its_own_time_limit_and_a_shorter_one_of_the_database_s_still_holds() {
    for (database, sleep, shorten) in [
        (
            Postgres::shared().database(),
            "pg_sleep",
            "ALTER DATABASE NAME SET statement_timeout = 100",
        ),
        (
            MariaDb::start().database(),
            "SLEEP",
            "SET GLOBAL /*M! max_statement_time = 0.1 */ /*!50708 max_execution_time = 100 */",
        ),
    ] {
        let redis = Redis::start();
        let origin = format!("url = '{}', timeout = '1s'", database.url());
        let config = jobs(&database, &origin, &format!("{sleep}(0.5)"));
        let scan = format!("SELECT id FROM jobs, (SELECT {sleep}(2) s LIMIT 1) pause");
        let [node] = fleet(&redis.url(), &format!("{config}\nfilter.keys = '{scan}'"));
        assert_eq!(node.cache("job")["filter"]["keys"], 200);

        database.execute(&shorten.replace("NAME", database.name()));
        let config = config.replace("'1s'", "'1m'");
        let redis = Redis::start();
        let [node] = fleet(&redis.url(), &config);
        // MySQL's `SLEEP` may say that it was cut short by giving 1.
        let reply = node.call("GET job:1");
        assert!(reply.is_error("ORIGIN") || reply.number("work") == 1, "{reply:?}");
    }
}
