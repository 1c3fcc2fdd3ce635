//! The stream by itself, on a real server.

use std::collections::BTreeSet;
use std::time::Duration;

use testkit::{Database, PgBouncer, Postgres, Proxy, eventually_async};

use crate::Origin;
use crate::follow::change::TableId;
use crate::follow::probe::{Open, assert_says, log_at};
use crate::follow::stream::{ChangeLog, Watched};

struct Log {
    database: Database,
    log: std::sync::Arc<dyn ChangeLog>,
    watched: Watched,
}

impl Log {
    fn on(database: Database, schema: &str, tables: &[&str]) -> Self {
        database.execute(schema);
        let watched = Watched { tables: ids(tables), ..Watched::default() };
        Self { log: log_at(&database.url()), database, watched }
    }

    fn shared(schema: &str, tables: &[&str]) -> Self {
        Self::on(Postgres::shared().database(), schema, tables)
    }

    fn run(&self, sql: &str) {
        self.database.execute(sql);
    }

    async fn set_up(&self) {
        self.run(&self.log.setup(&self.watched).await.unwrap());
    }

    async fn open(&self, resume: Option<&[u8]>) -> Open {
        Open::new(self.log.open(&self.watched, resume).await.unwrap())
    }

    async fn start(&self) -> Open {
        self.set_up().await;
        self.open(None).await
    }

    async fn refusal(&self) -> String {
        self.log.check(&self.watched).await.unwrap_err().to_string()
    }

    fn slots(&self) -> String {
        self.database
            .value("SELECT count(*) FROM pg_replication_slots WHERE database = current_database()")
    }

    async fn wait_for_no_slot(&self) {
        eventually_async("the slot is gone", async || self.slots() == "0").await;
    }
}

fn ids(names: &[&str]) -> BTreeSet<TableId> {
    names.iter().map(|name| TableId::new("public", *name)).collect()
}

const ONE_TABLE: &str =
    "CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'a')";
const PARTITIONED: &str = "CREATE TABLE p (id int PRIMARY KEY, v text) PARTITION BY RANGE (id);
    CREATE TABLE low (v text, id int NOT NULL); ALTER TABLE p ATTACH PARTITION low FOR VALUES FROM (0) TO (10);
    CREATE TABLE spare (LIKE p)";

#[tokio::test]
async fn committed_rows_come_old_and_new_and_what_the_log_lacks_is_unknown() {
    let log = Log::shared(ONE_TABLE, &["t"]);
    log.run("ALTER TABLE t ALTER v SET STORAGE EXTERNAL; CREATE TABLE other (id int)");
    let mut open = log.start().await;
    log.run(
        "BEGIN; DELETE FROM t; ROLLBACK; INSERT INTO other VALUES (1);
         SELECT pg_logical_emit_message(true, 'outbox', '1 2'), pg_logical_emit_message(false, 'outbox', '');
         INSERT INTO t VALUES (2, repeat('x', 9000)); UPDATE t SET id = 3 WHERE id = 2;
         UPDATE t SET v = NULL WHERE id = 1; DELETE FROM t WHERE id = 1",
    );
    let expected = [
        "t - > id=2,v=xxxxxxxxxx",
        "t id=2,v=xxxxxxxxxx > id=3,v=xxxxxxxxxx",
        "t id=1,v=a > id=1,v=null",
        "t id=1,v=null > -",
    ];
    assert_eq!(open.sync().await, expected);

    log.run("ALTER TABLE t REPLICA IDENTITY DEFAULT");
    assert_eq!(open.sync().await, ["t schema"]);
    assert_says(&log.log.check(&log.watched).await.unwrap()[0], "only the key of public.t");
    log.run("UPDATE t SET id = 4; UPDATE t SET v = 'b'; DELETE FROM t");
    let expected = ["t id=3,v=? > id=4,v=?", "t id=4,v=? > id=4,v=b", "t id=4,v=? > -"];
    assert_eq!(open.sync().await, expected);
    drop(open);
    log.wait_for_no_slot().await;
}

#[tokio::test]
async fn a_huge_transaction_changes_the_whole_table_and_the_next_is_told_by_row() {
    let log = Log::shared("CREATE TABLE t (id int)", &["t"]);
    let mut open = log.start().await;
    log.run("INSERT INTO t SELECT generate_series(1, 120000)");
    let seen = open.sync().await;
    assert_eq!((seen.len(), &*seen[100_000]), (100_001, "t bulk"));
    log.run("INSERT INTO t VALUES (0)");
    assert_eq!(open.sync().await, ["t - > id=0"]);
}

#[tokio::test]
async fn partitions_come_under_their_parent_and_none_comes_or_goes_unseen() {
    // On a shared server, a flood of other tests' changes could change the versions too.
    let log = Log::on(Postgres::start().database(), PARTITIONED, &["p"]);
    let mut open = log.start().await;
    log.run("INSERT INTO p VALUES (1, 'a'); UPDATE low SET v = 'b'");
    assert_eq!(open.sync().await, ["p - > v=a,id=1", "p v=a,id=1 > v=b,id=1"]);
    log.run("TRUNCATE low");
    assert_eq!(open.sync().await[0], "p truncate");
    let mut versions = open.stream.control.versions().await.unwrap();
    log.run("INSERT INTO p VALUES (2); CREATE TABLE other (LIKE p); DROP TABLE other");
    assert_eq!(open.stream.control.versions().await.unwrap(), versions);
    for change in [
        "ALTER TABLE p ATTACH PARTITION spare FOR VALUES FROM (10) TO (20); ALTER TABLE p DETACH PARTITION spare",
        "CREATE TABLE brief PARTITION OF p FOR VALUES FROM (10) TO (20); INSERT INTO p VALUES (11); DROP TABLE brief",
    ] {
        log.run(change);
        let before =
            std::mem::replace(&mut versions, open.stream.control.versions().await.unwrap());
        assert_ne!(versions, before, "{change}");
    }
    open.sync().await;
    log.run("ALTER TABLE p DETACH PARTITION low");
    assert_eq!(open.sync().await, ["p schema"]);
}

#[tokio::test]
async fn a_marker_shows_each_change_of_definition_and_no_upkeep() {
    let mut log = Log::shared(ONE_TABLE, &["t"]);
    log.run(
        "CREATE VIEW w AS SELECT id FROM t; CREATE MATERIALIZED VIEW m AS SELECT id FROM t;
         CREATE UNIQUE INDEX ON m (id); CREATE TYPE mood AS ENUM ('sad');
         CREATE TYPE address AS (street text); CREATE TABLE stop (city text); CREATE TABLE tour (stops stop[]);
         CREATE FUNCTION f() RETURNS int RETURN 1",
    );
    log.watched.views = ids(&["m", "w"]);
    log.watched.functions = ["f".to_owned()].into();
    let mut open = log.start().await;
    log.set_up().await;
    log.run("VACUUM FREEZE ANALYZE; CREATE INDEX ON t (v); CREATE TABLE other (id int); CREATE TEMP TABLE t (id int)");
    assert_eq!(open.sync().await, [""; 0]);
    for (change, changed) in [
        ("ALTER TABLE t ALTER v TYPE text USING upper(v)", "t"),
        ("ALTER TABLE t RENAME v TO u; ALTER TABLE t RENAME u TO v", "t"),
        ("CREATE OR REPLACE VIEW w AS SELECT id FROM t WHERE id > 1", "w"),
        ("REFRESH MATERIALIZED VIEW CONCURRENTLY m", "m"),
        ("CREATE POLICY few ON t USING (id > 1)", "t"),
        ("ALTER TYPE mood RENAME VALUE 'sad' TO 'glad'", "m t w"),
        ("ALTER TYPE address RENAME ATTRIBUTE street TO road", "m t w"),
        ("ALTER TABLE stop RENAME city TO town", "m t w"),
        ("CREATE OR REPLACE FUNCTION f() RETURNS int RETURN 2", "m t w"),
        ("CREATE SCHEMA AUTHORIZATION CURRENT_USER CREATE TABLE t (id int)", "t"),
        ("ALTER PUBLICATION snowshed DROP TABLE public.t", "t"),
    ] {
        log.run(change);
        let expected: Vec<_> = changed.split(' ').map(|name| format!("{name} schema")).collect();
        assert_eq!(open.sync().await, expected, "{change}");
    }
}

#[tokio::test]
async fn a_change_of_roles_redefines_the_tables_that_have_row_level_security() {
    let schema = "CREATE TABLE open (id int); CREATE TABLE secret (id int);
        ALTER TABLE secret ENABLE ROW LEVEL SECURITY; CREATE ROLE staff; CREATE ROLE app IN ROLE staff";
    let log = Log::on(Postgres::start().database(), schema, &["open", "secret"]);
    let mut open = log.start().await;
    for undone in [
        "ALTER ROLE app BYPASSRLS; ALTER ROLE app NOBYPASSRLS",
        "GRANT pg_monitor TO app; REVOKE pg_monitor FROM app",
    ] {
        // The statistics of what came before have to arrive first.
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        open.sync().await;
        log.run(undone);
        eventually_async(undone, async || open.sync().await == ["secret schema"]).await;
    }
    for change in [
        "REVOKE staff FROM app",
        "GRANT staff TO app",
        "ALTER ROLE app NOINHERIT",
        "ALTER ROLE app BYPASSRLS",
        "ALTER ROLE app SUPERUSER",
    ] {
        log.run(change);
        assert_eq!(open.sync().await, ["secret schema"], "{change}");
    }
}

#[tokio::test]
async fn a_successor_misses_nothing_while_the_slot_lives_and_says_so_once_it_is_gone() {
    let log = Log::shared(ONE_TABLE, &["t"]);
    let mut first = log.start().await;
    log.run("UPDATE t SET v = 'b'");
    first.sync().await;
    log.run("UPDATE t SET v = 'c'; ALTER TABLE t ADD w int");
    let mut second = log.open(Some(&first.position)).await;
    drop(first);
    assert!(second.stream.is_resumed);
    assert_eq!(second.sync().await, ["t id=1,v=b > id=1,v=c", "t schema"]);
    drop(second.stream);
    log.wait_for_no_slot().await;
    assert!(!log.open(Some(&second.position)).await.stream.is_resumed);
}

#[tokio::test]
async fn a_commit_that_waits_for_a_standby_is_held_back_until_it_is_visible() {
    let log = Log::on(Postgres::start().database(), ONE_TABLE, &["t"]);
    let standbys = |names| {
        log.run(&format!(
            "ALTER SYSTEM SET synchronous_standby_names = '{names}'; SELECT pg_reload_conf()"
        ));
    };
    standbys("nobody");
    let mut open = log.start().await;
    let writer = Origin::from_url(&log.database.url()).unwrap();
    let write = tokio::spawn(async move {
        writer.execute("SET synchronous_commit = on; UPDATE t SET v = 'b'").await
    });
    let waiting = "FROM pg_stat_activity WHERE wait_event = 'SyncRep'";
    eventually_async("it waits", async || {
        log.database.value(&format!("SELECT count(*) {waiting}")) == "1"
    })
    .await;

    let mut seen = Box::pin(open.sync());
    assert!(tokio::time::timeout(Duration::from_millis(500), &mut seen).await.is_err());
    assert_eq!(log.database.value("SELECT v FROM t"), "a");
    log.run(&format!("SELECT pg_cancel_backend(pid) {waiting}"));
    assert_eq!(seen.await, ["t id=1,v=a > id=1,v=b"]);
    write.await.unwrap().unwrap();

    standbys("ANY 1 (*)");
    assert_says(&open.failure().await.to_string(), "list the real standbys");
    assert_says(&log.refusal().await, "list the real standbys");
    log.wait_for_no_slot().await;
}

/// A new slot waits for two generations of writers, and leaves out what commits during the second.
#[tokio::test]
async fn a_stream_opens_only_once_the_commits_that_its_slot_left_out_are_visible() {
    let log = Log::on(Postgres::start().database(), ONE_TABLE, &["t"]);
    log.set_up().await;
    log.run("ALTER SYSTEM SET synchronous_standby_names = 'nobody'; SELECT pg_reload_conf()");
    let wait_until_some = async |rows: &str| {
        eventually_async(rows, async || {
            !log.database.query(&format!("SELECT 1 FROM {rows}")).is_empty()
        })
        .await;
    };
    let start = async |sql: &'static str, waits_for: &str| {
        let writer = Origin::from_url(&log.database.url()).unwrap();
        tokio::spawn(async move { writer.execute(sql).await });
        let session =
            format!("pg_stat_activity WHERE query = $${sql}$$ AND wait_event = '{waits_for}'");
        wait_until_some(&session).await;
        session
    };
    let holds_the_slot_up = async |session: &str| {
        let writers = format!("SELECT backend_xid FROM {session}");
        wait_until_some(&format!("pg_locks WHERE NOT granted AND transactionid IN ({writers})"))
            .await;
    };
    let end = |session: &str| log.run(&format!("SELECT pg_cancel_backend(pid) FROM {session}"));

    let first = start("SELECT pg_current_xact_id(), pg_sleep(100)", "PgSleep").await;
    let writers = async {
        holds_the_slot_up(&first).await;
        let second = start("SELECT pg_current_xact_id(), pg_sleep(101)", "PgSleep").await;
        end(&first);
        holds_the_slot_up(&second).await;
        let commit = start("SET synchronous_commit = on; UPDATE t SET v = 'b'", "SyncRep").await;
        end(&second);
        wait_until_some("pg_replication_slots WHERE confirmed_flush_lsn IS NOT NULL").await;
        tokio::time::sleep(Duration::from_millis(500)).await;
        end(&commit);
    };
    let open = async { (log.open(None).await, log.database.value("SELECT v FROM t")) };
    let ((), (mut open, visible)) = tokio::join!(writers, open);
    assert_eq!((open.sync().await, &*visible), (vec![], "b"));
}

#[tokio::test]
async fn other_tables_log_is_acknowledged_and_a_slot_far_behind_is_dropped() {
    let log = Log::on(Postgres::start().database(), ONE_TABLE, &["t"]);
    let mut open = log.start().await;
    log.run("CREATE TABLE other AS SELECT 1 AS n");
    let end = log.database.value("SELECT pg_current_wal_lsn()");
    eventually_async("it is acknowledged", async || {
        open.stream.control.acknowledge(&open.stream.reader.next().await.unwrap().position);
        log.database
            .value(&format!("SELECT confirmed_flush_lsn >= '{end}' FROM pg_replication_slots"))
            == "t"
    })
    .await;

    // The follower is stuck, and asks for no more.
    log.run("ALTER SYSTEM SET max_wal_size = '2MB'; SELECT pg_reload_conf()");
    log.run("SELECT pg_logical_emit_message(false, 'filler', repeat('x', 6000000)); CHECKPOINT");
    log.wait_for_no_slot().await;
    assert_says(&open.failure().await.to_string(), "over twice `max_wal_size`");
}

#[tokio::test]
async fn giving_up_on_a_slot_that_waits_for_a_writer_leaves_none() {
    let log = Log::on(Postgres::start().database(), ONE_TABLE, &["t"]);
    log.set_up().await;
    let writer = Origin::from_url(&log.database.url()).unwrap();
    let _write =
        tokio::spawn(async move { writer.execute("DELETE FROM t; SELECT pg_sleep(100)").await });
    let sleeping = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'";
    eventually_async("it writes", async || log.database.value(sleeping) == "1").await;
    tokio::select! {
        _ = log.open(None) => panic!("the slot didn't wait"),
        () = eventually_async("the slot waits", async || log.slots() == "1") => {}
    }
    // Sooner than the server's own `lock_timeout` would.
    tokio::time::timeout(Duration::from_secs(25), log.wait_for_no_slot()).await.unwrap();
}

#[tokio::test]
async fn a_connection_that_falls_silent_fails_the_stream_and_the_server_drops_the_slot() {
    let mut log = Log::shared(ONE_TABLE, &["t"]);
    let proxy = Proxy::to(log.database.port());
    log.log = log_at(&log.database.url_through(proxy.port()));
    let mut open = log.start().await;
    proxy.silence();
    assert_says(&open.failure().await.to_string(), "no answer");
    log.wait_for_no_slot().await;
}

#[tokio::test]
async fn setup_never_makes_an_update_fail() {
    let odd = r#"it's "$$" \ {watched}"#;
    let schema = format!(
        "CREATE TABLE {} (n int); CREATE TABLE heir () INHERITS ({0}); INSERT INTO heir VALUES (1)",
        crate::Kind::Postgres.quote(odd)
    );
    let mut log = Log::shared(&schema, &[odd]);
    let refusal = log.refusal().await;
    assert_says(&refusal, "public.heir is not published");
    log.run(refusal.split_once("\n\n").unwrap().1);
    let mut open = log.open(None).await;
    log.run("UPDATE heir SET n = 2");
    assert_eq!(open.sync().await, [format!("{odd} n=1 > n=2")]);

    log.run("CREATE TABLE keyless (n int) PARTITION BY RANGE (n); CREATE UNLOGGED TABLE fleeting (n int)");
    let mut refusals = vec![("keyless", "until it has a primary key"), ("fleeting", "is unlogged")];
    let version: u32 = log.database.value("SHOW server_version_num").parse().unwrap();
    if version >= 150_000 {
        log.run("CREATE TABLE listed (id int PRIMARY KEY, n int); CREATE PUBLICATION theirs FOR TABLE listed (id)");
        refusals.push(("listed", "the publication theirs lists its columns"));
    }
    let stored = "(id int PRIMARY KEY, n int GENERATED ALWAYS AS (id) STORED)";
    if version >= 180_000 {
        log.run(&format!(
            "CREATE TABLE computed (id int PRIMARY KEY, n int GENERATED ALWAYS AS (id));
             CREATE TABLE partial {stored}; CREATE PUBLICATION others FOR TABLE partial"
        ));
        refusals
            .extend([("computed", "is virtual"), ("partial", "leaves out its generated column")]);
    }
    for (table, why) in refusals {
        log.watched.tables = ids(&[table]);
        assert_says(&log.log.setup(&log.watched).await.unwrap_err().to_string(), why);
        assert_says(&log.refusal().await, why);
    }
    log.run(&format!("CREATE TABLE whole {stored}; INSERT INTO whole VALUES (1)"));
    log.watched.tables = ids(&["whole"]);
    log.set_up().await;
    log.run("UPDATE whole SET id = 2");
}

#[tokio::test]
async fn setup_says_how_to_restore_each_replica_identity() {
    let schema = "CREATE TABLE t (id int NOT NULL); CREATE UNIQUE INDEX \"By id\" ON t (id);
        ALTER TABLE t REPLICA IDENTITY USING INDEX \"By id\"; CREATE PUBLICATION theirs FOR TABLE t;
        INSERT INTO t VALUES (1); CREATE TABLE \"a\nb\rc\" (id int)";
    let log = Log::shared(schema, &["a\nb\rc", "t"]);
    let setup = log.log.setup(&log.watched).await.unwrap();
    log.run(&setup);
    let undo: Vec<_> = setup.lines().filter_map(|it| it.strip_prefix("  -- To undo: ")).collect();
    assert_eq!(undo[0], r#"ALTER TABLE ONLY public."a\nb\rc" REPLICA IDENTITY DEFAULT;"#);
    log.run(&format!("DROP PUBLICATION snowshed; {} UPDATE t SET id = 2", undo[1]));
    assert_eq!(log.database.value("SELECT relreplident FROM pg_class WHERE relname = 't'"), "i");
}

#[tokio::test]
async fn setup_gives_up_on_a_table_that_is_in_use() {
    let log = Log::on(Postgres::start().database(), ONE_TABLE, &["t"]);
    let setup = log.log.setup(&log.watched).await.unwrap();
    let reader = Origin::from_url(&log.database.url()).unwrap();
    let _read = tokio::spawn(async move { reader.execute("SELECT pg_sleep(100) FROM t").await });
    let sleeping = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'";
    eventually_async("it reads", async || log.database.value(sleeping) == "1").await;
    // The server reports whichever limit was due first, however late it notices.
    let failure = log.database.try_query(&format!("SET statement_timeout = '1900ms';\n{setup}"));
    assert_says(&failure.unwrap_err(), "due to lock timeout");
}

#[tokio::test]
async fn a_plain_role_is_told_what_it_lacks_and_a_pooler_is_refused() {
    let mut log = Log::shared(ONE_TABLE, &["t"]);
    let role = format!("reader_of_{}", log.database.name());
    log.run(&format!(
        "CREATE ROLE {role} LOGIN PASSWORD '{}'; ALTER ROLE {role} SET default_transaction_read_only = on",
        testkit::PASSWORD
    ));
    log.log = log_at(&log.database.url().replace(testkit::USER, &role));
    assert_says(&log.refusal().await, &format!("ALTER ROLE {role} REPLICATION;"));
    let mut open = log.start().await;
    log.run("DELETE FROM t");
    assert_eq!(open.sync().await, ["t id=1,v=a > -"]);

    let pooler = PgBouncer::start(&log.database);
    log.log = log_at(&pooler.url());
    assert_says(&log.refusal().await, "set `follow` to a URL of the database itself");
}
