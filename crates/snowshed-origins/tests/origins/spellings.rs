//! Keys that a database reads more loosely than their rule does, or can't read at all.

use testkit::Postgres;

use crate::fixture::*;

on_every_database!(
    another_spelling_of_a_number_is_served_but_not_kept,
    another_case_is_served_but_not_kept,
    a_caseless_key_finds_and_keeps_any_case,
    a_key_gets_its_rows_of_every_spelling,
    cases_that_the_database_tells_apart_stay_apart,
    uuids_are_found_in_the_usual_column_type,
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
}

async fn cases_that_the_database_tells_apart_stay_apart(db: Db) {
    table(
        &db,
        db.pick("text", "varchar(9) COLLATE utf8mb4_nopad_bin", "text"),
        "('ab'), ('aB'), ('e')",
    )
    .await;
    assert_eq!(db.source(BY_K, TEXT).check().await.unwrap(), [""; 0]);
    assert_eq!(
        load(&db.source(BY_K, TEXT), &["ab", "aB", "AB", "ab ", "é"]).await,
        [row("ab"), row("aB"), "absent".into(), "absent".into(), "absent".into()]
    );
}

async fn uuids_are_found_in_the_usual_column_type(db: Db) {
    let uuid = "67e55044-10b1-426f-9247-bb680e5fe0c8";
    table(&db, "uuid", &format!("('{uuid}')")).await;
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

#[tokio::test]
async fn mariadb_matches_across_accents_padding_and_letters_that_fold_apart() {
    let db = Db::mariadb();
    table(&db, "varchar(20)", "('José'), ('strase'), ('maß')").await;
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
async fn keys_outside_a_mariadb_character_set_leave_the_others_alone() {
    let db = Db::mariadb();
    table(&db, "varchar(20) CHARACTER SET latin1", "('tea')").await;
    let keys: Vec<_> = (0..999).map(|n| format!("🍵{n}")).chain(["tea".into()]).collect();
    let outcomes = load(&db.source(BY_K, TEXT), &keys).await;
    assert_eq!(outcomes[999], row("tea"));
    assert!(
        outcomes[..999].iter().all(|outcome| outcome.starts_with("failed") || outcome == "absent")
    );
    // Every query so far ran on this one pooled connection.
    assert!(db.number("SHOW SESSION STATUS LIKE 'Com_stmt_execute'").await <= 33);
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
