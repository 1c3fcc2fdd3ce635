//! A full batch reads its own rows through the index, not the whole table.

use snowshed::Loader;
use snowshed_origins::Kind;

use crate::fixture::*;

on_every_database!(full_batches_use_the_index, a_simple_batch_reads_a_table_with_no_index_once);

async fn full_batches_use_the_index(db: Db) {
    let (rows, text) = (db.series(db.pick(200_000, 30_000, 30_000)), db.pick("n::text", "n", "n"));
    db.run(&format!(
        "CREATE TABLE t (a int, b varchar(9), v int, PRIMARY KEY (a, b)); INSERT INTO t SELECT n, {text}, n FROM {rows}; {}",
        db.pick("ANALYZE t", "ANALYZE TABLE t", "ANALYZE")
    ))
    .await;
    let named = r#"{"parts": [{"name": "a", "type": "int"}, {"name": "b"}]}"#;
    for (condition, key, name) in [
        ("a IN (:keys)", INT, "N"),
        ("(a, b) IN (:keys)", INT_AND_TEXT, "N:N"),
        ("b = :b AND a = :a", named, "N:N"),
    ] {
        // In SQLite, reading any other row overflows.
        let trap = db.pick("", "", "abs(-9223372036854775807 - (v > 1000)) AND");
        let source = db.source(&format!("SELECT v FROM t WHERE {trap} {condition}"), key);
        assert_eq!(source.batch_size(), 1000, "{condition}");
        let keys: Vec<_> = (1..=1000).map(|n| name.replace('N', &n.to_string())).collect();
        load(&source, &keys[..1]).await;
        let before = rows_read(&db).await;
        assert!(load(&source, &keys).await.iter().all(|outcome| outcome.starts_with('{')));
        assert!(rows_read(&db).await - before < 10_000, "{condition}");
    }
}

async fn a_simple_batch_reads_a_table_with_no_index_once(db: Db) {
    let (rows, text) = (db.series(2000), db.pick("n::text", "n", "n"));
    db.run(&format!(
        "CREATE TABLE t (a int, b varchar(9)); INSERT INTO t SELECT n, {text} FROM {rows}"
    ))
    .await;
    for (query, key) in [
        ("SELECT a, b FROM t WHERE a IN (:keys)", INT),
        ("SELECT upper(b) AS b FROM t WHERE a = :key AND a > 0 ORDER BY a", INT),
        ("SELECT a FROM t WHERE b = ANY(:keys)", TEXT),
        ("SELECT count(*) FROM t WHERE a IN (:keys) GROUP BY a", INT),
    ] {
        let source = db.source(query, key);
        assert_eq!(source.batch_size(), 1000, "{query}");
        let keys: Vec<_> = (1901..=2100).map(|n| n.to_string()).collect();
        load(&source, &keys[..1]).await;
        let before = rows_read(&db).await;
        let outcomes = load(&source, &keys).await;
        assert_eq!(outcomes.iter().filter(|outcome| outcome.starts_with('{')).count(), 100);
        assert!(rows_read(&db).await - before < 4000, "{query}");
    }
}

async fn rows_read(db: &Db) -> u64 {
    match db.origin.kind() {
        Kind::Postgres => {
            // A pooler takes its few connections in turn.
            for _ in 0..4 {
                db.origin.rows("SELECT pg_stat_force_next_flush()").await.unwrap();
            }
            db.number("SELECT seq_tup_read + coalesce(idx_tup_fetch, 0) FROM pg_stat_user_tables")
                .await
        }
        Kind::Mysql => {
            let reads = db.origin.rows("SHOW SESSION STATUS LIKE 'Handler_read%'").await.unwrap();
            reads.iter().map(|row| row[1].as_ref().unwrap().parse::<u64>().unwrap()).sum()
        }
        _ => 0,
    }
}
