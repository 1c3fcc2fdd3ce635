//! Seeded schemas, queries and writes, under readers. After each `sync`, every key on every node must
//! have the database's own answer. `SNOWSHED_TEST_SEEDS` asks for more seeds.

use std::time::Duration;

use futures_util::future::join_all;
use snowshed::{Loaded, Loader};
use snowshed_origins::{Kind, Origin, Source};
use testkit::{Database, MariaDb, Postgres, Redis, SqlServer, eventually_async};
use tokio::time::sleep;

use super::fleet::{CacheSettings, Fleet};
use super::schema::Schema;
use crate::fixture::{Db, bytewise_in_mysql, call};

const SEEDS: u64 = 1;
const VIEWS: usize = 2;
const CACHES: usize = 10;
const ROUNDS: usize = 30;

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn every_key_has_the_database_s_own_answer_after_sync_on_postgres() {
    let server = Postgres::start();
    let database = server.database();
    // Only a session that asks for it waits for this standby, which never comes.
    database.execute("ALTER SYSTEM SET synchronous_standby_names = 'nobody'");
    database.execute("SELECT pg_reload_conf()");
    run_seeds(&server).await;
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
    run_seeds(&server).await;
}

fn semi_sync() -> &'static str {
    Db::mariadb_or_mysql("rpl_semi_sync_master", "rpl_semi_sync_source")
}

async fn run_seeds(server: &SqlServer) {
    let seeds = std::env::var("SNOWSHED_TEST_SEEDS").map_or(SEEDS, |seeds| seeds.parse().unwrap());
    let redis = Redis::start();
    let mut counts = Counts::default();
    for seed in 0..seeds {
        let (world, schema) = World::new(seed, server.database(), &redis).await;
        world.run(schema, &mut counts).await;
        println!("seed {seed}: {counts:?} {:?}", world.fleet.cutovers());
        world.fleet.close().await;
    }
    // Neither writes that change nothing nor a cutover for each would put the rules to any test.
    assert!(counts.changed > 20 && counts.loaded < counts.compared * 3 / 4, "{counts:?}");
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
    subjects: Vec<Subject>,
    /// What was run, for a failure's message.
    script: parking_lot::Mutex<Vec<String>>,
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
    async fn new(seed: u64, database: Database, redis: &Redis) -> (Self, Schema) {
        let origin = Origin::from_url(&database.url()).unwrap();
        let is_postgres = origin.kind() == Kind::Postgres;
        let mut schema = Schema::new(seed, is_postgres);
        let mut script = match is_postgres {
            true => vec![
                "CREATE EXTENSION citext; CREATE COLLATION caseless \
                 (provider = icu, locale = 'und-u-ks-level2', deterministic = false)"
                    .into(),
                schema.create_tables(&["citext", "text COLLATE caseless", "varchar(9)", "char(3)"]),
            ],
            false => vec![schema.create_tables(&["varchar(9)", "char(3)", bytewise_in_mysql()])],
        };
        database.execute(&script.join(";"));
        for view in 0..VIEWS {
            let mut made = || format!("CREATE VIEW v{view} AS {}", schema.queries().view());
            let mut create = made();
            while origin.rows(&create).await.is_err() {
                create = made();
            }
            script.push(create);
            schema.add_relation(format!("v{view}"));
        }

        let (mut caches, mut subjects) = (Vec::new(), Vec::new());
        while caches.len() < CACHES {
            let (key, query) = schema.queries().cache();
            let name = format!("c{seed}_{}", caches.len());
            let cache = CacheSettings { name, key: key.rule(), query: query.clone(), filter: None };
            let Ok(source) = cache.source(&origin) else { continue };
            let subject = Subject { query, source, keys: key.all() };
            // One that has no rows now seldom gets any.
            if subject.answers().await.is_ok_and(|answers| !answers.concat().is_empty()) {
                caches.push(cache);
                subjects.push(subject);
            }
        }
        let fleet = Fleet::start(redis, &database, &caches).await;
        (Self { seed, origin, fleet, subjects, script: script.into() }, schema)
    }

    async fn run(&self, mut schema: Schema, counts: &mut Counts) {
        let mut before = self.compare().await;
        for round in 0..ROUNDS {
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
    }

    async fn write(&self, schema: &mut Schema, round: usize) {
        let note = |sql: String| {
            self.script.lock().push(sql.clone());
            sql
        };
        match round % 10 {
            2 | 7 => self.commit_slowly(&note(schema.write())).await,
            4 => drop(self.origin.execute(&note(schema.transaction())).await),
            9 => drop(self.origin.execute(&note(schema.ddl())).await),
            _ => {
                let writes: Vec<_> = (0..=round % 3).map(|_| note(schema.write())).collect();
                for write in &writes {
                    let _ = self.origin.rows(write).await;
                }
            }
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
        let (origin, script) = (self.origin.clone(), format!("{start}; {write}"));
        let writer = tokio::spawn(async move { drop(origin.execute(&script).await) });
        eventually_async("the commit waits or fails", async || {
            let waiters = self.origin.rows(&waiting).await.unwrap();
            writer.is_finished() || waiters[0][1].as_deref() == Some("1")
        })
        .await;
        // A follower that didn't wait would have invalidated its keys by then.
        sleep(Duration::from_millis(50)).await;
        join_all((0..CACHES).map(|cache| self.read(0, cache))).await;
        self.origin.rows(&end).await.unwrap();
        writer.await.unwrap();
    }

    /// A read may fail, as while a column is being renamed.
    async fn keep_reading(&self, rng: &mut fastrand::Rng) {
        loop {
            let _ = self.read(rng.usize(..2), rng.usize(..CACHES)).await;
            sleep(Duration::from_millis(1)).await;
        }
    }

    async fn read(&self, node: usize, cache: usize) -> Result<Vec<Answer>, snowshed::Error> {
        let found =
            self.fleet.nodes[node].caches[cache].get_many(&self.subjects[cache].keys).await?;
        Ok(found.iter().map(|json| json.as_ref().map_or(Vec::new(), |json| sorted(json))).collect())
    }

    /// Returns every key's answer.
    async fn compare(&self) -> Vec<Answer> {
        let mut all = Vec::new();
        for (cache, subject) in self.subjects.iter().enumerate() {
            let mut served = Vec::new();
            for node in 0..2 {
                // An earlier failure answers for a moment.
                eventually_async("the read succeeds", async || {
                    self.read(node, cache).await.map(|answers| served.push(answers)).is_ok()
                })
                .await;
            }
            let own = subject.answers().await.unwrap();
            for (at, key) in subject.keys.iter().enumerate() {
                assert!(
                    served.iter().all(|answers| answers[at] == own[at]),
                    "seed {}, key `{}` of\n{}\nThe nodes gave {:?} and {:?}, and the database {:?}, after\n{}",
                    self.seed,
                    key.escape_ascii(),
                    subject.query,
                    served[0][at],
                    served[1][at],
                    own[at],
                    self.script.lock().join(";\n")
                );
            }
            all.extend(own);
        }
        all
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
    let rows: Vec<&serde_json::value::RawValue> = serde_json::from_slice(json).unwrap();
    let mut rows: Vec<_> = rows.iter().map(|row| row.get().to_owned()).collect();
    rows.sort();
    rows
}
