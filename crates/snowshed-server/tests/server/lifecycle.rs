//! Starting, TLS, the demo, and stopping.

use std::io::{BufReader, Write};
use std::net::{SocketAddr, TcpStream};
use std::pin::pin;
use std::sync::Arc;

use futures_util::FutureExt;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use snowshed_server::{Demo, Server};
use testkit::{Certificates, Redis, eventually};

use crate::client::{Reply, Resp, assert_starts, connect, http_bytes, request};
use crate::node::{Node, item, runtime};

pub fn tls(
    address: SocketAddr,
    trusted: &Certificates,
) -> StreamOwned<ClientConnection, TcpStream> {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(trusted.ca()).unwrap()).unwrap();
    #[allow(deprecated, reason = "the one provider is `ring`")]
    let config = ClientConfig::builder().with_root_certificates(roots).with_no_client_auth();
    let session = ClientConnection::new(Arc::new(config), "localhost".try_into().unwrap());
    StreamOwned::new(session.unwrap(), connect(address))
}

#[test]
fn both_ports_speak_tls() {
    let (cert, key) = (Certificates::shared().cert(), Certificates::shared().key());
    let node = Node::start(&format!("tls = {{ cert = {cert:?}, key = {key:?} }}"));
    let big = "x".repeat(3 << 20);
    node.api.set("big", &big);
    let mut client = Resp(BufReader::new(tls(node.resp_addr, Certificates::shared())));
    assert!(client.pipeline(&["GET row:big", "GET item:1"]) == [&*big, &item(1)]);
    let mut stream = tls(node.http_addr, Certificates::shared());
    stream.write_all(http_bytes("GET /v1/row/big", "").as_bytes()).unwrap();
    assert!(Reply::read(stream).body == big);
}

#[test]
fn shutdown_answers_the_requests_under_way_then_leaves_the_fleet() {
    let redis = Redis::start();
    let store = format!("[store]\nurl = '{}'\nliveness = '10s'", redis.url());
    let (mut node, peer) = (Node::start(&store), Node::start(&store));
    peer.await_metric("snowshed_nodes", 2.0);
    node.api.set("a", "first");
    node.api.set("b", "second");
    let gate = node.api.gate();
    let (mut idle, mut resp, mut http) = (node.resp(), node.resp(), connect(node.http_addr));
    assert_eq!(idle.run("PING"), "+PONG");
    resp.send("GET row:a\r\n");
    http.write_all(b"GET /v1/row/b HTTP/1.1\r\nhost: localhost\r\n\r\n").unwrap();
    node.runtime.block_on(gate.reached_by(2));

    let server = node.server.take().unwrap();
    let shed = server.shed().clone();
    let stopping = node.runtime.spawn(server.shutdown());
    assert_eq!(idle.reply(), "closed");
    assert!(!stopping.is_finished());
    gate.release();
    assert_eq!([resp.reply(), resp.reply()], ["first", "closed"]);
    assert_eq!(Reply::read(http).body, "second");
    node.runtime.block_on(stopping).unwrap();
    assert!(!shed.status().attached);
    peer.await_metric("snowshed_nodes", 1.0);
}

#[test]
fn requests_that_are_sent_as_the_ports_close_are_answered() {
    let mut node = Node::start("");
    let mut resp: Vec<_> = (0..20).map(|_| node.resp()).collect();
    let mut http: Vec<_> = (0..20).map(|_| connect(node.http_addr)).collect();
    // It is polled only once, so its wait for last requests never ends.
    let mut stopping = pin!(node.server.take().unwrap().shutdown());
    node.runtime.block_on(async { assert!((&mut stopping).now_or_never().is_none()) });
    eventually("the ports are closed", || {
        [node.resp_addr, node.http_addr].iter().all(|port| TcpStream::connect(port).is_err())
    });
    for (resp, mut http) in resp.iter_mut().zip(http.drain(..)) {
        assert_eq!(resp.run("PING"), "+PONG");
        assert_eq!(resp.reply(), "closed");
        http.write_all(b"GET /v1/item/1 HTTP/1.1\r\nhost: localhost\r\n\r\n").unwrap();
        assert_eq!(Reply::read(http).body, item(1));
    }
}

#[test]
fn a_node_that_withdraws_is_not_ready_but_serves_and_ends_each_http_connection() {
    let node = Node::start("shutdown_delay = '0s'");
    eventually("it is ready", || node.http("GET /readyz").status == 200);
    node.runtime.block_on(node.server.as_ref().unwrap().withdraw());
    assert_eq!([node.http("GET /readyz").status, node.http("GET /healthz").status], [503, 200]);
    assert_eq!(node.resp().run("GET item:1"), item(1));
    let mut http = connect(node.http_addr);
    http.write_all(b"GET /v1/item/1 HTTP/1.1\r\nhost: localhost\r\n\r\n").unwrap();
    let reply = Reply::read(http);
    assert_eq!((reply.header("connection"), &reply.body), ("close", &item(1)));
}

#[test]
fn the_demo_serves_products_behind_a_filter_and_this_minutes_rate() {
    let runtime = runtime();
    let demo = runtime.block_on(Demo::create()).unwrap();
    let mut config = demo.config().unwrap();
    config.server.resp.set_port(0);
    config.server.http.set_port(0);
    let server = runtime.block_on(Server::start(config)).unwrap();
    let get = |path: &str| request(server.http_addr(), &format!("GET {path}"), "");
    eventually("the demo is ready", || get("/readyz").status == 200);

    let mut client = Resp::connect(server.resp_addr());
    let kettle = r#"{"id":42,"name":"Moss kettle 42","price":159.97,"stock":52}"#;
    assert_eq!(client.run("GET product:42"), kettle);
    assert_eq!(client.run("EXISTS product:0 product:1 product:100000 product:100001"), ":2");
    let mut missing = (200_000..200_100).map(|id| get(&format!("/v1/product/{id}")));
    assert!(missing.any(|reply| reply.header("cache-status") == "snowshed; hit; detail=filter"));

    let minute = || jiff::Timestamp::now().strftime("%FT%H:%M:00Z").to_string();
    let (before, rate, after) = (minute(), get("/v1/rate/7").json(), minute());
    assert!(rate["since"] == before || rate["since"] == after, "{rate}");
}

#[test]
fn a_port_that_is_taken_or_open_to_the_world_stops_the_start() {
    let node = Node::start("");
    let folder = testkit::Folder::new();
    let file = folder.write("snowshed.toml", crate::config::MINIMAL);
    for (address, cause) in
        [(node.resp_addr, "in use"), (([0, 0, 0, 0], 0).into(), "only on loopback")]
    {
        let mut config = snowshed_server::Config::read(&file).unwrap();
        config.server.resp = address;
        let error = node.runtime.block_on(Server::start(config)).err().unwrap().to_string();
        assert_starts(&error, &format!("cannot listen on {address} for RESP"));
        assert!(error.contains(cause), "{error}");
    }
}
