//! A stand-in for Redis 6.2, so that the tests need only one Redis installed. It knows only the commands with which a
//! node starts, and answers them as 6.2.6 does.

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use crate::listener::Listener;
use crate::port::Port;

/// A mock of Redis 6.2.
pub struct OldRedis {
    _listener: Listener,
    port: Port,
}

impl OldRedis {
    /// Starts it on a free loopback port.
    pub fn start() -> Self {
        let port = Port::claim();
        Self { _listener: Listener::open(port.number, serve), port }
    }

    /// `redis://127.0.0.1:PORT`.
    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port.number)
    }
}

async fn serve(stream: TcpStream) -> std::io::Result<()> {
    let mut stream = BufReader::new(stream);
    loop {
        let mut words = Vec::new();
        for _ in 0..read_length(&mut stream).await? {
            let mut word = vec![0; read_length(&mut stream).await? + 2];
            stream.read_exact(&mut word).await?;
            words.push(word);
        }
        let reply = match words[0].trim_ascii_end() {
            b"INFO" => "$42\r\nredis_version:6.2.6\r\nredis_mode:standalone",
            b"EVALSHA" => "-NOSCRIPT No matching script. Please use EVAL.",
            b"SCRIPT" | b"EVAL" => {
                "-ERR Error compiling script (new function): user_script:1: unexpected symbol near '#'"
            }
            _ => "-ERR unknown command",
        };
        stream.write_all(format!("{reply}\r\n").as_bytes()).await?;
    }
}

/// The number in a line such as `*3` or `$4`.
async fn read_length(stream: &mut BufReader<TcpStream>) -> std::io::Result<usize> {
    let mut line = String::new();
    stream.read_line(&mut line).await?;
    line.get(1..).unwrap_or_default().trim().parse().map_err(std::io::Error::other)
}
