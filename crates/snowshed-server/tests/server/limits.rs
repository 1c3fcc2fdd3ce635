//! Clients that send too much, too slowly, or never read.

use std::io::{Read, Write};
use std::time::Duration;

use testkit::eventually;

use crate::client::{Reply, assert_starts, connect, encode, http_bytes};
use crate::node::{Node, item};

const RESP_DROPPED: &str = r#"snowshed_connections_dropped_total{protocol="resp"}"#;
const HTTP_DROPPED: &str = r#"snowshed_connections_dropped_total{protocol="http"}"#;

#[test]
fn a_malformed_or_oversized_frame_is_refused_at_its_header_after_earlier_replies() {
    let node = Node::start("");
    let endless_line = "a".repeat(70_000);
    for (frame, cause) in [
        ("*2\r\n$3\r\nGET\r\n$999999999\r\n", "the command is longer than 16777216 bytes"),
        ("*999999999\r\n", "the command has more than"),
        ("*1\r\n$-1\r\n", "invalid length"),
        ("*99999999999999999999999", "invalid length"),
        ("*1\r\n*1\r\n", "expected a bulk string"),
        ("*1\r\n$1\r\nabc\r\n", "expected a bulk string"),
        (&endless_line, "the command is longer than 65536 bytes"),
    ] {
        let mut client = node.resp();
        client.send(format!("GET item:1\r\n{frame}"));
        assert_eq!(client.reply(), item(1));
        assert_starts(client.reply(), &format!("-ERR Protocol error: {cause}"));
        assert_eq!(client.reply(), "closed");
    }
}

#[test]
fn a_stranger_may_send_only_small_commands_and_not_stay() {
    let node = Node::start("client_timeout = '1s'\n[caller.web]\ntoken = 't'");
    let mut silent = node.resp();
    let mut large = node.resp();
    large.send("*2\r\n$4\r\nAUTH\r\n$100000\r\n");
    assert_starts(large.reply(), "-ERR Protocol error: the command is longer than 65536");
    assert_starts(silent.reply(), "-NOAUTH");
    assert_eq!(silent.reply(), "closed");
}

#[test]
fn clients_that_trickle_are_dropped_and_idle_ones_are_not() {
    let node = Node::start("client_timeout = '1s'");
    let mut idle = node.resp();
    let (mut resp, mut http) = (connect(node.resp_addr), connect(node.http_addr));
    let mut body = connect(node.http_addr);
    resp.write_all(b"*1\r\n$60000\r\n").unwrap();
    http.write_all(b"GET /v1/item/1 HTTP/1.1\r\nx: ").unwrap();
    body.write_all(http_bytes("POST /admin/item/warm", "[1]").trim_end_matches(']').as_bytes())
        .unwrap();
    eventually("both are dropped", || {
        std::thread::sleep(Duration::from_millis(20));
        [&mut resp, &mut http].map(|stream| stream.write_all(b"a").is_err()) == [true, true]
    });
    assert_eq!(Reply::read(body).problem(), "408 timeout");
    assert_eq!(idle.run("PING"), "+PONG");
}

#[test]
fn clients_that_never_read_large_values_are_dropped_while_others_are_served() {
    let node = Node::start("client_timeout = '1s'");
    node.api.set("big", "x".repeat(1 << 20));
    assert_eq!(node.resp().run("GET row:big").len(), 1 << 20);

    // 100 GiB of replies, if the server were to gather them.
    let mut resp = node.resp();
    resp.send(encode(["MGET"].into_iter().chain(vec!["row:big"; 100_000])));
    let mut http = connect(node.http_addr);
    let request = "GET /v1/row/big HTTP/1.1\r\nhost: localhost\r\n\r\n";
    http.write_all(request.repeat(200).as_bytes()).unwrap();
    assert_eq!(node.resp().run("GET item:1"), item(1));
    node.await_metric(RESP_DROPPED, 1.0);
    node.await_metric(HTTP_DROPPED, 1.0);
    node.await_metric("snowshed_buffer_bytes", 0.0);
    assert!(node.metric("process_resident_memory_bytes") < 2e9);
}

#[test]
fn misses_of_large_values_are_loaded_only_as_fast_as_they_are_read() {
    let node = Node::start(
        "client_timeout = '1s'
        [cache.big]
        origin = 'db'
        query = 'SELECT id, hex(zeroblob(500000)) AS text FROM items WHERE id IN (:keys)'
        key.type = 'int'",
    );
    let mut client = node.resp();
    assert!(client.run("GET big:1").len() > 1_000_000);
    let keys: Vec<_> = (2..1000).map(|id| format!("big:{id}")).collect();
    client.send(encode(["MGET"].into_iter().chain(keys.iter().map(String::as_str))));
    node.await_metric(RESP_DROPPED, 1.0);
    assert!(node.cache("big")["keys_loaded"].as_u64().unwrap() < 100);
}

#[test]
fn a_pipeline_larger_than_the_sockets_hold_can_be_sent_before_any_of_it_is_read() {
    let node = Node::start("");
    node.api.set("big", "b".repeat(20_000));
    let word = "w".repeat(10_000);
    let echo = format!("ECHO {word}");
    let replies = node.resp().pipeline(&[&echo, "GET row:big"].repeat(3000));
    assert!(replies.chunks(2).all(|pair| pair[0] == word && pair[1].len() == 20_000));
    node.await_metric("snowshed_buffer_bytes", 0.0);
}

#[test]
fn oversized_http_requests_are_refused_before_they_are_read() {
    let node = Node::start("");
    let mut stream = connect(node.http_addr);
    let head =
        "POST /admin/item/warm HTTP/1.1\r\nhost: localhost\r\ncontent-length: 99999999\r\n\r\n";
    stream.write_all(head.as_bytes()).unwrap();
    assert_eq!(Reply::read(stream).problem(), "413 too-large");
    assert_eq!(node.http(&format!("GET /healthz\nx: {}", "a".repeat(300_000))).status, 431);
    let keys: String = (0..1001).map(|id| format!("key={id}&")).collect();
    assert_eq!(node.http(&format!("GET /v1/item?{keys}")).problem(), "400 bad-request");
}

#[test]
fn connections_past_the_limit_are_told_so_until_one_closes() {
    let node = Node::start("max_connections = 3");
    let mut clients: Vec<_> = (0..3).map(|_| node.resp()).collect();
    clients.iter_mut().for_each(|client| assert_eq!(client.run("PING"), "+PONG"));
    assert_eq!(node.resp().reply(), "-ERR max number of clients reached");
    assert_eq!(node.http("GET /v1/item/1").problem(), "503 overloaded");
    clients.pop();
    eventually("there is room again", || {
        let (mut stream, mut reply) = (connect(node.resp_addr), [0; 5]);
        let asked = stream.write_all(b"PING\r\n").and_then(|()| stream.read_exact(&mut reply));
        asked.is_ok() && reply == *b"+PONG"
    });
}
