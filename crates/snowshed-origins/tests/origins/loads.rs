//! Loading rows by key, the same on every database.

use snowshed::Loader;
use snowshed_origins::{BigNumbers, Origin, SourceSettings};

use crate::fixture::*;

on_every_database!(
    rows_come_back_in_the_order_of_their_keys,
    full_batches_load_side_by_side,
    keys_stay_text,
    parameters_are_found_only_outside_strings_and_comments,
    two_rows_fail_one_key_unless_there_may_be_many,
    a_value_past_the_limit_fails_only_its_key,
    composite_keys_match_on_every_part,
    as_of_chooses_the_period_and_valid_until_ends_it,
    big_numbers_keep_every_digit,
    a_changed_schema_is_followed,
    a_key_column_that_becomes_text_is_followed_at_once,
    check_finds_mistakes_without_real_keys,
);

const BY_ID: &str = "SELECT id, name FROM item WHERE id IN (:keys)";

async fn items(db: &Db) {
    db.run("CREATE TABLE item (id int PRIMARY KEY, name varchar(50)); INSERT INTO item VALUES (1, 'tea'), (2, NULL)").await;
}

async fn rows_come_back_in_the_order_of_their_keys(db: Db) {
    items(&db).await;
    for key in [INT, TEXT] {
        let outcomes =
            load(&db.source(BY_ID, key), &["2", "3", "99999999999999999999999", "1"]).await;
        assert_eq!(
            outcomes,
            [r#"{"id":2,"name":null}"#, "absent", "absent", r#"{"id":1,"name":"tea"}"#]
        );
    }
}

async fn full_batches_load_side_by_side(db: Db) {
    db.run(&format!(
        "CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t SELECT n * 2 FROM {}",
        db.series(4000)
    ))
    .await;
    let source = db.source("SELECT id FROM t WHERE id IN (:keys)", INT);
    let batches = (0..8).map(async |batch| {
        let ids: Vec<usize> = (1..=1000 - batch * 100).map(|id| id + batch * 1000).collect();
        let expected = ids
            .iter()
            .map(|id| if id % 2 == 0 { format!(r#"{{"id":{id}}}"#) } else { "absent".into() });
        let keys: Vec<_> = ids.iter().map(usize::to_string).collect();
        assert_eq!(load(&source, &keys).await, expected.collect::<Vec<_>>());
    });
    futures_util::future::join_all(batches).await;
}

async fn keys_stay_text(db: Db) {
    let backslash = db.pick(r"'a\'", r"'a\\'", r"'a\'");
    db.run(&format!(
        r#"CREATE TABLE t (k varchar(50) PRIMARY KEY);
           INSERT INTO t VALUES (''), ('it''s'), ('"{{a,b}}"'), ({backslash}), ('NULL'), ('茶'), (':keys'), ('7')"#
    ))
    .await;
    let source = db.source("SELECT k FROM t WHERE k IN (:keys)", TEXT);
    let keys = ["", "it's", "\"{a,b}\"", "a\\", "NULL", "茶", ":keys", "7"];
    let junk = ["') OR ('1' = '1", "\",\"7", "a\0b", "0", "07"];
    let rows = keys.map(|key| serde_json::json!({ "k": key }).to_string());
    assert_eq!(
        load(&source, &[&keys[..], &junk].concat()).await,
        [&rows[..], &junk.map(|_| "absent".into())].concat()
    );
    assert_eq!(
        load(&db.source("SELECT k FROM t WHERE k IN (:keys)", INT), &["7", "0"]).await,
        [r#"{"k":"7"}"#, "absent"]
    );
}

async fn parameters_are_found_only_outside_strings_and_comments(db: Db) {
    items(&db).await;
    let own = db.pick(
        r"$x$ ':a $x$::text <> E'\' :b' AND (ARRAY[1])[1:id] <> '{}' /* /* :c */ :d */",
        "'\\' :a' <> \" :b\" # it's :c\n",
        "(SELECT 1 AS [it's :a])",
    );
    let query = format!(
        "SELECT id, 'it''s :keys' AS \"a :b\" -- isn't :as_of\r\n FROM item /* :since */ \
         WHERE id in(\n :keys ) AND {own} AND id IN (:keys);\n"
    );
    let source = db.source(&query, INT);
    assert_eq!(
        load(&source, &["1", "5", "6"]).await,
        [r#"{"id":1,"a :b":"it's :keys"}"#, "absent", "absent"]
    );
    assert!(!source.takes_as_of());
}

async fn two_rows_fail_one_key_unless_there_may_be_many(db: Db) {
    db.run("CREATE TABLE t (k int, n int); INSERT INTO t VALUES (1, 1), (2, 5), (1, 3), (1, 2)")
        .await;
    let query = "SELECT k, n FROM t WHERE k IN (:keys) ORDER BY n DESC";
    let outcomes = load(&db.source(query, INT), &["1", "2"]).await;
    assert_says(&outcomes[0], "failed: the query returned more than one row");
    assert_eq!(outcomes[1], r#"{"k":2,"n":5}"#);
    assert_eq!(
        load(&db.source_with(query, INT, |settings| settings.many = true), &["1", "2", "3"]).await,
        [r#"[{"k":1,"n":3},{"k":1,"n":2},{"k":1,"n":1}]"#, r#"[{"k":2,"n":5}]"#, "absent"]
    );
}

async fn a_value_past_the_limit_fails_only_its_key(db: Db) {
    db.run(&format!(
        "CREATE TABLE t (k int); INSERT INTO t SELECT 1 FROM {}; INSERT INTO t VALUES (2)",
        db.series(17)
    ))
    .await;
    let mebibyte = db.pick("repeat('0', 1048576)", "repeat('0', 1048576)", "hex(zeroblob(524288))");
    let query = format!("SELECT k, {mebibyte} AS v FROM t WHERE k IN (:keys)");
    let outcomes =
        load(&db.source_with(&query, INT, |settings| settings.many = true), &["1", "2"]).await;
    assert_says(&outcomes[0], "larger than 16 MiB");
    assert_eq!(outcomes[1].len(), (1 << 20) + r#"[{"k":2,"v":""}]"#.len());
}

async fn composite_keys_match_on_every_part(db: Db) {
    db.run("CREATE TABLE t (a int, b varchar(9), PRIMARY KEY (a, b)); INSERT INTO t VALUES (1, 'x'), (2, 'y:z')").await;
    let source = db.source("SELECT a, b FROM t WHERE (a, b) IN (:keys)", INT_AND_TEXT);
    assert_eq!(
        load(&source, &["1:y:z", "2:y:z", "1:x", "2:x", "2:y"]).await,
        ["absent", r#"{"a":2,"b":"y:z"}"#, r#"{"a":1,"b":"x"}"#, "absent", "absent"]
    );
    assert_eq!(load(&source, &["1:x"]).await, [r#"{"a":1,"b":"x"}"#]);
}

async fn as_of_chooses_the_period_and_valid_until_ends_it(db: Db) {
    let db = db.in_zone("Asia/Shanghai");
    let time = db.pick("timestamp", "datetime", "datetime");
    db.run(&format!(
        "CREATE TABLE rate (k int, rate int, starts {time}, ends {time});
         INSERT INTO rate VALUES (1, 2, '2030-01-01 00:00:00', '2030-01-02T00:00:00'), (1, 3, '2030-01-02T00:00:00', NULL)"
    ))
    .await;
    let query = "SELECT k, rate, ends FROM rate WHERE starts <= :as_of AND k IN (:keys) AND (ends IS NULL OR :as_of < ends)";
    let source = db.source_with(query, INT, |settings| settings.valid_until = Some("ends".into()));
    assert!(source.takes_as_of());
    for (as_of, expected) in [
        ("2029-12-31T15:59:59Z", "absent"),
        ("2030-01-01T15:59:59.999999999Z", "until 2030-01-01T16:00:00Z"),
        ("2030-01-01T16:00:00Z", r#"{"k":1,"rate":3,"ends":null}"#),
    ] {
        assert_eq!(try_load(&source, &["1"], &call_at(as_of)).await.unwrap(), [expected]);
    }
}

async fn big_numbers_keep_every_digit(db: Db) {
    db.run("CREATE TABLE t (k bigint); INSERT INTO t VALUES (9007199254740991), (9007199254740992), (9007199254740993), (-9223372036854775808)").await;
    let (query, keys) = (
        "SELECT k FROM t WHERE k IN (:keys)",
        ["9007199254740991", "9007199254740993", "-9223372036854775808"],
    );
    assert_eq!(
        load(&db.source(query, INT), &keys).await,
        keys.map(|key| format!(r#"{{"k":{key}}}"#))
    );
    assert_eq!(
        load(
            &db.source_with(query, INT, |settings| settings.big_numbers = BigNumbers::String),
            &keys
        )
        .await,
        [
            r#"{"k":9007199254740991}"#,
            r#"{"k":"9007199254740993"}"#,
            r#"{"k":"-9223372036854775808"}"#
        ]
    );
}

async fn a_changed_schema_is_followed(db: Db) {
    items(&db).await;
    let source = db.source("SELECT * FROM item WHERE id IN (:keys)", INT);
    assert_eq!(load(&source, &["1"]).await, [r#"{"id":1,"name":"tea"}"#]);
    db.run(db.pick(
        "ALTER TABLE item ADD tags int[] DEFAULT '{1}'",
        "ALTER TABLE item ADD tags json DEFAULT ('[1]')",
        "ALTER TABLE item ADD tags json DEFAULT '[1]'",
    ))
    .await;
    assert_eq!(load(&source, &["1"]).await, [r#"{"id":1,"name":"tea","tags":[1]}"#]);
    db.run("DROP TABLE item").await;
    assert_fails(try_load(&source, &["1"], &call()).await, "item");
    items(&db).await;
    assert_eq!(load(&source, &["1"]).await, [r#"{"id":1,"name":"tea"}"#]);
}

async fn a_key_column_that_becomes_text_is_followed_at_once(db: Db) {
    items(&db).await;
    let sources = [(); 2].map(|()| db.source("SELECT name FROM item WHERE id IN (:keys)", TEXT));
    for source in &sources {
        assert_eq!(load(source, &["1", "A-1"]).await, [r#"{"name":"tea"}"#, "absent"]);
    }
    db.run(db.pick(
        "ALTER TABLE item ALTER id TYPE text",
        "ALTER TABLE item MODIFY id varchar(9)",
        "DROP TABLE item; CREATE TABLE item (id text, name text); INSERT INTO item VALUES (1, 'tea')",
    ))
    .await;
    db.run("INSERT INTO item VALUES ('A-1', 'rice'), ('01', 'salt')").await;
    assert_eq!(load(&sources[0], &["A-1"]).await, [r#"{"name":"rice"}"#]);
    assert_eq!(load(&sources[1], &["1"]).await, [r#"{"name":"tea"}"#]);
}

async fn check_finds_mistakes_without_real_keys(db: Db) {
    items(&db).await;
    assert_eq!(db.source(BY_ID, INT).check().await.unwrap(), [""; 0]);
    assert_fails(
        db.source("SELECT id, nmae FROM item WHERE id IN (:keys)", INT).check().await,
        "nmae",
    );
    assert_fails(
        db.source("SELECT id, name, name FROM item WHERE id IN (:keys)", INT).check().await,
        "two columns named `name`",
    );
    assert_fails(db.source(BY_ID, INT_AND_TEXT).check().await, "its key has 2 parts");
    assert_fails(
        db.source("SELECT id, name FROM item WHERE (id, name) IN (:keys)", INT).check().await,
        "its key has 1 part",
    );
    let ends = db.source_with(BY_ID, INT, |settings| settings.valid_until = Some("ends".into()));
    assert_fails(
        ends.check().await,
        "`valid_until` is `ends`, but the query returns only id, name",
    );
}

#[test]
fn a_wrong_query_is_refused_without_connecting() {
    let origin = Origin::from_url("sqlite://missing.db").unwrap();
    for (query, why) in [
        ("SELECT id FROM t", "must use its key"),
        ("SELECT id FROM t WHERE id = :keys", "must be written as"),
        ("SELECT id FROM t WHERE id NOT IN (:keys)", "must be written as"),
        ("SELECT id FROM t WHERE id = :id", "not `:id`"),
        ("SELECT id FROM t WHERE id = ?", "not `?`"),
        ("SELECT id FROM t WHERE id = $1", "can use `:key`"),
        ("SELECT id FROM t WHERE id IN (:keys) AND a = 'b", "never closed"),
    ] {
        assert_fails(
            origin.source(&SourceSettings { query: Some(query.into()), ..Default::default() }),
            why,
        );
    }
    let key = rule(r#"{"parts": [{"name": "tenant"}, {"name": "id"}]}"#);
    let query = Some("SELECT id FROM t WHERE id = :id".into());
    assert_fails(
        origin.source(&SourceSettings { query, key, ..Default::default() }),
        "no `:tenant`",
    );
    assert_fails(
        origin.source(&SourceSettings { path: Some("/{key}".into()), ..Default::default() }),
        "`query`",
    );
}

#[test]
fn the_version_follows_what_shapes_a_value() {
    let db = Db::sqlite();
    let plain = db.source(BY_ID, INT).version();
    assert_eq!(
        plain,
        db.source(&format!(" {BY_ID}\r\n"), r#"{"type": "int", "min": 1}"#).version()
    );
    let versions = std::collections::HashSet::from([
        plain,
        db.source(BY_ID, TEXT).version(),
        db.source(&BY_ID.replace("name", "title"), INT).version(),
        db.source_with(BY_ID, INT, |settings| settings.many = true).version(),
        db.source_with(BY_ID, INT, |settings| settings.valid_until = Some("name".into())).version(),
        db.source_with(BY_ID, INT, |settings| settings.big_numbers = BigNumbers::String).version(),
        db.in_zone("Asia/Shanghai").source(BY_ID, INT).version(),
    ]);
    assert_eq!(versions.len(), 7);
}

#[tokio::test]
async fn sqlite_compares_as_of_with_seconds_as_well_as_text() {
    let db = Db::sqlite();
    db.run(
        "CREATE TABLE t (k int, v int, starts integer, ends real);
         INSERT INTO t VALUES (1, 2, 0, 100), (1, 3, 100, 200),
             (2, 2, '1970-01-01', '1970-01-01T00:01:40Z'), (2, 3, '1970-01-01 00:01:40', '1971-01-01')",
    )
    .await;
    for condition in [
        "starts <= :as_of AND :as_of < ends",
        r#":as_of>=t."starts" AND [t].ends>:as_of"#,
        "starts <= :as_of AND :as_of < coalesce(ends, 1e12)",
        ":as_of BETWEEN starts AND ends AND ends <> :as_of",
        "starts <= :as_of AND ends > :as_of AND :as_of < CASE WHEN k THEN '1980-01-01' END",
        "starts <= :as_of AND ends > :as_of AND :as_of < date(date('now'))",
    ] {
        let source =
            db.source(&format!("SELECT k, v FROM t WHERE k IN (:keys) AND {condition}"), INT);
        for (time, v) in [("1970-01-01T00:01:39.5Z", 2), ("1970-01-01T00:01:40Z", 3)] {
            let rows = try_load(&source, &["1", "2"], &call_at(time)).await.unwrap();
            assert_eq!(rows, [1, 2].map(|k| format!(r#"{{"k":{k},"v":{v}}}"#)), "{condition}");
        }
    }
}
