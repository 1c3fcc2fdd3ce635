//! A log that nobody reads, too many connections, and replies too large to hold all at once.

use std::fs::File;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::os::unix::fs::OpenOptionsExt;
use std::process::Command;

use testkit::{Folder, HttpOrigin, Redis, Signal, eventually};

use crate::client::{Reply, command};
use crate::node::{Node, rows_from, wait_until_whole};

const MIB: usize = 1 << 20;
/// `O_NONBLOCK` on Linux.
const NONBLOCKING: i32 = 0o4000;

#[test]
fn a_node_whose_log_is_a_full_pipe_serves_on_and_counts_its_repeats() {
    const FAILURES: usize = 200;
    let (redis, origin, folder) = (Redis::start(), HttpOrigin::start(), Folder::new());
    let path = folder.path().join("log");
    assert!(Command::new("mkfifo").arg(&path).status().unwrap().success());
    let mut pipe =
        File::options().read(true).write(true).custom_flags(NONBLOCKING).open(&path).unwrap();
    let config = rows_from(&origin, "max_concurrency = 2");
    let nodes =
        [Node::logging_to(&path, &redis.url(), &config), Node::start(&redis.url(), &config)];
    wait_until_whole(&nodes);
    while pipe.write(b"\n").is_ok() {}

    // A success after each failure keeps the breaker closed.
    let mut clients = nodes.each_ref().map(Node::client);
    for key in 0..FAILURES {
        origin.set_failing(true);
        assert!(clients[0].call(&format!("GET row:bad{key}")).is_error("ORIGIN"));
        origin.set_failing(false);
        for (node, client) in clients.iter_mut().enumerate() {
            assert_eq!(client.call(&format!("GET row:{node}-{key}")), Reply::Nil);
        }
    }

    let mut log = Vec::new();
    let mut read_until = |text: &str| {
        eventually(text, || {
            let _would_block = pipe.read_to_end(&mut log);
            String::from_utf8_lossy(&log).contains(text)
        })
    };
    read_until("a load failed");
    nodes[0].process().signal(Signal::TERM);
    read_until("more times");
    nodes[0].process().wait();
    read_until("stopped");
    let log = String::from_utf8(log).unwrap();
    let failures: Vec<_> = log.lines().filter(|line| line.contains("a load failed")).collect();
    let times = |line: &&str| match line.split_once("repeated ") {
        Some((_, rest)) => rest.split(' ').next().unwrap().parse().unwrap(),
        None => 1,
    };
    assert_eq!(failures.iter().map(times).sum::<usize>(), FAILURES, "{failures:#?}");
    assert!(failures.len() < FAILURES / 4, "{failures:#?}");
}

#[test]
fn probes_and_metrics_answer_when_max_connections_is_reached() {
    let (redis, origin) = (Redis::start(), HttpOrigin::start());
    let config = format!("server.max_connections = 5\n{}", rows_from(&origin, ""));
    let node = Node::start(&redis.url(), &config);
    node.process().wait_for_output("ready");
    let mut clients: Vec<_> = (0..5).map(|_| node.client()).collect();
    clients.iter_mut().for_each(|client| assert_eq!(client.call("PING"), Reply::text("PONG")));

    assert!(node.client().receive().unwrap().is_error("ERR max number of clients"));
    for _ in 0..3 {
        for path in ["/healthz", "/readyz", "/metrics"] {
            eventually(path, || node.get(path).starts_with("HTTP/1.1 200"));
        }
        let refusal = node.get("/v1/row/1");
        assert!(refusal.starts_with("HTTP/1.1 503") && refusal.contains("max_connections"));
    }
    assert_eq!(origin.total_loads(), 0);
}

/// A node with the default limits on memory, whose cache `big` has a value of `size` bytes for every key.
fn node_with_values_of(size: usize) -> (Node, Redis, HttpOrigin) {
    // Redis keeps few of them, which spares the machine that runs this.
    let (redis, origin) = (Redis::start(), HttpOrigin::start());
    redis.command(&["CONFIG", "SET", "maxmemory", "200mb", "maxmemory-policy", "volatile-ttl"]);
    origin.set("big", "x".repeat(size));
    let big = "cache.big = { origin = 'table', path = '/rows/big?key={key}' }";
    // However busy the machine, no client runs out of time, and so none makes room that way.
    let config = format!(
        "server.client_timeout = '1h'\n{big}\n{}",
        rows_from(&origin, "queue_wait = '60s'")
    );
    let node = Node::start(&redis.url(), &config);
    wait_until_whole(std::slice::from_ref(&node));
    (node, redis, origin)
}

#[track_caller]
pub fn assert_stayed_within_its_memory(node: &Node) {
    let status = std::fs::read_to_string(format!("/proc/{}/status", node.process().id())).unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    let peak = peak.trim_end_matches("kB").trim().parse::<usize>().unwrap() * 1024 / MIB;
    let memory = node.status()["memory_limit"].as_u64().unwrap() as usize / MIB;
    println!("at most {peak} MiB were resident, with `memory` at {memory} MiB");
    assert!(peak <= memory + 512, "{peak} MiB");
}

#[test]
fn clients_that_do_not_read_large_replies_neither_fill_memory_nor_starve_those_that_do() {
    const SIZE: usize = 4_000_000;
    const CLIENTS: usize = 300;
    let (node, _redis, origin) = node_with_values_of(SIZE);
    let value = Reply::text("x".repeat(SIZE));
    let mut reader = node.client();
    assert!(reader.call("GET big:first") == value);

    // Each asks twice, since the kernel's own buffers can take one reply.
    let ask = |key: usize| {
        let (port, request) = match key % 2 {
            0 => (node.port, format!("GET big:{key}\r\n")),
            _ => (node.http_port, format!("GET /v1/big/{key} HTTP/1.1\r\nhost: localhost\r\n\r\n")),
        };
        let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap();
        stream.write_all(request.repeat(2).as_bytes()).unwrap();
        stream
    };
    let _stalled: Vec<_> = (0..CLIENTS).map(ask).collect();
    for answered in (30..=CLIENTS).step_by(30) {
        eventually("more clients are answered", || origin.total_loads() > answered);
        assert!(reader.call("GET big:first") == value, "after {answered} clients");
    }
    assert!(reader.call("GET big:last") == value);
    assert_stayed_within_its_memory(&node);
}

#[test]
fn large_rows_that_follow_small_ones_stay_within_memory_and_a_retry_gets_them() {
    const SIZE: usize = 4_000_000;
    let (node, _redis, origin) = node_with_values_of(1);
    assert_eq!(node.call(&command("MGET", "big", 0..200)).items().len(), 200);
    origin.set("big", "x".repeat(SIZE));
    let mget = command("MGET", "big", 200..400);
    assert!(node.call(&mget).is_error("OVERLOADED"));
    assert_stayed_within_its_memory(&node);
    let value = Reply::text("x".repeat(SIZE));
    assert!(node.call(&command("MGET", "big", 350..400)).items() == vec![value; 50]);
}

#[test]
fn a_new_node_answers_an_mget_of_a_thousand_large_cold_rows_within_its_memory() {
    const SIZE: usize = 1_000_000;
    let (node, _redis, origin) = node_with_values_of(SIZE);
    let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, node.port)).unwrap();
    stream.set_read_timeout(Some(testkit::PATIENCE)).unwrap();
    stream.write_all(format!("{}\r\n", command("MGET", "big", 0..1000)).as_bytes()).unwrap();

    let mut expect = |bytes: &[u8]| {
        let mut got = vec![0; bytes.len()];
        stream.read_exact(&mut got).unwrap();
        assert!(got == bytes, "{}", got[..got.len().min(200)].escape_ascii());
    };
    expect(b"*1000\r\n");
    let element = format!("${SIZE}\r\n{}\r\n", "x".repeat(SIZE));
    (0..1000).for_each(|_| expect(element.as_bytes()));
    assert_eq!(origin.total_loads(), 1000);
    assert_stayed_within_its_memory(&node);
}
