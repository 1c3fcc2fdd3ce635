//! From `init --follow` to a write that shows with no `DEL`.

use std::path::Path;
use std::process::Command;

use testkit::{Folder, MariaDb, PASSWORD, PgBouncer, Postgres, Process, Signal, USER, eventually};

use crate::binary::{Node, Ran, run, snowshed};

const PRODUCTS: &str =
    "CREATE TABLE products (id int PRIMARY KEY, price int); INSERT INTO products VALUES (1, 10)";

fn with_config(command: &str, config: &Path, url: &str) -> Ran {
    run(snowshed(&[command, "--config"]).arg(config).env("DATABASE_URL", url))
}

/// Until then, reads and syncs are right too, but only by `max_lag`.
fn wait_until_following(node: &Node) {
    let status = || run(&mut node.command(&["status", "--json"])).json();
    eventually("it follows", || status()["following"][0]["behind"] == false);
}

#[test]
fn check_and_serve_say_what_to_run_and_after_it_writes_show_by_themselves() {
    let (server, folder) = (Postgres::start(), Folder::new());
    let database = server.database();
    let url = database.url();
    database.execute(&format!("{PRODUCTS}; ALTER SYSTEM SET wal_level = replica"));
    server.restart();
    let init = run(snowshed(&["init", "--follow"]).env("DATABASE_URL", &url));
    assert!(init.stderr.contains("snowshed setup"), "{init:?}");
    let config = folder.write("snowshed.toml", init.succeeds());

    let needed = "ALTER PUBLICATION snowshed ADD TABLE ONLY public.products;";
    let check = with_config("check", &config, &url);
    check.fails_with("`wal_level` is not `logical`").fails_with("public.products is not published");
    assert!(check.stdout.contains(needed), "{check:?}");
    let node = Node::serve(&config, &[("DATABASE_URL", &url)]);
    node.process.wait_for_output(needed);
    assert!(!node.process.output().contains(PASSWORD));

    let setup = with_config("setup", &config, &url);
    assert_eq!(database.value("SELECT count(*) FROM pg_publication"), "0");
    database.execute(&setup.succeeds().repeat(2));
    with_config("check", &config, &url).fails_with("Restart PostgreSQL");
    server.restart();
    assert!(with_config("check", &config, &url).succeeds().contains("cache.products.follow"));

    writes_show_by_themselves(&node, |sql| database.execute(sql));

    database.execute("TRUNCATE products");
    run(&mut node.command(&["sync", "db"])).succeeds();
    assert_eq!(node.get("products:1"), "");
    assert!(run(&mut node.command(&["status"])).succeeds().contains("truncate 1"));
    run(&mut node.command(&["sync", "other"])).fails_with("other");
}

/// Takes `products(id, price)` with the row `(1, 10)`, under the config that `init --follow` wrote.
fn writes_show_by_themselves(node: &Node, write: impl Fn(&str)) {
    wait_until_following(node);
    let status = || run(&mut node.command(&["status", "--json"])).json();
    eventually("the filter is on", || status()["caches"][0]["filter"]["active"] == true);
    assert_eq!([node.get("products:1"), node.get("products:2")], [r#"{"id":1,"price":10}"#, ""]);
    write("UPDATE products SET price = 11; INSERT INTO products VALUES (2, 20)");
    run(&mut node.command(&["sync"])).succeeds();
    let rows = [node.get("products:1"), node.get("products:2")];
    assert_eq!(rows, [r#"{"id":1,"price":11}"#, r#"{"id":2,"price":20}"#]);
}

#[test]
fn on_mariadb_setup_gives_the_rights_and_the_settings_that_check_asks_for() {
    let (database, folder) = (MariaDb::start().database(), Folder::new());
    database.execute(&format!(
        "{PRODUCTS}; SET GLOBAL binlog_format = MIXED;
         CREATE USER reader IDENTIFIED BY '{PASSWORD}'; GRANT SELECT ON * TO reader"
    ));
    let url = database.url().replace(USER, "reader");
    let init = run(snowshed(&["init", "--follow"]).env("DATABASE_URL", &url));
    let config = folder.write("snowshed.toml", init.succeeds());
    let check = with_config("check", &config, &url);
    check.fails_with("binlog_format = 'ROW'").fails_with("GRANT REPLICATION SLAVE");
    let node = Node::serve(&config, &[("DATABASE_URL", &url)]);
    node.process.wait_for_output("binlog_format = 'ROW'");

    database.execute(&with_config("setup", &config, &url).succeeds().repeat(2));
    assert!(with_config("check", &config, &url).succeeds().contains("cache.products.follow"));
    writes_show_by_themselves(&node, |sql| database.execute(sql));
    assert!(!node.process.output().contains(PASSWORD));
}

#[test]
fn sqlite_is_followed_with_no_setup() {
    let folder = Folder::new();
    let file = folder.path().join("shop.db");
    let write = |sql: &str| {
        _ = run(Command::new("sqlite3").arg(&file).args([".timeout 5000", sql])).succeeds()
    };
    write(PRODUCTS);
    let url = format!("sqlite://{}", file.display());
    let init = run(snowshed(&["init", "--follow"]).env("DATABASE_URL", &url));
    let config = folder.write("snowshed.toml", init.succeeds());
    write(&format!("\n{}", with_config("setup", &config, &url).succeeds()));
    with_config("check", &config, &url).succeeds();
    writes_show_by_themselves(&Node::serve(&config, &[("DATABASE_URL", &url)]), write);
}

#[test]
fn the_demo_shows_the_write_that_its_banner_suggests() {
    let demo =
        Process::spawn(&mut snowshed(&["serve", "--demo", "--resp-port", "0", "--http-port", "0"]));
    demo.wait_for_output("Ctrl-C");
    let banner = demo.stdout();
    let try_line = |part: &str| {
        let line = banner.lines().find(|line| line.contains(part)).unwrap();
        run(Command::new("sh").args(["-c", line])).succeeds().to_owned()
    };
    assert!(!try_line("GET product:42").contains(r#""price":1.0,"#));
    try_line("sqlite3 ");
    assert_eq!(try_line("SHED.SYNC").trim(), "OK");
    assert!(try_line("GET product:42").contains(r#""price":1.0,"#));
    demo.signal(Signal::TERM);
    demo.wait();
}

#[test]
fn behind_a_pooler_the_log_is_read_at_a_direct_url_of_the_same_database() {
    let (database, another) = (Postgres::shared().database(), Postgres::shared().database());
    let (pooler, folder) = (PgBouncer::start(&database), Folder::new());
    database.execute(
        "CREATE TABLE t (id int PRIMARY KEY, a int, b int); INSERT INTO t VALUES (1, 1, 1);
         CREATE TABLE stock AS SELECT 1 AS id, 1 AS n; CREATE TABLE aside AS SELECT 1 AS id, 1 AS n;
         CREATE FUNCTION stock_of(int) RETURNS int STABLE LANGUAGE plpgsql
            AS 'BEGIN RETURN (SELECT n FROM stock WHERE id = $1); END'",
    );
    let config = |follow: &str, reads: &str| {
        let cache = |name, query, more| {
            format!("[cache.{name}]\norigin = 'db'\nkey.type = 'int'\nquery = '{query}'\n{more}\n")
        };
        let text = [
            format!("[origin.db]\nurl = '{}'\nfollow = {follow}\nmax_lag = '1h'\n", pooler.url()),
            cache("a", "SELECT a FROM t WHERE id = :key", ""),
            cache("b", "SELECT b FROM t WHERE id = :key", ""),
            cache("stock", "SELECT stock_of(id) AS n FROM t WHERE id = :key", reads),
            cache("aside", "SELECT n FROM aside WHERE id = :key", "follow = false"),
        ];
        folder.write("snowshed.toml", text.concat())
    };
    let (direct, reads) = (format!("'{}'", database.url()), "reads = ['stock']");
    with_config("check", &config("true", reads), "").fails_with("leads to a pooler");
    with_config("check", &config(&format!("'{}'", another.url()), reads), "")
        .fails_with("the same server");
    with_config("check", &config(&direct, ""), "").fails_with("`reads`");
    let config = config(&direct, reads);
    database.execute(with_config("setup", &config, "").succeeds());

    let node = Node::serve(&config, &[]);
    let after = |sql: &str, keys: &[&str]| {
        database.execute(sql);
        wait_until_following(&node);
        run(&mut node.command(&["sync"])).succeeds();
        keys.iter().map(|key| node.get(key)).collect::<String>()
    };
    let all = ["a:1", "stock:1", "aside:1"];
    assert_eq!(after("SELECT", &all), r#"{"a":1}{"n":1}{"n":1}"#);
    let writes = "UPDATE t SET a = 2; UPDATE stock SET n = 2; UPDATE aside SET n = 2";
    assert_eq!(after(writes, &all), r#"{"a":2}{"n":2}{"n":1}"#);

    // A migration breaks one cache for a while. The others are still followed, and then so is that one.
    assert_eq!(after("ALTER TABLE t DROP b", &["a:1"]), r#"{"a":2}"#);
    assert_eq!(after("UPDATE t SET a = 3", &["a:1"]), r#"{"a":3}"#);
    assert_eq!(after("ALTER TABLE t ADD b int DEFAULT 4", &["b:1"]), r#"{"b":4}"#);
    assert_eq!(after("UPDATE t SET b = 5", &["b:1"]), r#"{"b":5}"#);
}

#[test]
fn sync_needs_the_permission_to_invalidate() {
    let (database, folder) = (Postgres::shared().database(), Folder::new());
    database
        .execute("CREATE TABLE t (id int PRIMARY KEY); CREATE PUBLICATION snowshed FOR TABLE t");
    let config = format!(
        "origin.shop = {{ url = '{}', follow = true }}
        cache.t = {{ origin = 'shop', key.type = 'int', query = 'SELECT id FROM t WHERE id = :key' }}
        caller.reader.token = 'reader-token-0123456789'
        caller.writer = {{ token = 'writer-token-0123456789', can = ['invalidate'] }}",
        database.url()
    );
    let config = folder.write("snowshed.toml", config);
    let node = Node::serve(&config, &[]);
    let resp = |token: &str, command: &str| {
        let mut cli = Command::new("redis-cli");
        cli.args(["-p", &node.resp.to_string(), "-a", &format!("{token}-token-0123456789")]);
        run(cli.args(command.split(' '))).stdout.trim().to_owned()
    };
    assert!(resp("reader", "SHED.SYNC").starts_with("NOPERM"));
    run(&mut node.command(&["sync", "--token", "reader-token-0123456789"])).fails_with("403");
    assert!(resp("writer", "SHED.SYNC shop more").contains("wrong number of arguments"));
    assert_eq!(resp("writer", "SHED.SYNC shop"), "OK");
}

#[test]
fn settings_that_cannot_be_followed_are_refused() {
    let folder = Folder::new();
    let postgres = "url = 'postgres://app@127.0.0.1:1/shop'";
    let query = "query = 'SELECT 1 FROM t WHERE id = :key'";
    for (origin, cache, why) in [
        (
            "url = 'http://127.0.0.1:1'\nfollow = true".into(),
            "path = '/{key}'".into(),
            "only an SQL origin",
        ),
        (format!("{postgres}\nfollow = 'yes'"), query.to_owned(), "expected true, false, or a URL"),
        (
            format!("{postgres}\nfollow = 'mysql://app@127.0.0.1:1/shop'"),
            query.into(),
            "origin's own",
        ),
        (format!("{postgres}\nfollow = true\nlagging = true"), query.into(), "lagging"),
        (format!("{postgres}\nfollow = true\nmax_lag = '1ms'"), query.into(), "at least"),
        (format!("{postgres}\nmax_lag = '1s'"), query.into(), "needs `follow`"),
        (postgres.into(), format!("{query}\nfollow = true"), "on its origin"),
    ] {
        let config = format!("[origin.db]\n{origin}\n[cache.t]\norigin = 'db'\n{cache}");
        with_config("setup", &folder.write("snowshed.toml", config), "").fails_with(why);
    }
}
