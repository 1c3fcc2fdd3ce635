use serde_json::json;

use crate::node::{Node, item};

#[test]
fn a_read_says_where_it_was_answered_and_honours_its_etag() {
    let node = Node::start("");
    let miss = node.http("GET /v1/item/7");
    assert_eq!((miss.status, &miss.body), (200, &item(7)));
    assert_eq!(miss.header("content-type"), "application/json");
    assert_eq!(miss.header("cache-status"), "snowshed; fwd=miss");
    let (hit, tag) = (node.http("GET /v1/item/007"), miss.header("etag"));
    assert_eq!((hit.header("cache-status"), hit.header("etag")), ("snowshed; hit", tag));
    assert_eq!(hit.header("host"), "", "the request's headers must not come back");

    let head = node.http("HEAD /v1/item/7");
    assert_eq!((head.header("content-length"), &*head.body), (&*item(7).len().to_string(), ""));
    let conditional = format!("GET /v1/item/7\nif-none-match: \"other\", W/{tag}");
    let same = node.http(&conditional);
    assert_eq!((same.status, same.header("etag"), &*same.body), (304, tag, ""));

    node.sql("UPDATE items SET name = 'new' WHERE id = 7");
    assert_eq!(node.http("DELETE /v1/item/7").status, 204);
    assert_eq!(node.http(&conditional).json()["name"], "new");
}

#[test]
fn every_error_is_a_problem_with_its_own_code() {
    let node = Node::start("[cache.slow]\norigin = 'api'\npath = '/rows/{key}'\nmax_wait = '20ms'");
    let gate = node.api.gate();
    assert_eq!(node.http("GET /v1/slow/a").problem(), "504 timeout");
    drop(gate);
    node.api.set_failing(true);
    for (request, problem) in [
        ("GET /v1/item/9999", "404 absent"),
        ("GET /v1/item/tea", "400 key-rule"),
        ("DELETE /v1/item/tea", "400 key-rule"),
        ("GET /v1/nothing/1", "404 unknown-cache"),
        ("GET /nothing", "404 unknown-path"),
        ("GET /v1/item", "400 bad-request"),
        ("GET /v1/row?key=%ff", "400 bad-request"),
        ("PUT /v1/item/1", "405 method"),
        ("GET /admin/item/cutover", "405 method"),
        ("POST /admin/item/rebuild", "409 conflict"),
        ("GET /v1/row/a", "502 origin"),
        ("GET /v1/row?key=b", "502 origin"),
    ] {
        assert_eq!(node.http(request).problem(), problem, "{request}");
    }
}

#[test]
fn many_keys_load_in_one_query_and_come_back_as_they_were_spelled() {
    let node = Node::start("");
    let reply = node.http("GET /v1/item?key=1&key=02&key=9999&key=tea&key=1");
    let (one, two) = (json!({"id": 1, "name": "n1"}), json!({"id": 2, "name": "n2"}));
    assert_eq!(reply.json(), json!({"1": one, "02": two, "9999": null, "tea": null}));
    assert_eq!(node.cache("item")["origin_calls"], 1);
}

#[test]
fn admin_requests_take_strings_and_integers() {
    let node = Node::start("");
    let counts = node.post("/admin/item/warm", r#"[1, "2", "tea"]"#).json();
    assert_eq!(counts, json!({"keys": 3, "refused": 1}));
    node.sql("DELETE FROM items");
    assert_eq!(node.post("/admin/item/invalidate", "[1]").status, 200);
    assert_eq!([1, 2].map(|id| node.http(&format!("GET /v1/item/{id}")).status), [404, 200]);
    assert_eq!(node.post("/admin/item/cutover", "").status, 204);
    assert_eq!(node.http("GET /v1/item/2").status, 404);
    for body in ["", "{}", "[1.5]", "[null]", "[[1]]", "[1] 2"] {
        assert_eq!(node.post("/admin/item/pin", body).problem(), "400 bad-request", "{body}");
    }
}

#[test]
fn every_operation_in_the_openapi_document_answers_with_a_status_that_it_lists() {
    let node = Node::start(
        "[cache.all]\norigin = 'api'\npath = '/rows/{key}'\nfilter = { keys = '/keys', kind = 'counting' }",
    );
    testkit::eventually("ready", || node.http("GET /readyz").status == 200);
    let document = node.http("GET /openapi.json").json();
    let mut operations = 0;
    for (path, methods) in document["paths"].as_object().unwrap() {
        let path = path.replace("{cache}", "all").replace("{key}", "a");
        for (method, operation) in
            methods.as_object().unwrap().iter().filter(|(m, _)| *m != "parameters")
        {
            let query = if path == "/admin/sync" { "" } else { "?key=a" };
            let line = format!("{} {path}{query}", method.to_uppercase());
            let reply = crate::client::request(node.http_addr, &line, r#"["a"]"#);
            assert!(
                reply.status < 300 || reply.problem() == "404 absent",
                "{line}: {}",
                reply.body
            );
            assert!(operation["responses"].get(reply.status.to_string()).is_some(), "{line}");
            operations += 1;
        }
    }
    assert_eq!(operations, 20);
}

#[test]
fn with_no_callers_a_web_page_can_neither_read_nor_change_anything() {
    let node = Node::start("");
    for request in [
        "GET /v1/item/1\nhost: rebound.example:8380",
        "GET /metrics\nhost: localhost.example",
        "GET /status\nhost: 127.0.0.1.example:8380",
        "GET /v1/item/1\nsec-fetch-site: cross-site",
        "GET /v1/item/1\nsec-fetch-site: same-site",
        "POST /admin/item/cutover\norigin: http://localhost:3000",
        "POST /admin/item/cutover\norigin: null",
    ] {
        assert_eq!(node.http(request).problem(), "403 forbidden", "{request}");
    }
    for request in [
        "GET /v1/item/1\nhost: [::1]:8380",
        "GET /v1/item/1\nhost: 127.0.0.1",
        "GET /status\nsec-fetch-site: same-origin\norigin: http://localhost:1",
        "GET /\nsec-fetch-site: cross-site",
    ] {
        assert_eq!(node.http(request).status, 200, "{request}");
    }

    let form = crate::client::http_bytes("POST /", "\r\nDEL item:1\r\n");
    for bytes in [form.as_bytes(), b"\x16\x03\x01\r\nDEL item:1\r\n"] {
        let mut page = node.resp();
        page.send(bytes);
        crate::client::assert_starts(page.reply(), "-ERR Protocol error: this port speaks RESP");
        assert_eq!(page.reply(), "closed");
    }
    assert_eq!(node.cache("item")["invalidations"], 0);
}

#[test]
fn an_origins_page_is_never_served_as_one() {
    let node = Node::start("");
    node.api.set("page", "<html><script>alert(1)</script>");
    node.api.set("json", "[1]");
    let page = node.http("GET /v1/row/page");
    assert_eq!(page.header("content-type"), "application/octet-stream");
    assert_eq!(page.header("x-content-type-options"), "nosniff");
    assert_eq!(node.http("GET /v1/row/json").header("content-type"), "application/json");
}
