//! The status page and the drill's report in Chromium. The steps are in `clients/tests/status-page.js`.

use std::process::Command;

use testkit::{Process, Redis};

use crate::binary::{Node, Sqlite, run, snowshed};

const TOKEN: &str = "cornice";

/// Every load of `broken` fails.
const MORE_CONFIG: &str = r#"
    [cache.tag]
    origin = "shop"
    query = "SELECT tag FROM tags WHERE tag IN (:keys)"
    [cache.broken]
    origin = "shop"
    query = "SELECT json('{' || id) AS text FROM products WHERE id = :key"
    key = { type = "int" }
    [caller.app]
    token = "${TOKEN}"
    can = ["read", "admin"]
    [store]
    url = "${REDIS_URL}""#;

#[test]
fn the_status_page_and_the_drills_report_in_chromium() {
    let (shop, redis) = (Sqlite::shop(), Redis::start());
    let folder = shop.0.path();
    let mut demo = snowshed(&["serve", "--demo", "--resp-port", "0", "--http-port", "0"]);
    let demo = Process::spawn(demo.env("TMPDIR", folder));
    let mut drill = snowshed(&["drill", "hot-key", "--seconds", "1", "--rate", "100", "--report"]);
    let drill = Process::spawn(drill.arg(folder.join("report.html")));

    shop.execute("CREATE TABLE tags (tag TEXT PRIMARY KEY)");
    let (config, env) = (shop.config(MORE_CONFIG), [("TOKEN", TOKEN), ("REDIS_URL", &redis.url())]);
    let [one, other] = [(); 2].map(|()| Node::serve(&config, &env));
    demo.wait_for_output("Ctrl-C");
    assert!(drill.wait().success(), "{}", drill.output());

    let resp = |node: &Node| format!("redis://:{TOKEN}@127.0.0.1:{}", node.resp);
    let servers = serde_json::json!({
        "demo": { "banner": demo.stdout(), "pid": demo.id() },
        "nodes": ([&one, &other].map(|it| serde_json::json!({ "url": it.url(), "resp": resp(it) }))),
        "token": TOKEN,
        "redis": redis.url(),
        "report": folder.join("report.html"),
    });
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../../clients/tests/status-page.js");
    run(Command::new("node").arg(script).env("SERVERS", servers.to_string())).succeeds();
}
