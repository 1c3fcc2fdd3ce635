//! The stream by itself, on a real server.

use std::sync::Arc;
use std::time::Duration;

use testkit::{Database, MariaDb, PASSWORD, Proxy, USER, eventually_async};
use tokio::time::timeout;

use crate::Origin;
use crate::follow::change::{Event, Logged, TableId};
use crate::follow::probe::{Open, assert_says, log_at};
use crate::follow::stream::{ChangeLog, Watched};
use crate::source::unbudgeted;
use crate::sql::row::Scalar;

const FILM: &str = "CREATE TABLE film (id int PRIMARY KEY, title varchar(300));
    CREATE TABLE other (id int PRIMARY KEY)";
const NOTHING: [&str; 0] = [];

struct Log {
    database: Database,
    log: Arc<dyn ChangeLog>,
    watched: Watched,
}

impl Log {
    /// It watches `film`.
    fn on(database: Database, schema: &str) -> Self {
        database.execute(schema);
        let tables = [TableId::new(database.name(), "film")].into();
        Self {
            log: log_at(&database.url()),
            database,
            watched: Watched { tables, ..Watched::default() },
        }
    }

    fn shared() -> Self {
        Self::on(MariaDb::shared().database(), FILM)
    }

    /// For tests that change the server, or do what cuts over every stream on it.
    fn alone() -> Self {
        Self::on(MariaDb::start().database(), FILM)
    }

    fn run(&self, sql: &str) {
        self.database.execute(sql);
    }

    async fn open(&self, resume: Option<&[u8]>) -> Open {
        Open::new(self.log.open(&self.watched, resume).await.unwrap())
    }

    async fn after(&self, open: &mut Open, sql: &str) -> Vec<String> {
        self.run(sql);
        open.sync().await
    }

    async fn refusal(&self) -> String {
        self.log.check(&self.watched).await.unwrap_err().to_string()
    }
}

fn pick<T>(mariadb: T, mysql: T) -> T {
    if MariaDb::is_mysql() { mysql } else { mariadb }
}

fn inserted(id: u32) -> [String; 1] {
    [format!("film - > id={id},title=null")]
}

fn insert(id: u32) -> String {
    format!("INSERT INTO film (id) VALUES ({id})")
}

/// A statement that inserts this many films, from id 1,000 on.
fn many(count: u32) -> String {
    format!(
        "INSERT INTO film SELECT 999 + n, 'a title' FROM JSON_TABLE(CONCAT('[', REPEAT('0,', {count} - 1), '0]'),
           '$[*]' COLUMNS (n FOR ORDINALITY)) numbers"
    )
}

#[tokio::test]
async fn committed_rows_of_watched_tables_come_before_the_next_marker() {
    let (log, neighbour) = (Log::shared(), Log::shared());
    log.run(&insert(9));
    let mut open = log.open(None).await;
    assert_eq!(open.sync().await, NOTHING);
    let writes = "INSERT INTO film VALUES (1, 'Alien'); INSERT INTO other VALUES (1);
        BEGIN; DELETE FROM film; ROLLBACK;
        BEGIN; UPDATE film SET id = 2, title = NULL WHERE id = 1; SAVEPOINT one; DELETE FROM film;
        ROLLBACK TO one; COMMIT; DELETE FROM film WHERE id = 9";
    neighbour.run("INSERT INTO film VALUES (5, ''); TRUNCATE film; DROP TABLE film");
    let expected = [
        "film - > id=1,title=Alien",
        "film id=1,title=Alien > id=2,title=null",
        "film id=9,title=null > -",
    ];
    assert_eq!(log.after(&mut open, writes).await, expected);
    let minimal = "SET binlog_row_image = MINIMAL; UPDATE film SET title = 'Up'";
    assert_eq!(log.after(&mut open, minimal).await, ["film id=2,title=? > id=?,title=Up"]);
    assert_eq!(log.after(&mut open, &many(100_001)).await, ["film bulk"]);
    assert_eq!(log.after(&mut open, &insert(3)).await, inserted(3));
}

#[tokio::test]
async fn a_value_is_the_text_that_a_load_gets_or_else_unknown() {
    // A type, values that must be known, and values that may not be.
    let mut cases: Vec<(&str, &[&str], &[&str])> = vec![
        ("tinyint", &["-128", "127", "NULL"], &[]),
        ("tinyint unsigned", &["255"], &[]),
        ("smallint", &["-2"], &[]),
        ("mediumint", &["-8388608", "8388607"], &[]),
        ("mediumint unsigned", &["16777215"], &[]),
        ("int(5) zerofill", &["42", "4294967295"], &[]),
        ("bigint", &["-9223372036854775808"], &[]),
        ("bigint unsigned", &["18446744073709551615"], &[]),
        ("decimal(30, 12)", &["0", "-0.5", "123456789012345678.000000000001", "-1000000000"], &[]),
        ("decimal(4, 4)", &["0.0012"], &[]),
        ("decimal(9, 0)", &["-7", "0"], &[]),
        ("decimal(5, 2) zerofill", &[], &["1.5"]),
        ("float", &["0.1"], &[]),
        ("double", &["-1e300"], &[]),
        ("bit(1)", &["1"], &[]),
        ("bit(16)", &["258"], &[]),
        ("bit(64)", &["18446744073709551615"], &[]),
        ("year", &["2030", "0"], &[]),
        ("date", &["'2030-01-02'", "'0001-12-31'"], &["'0000-00-00'"]),
        ("datetime", &["'9999-12-31 23:59:59'"], &["'0000-00-00'"]),
        ("datetime(3)", &["'2030-01-02 03:04:05.25'"], &[]),
        ("timestamp(6) NULL", &["'2030-01-02 03:04:05.000001'", "'1999-01-01'"], &["0"]),
        ("time", &["'-838:59:59'", "'03:04:05'"], &[]),
        ("time(1)", &["'-00:00:00.5'", "'-01:00:01.1'"], &[]),
        ("time(4)", &["'-12:00:00.0001'", "'12:00:00.25'"], &[]),
        ("time(6)", &["'-00:00:01.000001'"], &[]),
        ("char(3)", &["'é '", "''"], &[]),
        ("char(255)", &["'茶🍵'"], &[]),
        ("varchar(9)", &["'a '"], &[]),
        ("varchar(9) CHARACTER SET latin1", &["'José'"], &["'€'"]),
        ("varchar(9) CHARACTER SET gbk", &["'tea'"], &["'茶'"]),
        ("varchar(9) CHARACTER SET utf16", &[], &["'tea'"]),
        ("mediumtext", &["'tea'"], &["REPEAT('x', 70000)"]),
        ("binary(4)", &["x'01000000'", "x'ff'"], &[]),
        ("varbinary(300)", &["x'ff00'"], &[]),
        ("tinyblob", &["x'00'"], &[]),
        (r"enum('a', 'it''s, so', 'b\\c', '🍵')", &["'a'", "'it''s, so'"], &["3", "4", "'none'"]),
        ("set('x', 'y', 'z')", &["'z,x'", "''"], &[]),
        ("json", &[], &["'{\"a\": 1}'"]),
        ("point", &[], &["POINT(1, 2)"]),
        ("int AS (id + 1) VIRTUAL", &[], &["DEFAULT"]),
        ("int AS (id + 1) STORED", &["DEFAULT"], &[]),
    ];
    let uuids =
        ["'67e55044-10b1-426f-9247-bb680e5fe000'", "'0190a1b2-c3d4-7e5f-8a6b-7c8d9e0f1a2b'"];
    cases.extend(pick(
        vec![
            ("uuid", &uuids[..], &[][..]),
            ("inet6", &[], &["'::1'"]),
            ("varchar(300) COMPRESSED", &[], &["REPEAT('x', 200)"]),
            ("text COMPRESSED", &[], &["REPEAT('x', 200)"]),
        ],
        vec![],
    ));
    let columns = cases.iter().enumerate().map(|(at, case)| format!("c{at} {}", case.0));
    let schema =
        format!("CREATE TABLE film (id int, {}, last int)", columns.collect::<Vec<_>>().join(", "));
    let log = Log::on(MariaDb::shared().database(), &schema);
    let mut open = log.open(None).await;
    // Each row has one value. Its last column shows that the value's width was read rightly.
    let values = cases.iter().enumerate().flat_map(|(at, (_, known, others))| {
        (known.iter().map(move |value| (at, value, true)))
            .chain(others.iter().map(move |value| (at, value, false)))
    });
    let values: Vec<_> = values.collect();
    let inserts = values.iter().enumerate().map(|(id, (at, value, _))| {
        format!("INSERT INTO film (id, c{at}, last) VALUES ({id}, {value}, 7);")
    });
    log.run(&format!("SET sql_mode = ''; BEGIN; {} COMMIT", inserts.collect::<String>()));
    let [Event::Rows(rows)] = &open.stream.reader.next().await.unwrap().events[..] else {
        panic!()
    };
    assert_eq!(rows.changes.len(), values.len());

    let origin = Origin::from_url(&log.database.url()).unwrap();
    let ids: Vec<_> = (0..values.len()).map(|id| vec![id.to_string().into_bytes()]).collect();
    let (query, call) = (["SELECT * FROM film WHERE id ", " ORDER BY id"], unbudgeted());
    let loaded =
        origin.database().unwrap().rows_among(query, &[(Scalar::Int, "")], &ids, &call).await;
    for ((change, loaded), (at, value, is_known)) in
        rows.changes.iter().zip(loaded.unwrap()).zip(values)
    {
        let (row, case) = (change.new.as_ref().unwrap(), format!("{value} in {}", cases[at].0));
        assert_eq!(row.get(cases.len() + 1), Logged::Text(b"7"), "{case}");
        if is_known || row.get(at + 1) != Logged::Unknown {
            assert_eq!(
                row.get(at + 1),
                loaded[at + 1].as_deref().map_or(Logged::Null, Logged::Text),
                "{case}"
            );
        }
    }
}

#[tokio::test]
async fn a_change_of_definition_is_told_once_and_the_next_stream_has_the_new_columns() {
    let mut log = Log::shared();
    let name = log.database.name().to_owned();
    log.run("CREATE VIEW titles AS SELECT title FROM film");
    log.watched.views.insert(TableId::new(&name, "titles"));
    log.watched.functions.push("shout".into());
    let mut open = log.open(None).await;
    let harmless =
        "ALTER TABLE other ADD film_id int; ANALYZE TABLE film; CREATE TABLE films (id int)";
    assert_eq!(log.after(&mut open, harmless).await, NOTHING);
    assert_eq!(log.after(&mut open, "TRUNCATE `film`").await, ["film truncate"]);
    let view = "CREATE OR REPLACE VIEW titles AS SELECT 1 AS title";
    assert_eq!(log.after(&mut open, view).await, ["titles schema"]);
    let function = "CREATE FUNCTION louder() RETURNS int RETURN 1";
    assert_eq!(log.after(&mut open, function).await, ["film schema", "titles schema"]);

    log.run(&format!("USE mysql; /*!50000 ALTER TABLE {name}.film ADD year int FIRST */"));
    log.run(&insert(1));
    let batch = open.stream.reader.next().await.unwrap();
    assert!(matches!(batch.events[..], [Event::Table(..)]));
    let mut next = log.open(Some(&batch.position)).await;
    assert!(next.stream.is_resumed);
    assert_eq!(next.sync().await, ["film - > year=null,id=1,title=null"]);
    assert_eq!(
        log.after(&mut next, &format!("DROP DATABASE {name}")).await,
        ["film schema", "titles schema"]
    );
}

#[tokio::test]
async fn statements_prepared_transactions_and_compression_lose_nothing() {
    let log = Log::alone();
    log.run(
        "XA START 'early'; INSERT INTO film VALUES (1, NULL); XA END 'early'; XA PREPARE 'early'",
    );
    let mut open = log.open(None).await;
    assert_eq!(log.after(&mut open, "XA COMMIT 'early'").await, ["film unlogged"]);
    for (name, id) in [("'kept', 'b', 7", 2), ("'dropped'", 3)] {
        let prepare = format!("XA START {name}; {}; XA END {name}; XA PREPARE {name}", insert(id));
        assert_eq!(log.after(&mut open, &prepare).await, NOTHING);
    }
    assert_eq!(
        log.after(&mut open, "XA ROLLBACK 'dropped'; XA COMMIT 'kept', 'b', 7").await,
        inserted(2)
    );
    let at_once = format!("XA START 'x'; {}; XA END 'x'; XA COMMIT 'x' ONE PHASE", insert(4));
    assert_eq!(log.after(&mut open, &at_once).await, inserted(4));

    let statement = "SET binlog_format = STATEMENT; INSERT INTO other VALUES (1)";
    assert_eq!(log.after(&mut open, statement).await, ["film unlogged"]);
    assert_eq!(
        log.after(&mut open, &format!("FLUSH BINARY LOGS; {}", insert(5))).await,
        inserted(5)
    );
    let checksum = format!(
        "SET GLOBAL binlog_checksum = NONE; {}; SET GLOBAL binlog_checksum = CRC32",
        insert(6)
    );
    assert_eq!(log.after(&mut open, &checksum).await, inserted(6));

    log.run(pick(
        "SET GLOBAL log_bin_compress = ON, GLOBAL log_bin_compress_min_len = 10",
        "SET GLOBAL binlog_transaction_compression = ON",
    ));
    let long = "UPDATE film SET title = REPEAT('a', 200) WHERE id = 1";
    assert_eq!(log.after(&mut open, long).await, ["film id=1,title=null > id=1,title=aaaaaaaaaa"]);
    assert_eq!(log.after(&mut open, &many(50_000)).await.len(), 50_000);
    assert_eq!(log.after(&mut open, "TRUNCATE TABLE film").await, ["film truncate"]);

    // Each make has one more way of its own to hide a change.
    if MariaDb::is_mysql() {
        log.run("ALTER TABLE film ADD notes json; INSERT INTO film VALUES (1, NULL, JSON_ARRAY(1, REPEAT('a', 99)))");
        let mut open = log.open(None).await;
        let partial = "SET binlog_row_value_options = PARTIAL_JSON; UPDATE film SET id = 2, notes = JSON_SET(notes, '$[0]', 2)";
        assert_eq!(
            log.after(&mut open, partial).await,
            ["film id=1,title=null,notes=? > id=2,title=null,notes=?"]
        );
        log.run("CREATE TABLE big AS SELECT RANDOM_BYTES(1000) a, REPEAT('x', 300000) b FROM information_schema.COLUMNS LIMIT 0;
            INSERT INTO big SELECT RANDOM_BYTES(1000), REPEAT('x', 300000) FROM information_schema.COLUMNS LIMIT 250");
        assert_says(&open.failure().await.to_string(), "too large to unpack");
    } else {
        log.run(&format!("ALTER TABLE film ADD SYSTEM VERSIONING; {}", insert(1)));
        let mut open = log.open(None).await;
        let deleted = log.after(&mut open, "DELETE FROM film").await;
        assert_eq!(deleted[0], "film id=1,title=null > -");
    }
}

#[tokio::test]
async fn a_commit_that_waits_for_a_replica_is_told_only_once_it_is_visible() {
    let log = Log::alone();
    let semi_sync = pick("rpl_semi_sync_master", "rpl_semi_sync_source");
    log.run(pick(
        "SET GLOBAL rpl_semi_sync_master_wait_point = AFTER_SYNC",
        "INSTALL PLUGIN rpl_semi_sync_source SONAME 'semisync_source.so'",
    ));
    log.run(&format!("SET GLOBAL {semi_sync}_timeout = 600000, GLOBAL max_binlog_size = 4096"));
    let mut open = log.open(None).await;
    // The second ends its file.
    for (count, write) in [(1, insert(1)), (501, many(500))] {
        log.run(&format!("SET GLOBAL {semi_sync}_enabled = ON"));
        let database = log.database.clone();
        let writer = std::thread::spawn(move || database.execute(&write));
        let waiting = format!("SHOW STATUS LIKE '{semi_sync}_wait_sessions'");
        eventually_async("the commit waits", async || log.database.query(&waiting)[0][1] == "1")
            .await;
        let mut next = open.stream.reader.next();
        assert!(timeout(Duration::from_millis(500), &mut next).await.is_err());
        log.run(&format!("SET GLOBAL {semi_sync}_enabled = OFF"));
        assert!(matches!(next.await.unwrap().events[..], [Event::Rows(_)]));
        assert_eq!(log.database.value("SELECT count(*) FROM film"), count.to_string());
        writer.join().unwrap();
    }
}

#[tokio::test]
async fn a_stream_that_opens_before_a_checkpoint_does_not_take_that_for_a_commit() {
    // MySQL's log has no checkpoints.
    if MariaDb::is_mysql() {
        return;
    }
    let log = Log::alone();
    log.run(
        "SET GLOBAL innodb_flush_log_at_timeout = 2700, GLOBAL rpl_semi_sync_master_timeout = 600000,
           GLOBAL rpl_semi_sync_master_wait_point = AFTER_SYNC",
    );
    let status = |name: &str| log.database.query(&format!("SHOW STATUS LIKE '{name}'")).remove(0);
    // A checkpoint waits until the engine has flushed the last file's commits, which it may also do unasked.
    for id in 0..20 {
        log.run(&format!(
            "SET GLOBAL innodb_flush_log_at_trx_commit = 0; {}; FLUSH BINARY LOGS",
            insert(100 + id)
        ));
        let mut open = log.open(None).await;
        log.run("SET GLOBAL rpl_semi_sync_master_enabled = ON");
        let database = log.database.clone();
        let writer = std::thread::spawn(move || database.execute(&insert(id)));
        let is_waiting = async || status("rpl_semi_sync_master_wait_sessions")[1] == "1";
        eventually_async("the commit waits", is_waiting).await;

        let file = status("binlog_snapshot_file").remove(1);
        let events = || log.database.query(&format!("SHOW BINLOG EVENTS IN '{file}'"));
        eventually_async("the checkpoint is written", async || {
            log.run("SET GLOBAL innodb_flush_log_at_trx_commit = 1; FLUSH LOCAL ENGINE LOGS");
            events().iter().any(|event| event[5] == file)
        })
        .await;
        let is_after_the_commit = events().pop().unwrap()[5] == file;

        let mut next = open.stream.reader.next();
        assert!(timeout(Duration::from_millis(500), &mut next).await.is_err());
        log.run("SET GLOBAL rpl_semi_sync_master_enabled = OFF");
        assert!(matches!(next.await.unwrap().events[..], [Event::Rows(_)]));
        writer.join().unwrap();
        if is_after_the_commit {
            return;
        }
    }
    panic!("each checkpoint came before the commit");
}

#[tokio::test]
async fn a_stream_resumes_only_where_nothing_can_be_missed() {
    let server = MariaDb::start();
    let log = Log::on(server.database(), FILM);
    let mut first = log.open(None).await;
    assert_eq!(log.after(&mut first, &insert(1)).await, inserted(1));
    let early = first.position.clone();
    log.run(&format!("FLUSH BINARY LOGS; {}", insert(2)));
    let mut second = log.open(Some(&early)).await;
    assert!(second.stream.is_resumed);
    assert_eq!((first.sync().await, second.sync().await), (inserted(2).into(), inserted(2).into()));

    let elsewhere = Log::shared();
    assert!(!elsewhere.open(Some(&second.position)).await.stream.is_resumed);
    eventually_async("the first file is purged", async || {
        let files = log.database.query("SHOW BINARY LOGS");
        log.run(&format!("PURGE BINARY LOGS TO '{}'", files.last().unwrap()[0]));
        files.len() == 1
    })
    .await;
    assert!(!log.open(Some(&early)).await.stream.is_resumed);

    tokio::time::sleep(Duration::from_secs(1)).await;
    server.restart();
    first.failure().await;
    let mut third = log.open(Some(&second.position)).await;
    assert!(!third.stream.is_resumed);
    assert_eq!(log.after(&mut third, &insert(3)).await, inserted(3));

    log.run("SET GLOBAL read_only = ON");
    assert_says(&third.stream.control.mark(9).await.unwrap_err().to_string(), "needs the primary");
}

#[tokio::test]
async fn a_stream_that_falls_silent_fails_and_one_that_is_only_idle_does_not() {
    let mut log = Log::shared();
    let mut idle = log.open(None).await;
    let proxy = Proxy::to(log.database.port());
    log.log = log_at(&log.database.url_through(proxy.port()));
    let mut open = log.open(None).await;
    proxy.strand();
    let (failure, idle) =
        tokio::join!(open.failure(), timeout(Duration::from_secs(6), idle.stream.reader.next()));
    assert_says(&failure.to_string(), "no answer");
    assert!(idle.is_err());
}

#[tokio::test]
async fn what_is_missing_is_named_and_setup_supplies_it() {
    let mut log = Log::alone();
    log.run(&format!(
        "CREATE USER reader IDENTIFIED BY '{PASSWORD}'; GRANT SELECT ON other TO reader;
         SET GLOBAL binlog_format = MIXED, GLOBAL binlog_row_image = MINIMAL"
    ));
    log.log = log_at(&log.database.url().replace(USER, "reader"));
    let refusal = log.refusal().await;
    assert_says(&refusal, "binlog_format = 'ROW'");
    assert_says(&refusal, "binlog_row_image = 'FULL'");
    let setup = log.log.setup(&log.watched).await.unwrap();
    log.run(&setup.repeat(2));
    assert_says(&log.refusal().await, "`film` TO `reader`@`%`");
    log.run("GRANT SELECT ON film TO reader");
    for right in ["SLAVE", "CLIENT"] {
        log.run(&format!("REVOKE REPLICATION {right} ON *.* FROM reader"));
        assert_says(&log.refusal().await, "GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO");
        log.run(&setup);
    }
    assert_eq!(log.log.check(&log.watched).await.unwrap(), NOTHING);
    let mut open = log.open(None).await;
    assert_eq!(log.after(&mut open, &insert(1)).await, inserted(1));

    log.run("DROP TABLE film; CREATE TABLE film (id int) ENGINE = MERGE");
    assert_says(&log.refusal().await, "follow = false");
}
