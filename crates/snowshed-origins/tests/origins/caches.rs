//! Sources behind a real cache.

use snowshed::{BoxError, Cache, Call, Loaded, Loader, Shed};
use snowshed_origins::Source;

use crate::fixture::*;

on_every_database!(
    a_filter_turns_away_no_spelling_that_the_database_matches,
    a_filter_hides_no_row_of_a_column_that_ignores_accents_or_padding,
);

type Rows = Cache<Vec<u8>, serde_json::Value>;

/// Gives a source's values to a cache as JSON.
struct Parsed(Source);

impl Loader<Vec<u8>, serde_json::Value> for Parsed {
    async fn load(
        &self,
        keys: &[Vec<u8>],
        call: &Call,
    ) -> Result<Vec<Loaded<serde_json::Value>>, BoxError> {
        let rows = self.0.load(keys, call).await?.into_iter();
        Ok(rows.map(|row| row.map(|json| serde_json::from_slice(&json).unwrap())).collect())
    }
}

#[tokio::test]
async fn no_spelling_is_stale_after_the_row_s_own_is_invalidated() {
    let db = Db::sqlite();
    db.run("CREATE TABLE t (k text COLLATE NOCASE, v int); INSERT INTO t VALUES ('alice', 0)")
        .await;
    let source = db.source("SELECT k, v FROM t WHERE k IN (:keys)", TEXT);
    let shed = Shed::embedded();
    let cache = shed.cache("t").build_with(Parsed(source));
    shed.ready().await.unwrap();
    for value in 1..=2 {
        db.run(&format!("UPDATE t SET v = {value}")).await;
        cache.invalidate(b"alice".as_slice()).await.unwrap();
        for key in ["alice", "ALICE"] {
            assert_eq!(cache.get(key.as_bytes()).await.unwrap().unwrap()["v"], value);
        }
    }
}

async fn a_filter_turns_away_no_spelling_that_the_database_matches(db: Db) {
    let uuid = "67e55044-10b1-426f-9247-bb680e5fe0c8";
    let (upper, bare) = (uuid.to_uppercase(), uuid.replace('-', ""));
    // A column's type, its row, that row's other spellings, and a key that the filter must refuse.
    let mut cases = vec![("int", "7", vec!["007", "+7", " 7"], "8")];
    cases.extend(db.pick(
        vec![
            ("uuid", uuid, vec![&*upper, &bare], "tea"),
            ("numeric(9, 2)", "7.50", vec!["7.5"], "tea"),
            ("char(9)", "ab", vec!["ab "], "ac"),
            ("char(9)", "7", vec![], "008"),
        ],
        vec![
            Db::mariadb_or_mysql(
                ("uuid", uuid, vec![&upper, &bare], "tea"),
                ("decimal(9, 2)", "7.50", vec!["7.5"], "tea"),
            ),
            ("varbinary(9)", "7", vec![], "008"),
            (bytewise_in_mysql(), "茶 é", vec![], "茶"),
        ],
        vec![("integer", "7", vec!["7.0", "7e0"], "tea"), ("char(9)", "7", vec![], "008")],
    ));
    for (index, (column, row, spellings, missing)) in cases.into_iter().enumerate() {
        let table = format!("t{index}");
        db.run(&format!("CREATE TABLE {table} (k {column}); INSERT INTO {table} VALUES ('{row}')"))
            .await;
        let source = db.source(&format!("SELECT 1 FROM {table} WHERE k = :key LIMIT 1"), TEXT);
        let (_shed, cache, error) = filtered(source, &table).await;
        assert_eq!(error, None);
        let (refuses, found) =
            read_past_spot_checks(&cache, missing, &[&spellings[..], &[row]].concat()).await;
        assert!(refuses && found, "{column}: {spellings:?}");
    }
}

async fn a_filter_hides_no_row_of_a_column_that_ignores_accents_or_padding(db: Db) {
    let icu =
        "CREATE COLLATION ai (provider = icu, locale = 'und-u-ks-level1', deterministic = false)";
    db.run(db.pick(icu, "SELECT 1", "SELECT 1")).await;
    let column = db.pick("text COLLATE ai", "varchar(9)", "text COLLATE RTRIM");
    let row = db.pick("josé", "josé", "jose ");
    db.run(&format!("CREATE TABLE t (k {column}); INSERT INTO t VALUES ('bob')")).await;
    let source = |key| db.source("SELECT k FROM t WHERE k IN (:keys)", key);

    let (_shed, cache, error) = filtered(source(CASELESS_ASCII), "t").await;
    assert_eq!(error, None);
    assert_eq!(read_past_spot_checks(&cache, "tea", &["bob"]).await, (true, true));

    // The row comes after the scan.
    let (_shed, cache, error) = filtered(source(CASELESS), "t").await;
    db.run(&format!("INSERT INTO t VALUES ('{row}')")).await;
    cache.invalidate(row.as_bytes()).await.unwrap();
    assert_eq!(read_past_spot_checks(&cache, "tea", &["jose"]).await, (false, true));
    assert_says(&error.unwrap(), "the column `k` may ignore accents");

    for (key, why) in
        [(CASELESS_ASCII, "against the key's `pattern`"), (r#"{"pattern": "a|\\w+"}"#, "accents")]
    {
        let (_shed, cache, error) = filtered(source(key), "t").await;
        assert_eq!(read_past_spot_checks(&cache, "tea", &["jose"]).await, (false, true));
        assert_says(&error.unwrap(), why);
    }
}

#[tokio::test]
async fn a_filter_hides_no_row_from_a_postgres_query_that_ignores_accents_or_punctuation() {
    let db = Db::postgres();
    db.run(
        "CREATE EXTENSION unaccent;
         CREATE COLLATION bare (provider = icu, locale = 'und-u-ka-shifted', deterministic = false);
         CREATE TABLE t (k text); INSERT INTO t VALUES ('茶'), ('josé');
         CREATE TABLE u (k text COLLATE bare); INSERT INTO u VALUES ('a-b')",
    )
    .await;
    for (table, condition, rule, key, refuses) in [
        ("t", "k IN (:keys)", TEXT, "josé", true),
        ("t", "k IN (SELECT k FROM t WHERE unaccent(k) IN (:keys))", TEXT, "jose", false),
        ("u", "k IN (:keys)", CASELESS_ASCII, "ab", false),
    ] {
        let source = db.source(&format!("SELECT k FROM {table} WHERE {condition}"), rule);
        let (_shed, cache, _) = filtered(source, table).await;
        assert_eq!(read_past_spot_checks(&cache, "tea", &[key]).await, (refuses, true), "{key}");
    }

    for (function, row) in [("unaccent", "josé"), ("lower", "JOSE")] {
        db.run("DELETE FROM t").await;
        let source = db.source(&format!("SELECT k FROM t WHERE {function}(k) IN (:keys)"), TEXT);
        let (_shed, cache, _) = filtered(source, "t").await;
        db.run(&format!("INSERT INTO t VALUES ('{row}')")).await;
        cache.invalidate(row.as_bytes()).await.unwrap();
        assert!(read_past_spot_checks(&cache, "tea", &["jose"]).await.1, "{function}");
    }
}

/// A cache with a filter of the table's `k`, once that is active or its scan has failed.
async fn filtered(source: Source, table: &str) -> (Shed, Rows, Option<String>) {
    let filter = source.key_scan(&format!("SELECT k FROM {table}")).unwrap().filter();
    let shed = Shed::embedded();
    let cache = shed.cache("t").filter(filter).build_with(Parsed(source));
    let status = || shed.status().caches[0].filter.clone().unwrap();
    testkit::eventually_async("the scan ends", async || {
        status().active || status().error.is_some()
    })
    .await;
    let error = status().error;
    (shed, cache, error)
}

/// Whether the filter refuses missing keys, which also use up its spot checks, and whether all of
/// `keys` are then found.
async fn read_past_spot_checks(cache: &Rows, missing: &str, keys: &[&str]) -> (bool, bool) {
    let missing = (0..20).map(|n| format!("{missing}{n}").into_bytes());
    let keys: Vec<_> = missing.chain(keys.iter().map(|key| key.as_bytes().to_vec())).collect();
    let answers: Vec<_> =
        cache.get_each(&keys, None).await.into_iter().map(Result::unwrap).collect();
    let (missing, found) = answers.split_at(20);
    (
        missing.iter().any(|answer| answer.source == snowshed::Source::Filter),
        found.iter().all(|answer| answer.value.is_some()),
    )
}
