//! The forms that a cache's query can take.

use snowshed::Loader;
use snowshed_origins::Kind;
use testkit::Postgres;

use crate::fixture::*;

on_every_database!(
    no_row_of_another_key_shows_in_a_value,
    a_query_may_return_any_columns,
    parts_go_wherever_sql_takes_a_parameter,
    a_key_may_be_compared_with_columns_of_two_types,
    a_query_with_no_key_has_one_value,
    a_query_that_is_not_parsed_is_still_right,
    an_error_in_one_key_s_rows_fails_only_that_key,
);

const PAGE: &str =
    r#"{"parts": [{"name": "user", "type": "int"}, {"name": "page", "type": "int"}]}"#;

async fn posts(db: &Db) {
    db.run(
        "CREATE TABLE p (id int, uid int, kind varchar(9), score int);
         INSERT INTO p VALUES (1, 1, 'a', 9), (2, 1, 'a', 7), (3, 2, 'a', 5), (4, 2, 'a', 3)",
    )
    .await;
}

/// The column `v` of each key's rows.
async fn values(db: &Db, query: &str, rule: &str, keys: &[&str]) -> Vec<String> {
    let source = db.source_with(query, rule, |settings| settings.many = true);
    source.check().await.unwrap_or_else(|error| panic!("{query}: {error}"));
    let column = |outcome: String| match serde_json::from_str::<Vec<serde_json::Value>>(&outcome) {
        Ok(rows) => rows.iter().map(|row| row["v"].to_string()).collect::<Vec<_>>().join(" "),
        Err(_) => outcome,
    };
    load(&source, keys).await.into_iter().map(column).collect()
}

async fn no_row_of_another_key_shows_in_a_value(db: Db) {
    posts(&db).await;
    let mut cases = vec![
        ("SELECT uid, sum(score) OVER (ORDER BY id) AS v FROM ROWS ORDER BY id", ["9 16", "5 8"]),
        ("SELECT uid, count(*) OVER () AS v FROM ROWS", ["2 2", "2 2"]),
        ("SELECT uid, id AS v FROM ROWS ORDER BY id LIMIT 1", ["1", "3"]),
        ("SELECT uid, id AS v FROM ROWS ORDER BY id LIMIT 9 OFFSET 1", ["2", "4"]),
        (
            "WITH a AS (SELECT * FROM ROWS), b AS (SELECT * FROM a ORDER BY id LIMIT 1) \
             SELECT uid, id AS v FROM b",
            ["1", "3"],
        ),
    ];
    cases.extend(db.pick(
        vec![
            ("SELECT DISTINCT ON (kind) uid, id AS v FROM ROWS ORDER BY kind, id", ["1", "3"]),
            ("SELECT uid, id AS v FROM ROWS ORDER BY id OFFSET 1", ["2", "4"]),
            ("SELECT total(score) AS v FROM ROWS", ["16", "8"]),
            ("SELECT nth(id) AS v FROM ROWS AND id % 2 = 1", ["1", "3"]),
        ],
        vec![("SELECT id AS v FROM ROWS ORDER BY id /*! LIMIT 1 */", ["1", "3"])],
        vec![("SELECT uid, sum(score) AS v FROM ROWS GROUP BY kind", ["16", "8"])],
    ));
    let functions = "CREATE AGGREGATE total(int) (sfunc = int4pl, stype = int);
        CREATE FUNCTION nth(int) RETURNS int VOLATILE LANGUAGE sql AS 'SELECT $1'";
    db.run(db.pick(functions, "SELECT 1", "SELECT 1")).await;
    for (query, expected) in cases {
        for condition in ["uid IN (:keys)", "uid = ANY(:keys)", "uid = :key"] {
            let query = query.replace("ROWS", &format!("p WHERE {condition}"));
            assert_eq!(values(&db, &query, INT, &["1", "2"]).await, expected, "{query}");
        }
    }
}

async fn a_query_may_return_any_columns(db: Db) {
    posts(&db).await;
    for query in [
        "SELECT score AS v FROM p WHERE id IN (:keys)",
        "SELECT uid AS id, score AS v FROM p WHERE p.id = :key;",
        "SELECT score AS v, id IS NULL AS n FROM p WHERE :key = id -- by id",
        "SELECT q.score AS v FROM p JOIN p q USING (id) WHERE (p.id IN (:keys)) ORDER BY 1",
        "SELECT * FROM (SELECT score AS v FROM p WHERE id IN (:keys)) s",
        "SELECT score AS v FROM p WHERE id + 1 = :key + 1",
        "SELECT score AS v FROM p WHERE EXISTS (SELECT 1 FROM (SELECT 1 AS one) o WHERE p.id = :key)",
    ] {
        assert_eq!(
            values(&db, query, INT, &["2", "1", "5"]).await,
            ["7", "9", "absent"],
            "{query}"
        );
    }
    let count = "SELECT count(*) AS v FROM p WHERE uid = :key";
    assert_eq!(values(&db, count, INT, &["1", "3"]).await, ["2", "0"]);
}

async fn parts_go_wherever_sql_takes_a_parameter(db: Db) {
    posts(&db).await;
    // MySQL takes a parameter there, but no arithmetic.
    let offset = db.pick(":page * 1", ":page", ":page * 1");
    let page =
        format!("SELECT id AS v FROM p WHERE uid = :user ORDER BY id LIMIT 1 OFFSET {offset}");
    let keys = ["1:0", "2:1", "1:1", "1:2"];
    assert_eq!(values(&db, &page, PAGE, &keys).await, ["1", "4", "2", "absent"]);
    for (query, expected) in [
        (
            db.pick(
                "SELECT :page + :user AS v",
                "SELECT :page + (:user + 0) AS v",
                "SELECT :page + :user AS v",
            ),
            ["1", "3", "2", "3"],
        ),
        ("SELECT :page AS v FROM p WHERE id = :user AND :page < 2", ["0", "1", "1", "absent"]),
        ("SELECT id AS v FROM p WHERE (uid, id) = (:user, :page)", ["absent", "absent", "1", "2"]),
        (
            "SELECT id AS v FROM p WHERE id = :page AND score > 0 AND (uid = :user)",
            ["absent", "absent", "1", "2"],
        ),
        ("SELECT id AS v FROM p WHERE (id, uid) = (:page, :user)", ["absent", "absent", "1", "2"]),
    ] {
        assert_eq!(values(&db, query, PAGE, &keys).await, expected, "{query}");
    }
    if db.origin.kind() == Kind::Postgres {
        let groups =
            "SELECT id / :key AS v FROM p WHERE id = ANY(ARRAY[:key, 3]) GROUP BY id / :key";
        assert_eq!(values(&db, groups, INT, &["2", "3"]).await, ["1", "1"]);
    }
}

async fn a_key_may_be_compared_with_columns_of_two_types(db: Db) {
    posts(&db).await;
    db.run("INSERT INTO p VALUES (0, 0, 'b', 1)").await;
    let query = "SELECT score AS v FROM p WHERE id = :key OR kind = :key ORDER BY id";
    assert_eq!(values(&db, query, TEXT, &["a", "3", "c"]).await, ["9 7 5 3", "5", "absent"]);
}

async fn a_query_with_no_key_has_one_value(db: Db) {
    posts(&db).await;
    let (query, no_key) = ("SELECT id AS v FROM p ORDER BY score LIMIT 2", r#"{"parts": []}"#);
    assert_eq!(values(&db, query, no_key, &[""]).await, ["4 3"]);
    assert_fails(db.source(query, no_key).check().await, "set `many = true`");
}

async fn a_query_that_is_not_parsed_is_still_right(db: Db) {
    posts(&db).await;
    let long = "x".repeat(20_000);
    let query = format!("SELECT sum(score) AS v FROM p WHERE uid IN (:keys) AND kind <> '{long}'");
    assert_eq!(values(&db, &query, INT, &["1", "2", "3"]).await, ["16", "8", "null"]);
}

async fn an_error_in_one_key_s_rows_fails_only_that_key(db: Db) {
    posts(&db).await;
    let query = db.pick(
        "SELECT (SELECT score FROM p WHERE id <= :key) AS v",
        "SELECT (SELECT score FROM p WHERE id <= :key) AS v",
        "SELECT abs(-9223372036854775806 - id) * 0 + score AS v FROM p WHERE id = :key",
    );
    let outcomes = values(&db, query, INT, &["2", "1"]).await;
    assert_says(&outcomes[0], "failed: ");
    assert_eq!(outcomes[1], "9");
}

#[tokio::test]
async fn slow_keys_are_spread_over_many_calls() {
    for (db, sleep) in [(Db::postgres(), "pg_sleep"), (Db::mariadb(), "sleep")] {
        let source = db.source(&format!("SELECT {sleep}(0.1), :key AS k"), INT);
        assert!(source.batch_size() <= 8);
        load(&source, &["1", "2"]).await;
        assert_eq!(source.batch_size(), 1);
    }
}

#[tokio::test]
async fn postgres_runs_any_query_for_a_whole_batch_in_one_statement() {
    let database = Postgres::shared().database();
    let db = Db::at(database.url(), ());
    posts(&db).await;
    let keys: Vec<_> = (0..500).map(|n| format!("{}:{}", n / 2, n % 2)).collect();
    let query = "SELECT id FROM p WHERE uid = :user ORDER BY id LIMIT 1 OFFSET :page";
    let outcomes = load(&db.source(query, PAGE), &keys).await;
    assert_eq!(outcomes.iter().filter(|outcome| *outcome != "absent").count(), 4);
    assert_eq!(database.usage("FROM p WHERE").queries, 1);
}

#[tokio::test]
async fn mysql_variables_carry_nothing_from_one_key_s_rows_to_another_s() {
    let db = Db::mariadb();
    posts(&db).await;
    let query =
        "SELECT CAST(@n := @n + 1 AS SIGNED) AS v FROM p, (SELECT @n := 0) n WHERE uid IN (:keys)";
    assert_eq!(values(&db, query, INT, &["1", "2"]).await, ["1 2", "1 2"]);
}

#[tokio::test]
async fn postgres_reads_an_integer_part_as_it_does_a_literal() {
    let db = Db::postgres();
    db.run("CREATE TABLE t AS SELECT 'abc' AS name, date '2030-01-03' AS d, ARRAY[2] AS ids").await;
    for (query, keys, expected) in [
        ("SELECT '[10,20]'::jsonb -> :key AS v", ["0", "1"], ["10", "20"]),
        ("SELECT length(substring(name from :key)) AS v FROM t", ["1", "3"], ["3", "1"]),
        ("SELECT 1 AS v FROM t WHERE d > date '2030-01-01' + :key", ["1", "2"], ["1", "absent"]),
        ("SELECT 1 AS v FROM t WHERE ids @> ARRAY[:key]", ["2", "3"], ["1", "absent"]),
        ("SELECT 1 AS v FROM t WHERE :key = ANY(ids)", ["2", "99999999999"], ["1", "absent"]),
        ("SELECT 1 AS v FROM t WHERE name > :key", ["1", "2"], ["1", "1"]),
    ] {
        assert_eq!(values(&db, query, INT, &keys).await, expected, "{query}");
    }
    for condition in [":user > ALL(ids)", "name > :user"] {
        let query = format!("SELECT '[10,20]'::jsonb -> :page AS v FROM t WHERE {condition}");
        assert_eq!(values(&db, &query, PAGE, &["99999999999:1", "3:0"]).await, ["20", "10"]);
    }
}

#[tokio::test]
async fn sqlite_gets_a_text_key_of_digits_as_text() {
    let db = Db::sqlite();
    db.run(
        r#"CREATE TABLE t (v INTEGER PRIMARY KEY, n INTEGER, doc text, bare);
           INSERT INTO t VALUES (12345, 12345, '{"zip":"12345"}', 12345);
           CREATE VIEW shown AS SELECT *, doc ->> 'zip' AS zip FROM t"#,
    )
    .await;
    for (rows, rule) in [
        ("t WHERE json_extract(doc, '$.zip') = :key", TEXT),
        ("shown WHERE zip = :key", TEXT),
        ("shown WHERE n = :key", TEXT),
        ("t WHERE n IN (:keys)", TEXT),
        ("t WHERE rowid = :key", TEXT),
        ("t WHERE bare = :key", INT),
    ] {
        let query = format!("SELECT v FROM {rows}");
        assert_eq!(values(&db, &query, rule, &["12345"]).await, ["12345"], "{query}");
        assert_eq!(values(&db, &query, rule, &["12345", "1"]).await, ["12345", "absent"]);
    }
    let pair = "SELECT v FROM t WHERE (v, n) IN (:keys)";
    assert_eq!(values(&db, pair, INT_AND_TEXT, &["12345:12345", "1:1"]).await, ["12345", "absent"]);
}
