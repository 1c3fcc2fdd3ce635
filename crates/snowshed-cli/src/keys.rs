//! Keys from arguments, a file or standard input, read no faster than they are taken.
//!
//! A line that may not be the key that its writer meant is an error: invalidating the wrong key
//! would look just like success.

use std::fs::File;
use std::io::{self, BufRead, BufReader, IsTerminal};
use std::path::PathBuf;

use snowshed::{BoxError, MAX_KEY_BYTES};
use tokio::sync::mpsc::{Receiver, Sender, channel};

/// A key, with room for padding around it.
const MAX_LINE_BYTES: usize = 4 * MAX_KEY_BYTES;

#[derive(clap::Args)]
pub struct KeyArgs {
    /// The cache's name
    pub cache: String,
    /// Keys, without the cache's name. With none and no --file, standard input has one a line.
    /// A cache with no key takes none
    #[arg(value_name = "KEY", allow_negative_numbers = true)]
    keys: Vec<String>,
    /// A UTF-8 file with one key a line; - is standard input
    #[arg(long, short, conflicts_with = "keys")]
    file: Option<PathBuf>,
    /// Take keys as they are, with any outer spaces, quotes, commas, tabs or leading `CACHE:`
    #[arg(long)]
    exact: bool,
}

pub struct Key {
    pub text: String,
    /// Its line, or its place among the arguments, from 1.
    pub number: usize,
    /// The bytes of input up to its end.
    pub offset: u64,
}

pub struct Keys {
    receiver: Receiver<Result<Key, String>>,
    batch_size: usize,
    /// What stopped the reading, kept until the keys before it have been taken.
    failure: Option<String>,
    /// What [`Key::number`] counts.
    pub unit: &'static str,
    /// The input's size in bytes, if it is a plain file.
    pub length: Option<u64>,
}

impl KeyArgs {
    pub fn open(&self, batch_size: usize, is_keyless: bool) -> Result<Keys, BoxError> {
        let (sender, receiver) = channel(batch_size);
        let reader = Reader { sender, prefix: format!("{}:", self.cache), exact: self.exact };
        let mut keys = Keys { receiver, batch_size, failure: None, unit: "line", length: None };
        match &self.file {
            None if is_keyless || !self.keys.is_empty() => {
                keys.unit = "argument";
                let arguments =
                    if self.keys.is_empty() { vec![String::new()] } else { self.keys.clone() };
                std::thread::spawn(move || reader.run(|reader| reader.arguments(arguments)));
            }
            None if io::stdin().is_terminal() => {
                return Err("give keys after the cache's name, in --file or through a pipe".into());
            }
            Some(path) if path.as_os_str() != "-" => {
                let file = File::open(path)
                    .map_err(|error| format!("cannot read {}: {error}", path.display()))?;
                keys.length = Some(file.metadata()?.len()).filter(|&length| length > 0);
                std::thread::spawn(move || reader.run(|reader| reader.lines(BufReader::new(file))));
            }
            _ => drop(std::thread::spawn(|| reader.run(|reader| reader.lines(io::stdin().lock())))),
        }
        Ok(keys)
    }
}

impl Keys {
    /// The keys that have arrived, so that a slow pipe's aren't kept waiting. Empty at the end.
    pub async fn batch(&mut self) -> Result<Vec<Key>, BoxError> {
        let mut arrived = Vec::new();
        self.receiver.recv_many(&mut arrived, self.batch_size).await;
        if let Some(Err(failure)) = arrived.pop_if(|last| last.is_err()) {
            self.failure = Some(failure);
        }
        match &self.failure {
            Some(failure) if arrived.is_empty() => Err(failure.as_str().into()),
            _ => Ok(arrived.into_iter().flatten().collect()),
        }
    }
}

struct Reader {
    sender: Sender<Result<Key, String>>,
    prefix: String,
    exact: bool,
}

impl Reader {
    fn run(self, read: impl FnOnce(&Self) -> Result<(), String>) {
        if let Err(failure) = read(&self) {
            let _ = self.sender.blocking_send(Err(failure));
        }
    }

    fn arguments(&self, arguments: Vec<String>) -> Result<(), String> {
        (1..).zip(arguments).try_for_each(|(number, text)| {
            self.send(Key { text, number, offset: 0 })
                .map_err(|cause| format!("argument {number} {cause}"))
        })
    }

    /// A line ends with LF, CRLF or CR.
    fn lines(&self, input: impl BufRead) -> Result<(), String> {
        let (mut line, mut number, mut previous) = (Vec::new(), 1, 0);
        for (offset, byte) in (1..).zip(input.bytes().chain([Ok(b'\n')])) {
            let failed = move |cause: String| format!("line {number} {cause}");
            let byte = byte.map_err(|error| failed(format!("cannot be read: {error}")))?;
            match (std::mem::replace(&mut previous, byte), byte) {
                (b'\r', b'\n') => {}
                (_, b'\r' | b'\n') => {
                    self.line(&line, number, offset).map_err(failed)?;
                    line.clear();
                    number += 1;
                }
                _ if line.len() < MAX_LINE_BYTES => line.push(byte),
                _ => return Err(failed("is too long for a key; put one key on each line".into())),
            }
        }
        Ok(())
    }

    fn line(&self, line: &[u8], number: usize, offset: u64) -> Result<(), String> {
        let text = str::from_utf8(line).map_err(|_| "is not UTF-8; save the file as that")?;
        // Files that were joined have a byte order mark in the middle.
        let text = text.trim_start_matches('\u{feff}');
        match if self.exact { text } else { text.trim() } {
            "" => Ok(()),
            text => self.send(Key { text: text.into(), number, offset }),
        }
    }

    fn send(&self, key: Key) -> Result<(), String> {
        if key.text.len() > MAX_KEY_BYTES {
            return Err(format!("is too long for a key, which has at most {MAX_KEY_BYTES} bytes"));
        }
        if let Some(doubt) = self.doubt(&key.text) {
            return Err(format!("{doubt}: {:.80?}. If that is the key, add --exact", key.text));
        }
        self.sender.blocking_send(Ok(key)).map_err(|_| "was not taken".into())
    }

    fn doubt(&self, text: &str) -> Option<&'static str> {
        let is_quoted = |mark| text.len() > 1 && text.starts_with(mark) && text.ends_with(mark);
        if self.exact {
            None
        } else if text.contains(|c: char| c == ',' || c.is_control()) {
            Some("has a comma, tab or control character, so it may be more than one key")
        } else if text.starts_with(&self.prefix) {
            Some("begins with the cache's name, which keys are given without")
        } else if is_quoted('"') || is_quoted('\'') {
            Some("is in quotes")
        } else if text.trim() != text {
            Some("has spaces around it")
        } else {
            None
        }
    }
}
