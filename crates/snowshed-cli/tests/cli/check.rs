//! `snowshed check`, and the command line's own help.

use std::path::Path;

use testkit::{Folder, PASSWORD, Postgres, Redis, free_port};

use crate::binary::{Ran, Sqlite, run, snowshed};

fn check(config: &Path, more: &[&str]) -> Ran {
    run(snowshed(&["check", "--config"]).arg(config).args(more))
}

#[test]
fn a_good_config_shows_its_next_cutovers_and_leaves_no_trace_in_redis() {
    let (shop, redis) = (Sqlite::shop(), Redis::start());
    let config = shop.config(&format!(
        r#"filter = {{ keys = "SELECT id FROM products" }}
        cutover = {{ schedule = "0 0 * * *", timezone = "Asia/Shanghai", ready = "SELECT 1" }}
        [store]
        url = "{}""#,
        redis.url()
    ));
    let ran = check(&config, &[]);
    assert_eq!(ran.succeeds().matches("T00:00:00+08:00[Asia/Shanghai]").count(), 3, "{ran:?}");
    assert!(ran.stdout.contains("ok   store: Redis answers"));
    assert_eq!(redis.query::<u64>(&["DBSIZE"]).unwrap(), 0);
}

#[test]
fn every_part_that_fails_is_named_with_its_line() {
    let (shop, closed) = (Sqlite::shop(), free_port());
    let config = shop.config(&format!(
        r#"filter = {{ keys = "SELECT id FROM prodcts" }}
        changes = {{ query = "SELECT id, changed FROM products WHERE changed > :since" }}
        cutover = {{ schedule = "0 0 * * *", timezone = "UTC", ready = "SELECT 1 FROM loads" }}
        [cache.typo]
        origin = "shop"
        query = "SELECT id, prize FROM products WHERE id IN (:keys)"
        [origin.down]
        url = "postgres://app:{PASSWORD}@127.0.0.1:{closed}/shop"
        [store]
        url = "redis://:{PASSWORD}@127.0.0.1:{closed}"
        liveness = "200ms""#
    ));
    let ran = check(&config, &["--json"]);
    assert!(!format!("{:?}", ran.fails_with("6 checks failed")).contains(PASSWORD));
    let report = ran.json();
    let failed = report["checks"].as_array().unwrap().iter().filter(|check| check["ok"] == false);
    let expected = [
        ("store", 16),
        ("cache.product.filter", 7),
        ("cache.product.changes", 8),
        ("cache.product.cutover", 9),
        ("cache.typo", 10),
        ("origin.down", 13),
    ];
    for (check, (subject, line)) in failed.zip(expected) {
        assert_eq!(check["subject"], subject);
        assert!(check["detail"].as_str().unwrap().contains(&format!("line {line}:")), "{check}");
    }
}

#[test]
fn a_wrong_setting_fails_the_check() {
    let shop = Sqlite::shop();
    let ran = check(&shop.config("tll = \"1m\""), &["--json"]);
    assert_eq!(ran.fails_with("line 7").fails_with("`ttl`").json()["ok"], false);
}

#[test]
fn a_config_that_serve_would_refuse_fails_the_check() {
    let shop = Sqlite::shop();
    for (setting, why) in [
        (r#"cutover = { schedule = "* * * * *", timezone = "UTC", hold = "2m" }"#, "hold"),
        (r#"filter = { keys = "SELECT id FROM products", rebuild = "500ms" }"#, "rebuild"),
    ] {
        check(&shop.config(setting), &[]).fails_with("cache.product").fails_with(why);
    }
}

#[test]
fn every_command_has_help_and_completions() {
    let scripts = ["bash", "zsh", "fish"].map(|shell| run(&mut snowshed(&["completions", shell])));
    for command in ["init", "check", "warm", "invalidate", "cutover", "status"] {
        let help = run(snowshed(&[command, "--help"]).env("DATABASE_URL", PASSWORD));
        assert!(help.succeeds().contains("--json") && !help.stdout.contains(PASSWORD));
        assert!(scripts.iter().all(|script| script.succeeds().contains(command)));
    }
}

#[test]
fn a_replica_passes_in_replicas_and_fails_as_url_unless_lagging_is_set() {
    let (primary, folder) = (Postgres::start().database(), Folder::new());
    primary.execute("CREATE TABLE t (id int)");
    let replica = Postgres::replica_of(primary.port()).copy_of(&primary);
    let with = |origin: String| {
        let cache = "[cache.t]\norigin = 'db'\nquery = 'SELECT id FROM t WHERE id = :key'";
        check(&folder.write("snowshed.toml", format!("[origin.db]\n{origin}\n{cache}")), &[])
    };
    let (primary, replica) = (primary.url(), replica.url());
    with(format!("url = '{replica}'")).fails_with("is a replica");
    with(format!("url = '{replica}'\nlagging = true")).succeeds();
    let both = with(format!("url = '{primary}'\nreplicas = ['{replica}']"));
    assert!(both.succeeds().contains("ok   origin.db.replicas"), "{both:?}");
    let wrong = with(format!("url = '{primary}'\nreplicas = ['{primary}']"));
    assert!(!format!("{:?}", wrong.fails_with("it is not a replica")).contains(PASSWORD));
}
