//! The load generator. Requests and replies are made beforehand, so that it is quick, and yet
//! compares every byte of every value.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::task::JoinSet;

use super::wire::{Port, Stream};
use crate::machine::Pid;

pub const CONNECTIONS: usize = 50;
const PASS: Duration = Duration::from_millis(400);

/// What a connection sends at once, and must get back before it sends more.
#[derive(Default)]
pub struct Exchange {
    request: Vec<u8>,
    reply: Vec<u8>,
    requests: usize,
    /// Whether an HTTP head, which differs between servers, comes before the reply.
    has_head: bool,
}

impl Exchange {
    /// Adds a RESP command.
    pub fn command(&mut self, words: &[&str], reply: &str) {
        self.request.extend(format!("*{}\r\n", words.len()).bytes());
        words.iter().for_each(|word| self.request.extend(bulk(word).bytes()));
        self.reply.extend(reply.bytes());
        self.requests += 1;
    }

    /// An HTTP `GET`, with further header lines.
    pub fn http(path: &str, headers: &str, body: &str) -> Self {
        let request = format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n").into();
        Self { request, reply: body.into(), requests: 1, has_head: true }
    }
}

pub fn bulk(text: &str) -> String {
    format!("${}\r\n{text}\r\n", text.len())
}

pub type Script = Arc<[Exchange]>;

struct Connection {
    stream: BufReader<Box<dyn Stream>>,
    received: Vec<u8>,
}

impl Connection {
    async fn make(&mut self, exchange: &Exchange) -> std::io::Result<()> {
        let Self { stream, received } = self;
        stream.write_all(&exchange.request).await?;
        stream.flush().await?;
        if exchange.has_head {
            received.clear();
            while stream.read_until(b'\n', received).await? > "\r\n".len() {}
            assert!(!received.is_empty(), "the server closed the connection");
            assert!(received.starts_with(b"HTTP/1.1 200"), "got {}", received.escape_ascii());
        }
        received.resize(exchange.reply.len(), 0);
        let mut at = 0;
        // Each piece is compared as it comes, or a short error would be waited on for ever.
        while at < received.len() {
            let end = at + stream.read(&mut received[at..]).await?;
            let piece = &received[at..end];
            assert!(end > at, "the server closed the connection");
            assert!(
                *piece == exchange.reply[at..end],
                "got {:.200}",
                piece.escape_ascii().to_string()
            );
            at = end;
        }
        Ok(())
    }
}

/// Open connections to one server.
pub struct Load {
    connections: Vec<Connection>,
    server: Pid,
}

impl Load {
    pub async fn open(port: Port, server: Pid, count: usize) -> Self {
        let mut connections = Vec::new();
        for _ in 0..count {
            let stream = BufReader::new(port.connect().await.expect("connect to the server"));
            connections.push(Connection { stream, received: Vec::new() });
        }
        Self { connections, server }
    }

    /// Makes every exchange at least once.
    pub async fn prime(&mut self, script: &Script) {
        self.run(script, script.len().div_ceil(self.connections.len()), Duration::ZERO).await;
    }

    /// The server's CPU time for each request, over one pass.
    pub async fn cpu_per_request(&mut self, script: &Script) -> f64 {
        let before = self.server.cpu_seconds();
        let requests = self.run(script, 5, PASS).await;
        (self.server.cpu_seconds() - before) / requests as f64
    }

    /// Each connection takes its share of the script, for at least `turns` and at least `time`.
    async fn run(&mut self, script: &Script, turns: usize, time: Duration) -> usize {
        let (mut tasks, end) = (JoinSet::new(), Instant::now() + time);
        let share = script.len().div_ceil(self.connections.len());
        for (index, mut connection) in self.connections.drain(..).enumerate() {
            let script = script.clone();
            tasks.spawn(async move {
                let mut requests = 0;
                for turn in (0..).take_while(|&turn| turn < turns || Instant::now() < end) {
                    let exchange = &script[(index * share + turn) % script.len()];
                    connection.make(exchange).await.expect("an exchange");
                    requests += exchange.requests;
                }
                (connection, requests)
            });
        }
        let ended = tokio::time::timeout(testkit::PATIENCE, tasks.join_all()).await;
        let requests: Vec<usize>;
        (self.connections, requests) = ended.expect("the server answers").into_iter().unzip();
        requests.into_iter().sum()
    }
}
