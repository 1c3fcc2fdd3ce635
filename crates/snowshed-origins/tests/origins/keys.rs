//! Key rules.

use std::borrow::Cow;

use snowshed_origins::KeyRule;

use crate::fixture::*;

#[track_caller]
fn assert_rule(json: &str, respelt: &[(&str, &str)], refused: &[&str]) {
    let rule = rule(json);
    for (given, canonical) in respelt {
        assert_eq!(
            rule.canonical(given.as_bytes()).as_deref(),
            Some(canonical.as_bytes()),
            "{given}"
        );
        assert!(
            matches!(rule.canonical(canonical.as_bytes()), Some(Cow::Borrowed(_))),
            "{canonical}"
        );
    }
    for key in refused {
        assert_eq!(rule.canonical(key.as_bytes()), None, "{key}");
    }
}

#[test]
fn integers_have_one_spelling_and_a_range() {
    let big = "18446744073709551615";
    let respelt = [("007", "7"), ("+7", "7"), ("-0", "0"), ("-012", "-12"), (big, big)];
    assert_rule(INT, &respelt, &["", "-", "7 ", " 7", "7.0", "1e3", "0x7", "７", &"9".repeat(40)]);
    assert_rule(
        r#"{"type": "int", "min": 1, "max": 99}"#,
        &[("1", "1"), ("099", "99")],
        &["0", "-10", "100"],
    );
}

#[test]
fn uuids_are_lower_case_with_hyphens() {
    let uuid = "67e55044-10b1-426f-9247-bb680e5fe0c8";
    let (upper, bare) = (uuid.to_uppercase(), uuid.replace('-', ""));
    assert_rule(UUID, &[(&upper, uuid), (&bare, uuid)], &["", &uuid[1..], &uuid.replace('6', "g")]);
}

#[test]
fn text_is_checked_as_a_whole_and_counted_in_characters() {
    assert_rule(TEXT, &[("", ""), ("A:b {c}\0", "A:b {c}\0")], &[&"x".repeat(1025)]);
    assert_rule(r#"{"pattern": "a|b+"}"#, &[("bb", "bb")], &["ab", "a\n", "A"]);
    assert_rule(r#"{"max_length": 2}"#, &[("茶叶", "茶叶")], &["abc"]);
    assert_rule(CASELESS, &[("Alice", "alice"), ("ÉMİLE", "émile")], &[]);
    assert_rule(r#"{"case": "insensitive", "pattern": "[A-Z]+"}"#, &[("Ab", "ab")], &["a1"]);
    assert_eq!(KeyRule::default().canonical(b"\xff"), None);
}

#[test]
fn only_the_last_text_part_holds_colons() {
    assert_rule(INT_AND_TEXT, &[("01:a:b", "1:a:b"), ("1:", "1:")], &["1", "a:1", ":a"]);
    assert_rule(r#"{"parts": [{}, {"type": "int"}]}"#, &[("a:02:03", "a:02:3")], &["a", "a:1:b"]);
    assert_rule(
        r#"{"parts": [{"type": "int"}, {"type": "int"}]}"#,
        &[("1:02", "1:2")],
        &["1:2:3", "1"],
    );
}

#[test]
fn a_rule_with_no_parts_takes_only_the_empty_key() {
    assert_rule(r#"{"parts": []}"#, &[("", "")], &["1", ":"]);
}

#[test]
fn a_canonical_key_is_its_own_canonical_form() {
    let mut random = fastrand::Rng::with_seed(7);
    let letters: Vec<char> = "0019+-::: aZİẞΣǅK".chars().collect();
    let mixed = r#"{"parts": [{"case": "insensitive"}, {"type": "int"}, {}]}"#;
    for rule in [INT, CASELESS, INT_AND_TEXT, mixed].map(rule) {
        let mut accepted = 0;
        for _ in 0..20_000 {
            let key: String =
                (0..random.usize(..8)).map(|_| random.choice(&letters).unwrap()).collect();
            if let Some(canonical) = rule.canonical(key.as_bytes()) {
                assert!(matches!(rule.canonical(&canonical), Some(Cow::Borrowed(_))), "{key}");
                accepted += 1;
            }
        }
        assert!(accepted > 50);
    }
}

#[test]
fn settings_that_make_no_sense_say_why() {
    for (json, why) in [
        (r#"{"min": 1}"#, "type = \"int\""),
        (r#"{"type": "uuid", "case": "insensitive"}"#, "type = \"text\""),
        (r#"{"type": "int", "min": 2, "max": 1}"#, "greater"),
        (r#"{"pattern": "a)|(b"}"#, "`pattern` is wrong"),
        (r#"{"type": "int", "parts": [{}]}"#, "no other setting"),
        (r#"{"parts": [{"parts": [{}]}]}"#, "of its own"),
        (r#"{"parts": [{"name": "a"}, {"name": "a"}]}"#, "two parts"),
        (r#"{"name": "page no"}"#, "`page no` is not"),
        (r#"{"name": "as_of"}"#, "another `name`"),
    ] {
        assert_fails(KeyRule::new(&serde_json::from_str(json).unwrap()), why);
    }
}
