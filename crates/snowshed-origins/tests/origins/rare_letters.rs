//! Letters that collations take for others, in ways that no plain spelling follows.

use std::collections::HashMap;

use snowshed::{Case, KeyRule, Letters, Shed};

use crate::fixture::*;

#[tokio::test]
async fn a_new_row_ends_the_answer_of_each_key_that_its_collation_takes_for_it() {
    let db = Db::mariadb();
    let shed = Shed::embedded();
    for (at, (collation, key, row)) in [
        ("utf8mb4_general_ci", "strase", "Straße"),
        ("utf8mb4_general_ci", "🍣", "🍺"),
        ("utf8mb4_unicode_ci", "すし", "スシ"),
        ("utf8mb4_unicode_ci", "room 3", "room ٣"),
        ("utf8mb4_unicode_ci", "room ٣", "room 3"),
        ("utf8mb4_german2_ci", "mueller", "Müller"),
        ("latin1_swedish_ci", "myller", "Müller"),
    ]
    .into_iter()
    .enumerate()
    {
        db.run(&format!("CREATE TABLE t{at} (k varchar(9) COLLATE {collation})")).await;
        let source = db.source(&format!("SELECT count(*) AS n FROM t{at} WHERE k = :key"), TEXT);
        let cache = shed.cache(&format!("t{at}")).key(source.key_rule()).build_with(source);
        shed.ready().await.unwrap();
        let count = async |key: &str| -> Vec<u8> {
            cache.get(key.as_bytes()).await.unwrap().unwrap().to_vec()
        };
        assert_eq!(
            (count(key).await, count("ann").await),
            (br#"{"n":0}"#.into(), br#"{"n":0}"#.into())
        );

        // Nobody announces this row, so its key shows whether the cache has kept anything.
        db.run(&format!("INSERT INTO t{at} VALUES ('ann'), ('José')")).await;
        cache.invalidate("José".as_bytes()).await.unwrap();
        assert_eq!(count("ann").await, br#"{"n":0}"#, "{collation}");

        db.run(&format!("INSERT INTO t{at} VALUES ('{row}')")).await;
        cache.invalidate(row.as_bytes()).await.unwrap();
        assert_eq!(count(key).await, br#"{"n":1}"#, "{key} after {row} in {collation}");
    }
}

#[tokio::test]
async fn common_letters_that_a_collation_equates_have_one_plain_spelling() {
    let db = Db::mariadb();
    let letters: Vec<_> = ('!'..='\u{3100}')
        .map(String::from)
        .map(|letter| (Letters::of(letter.as_bytes()), letter))
        .filter(|(kind, letter)| *kind != Letters::Rare && !r"'\".contains(letter))
        .collect();
    let rows: Vec<_> =
        letters.iter().enumerate().map(|(at, (_, it))| format!("({at}, '{it}')")).collect();
    db.run(&format!(
        "CREATE TABLE t (id int, k varchar(1) CHARSET utf8mb4); INSERT INTO t VALUES {}",
        rows.join(",")
    ))
    .await;
    let newest = Db::mariadb_or_mysql("uca1400_ai_ci", "0900_ai_ci");
    for collation in ["general_ci", "unicode_ci", "unicode_520_ci", newest] {
        let query =
            format!("SELECT hex(weight_string(k COLLATE utf8mb4_{collation})) FROM t ORDER BY id");
        let mut by_weight = HashMap::new();
        for ((kind, letter), weight) in letters.iter().zip(db.origin.rows(&query).await.unwrap()) {
            assert!(
                weight[0].as_ref().is_some_and(|it| !it.is_empty()),
                "{collation} ignores {letter}"
            );
            let plain = KeyRule::default().plain_spelling(letter.as_bytes(), Case::Insensitive);
            let plain = plain.filter(|_| *kind == Letters::Common);
            let (other, its_plain) = by_weight.entry(weight).or_insert((letter, plain.clone()));
            assert_eq!(*its_plain, plain, "{collation} takes {letter} for {other}");
        }
        assert!(by_weight.len() > 300);
    }
}
