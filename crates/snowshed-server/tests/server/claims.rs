//! Caches on a `client://` origin, whose keys clients claim and fill.

use std::io::Read;

use testkit::eventually;

use crate::client::{Resp, assert_starts, encode};
use crate::node::{Node, item};

const PAGES: &str = r#"
[origin.app]
url = "client://"
timeout = "1m"
queue_wait = "1m"
[cache.page]
origin = "app"
key = { case = "insensitive", pattern = "[a-z0-9]+" }
tags = ["pages", "of:{key}"]
"#;

#[track_caller]
fn token(reply: &str) -> String {
    let token = reply.strip_prefix("[load, ").and_then(|rest| rest.strip_suffix(']'));
    token.unwrap_or_else(|| panic!("{reply} gives no token")).into()
}

#[track_caller]
fn claim(client: &mut Resp, key: &str) -> String {
    token(&client.run(&format!("SHED.CLAIM {key}")))
}

fn send(client: &mut Resp, commands: &[&str]) {
    client.send(commands.iter().map(|command| encode(command.split(' '))).collect::<String>());
}

#[test]
fn a_miss_loads_nothing_until_a_client_claims_and_fills_it() {
    let node = Node::start(PAGES);
    let mut client = node.resp();
    assert_eq!(
        client.pipeline(&["GET page:a", "MGET page:a item:1", "EXISTS page:a"]),
        ["$-1".into(), format!("[$-1, {}]", item(1)), ":0".into()]
    );
    assert_eq!(node.http("GET /v1/page/a").problem(), "404 not-cached");
    assert_eq!(node.http("GET /v1/page?key=a").body, r#"{"a":null}"#);

    let (a, b) = (claim(&mut client, "page:A"), claim(&mut client, "page:b"));
    let (fill, absent) = (format!("SHED.FILL {a} one"), format!("SHED.ABSENT {b}"));
    assert_eq!(
        node.resp().pipeline(&["GET page:a", &fill, &absent, "GET page:a", &fill, "SHED.ABSENT x"]),
        ["$-1", ":1", ":1", "one", ":0", ":0"]
    );
    assert_eq!(
        client.pipeline(&[
            "SHED.CLAIM page:a",
            "GET page:a",
            "Shed.Claim page:b",
            "SHED.CLAIM page:-"
        ]),
        ["[hit, one]", "one", "[absent]", "[absent]"]
    );
    assert_eq!(node.http("GET /v1/page/b").problem(), "404 absent");
    assert_eq!(node.metric("snowshed_fills_refused_total"), 2.0);
    assert_starts(client.run("SHED.CLAIM item:1"), "-ERR cache 'item' is not on a client://");
    assert_starts(client.run("SHED.WARM page:c"), "-ERR");
}

#[test]
fn a_value_is_any_bytes() {
    let node = Node::start(PAGES);
    let mut client = node.resp();
    for (key, value) in [("empty", vec![]), ("bytes", Vec::from_iter(0..=255).repeat(4000))] {
        let token = claim(&mut client, &format!("page:{key}"));
        let bulk = [format!("${}\r\n", value.len()).as_bytes(), &value, b"\r\n"].concat();
        client.send(
            [format!("*3\r\n$9\r\nSHED.FILL\r\n$32\r\n{token}\r\n").as_bytes(), &bulk].concat(),
        );
        assert_eq!(client.reply(), ":1");
        send(&mut client, &[&format!("SHED.CLAIM page:{key}")]);
        let expected = [b"*2\r\n$3\r\nhit\r\n", &bulk[..]].concat();
        let mut got = vec![0; expected.len()];
        client.0.read_exact(&mut got).unwrap();
        assert!(got == expected);
    }
}

#[test]
fn a_fill_has_its_own_tags_and_the_configs_and_a_bad_one_keeps_its_token() {
    let node = Node::start(PAGES);
    let mut client = node.resp();
    for ending in ["SHED.PURGE own", "SHED.PURGE pages", "SHED.PURGE of:a", "DEL item:7"] {
        let fill = format!("SHED.FILL {} one", claim(&mut client, "page:A"));
        // With the two from the config.
        let too_many = (0..9_999).fold("TAGS".to_owned(), |all, tag| all + &format!(" {tag}"));
        for bad in ["EX 5", "TAGS ", &format!("TAGS {}", "x".repeat(2049)), &too_many] {
            assert_starts(client.run(&format!("{fill} {bad}")), "-ERR");
        }
        let fill = format!("{fill} tags own item:7");
        assert_eq!(
            client.pipeline(&[&fill, "SHED.PURGE of:b", "GET page:a", ending, "GET page:a"]),
            [":1", ":1", "one", ":1", "$-1"],
            "{ending}"
        );
    }
}

#[test]
fn a_fill_behind_a_waiting_claim_takes_effect_at_once_whatever_lies_between() {
    let node = Node::start(PAGES);
    let mut client = node.resp();
    send(
        &mut client,
        &["SHED.CLAIM page:a", "SHED.CLAIM page:a", "SHED.CLAIM page:b", "DEL item:1"],
    );
    let a = token(&client.reply());
    // Their replies are more than one write takes.
    let mget = (1..=1000).fold("MGET".to_owned(), |line, id| line + &format!(" item:{id}"));
    send(&mut client, &[&*mget; 20]);
    send(&mut client, &[&format!("SHED.FILL {a} one"), "PING"]);

    assert_eq!(client.reply(), "[hit, one]");
    let b = token(&client.reply());
    assert_eq!(client.reply(), ":1");
    let items = format!("[{}]", Vec::from_iter((1..=1000).map(item)).join(", "));
    (0..20).for_each(|_| assert!(client.reply() == items));
    assert_eq!([client.reply(), client.reply()], [":1", "+PONG"]);
    assert_eq!(client.run(&format!("SHED.FILL {b} two")), ":1");
}

#[test]
fn a_claim_behind_one_that_waits_keeps_nobody_from_its_key() {
    let node = Node::start(PAGES);
    let (mut first, mut second) = (node.resp(), node.resp());
    let a = claim(&mut first, "page:a");
    send(&mut second, &["SHED.CLAIM page:a", "SHED.CLAIM page:b"]);
    eventually("both keys have been claimed", || node.cache("page")["origin_calls"] == 2);
    let b = claim(&mut first, "page:b");
    let fills = [format!("SHED.FILL {b} two"), format!("SHED.FILL {a} one")];
    assert_eq!(first.pipeline(&fills), [":1", ":1"]);
    assert_eq!([second.reply(), second.reply()], ["[hit, one]", "[hit, two]"]);
}

#[test]
fn more_pipelined_claims_than_permits_are_all_answered_as_they_are_filled() {
    let node = Node::start(PAGES);
    let (mut client, mut filler) = (node.resp(), node.resp());
    let claims: Vec<_> = (0..200).map(|key| format!("SHED.CLAIM page:{key}")).collect();
    send(&mut client, &Vec::from_iter(claims.iter().map(String::as_str)));
    for key in 0..200 {
        assert_eq!(filler.run(&format!("SHED.FILL {} v{key}", token(&client.reply()))), ":1");
    }
    assert_eq!(
        client.pipeline(&claims),
        Vec::from_iter((0..200).map(|key| format!("[hit, v{key}]")))
    );
    assert_eq!(node.metric("snowshed_claims_held"), 0.0);
}

#[test]
fn claims_work_in_a_transaction_and_before_quit() {
    let node = Node::start(PAGES);
    let mut client = node.resp();
    let replies = client.pipeline(&["MULTI", "SHED.CLAIM page:a", "PING", "EXEC"]);
    let a = token(replies[3].strip_prefix('[').unwrap().strip_suffix(", +PONG]").unwrap());
    let mut leaving = node.resp();
    send(&mut leaving, &["SHED.CLAIM page:a", "QUIT"]);
    assert_eq!(client.run(&format!("SHED.FILL {a} one")), ":1");
    assert_eq!([(); 3].map(|()| leaving.reply()), ["[hit, one]", "+OK", "closed"]);
}

#[test]
fn a_connection_that_closes_while_it_waits_hands_on_what_it_holds() {
    let node = Node::start(&PAGES.replace("\"1m\"", "\"1h\""));
    let (mut staying, mut leaving) = (node.resp(), node.resp());
    claim(&mut staying, "page:a");
    let lost = claim(&mut leaving, "page:b");
    send(&mut leaving, &["SHED.CLAIM page:a"]);
    send(&mut staying, &["SHED.CLAIM page:b"]);
    drop(leaving);
    let b = token(&staying.reply());
    let fills =
        [format!("SHED.FILL {lost} late"), format!("SHED.FILL {b} two"), "GET page:b".into()];
    assert_eq!(staying.pipeline(&fills), [":0", ":1", "two"]);
    assert_eq!(node.metric("snowshed_claims_abandoned_total"), 1.0);
}

#[test]
fn a_token_ends_at_the_origins_timeout_and_gives_its_permit_back() {
    let node =
        Node::start(&PAGES.replace("timeout = \"1m\"", "timeout = '200ms'\nmax_concurrency = 1"));
    let mut client = node.resp();
    let late = claim(&mut client, "page:a");
    claim(&mut client, "page:b");
    assert_eq!(client.pipeline(&[&format!("SHED.FILL {late} one"), "GET page:a"]), [":0", "$-1"]);
    node.await_metric("snowshed_claims_held", 0.0);
}

#[test]
fn a_failure_goes_to_those_who_wait_and_is_not_cached() {
    let node = Node::start(PAGES);
    let mut client = node.resp();
    send(&mut client, &["SHED.CLAIM page:a", "SHED.CLAIM page:a"]);
    let token = token(&client.reply());
    client.send(encode(["SHED.FAIL", &token, "out of\r\nink"]));
    assert_eq!([client.reply(), client.reply()], ["-ORIGIN out of  ink", ":1"]);
    claim(&mut client, "page:a");
}

#[test]
fn a_connection_that_holds_too_much_behind_a_claim_has_it_refused() {
    let node = Node::start(PAGES);
    let mut client = node.resp();
    let held = claim(&mut client, "page:a");
    let replies = client.pipeline(&["SHED.CLAIM page:a"; 10_000]);
    replies.iter().for_each(|reply| assert_starts(reply, "-OVERLOADED"));

    let echo = format!("ECHO {}", "x".repeat(1 << 20));
    let commands = Vec::from_iter(["SHED.CLAIM page:a"].into_iter().chain([&*echo; 17]));
    let replies = client.pipeline(&commands);
    assert_starts(&replies[0], "-OVERLOADED");
    assert!(replies[1..].iter().all(|reply| *reply == echo[5..]));
    assert_eq!(client.run(&format!("SHED.FILL {held} one")), ":1");
    node.await_metric("snowshed_buffer_bytes", 0.0);
}

#[test]
fn claims_and_fills_need_the_fill_permission_on_their_cache() {
    let node = Node::start(&format!(
        "{PAGES}
        [caller]
        app = {{ token = 'app', can = ['read', 'fill'] }}
        reader = {{ token = 'reader', can = ['read', 'invalidate', 'admin'] }}
        blind = {{ token = 'blind', can = ['fill'] }}
        other = {{ token = 'other', can = ['read', 'fill'], caches = ['item'] }}"
    ));
    let signed_in = |caller: &str| {
        let mut client = node.resp();
        assert_eq!(client.run(&format!("AUTH {caller}")), "+OK");
        client
    };
    let mut app = signed_in("app");
    let token = claim(&mut app, "page:a");
    let endings = [
        format!("SHED.FILL {token} one"),
        format!("SHED.ABSENT {token}"),
        format!("SHED.FAIL {token} x"),
    ];
    for (mut client, code) in [
        (node.resp(), "-NOAUTH"),
        (signed_in("reader"), "-NOPERM"),
        (signed_in("other"), "-NOPERM"),
    ] {
        client.pipeline(&endings).iter().for_each(|reply| assert_starts(reply, code));
    }
    assert_eq!(signed_in("blind").run(&endings[0]), ":1");
    for caller in ["reader", "blind", "other"] {
        assert_starts(signed_in(caller).run("SHED.CLAIM page:a"), "-NOPERM");
    }
    assert_eq!(signed_in("reader").run("GET page:a"), "one");
}

#[test]
fn a_server_that_stops_lets_a_load_finish() {
    let mut node = Node::start(PAGES);
    let (mut client, mut idle) = (node.resp(), node.resp());
    assert_eq!(idle.run("PING"), "+PONG");
    let token = claim(&mut client, "page:a");
    let stopped = node.runtime.spawn(node.server.take().unwrap().shutdown());
    assert_eq!(idle.reply(), "closed");
    assert_eq!(client.run(&format!("SHED.FILL {token} one")), ":1");
    assert_eq!(client.reply(), "closed");
    drop((client, idle));
    node.runtime.block_on(stopped).unwrap();
}

#[test]
fn stale_values_cutovers_and_budgets_of_misses_apply_as_on_any_cache() {
    let node = Node::start(&format!(
        "{PAGES}
        [cache.brief]
        origin = 'app'
        ttl = '50ms'
        stale_for = '1h'
        [cache.rate]
        origin = 'app'
        cutover = {{ schedule = '* * * * * *', timezone = 'UTC', hold = '0s' }}
        [caller]
        app = {{ token = 'app', can = ['read', 'fill'] }}
        thrifty = {{ token = 'thrifty', can = ['read', 'fill'], misses_per_second = 1 }}"
    ));
    let mut client = node.resp();
    client.run("AUTH app");
    for key in ["rate:a", "brief:a"] {
        let fill = format!("SHED.FILL {} old", claim(&mut client, key));
        client.run(&fill);
        eventually("a claim is told to load again", || {
            client.run(&format!("SHED.CLAIM {key}")).starts_with("[load")
        });
    }
    // That load never ends.
    assert_eq!(client.run("SHED.CLAIM brief:a"), "[hit, old]");

    client.run("AUTH thrifty");
    let replies =
        client.pipeline(&Vec::from_iter((0..10).map(|key| format!("SHED.CLAIM page:{key}"))));
    assert_starts(&replies[9], "-THROTTLED");
}
