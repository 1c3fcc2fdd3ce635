//! Times in the forms and zones that applications keep them in, and transactions that commit late.

use std::time::Duration;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use snowshed_origins::{ChangeFeed, Origin};
use testkit::Postgres;

use crate::fixture::*;

const CHANGES: &str = "SELECT k, changed FROM t WHERE changed >= :since";

/// A column's type, and SQL that turns `$`, in seconds since 1970, into what the column holds.
const SQLITE_FORMS: &[(&str, &str)] = &[
    ("datetime", "$"),
    ("datetime", "$ * 1000"),
    ("bigint", "$ * 1000000"),
    ("integer", "$ * 1000000000"),
    ("text", "$ * 1000"),
    ("real", "julianday($, 'unixepoch')"),
    ("datetime", "datetime($, 'unixepoch')"),
    ("text", "strftime('%FT%H:%M:%fZ', $, 'unixepoch')"),
    ("datetime", "strftime('%F %H:%M:%f +00:00', $, 'unixepoch')"),
    ("datetime", "datetime($ - 5 * 3600, 'unixepoch') || '-05:00'"),
    ("datetime", "datetime($ + 8 * 3600, 'unixepoch') || ' +0800 CST'"),
    ("datetime", "datetime($, 'unixepoch') || ' UTC'"),
];

fn feed(db: &Db, query: &str) -> ChangeFeed {
    db.source("SELECT k FROM t WHERE k IN (:keys)", INT).change_feed(query).unwrap()
}

async fn changed_keys(feed: &ChangeFeed, since: Timestamp) -> Vec<String> {
    let rows = feed.run(since, call()).await.unwrap();
    let mut keys: Vec<_> =
        rows.into_iter().map(|(key, _)| String::from_utf8(key).unwrap()).collect();
    keys.sort();
    keys
}

#[tokio::test]
async fn sqlite_times_are_read_in_every_common_form() {
    let instant: Timestamp = "2030-01-01T00:00:00Z".parse().unwrap();
    for (kind, form) in SQLITE_FORMS {
        let db = Db::sqlite();
        let [before, at, after] = [-1, 0, 1]
            .map(|seconds| form.replace('$', &(instant.as_second() + seconds).to_string()));
        db.run(&format!(
            "CREATE TABLE t (k int, changed {kind}, ends {kind}); CREATE INDEX i ON t (changed);
             INSERT INTO t VALUES (1, {before}, {at}), (2, {at}, {after}), (3, {after}, {after})"
        ))
        .await;
        for condition in [
            "changed <= :as_of AND :as_of < ends",
            ":as_of BETWEEN changed AND ends AND ends > :as_of",
        ] {
            let source = db.source_with(
                &format!("SELECT k, ends FROM t WHERE k IN (:keys) AND {condition}"),
                INT,
                |settings| settings.valid_until = Some("ends".into()),
            );
            let rows = try_load(&source, &["1", "2", "3"], &call_at(&instant.to_string())).await;
            assert_eq!(rows.unwrap(), ["absent", "until 2030-01-01T00:00:01Z", "absent"], "{form}");
        }
        for query in [CHANGES, "SELECT k, changed FROM t WHERE :since <= changed"] {
            let mut rows = feed(&db, query).run(instant, call()).await.unwrap();
            rows.sort();
            let later = instant + Duration::from_secs(1);
            assert_eq!(rows, [(b"2".to_vec(), instant), (b"3".to_vec(), later)], "{form}");
        }
    }
}

#[tokio::test]
async fn sqlite_polls_by_index_and_names_text_that_is_no_time() {
    let db = Db::sqlite();
    db.run(
        "CREATE TABLE t (k int, changed datetime); CREATE INDEX i ON t (changed);
         INSERT INTO t VALUES (1, '01/02/2030'), (2, unixepoch() * 1000), (3, datetime())",
    )
    .await;
    // Only a scan of the whole table would meet the first row.
    let since = Timestamp::now() - Duration::from_secs(60);
    assert_eq!(changed_keys(&feed(&db, CHANGES), since).await, ["2", "3"]);
    let source = db.source("SELECT k FROM t WHERE k IN (:keys) AND changed <= :as_of", INT);
    let loaded =
        try_load(&source, &["1"], &call()).await.map_or_else(|error| error, |rows| rows.concat());
    assert_says(&loaded, "`01/02/2030` is not a time");
}

#[tokio::test]
async fn times_with_no_zone_are_seen_in_utc_and_in_the_servers_zone() {
    for zone in ["Asia/Shanghai", "America/New_York"] {
        let database = Postgres::shared().database();
        database.execute(&format!("ALTER DATABASE {} SET timezone = '{zone}'", database.name()));
        let db = Db::at(database.url(), ());
        assert_eq!(db.origin.timezone().await.unwrap().as_deref(), Some(zone));
        db.run("CREATE TABLE t (k int, changed timestamp, zoned timestamptz)").await;
        let (polls, since) = (feed(&db, CHANGES), Timestamp::now() - Duration::from_secs(60));
        assert!(changed_keys(&polls, since).await.is_empty());
        db.run(
            "INSERT INTO t VALUES (1, now() AT TIME ZONE 'UTC', now()), (2, now(), now()),
                 (3, now() AT TIME ZONE 'UTC' - interval '1h', NULL), (4, now() - interval '1h', NULL)",
        )
        .await;
        assert_eq!(changed_keys(&polls, since).await, ["1", "2"], "{zone}");
        assert_fails(polls.check().await, "set the origin's `timezone`");
        feed(&db, "SELECT k, zoned FROM t WHERE zoned >= :since").check().await.unwrap();
        feed(&db.in_zone("UTC"), CHANGES).check().await.unwrap();
    }
}

#[tokio::test]
async fn every_database_names_its_zone() {
    for db in [Db::postgres(), Db::mariadb(), Db::sqlite()] {
        db.run("SELECT 1").await;
        TimeZone::get(&db.origin.timezone().await.unwrap().unwrap()).unwrap();
        let db = db.in_zone("Asia/Kolkata");
        assert_eq!(db.origin.timezone().await.unwrap().unwrap(), "Asia/Kolkata");
    }
}

#[tokio::test]
async fn a_postgresql_transaction_that_outlasts_the_overlap_is_seen_by_a_role_with_no_privileges() {
    let database = Postgres::shared().database();
    let (owner, reader) = (Db::at(database.url(), ()), format!("{}_reader", database.name()));
    owner
        .run(&format!(
            "CREATE TABLE t (k int, changed timestamptz); CREATE TABLE gate (open bool);
             INSERT INTO t VALUES (1, '2020-01-01'), (2, '2020-01-01');
             CREATE ROLE {reader}; GRANT SELECT ON t TO {reader};
             ALTER ROLE {reader} LOGIN PASSWORD '{}'",
            testkit::PASSWORD
        ))
        .await;
    let login = database.url().split_once(':').map(|(_, rest)| rest.to_owned()).unwrap();
    let (_, password_and_place) = login.split_once(':').unwrap();
    let polls = feed(&Db::at(format!("postgres://{reader}:{password_and_place}"), ()), CHANGES);
    // No overlap at all: each poll asks only for what changes from now on.
    let poll = async || changed_keys(&polls, Timestamp::now()).await;
    assert!(poll().await.is_empty());

    // It writes only at its very end, with the time of its start.
    let writer = Origin::from_url(&database.url()).unwrap();
    let writing = tokio::spawn(async move {
        let wait = "WHILE NOT EXISTS (SELECT FROM gate) LOOP PERFORM pg_sleep(0.01); END LOOP";
        let update = "UPDATE t SET changed = now() WHERE k = 1";
        writer.execute(&format!("DO $$ BEGIN {wait}; {update}; END $$")).await.unwrap();
    });
    let waiting = "SELECT count(*) FROM pg_stat_activity \
                   WHERE datname = current_database() AND wait_event = 'PgSleep'";
    while owner.number(waiting).await == 0 {}
    for _ in 0..3 {
        assert!(poll().await.is_empty());
    }
    owner.run("INSERT INTO gate VALUES (true)").await;
    writing.await.unwrap();
    assert_eq!(poll().await, ["1"]);
    assert!(poll().await.is_empty());
}
