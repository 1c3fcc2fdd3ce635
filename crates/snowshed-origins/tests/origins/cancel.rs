//! A dropped call stops its query at the server, and holds its permit until then.

use std::sync::Arc;
use std::time::Duration;

use snowshed::{Call, Timestamp};
use snowshed_origins::Kind;
use testkit::eventually_async;

use crate::fixture::*;

on_every_database!(a_dropped_call_stops_its_query, a_cancel_never_hits_a_later_query);

/// Whether the server runs the slow query. In SQLite, a reader keeps a writer out.
async fn is_running(db: &Db) -> bool {
    if db.origin.kind() == Kind::Sqlite {
        return db
            .origin
            .execute("PRAGMA busy_timeout = 0; BEGIN EXCLUSIVE; COMMIT")
            .await
            .is_err();
    }
    let count = db.pick(
        "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'",
        "SELECT count(*) FROM information_schema.PROCESSLIST WHERE DB = DATABASE() AND INFO LIKE 'SELECT k, BENCH%'",
        "",
    );
    db.number(count).await > 0
}

async fn slow_query(db: &Db) -> String {
    db.run("CREATE TABLE t (k int); INSERT INTO t VALUES (1)").await;
    // None of these notices a closed connection, as MariaDB's `SLEEP` would.
    let slow = db.pick(
        "pg_sleep(120)",
        "BENCHMARK(2000000000, sha2(k, 256))",
        "(WITH RECURSIVE s(n) AS (SELECT k UNION ALL SELECT n + 1 FROM s WHERE n < 2e9) SELECT max(n) FROM s)",
    );
    format!("SELECT k, {slow} AS slow FROM t WHERE k IN (:keys)")
}

async fn a_dropped_call_stops_its_query(db: Db) {
    let source = db.source(&slow_query(&db).await, INT);
    source.key_scan("SELECT k FROM t").unwrap().check().await.unwrap();
    let permit = Arc::new(());
    let call = Call::new(Timestamp::now(), permit.clone());
    let mut loading = Box::pin(async move { try_load(&source, &["1"], &call).await });
    let twice = async || {
        let first = is_running(&db).await;
        tokio::time::sleep(Duration::from_millis(50)).await;
        first && is_running(&db).await
    };
    tokio::select! {
        outcome = &mut loading => panic!("it ended: {outcome:?}"),
        () = eventually_async("the query runs", twice) => drop(loading),
    }
    assert_eq!(Arc::strong_count(&permit), 2);
    eventually_async("the permit is back", async || Arc::strong_count(&permit) == 1).await;
    assert!(!is_running(&db).await);
}

async fn a_cancel_never_hits_a_later_query(db: Db) {
    db.run("CREATE TABLE t (k int); INSERT INTO t VALUES (1)").await;
    let busy = format!("(SELECT count(*) FROM {} WHERE n > k)", db.series(5000));
    let source = db.source(&format!("SELECT k, {busy} AS n FROM t WHERE k IN (:keys)"), INT);
    for round in 0..20 {
        let _ = tokio::time::timeout(Duration::from_millis(round % 4), load(&source, &["1"])).await;
        for _ in 0..3 {
            assert_eq!(load(&source, &["1"]).await, [r#"{"k":1,"n":4999}"#]);
        }
    }
}
