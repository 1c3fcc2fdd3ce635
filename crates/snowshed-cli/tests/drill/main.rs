//! Short drills on real servers. Nothing here depends on the machine's speed.

use std::process::Command;

use serde_json::Value;
use testkit::{Cluster, Folder, MariaDb, PASSWORD, Postgres, Process, Redis, Signal};

const FOREIGN_TABLE: &str = "CREATE TABLE snowshed_drill_products (id INT); \
    INSERT INTO snowshed_drill_products VALUES (7)";
const FOREIGN_KEY: &str = "snowshed_drill:mine";
const POSTGRES_TABLES: &str = "SELECT tablename FROM pg_tables WHERE schemaname = 'public'";
const CAREFUL_USER: &str = "~snowshed_drill_* &* +@all -keys -flushall -flushdb -config";

/// A drill at 100 requests a second by default, in a folder that is also its temporary one.
struct Drill {
    process: Process,
    folder: Folder,
}

impl Drill {
    fn start(args: &[&str]) -> Self {
        let folder = Folder::new();
        let mut command = Command::new(env!("CARGO_BIN_EXE_snowshed"));
        command.arg("drill").args(args);
        if !args.contains(&"--rate") {
            command.args(["--rate", "100"]);
        }
        command.current_dir(folder.path()).env("TMPDIR", folder.path());
        Self { process: Process::spawn(&mut command), folder }
    }

    fn files(&self) -> Vec<String> {
        let entries = std::fs::read_dir(self.folder.path()).unwrap();
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
    }

    /// Waits for success, and returns the report.
    fn report(&self) -> String {
        assert!(self.process.wait().success());
        assert_eq!(self.files(), ["snowshed-drill.html"]);
        let report =
            std::fs::read_to_string(self.folder.path().join("snowshed-drill.html")).unwrap();
        assert!(!report.contains(PASSWORD) && !self.process.output().contains(PASSWORD));
        report
    }

    /// Waits for a failure that names `cause`.
    fn fails_with(&self, cause: &str) {
        assert_eq!(self.process.wait().code(), Some(1));
        let output = self.process.output();
        assert!(output.contains(cause) && !output.contains(PASSWORD), "{output}");
        assert_eq!(self.files(), [""; 0]);
    }
}

/// Plays every scene for a second, and checks what must hold however slowly it ran.
fn play_all(args: &[&str], nodes: u64) {
    let drill = Drill::start(&[&["--seconds", "1", "--json"], args].concat());
    assert_eq!(drill.report().matches("<section id=").count(), 6);
    let outcome: Value = serde_json::from_str(&drill.process.stdout()).unwrap();
    assert_eq!(outcome["nodes"], nodes);
    let scenes = outcome["scenes"].as_array().unwrap();
    assert_eq!(scenes.len(), 6);
    for contender in ["plain", "textbook", "snowshed"] {
        let mut answered = 0;
        for scene in scenes {
            let figure = |name: &str| scene[contender][name].as_u64().unwrap();
            let at = format!("{contender} in {}", scene["name"]);
            assert_eq!(figure("requests"), 100, "{at}");
            answered += 100 - figure("errors");
            assert!((1..=16).contains(&figure("peak_concurrency")), "{at}");
            assert!(figure("rows_in_advance") > 0, "{at}");
            let may_be_stale = match contender {
                "plain" => scene["name"] == "outside-write",
                "textbook" => scene["name"] == "outside-write" || scene["name"] == "midnight",
                _ => false,
            };
            if !may_be_stale {
                assert_eq!(figure("wrong"), 0, "{at}");
            }
        }
        assert!(answered > 0, "{contender}: {}", scenes[0][contender]["first_error"]);
    }
    assert!(scenes[2]["snowshed"]["rows"].as_u64().unwrap() > 10_000, "the scan is counted");
}

fn keys(redis: &Redis) -> Vec<String> {
    redis.query(&["KEYS", "*"]).unwrap()
}

#[test]
fn with_no_set_up_it_plays_every_scene_and_leaves_only_the_report() {
    play_all(&[], 1);
}

#[test]
fn a_name_picks_its_scenes_and_the_table_concedes_ties() {
    let drill = Drill::start(&["breakdown", "--seconds", "1"]);
    let concession = "Textbook remedy ties with snowshed on";
    assert!(drill.report().contains(concession));
    let table = drill.process.stdout();
    assert_eq!(table.matches("Breakdown: ").count(), 2);
    assert!(table.contains(concession) && !table.contains("Avalanche"), "{table}");
    assert!(!drill.process.stderr().contains('\x1b'), "progress is for terminals");
}

fn only_scene(args: &[&str]) -> Value {
    let drill = Drill::start(&[&["--json"], args].concat());
    drill.report();
    serde_json::from_str::<Value>(&drill.process.stdout()).unwrap()["scenes"][0].take()
}

#[test]
fn only_snowshed_sees_an_outside_write_and_a_publication_in_use_stays() {
    let database = Postgres::shared().database();
    database.execute("CREATE PUBLICATION snowshed");
    let scene = only_scene(&["staleness", "--seconds", "3", "--database", &database.url()]);
    let wrong =
        ["plain", "textbook", "snowshed"].map(|name| scene[name]["wrong"].as_u64().unwrap());
    assert!(wrong[0] > 0 && wrong[1] > 0 && wrong[2] == 0, "{wrong:?}");
    assert_eq!(database.value("SELECT count(*) FROM pg_publication"), "1");
}

#[test]
fn a_database_that_cannot_be_followed_loses_only_that_scene() {
    let database = Postgres::shared().database();
    database.execute("CREATE PUBLICATION snowshed WITH (publish = 'insert')");
    Drill::start(&["staleness", "--database", &database.url()]).fails_with("no publication");
    let drill = Drill::start(&["--seconds", "1", "--database", &database.url()]);
    let report = drill.report();
    assert!(report.contains("outside-write was left out"));
    assert_eq!(report.matches("<section id=").count(), 5);
}

#[test]
fn midnight_falls_within_the_load_however_long_the_set_up_takes() {
    let scene =
        only_scene(&["midnight", "--seconds", "1", "--query-cost", "100", "--rate", "1000"]);
    let second = |name: &str| scene[name].as_f64().unwrap();
    assert!(second("first_second") < -1.0, "the set-up is longer than the load");
    assert!((0.2..=0.5).contains(&second("event_second")), "{}", second("event_second"));
}

#[test]
fn on_redis_and_postgres_it_leaves_everything_as_it_was() {
    let (redis, database) = (Redis::with_acl(CAREFUL_USER), Postgres::shared().database());
    redis.command(&["SET", FOREIGN_KEY, "7"]);
    database.execute(FOREIGN_TABLE);

    play_all(&["--redis", &redis.url(), "--database", &database.url()], 3);

    assert_eq!(keys(&redis), [FOREIGN_KEY]);
    assert_eq!(database.query(POSTGRES_TABLES), [["snowshed_drill_products"]]);
    assert_eq!(database.value("SELECT count(*) FROM pg_publication"), "0");
    assert_eq!(database.value("SELECT id FROM snowshed_drill_products"), "7");
}

#[test]
fn on_a_cluster_and_mariadb_it_leaves_everything_as_it_was() {
    let (cluster, database) = (Cluster::start(), MariaDb::shared().database());
    cluster.primary_of(cluster.slot_of(FOREIGN_KEY)).command(&["SET", FOREIGN_KEY, "7"]);
    database.execute(FOREIGN_TABLE);

    play_all(&["--redis", &cluster.url(), "--database", &database.url(), "--nodes", "2"], 2);

    assert_eq!(cluster.primaries().into_iter().flat_map(keys).collect::<Vec<_>>(), [FOREIGN_KEY]);
    assert_eq!(database.query("SHOW TABLES"), [["snowshed_drill_products"]]);
    assert_eq!(database.value("SELECT id FROM snowshed_drill_products"), "7");
}

#[test]
fn ctrl_c_removes_its_tables_and_keys() {
    let (redis, database) = (Redis::start(), Postgres::shared().database());
    redis.command(&["SET", FOREIGN_KEY, "7"]);
    database.execute(FOREIGN_TABLE);
    let (redis_url, database_url) = (redis.url(), database.url());
    let drill = Drill::start(&[
        "avalanche",
        "--seconds",
        "60",
        "--redis",
        &redis_url,
        "--database",
        &database_url,
    ]);
    drill.process.wait_until("the caches are warm", || keys(&redis).len() > 150);
    assert_eq!(database.query(POSTGRES_TABLES).len(), 3);

    // People press it more than once.
    for _ in 0..20 {
        drill.process.signal(Signal::INT);
        std::thread::sleep(std::time::Duration::from_millis(10));
    }

    drill.fails_with("interrupted");
    assert_eq!(keys(&redis), [FOREIGN_KEY]);
    assert_eq!(database.query(POSTGRES_TABLES), [["snowshed_drill_products"]]);
}

#[test]
fn an_error_halfway_removes_its_tables_and_keys() {
    // snowshed may write its keys, and then the baselines may not.
    let redis = Redis::with_acl("~*:snowshed:* ~*:check &* +@all");
    let database = Postgres::shared().database();

    Drill::start(&["midnight", "--redis", &redis.url(), "--database", &database.url()])
        .fails_with("permissions");

    assert_eq!((keys(&redis).len(), database.query(POSTGRES_TABLES).len()), (0, 0));
}

#[test]
fn it_does_not_start_where_it_could_not_clean_up() {
    let redis = Redis::with_acl("~* &* +@all -scan");
    Drill::start(&["--redis", &redis.url()]).fails_with("scan");
    assert_eq!(keys(&redis).len(), 0);
}

#[test]
fn bad_arguments_are_named_without_their_passwords() {
    let address = format!("me:{PASSWORD}@127.0.0.1:{}", testkit::free_port());
    let url = |scheme| format!("{scheme}://{address}");
    Drill::start(&[&url("postgres")]).fails_with("NAME must be");
    Drill::start(&["--database", &url("postgres")]).fails_with("can't connect");
    Drill::start(&["--database", &url("http")]).fails_with("postgres:// or mysql://");
    Drill::start(&["--redis", &url("redis")]).fails_with("can't connect to Redis");
    Drill::start(&["--redis", &url("mysql")]).fails_with("must start with redis://");
    Drill::start(&["--report", "missing/report.html"]).fails_with("can't write missing/");
}
