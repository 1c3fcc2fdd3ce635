//! Reloading the config of a running server.

use std::io::{BufReader, Write};

use serde_json::json;
use testkit::{Certificates, HttpOrigin, Redis, eventually};

use crate::callers::bearing;
use crate::client::{Reply, Resp, assert_starts, connect};
use crate::lifecycle::tls;
use crate::node::{Node, item};

const PAGES: &str = "[origin.app]\nurl = 'client://'\n[cache.page]\norigin = 'app'\n";

fn names(columns: &str) -> String {
    format!(
        "[cache.name]\norigin = 'db'\nkey.type = 'int'\nquery = 'SELECT {columns} FROM items WHERE id = :key'\n"
    )
}

#[test]
fn caches_come_change_and_go_on_an_open_connection_while_the_others_stay_warm() {
    let node = Node::start("");
    let mut client = node.resp();
    assert_eq!(client.pipeline(&["CLIENT SETNAME ann", "GET item:1"]), ["+OK", &item(1)]);
    let touched = |added: &[&str], changed: &[&str], removed: &[&str]| json!({ "added": added, "changed": changed, "removed": removed });

    // A command that is half sent, and a transaction, go on too.
    assert_eq!(client.pipeline(&["MULTI", "GET name:1"]), ["+OK", "+QUEUED"]);
    client.send("*1\r\n$4\r\nEX");
    assert_eq!(node.reload(&names("name")).json(), touched(&["name"], &[], &[]));
    client.send("EC\r\n");
    assert_eq!(client.reply(), r#"[{"name":"n1"}]"#);

    let reworded = format!("# A comment\n{}", names("name").replace('\'', "\""));
    assert_eq!(node.reload(&reworded).json(), touched(&[], &[], &[]));
    assert_eq!(node.reload(&names("id")).json(), touched(&[], &["name"], &[]));
    assert!(client.run("SHED.INSPECT name:1").contains(r#""local":false"#));
    assert_eq!(client.run("GET name:1"), r#"{"id":1}"#);
    assert_eq!(node.reload("").json(), touched(&[], &[], &["name"]));
    assert_starts(client.run("GET name:1"), "-ERR unknown cache");
    assert_eq!(node.http("GET /v1/name/1").status, 404);

    assert_eq!(client.pipeline(&["CLIENT GETNAME", "GET item:1"]), ["ann", &item(1)]);
    let cache = node.cache("item");
    assert_eq!([&cache["keys_loaded"], &cache["reads"]["local"]], [1, 1]);
}

#[test]
fn what_is_removed_gives_back_its_tasks_and_memory_also_under_idle_connections() {
    let node = Node::start("");
    let (mut client, idle) = (node.resp(), node.resp());
    let mut idle_http = connect(node.http_addr);
    idle_http.write_all(b"GET /healthz HTTP/1.1\r\nhost: localhost\r\n\r\n").unwrap();
    node.await_metric(r#"snowshed_connections{protocol="resp"}"#, 2.0);
    let tasks = node.metric("snowshed_tasks");

    let more = "[origin.more]\nurl = 'sqlite://shop.db'\nfollow = true\n";
    node.reload(&format!(
        "{more}{}filter.keys = 'SELECT id FROM items'",
        names("name").replace("'db'", "'more'")
    ));
    let shed = node.server.as_ref().unwrap().shed();
    node.runtime.block_on(shed.ready()).unwrap();
    assert_eq!(client.run("EXISTS name:1 name:2"), ":2");
    assert!(shed.status().memory_used > 0 && shed.status().following.len() == 1);

    assert_eq!(node.reload("").status, 200);
    eventually("all of it has ended", || {
        let status = shed.status();
        (status.caches.len(), status.origins.len(), status.following.len(), status.memory_used)
            == (2, 2, 0, 0)
            && node.metric("snowshed_tasks") <= tasks
    });
    drop(idle);
}

#[test]
fn a_read_under_way_finishes_and_an_origin_that_moves_serves_its_own_rows_within_one_budget() {
    let (old, new) = (HttpOrigin::start(), HttpOrigin::start());
    let config = |origin: &HttpOrigin, calls| {
        let url = origin.url();
        format!(
            "[origin.far]\nurl = '{url}'\nmax_concurrency = {calls}\nqueue_wait = '1m'\n[cache.far]\norigin = 'far'\npath = '/rows/{{key}}'"
        )
    };
    for key in ["a", "b"] {
        old.set(key, "old");
        new.set(key, "new");
    }
    let node = Node::start(&config(&old, 1));
    let (mut slow, mut other) = (node.resp(), node.resp());
    assert_eq!(other.run("GET far:b"), "old");
    let gate = old.gate();
    slow.send("GET far:a\r\n");
    node.runtime.block_on(gate.reached_by(1));

    assert_eq!(node.reload(&config(&new, 1)).json()["changed"], json!(["far"]));
    other.send("GET far:b\r\n");
    node.await_metric(r#"snowshed_origin_queued{origin="far"}"#, 1.0);
    assert_eq!(new.calls(), 0);
    assert_eq!(
        node.http("GET /metrics").body.matches(r#"snowshed_entries{cache="far"}"#).count(),
        1
    );

    assert_eq!(node.reload(&config(&new, 2)).json()["changed"], json!([]));
    assert_eq!(other.reply(), "new");
    gate.release();
    assert_eq!([slow.reply(), slow.run("GET far:a")], ["old", "new"]);
}

#[test]
fn a_claim_outlasts_a_change_of_its_cache_and_is_still_fenced() {
    let redis = Redis::start();
    let config = |ttl| format!("[store]\nurl = '{}'\n{PAGES}ttl = '{ttl}'", redis.url());
    let node = Node::start(&config("1h"));
    let (mut loader, mut early, mut late) = (node.resp(), node.resp(), node.resp());
    let mut claim = |key| {
        loader
            .run(&format!("SHED.CLAIM page:{key}"))
            .strip_prefix("[load, ")
            .unwrap()
            .replace(']', "")
    };
    let (kept, fenced) = (claim("kept"), claim("fenced"));
    early.send("SHED.CLAIM page:kept\r\n");

    assert_eq!(node.reload(&config("2h")).json()["changed"], json!(["page"]));
    assert_eq!(late.run("DEL page:fenced"), ":1");
    late.send("SHED.CLAIM page:kept\r\n");
    let fills = [format!("SHED.FILL {kept} one"), format!("SHED.FILL {fenced} stale")];
    assert_eq!(loader.pipeline(&fills), [":1", ":0"]);
    assert_eq!([early.reply(), late.reply()], ["[hit, one]"; 2]);
    assert_eq!(late.run("GET page:fenced"), "$-1");
}

#[test]
fn invalidations_and_purges_reach_what_was_stored_under_an_earlier_key_rule() {
    let redis = Redis::start();
    let config = |case| {
        let cache = "[cache.user]\norigin = 'api'\npath = '/rows/{key}'\ntags = ['users']";
        format!("[store]\nurl = '{}'\n{cache}\nkey.case = '{case}'", redis.url())
    };
    let node = Node::start(&config("insensitive"));
    let mut client = node.resp();
    node.api.set("bob", "0");
    for (version, command) in [("1", "DEL user:Bob"), ("2", "SHED.PURGE users")] {
        assert_ne!(client.run("GET user:Bob"), version);
        node.reload(&config("sensitive"));
        node.api.set("bob", version);
        assert_eq!(client.run(command), ":1");
        node.reload(&config("insensitive"));
        assert_eq!(client.run("GET user:Bob"), version);
    }
}

#[test]
fn a_revoked_token_stops_at_once_and_other_connections_get_their_new_rights() {
    let callers =
        |web: &str| format!("[caller.ops]\ntoken = 'ops'\ncan = ['admin']\n[caller.web]\n{web}");
    let node = Node::start("");
    let (mut stranger, mut web) = (node.resp(), node.resp());
    assert_eq!(stranger.run("GET item:1"), item(1));
    let reload = |web: &str| {
        node.write_config(&callers(web));
        assert_eq!(node.http(&bearing("POST /admin/reload", "ops")).status, 200);
    };
    reload("token = 'first'");
    assert_starts(stranger.run("GET item:1"), "-NOAUTH");
    assert_eq!(web.pipeline(&["AUTH first", "GET item:1"]), ["+OK", &item(1)]);

    reload("token = 'first'\ncaches = ['row']\ncan = ['read', 'admin']");
    assert_starts(web.run("GET item:1"), "-NOPERM");
    assert_eq!(web.pipeline(&["GET row:a", "MULTI", "GET row:a"]), ["$-1", "+OK", "+QUEUED"]);
    assert_eq!(node.http(&bearing("POST /admin/reload", "first")).problem(), "403 forbidden");

    reload("token = 'second'");
    assert_starts(web.run("EXEC"), "-NOAUTH");
    assert_starts(web.run("GET row:a"), "-NOAUTH");
    assert_eq!(node.http(&bearing("GET /v1/row/a", "first")).status, 401);
    assert_eq!(web.pipeline(&["AUTH second", "GET item:1"]), ["+OK", &item(1)]);
}

#[test]
fn a_wrong_file_changes_nothing_and_says_why() {
    let node = Node::start("max_connections = 100");
    let mut client = node.resp();
    let good = format!("max_connections = 100\n{}", names("id"));
    let unbuildable = "cutover = { schedule = '* * * * *', timezone = 'UTC', hold = '2m' }";
    let cases = [
        (format!("{good}tll = '1s'"), "cache.name.tll: unknown setting"),
        (format!("{good}["), "snowshed.toml, line "),
        (format!("{good}{PAGES}{unbuildable}"), "cache.page: hold"),
        (good.replace("SELECT id", "SELECT di"), "no such column: di"),
        (format!("{good}tags = ['{{colour}}']"), "colour"),
        (good.replace("100", "200"), "server.max_connections: can't change while the node runs"),
        (names("id"), "server.max_connections: can't be removed"),
        (format!("memory = '1MiB'\n{good}"), "server.memory: can't be added"),
        (
            format!("{good}[store]\nurl = 'redis://:hunter2@127.0.0.1:1'"),
            "store.url: can't be added",
        ),
    ];
    for (config, cause) in &cases {
        let reply = node.reload(config);
        assert_eq!(reply.problem(), "422 config");
        assert!(reply.body.contains(cause) && !reply.body.contains("hunter2"), "{}", reply.body);
        assert_starts(client.run("DEL name:1"), "-ERR unknown cache");
        assert_eq!(client.run("GET item:1"), item(1));
    }
    let metrics = || {
        ["snowshed_reloads_failed_total", "snowshed_reload_failing", "snowshed_reloads_total"]
            .map(|name| node.metric(name))
    };
    assert_eq!(metrics(), [cases.len() as f64, 1.0, 0.0]);
    assert_eq!(node.reload(&good).status, 200);
    assert_eq!(metrics(), [cases.len() as f64, 0.0, 1.0]);
}

#[test]
fn a_database_that_is_down_holds_up_no_reload() {
    let (node, port) = (Node::start(""), testkit::free_port());
    let origin = format!("[origin.down]\nurl = 'postgres://app@127.0.0.1:{port}/shop'\n");
    let reply = node.reload(&(origin + &names("id").replace("'db'", "'down'")));
    assert_eq!(reply.json()["added"], json!(["name"]));
}

#[test]
fn pins_outlast_a_change_of_their_cache() {
    let node = Node::start(&names("name"));
    assert_eq!(node.resp().run("SHED.PIN name:1"), ":1");
    assert_eq!(node.reload(&names("id")).status, 200);
    eventually("the pin is loaded unasked", || {
        let inspection = node.http("GET /admin/name/inspect?key=1").json();
        inspection["pinned"] == true && inspection["local"] == true
    });
}

#[test]
fn a_new_certificate_is_shown_to_new_connections_and_its_end_is_a_metric() {
    let (old, folder) = (Certificates::shared(), testkit::Folder::new());
    let key = "-nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -config openssl.cnf";
    let new = Certificates::made_by(&[
        &format!("req -x509 {key} -days 90 -extensions ca -subj /CN=ca -keyout ca.key -out ca.pem"),
        &format!(
            "req -x509 {key} -days 30 -extensions server -subj /CN=server -keyout server.key -out server.pem -CA ca.pem -CAkey ca.key"
        ),
    ]);
    let install = |name, from| folder.write(name, std::fs::read_to_string(from).unwrap());
    let (cert, key) = (install("cert", old.cert()), install("key", old.key()));
    let far = format!("https://127.0.0.1:1?sslcert={}&sslkey={}", cert.display(), key.display());
    let node = Node::start(&format!(
        "tls = {{ cert = {cert:?}, key = {key:?} }}\n[origin.far]\nurl = '{far}'"
    ));
    let days_left = |trusted| {
        let mut stream = tls(node.http_addr, trusted);
        stream.write_all(crate::client::http_bytes("GET /metrics", "").as_bytes()).unwrap();
        let text = Reply::read(stream).body;
        ["server.tls", "origin.far"].map(|setting| {
            let name = format!(
                r#"snowshed_certificate_end_timestamp_seconds{{certificate="{setting}"}} "#
            );
            let end: f64 =
                text.lines().find_map(|line| line.strip_prefix(&name)).unwrap().parse().unwrap();
            ((end - jiff::Timestamp::now().as_second() as f64) / 86_400.0).round()
        })
    };
    let reload = || node.runtime.block_on(node.server.as_ref().unwrap().reload());
    let mut open = Resp(BufReader::new(tls(node.resp_addr, old)));
    assert_eq!(open.run("PING"), "+PONG");

    install("cert", new.cert());
    assert!(reload().unwrap_err().to_string().contains("do not make a usable pair"));
    assert_eq!(days_left(old), [7.0; 2]);
    install("key", new.key());
    reload().unwrap();
    assert_eq!(days_left(&new), [30.0; 2]);
    assert_eq!(Resp(BufReader::new(tls(node.resp_addr, &new))).run("PING"), "+PONG");
    assert_eq!(open.run("GET item:1"), item(1));
}
