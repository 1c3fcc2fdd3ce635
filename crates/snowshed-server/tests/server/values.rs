//! Awkward keys and values, through both protocols.

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::json;
use testkit::Redis;

use crate::client::{assert_starts, encode};
use crate::node::{Node, item};

#[test]
fn caches_whose_names_overlap_share_no_entry() {
    let node = Node::start("[cache.'row:b']\norigin = 'api'\npath = '/rows/long-{key}'");
    node.api.set("b:c", "short name");
    node.api.set("long-c", "long name");
    node.api.set("bc", "neither");
    for _ in 0..2 {
        assert_eq!(node.http("GET /v1/row/b:c").body, "short name");
        assert_eq!(node.http("GET /v1/row:b/c").body, "long name");
        assert_eq!(node.resp().run("MGET row:b:c row:bc"), "[long name, neither]");
    }
}

#[test]
fn keys_with_any_characters_or_none_are_distinct() {
    let node = Node::start("[cache.any]\norigin = 'api'\npath = '/rows/k{key}'");
    let keys = ["", " ", "a", "a ", "{a}", "}{", "a\0", "a\r\n", "a/b", "..", "%61", "a+b", "雪"];
    keys.iter().enumerate().for_each(|(index, key)| node.api.set(format!("k{key}"), index));
    let mut client = node.resp();
    for (index, key) in keys.iter().enumerate() {
        client.send(encode(["GET", &format!("any:{key}")]));
        assert_eq!(client.reply(), index.to_string(), "{key:?}");
        let escaped = utf8_percent_encode(key, NON_ALPHANUMERIC);
        assert_eq!(node.http(&format!("GET /v1/any/{escaped}")).body, index.to_string());
        assert_eq!(node.http(&format!("GET /v1/any?key={escaped}")).json(), json!({*key: index}));
    }
    assert_eq!(node.api.calls(), keys.len());
    assert_eq!(client.run(&format!("GET any:{}", "k".repeat(1025))), "$-1");
    assert_eq!(node.api.calls(), keys.len());
}

#[test]
fn values_that_look_like_absence_come_back_as_they_are_from_either_tier() {
    let redis = Redis::start();
    let api = testkit::HttpOrigin::start();
    let config = format!(
        "[cache.any]\norigin = 'one'\npath = '/rows/{{key}}'\n[origin.one]\nurl = '{}'\n[store]\nurl = '{}'",
        api.url(),
        redis.url()
    );
    let [loader, reader] = [(); 2].map(|()| Node::start(&config));
    let values = ["", "null", "\0", "$-1\r\n", "_\r\n", "-ERR no"];
    values.iter().enumerate().for_each(|(key, value)| api.set(key, value));
    for node in [&loader, &reader] {
        for (key, value) in values.iter().enumerate() {
            assert_eq!(
                node.resp().pipeline(&[format!("GET any:{key}"), format!("EXISTS any:{key}")]),
                [*value, ":1"]
            );
            let reply = node.http(&format!("GET /v1/any/{key}"));
            assert_eq!((reply.status, &*reply.body), (200, *value));
        }
        let many = node.http("GET /v1/any?key=0&key=1&key=absent").json();
        assert_eq!(many, json!({"0": "", "1": "null", "absent": null}));
    }
    assert_eq!([api.loads(0), api.loads(1)], [1, 1]);
}

#[test]
fn nodes_with_different_queries_keep_their_own_values_and_share_invalidations() {
    let redis = Redis::start();
    let [old, new] = ["id", "id, name"].map(|columns| {
        Node::start(&format!(
            "[cache.deploy]
            origin = 'db'
            query = 'SELECT {columns} FROM items WHERE id IN (:keys)'
            key.type = 'int'
            [store]
            url = '{}'",
            redis.url()
        ))
    });
    for _ in 0..3 {
        assert_eq!(old.resp().run("GET deploy:1"), r#"{"id":1}"#);
        assert_eq!(new.resp().run("GET deploy:1"), item(1));
    }
    assert_eq!([&old, &new].map(|node| node.cache("deploy")["keys_loaded"].clone()), [1, 1]);
    [&old, &new].iter().for_each(|node| node.sql("DELETE FROM items"));
    assert_eq!(old.resp().run("DEL deploy:1"), ":1");
    assert_eq!([&old, &new].map(|node| node.resp().run("GET deploy:1")), ["$-1", "$-1"]);
}

#[test]
fn a_key_that_the_database_cannot_answer_fails_alone() {
    let node = Node::start(
        "[cache.named]\norigin = 'db'\nquery = 'SELECT name, id FROM items WHERE name IN (:keys)'",
    );
    node.sql("UPDATE items SET name = 'twin' WHERE id IN (2, 3)");
    let replies = node.resp().pipeline(&["GET named:n1", "GET named:twin", "GET named:n4"]);
    assert_starts(&replies[1], "-ORIGIN");
    assert_eq!([&replies[0], &replies[2]], [r#"{"name":"n1","id":1}"#, r#"{"name":"n4","id":4}"#]);
    assert_eq!(node.metric(r#"snowshed_origin_breaker_open{origin="db"}"#), 0.0);
}

#[test]
fn a_node_with_a_wider_scan_or_key_rule_takes_no_narrower_snapshot() {
    let redis = Redis::start();
    let nodes = [("WHERE id < 10", 3000), ("", 10), ("", 3000)].map(|(condition, max)| {
        Node::start(&format!(
            "[cache.deploy]
            origin = 'db'
            query = 'SELECT id, name FROM items WHERE id IN (:keys)'
            key = {{ type = 'int', max = {max} }}
            filter.keys = 'SELECT id FROM items {condition}'
            [store]
            url = '{}'",
            redis.url()
        ))
    });
    let [.., wide] = &nodes;
    testkit::eventually("it has a filter", || wide.cache("deploy")["filter"]["active"] == true);
    let keys: String = (100..200).map(|id| format!(" deploy:{id}")).collect();
    assert_eq!(wide.resp().run(&format!("EXISTS{keys}")), ":100");
}

#[test]
fn a_del_of_a_text_key_reaches_the_integer_that_the_database_takes_it_for() {
    let node = Node::start(
        "[cache.plain]\norigin = 'db'\nquery = 'SELECT id, name FROM items WHERE id IN (:keys)'",
    );
    let mut client = node.resp();
    assert_eq!(client.run("GET plain:7"), item(7));
    node.sql("DELETE FROM items");
    assert_eq!(client.pipeline(&["DEL plain:007", "GET plain:7"]), [":1", "$-1"]);
}

#[test]
fn a_del_reaches_a_spelling_that_no_column_shows_to_be_another() {
    let node = Node::start(
        "[cache.named]
        origin = 'db'
        query = 'WITH p AS (SELECT lower(:key) AS k) SELECT id FROM items, p WHERE lower(name) = k'",
    );
    node.sql("UPDATE items SET name = 'Alice' WHERE id = 7");
    let (mut client, reads) = (node.resp(), ["GET named:alice", "GET named:ALICE"]);
    assert_eq!(client.pipeline(&reads), [r#"{"id":7}"#; 2]);
    node.sql("DELETE FROM items");
    assert_eq!(client.pipeline(&reads), [r#"{"id":7}"#, "$-1"]);
    assert_eq!(client.pipeline(&["DEL named:Alice", reads[0]]), [":1", "$-1"]);
}

#[test]
fn a_cache_with_no_key_goes_by_its_name() {
    let node = Node::start(
        "[cache.total]
        origin = 'db'
        query = 'SELECT count(*) AS n FROM items'
        key = { parts = [] }",
    );
    let (mut client, total) = (node.resp(), |n| format!(r#"{{"n":{n}}}"#));
    assert_eq!(client.pipeline(&["GET total", "GET total:1"]), [total(3000), "$-1".into()]);
    node.sql("DELETE FROM items WHERE id > 2");
    assert_eq!(node.http("GET /v1/total").body, total(3000));
    assert_eq!(client.pipeline(&["DEL total", "GET total"]), [":1".into(), total(2)]);
    node.sql("DELETE FROM items");
    assert_eq!(node.http("DELETE /v1/total").status, 204);
    assert_eq!(node.http("GET /v1/total").body, total(0));
    assert_starts(client.run("GET item"), "-ERR unknown cache");
}
