//! Clients that show what is on the wire.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};

use serde_json::Value;
use testkit::PATIENCE;

#[track_caller]
pub fn assert_starts(text: impl AsRef<str>, start: &str) {
    assert!(text.as_ref().starts_with(start), "{:?} does not start with {start:?}", text.as_ref());
}

pub fn connect(address: SocketAddr) -> TcpStream {
    let stream = TcpStream::connect(address).unwrap();
    stream.set_nodelay(true).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.set_write_timeout(Some(PATIENCE)).unwrap();
    stream
}

pub fn encode<'a>(words: impl IntoIterator<Item = &'a str>) -> String {
    let words: Vec<_> =
        words.into_iter().map(|word| format!("${}\r\n{word}\r\n", word.len())).collect();
    format!("*{}\r\n{}", words.len(), words.concat())
}

pub struct Resp<S = TcpStream>(pub BufReader<S>);

impl Resp {
    pub fn connect(address: SocketAddr) -> Self {
        Self(BufReader::new(connect(address)))
    }
}

impl<S: Read + Write> Resp<S> {
    pub fn send(&mut self, bytes: impl AsRef<[u8]>) {
        self.0.get_mut().write_all(bytes.as_ref()).unwrap();
    }

    /// Runs a command whose words are split at spaces.
    pub fn run(&mut self, command: &str) -> String {
        self.pipeline(&[command]).remove(0)
    }

    /// Sends all the commands in one write, and only then reads.
    pub fn pipeline(&mut self, commands: &[impl AsRef<str>]) -> Vec<String> {
        let encoded = commands.iter().map(|command| encode(command.as_ref().split(' ')));
        self.send(encoded.collect::<String>());
        commands.iter().map(|_| self.reply()).collect()
    }

    /// A bulk string's text, `[a, b]`, `{a, b}`, any other reply's own line, or `closed`.
    pub fn reply(&mut self) -> String {
        let mut line = String::new();
        if self.0.read_line(&mut line).unwrap() == 0 {
            return "closed".into();
        }
        let line = line.strip_suffix("\r\n").unwrap();
        let mut many = |count| (0..count).map(|_| self.reply()).collect::<Vec<_>>().join(", ");
        match (&line[..1], line[1..].parse::<usize>()) {
            ("*", Ok(count)) => format!("[{}]", many(count)),
            ("%", Ok(count)) => format!("{{{}}}", many(2 * count)),
            ("$", Ok(size)) => {
                let mut bytes = vec![0; size + 2];
                self.0.read_exact(&mut bytes).unwrap();
                String::from_utf8(bytes.strip_suffix(b"\r\n").unwrap().to_vec()).unwrap()
            }
            _ => line.into(),
        }
    }
}

pub struct Reply {
    pub status: u16,
    head: String,
    pub body: String,
}

impl Reply {
    /// Reads until the server closes.
    pub fn read(mut stream: impl Read) -> Self {
        let mut text = String::new();
        stream.read_to_string(&mut text).unwrap();
        let (head, body) = text.split_once("\r\n\r\n").unwrap();
        Self { status: head[9..12].parse().unwrap(), head: head.into(), body: body.into() }
    }

    pub fn header(&self, name: &str) -> &str {
        let found = self.head.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "));
        found.unwrap_or_default()
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap()
    }

    /// The status and code of a problem document.
    #[track_caller]
    pub fn problem(&self) -> String {
        assert_eq!(self.header("content-type"), "application/problem+json", "{}", self.body);
        assert_eq!(self.json()["status"], self.status);
        format!("{} {}", self.status, self.json()["code"].as_str().unwrap())
    }
}

pub fn http_bytes(lines: &str, body: &str) -> String {
    let (target, headers) = lines.split_once('\n').unwrap_or((lines, ""));
    let host = if headers.starts_with("host:") { "" } else { "host: localhost:1\r\n" };
    let headers: String = headers.lines().map(|header| format!("{header}\r\n")).collect();
    let length = body.len();
    format!(
        "{target} HTTP/1.1\r\n{host}{headers}connection: close\r\ncontent-length: {length}\r\n\r\n{body}"
    )
}

pub fn request(address: SocketAddr, lines: &str, body: &str) -> Reply {
    let mut stream = connect(address);
    stream.write_all(http_bytes(lines, body).as_bytes()).unwrap();
    Reply::read(stream)
}
