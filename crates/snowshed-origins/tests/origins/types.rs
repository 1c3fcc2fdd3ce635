//! The table of types in docs/sql.md, row by row.

use snowshed_origins::BigNumbers;

use crate::fixture::*;

/// Stores each value in a column of its type, and compares the JSON.
async fn assert_json(db: &Db, cases: &[(&str, &str, &str)]) {
    let columns: String =
        cases.iter().enumerate().map(|(n, (kind, ..))| format!(", c{n} {kind}")).collect();
    let values: String = cases.iter().map(|(_, value, _)| format!(", {value}")).collect();
    db.run(&format!("CREATE TABLE t (k int{columns}); INSERT INTO t VALUES (1{values})")).await;
    let mut wrong = Vec::new();
    for (n, (kind, value, json)) in cases.iter().enumerate() {
        let found = load(
            &db.source(&format!("SELECT k, c{n} AS v FROM t WHERE k IN (:keys)"), INT),
            &["1"],
        )
        .await;
        if found != [format!(r#"{{"k":1,"v":{json}}}"#)] {
            wrong.push(format!("{kind} {value}: {}", found[0]));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
    db.run("DROP TABLE t").await;
}

#[rustfmt::skip]
const POSTGRES: &[(&str, &str, &str)] = &[
    ("bool", "true", "true"),
    ("smallint", "-32768", "-32768"),
    ("numeric", "123456789012345678901234567890.1234567890", "123456789012345678901234567890.1234567890"),
    ("numeric", "'NaN'", r#""NaN""#),
    ("real", "0.1", "0.1"),
    ("float8", "0.30000000000000004", "0.30000000000000004"),
    ("float8", "1e300", "1e+300"),
    ("float8", "'-Infinity'", r#""-Infinity""#),
    ("money", "1234.5", r#""$1,234.50""#),
    ("text", r#"E'"\\\n茶'"#, r#""\"\\\n茶""#),
    ("char(5)", "'ab'", r#""ab""#),
    ("json", r#"'{"a": 1.10, "b": 1e999}'"#, r#"{"a": 1.10, "b": 1e999}"#),
    ("jsonb", "'null'", "null"),
    ("bytea", r"'\x00ff10'", r#""AP8Q""#),
    ("date", "'2030-01-02'", r#""2030-01-02""#),
    ("time", "'03:04:05.5'", r#""03:04:05.5""#),
    ("timestamptz", "'2030-01-02 03:04:05.25+08'", r#""2030-01-01T19:04:05.25Z""#),
    ("timestamptz", "'1800-01-01 00:00:00Z'", r#""1800-01-01T00:00:00Z""#),
    ("timestamp", "'2030-07-01 12:00'", r#""2030-07-01T10:00:00Z""#),
    ("timestamp", "'9999-12-31 23:59:59'", r#""9999-12-31T23:59:59+01:00""#),
    ("timestamp", "'infinity'", r#""infinity""#),
    ("timestamp", "'0044-03-15 BC'", r#""0044-03-15 00:00:00 BC""#),
    ("interval", "'1 year 2 days 3 hours'", r#""P1Y2DT3H""#),
    ("inet", "'10.0.0.0/8'", r#""10.0.0.0/8""#),
    ("bit(4)", "B'0101'", r#""0101""#),
    ("int4range", "'[1,5)'", r#""[1,5)""#),
    ("point", "'(1,2)'", r#""(1,2)""#),
    ("mood", "'calm'", r#""calm""#),
    ("price", "1.50", "1.50"),
    ("pair", "ROW(1, 'a b')", r#""(1,\"a b\")""#),
    ("int[]", "'{{1,NULL},{3,4}}'", "[[1,null],[3,4]]"),
    ("int[]", "'[0:1]={1,2}'", "[1,2]"),
    ("text[]", r#"ARRAY['NULL', '', 'a,"}\', NULL]"#, r#"["NULL","","a,\"}\\",null]"#),
    ("mood[]", "'{}'", "[]"),
    ("price[]", "'{1.50}'", "[1.50]"),
    ("jsonb[]", r#"ARRAY['{"a": "b"}'::jsonb]"#, r#"[{"a": "b"}]"#),
    ("bytea[]", r"ARRAY['\x00'::bytea]", r#"["AA=="]"#),
    ("box[]", "ARRAY['(1,1),(0,0)'::box, '(2,2),(0,0)']", r#"["(1,1),(0,0)","(2,2),(0,0)"]"#),
];

#[tokio::test]
async fn postgres_whatever_its_own_formats_and_through_pgbouncer() {
    for pooled in [false, true] {
        let database = testkit::Postgres::shared().database();
        database.execute("CREATE TYPE mood AS ENUM ('calm'); CREATE DOMAIN price AS numeric(9, 2); CREATE TYPE pair AS (a int, b text)");
        let formats = [
            "DateStyle = German",
            "IntervalStyle = sql_standard",
            "bytea_output = escape",
            "extra_float_digits = 0",
            "TimeZone = 'Europe/Berlin'",
        ];
        for format in formats {
            database.execute(&format!("ALTER DATABASE {} SET {format}", database.name()));
        }
        let bouncer = pooled.then(|| testkit::PgBouncer::start(&database));
        let url = bouncer.as_ref().map_or(database.url(), testkit::PgBouncer::url);
        assert_json(&Db::at(url, bouncer), POSTGRES).await;
    }
}

#[rustfmt::skip]
const MARIADB: &[(&str, &str, &str)] = &[
    ("boolean", "true", "1"),
    ("bigint unsigned", "18446744073709551615", "18446744073709551615"),
    ("int(5) zerofill", "42", "42"),
    ("decimal(40, 10)", "-123456789012345678901234567890.1234567890", "-123456789012345678901234567890.1234567890"),
    ("decimal(6, 2) zerofill", "0.5", "0.50"),
    ("float", "0.1", "0.1"),
    ("double", "1e300", "1e300"),
    ("bit(10)", "b'1000000001'", "513"),
    ("year", "2030", "2030"),
    ("varchar(9) CHARACTER SET latin1", "'é'", r#""é""#),
    ("text", "'🍵'", r#""🍵""#),
    ("json", r#"'{"a": 1.10}'"#, r#"{"a": 1.10}"#),
    ("longtext COLLATE utf8mb4_bin", "'12'", r#""12""#),
    ("blob", "x'00ff10'", r#""AP8Q""#),
    ("enum('a', 'b')", "'b'", r#""b""#),
    ("set('a', 'b')", "'a,b'", r#""a,b""#),
    ("json", "'[1]'", "[1]"),
    ("inet6", "'::1'", r#""::1""#),
    ("date", "'2030-01-02'", r#""2030-01-02""#),
    ("date", "'0000-00-00'", "null"),
    ("datetime", "'0000-00-00 00:00:00'", "null"),
    ("datetime", "'2030-00-00 00:00:00'", r#""2030-00-00 00:00:00.000000""#),
    ("datetime(3)", "'2030-07-01 12:00:00.25'", r#""2030-07-01T10:00:00.25Z""#),
    ("datetime", "'2030-01-01 12:00:00'", r#""2030-01-01T11:00:00Z""#),
    ("timestamp NULL", "FROM_UNIXTIME(1909137600)", r#""2030-07-01T12:00:00Z""#),
    ("time", "'-838:59:59'", r#""-838:59:59""#),
];

#[tokio::test]
async fn mariadb() {
    let db = Db::mariadb().in_zone("Europe/Berlin");
    let is_known = |(kind, value, _): &(&str, &str, &str)| {
        let is_mariadb_s =
            ["uuid", "inet6"].contains(kind) || value.contains("-00") || value.contains("1.10");
        Db::mariadb_or_mysql(true, !is_mariadb_s)
    };
    assert_json(&db, &MARIADB.iter().copied().filter(is_known).collect::<Vec<_>>()).await;
}

#[tokio::test]
async fn mariadb_tells_its_time_zone_by_its_offsets() {
    let server = testkit::MariaDb::start();
    let database = server.database();
    // New York's summer time, under a name that means nothing to us.
    let changes = (1971..2038).flat_map(|year| {
        let zone = jiff::tz::TimeZone::get("America/New_York").unwrap();
        let start = jiff::Timestamp::from_second((year - 1970) * 31_556_952).unwrap();
        let summer = |change: jiff::tz::TimeZoneTransition| {
            (change.timestamp().as_second(), change.dst().is_dst())
        };
        zone.following(start).take(2).map(summer).collect::<Vec<_>>()
    });
    let changes: Vec<_> =
        changes.map(|(second, summer)| format!("(1, {second}, {})", u8::from(summer))).collect();
    database.execute(&format!(
        "INSERT INTO mysql.time_zone VALUES (1, 'N'); INSERT INTO mysql.time_zone_name VALUES ('Office', 1);
         INSERT INTO mysql.time_zone_transition_type VALUES (1, 0, -18000, 0, 'EST'), (1, 1, -14400, 1, 'EDT');
         INSERT IGNORE INTO mysql.time_zone_transition VALUES {}",
        changes.join(",")
    ));
    server.restart();
    database.execute("SET GLOBAL time_zone = 'Office'");
    let cases = [
        ("datetime", "'2030-03-10 01:59:59'", r#""2030-03-10T06:59:59Z""#),
        ("datetime", "'2030-03-10 03:00:00'", r#""2030-03-10T07:00:00Z""#),
    ];
    assert_json(&Db::at(database.url(), ()), &cases).await;
}

#[rustfmt::skip]
const SQLITE: &[(&str, &str, &str)] = &[
    ("boolean", "1", "true"),
    ("integer", "'tea'", r#""tea""#),
    ("real", "0.1", "0.1"),
    ("real", "-9e999", r#""-Infinity""#),
    ("text", "12", r#""12""#),
    ("json", r#"'{"a": 1.10}'"#, r#"{"a": 1.10}"#),
    ("blob", "x'00ff10'", r#""AP8Q""#),
    ("date", "'2030-01-02'", r#""2030-01-02""#),
    ("datetime", "'2030-01-02 03:04:05'", r#""2030-01-02T03:04:05Z""#),
    ("timestamp", "'2030-01-02T03:04:05+08:00'", r#""2030-01-01T19:04:05Z""#),
    ("datetime", "1909137600", "1909137600"),
];

#[tokio::test]
async fn sqlite() {
    assert_json(&Db::sqlite(), SQLITE).await;
}

#[tokio::test]
async fn a_row_that_is_no_json_fails_only_its_key() {
    let db = Db::sqlite();
    db.run("CREATE TABLE t (k int, v json, ends); INSERT INTO t VALUES (1, '{', NULL), (2, CAST(x'ff' AS text), NULL), (3, '[]', 'soon'), (4, '[]', 1909137600)").await;
    let source = db.source_with("SELECT * FROM t WHERE k IN (:keys)", INT, |settings| {
        settings.valid_until = Some("ends".into())
    });
    let outcomes = load(&source, &["1", "2", "3", "4"]).await;
    assert_eq!(outcomes[..2], ["failed: column `v`: the value is not valid JSON"; 2]);
    assert_says(&outcomes[2], "`soon` is not a time");
    assert_eq!(outcomes[3], "until 2030-07-01T12:00:00Z");
}

#[tokio::test]
async fn only_decimals_that_a_double_would_change_become_strings() {
    let query = "SELECT k, ARRAY[1.50000000000000000000, 0.000000000000000001, 1234567890.1234567] AS v FROM (VALUES (1)) t(k) WHERE k IN (:keys)";
    let source = Db::postgres()
        .source_with(query, INT, |settings| settings.big_numbers = BigNumbers::String);
    assert_eq!(
        load(&source, &["1"]).await,
        [r#"{"k":1,"v":[1.50000000000000000000,0.000000000000000001,"1234567890.1234567"]}"#]
    );
}
