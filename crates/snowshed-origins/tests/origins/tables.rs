//! Reading a schema, as `snowshed init` does.

use crate::fixture::*;

on_every_database!(every_primary_key_gives_a_working_cache);

async fn every_primary_key_gives_a_working_cache(db: Db) {
    let quote = |name| db.origin.kind().quote(name);
    let (odd, order, caseless) = (quote("a \"b\" `c`"), quote("order"), db.caseless_type().await);
    let exact = db.pick("text", "varchar(9) COLLATE utf8mb4_bin", "text");
    db.run(&format!(
        "CREATE TABLE {odd} ({order} integer PRIMARY KEY); INSERT INTO {odd} VALUES (1);
         CREATE TABLE log (line text);
         CREATE TABLE pair (b {exact}, note text, a bigint, PRIMARY KEY (a, b)); INSERT INTO pair VALUES ('X', '', 1);
         CREATE TABLE person (email {caseless} PRIMARY KEY); INSERT INTO person VALUES ('A@b');
         CREATE TABLE sample (x float PRIMARY KEY);
         CREATE VIEW v AS SELECT * FROM log"
    ))
    .await;
    let tables = db.origin.tables().await.unwrap();
    let summary = |table: &snowshed_origins::Table| {
        format!(
            "{} {:?} {}",
            table.name,
            table.primary_key,
            serde_json::to_string(&table.key).unwrap()
        )
    };
    assert_eq!(
        tables.iter().map(summary).collect::<Vec<_>>(),
        [
            r#"a "b" `c` ["order"] {"type":"int"}"#,
            "log [] null",
            r#"pair ["a", "b"] {"parts":[{"type":"int"},{"type":"text"}]}"#,
            r#"person ["email"] {"type":"text","case":"insensitive"}"#,
            r#"sample ["x"] null"#,
            "v [] null",
        ]
    );
    assert!(tables.iter().all(|table| table.is_view == (table.name == "v")));
    assert_eq!(
        tables[2].columns.iter().map(|column| &column.name).collect::<Vec<_>>(),
        ["b", "note", "a"]
    );
    for (table, key) in tables.iter().filter(|table| table.key.is_some()).zip(["1", "1:X", "a@b"]) {
        let columns = table
            .primary_key
            .iter()
            .map(|name| db.origin.kind().quote(name))
            .collect::<Vec<_>>()
            .join(", ");
        let query = format!("SELECT {columns} FROM {} WHERE ({columns}) IN (:keys)", table.quoted);
        let source = db.source(&query, &serde_json::to_string(&table.key).unwrap());
        assert!(load(&source, &[key]).await[0].starts_with('{'), "{query}");
    }
}

#[tokio::test]
async fn postgres_tables_outside_the_search_path_name_their_schema() {
    let db = Db::postgres();
    db.run("CREATE SCHEMA sales; CREATE TABLE sales.orders (id uuid PRIMARY KEY)").await;
    let [table] = &db.origin.tables().await.unwrap()[..] else { panic!("there is one table") };
    assert_eq!((&*table.name, &*table.quoted), ("sales.orders", r#""sales"."orders""#));
    assert_eq!(table.key.as_ref().unwrap().kind, Some(snowshed_origins::KeyType::Uuid));
}

#[tokio::test]
async fn an_sqlite_key_with_no_declared_type_is_not_guessed() {
    let db = Db::sqlite();
    db.run("CREATE TABLE t (id PRIMARY KEY); INSERT INTO t VALUES (1), ('a')").await;
    let [table] = &db.origin.tables().await.unwrap()[..] else { panic!("there is one table") };
    assert_eq!((&table.primary_key[..], &table.key), (&["id".to_owned()][..], &None));
}
