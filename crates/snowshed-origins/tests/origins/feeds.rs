//! The filter's scan, `ready` and `changes`, the same on every database.

use crate::fixture::*;

on_every_database!(
    a_scan_gives_the_canonical_keys_that_fit_the_rule,
    a_scan_that_would_hide_rows_fails,
    ready_needs_a_row_that_is_not_a_no,
    changes_come_with_their_times,
);

async fn a_scan_gives_the_canonical_keys_that_fit_the_rule(db: Db) {
    db.run(&format!("CREATE TABLE t (a int, b varchar(9)); INSERT INTO t SELECT n, 'Ab' FROM {}; INSERT INTO t VALUES (NULL, 'x')", db.series(3000))).await;
    let key = r#"{"parts": [{"type": "int", "min": 2998}, {"case": "insensitive", "pattern": "[a-z]+"}]}"#;
    let source = db.source("SELECT a, b FROM t WHERE (a, lower(b)) IN (:keys)", key);
    source.key_scan("SELECT a, b FROM t").unwrap().check().await.unwrap();
    assert_eq!(
        scan(&source, "SELECT a, b FROM t").await.unwrap(),
        ["2998:ab", "2999:ab", "3000:ab"]
    );
    assert_fails(scan(&source, "SELECT a FROM t").await, "the key's 2 column(s)");
    assert_fails(scan(&source, "SELECT b, a FROM t").await, "none of the 3000 keys");
}

async fn a_scan_that_would_hide_rows_fails(db: Db) {
    db.run(&format!(
        "CREATE TABLE t (k {}); INSERT INTO t VALUES ('bob'), ('Alice')",
        db.caseless_type().await
    ))
    .await;
    let query = "SELECT k FROM t WHERE k IN (:keys)";
    let cased = db.source(query, r#"{"pattern": "[a-zA-Z]+"}"#);
    assert_fails(scan(&cased, "SELECT k FROM t").await, "case = \"insensitive\"");
    assert_fails(cased.key_scan("SELECT k FROM t").unwrap().check().await, "hide rows");
    assert_eq!(
        scan(&db.source(query, CASELESS_ASCII), "SELECT k FROM t").await.unwrap(),
        ["alice", "bob"]
    );
}

async fn ready_needs_a_row_that_is_not_a_no(db: Db) {
    let time = db.pick("timestamptz", "timestamp NULL", "text");
    db.run(&format!(
        "CREATE TABLE job (period {time}); INSERT INTO job VALUES ('2030-01-01 00:00:00')"
    ))
    .await;
    let source = db.source("SELECT period FROM job WHERE period IN (:keys)", TEXT);
    for query in [
        "SELECT 1 FROM job WHERE period = :as_of",
        "SELECT count(*) FROM job WHERE period = :as_of",
        "SELECT EXISTS (SELECT 1 FROM job WHERE period = :as_of)",
    ] {
        let ready = source.ready_check(query).unwrap();
        assert!(ready.run(call_at("2030-01-01T00:00:00Z")).await.unwrap(), "{query}");
        assert!(!ready.run(call_at("2030-01-02T00:00:00Z")).await.unwrap(), "{query}");
    }
    assert_fails(source.ready_check("SELECT 1 FROM jobs").unwrap().check().await, "jobs");
}

async fn changes_come_with_their_times(db: Db) {
    let db = db.in_zone("Asia/Shanghai");
    let time = db.pick("timestamp", "datetime(3)", "datetime");
    db.run(&format!(
        "CREATE TABLE t (k varchar(9), changed {time});
         INSERT INTO t VALUES ('1', '2030-01-01 07:59:59'), ('02', '2030-01-01 08:00:00'), ('03', '2030-01-01 08:00:00.25'), ('x', '2030-01-01 09:00:00')"
    ))
    .await;
    let source = db.source("SELECT k FROM t WHERE k IN (:keys)", INT);
    let feed =
        source.change_feed("SELECT k, changed FROM t WHERE changed >= :since ORDER BY k").unwrap();
    let since = "2030-01-01T00:00:00Z".parse().unwrap();
    let later = "2030-01-01T00:00:00.25Z".parse().unwrap();
    let last = "2030-01-01T01:00:00Z".parse().unwrap();
    // Keys come as they are written, since another node's rule may spell them in another way.
    assert_eq!(
        feed.run(since, call()).await.unwrap(),
        [(b"02".to_vec(), since), (b"03".to_vec(), later), (b"x".to_vec(), last)]
    );
    assert_fails(source.change_feed("SELECT k, changed FROM t"), ":since");
    assert_fails(
        source.change_feed("SELECT k FROM t WHERE changed >= :since").unwrap().check().await,
        "the time of the change",
    );
}

#[tokio::test]
async fn sqlite_changes_may_be_counted_in_seconds() {
    let db = Db::sqlite();
    db.run("CREATE TABLE t (k int, changed integer); INSERT INTO t VALUES (1, 99), (2, 100)").await;
    let source = db.source("SELECT k FROM t WHERE k IN (:keys)", INT);
    let since = jiff::Timestamp::from_second(100).unwrap();
    for time in [":since", "unixepoch(:since)"] {
        let feed = source
            .change_feed(&format!("SELECT k, changed FROM t WHERE changed >= {time}"))
            .unwrap();
        assert_eq!(feed.run(since, call()).await.unwrap(), [(b"2".to_vec(), since)], "{time}");
    }
}
