//! The replies that one write will carry, in order, with gaps for those that are not known yet.

use std::fmt::Display;
use std::io::IoSlice;

use bytes::Bytes;
use snowshed::Error;

use crate::batch::Ticket;
use crate::body::Body;
use crate::limits::REPLY_BYTES;

/// Larger values are written straight from the local tier.
const COPIED_VALUE_BYTES: usize = 16 * 1024;

/// A reply that waits for a batch.
pub enum Later {
    Value(Ticket),
    Exists { found: usize, tickets: Vec<Ticket> },
    Deleted { count: usize, tickets: Vec<Ticket> },
}

enum Gap {
    Large(Bytes),
    Later(Later),
}

#[derive(Default)]
pub struct Replies {
    pub resp3: bool,
    bytes: Vec<u8>,
    /// Each with its place in `bytes`.
    gaps: Vec<(usize, Gap)>,
    large_bytes: usize,
}

impl Replies {
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty() && self.gaps.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.bytes.len() + self.large_bytes >= REPLY_BYTES
    }

    #[inline]
    pub fn value(&mut self, value: Option<&Body>) {
        let Some(body) = value else { return self.nil() };
        let plain = body.plain();
        self.bulk_header(plain.len());
        if plain.len() <= COPIED_VALUE_BYTES && self.bytes.len() < REPLY_BYTES {
            self.bytes.extend_from_slice(plain);
        } else {
            self.large(body.to_bytes());
        }
        self.bytes.extend_from_slice(b"\r\n");
    }

    fn large(&mut self, encoded: Bytes) {
        self.large_bytes += encoded.len();
        self.gaps.push((self.bytes.len(), Gap::Large(encoded)));
    }

    pub fn nil(&mut self) {
        self.bytes.extend_from_slice(if self.resp3 { b"_\r\n" } else { b"$-1\r\n" });
    }

    pub fn status(&mut self, text: &str) {
        self.line(b'+', text.as_bytes());
    }

    pub fn integer(&mut self, value: impl itoa::Integer) {
        self.header(b':', value);
    }

    pub fn bulk(&mut self, value: impl AsRef<[u8]>) {
        self.bulk_header(value.as_ref().len());
        self.bytes.extend_from_slice(value.as_ref());
        self.bytes.extend_from_slice(b"\r\n");
    }

    pub fn array(&mut self, len: usize) {
        self.header(b'*', len);
    }

    pub fn map(&mut self, pairs: usize) {
        if self.resp3 { self.header(b'%', pairs) } else { self.array(2 * pairs) }
    }

    /// An error, kept on one line whatever `message` holds.
    pub fn error(&mut self, message: impl Display) {
        self.line(b'-', message.to_string().replace(char::is_control, " ").as_bytes());
    }

    pub fn failure(&mut self, error: &Error) {
        let code = match error {
            Error::Origin { .. } => "ORIGIN",
            Error::Timeout => "TIMEOUT",
            Error::Overloaded => "OVERLOADED",
            Error::NotReady => "NOTREADY",
            Error::Throttled => "THROTTLED",
            Error::Store(_) => "STORE",
            _ => "ERR",
        };
        self.error(format_args!("{code} {error}"));
    }

    pub fn count(&mut self, count: Result<usize, Error>) {
        match count {
            Ok(count) => self.integer(count),
            Err(error) => self.failure(&error),
        }
    }

    pub fn later(&mut self, later: Later) {
        self.gaps.push((self.bytes.len(), Gap::Later(later)));
    }

    /// Has `reply` write each reply that was left for later, in its place.
    pub fn fill(&mut self, mut reply: impl FnMut(&mut Self, Later)) {
        let (bytes, gaps) = (std::mem::take(&mut self.bytes), std::mem::take(&mut self.gaps));
        self.bytes.reserve(bytes.len());
        self.large_bytes = 0;
        let mut copied = 0;
        for (at, gap) in gaps {
            self.bytes.extend_from_slice(&bytes[copied..at]);
            copied = at;
            match gap {
                Gap::Large(encoded) => self.large(encoded),
                Gap::Later(later) => reply(self, later),
            }
        }
        self.bytes.extend_from_slice(&bytes[copied..]);
    }

    /// All the replies, if they lie in one piece.
    pub fn contiguous(&self) -> Option<&[u8]> {
        self.gaps.is_empty().then_some(&self.bytes)
    }

    /// The replies that come before the first one left for later.
    pub fn ready(&self) -> Vec<IoSlice<'_>> {
        let (mut slices, mut taken, mut end) = (Vec::new(), 0, self.bytes.len());
        for (at, gap) in &self.gaps {
            let Gap::Large(encoded) = gap else {
                end = *at;
                break;
            };
            slices.extend([&self.bytes[taken..*at], encoded].map(IoSlice::new));
            taken = *at;
        }
        slices.push(IoSlice::new(&self.bytes[taken..end]));
        slices.retain(|slice| !slice.is_empty());
        slices
    }

    /// Forgets the [ready](Self::ready) replies, once they are written.
    pub fn drop_ready(&mut self) {
        match self.gaps.iter().position(|(_, gap)| matches!(gap, Gap::Later(_))) {
            Some(first) => {
                let end = self.gaps[first].0;
                self.bytes.drain(..end);
                self.gaps.drain(..first);
                self.gaps.iter_mut().for_each(|(at, _)| *at -= end);
            }
            None => {
                self.bytes.clear();
                self.bytes.shrink_to(2 * REPLY_BYTES);
                self.gaps.clear();
                self.large_bytes = 0;
            }
        }
    }

    /// As `header`, but quicker for the usual lengths.
    #[inline]
    fn bulk_header(&mut self, length: usize) {
        let digit = |place: usize| b'0' + (length / place % 10) as u8;
        match length {
            10..100 => self.bytes.extend_from_slice(&[b'$', digit(10), digit(1), b'\r', b'\n']),
            100..1000 => {
                self.bytes.extend_from_slice(&[b'$', digit(100), digit(10), digit(1), b'\r', b'\n'])
            }
            _ => self.header(b'$', length),
        }
    }

    fn header(&mut self, kind: u8, number: impl itoa::Integer) {
        self.line(kind, itoa::Buffer::new().format(number).as_bytes());
    }

    fn line(&mut self, kind: u8, text: &[u8]) {
        self.bytes.push(kind);
        self.bytes.extend_from_slice(text);
        self.bytes.extend_from_slice(b"\r\n");
    }
}
