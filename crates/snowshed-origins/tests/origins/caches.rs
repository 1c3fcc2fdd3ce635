//! Sources behind a real cache.

use snowshed::{BoxError, Call, Filter, Loaded, Loader, Scan, Shed};
use snowshed_origins::Source;

use crate::fixture::*;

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

#[tokio::test]
async fn a_scan_fills_a_cache_s_filter() {
    let db = Db::sqlite();
    db.run("CREATE TABLE t (k int); INSERT INTO t VALUES (1), (2), (3)").await;
    let source = db.source("SELECT k FROM t WHERE k IN (:keys)", INT);
    let scan = source.key_scan("SELECT k FROM t").unwrap();
    let filter =
        Filter::new(move |keys: Scan<Vec<u8>>, call| scan.run(move |key| keys.add(key), call));
    let shed = Shed::embedded();
    let cache = shed.cache("t").filter(filter).build_with(Parsed(source));
    let keys =
        || shed.status().caches[0].filter.as_ref().map(|filter| (filter.active, filter.keys));
    testkit::eventually_async("the filter is active", async || keys() == Some((true, 3))).await;
    assert_eq!(cache.get(b"2".as_slice()).await.unwrap().unwrap()["k"], 2);
}
