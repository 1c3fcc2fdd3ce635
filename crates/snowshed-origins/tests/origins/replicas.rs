//! Which server a load goes to, and what is kept of a replica's rows.

use snowshed::{Loaded, Loader};
use snowshed_origins::{Origin, OriginSettings, Source, SourceSettings};
use testkit::{
    Database, MariaDb, PASSWORD, Postgres, Proxy, SqlServer, USER, eventually, eventually_async,
};

use crate::fixture::*;

/// A primary with the row `t(1, 0)`, and a replica that has it too.
struct Pair {
    primary: Database,
    replica: Database,
}

impl Pair {
    fn postgres() -> Self {
        Self::new(Postgres::start(), Postgres::replica_of)
    }

    fn mariadb() -> Self {
        Self::new(MariaDb::start(), MariaDb::replica_of)
    }

    fn new(server: SqlServer, replica_of: fn(u16) -> SqlServer) -> Self {
        let primary = server.database_named("shop");
        server.database_named("other");
        primary.execute("CREATE TABLE t (k int PRIMARY KEY, v int); INSERT INTO t VALUES (1, 0)");
        let replica_server = replica_of(server.port());
        let replica = replica_server.copy_of(&primary);
        eventually("it has the row", || {
            replica.try_query("SELECT k FROM t").is_ok_and(|rows| rows.len() == 1)
        });
        Self { primary, replica }
    }

    fn is_postgres(&self) -> bool {
        self.primary.url().starts_with("postgres")
    }

    /// Its values name the port of the server that gave them.
    fn source(&self, origin: &Origin) -> Source {
        let port = if self.is_postgres() { "inet_server_port()" } else { "@@port" };
        let query = Some(format!("SELECT {port} AS port FROM t WHERE k = :key"));
        origin.source(&SourceSettings { query, key: rule(INT), ..Default::default() }).unwrap()
    }

    fn promote(&self) {
        self.replica.execute(match self.is_postgres() {
            true => "SELECT pg_promote()",
            false => "STOP REPLICA; RESET REPLICA ALL",
        });
    }

    async fn until_the_replica_takes_loads(&self, source: &Source) {
        eventually_async("the replica takes a load", async || {
            // PostgreSQL sends only what it has flushed.
            self.primary.execute("UPDATE t SET v = v + 1");
            tokio::time::sleep(std::time::Duration::from_millis(300)).await;
            load(source, &["1"]).await == [from(&self.replica)]
        })
        .await;
    }
}

fn from(database: &Database) -> String {
    format!(r#"{{"port":{}}}"#, database.port())
}

fn with_replicas(url: String, replicas: &[String]) -> Origin {
    Origin::open(&OriginSettings { url, replicas: replicas.into(), ..Default::default() }).unwrap()
}

async fn is_absence_kept(source: &Source) -> bool {
    matches!(source.load(&[b"2".to_vec()], &call()).await.unwrap()[..], [Loaded::Absent])
}

async fn a_replica_as_url_is_not_cached_until_it_is_promoted(pair: &Pair) {
    let origin = Origin::from_url(&pair.replica.url()).unwrap();
    let source = pair.source(&origin);
    assert_eq!(load(&source, &["1"]).await, [format!("uncached {}", from(&pair.replica))]);
    assert!(!is_absence_kept(&source).await);
    assert_fails(origin.check().await, "is a replica");
    assert_fails(scan(&source, "SELECT k FROM t").await, "is a replica");
    let feed = source.change_feed("SELECT k, now() FROM t WHERE now() >= :since").unwrap();
    assert_fails(feed.check().await, "is a replica");

    let settings = OriginSettings { url: pair.replica.url(), lagging: true, ..Default::default() };
    let lagging = Origin::open(&settings).unwrap();
    lagging.check().await.unwrap();
    assert_eq!(load(&pair.source(&lagging), &["1"]).await, [from(&pair.replica)]);
    assert_eq!(scan(&pair.source(&lagging), "SELECT k FROM t").await.unwrap(), ["1"]);
    assert_ne!(lagging.identity(), origin.identity());

    let both = with_replicas(pair.primary.url(), &[pair.replica.url()]);
    let through_both = pair.source(&both);
    assert_eq!(both.identity(), Origin::from_url(&pair.primary.url()).unwrap().identity());
    pair.until_the_replica_takes_loads(&through_both).await;

    pair.promote();
    assert_eq!(load(&source, &["1"]).await, [from(&pair.replica)]);
    assert!(is_absence_kept(&source).await);
    origin.check().await.unwrap();
    assert_eq!(load(&through_both, &["1"]).await, [from(&pair.primary)]);
    assert_fails(both.check_replica(0).await, "it is not a replica");
}

async fn a_replica_that_fails_costs_no_load(pair: &Pair) {
    let proxy = Proxy::to(pair.replica.port());
    let through_proxy = format!("{}?sslmode=disable", pair.replica.url_through(proxy.port()));
    for fault in ["refuses", "is silent", "dies in the query", "hangs on the query"] {
        let origin = with_replicas(pair.primary.url(), std::slice::from_ref(&through_proxy));
        let source = pair.source(&origin);
        pair.until_the_replica_takes_loads(&source).await;
        // MySQL is sent a statement's text only once on each connection.
        proxy.cut();
        let held = fault.contains("query").then(|| proxy.hold_next("AS port"));
        let strike = async {
            if let Some(held) = &held {
                eventually_async("the query is sent", async || held.tripped()).await;
            }
            match fault {
                "refuses" | "dies in the query" => proxy.refuse(),
                "is silent" => proxy.silence(),
                _ => {}
            }
        };
        let ((), loaded) = tokio::join!(biased; strike, load(&source, &["1"]));
        assert_eq!(loaded, [from(&pair.primary)], "it {fault}");
        proxy.restore();
        assert_eq!(load(&source, &["1"]).await, loaded, "one that {fault} is left alone");
    }
}

async fn a_replica_of_something_else_takes_no_load(pair: &Pair, stranger: SqlServer) {
    let other_database = pair.replica.url().replace("/shop", "/other");
    let origin = with_replicas(pair.primary.url(), &[other_database]);
    assert_fails(origin.check_replica(0).await, "it has the database other");
    assert_eq!(load(&pair.source(&origin), &["1"]).await, [from(&pair.primary)]);

    // These PostgreSQL servers are copies of one, so only their positions tell them apart.
    pair.primary.execute(
        "CREATE TABLE padding AS SELECT repeat('x', 9) AS x FROM information_schema.columns",
    );
    let stranger = stranger.database_named("shop");
    stranger.execute("CREATE TABLE t (k int PRIMARY KEY, v int); INSERT INTO t VALUES (1, 0)");
    let origin = with_replicas(stranger.url(), &[pair.replica.url()]);
    assert_fails(origin.check_replica(0).await, "replicates another server");
    assert_eq!(load(&pair.source(&origin), &["1"]).await, [from(&stranger)]);
}

// Each of these has two servers to start, so one test takes a pair through its whole life.

#[tokio::test(flavor = "multi_thread")]
async fn no_postgres_replica_fails_a_load_or_has_an_old_row_kept() {
    let pair = Pair::postgres();
    a_replica_that_fails_costs_no_load(&pair).await;
    a_replica_of_something_else_takes_no_load(&pair, Postgres::start()).await;
    a_replica_as_url_is_not_cached_until_it_is_promoted(&pair).await;

    // The promoted one is now on a new timeline, and the old primary's other standby is not.
    let left_behind = Postgres::replica_of(pair.primary.port()).copy_of(&pair.primary);
    let origin = with_replicas(pair.replica.url(), &[left_behind.url()]);
    assert_fails(origin.check_replica(0).await, "is behind a failover");
    assert_eq!(load(&pair.source(&origin), &["1"]).await, [from(&pair.replica)]);
}

#[tokio::test(flavor = "multi_thread")]
async fn no_mariadb_replica_fails_a_load_or_has_an_old_row_kept() {
    let pair = Pair::mariadb();
    a_replica_that_fails_costs_no_load(&pair).await;
    a_replica_of_something_else_takes_no_load(&pair, MariaDb::start()).await;
    a_replica_as_url_is_not_cached_until_it_is_promoted(&pair).await;

    // The old primary is demoted under its open connections, one of a user with few rights.
    pair.primary.execute(&format!(
        "SET sql_log_bin = 0; CREATE USER reader IDENTIFIED BY '{PASSWORD}'; GRANT SELECT ON t TO reader"
    ));
    let urls = [pair.primary.url(), pair.primary.url().replace(USER, "reader")];
    let [owner, reader] = urls.map(|url| pair.source(&Origin::from_url(&url).unwrap()));
    assert!(is_absence_kept(&owner).await && is_absence_kept(&reader).await);
    pair.primary.execute("SET GLOBAL read_only = 1");
    assert!(!is_absence_kept(&owner).await && !is_absence_kept(&reader).await);
    pair.primary.execute("SET GLOBAL read_only = 0");
    pair.primary.execute(&MariaDb::replication_from(pair.replica.port()));
    assert!(!is_absence_kept(&owner).await);
    assert_eq!(is_absence_kept(&reader).await, MariaDb::is_mysql());
}

#[test]
fn settings_that_cannot_work_are_refused() {
    let open = |url: &str, replica: &str, lagging| {
        let replicas = vec![replica.into()];
        Origin::open(&OriginSettings { url: url.into(), replicas, lagging, ..Default::default() })
    };
    assert_fails(open("postgres://app@one/shop", "mysql://app@two/shop", false), "same kind");
    assert_fails(open("postgres://app@one/shop", "postgres://app@two/shop", true), "`lagging`");
    assert_fails(open("sqlite://one.db", "sqlite://two.db", false), "only for PostgreSQL");
    assert_fails(open("http://one", "http://two", false), "only for PostgreSQL");
}
