//! `SHED.INSPECT` and its HTTP form.

use serde_json::{Value, json};

use crate::client::assert_starts;
use crate::node::Node;

const CACHES: &str = r#"
[cache.list]
origin = "db"
query = "SELECT id, name FROM items WHERE id BETWEEN :key AND :key + 1"
key = { type = "int" }
many = true
tags = ["n:{id}"]
[cache.count]
origin = "db"
query = "SELECT count(*) AS items FROM items"
key = { parts = [] }
"#;

fn json_in(reply: &str) -> Value {
    serde_json::from_str(&reply[reply.find('{').expect(reply)..]).unwrap()
}

#[test]
fn both_protocols_explain_a_key_and_load_nothing() {
    let node = Node::start(CACHES);
    let mut client = node.resp();
    let cold = json_in(&client.run("SHED.INSPECT list:7"));
    assert_eq!(
        json!([cold["local"], cold["shared"], cold["age_ms"], cold["tags"]]),
        json!([false, false, null, []])
    );
    assert_eq!(node.cache("list")["keys_loaded"], 0);

    let replies = client.pipeline(&["GET list:7", "SHED.INSPECT list:007"]);
    for found in [json_in(&replies[1]), node.http("GET /admin/list/inspect?key=%37").json()] {
        assert_eq!(
            json!([found["key"], found["local"], found["tags"]]),
            json!(["7", true, ["n:7", "n:8"]])
        );
        let life = found["age_ms"].as_u64().unwrap() + found["ttl_ms"].as_u64().unwrap();
        assert!((269_000..=300_000).contains(&life), "{found}");
    }
    let replies = client.pipeline(&["DEL list:7", "SHED.INSPECT list:7", "SHED.INSPECT list:tea"]);
    assert_eq!(json_in(&replies[1])["local"], false);
    assert_eq!(json_in(&replies[2])["turned_away_by"], "key_rule");

    client.run("GET count");
    assert_eq!(json_in(&client.run("SHED.INSPECT count"))["local"], true);
    assert_eq!(node.http("GET /admin/count/inspect").json()["local"], true);
}

#[test]
fn a_wrong_request_names_its_fault() {
    let node = Node::start("");
    let long = "k".repeat(1025);
    assert_starts(node.resp().run("SHED.INSPECT nothing:1"), "-ERR unknown cache");
    assert_starts(node.resp().run(&format!("SHED.INSPECT row:{long}")), "-ERR the key is longer");
    for query in ["", "?key=1&key=2", &format!("?key={long}")] {
        assert_eq!(
            node.http(&format!("GET /admin/row/inspect{query}")).problem(),
            "400 bad-request"
        );
    }
    assert_eq!(node.http("GET /admin/nothing/inspect?key=1").problem(), "404 unknown-cache");
    assert_eq!(node.post("/admin/row/inspect?key=1", "").problem(), "405 method");
}

#[test]
fn only_an_admin_of_the_cache_inspects_its_keys_and_sees_its_errors() {
    let node = Node::start(
        "[caller]
        app = { token = 'app', can = ['read', 'invalidate'] }
        ops = { token = 'ops', can = ['admin'], caches = ['item'] }",
    );
    let get =
        |token: &str, path: &str| node.http(&format!("GET {path}\nauthorization: Bearer {token}"));
    assert_starts(&node.resp().pipeline(&["AUTH app", "SHED.INSPECT item:1"])[1], "-NOPERM");
    assert_eq!(get("app", "/admin/item/inspect?key=1").problem(), "403 forbidden");
    assert_eq!(get("ops", "/admin/row/inspect?key=1").problem(), "403 forbidden");

    node.sql("DROP TABLE items");
    assert_eq!(get("app", "/v1/item/1").problem(), "502 origin");
    let names_cause = |error: &Value| error.as_str().unwrap().contains("no such table");
    assert!(names_cause(&get("ops", "/admin/item/inspect?key=1").json()["last_error"]));
    let load_error = |token| {
        let caches = get(token, "/status").json()["caches"].take();
        caches.as_array().unwrap().iter().find(|it| it["name"] == "item").unwrap()["load_error"]
            .clone()
    };
    assert!(names_cause(&load_error("ops")) && !names_cause(&load_error("app")));
}
