//! Two processes of the example, on one PostgreSQL and one Redis.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use testkit::{PATIENCE, Postgres, Process, Redis, free_port};

/// The status and the body.
fn request(port: u16, method: &str, body: &str) -> String {
    let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    let head = "host: localhost\r\nconnection: close\r\ncontent-type: application/json";
    let length = body.len();
    write!(
        stream,
        "{method} /products/42 HTTP/1.1\r\n{head}\r\ncontent-length: {length}\r\n\r\n{body}"
    )
    .unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).unwrap();
    format!("{}{}", &response[9..12], response.split_once("\r\n\r\n").unwrap().1)
}

#[test]
fn a_write_through_one_node_is_read_on_the_other_and_then_cached() {
    let (database, redis) = (Postgres::shared().database(), Redis::start());
    let ports @ [one, other] = [free_port(), free_port()];
    let _nodes = ports.map(|port| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_shop"));
        command.env("DATABASE_URL", database.url()).env("REDIS_URL", redis.url());
        let node = Process::spawn(command.env("LISTEN", format!("127.0.0.1:{port}")));
        node.wait_for_output("listening");
        node
    });

    assert_eq!(request(other, "GET", ""), "404");
    for product in [r#"{"name":"Kettle","cents":2500}"#, r#"{"name":"Kettle","cents":1900}"#] {
        assert_eq!(request(one, "PUT", product), "204");
        assert_eq!(request(other, "GET", ""), format!("200{product}"));
    }
    testkit::eventually("both nodes answer without a query", || {
        database.reset_usage();
        ports.iter().for_each(|&port| assert!(request(port, "GET", "").contains("1900")));
        database.usage("FROM shop_products").queries == 0
    });
}
