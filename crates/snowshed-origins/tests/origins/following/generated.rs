//! Seeded schemas, queries and writes, under readers. After each `sync`, every key on every node must
//! have the database's own answer. `SNOWSHED_TEST_SEEDS` asks for more seeds.

use std::time::Duration;

use futures_util::future::join_all;
use snowshed::{Loaded, Loader};
use snowshed_origins::{Kind, Origin, Source};
use testkit::{Folder, MariaDb, Postgres, Proxy, Redis, SqlServer, eventually_async};
use tokio::time::sleep;

use super::fleet::{CacheSettings, Fleet};
use super::queries::{Key, Queries, TABLES};
use super::schema::{ALL_TABLES, Schema};
use crate::fixture::{Db, bytewise_in_mysql, call};

const VIEWS: [&str; 2] = ["v0", "v1"];
/// Caches of several shapes, beside those of one.
const COMPOSED: usize = 4;
const ROUNDS: usize = 15;

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn every_key_has_the_database_s_own_answer_after_sync_on_postgres() {
    let server = Postgres::start();
    let database = server.database();
    // Only a session that asks for it waits for this standby, which never comes.
    database.execute("ALTER SYSTEM SET synchronous_standby_names = 'nobody'");
    database.execute("SELECT pg_reload_conf()");
    let texts = ["text COLLATE caseless", "citext", "varchar(9)", "char(3)"];
    let types = "CREATE EXTENSION citext; CREATE COLLATION caseless \
        (provider = icu, locale = 'und-u-ks-level2', deterministic = false)";
    run_on(&server, types, &texts, "text").await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn every_key_has_the_database_s_own_answer_after_sync_on_mariadb() {
    let server = MariaDb::start();
    server.database().execute(&format!(
        "{}; SET GLOBAL {}_timeout = 600000",
        Db::mariadb_or_mysql(
            "SET GLOBAL rpl_semi_sync_master_wait_point = AFTER_SYNC",
            "INSTALL PLUGIN rpl_semi_sync_source SONAME 'semisync_source.so'",
        ),
        semi_sync()
    ));
    let exact = bytewise_in_mysql();
    run_on(&server, "", &["varchar(9)", "char(3)", exact], exact).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn every_key_has_the_database_s_own_answer_after_sync_on_sqlite() {
    for seed in seeds() {
        let folder = Folder::new();
        let url = format!("sqlite://{}/test.db", folder.path().display());
        let (origin, mut schema) =
            (Origin::from_url(&url).unwrap(), Schema::new(seed, Kind::Sqlite));
        let tables = schema.create_tables("text COLLATE NOCASE", "text");
        let journal = ["wal", "delete"][seed as usize % 2];
        origin.execute(&format!("PRAGMA journal_mode = {journal}; {tables}")).await.unwrap();
        let queries = Queries::new(&mut schema.rng, &[]).plain_shapes(seed);
        let world = World::new(seed, origin, tables, &mut schema, queries, None).await;
        // Each write is a cutover, so a few show as much as many.
        let counts = world.run(schema, 6).await;
        assert!(counts.changed > 0, "{counts:?}");
    }
}

fn semi_sync() -> &'static str {
    Db::mariadb_or_mysql("rpl_semi_sync_master", "rpl_semi_sync_source")
}

/// `SNOWSHED_TEST_SEEDS` is a number of seeds, or a range such as `7..8`.
fn seeds() -> std::ops::Range<u64> {
    let asked = std::env::var("SNOWSHED_TEST_SEEDS").unwrap_or("1".into());
    let (first, end) = asked.split_once("..").unwrap_or(("0", &asked));
    first.parse().unwrap()..end.parse().unwrap()
}

/// `types` creates the types of text. The seeds take turns with those in `texts`.
async fn run_on(server: &SqlServer, types: &str, texts: &[&str], exact: &str) {
    for seed in seeds() {
        let database = server.database();
        let origin = Origin::from_url(&database.url()).unwrap();
        let mut schema = Schema::new(seed, origin.kind());
        let tables = schema.create_tables(texts[seed as usize % texts.len()], exact);
        database.execute(types);
        database.execute(&tables);
        let [pool, log] = [(); 2].map(|()| Proxy::to(server.port()));
        let urls = [&pool, &log].map(|it| database.url_through(it.port()) + "?sslmode=disable");
        let (links, queries) =
            (Links { pool, log, urls }, Queries::new(&mut schema.rng, &[]).plain_shapes(seed));
        let world = World::new(seed, origin, tables, &mut schema, queries, Some(links)).await;
        // Each database refuses only the few shapes that are in another's dialect.
        assert!(world.subjects.len() >= COMPOSED + 17, "{} caches", world.subjects.len());
        let counts = world.run(schema, ROUNDS).await;
        // Neither writes that change nothing nor a cutover for each would put the rules to any test.
        assert!(counts.changed > 100 && counts.loaded < counts.compared * 3 / 4, "{counts:?}");
    }
}

/// Of answers, after each `sync`.
#[derive(Debug, Default)]
struct Counts {
    compared: usize,
    changed: usize,
    loaded: usize,
}

struct World {
    seed: u64,
    origin: Origin,
    fleet: Fleet,
    links: Option<Links>,
    subjects: Vec<Subject>,
    /// What was run, for a failure's message.
    script: parking_lot::Mutex<Vec<String>>,
    _redis: Redis,
}

/// The nodes' ways to a server: for loads and queries back, and for the log.
struct Links {
    pool: Proxy,
    log: Proxy,
    urls: [String; 2],
}

/// A cache, as the test itself asks the database about it.
struct Subject {
    query: String,
    source: Source,
    keys: Vec<Vec<u8>>,
}

/// A key's rows, sorted.
type Answer = Vec<String>;

impl World {
    /// It has a cache for each of `queries` that the database takes, and some of its own.
    async fn new(
        seed: u64,
        origin: Origin,
        tables: String,
        schema: &mut Schema,
        mut queries: Vec<(Key, String)>,
        links: Option<Links>,
    ) -> Self {
        let mut script = vec![tables];
        for view in VIEWS {
            // SQLite takes any view, and refuses only to read it.
            let mut query = Queries::new(&mut schema.rng, &[]).view();
            while origin.rows(&query).await.is_err() {
                query = Queries::new(&mut schema.rng, &[]).view();
            }
            script.push(format!("CREATE VIEW {view} AS {query}"));
            origin.execute(script.last().unwrap()).await.unwrap();
        }

        let (mut caches, mut subjects, mut composed) = (Vec::new(), Vec::new(), 0);
        while composed < COMPOSED {
            let is_composed = queries.is_empty();
            let (key, query) =
                queries.pop().unwrap_or_else(|| Queries::new(&mut schema.rng, &VIEWS).cache());
            let (name, many) = (format!("c{}", caches.len()), key != Key::Unique);
            let cache =
                CacheSettings { name, key: key.rule(), query: query.clone(), many, filter: None };
            let Ok(source) = cache.source(&origin) else { continue };
            let subject = Subject { query, source, keys: key.all() };
            // Several shapes that have no rows now seldom get any.
            if subject.answers().await.is_ok_and(|it| !is_composed || !it.concat().is_empty()) {
                caches.push(cache);
                subjects.push(subject);
                composed += usize::from(is_composed);
            }
        }
        let redis = Redis::start();
        let fleet = match &links {
            Some(Links { urls: [pool, log], .. }) => {
                Fleet::start(&redis, pool, Some(log), &caches).await
            }
            None => Fleet::start(&redis, &origin.to_string(), None, &caches).await,
        };
        Self { seed, origin, fleet, links, subjects, script: script.into(), _redis: redis }
    }

    async fn run(self, mut schema: Schema, rounds: usize) -> Counts {
        let (mut before, mut counts) = (self.compare().await, Counts::default());
        for round in 0..rounds {
            let mut readers = schema.rng.fork();
            let write_and_sync = async {
                self.write(&mut schema, round).await;
                self.fleet.sync(round % 2).await;
            };
            tokio::select! {
                () = write_and_sync => {}
                () = self.keep_reading(&mut readers) => {}
            }
            self.fleet.take_loaded();
            let after = self.compare().await;
            counts.compared += after.len();
            counts.changed += before.iter().zip(&after).filter(|(old, new)| old != new).count();
            counts.loaded += self.fleet.take_loaded().len();
            before = after;
        }
        println!("seed {}: {counts:?} {:?}", self.seed, self.fleet.cutovers());
        self.fleet.close().await;
        counts
    }

    /// A round mostly writes to one table, so that another's cutover doesn't hide a missed key.
    async fn write(&self, schema: &mut Schema, round: usize) {
        let table = ALL_TABLES[round % ALL_TABLES.len()];
        match (round, &self.links) {
            (2, Some(_)) => {
                self.commit_slowly(&format!("UPDATE {table} SET v = 5 - v WHERE id < 4")).await;
            }
            (4, _) => drop(self.execute(&schema.transaction(table)).await),
            (5 | 11..=13, _) => {
                for _ in 0..10 {
                    if self.execute(&schema.ddl(round.saturating_sub(10))).await {
                        break;
                    }
                }
            }
            (8, Some(links)) => {
                self.unlink_early(schema, links, TABLES[self.seed as usize % TABLES.len()]).await;
            }
            (14, _) => {
                self.execute(&format!("BEGIN; {}; ROLLBACK", schema.write(table))).await;
                self.execute("UPDATE t1 SET id = id + 10").await;
            }
            _ => {
                self.execute(&schema.insert_any(table)).await;
                self.execute(&schema.write(table)).await;
            }
        }
    }

    /// Says whether the database took it.
    async fn execute(&self, sql: &str) -> bool {
        // A script takes a new connection.
        let is_done = match sql.contains(';') || self.origin.kind() == Kind::Sqlite {
            true => self.origin.execute(sql).await.is_ok(),
            false => self.origin.rows(sql).await.is_ok(),
        };
        self.script.lock().push(format!("{sql}{}", if is_done { "" } else { " /* refused */" }));
        is_done
    }

    /// Changes `table` and syncs. The other tables are emptied after the marker, but before the queries back can
    /// find their rows, and the log is late to tell of that. So only a further marker makes the sync true.
    async fn unlink_early(&self, schema: &mut Schema, links: &Links, table: &str) {
        let others = TABLES.into_iter().filter(|other| *other != table);
        links.pool.hold_requests();
        self.execute(&format!("UPDATE {table} SET v = 5 - v")).await;
        let synced = async {
            self.fleet.sync(0).await;
            join_all((0..self.subjects.len()).map(|cache| self.read(1, cache))).await
        };
        let unlink = async {
            let linked = self.answers().await;
            // Time for the marker to arrive. On a slow machine the race is missed, and the test still holds.
            sleep(Duration::from_millis(100)).await;
            links.log.hold_replies();
            self.execute(
                &others.clone().map(|it| format!("DELETE FROM {it};")).collect::<String>(),
            )
            .await;
            links.pool.release();
            let unlinked = self.answers().await;
            sleep(Duration::from_millis(300)).await;
            links.log.release();
            (linked, unlinked)
        };
        let (served, (linked, unlinked)) = tokio::join!(synced, unlink);
        for (cache, served) in served.iter().enumerate() {
            let Ok(served) = served else { continue };
            self.assert_among(cache, served, &[&linked[cache], &unlinked[cache]]);
        }
        for insert in others.flat_map(|other| schema.fill(other)).collect::<Vec<_>>() {
            self.execute(&insert).await;
        }
    }

    /// Reads every key while `write` is in the log, but waits for a replica and can't be seen.
    async fn commit_slowly(&self, write: &str) {
        const WAITERS: &str = "FROM pg_stat_activity WHERE wait_event = 'SyncRep'";
        let semi_sync = semi_sync();
        let [start, waiting, end] = match self.origin.kind() {
            Kind::Postgres => [
                "SET synchronous_commit = on".into(),
                format!("SELECT 'waiting', count(*) {WAITERS}"),
                format!("SELECT pg_cancel_backend(pid) {WAITERS}"),
            ],
            _ => [
                format!("SET GLOBAL {semi_sync}_enabled = ON"),
                format!("SHOW STATUS LIKE '{semi_sync}_wait_sessions'"),
                format!("SET GLOBAL {semi_sync}_enabled = OFF"),
            ],
        };
        self.script.lock().push(write.into());
        let (origin, script) = (self.origin.clone(), format!("{start}; {write}"));
        let writer = tokio::spawn(async move { drop(origin.execute(&script).await) });
        eventually_async("the commit waits or fails", async || {
            let waiters = self.origin.rows(&waiting).await.unwrap();
            writer.is_finished() || waiters[0][1].as_deref() == Some("1")
        })
        .await;
        // A follower that didn't wait would have invalidated its keys by then.
        sleep(Duration::from_millis(50)).await;
        join_all((0..self.subjects.len()).map(|cache| self.read(0, cache))).await;
        self.origin.rows(&end).await.unwrap();
        writer.await.unwrap();
    }

    /// A read may fail, as while a column is being renamed.
    async fn keep_reading(&self, rng: &mut fastrand::Rng) {
        loop {
            let _ = self.read(rng.usize(..2), rng.usize(..self.subjects.len())).await;
            sleep(Duration::from_millis(2)).await;
        }
    }

    async fn read(&self, node: usize, cache: usize) -> Result<Vec<Answer>, snowshed::Error> {
        let found =
            self.fleet.nodes[node].caches[cache].get_many(&self.subjects[cache].keys).await?;
        Ok(found.iter().map(|json| json.as_ref().map_or(Vec::new(), |json| sorted(json))).collect())
    }

    /// The database's own, for each cache and key.
    async fn answers(&self) -> Vec<Vec<Answer>> {
        let mut all = Vec::new();
        for subject in &self.subjects {
            let answers = subject.answers().await;
            all.push(answers.unwrap_or_else(|error| panic!("{error} in {}", subject.query)));
        }
        all
    }

    /// Returns every key's answer.
    async fn compare(&self) -> Vec<Answer> {
        let own = self.answers().await;
        for node in 0..2 {
            let check = async |(cache, own): (usize, &Vec<Answer>)| {
                // An earlier failure answers for a moment.
                eventually_async("the read succeeds", async || {
                    let served = self.read(node, cache).await;
                    served.map(|served| self.assert_among(cache, &served, &[own])).is_ok()
                })
                .await;
            };
            for some in own.iter().enumerate().collect::<Vec<_>>().chunks(4) {
                join_all(some.iter().copied().map(check)).await;
            }
        }
        own.concat()
    }

    /// Each key must have the answer that it has in one of `allowed`.
    fn assert_among(&self, cache: usize, served: &[Answer], allowed: &[&Vec<Answer>]) {
        let subject = &self.subjects[cache];
        for (at, key) in subject.keys.iter().enumerate() {
            let allowed: Vec<_> = allowed.iter().map(|answers| &answers[at]).collect();
            assert!(
                allowed.contains(&&served[at]),
                "seed {}, key `{}` of\n{}\nA node gave {:?}, and the database {allowed:?}, after\n{}",
                self.seed,
                key.escape_ascii(),
                subject.query,
                served[at],
                self.script.lock().join(";\n")
            );
        }
    }
}

impl Subject {
    async fn answers(&self) -> Result<Vec<Answer>, snowshed::BoxError> {
        fn answer(outcome: Loaded<Vec<u8>>) -> Result<Answer, snowshed::BoxError> {
            match outcome {
                Loaded::Tagged(inner, _) => answer(*inner),
                Loaded::Row(json) | Loaded::RowUntil(json, _) => Ok(sorted(&json)),
                Loaded::Absent | Loaded::AbsentUntil(_) => Ok(Vec::new()),
                Loaded::Failed(error) => Err(error),
            }
        }
        self.source.load(&self.keys, &call()).await?.into_iter().map(answer).collect()
    }
}

fn sorted(json: &[u8]) -> Answer {
    let rows: Vec<&serde_json::value::RawValue> = match json[0] {
        b'[' => serde_json::from_slice(json).unwrap(),
        _ => vec![serde_json::from_slice(json).unwrap()],
    };
    let mut rows: Vec<_> = rows.iter().map(|row| row.get().to_owned()).collect();
    rows.sort();
    rows
}
