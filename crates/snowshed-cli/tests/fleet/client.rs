//! A RESP client with no handshake, whose commands can be sent before their replies are read.

use std::fmt::Display;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpStream};

use testkit::PATIENCE;

#[derive(Clone, Debug, PartialEq)]
pub enum Reply {
    /// A string, a status or a number.
    Text(String),
    Nil,
    Error(String),
    Array(Vec<Reply>),
}

#[derive(Debug)]
pub enum Claimed {
    /// `None` for an absence.
    Value(Option<String>),
    /// The token.
    Load(String),
}

impl Reply {
    /// Reads the reply to a `SHED.CLAIM`. Any other is the error.
    pub fn claimed(self) -> Result<Claimed, Self> {
        let Self::Array(items) = &self else { return Err(self) };
        match &items[..] {
            [Self::Text(word)] if word == "absent" => Ok(Claimed::Value(None)),
            [Self::Text(word), Self::Text(value)] if word == "hit" => {
                Ok(Claimed::Value(Some(value.clone())))
            }
            [Self::Text(word), Self::Text(token)] if word == "load" => {
                Ok(Claimed::Load(token.clone()))
            }
            _ => Err(self),
        }
    }

    pub fn text(text: impl ToString) -> Self {
        Self::Text(text.to_string())
    }

    pub fn is_error(&self, code: &str) -> bool {
        matches!(self, Self::Error(error) if error.starts_with(code))
    }

    /// A column of a row from an SQL origin.
    #[track_caller]
    pub fn number(&self, column: &str) -> u64 {
        let Self::Text(row) = self else { panic!("expected a row, got {self:?}") };
        serde_json::from_str::<serde_json::Value>(row).unwrap()[column].as_u64().unwrap()
    }

    /// The outcome of each of an `MGET`'s `keys`. If the command failed, all of them have its error.
    #[track_caller]
    pub fn outcomes(self, keys: usize) -> Vec<Reply> {
        if matches!(self, Self::Error(_)) { vec![self; keys] } else { self.items() }
    }

    #[track_caller]
    pub fn items(self) -> Vec<Reply> {
        let Self::Array(items) = self else { panic!("expected an array, got {self:?}") };
        items
    }
}

/// `VERB CACHE:KEY CACHE:KEY ...`
pub fn command(verb: &str, cache: &str, keys: impl IntoIterator<Item = impl Display>) -> String {
    keys.into_iter().fold(verb.to_owned(), |line, key| line + &format!(" {cache}:{key}"))
}

pub struct Client(BufReader<TcpStream>);

impl Client {
    pub fn connect(port: u16) -> io::Result<Self> {
        let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
        stream.set_read_timeout(Some(PATIENCE))?;
        Ok(Self(BufReader::new(stream)))
    }

    #[track_caller]
    pub fn call(&mut self, command: &str) -> Reply {
        self.try_call(command).unwrap()
    }

    pub fn try_call(&mut self, command: &str) -> io::Result<Reply> {
        self.send(command)?;
        self.receive()
    }

    pub fn send(&mut self, command: &str) -> io::Result<()> {
        self.0.get_mut().write_all(format!("{command}\r\n").as_bytes())
    }

    pub fn receive(&mut self) -> io::Result<Reply> {
        let mut line = String::new();
        self.0.read_line(&mut line)?;
        let line = line.strip_suffix("\r\n").ok_or(io::ErrorKind::UnexpectedEof)?;
        Ok(match line.split_at(1) {
            ("+" | ":", text) => Reply::text(text),
            ("-", error) => Reply::Error(error.to_owned()),
            ("$", "-1") => Reply::Nil,
            ("$", length) => {
                let mut bytes = vec![0; length.parse::<usize>().unwrap() + 2];
                self.0.read_exact(&mut bytes)?;
                Reply::text(str::from_utf8(&bytes[..bytes.len() - 2]).unwrap())
            }
            ("*", length) => {
                let items = (0..length.parse().unwrap()).map(|_: usize| self.receive());
                Reply::Array(items.collect::<io::Result<_>>()?)
            }
            _ => panic!("not RESP: {line}"),
        })
    }
}
