//! `warm`, `invalidate`, `cutover` and `status`, against running nodes.

use std::io::Write;
use std::process::Stdio;

use serde_json::Value;
use testkit::{Certificates, Redis, eventually, free_port};

use crate::binary::{Node, Sqlite, run, run_on, snowshed};

fn price(node: &Node, id: u32) -> Value {
    serde_json::from_str::<Value>(&node.get(&format!("product:{id}"))).unwrap()["price"].take()
}

fn product_status(node: &Node) -> Value {
    run(&mut node.command(&["status", "--json"])).json()["caches"][0].take()
}

fn one_node() -> (Sqlite, Node) {
    let shop = Sqlite::shop();
    let node = Node::serve(&shop.config(""), &[]);
    (shop, node)
}

#[test]
fn an_invalidation_and_a_cutover_reach_every_node() {
    let (shop, redis) = (Sqlite::shop(), Redis::start());
    let config = shop.config(&format!("[store]\nurl = \"{}\"", redis.url()));
    let [one, other] = [(); 2].map(|()| Node::serve(&config, &[]));
    assert_eq!([price(&other, 1), price(&other, 2)], [1, 1]);

    shop.execute("UPDATE products SET price = 2");
    let ran = run(&mut one.command(&["invalidate", "product", "01", "-5"]));
    assert_eq!(ran.succeeds(), "product: 2 keys invalidated\n");
    assert_eq!(price(&other, 1), 2);
    run(&mut one.command(&["cutover", "product"])).succeeds();
    assert_eq!(price(&other, 2), 2);

    eventually("the status shows both nodes", || {
        run(&mut one.command(&["status"])).succeeds().contains("a fleet of 2 nodes")
    });
}

#[test]
fn what_redis_has_not_confirmed_is_a_failure() {
    let (shop, redis) = (Sqlite::shop(), Redis::start());
    let store = format!("[store]\nurl = \"{}\"\nliveness = \"500ms\"", redis.url());
    let node = Node::serve(&shop.config(&store), &[]);
    redis.kill();

    let ran = run(&mut node.command(&["invalidate", "product", "1", "--json"]));
    let tally = ran.fails_with("nothing from argument 1 on is confirmed").json();
    assert_eq!((&tally["ok"], &tally["confirmed"]), (&false.into(), &0.into()));
    assert_eq!(run(&mut node.command(&["cutover", "product"])).fails_with("503").stdout, "");
    eventually("the status says so", || {
        run(&mut node.command(&["status"])).succeeds().contains("! This node can't reach Redis")
    });
}

#[test]
fn a_wrong_cache_port_or_silent_node_is_a_failure() {
    let (_shop, node) = one_node();
    let invalidate = |more: &[&str]| run(node.command(&["invalidate", "product", "1"]).args(more));
    run(&mut node.command(&["invalidate", "product:1"])).fails_with("any key apart from it");
    for port in [node.resp, free_port()] {
        invalidate(&["--url", &format!("127.0.0.1:{port}")]).fails_with("a node's HTTP port");
    }
    let ran = invalidate(&["--url", &node.url().replace("//", "//app:hush@")]);
    assert!(!ran.fails_with("http://HOST:PORT").stderr.contains("hush"));
    node.process.pause();
    assert_eq!(invalidate(&["--timeout", "200ms"]).fails_with("no answer within").stdout, "");
}

#[test]
fn warming_loads_each_key_of_a_long_file_once_and_pins_hold() {
    let (shop, node) = one_node();
    let file = shop.0.write("keys.txt", (1..=7000).map(|id| format!("{id}\n")).collect::<String>());
    for _ in 0..2 {
        let ran = run(node.command(&["warm", "product", "--json", "--file"]).arg(&file));
        assert_eq!(ran.json()["confirmed"], 7000, "{ran:?}");
        assert_eq!(product_status(&node)["keys_loaded"], 7000);
    }
    for (flag, pins) in [("--pin", 2), ("--unpin", 0)] {
        run(&mut node.command(&["warm", "product", flag, "1", "2"])).succeeds();
        assert_eq!(product_status(&node)["pins"], pins);
    }
}

#[test]
fn keys_as_people_save_them_are_the_same_keys() {
    let shop = Sqlite::new("CREATE TABLE products (id TEXT PRIMARY KEY, price INTEGER)");
    let config = shop.config("");
    std::fs::write(&config, std::fs::read_to_string(&config).unwrap().replace("int", "text"))
        .unwrap();
    shop.execute("INSERT INTO products VALUES ('tea', 1), ('café', 1), ('a b', 1), (' pad ', 1)");
    let node = Node::serve(&config, &[]);
    let are_new = || {
        ["tea", "café", "a b", " pad "]
            .map(|key| node.get(&format!("product:{key}")).ends_with("2}"))
    };
    assert_eq!(are_new(), [false; 4]);
    shop.execute("UPDATE products SET price = 2");

    let input = "\u{feff}tea\r\n\r\n  café\t\r\n \n\u{feff}\u{a0}a b";
    let ran = run_on(&mut node.command(&["invalidate", "product"]), input.as_bytes());
    assert_eq!(ran.succeeds(), "product: 3 keys invalidated\n");
    assert_eq!(are_new(), [true, true, true, false]);
    run_on(&mut node.command(&["invalidate", "product", "--exact", "-f", "-"]), b" pad \r\n")
        .succeeds();
    assert_eq!(are_new(), [true; 4]);
}

#[test]
fn a_line_that_may_not_be_the_key_meant_is_named() {
    let (_shop, node) = one_node();
    let endless = vec![b'7'; 1 << 20];
    for (input, cause, confirmed) in [
        (&b"1\n2\n\nid\n3\nx\n"[..], "refused 2 keys, first \"id\" (line 4)", 3),
        (b"1\nproduct:2\n3\n", "line 2 begins with the cache's name", 1),
        (b"\"1\"\n", "line 1 is in quotes", 0),
        (b"1\tKettle\n", "line 1 has a comma, tab", 0),
        (b"1\r\n2\r3,4\r", "line 3 has a comma", 2),
        (b"\xff\xfe1\0\n\0", "line 1 is not UTF-8", 0),
        (&endless, "line 1 is too long", 0),
    ] {
        let ran = run_on(&mut node.command(&["invalidate", "product", "--json"]), input);
        assert_eq!(ran.fails_with(cause).json()["confirmed"], confirmed);
    }
}

#[test]
fn a_key_from_a_pipe_is_sent_before_the_pipe_ends() {
    let (shop, node) = one_node();
    assert_eq!(price(&node, 1), 1);
    shop.execute("UPDATE products SET price = 2");
    let mut command = node.command(&["invalidate", "product"]);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
    child.stdin.as_mut().unwrap().write_all(b"1\n").unwrap();
    eventually("the key is invalidated", || price(&node, 1) == 2);
    assert!(child.wait().unwrap().success());
}

#[test]
fn tokens_and_certificates_come_from_flags_the_environment_or_the_config() {
    let (shop, port, certificates) = (Sqlite::shop(), free_port(), Certificates::shared());
    let (cert, key) = (certificates.cert(), certificates.key());
    let config = shop.config(&format!(
        r#"ttl = "${{ONLY_THE_NODE_HAS_THIS}}"
        [server]
        http = "localhost:{port}"
        tls = {{ cert = {cert:?}, key = {key:?} }}
        [caller.app]
        token = "reads"
        [caller.ops]
        token = "${{OPS}}"
        can = ["admin"]"#
    ));
    let _node =
        Node::serve_on(port, &config, &[("OPS", "rules"), ("ONLY_THE_NODE_HAS_THIS", "1m")]);
    let url = format!("https://localhost:{port}");
    let (ca, file) = (certificates.ca(), config.to_str().unwrap());
    let ca = ca.to_str().unwrap();
    let cutover = |args: &[&str], env: &[(&str, &str)]| {
        run(snowshed(&["cutover", "product"]).args(args).envs(env.iter().copied()))
    };

    cutover(&["--url", &url, "--ca-file", ca, "--token", "rules"], &[]).succeeds();
    let env = [("SNOWSHED_URL", &*url), ("SNOWSHED_CA_FILE", ca), ("SNOWSHED_TOKEN", "rules")];
    cutover(&[], &env).succeeds();
    cutover(&["-c", file], &[("OPS", "rules"), ("SNOWSHED_URL", "127.0.0.1:0")]).succeeds();
    run(&mut snowshed(&["status", "-c", file])).succeeds();

    cutover(&["-c", file], &[]).fails_with("OPS is not set");
    cutover(&[], &env[..2]).fails_with("SNOWSHED_TOKEN");
    cutover(&["--token", "reads"], &env).fails_with("403");
    cutover(&["--url", &url, "--token", "rules"], &[]).fails_with("certificate");
    let other = std::fs::read_to_string(&config).unwrap().replace("server.pem", "ca.pem");
    std::fs::write(&config, other).unwrap();
    cutover(&["-c", file], &[("OPS", "rules")]).fails_with("is not the config's");
}

#[test]
fn a_purge_ends_the_values_with_its_tags() {
    let (shop, node) = one_node();
    assert_eq!([price(&node, 1), price(&node, 2)], [1, 1]);
    shop.execute("UPDATE products SET price = 2");
    assert_eq!(
        run(&mut node.command(&["purge", "product:1", "a b"])).succeeds(),
        "2 tags purged\n"
    );
    assert_eq!([price(&node, 1), price(&node, 2)], [2, 1]);

    run(&mut node.command(&["purge", "product:2\r"])).fails_with("carriage return");
    let ran = run(&mut node.command(&["purge", "product:2", "", "--json"]));
    assert_eq!(ran.fails_with("a tag must be").json()["ok"], false);
    assert_eq!(price(&node, 2), 1);
}

#[test]
fn a_config_for_client_loaders_is_written_checked_and_served() {
    let folder = testkit::Folder::new();
    let config =
        folder.write("snowshed.toml", run(&mut snowshed(&["init", "client://"])).succeeds());
    let checked = run(snowshed(&["check", "--config"]).arg(&config));
    assert!(checked.succeeds().contains("ok   cache.page: loaded by its clients"));
    let node = Node::serve(&config, &[]);
    assert!(run(&mut node.command(&["status"])).succeeds().contains("page"));
    run(&mut node.command(&["warm", "page", "home"])).fails_with("409");
}

#[test]
fn inspect_shows_what_another_node_loaded_and_still_answers_without_redis() {
    let (shop, redis) = (Sqlite::shop(), Redis::start());
    let config =
        shop.config(&format!("tags = ['price:{{price}}']\n[store]\nurl = '{}'", redis.url()));
    let [one, other] = [(); 2].map(|()| Node::serve(&config, &[]));
    let inspect = |key| run(&mut other.command(&["inspect", "product", key])).json();
    eventually("Redis has the row", || price(&one, 7) == 1 && inspect("7")["shared"] == true);
    let found = inspect("7");
    assert_eq!((&found["local"], &found["tags"]), (&false.into(), &["price:1"].into()));
    assert!(found["age_ms"].is_u64() && found["ttl_ms"].is_u64(), "{found}");
    assert_eq!(inspect("-7")["shared"], false);
    assert_eq!(product_status(&other)["keys_loaded"], 0);
    run(&mut other.command(&["inspect", "product"])).fails_with("give one key");

    redis.kill();
    assert!(inspect("7")["store_error"].is_string());
}
