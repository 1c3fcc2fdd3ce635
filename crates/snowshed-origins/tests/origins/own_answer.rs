//! Generated queries and batches: each key gets what the database gives for that key alone.

use fastrand::Rng;
use serde_json::Value;

use crate::fixture::*;

on_every_database!(
    a_list_of_keys,
    one_key,
    a_text_key_that_is_matched_loosely,
    named_parts,
    parts_that_each_equal_a_column
);

const QUERIES: u64 = 60;
/// Some are one name to a database that ignores case, accents or padding.
const NAMES: [&str; 9] = ["ann", "Ann", "ann ", "bo", "BO", "josé", "jose", "maß", "mas"];

async fn a_list_of_keys(db: Db) {
    let literal = |key: &str| format!("uid IN ({key})");
    compare(db, INT, "uid IN (:keys)", literal, &["0", "1", "2", "3", "4", "5", "9"]).await;
}

async fn one_key(db: Db) {
    let literal = |key: &str| format!("uid = {key}");
    compare(db, INT, "uid = :key", literal, &["0", "1", "2", "3", "4", "5", "9"]).await;
}

async fn a_text_key_that_is_matched_loosely(db: Db) {
    let keys = [&NAMES[..], &["ANN", "cy"]].concat();
    compare(db, TEXT, "name IN (:keys)", |key| format!("name IN ('{key}')"), &keys).await;
}

async fn named_parts(db: Db) {
    compare_parts(db, "(uid = :user OR uid = :user + 1) AND kind >= :kind").await;
}

async fn parts_that_each_equal_a_column(db: Db) {
    compare_parts(db, "kind = :kind AND uid = :user").await;
}

async fn compare_parts(db: Db, condition: &str) {
    let rule = r#"{"parts": [{"name": "user", "type": "int"}, {"name": "kind", "type": "int"}]}"#;
    let literal = |key: &str| {
        let (user, kind) = key.split_once(':').unwrap();
        condition.replace(":user", user).replace(":kind", kind)
    };
    compare(db, rule, condition, literal, &["1:0", "1:2", "2:1", "2:0", "3:1", "9:0"]).await;
}

async fn compare(
    db: Db,
    rule: &str,
    condition: &str,
    literal: impl Fn(&str) -> String,
    keys: &[&str],
) {
    fill(&db).await;
    let mut with_rows = 0;
    for seed in 0..QUERIES {
        let mut random = Rng::with_seed(seed);
        let query = query(&mut random, db.pick(true, false, false));
        let mut batch = keys.to_vec();
        random.shuffle(&mut batch);
        batch.truncate(random.usize(2..=keys.len()));
        let source = db.source_with(&query.replace("KEY", condition), rule, |it| it.many = true);
        for (key, got) in batch.iter().zip(load(&source, &batch).await) {
            let alone = db.origin.rows(&query.replace("KEY", &literal(key))).await.unwrap();
            assert_eq!(cells(&got), alone, "seed {seed}, key {key} of {batch:?}: {query}");
            with_rows += u64::from(!alone.is_empty());
        }
    }
    assert!(with_rows > QUERIES, "only {with_rows} keys had rows");
}

async fn fill(db: &Db) {
    let mut random = Rng::with_seed(1);
    let post = |id| {
        let (uid, name) = (random.u8(1..=5), random.choice(NAMES).unwrap());
        format!("({id}, {uid}, '{name}', {}, {})", random.u8(..3), random.u8(..10))
    };
    let posts = (1..=40).map(post).collect::<Vec<_>>().join(",");
    let comment = |_| format!("({}, {})", random.u8(1..=40), random.u8(..5));
    let comments = (0..50).map(comment).collect::<Vec<_>>().join(",");
    db.run(&format!(
        "CREATE TABLE post (id int PRIMARY KEY, uid int, name {}, kind int, score int);
         CREATE TABLE comment (post_id int, stars int);
         CREATE VIEW ranked AS SELECT id, uid, name, kind, rank() OVER (ORDER BY kind) AS score FROM post;
         INSERT INTO post VALUES {posts}; INSERT INTO comment VALUES {comments}",
        db.caseless_type().await
    ))
    .await;
}

/// A query of the columns `k`, `a` and `b` in a sure order, with `KEY` for the key's condition.
fn query(random: &mut Rng, has_distinct_on: bool) -> String {
    let mut query = select(random);
    for depth in 0..random.choice([0, 0, 1, 2]).unwrap() {
        let other = select(random);
        query = match random.u8(..7) {
            0 => format!("{query} UNION {other}"),
            1 => format!("{query} UNION ALL {other}"),
            2 => format!("SELECT * FROM ({query} ORDER BY 3, 2, 1 LIMIT 3) s"),
            3 => format!("SELECT k, a, count(*) OVER (PARTITION BY a) AS b FROM ({query}) s"),
            4 => format!("SELECT k, a, b - (SELECT max(b) FROM ({other}) o) AS b FROM ({query}) s"),
            5 if has_distinct_on => {
                format!(
                    "SELECT * FROM (SELECT DISTINCT ON (a) * FROM ({query}) s ORDER BY a, b, k) d"
                )
            }
            _ => format!(
                "WITH all{depth} AS ({query}), top{depth} AS (SELECT * FROM all{depth} ORDER BY 2, 3, 1 \
                 LIMIT 4) SELECT * FROM top{depth}"
            ),
        };
    }
    let page = random.choice(["", "", "", " LIMIT 2", " LIMIT 100 OFFSET 1"]).unwrap();
    format!("{query} ORDER BY 1, 2, 3{page}")
}

fn select(random: &mut Rng) -> String {
    let tables = [
        "post",
        "ranked",
        "post JOIN comment ON post_id = id",
        "post LEFT JOIN comment ON post_id = id AND stars > 1",
    ];
    let filters = [
        "KEY",
        "KEY",
        "score > 2 AND (KEY)",
        "(KEY OR id = 7)",
        "KEY AND id IN (SELECT post_id FROM comment)",
        "kind IN (SELECT kind FROM post WHERE KEY AND score < 3) AND id < 9",
    ];
    let (columns, groups) = random
        .choice([
            ("uid AS k, kind AS a, score AS b", ""),
            ("uid AS k, abs(kind - 1) AS a, id AS b", ""),
            ("DISTINCT uid AS k, kind AS a, 0 AS b", ""),
            ("DISTINCT 0 AS k, kind AS a, 0 AS b", ""),
            ("uid AS k, id AS a, sum(score) OVER (ORDER BY id) AS b", ""),
            ("uid AS k, id AS a, count(*) OVER () AS b", ""),
            ("uid AS k, count(*) AS a, sum(score) AS b", " GROUP BY uid"),
            ("uid AS k, kind AS a, max(score) AS b", " GROUP BY 1, kind HAVING count(*) > 1"),
            ("min(uid) AS k, kind AS a, sum(score) AS b", " GROUP BY kind"),
            ("min(uid) AS k, count(*) AS a, sum(score) AS b", ""),
        ])
        .unwrap();
    let (tables, filter) = (random.choice(tables).unwrap(), random.choice(filters).unwrap());
    format!("SELECT {columns} FROM {tables} WHERE {filter}{groups}")
}

fn cells(outcome: &str) -> Vec<Vec<Option<String>>> {
    let json = if outcome == "absent" { "[]" } else { outcome.trim_start_matches("uncached ") };
    let rows: Vec<Value> = serde_json::from_str(json).unwrap_or_else(|_| panic!("{outcome}"));
    let cell = |row: &Value, name| Some(row[name].as_number()?.to_string());
    rows.iter().map(|row| ["k", "a", "b"].map(|name| cell(row, name)).into()).collect()
}
