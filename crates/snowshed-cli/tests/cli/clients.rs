//! Real clients, unchanged. The scripts are in `clients/`, and `scripts/setup` installs what they need.

use std::process::Command;

use testkit::{Database, Folder, Postgres};

use crate::binary::{Node, run, run_on};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");
const TOKEN: &str = "cornice";

/// Product 13 has two rows, so its load fails.
const SCHEMA: &str = "
    CREATE TABLE products AS SELECT id, U&'Gr\\00f6\\00dfe ' || id AS name FROM generate_series(1, 1000) id;
    INSERT INTO products VALUES (13, 'Twin')";

const CONFIG: &str = r#"
    [origin.shop]
    url = "${DATABASE_URL}"
    timeout = "1m"
    queue_wait = "1m"
    [cache.product]
    origin = "shop"
    query = "SELECT id, name FROM products WHERE id IN (:keys)"
    key = { type = "int" }
    [cache.tag]
    origin = "shop"
    query = "SELECT tag FROM unnest(ARRAY['a', '0', '<img src=x onerror=alert(1)>']) tag WHERE tag IN (:keys)"
    [origin.app]
    url = "client://"
    timeout = "1m"
    [cache.page]
    origin = "app"
    [caller.app]
    token = "${TOKEN}"
    can = ["read", "invalidate", "admin", "fill"]"#;

struct Shop {
    node: Node,
    database: Database,
    folder: Folder,
}

impl Shop {
    fn open() -> Self {
        let (database, folder) = (Postgres::shared().database(), Folder::new());
        database.execute(SCHEMA);
        let env = [("DATABASE_URL", &*database.url()), ("TOKEN", TOKEN)];
        Self { node: Node::serve(&folder.write("snowshed.toml", CONFIG), &env), database, folder }
    }

    fn script(&self, program: &str, args: &[&str]) -> Command {
        let mut command = Command::new(program);
        command.args(args).current_dir(format!("{ROOT}/clients"));
        command.env("SNOWSHED_RESP", format!("redis://:{TOKEN}@127.0.0.1:{}", self.node.resp));
        command.env("SNOWSHED_URL", self.node.url()).env("SNOWSHED_TOKEN", TOKEN);
        command.env("SNOWSHED_BIN", env!("CARGO_BIN_EXE_snowshed"));
        command.env("DATABASE_URL", self.database.url()).env("NO_PROXY", "127.0.0.1");
        command
    }

    fn redis_tool(&self, program: &str, args: &[&str]) -> Command {
        let mut command = Command::new(program);
        command.args(["-p", &self.node.resp.to_string(), "-a", TOKEN]).args(args);
        command
    }
}

pub fn python_tool(name: &str) -> String {
    format!("{ROOT}/target/tools/python/bin/{name}")
}

#[test]
fn redis_cli() {
    let shop = Shop::open();
    let commands = "GET product:1\nMGET product:0 product:tea\nMULTI\nDEL product:1\nEXISTS product:1\n\
        EXEC\nSHED.CUTOVER product\n";
    for protocol in ["-2", "-3"] {
        let ran = run_on(&mut shop.redis_tool("redis-cli", &[protocol]), commands.as_bytes());
        let replies = "{\"id\":1,\"name\":\"Größe 1\"}\n\n\nOK\nQUEUED\nQUEUED\n1\n1\nOK\n";
        assert_eq!(ran.succeeds(), replies);
    }
    let deletes = "DEL product:1\r\n".repeat(1000);
    let ran = run_on(&mut shop.redis_tool("redis-cli", &["--pipe"]), deletes.as_bytes());
    assert!(ran.succeeds().contains("errors: 0, replies: 1000"), "{ran:?}");
}

#[test]
fn redis_benchmark() {
    let shop = Shop::open();
    for protocol in [&[][..], &["-3"]] {
        let mut command = shop.redis_tool("redis-benchmark", protocol);
        let ran = run(command.args("-n 4000 -c 8 -P 16 -r 10 GET product:__rand_int__".split(' ')));
        assert!(ran.succeeds().contains("requests completed") && ran.stderr.is_empty(), "{ran:?}");
    }
    let status = run(&mut shop.node.command(&["status", "--json", "--token", TOKEN])).json();
    let product = status["caches"].as_array().unwrap().iter().find(|it| it["name"] == "product");
    let reads = product.unwrap()["reads"].as_object().unwrap();
    assert!(reads.values().filter_map(|count| count.as_u64()).sum::<u64>() >= 8000, "{reads:?}");
    assert_eq!(reads["failed"], 0);
}

#[test]
fn redis_py_and_its_recipe() {
    let args = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/check_redis_py.py"];
    let shop = Shop::open();
    run(shop.script(&python_tool("python"), &args).env("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1"))
        .succeeds();
}

#[test]
fn ioredis_node_redis_and_their_recipes() {
    let shop = Shop::open();
    run(&mut shop.script("node", &["tests/node-clients.js"])).succeeds();
}

#[test]
fn the_node_package() {
    let mut node = Command::new("node");
    node.arg(format!("{ROOT}/clients/node/tests/shed.js"));
    run(node.env("SNOWSHED_BIN", env!("CARGO_BIN_EXE_snowshed"))).succeeds();
}

#[test]
fn go_redis() {
    // Nearly all of its time goes to compiling the standard library, so that is not optimized.
    let args = ["test", "-count=1", "-vet=all", "-gcflags=all=-N -l -dwarf=false"];
    let (shop, module) = (Shop::open(), format!("{ROOT}/clients/tests/go-redis"));
    run(shop.script("go", &args).current_dir(module).env("CGO_ENABLED", "0")).succeeds();
}

#[test]
fn lettuce_jedis_and_the_spring_cache_manager() {
    run(&mut Command::new(format!("{ROOT}/scripts/build-java"))).succeeds();
    let jars = std::fs::read_to_string(format!("{ROOT}/clients/java/target/classpath")).unwrap();
    let classpath = format!("java/target/classes:java/target/test-classes:{jars}");
    let shop = Shop::open();
    let mut java = shop.script("java", &["-XX:TieredStopAtLevel=1", "-cp", &classpath]);
    java.args(["org.junit.platform.console.ConsoleLauncher", "execute", "--fail-if-no-tests"]);
    java.args(["--disable-ansi-colors", "--scan-classpath", "java/target/test-classes"]);
    run(&mut java).succeeds();
}

#[test]
fn the_api_keeps_to_its_own_document() {
    let shop = Shop::open();
    let settings = format!("{ROOT}/clients/tests/schemathesis.toml");
    let document = format!("{}/openapi.json", shop.node.url());
    let args = ["--config-file", &settings, "run", &document];
    run(shop.script(&python_tool("schemathesis"), &args).current_dir(shop.folder.path()))
        .succeeds();
}
