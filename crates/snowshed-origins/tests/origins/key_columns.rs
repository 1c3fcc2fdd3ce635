//! Queries whose first columns are not the key.

use crate::fixture::*;

on_every_database!(
    a_query_that_returns_another_column_first_is_refused,
    a_query_that_reaches_its_key_by_another_name_loads,
    one_row_that_was_not_asked_for_fails_the_rows_beside_it,
);

/// Each item's `shelf` is another item's `id`.
async fn items(db: &Db) {
    db.run(
        "CREATE TABLE item (shelf int, id int, name varchar(9));
         INSERT INTO item VALUES (2, 1, 'tea'), (1, 2, 'rice'), (9, 3, 'salt');
         CREATE TABLE note (id int, item_id int); INSERT INTO note VALUES (2, 1), (1, 2)",
    )
    .await;
}

async fn a_query_that_returns_another_column_first_is_refused(db: Db) {
    items(&db).await;
    let quoted = db.pick(r#""item"."id""#, "`item`.`id`", "[item].[id]");
    for query in [
        "SELECT shelf, name FROM item WHERE id IN (:keys)",
        "SELECT * FROM item WHERE ID IN (:keys)",
        "SELECT DISTINCT shelf AS k, id FROM item WHERE (id IN (:keys) AND shelf > 0) ORDER BY id",
        "-- by id\nSELECT shelf /* id */, 'id' AS v FROM item WHERE abs(id) IN (:keys)",
        "SELECT n.id FROM note n JOIN item i ON i.id = n.item_id WHERE i.id IN (:keys)",
        "SELECT n.* FROM note n JOIN item i ON i.id = n.item_id WHERE i.id IN (:keys)",
        &format!("SELECT shelf FROM item WHERE {quoted} IN (:keys)"),
    ] {
        let source = db.source(query, INT);
        assert_fails(try_load(&source, &["1", "2"], &call()).await, "must return the key first");
        assert_fails(source.check().await, "id`");
    }
    let two = r#"{"parts": [{"type": "int"}, {"type": "int"}]}"#;
    assert_fails(
        db.source("SELECT id, shelf FROM item WHERE (shelf, id) IN (:keys)", two).check().await,
        "column 1 is `id` while `:keys` is compared with `shelf`",
    );
}

async fn a_query_that_reaches_its_key_by_another_name_loads(db: Db) {
    items(&db).await;
    for query in [
        "SELECT id AS k, name FROM item WHERE item.id IN (:keys)",
        "SELECT i.id + 0 AS k, name FROM item i WHERE shelf > 0 AND (id) IN (:keys)",
        "SELECT n.item_id, name FROM note n JOIN item i ON i.id = n.item_id WHERE i.id IN (:keys)",
        "SELECT note.id, name FROM note JOIN item USING (id) WHERE item.id IN (:keys)",
        "SELECT i.* FROM note n JOIN (SELECT id, name FROM item) i ON i.id = n.item_id \
         WHERE n.item_id IN (:keys)",
        "SELECT i.* FROM note n JOIN (SELECT id, name FROM item) i USING (id) WHERE n.id IN (:keys)",
        "SELECT * FROM (SELECT id AS item$id, name FROM item) s WHERE item$id IN (:keys)",
        "SELECT note.id, name FROM note NATURAL JOIN item WHERE item.id IN (:keys)",
        "SELECT id, name FROM item WHERE id IN (SELECT item_id FROM note WHERE item_id IN (:keys))",
        "SELECT * FROM (SELECT id AS k, name FROM item WHERE id IN (:keys)) s",
        "WITH s(k, v) AS (SELECT id, name FROM item WHERE id IN (:keys)) SELECT k, v FROM s",
        "SELECT id, name FROM item WHERE id IN (:keys) \
         UNION SELECT shelf, name FROM item WHERE shelf IN (:keys) AND shelf > 5",
    ] {
        let source = db.source(query, INT);
        source.check().await.unwrap_or_else(|error| panic!("{query}: {error}"));
        let rows = load(&source, &["1", "2"]).await;
        assert!(rows[0].contains("tea") && rows[1].contains("rice"), "{query}: {rows:?}");
    }
}

async fn one_row_that_was_not_asked_for_fails_the_rows_beside_it(db: Db) {
    items(&db).await;
    let source = db.source("SELECT * FROM (SELECT * FROM item WHERE id IN (:keys)) s", INT);
    for outcome in load(&source, &["1", "2", "3"]).await {
        assert_says(&outcome, "failed: the query's first column is not the key");
    }
    assert_fails(source.check().await, "first column is not the key");
}
