//! Callers that are bound to the keys of their own tenant.

use serde_json::{Value, json};

use crate::callers::{SECRET, bearing, claims, signed};
use crate::client::{Resp, assert_starts, request};
use crate::node::Node;

fn start() -> Node {
    Node::start(&format!(
        "[origin.app]
        url = 'client://'
        [cache.doc]
        origin = 'api'
        path = '/rows/{{key}}'
        tags = ['docs']
        key.parts = [{{ name = 'tenant', type = 'int' }}, {{ name = 'title' }}]
        [cache.'doc:7']
        origin = 'api'
        path = '/rows/{{key}}'
        key.parts = [{{ name = 'tenant', type = 'int' }}, {{ name = 'id', type = 'int' }}]
        [cache.page]
        origin = 'app'
        key.parts = [{{ name = 'path' }}, {{ name = 'tenant' }}]
        [caller.tenants]
        jwt = {{ secret = '{SECRET}', audience = 'shop', bind = {{ tenant = 'org' }} }}
        can = ['read', 'invalidate', 'fill', 'admin']"
    ))
}

fn token(org: Value) -> String {
    signed(SECRET, &claims("org", org))
}

fn client(node: &Node, org: Value) -> Resp {
    let mut client = node.resp();
    assert_eq!(client.run(&format!("AUTH {}", token(org))), "+OK");
    client
}

#[test]
fn a_tenant_uses_its_own_keys_in_any_spelling_and_no_command_reaches_anothers() {
    let node = start();
    node.api.set("1:a", "mine");
    node.api.set("7:a", "theirs");
    let (mut one, mut seven) = (client(&node, json!(1)), client(&node, json!("007")));
    assert_eq!(seven.run("GET doc:07:a"), "theirs");
    assert_eq!(one.run("MGET doc:1:a doc:+01:a doc:1:7:a"), "[mine, mine, $-1]");
    assert_eq!(
        one.pipeline(&["DEL doc:01:a", "SHED.WARM doc:1:a", "SHED.SYNC"]),
        [":1", ":1", "+OK"]
    );
    let invalidations = node.cache("doc")["invalidations"].clone();

    for key in [
        "doc:07:a",
        "doc:+7:a",
        "doc:07:1:a",
        "doc:1x:a",
        "doc::1:a",
        "doc:7:7:1",
        "item:1",
        "row:7:a",
    ] {
        for verb in [
            "GET",
            "MGET doc:1:a",
            "EXISTS doc:1:a",
            "DEL doc:1:a",
            "UNLINK",
            "SHED.WARM doc:1:a",
            "SHED.PIN",
            "SHED.UNPIN",
            "SHED.REMOVE",
            "SHED.INSPECT",
        ] {
            // Behind a key of its own, as a pipeline is read in runs.
            let replies = one.pipeline(&["GET doc:1:a", &format!("{verb} {key}")]);
            assert!(
                replies[0] == "mine" && replies[1].starts_with("-NOPERM"),
                "{verb} {key}: {replies:?}"
            );
        }
    }
    for command in ["SHED.PURGE docs", "SHED.PURGE doc:07:a", "SHED.CUTOVER doc"] {
        assert_starts(one.run(command), "-NOPERM");
    }
    assert_starts(&one.pipeline(&["MULTI", "GET doc:07:a", "EXEC"])[2], "[-NOPERM");
    // This is its own key of `doc:7`, and also reads as a key of tenant 7 in `doc`.
    assert_eq!(one.run("DEL doc:7:1:5"), ":1");
    assert_eq!(node.cache("doc")["invalidations"], invalidations);
    assert_eq!((seven.run("GET doc:07:a"), node.api.loads("7:a")), ("theirs".into(), 1));
}

#[test]
fn no_http_route_reaches_another_tenants_keys() {
    let node = start();
    node.api.set("1:a", "mine");
    let token = token(json!("1"));
    let http = |line, body| request(node.http_addr, &bearing(line, &token), body);
    for (line, body) in [
        ("GET /v1/doc/7:a", ""),
        ("GET /v1/doc/%37%3Aa", ""),
        ("GET /v1/doc?key=1:a&key=7:a", ""),
        ("GET /v1/item/1", ""),
        ("DELETE /v1/doc/7:a", ""),
        ("POST /admin/doc/invalidate", r#"["7:a"]"#),
        ("POST /admin/doc/warm", r#"["1:a", "7:a"]"#),
        ("POST /admin/doc/pin", r#"["7:a"]"#),
        ("POST /admin/doc/unpin", r#"["7:a"]"#),
        ("POST /admin/doc/remove", r#"["7:a"]"#),
        ("GET /admin/doc/inspect?key=7:a", ""),
        ("POST /admin/doc/cutover", ""),
        ("POST /admin/doc/rebuild", ""),
        ("POST /admin/purge", r#"["docs"]"#),
        ("POST /admin/reload", ""),
    ] {
        assert_eq!(http(line, body).problem(), "403 forbidden", "{line}");
    }
    assert_eq!((node.api.calls(), &node.cache("doc")["invalidations"]), (0, &json!(0)));
    assert_eq!(http("GET /v1/doc/01%3Aa", "").body, "mine");
    assert_eq!(http("GET /v1/doc?key=1:a", "").json(), json!({ "1:a": "mine" }));
    assert_eq!(http("GET /admin/doc/inspect?key=1:a", "").json()["local"], true);
    assert_eq!(http("DELETE /v1/doc/1:a", "").status, 204);
    assert_eq!(http("POST /admin/doc/warm", r#"["1:a"]"#).status, 200);
    let status = http("GET /status", "").json();
    assert_eq!((&status["hot_keys"], &status["caches"]), (&json!({}), &json!([])));
}

#[test]
fn a_tenant_cannot_claim_or_fill_anothers_key_even_with_its_load_token() {
    let node = start();
    let (mut owner, mut other) = (client(&node, json!("x:acme")), client(&node, json!("acme")));
    // The last text part has the spare colons.
    assert_starts(other.run("SHED.CLAIM page:home:x:acme"), "-NOPERM");
    assert_starts(owner.run("SHED.CLAIM page:home:X:acme"), "-NOPERM");
    let load =
        owner.run("SHED.CLAIM page:home:x:acme").strip_prefix("[load, ").unwrap().replace(']', "");
    for command in ["SHED.FILL {} forged", "SHED.ABSENT {}", "SHED.FAIL {} no"] {
        assert_starts(other.run(&command.replace("{}", &load)), "-NOPERM");
    }
    assert_eq!(
        owner.pipeline(&[&format!("SHED.FILL {load} real"), "GET page:home:x:acme"]),
        [":1", "real"]
    );
}

#[test]
fn a_tenant_gets_none_of_the_origins_words_since_they_may_quote_another() {
    let redis = testkit::Redis::start();
    let url = redis.url();
    let node = Node::start(&format!(
        "[store]
        url = '{url}'
        [origin.app]
        url = 'client://'
        [cache.page]
        origin = 'app'
        key.parts = [{{ name = 'tenant' }}, {{ name = 'id' }}]
        [cache.doc]
        origin = 'db'
        query = \"SELECT json_extract('1', name) AS a FROM items WHERE id = :tenant\"
        key = {{ name = 'tenant', type = 'int' }}
        [caller.ops]
        token = 'ops'
        can = ['read', 'fill', 'admin']
        [caller.tenants]
        jwt = {{ secret = '{SECRET}', audience = 'shop', bind = {{ tenant = 'org' }} }}
        can = ['read', 'fill', 'admin']"
    ));
    node.sql("UPDATE items SET name = 'hush'");
    let (mut ops, mut one) = (node.resp(), client(&node, json!(1)));
    assert_eq!(ops.run("AUTH ops"), "+OK");
    let http = |line, body| request(node.http_addr, &bearing(line, &token(json!(1))), body).body;
    assert!(ops.run("GET doc:1").contains("hush"));
    let mut replies = one.pipeline(&["GET doc:1", "SHED.WARM doc:1", "SHED.INSPECT doc:1"]);
    replies.extend([http("GET /v1/doc/1", ""), http("POST /admin/doc/warm", "[1]")]);
    assert!(ops.run("SHED.INSPECT doc:1").contains("hush"));

    // Failures pause the loads of every tenant, with the last of them as the reason.
    let refusal = (0..1000).find_map(|id| {
        let claim = one.run(&format!("SHED.CLAIM page:1:{id}"));
        let Some(load) = claim.strip_prefix("[load, ") else { return Some(claim) };
        assert_eq!(ops.run(&format!("SHED.FAIL {} hush", load.replace(']', ""))), ":1");
        None
    });
    replies.push(refusal.unwrap());
    for reply in replies {
        assert!(reply.contains("is not shown") && !reply.contains("hush"), "{reply}");
    }
}

#[test]
fn a_token_whose_claim_names_no_one_tenant_is_refused() {
    let node = start();
    for org in [Value::Null, json!(""), json!([1, 7]), json!(true), json!(1.5)] {
        let refusal = "-WRONGPASS the token's `org` claim is missing or not accepted";
        assert_eq!(node.resp().run(&format!("AUTH {}", token(org))), refusal);
    }
}

#[test]
fn a_bind_that_could_guard_nothing_is_refused() {
    let node = Node::start("");
    let cache = "[cache.doc]\norigin = 'api'\npath = '/{key}'\nkey.name = 'tenant'";
    for (bind, more, cause) in [
        ("{}", "", "binds nothing"),
        ("{ tennant = 'org' }", "", "no cache has a key with these parts"),
        (
            "{ tenant = 'org' }",
            "caches = ['doc', 'item']",
            "the key of `item` has no part named `tenant`",
        ),
    ] {
        let reply = node.reload(&format!(
            "{cache}\n[caller.a]\njwt = {{ secret = 's', bind = {bind} }}\n{more}"
        ));
        assert!(reply.body.contains(cause), "{}", reply.body);
    }
}
