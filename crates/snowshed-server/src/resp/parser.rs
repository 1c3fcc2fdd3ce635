//! Splits a client's bytes into commands. It copies nothing, and resumes where it stopped, so a
//! command costs the same however finely it is cut up.

use std::ops::Range;

use crate::limits::{ARGUMENTS, SMALL_COMMAND_BYTES};

/// More digits than any length within the limits has.
const MAX_DIGITS: usize = 18;

/// Why a client's bytes are not a command. Nothing after them can be trusted.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Malformed {
    /// A header's number is not one.
    #[error("invalid length")]
    Length,
    /// An argument does not start with `$`, or does not end where its length says.
    #[error("expected a bulk string")]
    Bulk,
    /// The command is longer than this many bytes.
    #[error("the command is longer than {0} bytes")]
    TooLong(usize),
    /// The command has too many arguments.
    #[error("the command has more than {ARGUMENTS} arguments")]
    TooManyArguments,
    /// An inline command has an open quote.
    #[error("unbalanced quotes in request")]
    Quotes,
    /// The bytes are HTTP or TLS, as a web page could make a browser send.
    #[error("this port speaks RESP, and got HTTP, TLS or another protocol")]
    OtherProtocol,
}

/// The state of the command being read.
#[derive(Default)]
pub struct Parser {
    args: Vec<Range<u32>>,
    /// How much of the command has been parsed; zero between commands.
    cursor: usize,
    expected: usize,
}

impl Parser {
    /// Parses the command at the start of `input`, and returns its length once it is whole.
    ///
    /// After `None`, call again with the same bytes and more. Inline commands are unquoted in place.
    #[inline]
    pub fn parse(&mut self, input: &mut [u8], limit: usize) -> Result<Option<usize>, Malformed> {
        let parsed = match input.first() {
            None => None,
            Some(b'*') => self.array(input, limit)?,
            Some(_) => self.inline(input)?,
        };
        if parsed.is_some() {
            self.cursor = 0;
        }
        Ok(parsed)
    }

    /// The arguments of the command just parsed from `input`. A blank line has none.
    #[inline]
    pub fn args<'a>(&'a self, input: &'a [u8]) -> Args<'a> {
        Args { input, ranges: &self.args }
    }

    #[inline]
    fn array(&mut self, input: &[u8], limit: usize) -> Result<Option<usize>, Malformed> {
        if self.cursor == 0 {
            let Some((count, next)) = length(input, 1)? else { return Ok(None) };
            if count > ARGUMENTS {
                return Err(Malformed::TooManyArguments);
            }
            self.restart();
            (self.expected, self.cursor) = (count, next);
        }
        while self.args.len() < self.expected {
            match input.get(self.cursor) {
                None => return Ok(None),
                Some(b'$') => {}
                Some(_) => return Err(Malformed::Bulk),
            }
            let Some((size, start)) = length(input, self.cursor + 1)? else { return Ok(None) };
            if size > limit || start + size + 2 > limit {
                return Err(Malformed::TooLong(limit));
            }
            let end = start + size;
            match input.get(end..end + 2) {
                None => return Ok(None),
                Some(b"\r\n") => {}
                Some(_) => return Err(Malformed::Bulk),
            }
            self.args.push(start as u32..end as u32);
            self.cursor = end + 2;
        }
        Ok(Some(self.cursor))
    }

    #[cold]
    fn inline(&mut self, input: &mut [u8]) -> Result<Option<usize>, Malformed> {
        let window = &input[..input.len().min(SMALL_COMMAND_BYTES)];
        let is_text = |byte: &u8| !byte.is_ascii_control() || matches!(byte, b'\t' | b'\r');
        let Some(found) = window[self.cursor..].iter().position(|byte| !is_text(byte)) else {
            self.cursor = window.len();
            return match self.cursor {
                SMALL_COMMAND_BYTES => Err(Malformed::TooLong(SMALL_COMMAND_BYTES)),
                _ => Ok(None),
            };
        };
        let end = self.cursor + found;
        let line = input[..end].trim_ascii_end();
        if input[end] != b'\n' || line.ends_with(b" HTTP/1.1") || line.ends_with(b" HTTP/1.0") {
            return Err(Malformed::OtherProtocol);
        }
        self.restart();
        let mut at = 0;
        while at < end {
            if input[at].is_ascii_whitespace() {
                at += 1;
            } else {
                let (size, next) = word(&mut input[at..end])?;
                self.args.push(at as u32..(at + size) as u32);
                at += next;
            }
        }
        Ok(Some(end + 1))
    }

    fn restart(&mut self) {
        self.args.clear();
        self.args.shrink_to(4096);
    }
}

/// The number at `start`, and where its line ends.
#[inline]
fn length(input: &[u8], start: usize) -> Result<Option<(usize, usize)>, Malformed> {
    let (mut value, mut at) = (0_u64, start);
    loop {
        match input.get(at) {
            None => return Ok(None),
            Some(digit @ b'0'..=b'9') if at - start < MAX_DIGITS => {
                value = value * 10 + u64::from(digit - b'0');
                at += 1;
            }
            Some(b'\r') if at > start => break,
            Some(_) => return Err(Malformed::Length),
        }
    }
    match input.get(at + 1) {
        None => Ok(None),
        Some(b'\n') => Ok(Some((usize::try_from(value).unwrap_or(usize::MAX), at + 2))),
        Some(_) => Err(Malformed::Length),
    }
}

/// Unquotes the first word of `line` in place. Returns its size, and how much of `line` it took.
fn word(line: &mut [u8]) -> Result<(usize, usize), Malformed> {
    let (mut size, mut at, mut quote) = (0, 0, None);
    loop {
        let hex = |digit: u8| char::from(digit).to_digit(16).unwrap_or(0) as u8;
        let (byte, taken) = match (quote, &line[at..]) {
            (None, []) => return Ok((size, at)),
            (None, [byte, ..]) if byte.is_ascii_whitespace() => return Ok((size, at)),
            (None, &[byte @ (b'"' | b'\''), ..]) => {
                (quote, at) = (Some(byte), at + 1);
                continue;
            }
            (Some(_), []) => return Err(Malformed::Quotes),
            (Some(b'"'), &[b'\\', b'x', high, low, ..])
                if high.is_ascii_hexdigit() && low.is_ascii_hexdigit() =>
            {
                (hex(high) << 4 | hex(low), 4)
            }
            (Some(b'"'), [b'\\', b'n', ..]) => (b'\n', 2),
            (Some(b'"'), [b'\\', b'r', ..]) => (b'\r', 2),
            (Some(b'"'), [b'\\', b't', ..]) => (b'\t', 2),
            (Some(b'"'), &[b'\\', byte, ..]) | (Some(b'\''), &[b'\\', byte @ b'\'', ..]) => {
                (byte, 2)
            }
            (Some(quote), [byte, rest @ ..]) if *byte == quote => {
                let alone = rest.first().is_none_or(u8::is_ascii_whitespace);
                return if alone { Ok((size, at + 1)) } else { Err(Malformed::Quotes) };
            }
            (_, &[byte, ..]) => (byte, 1),
        };
        line[size] = byte;
        (size, at) = (size + 1, at + taken);
    }
}

/// A command's arguments, as an iterator.
#[derive(Clone)]
pub struct Args<'a> {
    input: &'a [u8],
    ranges: &'a [Range<u32>],
}

impl<'a> Iterator for Args<'a> {
    type Item = &'a [u8];

    #[inline]
    fn next(&mut self) -> Option<&'a [u8]> {
        let range = self.ranges.split_off_first()?;
        Some(&self.input[range.start as usize..range.end as usize])
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.ranges.len(), Some(self.ranges.len()))
    }
}

impl ExactSizeIterator for Args<'_> {}

impl Args<'_> {
    /// The next argument, borrowed from the same `command` but not from the parser.
    #[inline]
    pub fn next_in<'k>(&mut self, command: &'k [u8]) -> Option<&'k [u8]> {
        let range = self.ranges.split_off_first()?;
        Some(&command[range.start as usize..range.end as usize])
    }
}
