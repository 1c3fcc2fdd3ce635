//! Keys that a database reads more loosely than their rule does, or can't read at all.

use snowshed::{Case, Loaded, Loader};
use testkit::Postgres;

use crate::fixture::*;

on_every_database!(
    another_spelling_of_a_number_is_served_but_not_kept,
    another_case_is_served_but_not_kept,
    a_caseless_key_finds_and_keeps_any_case,
    a_key_gets_its_rows_of_every_spelling,
    cases_that_the_database_tells_apart_stay_apart,
    uuids_are_found_in_the_usual_column_type,
    a_value_without_its_key_is_kept_only_under_its_row_s_spelling,
    where_no_row_shows_a_spelling_only_the_plain_one_is_kept,
    a_time_is_kept_as_it_is_printed,
);

const BY_K: &str = "SELECT k FROM t WHERE k IN (:keys)";

async fn table(db: &Db, key_type: &str, rows: &str) {
    db.run(&format!("CREATE TABLE t (k {key_type}); INSERT INTO t VALUES {rows}")).await;
}

fn row(key: &str) -> String {
    format!(r#"{{"k":"{key}"}}"#)
}

fn uncached(key: &str) -> String {
    format!("uncached {}", row(key))
}

async fn another_spelling_of_a_number_is_served_but_not_kept(db: Db) {
    table(&db, "int", "(0), (7), (8)").await;
    assert_eq!(
        load(&db.source(BY_K, TEXT), &["007", "7", "+8", "tea", "", "9"]).await,
        [r#"uncached {"k":7}"#, r#"{"k":7}"#, r#"uncached {"k":8}"#, "absent", "absent", "absent"]
    );
}

async fn another_case_is_served_but_not_kept(db: Db) {
    table(&db, db.caseless_type().await, "('Alice'), ('bob')").await;
    assert_says(&db.source(BY_K, TEXT).check().await.unwrap()[0], "case = \"insensitive\"");
    assert_eq!(db.source(BY_K, CASELESS).check().await.unwrap(), [""; 0]);
    assert_eq!(
        load(&db.source(BY_K, TEXT), &["alice", "Alice", "ALICE", "BOB", "carol"]).await,
        [uncached("Alice"), row("Alice"), uncached("Alice"), uncached("bob"), "absent".into()]
    );
}

async fn a_caseless_key_finds_and_keeps_any_case(db: Db) {
    // The test server's own locale knows only ASCII.
    let icu =
        "CREATE COLLATION ci (provider = icu, locale = 'und-u-ks-level2', deterministic = false)";
    db.run(db.pick(icu, "SELECT 1", "SELECT 1")).await;
    table(
        &db,
        db.pick("text COLLATE ci", "varchar(9)", "text COLLATE NOCASE"),
        "('Alice'), ('Émile')",
    )
    .await;
    let source = db.source(BY_K, CASELESS);
    assert_eq!(load(&source, &["alice", "bob"]).await, [row("Alice"), "absent".into()]);
    assert_eq!(
        load(&source, &["alice", "émile", "bob"]).await,
        [row("Alice"), row("Émile"), "absent".into()]
    );
}

async fn a_key_gets_its_rows_of_every_spelling(db: Db) {
    table(&db, db.caseless_type().await, "('a'), ('A'), ('b')").await;
    let outcomes =
        load(&db.source_with(BY_K, TEXT, |settings| settings.many = true), &["a", "A", "b"]).await;
    let both = format!("uncached [{},{}]", row("a"), row("A"));
    assert_eq!(outcomes, [both.clone(), both, format!("[{}]", row("b"))]);

    // Invalidating a new row `Ann` would not reach `ANN`.
    db.run("INSERT INTO t VALUES ('ANN')").await;
    let many = db.source_with(BY_K, TEXT, |settings| settings.many = true);
    assert_eq!(load(&many, &["ANN"]).await, [format!("uncached [{}]", row("ANN"))]);
    let count = db.source("SELECT count(*) AS n FROM t WHERE k = :key GROUP BY k", TEXT);
    assert_eq!(load(&count, &["ANN"]).await, [r#"uncached {"n":1}"#]);
}

async fn cases_that_the_database_tells_apart_stay_apart(db: Db) {
    table(&db, db.pick("text", bytewise_in_mysql(), "text"), "('ab'), ('aB'), ('e')").await;
    assert_eq!(db.source(BY_K, TEXT).check().await.unwrap(), [""; 0]);
    assert_eq!(
        load(&db.source(BY_K, TEXT), &["ab", "aB", "AB", "ab ", "é"]).await,
        [row("ab"), row("aB"), "absent".into(), "absent".into(), "absent".into()]
    );
}

async fn uuids_are_found_in_the_usual_column_type(db: Db) {
    let uuid = "67e55044-10b1-426f-9247-bb680e5fe0c8";
    table(
        &db,
        db.pick("uuid", Db::mariadb_or_mysql("uuid", "char(36)"), "uuid"),
        &format!("('{uuid}')"),
    )
    .await;
    assert_eq!(
        load(&db.source(BY_K, UUID), &[uuid, &uuid.replace('6', "7")]).await,
        [row(uuid), "absent".into()]
    );
    let upper = db.pick(uncached(uuid), uncached(uuid), "absent".into());
    assert_eq!(
        load(&db.source(BY_K, TEXT), &[uuid, "tea", &uuid.to_uppercase()]).await,
        [row(uuid), "absent".into(), upper]
    );
    if let Some(bytes) = db.pick(None, Some("binary(16)"), Some("blob")) {
        db.run("DROP TABLE t").await;
        table(&db, bytes, &format!("(x'{}')", uuid.replace('-', ""))).await;
        let source = db.source(BY_K, UUID);
        assert_eq!(load(&source, &[uuid]).await, [row("Z+VQRBCxQm+SR7toDl/gyA==")]);
        assert_eq!(scan(&source, "SELECT k FROM t").await.unwrap(), [uuid]);
    }
}

async fn a_value_without_its_key_is_kept_only_under_its_row_s_spelling(db: Db) {
    db.run(&format!(
        "CREATE TABLE t (id int, loose {}, exact {}, v int);
         INSERT INTO t VALUES (7, 'Alice', 'Alice', 1); CREATE VIEW shown AS SELECT * FROM t",
        db.caseless_type().await,
        db.pick("text", bytewise_in_mysql(), "text")
    ))
    .await;
    let like = db.pick("exact ILIKE :key", "loose LIKE :key", "exact LIKE :key");
    for (condition, own, other) in [
        ("id = :key", "7", "007"),
        ("loose = :key", "Alice", "alice"),
        ("loose IN (:keys)", "Alice", "ALICE"),
        ("(:key = loose OR v = 0)", "Alice", "ALICE"),
        ("lower(exact) = lower(:key)", "Alice", "ALICE"),
        (like, "Alice", "alice"),
    ] {
        for query in [
            "SELECT v FROM t WHERE KEY",
            "SELECT v FROM shown WHERE KEY LIMIT 1",
            "WITH s AS (SELECT * FROM t) SELECT sum(v) AS v FROM s WHERE KEY",
            "SELECT v FROM t WHERE v IN (SELECT v FROM t WHERE KEY)",
        ] {
            let query = query.replace("KEY", condition);
            let outcomes = load(&db.source(&query, TEXT), &[own, other]).await;
            // Anywhere else, a row that is added as `ALICE` could change the answer for `Alice`.
            let is_one_row = query.starts_with("SELECT v FROM t WHERE loose") && condition != like;
            let of_own =
                if own == "7" || is_one_row { r#"{"v":1}"# } else { r#"uncached {"v":1}"# };
            assert_eq!(outcomes, [of_own, r#"uncached {"v":1}"#], "{query}");
        }
    }
}

async fn where_no_row_shows_a_spelling_only_the_plain_one_is_kept(db: Db) {
    table(&db, db.caseless_type().await, "('Alice')").await;
    let count = db.source("SELECT count(*) AS n FROM t WHERE k = :key", TEXT);
    assert_eq!(load(&count, &["bob", "Bob"]).await, [r#"{"n":0}"#, r#"uncached {"n":0}"#]);
    let keys = ["bob", "Bob"].map(Vec::from);
    let absences = db.source(BY_K, TEXT).load(&keys, &call()).await.unwrap();
    let absences: Vec<_> = absences.into_iter().map(without_tag_for_rare_letters).collect();
    assert!(matches!(absences[..], [Loaded::Absent, Loaded::AbsentUntil(_)]));
    assert_eq!(
        count.key_rule().plain_spelling("Bøß ".as_bytes(), Case::Insensitive).unwrap(),
        b"boss"
    );

    let query = "WITH p AS (SELECT lower(:key) AS name) SELECT k FROM t, p WHERE lower(k) = name";
    let unseen = db.source(query, TEXT);
    assert_says(&unseen.check().await.unwrap()[0], "only keys in lower case");
    assert_eq!(load(&unseen, &["alice", "ALICE"]).await, [row("Alice"), uncached("Alice")]);
    assert_eq!(unseen.key_rule().plain_spelling(b"Alice", Case::Insensitive).unwrap(), b"alice");
    assert_fails(scan(&unseen, "SELECT k FROM t").await, "would hide rows");

    let pattern = db.pick("'%' || :key || '%'", "concat('%', :key, '%')", "'%' || :key || '%'");
    let search = db.source(&format!("SELECT k FROM t WHERE k LIKE {pattern}"), TEXT);
    assert_eq!(load(&search, &["Al"]).await, [row("Alice")]);
}

async fn a_time_is_kept_as_it_is_printed(db: Db) {
    let db = db.in_zone("Asia/Shanghai");
    let (printed, local) = ("2030-01-01T19:04:05.25Z", "2030-01-02 03:04:05.25");
    let types = db.pick(
        [("timestamp", local), ("timestamptz", printed)],
        [("datetime(3)", local), ("timestamp(3)", "2030-01-01 19:04:05.25")],
        [("datetime", local), ("timestamp", printed)],
    );
    for (key_type, written) in types {
        db.run(&format!(
            "CREATE TABLE t (a int, k {key_type}); INSERT INTO t VALUES (1, '{written}')"
        ))
        .await;
        for query in [
            "SELECT k FROM t WHERE (a, k) IN (:keys)",
            "SELECT k FROM t WHERE (a, k) IN (:keys) LIMIT 1",
        ] {
            let source = db.source(query, INT_AND_TEXT);
            let keys = [printed, "2030-01-02T03:04:05.25+08:00", "2030-01-01T19:04:05Z", "tea"];
            assert_eq!(
                load(&source, &keys.map(|time| format!("1:{time}"))).await,
                [row(printed), uncached(printed), "absent".into(), "absent".into()],
                "{key_type}: {query}"
            );
        }
        db.run("DROP TABLE t").await;
    }
}

#[tokio::test]
async fn a_mysql_collation_is_judged_by_its_name() {
    let db = Db::mariadb();
    let collation = Db::mariadb_or_mysql("utf8mb4_uca1400_as_cs", "utf8mb4_0900_as_cs");
    table(&db, &format!("varchar(9) COLLATE {collation}"), "('alice'), ('Alice')").await;
    let source = db.source(BY_K, TEXT);
    assert_eq!(source.check().await.unwrap(), [""; 0]);
    assert_eq!(
        load(&source, &["alice", "Alice", "ALICE"]).await,
        [row("alice"), row("Alice"), "absent".into()]
    );
}

#[tokio::test]
async fn mariadb_matches_across_accents_padding_and_letters_that_fold_apart() {
    let db = Db::mariadb();
    table(&db, "varchar(20) COLLATE utf8mb4_general_ci", "('José'), ('strase'), ('maß')").await;
    let source = db.source(BY_K, TEXT);
    assert_eq!(
        load(&source, &["jose", "strase ", "none"]).await,
        [uncached("José"), uncached("strase"), "absent".into()]
    );
    assert_eq!(
        load(&source, &["strase", "straße", "none"]).await,
        [row("strase"), uncached("strase"), "absent".into()]
    );
    assert_eq!(
        load(&source, &["mas", "strase", "none"]).await,
        [uncached("maß"), row("strase"), "absent".into()]
    );
}

#[tokio::test]
async fn a_key_that_the_character_set_cannot_hold_is_absent() {
    let server = Postgres::shared().database();
    server.execute("CREATE DATABASE latin ENCODING 'LATIN1' TEMPLATE template0");
    let postgres = Db::at(server.url().replace(server.name(), "latin"), ());
    for (db, key_type) in [(Db::mariadb(), "varchar(20) CHARACTER SET latin1"), (postgres, "text")]
    {
        table(&db, key_type, "('tea'), ('thé'), ('?')").await;
        for query in [BY_K, "SELECT k FROM t WHERE k = :key LIMIT 1"] {
            let mut outcomes = load(&db.source(query, TEXT), &["🍵", "tea", "茶", "thé"]).await;
            // Whether it is kept depends on the collation.
            assert!(outcomes.pop().unwrap().ends_with(&row("thé")));
            assert_eq!(outcomes, ["absent".into(), row("tea"), "absent".into()]);
        }
    }
}

#[tokio::test]
async fn junk_costs_postgres_one_query_whatever_the_column() {
    let database = Postgres::shared().database();
    let db = Db::at(database.url(), ());
    db.run("CREATE TYPE mood AS ENUM ('calm'); CREATE DOMAIN code AS smallint CHECK (VALUE > 0)")
        .await;
    let uuid = "67e55044-10b1-426f-9247-bb680e5fe0c8";
    let columns = [
        ("code", "7"),
        ("uuid", uuid),
        ("mood", "calm"),
        ("date", "2030-01-02"),
        ("numeric(9)", "7"),
        ("char(9)", "ab"),
        ("inet", "10.0.0.1"),
    ];
    for (key_type, key) in columns {
        table(&db, key_type, &format!("('{key}')")).await;
        database.reset_usage();
        let junk = (0..990)
            .map(|n| format!("tea{n}"))
            .chain(["-1", "99999", "1e999999", "a\0", "2030-02-30"].map(String::from));
        let outcomes =
            load(&db.source(BY_K, TEXT), &junk.chain([key.into()]).collect::<Vec<_>>()).await;
        let (found, junk) = outcomes.split_last().unwrap();
        assert!(found.starts_with('{') && found.contains(key), "{key_type}: {found}");
        assert!(junk.iter().all(|outcome| outcome == "absent"), "{key_type}");
        assert_eq!(database.usage("FROM t WHERE").queries, 1, "{key_type}");
        db.run("DROP TABLE t").await;
    }
}

#[tokio::test]
async fn a_key_or_row_that_postgres_refuses_fails_alone() {
    let db = Db::postgres();
    table(&db, "macaddr", "('08:00:2b:01:02:03')").await;
    let outcomes =
        load(&db.source(BY_K, TEXT), &["tea", "08:00:2b:01:02:03", "08:00:2b:01:02:04"]).await;
    assert_says(&outcomes[0], "failed: invalid input syntax");
    assert_eq!(outcomes[1..], [row("08:00:2b:01:02:03"), "absent".into()]);

    db.run("CREATE TABLE n (k int); INSERT INTO n VALUES (0), (5)").await;
    let outcomes =
        load(&db.source("SELECT k, 10 / k AS v FROM n WHERE k IN (:keys)", INT), &["0", "5"]).await;
    assert_eq!(outcomes, ["failed: division by zero (SQLSTATE 22012)", r#"{"k":5,"v":2}"#]);
}

#[tokio::test]
async fn an_sqlite_boolean_s_keys_are_its_numbers() {
    let db = Db::sqlite();
    table(&db, "boolean", "(0), (1)").await;
    for query in [BY_K, "SELECT k FROM t WHERE k = :key LIMIT 1"] {
        let source = db.source(query, TEXT);
        assert_eq!(load(&source, &["0", "f"]).await, [r#"{"k":false}"#, "absent"], "{query}");
        assert_eq!(scan(&source, "SELECT k FROM t").await.unwrap(), ["0", "1"]);
    }
}

#[tokio::test]
async fn a_key_that_a_function_matches_is_kept_only_in_its_plain_spelling() {
    let db = Db::mariadb();
    let code = bytewise_in_mysql();
    db.run(&format!(
        "CREATE TABLE t (k varchar(9), code {code}); INSERT INTO t VALUES ('Alice', '')"
    ))
    .await;
    for (condition, of_capitals) in [
        ("find_in_set(:key, k) > 0", uncached("Alice")),
        ("position(:key IN k) BETWEEN 1 AND 2", uncached("Alice")),
        ("(SELECT count(*) FROM t v WHERE find_in_set(:key, v.k)) > 0", uncached("Alice")),
        ("code = :key OR find_in_set(:key, k)", uncached("Alice")),
        ("k >= :key", row("Alice")),
        ("k BETWEEN lower(:key) AND 'z'", row("Alice")),
    ] {
        let source = db.source(&format!("SELECT k FROM t WHERE {condition}"), TEXT);
        let outcomes = load(&source, &["alice", "ALICE"]).await;
        assert_eq!(outcomes, [row("Alice"), of_capitals], "{condition}");
    }
}

#[tokio::test]
async fn a_date_key_finds_what_its_literal_finds() {
    for db in [Db::postgres(), Db::mariadb()] {
        table(&db, "date", "('2030-01-02')").await;
        let keys =
            ["2030-01-02T10:00:00", "2030-01-03", "2030-1-2", "2030/01/02", "2030-01-02 00:00:00"];
        for query in ["SELECT k FROM t WHERE k = :key", "SELECT k FROM t WHERE k >= :key"] {
            let source = db.source(query, TEXT);
            for (key, in_batch) in keys.iter().zip(load(&source, &keys).await) {
                let rows = db.origin.rows(&query.replace(":key", &format!("'{key}'"))).await;
                let expected = if rows.unwrap().is_empty() { "absent" } else { &row("2030-01-02") };
                assert_eq!(in_batch.trim_start_matches("uncached "), expected, "{query}: {key}");
                assert_eq!(load(&source, &[key]).await, [in_batch], "{query}: {key}");
            }
        }
    }
}
