//! The tags that templates and HTTP headers give a value.

use snowshed::{Loaded, Loader, MAX_TAGS};
use snowshed_origins::{Origin, Source, SourceSettings, TagTemplates};

use crate::fixture::*;
use crate::http_answers::answering;

on_every_database!(
    each_row_and_element_gives_a_tag_and_an_absence_keeps_those_of_its_key,
    a_name_that_is_no_column_fails_check_and_every_load,
    a_value_with_too_many_or_too_long_tags_fails_alone,
);

const SHELF: &str =
    r#"{"parts": [{"name": "shelf", "type": "int"}, {"name": "page", "type": "int"}]}"#;

fn templates(texts: &[&str], key: &str) -> Result<TagTemplates, snowshed_origins::Error> {
    TagTemplates::new(&Vec::from_iter(texts.iter().map(|text| text.to_string())), &rule(key))
}

fn tagging(db: &Db, query: &str, key: &str, texts: &[&str]) -> Source {
    db.source_with(query, key, |settings| {
        settings.many = true;
        settings.tags = templates(texts, key).unwrap();
    })
}

/// Each key's tags, sorted, with `|` between them.
async fn tags(source: &Source, keys: &[&str]) -> Vec<String> {
    let keys: Vec<Vec<u8>> = keys.iter().map(|&key| key.into()).collect();
    let describe = |outcome| match outcome {
        Loaded::Tagged(_, mut tags) => {
            tags.sort();
            String::from_utf8(tags.join(&b'|')).unwrap()
        }
        Loaded::Failed(error) => format!("failed: {error}"),
        _ => String::new(),
    };
    source.load(&keys, &call()).await.unwrap().into_iter().map(describe).collect()
}

async fn each_row_and_element_gives_a_tag_and_an_absence_keeps_those_of_its_key(db: Db) {
    let (list, [first, second]) = db.pick(
        ("bigint[]", ["{7,NULL,9007199254740993}", "{}"]),
        ("json", ["[7,null,9007199254740993]", "[]"]),
        ("json", ["[7,null,9007199254740993]", "[]"]),
    );
    db.run(&format!("CREATE TABLE film (id int, shelf int, studio varchar(9), actors {list})"))
        .await;
    db.run(&format!(
        "INSERT INTO film VALUES (1, 5, 'a \"é\"', '{first}'), (2, 5, NULL, '{second}'), (3, 6, '', NULL)"
    ))
    .await;
    let query = "SELECT id, studio, actors FROM film WHERE shelf = :shelf AND id > :page";
    let texts = ["shelf:{shelf}", "{{films}}", "film:{ID}", "{studio}", "actor:{actors}/{page}"];
    let mut found = tags(&tagging(&db, query, SHELF, &texts), &["5:0", "6:0", "7:0"]).await;
    // MariaDB gives JSON as text, which is a tag as it stands too.
    found[0] = found[0].replace(&format!("actor:{first}/0|actor:{second}/0|"), "");
    assert_eq!(
        found,
        [
            "a \"é\"|actor:7/0|actor:9007199254740993/0|film:1|film:2|shelf:5|{films}",
            "film:3|shelf:6|{films}",
            "shelf:7|{films}",
        ]
    );

    let gather = db.pick("json_agg", "JSON_ARRAYAGG", "json_group_array");
    let query = format!("SELECT {gather}(id) AS ids FROM film WHERE shelf = :key");
    let found = tags(&tagging(&db, &query, INT, &["{key}:{ids}"]), &["5"]).await.remove(0);
    assert!(found.starts_with("5:1|5:2"), "{found}");
}

async fn a_name_that_is_no_column_fails_check_and_every_load(db: Db) {
    db.run("CREATE TABLE film (id int, title text)").await;
    let source = tagging(&db, "SELECT id, title FROM film WHERE id = :key", INT, &["t:{titel}"]);
    let cause = "the tag `t:{titel}` has `{titel}`, but this cache has {key}, {id}, {title}";
    assert_fails(source.check().await, cause);
    assert_fails(try_load(&source, &["1"], &call()).await, cause);
}

async fn a_value_with_too_many_or_too_long_tags_fails_alone(db: Db) {
    db.run(&format!("CREATE TABLE t AS SELECT n FROM {}", db.series(MAX_TAGS + 1))).await;
    let source = tagging(&db, "SELECT n FROM t WHERE n > :key", INT, &["n:{n}"]);
    let found = tags(&source, &["0", "1"]).await;
    assert_eq!(found[0], "failed: the value has more than 10000 tags");
    assert_eq!(found[1].split('|').count(), MAX_TAGS);

    let long = format!("{}{{n}}", "x".repeat(2044));
    let source = tagging(&db, "SELECT n FROM t WHERE n = :key", INT, &[&long]);
    let found = tags(&source, &["9999", "10000"]).await;
    assert_eq!(found[0].len(), 2048);
    assert!(found[1].ends_with("gives a tag of more than 2048 bytes"));
}

#[test]
fn templates_are_checked_and_are_part_of_the_version() {
    for text in ["a:{id", "a:id}", "}{"] {
        assert_fails(templates(&[text], INT), "a brace without its pair");
    }
    let version = |texts: &[&str]| {
        let (path, tags) = (Some("/{key}".into()), templates(texts, TEXT).unwrap());
        let settings = SourceSettings { path, tags, ..Default::default() };
        Origin::from_url("http://127.0.0.1").unwrap().source(&settings).map(|it| it.version())
    };
    assert_fails(version(&["a:{id}"]), "has `{id}`, but this cache has {key}");
    let versions = [&[][..], &["a"], &["a", "b:{key}"]].map(|texts| version(texts).unwrap());
    assert!(versions[0] != versions[1] && versions[1] != versions[2]);
    assert_eq!(version(&["b:{key}", "a", "a"]).unwrap(), versions[2]);
}

#[tokio::test]
async fn an_http_origin_names_its_tags_in_headers() {
    let headers = "Surrogate-Key: a  b,c\r\nsurrogate-key: d\r\nCache-Tag: e f, g,,";
    for status in ["200 OK", "404 Not Found"] {
        let (source, _) = answering(&format!("{status}\r\n{headers}"), b"").await;
        assert_eq!(tags(&source, &["k"]).await, ["a|b,c|d|e f|g"]);
    }
    let lines =
        (0..1000).fold("200 OK".to_owned(), |head, n| head + &format!("\r\ncache-tag: {n}"));
    assert_eq!(tags(&answering(&lines, b"").await.0, &["k"]).await[0].split('|').count(), 1000);
}
