use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::net::TcpStream;
use std::time::Duration;

use testkit::{PATIENCE, Proxy, Redis, eventually};

struct Client(BufReader<TcpStream>);

impl Client {
    fn sending(proxy: &Proxy, text: &str) -> Self {
        let mut client =
            Self(BufReader::new(TcpStream::connect(("127.0.0.1", proxy.port())).unwrap()));
        client.send(text);
        client
    }

    fn send(&mut self, text: &str) {
        self.0.get_mut().write_all(text.as_bytes()).unwrap();
    }

    /// The next line, `"closed"`, or `"silent"` if nothing comes in time.
    fn reply_within(&mut self, wait: Duration) -> String {
        self.0.get_ref().set_read_timeout(Some(wait)).unwrap();
        let mut line = String::new();
        match self.0.read_line(&mut line) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => "silent".into(),
            Ok(0) | Err(_) => "closed".into(),
            Ok(_) => line.trim().into(),
        }
    }

    fn reply(&mut self) -> String {
        self.reply_within(PATIENCE)
    }

    fn is_silent(&mut self) -> bool {
        self.reply_within(Duration::from_millis(100)) == "silent"
    }
}

fn proxied_redis() -> (Redis, Proxy) {
    let redis = Redis::start();
    let proxy = Proxy::to(redis.port());
    (redis, proxy)
}

#[test]
fn connections_are_stranded_cut_refused_and_restored() {
    let (_redis, proxy) = proxied_redis();
    let mut client = Client::sending(&proxy, "INCR n\n");
    assert_eq!(client.reply(), ":1");
    proxy.strand();
    client.send("INCR n\n");
    assert!(client.is_silent());
    assert_eq!(Client::sending(&proxy, "INCR n\n").reply(), ":2");
    proxy.cut();
    assert_eq!(client.reply(), "closed");

    proxy.refuse();
    eventually("it refuses", || TcpStream::connect(("127.0.0.1", proxy.port())).is_err());
    proxy.restore();
    assert_eq!(Client::sending(&proxy, "INCR n\n").reply(), ":3");
}

#[test]
fn what_is_held_arrives_on_release() {
    let (redis, proxy) = proxied_redis();
    proxy.silence();
    let mut client = Client::sending(&proxy, "INCR n\n");
    assert!(client.is_silent());
    assert_eq!(redis.command(&["GET", "n"]), "");
    proxy.release();
    assert_eq!(client.reply(), ":1");

    proxy.hold_replies();
    client.send("INCR n\n");
    eventually("the request arrives", || redis.command(&["GET", "n"]) == "2");
    assert!(client.is_silent());
    proxy.release();
    assert_eq!(client.reply(), ":2");
}

#[test]
fn one_request_or_reply_is_held_while_others_pass() {
    let (redis, proxy) = proxied_redis();
    let held = proxy.hold_next("INCR");
    let mut late = Client::sending(&proxy, "INCR n\n");
    eventually("the request is held", || held.tripped());
    proxy.hold_next_reply("INCR");
    let mut unanswered = Client::sending(&proxy, "INCR n\n");
    eventually("the second request arrives", || redis.command(&["GET", "n"]) == "1");
    assert_eq!(Client::sending(&proxy, "INCR n\n").reply(), ":2");
    assert!(unanswered.is_silent());
    proxy.release();
    assert_eq!([unanswered.reply(), late.reply()], [":1", ":3"]);
}

#[test]
fn a_pattern_fails_one_request_even_when_split_in_two() {
    let (redis, proxy) = proxied_redis();
    let increments = proxy.count("INCR");
    proxy.fail_next("INCR");
    let mut client = Client::sending(&proxy, "IN");
    eventually("the first half passes", || proxy.requests() == 1);
    client.send("CR n\n");
    assert_eq!(client.reply(), "closed");
    assert_eq!(redis.command(&["GET", "n"]), "");

    assert_eq!(Client::sending(&proxy, "INCR n\nINCR n\n").reply(), ":1");
    assert_eq!(increments.hits(), 3);
}
