//! Tags from the config, and purges over both protocols.

use serde_json::json;

use crate::client::{assert_starts, request};
use crate::node::Node;

const LISTS: &str = r#"
[cache.list]
origin = "db"
query = "SELECT id, name FROM items WHERE id BETWEEN :key AND :key + 1"
key = { type = "int" }
many = true
tags = ["from:{key}", "n:{id}"]
[cache.copy]
origin = "db"
query = "SELECT name FROM items WHERE id = :key"
key = { type = "int" }
tags = ["n:{key}", "item:{key}"]
"#;

/// The keys among these whose values have been loaded since the last rename.
fn renamed(node: &Node, token: Option<&str>, keys: &str) -> String {
    let mut client = node.resp();
    token.map(|token| client.run(&format!("AUTH {token}")));
    let is_new = |key: &&str| client.run(&format!("GET {key}")).contains("new");
    Vec::from_iter(keys.split(' ').filter(is_new)).join(" ")
}

#[test]
fn a_purge_ends_the_values_with_its_tags_in_every_cache_and_no_others() {
    let node = Node::start(LISTS);
    let keys = "list:1 list:2 list:3 list:4000 copy:2 copy:5 copy:6 item:6";
    renamed(&node, None, keys);
    node.sql("UPDATE items SET name = 'new'; INSERT INTO items VALUES (4000, 'new')");
    let mut client = node.resp();

    assert_eq!(client.pipeline(&["SHED.PURGE n:2 unused", "SHED.PURGE n:4000"]), [":2", ":1"]);
    assert_eq!(renamed(&node, None, keys), "list:1 list:2 copy:2");
    assert_eq!(node.post("/admin/purge", r#"["from:4000", 7]"#).json(), json!({"tags": 2}));
    assert_eq!(renamed(&node, None, keys), "list:1 list:2 list:4000 copy:2");
    assert_eq!(client.run("DEL item:6"), ":1");
    assert_eq!(renamed(&node, None, "copy:6 item:6"), "copy:6 item:6");
    assert_eq!(node.metric("snowshed_tags_purged_total"), 5.0);
}

#[test]
fn a_purge_with_a_bad_tag_does_nothing() {
    let node = Node::start(LISTS);
    renamed(&node, None, "list:1");
    node.sql("UPDATE items SET name = 'new'");
    for bad in [String::new(), "x".repeat(2049)] {
        assert_starts(node.resp().run(&format!("SHED.PURGE n:1 {bad}")), "-ERR a tag must be");
        let reply = node.post("/admin/purge", &json!(["n:1", bad]).to_string());
        assert_eq!(reply.problem(), "400 bad-request");
    }
    assert_eq!(node.http("GET /admin/purge").problem(), "405 method");
    assert_eq!(renamed(&node, None, "list:1"), "");
}

#[test]
fn a_caller_purges_only_in_its_own_caches() {
    let node = Node::start(&format!(
        "{LISTS}
        [caller]
        reader = {{ token = 'reader', can = ['read', 'admin', 'fill'] }}
        lists = {{ token = 'lists', can = ['invalidate'], caches = ['list'] }}"
    ));
    let keys = "list:1 list:3 copy:1 copy:3 item:1";
    renamed(&node, Some("reader"), keys);
    node.sql("UPDATE items SET name = 'new'");
    let post = |token: &str, tags: &str| {
        request(node.http_addr, &format!("POST /admin/purge\nauthorization: Bearer {token}"), tags)
    };

    assert_starts(&node.resp().pipeline(&["AUTH reader", "SHED.PURGE n:1"])[1], "-NOPERM");
    assert_eq!(post("reader", r#"["n:1"]"#).problem(), "403 forbidden");
    assert_eq!(renamed(&node, Some("reader"), keys), "");

    assert_eq!(node.resp().pipeline(&["AUTH lists", "SHED.PURGE n:1 item:1"]), ["+OK", ":2"]);
    assert_eq!(post("lists", r#"["n:3"]"#).json(), json!({"tags": 1, "only_in": ["list"]}));
    assert_eq!(renamed(&node, Some("reader"), keys), "list:1 list:3");
}
