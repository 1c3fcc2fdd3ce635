//! Sources behind a real cache.

use snowshed::{BoxError, Call, Loaded, Loader, Shed};
use snowshed_origins::Source;

use crate::fixture::*;

on_every_database!(a_filter_turns_away_no_spelling_that_the_database_matches);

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
    let mut cases =
        vec![("int", "7", vec!["007", "+7", " 7"], "8"), ("char(9)", "7", vec![], "008")];
    cases.extend(db.pick(
        vec![
            ("uuid", uuid, vec![&*upper, &bare], "tea"),
            ("numeric(9, 2)", "7.50", vec!["7.5"], "tea"),
            ("char(9)", "ab", vec!["ab "], "ac"),
        ],
        vec![("uuid", uuid, vec![&upper, &bare], "tea"), ("varchar(9)", "12", vec!["12 "], "13")],
        vec![("integer", "7", vec!["7.0", "7e0"], "tea")],
    ));
    for (index, (column, row, spellings, missing)) in cases.into_iter().enumerate() {
        let table = format!("t{index}");
        db.run(&format!("CREATE TABLE {table} (k {column}); INSERT INTO {table} VALUES ('{row}')"))
            .await;
        let source = db.source(&format!("SELECT k FROM {table} WHERE k IN (:keys)"), TEXT);
        let filter = source.key_scan(&format!("SELECT k FROM {table}")).unwrap().filter();
        let shed = Shed::embedded();
        let cache = shed.cache("t").filter(filter).build_with(Parsed(source));
        let keys =
            || shed.status().caches[0].filter.as_ref().map(|filter| (filter.active, filter.keys));
        testkit::eventually_async("the filter is active", async || keys() == Some((true, 1))).await;

        // The missing keys come first, and use up the spot checks.
        let mut keys: Vec<Vec<u8>> = (0..20).map(|n| format!("{missing}{n}").into()).collect();
        keys.extend(spellings.iter().chain([&row]).map(|key| key.as_bytes().to_vec()));
        let answers: Vec<_> =
            cache.get_each(&keys, None).await.into_iter().map(Result::unwrap).collect();
        let (missing, found) = answers.split_at(20);
        assert!(missing.iter().any(|answer| answer.source == snowshed::Source::Filter), "{column}");
        assert!(found.iter().all(|answer| answer.value.is_some()), "{column}: {spellings:?}");
    }
}
