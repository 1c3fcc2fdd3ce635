use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::Duration;

use testkit::{CountingOrigin, HttpOrigin, OriginDown};

#[tokio::test(start_paused = true)]
async fn a_gated_load_is_overtaken_and_returns_the_row_it_read() {
    let origin = CountingOrigin::with_rows([("a", "old")]);
    let gate = origin.gate_next();
    let slow = tokio::spawn({
        let origin = origin.clone();
        async move { origin.load("a").await }
    });
    gate.reached().await;
    origin.set("a", "new");
    assert_eq!(origin.load_many(["a", "b"]).await, Ok([("a".into(), "new".into())].into()));
    gate.release();
    assert_eq!(slow.await.unwrap(), Ok(Some("old".into())));
    assert_eq!(
        (origin.calls(), origin.loads("a"), origin.total_loads(), origin.peak_concurrency()),
        (2, 2, 3, 2)
    );
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_load_stops_running_and_a_failing_one_fails() {
    let origin = CountingOrigin::new();
    origin.set_delay(Duration::from_secs(5));
    assert!(tokio::time::timeout(Duration::from_secs(4), origin.load(1)).await.is_err());
    assert_eq!(origin.running(), 0);
    origin.set_failing(true);
    assert_eq!(origin.load(1).await, Err(OriginDown));
}

#[test]
fn the_table_is_served_over_http() {
    let origin = HttpOrigin::start();
    origin.set("a b", "1");
    let get = |path: &str| {
        let mut stream = TcpStream::connect(("127.0.0.1", origin.port())).unwrap();
        write!(stream, "GET {path} HTTP/1.1\r\nhost: localhost\r\n\r\n").unwrap();
        stream.shutdown(Shutdown::Write).unwrap();
        let mut response = String::new();
        stream.read_to_string(&mut response).unwrap();
        format!("{} {}", &response[9..12], response.split_once("\r\n\r\n").unwrap().1)
    };
    assert_eq!([get("/rows/a%20b"), get("/rows/c"), get("/keys")], ["200 1", "404 ", "200 a b\n"]);
    origin.set_failing(true);
    assert_eq!(get("/rows/c"), "500 the origin is down");
    assert_eq!(origin.calls(), 3);
}
