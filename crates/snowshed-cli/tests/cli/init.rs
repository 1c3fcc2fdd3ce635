//! `snowshed init URL > snowshed.toml && snowshed serve --config snowshed.toml`.

use serde_json::{Value, json};
use testkit::{Folder, MariaDb, PASSWORD, Postgres, USER};

use crate::binary::{Node, Sqlite, run, snowshed};

const UUID: &str = "0a1b2c3d-0000-4000-8000-00000000000f";

const SCHEMA: &str = r#"
    CREATE TABLE users (email varchar(50), id bigint PRIMARY KEY, password_hash text, "apiKey" text);
    INSERT INTO users VALUES ('ann@example.com', 0, 'hidden', 'hidden'), ('bo@example.com', -7, '', '');
    CREATE TABLE tags (slug varchar(50) PRIMARY KEY, "order" int);
    INSERT INTO tags VALUES ('a:b/c d', 1);
    CREATE TABLE devices (id uuid PRIMARY KEY, n int);
    INSERT INTO devices VALUES ('0a1b2c3d-0000-4000-8000-00000000000f', 2);
    CREATE TABLE stock (n int, sku varchar(50), depot int, PRIMARY KEY (depot, sku));
    INSERT INTO stock VALUES (3, 'x:1', 9);
    CREATE TABLE "Order Lines/{v2}" ("Line No" int PRIMARY KEY, "it's ${HOME} :keys" int);
    INSERT INTO "Order Lines/{v2}" VALUES (1, 4);
    CREATE TABLE "a b" (id int PRIMARY KEY);
    CREATE TABLE a_b (id int PRIMARY KEY);
    INSERT INTO "a b" VALUES (5);
    INSERT INTO a_b VALUES (6);
    CREATE TABLE events (what text);
    CREATE TABLE logins (token varchar(50) PRIMARY KEY, who int);
    CREATE VIEW happenings AS SELECT what FROM events;
    CREATE TABLE api_keys (id int PRIMARY KEY, name text, value text, hmac_key text, iban text);
    INSERT INTO api_keys VALUES (1, 'ci', 'hidden', 'hidden', 'hidden');
"#;

/// Runs the two commands on a database that has [`SCHEMA`], and reads its rows.
fn serves_its_rows(url: &str, execute: impl Fn(&str)) -> Node {
    let env = [("DATABASE_URL", url)];
    let init = run(snowshed(&["init", url]).envs(env));
    assert!(!init.succeeds().contains(PASSWORD) && !init.stderr.contains(PASSWORD));
    for said in [
        "`password_hash`, `apiKey`",
        "`events`: it has no primary key",
        "`token`, looks like",
        "`happenings`: it is a view",
        "`value`, `hmac_key`, `iban`",
    ] {
        assert!(init.stderr.contains(said), "{}", init.stderr);
    }
    assert!(init.stdout.contains("\ntimezone = \""), "{}", init.stdout);
    let folder = Folder::new();
    let node = Node::serve(&folder.write("snowshed.toml", &init.stdout), &env);
    for (key, row) in [
        ("users:0", json!({"id": 0, "email": "ann@example.com"})),
        ("users:-07", json!({"id": -7, "email": "bo@example.com"})),
        ("tags:a:b/c d", json!({"slug": "a:b/c d", "order": 1})),
        (&format!("devices:{UUID}"), json!({"id": UUID, "n": 2})),
        ("stock:9:x:1", json!({"depot": 9, "sku": "x:1", "n": 3})),
        ("Order_Lines__v2_:1", json!({"Line No": 1, "it's ${HOME} :keys": 4})),
        ("a_b_2:5", json!({"id": 5})),
        ("api_keys:1", json!({"id": 1, "name": "ci"})),
        ("a_b:6", json!({"id": 6})),
    ] {
        let got = node.get(key);
        assert_eq!(serde_json::from_str::<Value>(&got).ok(), Some(row), "{key} gave {got:?}");
    }

    // Nobody invalidates. An absence is remembered, and no filter hides other new rows.
    assert_eq!(node.get("a_b:7"), "");
    execute("INSERT INTO a_b VALUES (7), (8)");
    assert_eq!([node.get("a_b:7"), node.get("a_b:8")], ["", r#"{"id":8}"#]);

    // The lines that the file says to switch on later are right too.
    let later = init.stdout.replace("# filter =", "filter =");
    let check = run(snowshed(&["check", "-c"]).arg(folder.write("later.toml", later)).envs(env));
    assert!(check.succeeds().contains("ok   cache.users.filter"), "{}", check.stdout);
    let ignores_accents = url.starts_with("mysql:");
    assert_eq!(check.stdout.contains("ok   cache.stock.filter"), !ignores_accents);
    assert_eq!(init.stdout.contains("# No filter: the column `sku` may ignore"), ignores_accents);
    node
}

#[test]
fn a_postgres_database_is_served() {
    let database = Postgres::shared().database();
    database.execute(SCHEMA);
    database.execute(
        r#"CREATE SCHEMA "Sales"; CREATE TABLE "Sales".users (id int PRIMARY KEY);
        INSERT INTO "Sales".users VALUES (8)"#,
    );
    let node = serves_its_rows(&database.url(), |sql| database.execute(sql));
    assert_eq!(node.get("Sales.users:8"), r#"{"id":8}"#);
}

#[test]
fn a_mariadb_database_is_served() {
    let database = MariaDb::shared().database();
    database.execute(&SCHEMA.replace('"', "`"));
    let node = serves_its_rows(&database.url(), |sql| database.execute(sql));
    assert_eq!(node.get("tags:A:B/C D"), r#"{"slug":"a:b/c d","order":1}"#);
}

#[test]
fn an_sqlite_file_is_served() {
    let database = Sqlite::new(SCHEMA);
    serves_its_rows(&database.url(), |sql| database.execute(sql));
}

#[test]
fn what_the_user_may_not_read_is_named() {
    for database in [Postgres::shared().database(), MariaDb::shared().database()] {
        let (url, name) = (database.url(), format!("reader_{}", database.name()));
        let login = if url.starts_with("mysql") { "IDENTIFIED BY" } else { "PASSWORD" };
        database.execute(&format!(
            "CREATE USER {name} {login} '{PASSWORD}';
             CREATE TABLE staff (id int PRIMARY KEY, name text, salary int);
             CREATE TABLE audit (id int PRIMARY KEY);
             GRANT SELECT (id, name), UPDATE (salary) ON staff TO {name};
             GRANT INSERT ON audit TO {name}"
        ));
        let init = run(&mut snowshed(&["init", &url.replace(USER, &name)]));
        assert!(init.succeeds().contains("[cache.staff]"));
        for said in ["Skipped `audit`: this user may not read it", "may not read: `salary`"] {
            assert!(init.stderr.contains(said), "{}", init.stderr);
        }
    }
}

#[test]
fn init_and_check_say_what_row_level_security_hides() {
    let database = Postgres::shared().database();
    let name = format!("reader_{}", database.name());
    database.execute(&format!(
        "CREATE USER {name} PASSWORD '{PASSWORD}';
         CREATE TABLE open (id int PRIMARY KEY);
         CREATE TABLE shut (id int PRIMARY KEY); ALTER TABLE shut ENABLE ROW LEVEL SECURITY;
         CREATE TABLE ajar (id int PRIMARY KEY); ALTER TABLE ajar ENABLE ROW LEVEL SECURITY;
         CREATE POLICY some_rows ON ajar USING (id > 5);
         GRANT SELECT ON open, shut, ajar TO {name}"
    ));
    let reader = database.url().replace(USER, &name);
    let said = ["row-level security hides every row of `shut`", "security applies to `ajar`"];
    let init = run(&mut snowshed(&["init", &reader]));
    assert!(!init.succeeds().contains("[cache.shut]") && init.stdout.contains("[cache.ajar]"));
    assert!(said.iter().all(|it| init.stderr.contains(it)), "{}", init.stderr);

    // Policies don't bind the tables' owner.
    let init = run(snowshed(&["init"]).env("DATABASE_URL", database.url()));
    assert!(!init.stderr.contains("row-level"), "{}", init.stderr);
    let folder = Folder::new();
    let config = folder.write("snowshed.toml", init.succeeds());
    let check = run(snowshed(&["check", "-c"]).arg(config).env("DATABASE_URL", &reader));
    check.fails_with(said[0]);
    assert!(check.stdout.contains(said[1]) && check.stdout.contains("ok   cache.open"));
    assert_eq!(check.stdout.matches("row-level").count(), 2, "{}", check.stdout);
}

#[test]
fn what_a_url_leaves_out_comes_from_the_variables_of_the_database_s_own_client() {
    let (postgres, mariadb) = (Postgres::shared().database(), MariaDb::shared().database());
    let port = postgres.port().to_string();
    let variables = [
        ("PGHOST", "127.0.0.1"),
        ("PGPORT", &port),
        ("PGUSER", USER),
        ("PGPASSWORD", PASSWORD),
        ("PGDATABASE", postgres.name()),
        ("MYSQL_PWD", PASSWORD),
    ];
    let bare = mariadb.url().replace(&format!(":{PASSWORD}"), "");
    for (database, url) in [(&postgres, "postgres://"), (&mariadb, &bare)] {
        database.execute("CREATE TABLE a (id int PRIMARY KEY); INSERT INTO a VALUES (1)");
        let init = run(snowshed(&["init", url]).envs(variables));
        assert!(!init.succeeds().contains(PASSWORD));
        let folder = Folder::new();
        let node = Node::serve(&folder.write("snowshed.toml", &init.stdout), &variables);
        assert_eq!(node.get("a:1"), r#"{"id":1}"#);
    }
}

#[test]
fn a_relative_sqlite_path_works_wherever_the_config_is_saved() {
    let (shop, elsewhere) = (Sqlite::shop(), Folder::new());
    let init = run(snowshed(&["init", "file:./shop.db"]).current_dir(shop.0.path()));
    let node = Node::serve(&elsewhere.write("snowshed.toml", init.succeeds()), &[]);
    assert_eq!(node.get("products:1"), r#"{"id":1,"price":1}"#);
}

#[test]
fn a_url_with_a_password_is_left_to_a_variable_that_names_no_other_database() {
    let database = Postgres::shared().database();
    database.execute("CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE b (id int PRIMARY KEY)");
    let url = database.url();
    for (env, variable, must_be_set) in [
        (("SHOP_DB", &*url), "SHOP_DB", false),
        (("UNRELATED", "1"), "DATABASE_URL", true),
        (("DATABASE_URL", "sqlite://other.db"), "SNOWSHED_DATABASE_URL", true),
    ] {
        let init = run(snowshed(&["init", &url, "--json", "--table", "b"]).envs([env]));
        assert!(!init.succeeds().contains(PASSWORD) && !init.stderr.contains(PASSWORD));
        let draft = init.json();
        assert!(draft["config"].as_str().unwrap().contains(&format!("url = \"${{{variable}}}\"")));
        assert_eq!(init.stderr.contains(&format!("export {variable}=")), must_be_set);
        assert_eq!((&draft["caches"][0]["name"], &draft["caches"][1]), (&json!("b"), &Value::Null));
    }
    let refused = run(&mut snowshed(&["init", &url.replace(PASSWORD, "not-the-one")]));
    assert!(!refused.fails_with("password").stderr.contains("not-the-one"));
}

#[test]
fn what_cannot_be_served_prints_no_config() {
    let database = Sqlite::new("CREATE TABLE events (what text)");
    let url = database.url();
    for (args, cause) in [
        (&["init", &url][..], "no readable table that can be a cache"),
        (&["init", &url, "--table", "evnts"], "evnts"),
        (&["init", &url.replace("shop.db", "missing.db")], "missing.db"),
        (&["init", "http://127.0.0.1"], "by hand"),
        (&["init", "shop.db"], "sqlite://"),
    ] {
        assert_eq!(run(&mut snowshed(args)).fails_with(cause).stdout, "");
    }
}
