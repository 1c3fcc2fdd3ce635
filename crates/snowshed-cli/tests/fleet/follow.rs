//! A fleet that follows PostgreSQL or MariaDB, through faults and restarts, while an application writes and reads.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, RwLock};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::Value;
use testkit::{Database, MariaDb, Postgres, Proxy, Redis, Signal, SqlServer, eventually};

use crate::client::Reply;
use crate::node::{Node, wait_until_whole};
use crate::while_repeating;

const MAX_LAG: Duration = Duration::from_secs(2);
/// How long each fault lasts.
const FAULT: Duration = Duration::from_secs(3);
const MAX_CONCURRENCY: u64 = 3;

/// Each load calls `seat`, which holds the first free one of some locks for a while, and gives its number. So
/// the database itself says how many loads run at once.
const POSTGRES_SEAT: &str =
    "CREATE FUNCTION seat(seconds float) RETURNS int AS $$ DECLARE seat int := 1; BEGIN
      WHILE NOT pg_try_advisory_lock(seat) LOOP seat := seat + 1; END LOOP;
      PERFORM pg_sleep(seconds); PERFORM pg_advisory_unlock(seat); RETURN seat;
    END $$ LANGUAGE plpgsql";
const MARIADB_SEAT: &str = "DELIMITER //
    CREATE FUNCTION seat(seconds float) RETURNS int BEGIN DECLARE seat int DEFAULT 1;
      WHILE NOT GET_LOCK(concat('seat', seat), 0) DO SET seat = seat + 1; END WHILE;
      DO SLEEP(seconds); DO RELEASE_LOCK(concat('seat', seat)); RETURN seat;
    END //";

#[derive(Clone, Copy, PartialEq)]
enum Make {
    Postgres,
    MariaDb,
}

struct Shop {
    make: Make,
    max_lag: Duration,
    server: SqlServer,
    /// The primary. Holding it keeps the application from writing.
    database: Mutex<Database>,
    redis: Redis,
    /// The origin's `url`.
    pool_link: Proxy,
    /// Each node's way to the log, and to Redis.
    log_links: [Proxy; 3],
    redis_links: [Proxy; 3],
    nodes: [Node; 3],
    /// When each price, from 1 up, had been committed.
    commits: Mutex<Vec<Instant>>,
    answers: AtomicU64,
    /// The port of a node that gets no reads, as from a load balancer while it restarts.
    drained: RwLock<Option<u16>>,
    cold_keys: AtomicU64,
    /// The most loads that the database has run at once.
    peak: AtomicU64,
}

/// One test, because the runs mostly wait, and so should overlap however few cores there are.
#[test]
fn no_read_is_older_than_max_lag_through_any_fault_and_following_resumes_unaided() {
    thread::scope(|scope| {
        for faults in [faults_of_the_leader, faults_of_links, faults_of_the_database] {
            scope.spawn(move || Shop::run(Make::Postgres, MAX_LAG, faults));
        }
        // What Redis and the leader do is the same for any database.
        scope.spawn(|| {
            Shop::run(Make::MariaDb, MAX_LAG, |shop| {
                cut_off_from_the_log(shop);
                faults_of_the_database(shop);
            })
        });
    });
}

fn faults_of_the_leader(shop: &Shop) {
    let leader = &shop.nodes[shop.leader()];
    shop.withstand("a killed leader", || leader.process().kill());
    leader.restart();

    let leader = &shop.nodes[shop.leader()];
    shop.withstand("a paused leader", || leader.process().pause());
    eventually("another node leads, and the server has dropped the paused one's slot", || {
        shop.slots().len() == 1 && shop.nodes.iter().any(|it| it.port != leader.port && leads(it))
    });
    leader.process().resume();
    shop.recover();
}

fn cut_off_from_the_log(shop: &Shop) {
    let leader = shop.leader();
    shop.withstand("a leader cut off from the log", || shop.log_links[leader].silence());
    shop.log_links[leader].release();
    shop.recover();
}

fn faults_of_links(shop: &Shop) {
    cut_off_from_the_log(shop);

    shop.withstand("FLUSHALL", || drop(shop.redis.command(&["FLUSHALL"])));
    shop.recover();

    // A detached node caches nothing, so its loads are not counted here. It keeps its share of the permits,
    // which the others take over too.
    let leader = shop.leader();
    shop.redis_links[leader].silence();
    thread::sleep(FAULT + MAX_LAG);
    shop.redis_links[leader].release();
    wait_until_whole(&shop.nodes);
    thread::sleep(Duration::from_secs(1));
    let peak = shop.peak.swap(0, Relaxed);
    assert!(peak <= MAX_CONCURRENCY + 1, "{peak} loads ran at once");
    shop.recover();
}

fn faults_of_the_database(shop: &Shop) {
    shop.withstand("a restart of the database", || {
        let _no_writes = shop.database.lock().unwrap();
        shop.server.restart();
    });
    shop.recover();

    let standby =
        shop.make.pick::<fn(_) -> _>(Postgres::replica_of, MariaDb::replica_of)(shop.server.port());
    {
        let mut database = shop.database.lock().unwrap();
        let (copy, price) = (standby.copy_of(&database), "SELECT price FROM items");
        eventually("the standby has every write", || {
            copy.try_query(price) == database.try_query(price)
        });
        shop.server.stop();
        *database = copy;
        database.execute(shop.make.pick("SELECT pg_promote()", "STOP REPLICA; RESET REPLICA ALL"));
        shop.log_links
            .iter()
            .chain([&shop.pool_link])
            .for_each(|link| link.redirect(standby.port()));
    }
    shop.withstand("a failover", || ());
    shop.recover();
}

#[test]
fn a_rolling_restart_causes_no_cutover_and_the_last_node_leaves_no_slot() {
    thread::scope(|scope| {
        for make in [Make::Postgres, Make::MariaDb] {
            scope.spawn(move || restart_each_leader(make));
        }
    });
}

fn restart_each_leader(make: Make) {
    // On a busy machine, a short `max_lag` would cause loads of its own.
    Shop::run(make, Duration::from_secs(60), |shop| {
        let loads = shop.quiet_loads();
        for _ in 0..3 {
            let leader = &shop.nodes[shop.leader()];
            // A node that is not ready loads for itself.
            *shop.drained.write().unwrap() = Some(leader.port);
            leader.process().signal(Signal::TERM);
            assert!(leader.process().wait().success());
            leader.restart();
            shop.recover();
            *shop.drained.write().unwrap() = None;
            // The first leader made one as it started, and has gone with its count.
            for node in &shop.nodes {
                assert_eq!(node.status()["following"][0]["cutovers"], serde_json::json!({}));
            }
        }
        assert_eq!(shop.quiet_loads(), loads);
    });
}

impl Make {
    fn pick<T>(self, postgres: T, mariadb: T) -> T {
        if self == Self::Postgres { postgres } else { mariadb }
    }
}

impl Shop {
    /// Runs `faults` under traffic. Each write must succeed, each answer be fresh enough, and the loads of cold
    /// keys, which ask for more than the origin's budget, stay within it.
    fn run(make: Make, max_lag: Duration, faults: impl FnOnce(&Self)) {
        let shop = Self::open(make, max_lag);
        shop.recover();
        let write: Box<dyn FnMut() + Send> = Box::new(|| _ = shop.write());
        let readers = shop.nodes.iter().map(|node| Box::new(|| shop.read(node)) as _);
        let crowd = [&shop.nodes; 2]
            .into_iter()
            .flatten()
            .map(|node| Box::new(|| shop.read_cold(node)) as _);
        while_repeating(Duration::from_millis(200), readers.chain(crowd).chain([write]), || {
            eventually("loads overlap", || shop.peak.load(Relaxed) > 1);
            faults(&shop);
        });
        for node in &shop.nodes {
            node.process().signal(Signal::TERM);
            node.process().wait();
        }
        eventually("no slot is left", || shop.slots().is_empty());
    }

    fn open(make: Make, max_lag: Duration) -> Self {
        let (server, redis) =
            (make.pick::<fn() -> _>(Postgres::start, MariaDb::start)(), Redis::start());
        let database = server.database();
        database.execute(
            "CREATE TABLE items (id int PRIMARY KEY, price int); INSERT INTO items VALUES (1, 0);
             CREATE TABLE quiet (id int PRIMARY KEY); INSERT INTO quiet VALUES (1);
             CREATE TABLE cold (id int PRIMARY KEY); INSERT INTO cold VALUES (0)",
        );
        database.execute(make.pick(POSTGRES_SEAT, MARIADB_SEAT));
        if make == Make::Postgres {
            database.execute("ALTER TABLE items REPLICA IDENTITY FULL; CREATE PUBLICATION snowshed FOR TABLE items, quiet, cold");
        }
        let pool_link = Proxy::to(server.port());
        let log_links = [(); 3].map(|()| Proxy::to(server.port()));
        let redis_links = [(); 3].map(|()| Proxy::to(redis.port()));
        let nodes = std::array::from_fn(|node| {
            let config = format!(
                "[origin.shop]
                 url = '{}'
                 follow = '{}'
                 max_lag = '{max_lag:?}'
                 max_concurrency = {MAX_CONCURRENCY}
                 [cache.item]
                 origin = 'shop'
                 key.type = 'int'
                 ttl = '1h'
                 query = 'SELECT price, seat(0.02) AS seat FROM items WHERE id = :key'
                 reads = []
                 [cache.quiet]
                 origin = 'shop'
                 key.type = 'int'
                 ttl = '1h'
                 query = 'SELECT id, id + 1 AS next, seat(0.02) AS seat FROM quiet WHERE id = :key'
                 reads = []
                 [cache.cold]
                 origin = 'shop'
                 key.type = 'int'
                 query = 'SELECT seat(0.3) AS seat FROM cold WHERE id < :key'
                 reads = []",
                database.url_through(pool_link.port()),
                database.url_through(log_links[node].port()),
            );
            Node::start(&redis.url_through(redis_links[node].port()), &config)
        });
        let (database, (commits, answers, cold_keys, peak)) = (database.into(), Default::default());
        Self {
            make,
            max_lag,
            server,
            database,
            redis,
            pool_link,
            log_links,
            redis_links,
            nodes,
            commits,
            answers,
            drained: RwLock::default(),
            cold_keys,
            peak,
        }
    }

    fn write(&self) -> u64 {
        let database = self.database.lock().unwrap();
        let price = database.value("UPDATE items SET price = price + 1; SELECT price FROM items");
        self.commits.lock().unwrap().push(Instant::now());
        price.parse().unwrap()
    }

    /// A node that is down, or that answers with an error, gives nothing old.
    fn read(&self, node: &Node) {
        let drained = self.drained.read().unwrap();
        if *drained == Some(node.port) {
            return;
        }
        let old_enough = |commit: &Instant| commit.elapsed() > self.max_lag;
        let due = self.commits.lock().unwrap().partition_point(old_enough) as u64;
        let Ok(mut client) = crate::client::Client::connect(node.port) else { return };
        if let Ok(answer @ (Reply::Text(_) | Reply::Nil)) = client.try_call("GET item:1") {
            let price = answer.number("price");
            assert!(price >= due, "read the price {price}, when {due} was older than max_lag");
        }
        for _ in 0..10 {
            if let Ok(Reply::Text(_)) = client.try_call("GET quiet:1") {
                self.answers.fetch_add(1, Relaxed);
            }
        }
    }

    fn read_cold(&self, node: &Node) {
        let Ok(mut client) = crate::client::Client::connect(node.port) else { return };
        let read = format!("GET cold:{}", self.cold_keys.fetch_add(1, Relaxed) + 1);
        if let Ok(answer @ Reply::Text(_)) = client.try_call(&read) {
            self.peak.fetch_max(answer.number("seat"), Relaxed);
        }
    }

    /// Lets a fault last beyond `max_lag`, while the cache goes on sparing the database.
    fn withstand(&self, fault: &str, strike: impl FnOnce()) {
        strike();
        let (started, loads, answers) =
            (Instant::now(), self.quiet_loads(), self.answers.load(Relaxed));
        thread::sleep(FAULT);
        eventually("reads are answered", || self.answers.load(Relaxed) > answers + 100);
        let (loads, time) = (self.quiet_loads() - loads, started.elapsed());
        println!(
            "{fault}: {loads} loads for {} reads in {time:.1?}",
            self.answers.load(Relaxed) - answers
        );
        assert!(loads <= 10 + 3 * time.as_secs(), "{fault}: {loads} loads in {time:?}");
    }

    /// Waits until following has resumed, and checks that it gives read-your-writes on every node.
    fn recover(&self) {
        wait_until_whole(&self.nodes);
        for node in &self.nodes {
            // A sync also succeeds while nobody follows, by waiting for `max_lag`.
            eventually("it follows", || node.status()["following"][0]["behind"] == false);
            let price = self.write();
            eventually("sync succeeds", || node.call("SHED.SYNC") == Reply::text("OK"));
            for node in &self.nodes {
                let mut answer = Reply::Nil;
                eventually("the node answers", || {
                    answer = node.call("MGET item:1 quiet:1");
                    !answer.is_error("")
                });
                assert!(answer.items()[0].number("price") >= price);
            }
        }
        eventually("there is one slot", || self.slots().len() == 1);
        let peak = self.peak.load(Relaxed);
        assert!(peak <= MAX_CONCURRENCY, "{peak} loads ran at once");
    }

    fn leader(&self) -> usize {
        self.recover();
        let mut leader = None;
        eventually("a node leads", || {
            leader = self.nodes.iter().position(leads);
            leader.is_some()
        });
        leader.unwrap()
    }

    /// MariaDB has none, so there these are the sessions that read its log.
    fn slots(&self) -> Vec<Vec<String>> {
        self.database.lock().unwrap().query(self.make.pick(
            "SELECT slot_name FROM pg_replication_slots",
            "SELECT ID FROM information_schema.PROCESSLIST WHERE COMMAND = 'Binlog Dump'",
        ))
    }

    fn quiet_loads(&self) -> u64 {
        let database = self.database.lock().unwrap();
        match self.make {
            Make::Postgres => database.usage("AS next").rows,
            Make::MariaDb => database.rows_read("quiet"),
        }
    }
}

fn leads(node: &Node) -> bool {
    node.status()["following"][0]["leading"] == Value::Bool(true)
}
