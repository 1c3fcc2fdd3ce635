//! The replies that one write will carry, in order, with gaps for those that are not known yet.

use std::fmt::Display;
use std::io::IoSlice;
use std::mem::take;

use bytes::Bytes;
use snowshed::Error;

use crate::batch::BatchIndex;
use crate::body::{Body, SMALL_BYTES};
use crate::buffers::{Account, NoMemory, Reservation};
use crate::limits::{FREE_BUFFER_BYTES, HELD_ARRAY_BYTES, REPLY_BYTES};

/// Larger values are written straight from the local tier.
const COPIED_VALUE_BYTES: usize = 16 * 1024;

/// A reply that waits for a batch.
pub enum PendingReply {
    Value(BatchIndex),
    Exists {
        found: usize,
        keys: Vec<BatchIndex>,
    },
    /// Its keys' places among the session's deletes.
    Deleted(std::ops::Range<usize>),
    /// The number of its tags.
    Purged(usize),
    /// Its place among the session's fills.
    Filled(usize),
    /// The next of the session's claims. Unlike the others, it may outlast a flush.
    Claim,
}

/// Something that stands between the bytes of the replies.
enum Gap {
    Large(Bytes),
    Pending(PendingReply),
    /// The two ends of an array that becomes an error if any of its elements fails.
    ArrayStart,
    ArrayEnd,
}

/// How far the array between [`Replies::begin_array`] and [`Replies::end_array`] has come.
#[derive(Clone, Copy, PartialEq)]
pub enum ArrayState {
    /// There is no such array.
    Ended,
    /// None of it can be written yet.
    Held,
    /// It is too large to hold, and is written as it grows.
    Streaming,
    /// An element has failed, so no more may be added.
    Failed,
}

pub struct Replies {
    pub resp3: bool,
    bytes: Vec<u8>,
    /// Each with its place in `bytes`.
    gaps: Vec<(usize, Gap)>,
    large_bytes: usize,
    /// What the last flush left behind a claim.
    held_back: usize,
    array: ArrayState,
    reservation: Reservation,
}

impl Replies {
    pub fn new(account: &Account) -> Self {
        Self {
            resp3: false,
            bytes: Vec::new(),
            gaps: Vec::new(),
            large_bytes: 0,
            held_back: 0,
            array: ArrayState::Ended,
            reservation: account.reservation(),
        }
    }

    pub fn is_full(&self) -> bool {
        self.size() >= self.held_back + REPLY_BYTES
    }

    /// Notes that what is left can't be written yet, and so is no reason to flush.
    pub fn note_held_back(&mut self) {
        self.held_back = self.size();
    }

    pub fn size(&self) -> usize {
        self.bytes.len() + self.large_bytes
    }

    /// Counts what is held against the budget. Up to [`REPLY_BYTES`] are gathered without asking, so
    /// call this before any wait.
    pub fn record_size(&mut self) {
        self.reservation.record(self.size());
    }

    /// Gives back the room that is left from large replies, which an idle connection must not keep.
    pub fn shrink(&mut self) {
        if self.bytes.capacity() > FREE_BUFFER_BYTES {
            self.bytes.shrink_to(FREE_BUFFER_BYTES / 2);
        }
    }

    /// Adds a value from the local tier, unless it is large and there is no memory to hold on to it.
    #[inline]
    pub fn try_value(&mut self, value: Option<&Body>) -> Result<(), NoMemory> {
        self.try_reserve(value).map(|()| self.value(value))
    }

    #[inline]
    pub fn try_reserve(&mut self, value: Option<&Body>) -> Result<(), NoMemory> {
        if let Some(body) = value
            && body.plain().len() > COPIED_VALUE_BYTES
        {
            let size = self.size() + body.plain().len();
            self.reservation.try_resize(size.max(self.reservation.bytes()))?;
        }
        Ok(())
    }

    /// The reply to a claim that needs no load.
    #[inline]
    pub fn claimed(&mut self, value: Option<&Body>) {
        if value.is_none() {
            return self.bytes.extend_from_slice(b"*1\r\n$6\r\nabsent\r\n");
        }
        self.bytes.extend_from_slice(b"*2\r\n$3\r\nhit\r\n");
        self.value(value);
    }

    #[inline]
    pub fn value(&mut self, value: Option<&Body>) {
        let Some(body) = value else { return self.nil() };
        let plain = body.plain();
        self.bulk_header(plain.len());
        let longest_copy =
            if self.bytes.len() < REPLY_BYTES { COPIED_VALUE_BYTES } else { SMALL_BYTES };
        if plain.len() <= longest_copy {
            self.bytes.extend_from_slice(plain);
        } else {
            self.push_gap(Gap::Large(body.to_bytes()));
        }
        self.bytes.extend_from_slice(b"\r\n");
    }

    fn push_gap(&mut self, gap: Gap) {
        if let Gap::Large(value) = &gap {
            self.large_bytes += value.len();
        }
        self.gaps.push((self.bytes.len(), gap));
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

    pub fn pending(&mut self, reply: PendingReply) {
        self.push_gap(Gap::Pending(reply));
    }

    /// Starts an array that is replaced by an error if any of its pending elements fails.
    pub fn begin_array(&mut self, len: usize) {
        self.push_gap(Gap::ArrayStart);
        self.array(len);
        self.array = ArrayState::Held;
    }

    pub fn array_state(&self) -> ArrayState {
        self.array
    }

    /// Whether the array can grow before any of it is written. This reserves the memory, if need be.
    #[inline]
    pub fn has_room_for_elements(&mut self) -> bool {
        if !self.is_full() {
            return true;
        }
        if self.array != ArrayState::Held || self.size() > HELD_ARRAY_BYTES {
            return false;
        }
        self.size() < self.reservation.bytes()
            || self.reservation.try_resize(self.size() + REPLY_BYTES).is_ok()
    }

    /// Lets the array be written before it is whole. None of its elements may be pending.
    pub fn stream_array(&mut self) {
        self.end_array();
        self.array = ArrayState::Streaming;
    }

    pub fn end_array(&mut self) {
        if self.array == ArrayState::Held {
            let start = self.array_start();
            if self.gaps[start..].iter().any(|(_, gap)| matches!(gap, Gap::Pending(_))) {
                self.push_gap(Gap::ArrayEnd);
            } else {
                self.gaps.remove(start);
            }
        }
        self.array = ArrayState::Ended;
    }

    /// The index among the gaps of the last array's start.
    fn array_start(&self) -> usize {
        let start = self.gaps.iter().rposition(|(_, gap)| matches!(gap, Gap::ArrayStart));
        start.expect("an array has begun")
    }

    /// Has `reply` write each pending reply in its place, or return its error.
    pub fn fill(&mut self, mut reply: impl FnMut(&mut Self, PendingReply) -> Result<(), Error>) {
        let (bytes, gaps) = (take(&mut self.bytes), take(&mut self.gaps));
        self.bytes.reserve(bytes.len());
        self.large_bytes = 0;
        let (mut copied, mut is_in_array, mut array_error) = (0, false, None);
        for (at, gap) in gaps {
            self.bytes.extend_from_slice(&bytes[copied..at]);
            copied = at;
            match gap {
                Gap::Large(_) => self.push_gap(gap),
                Gap::ArrayStart => {
                    self.push_gap(gap);
                    is_in_array = true;
                }
                Gap::ArrayEnd => {
                    match array_error.take() {
                        Some(error) => self.replace_array(&error),
                        None => drop(self.gaps.remove(self.array_start())),
                    }
                    is_in_array = false;
                }
                Gap::Pending(pending) => match reply(self, pending) {
                    Ok(()) => {}
                    Err(error) if is_in_array => array_error = array_error.or(Some(error)),
                    // Whatever came before a streaming array has been written already.
                    Err(_) if matches!(self.array, ArrayState::Streaming | ArrayState::Failed) => {
                        self.array = ArrayState::Failed;
                    }
                    Err(error) => self.failure(&error),
                },
            }
        }
        self.bytes.extend_from_slice(&bytes[copied..]);
        // This array has not ended yet.
        if let Some(error) = array_error {
            self.replace_array(&error);
            self.array = ArrayState::Failed;
        }
        self.record_size();
    }

    /// Puts an error in place of the last array.
    fn replace_array(&mut self, error: &Error) {
        let start = self.array_start();
        self.bytes.truncate(self.gaps[start].0);
        self.drop_gaps(start..self.gaps.len());
        self.failure(error);
    }

    fn drop_gaps(&mut self, range: std::ops::Range<usize>) {
        for (_, gap) in self.gaps.drain(range) {
            if let Gap::Large(value) = gap {
                self.large_bytes -= value.len();
            }
        }
    }

    /// All the replies, if they lie in one piece.
    pub fn contiguous(&self) -> Option<&[u8]> {
        self.gaps.is_empty().then_some(&self.bytes)
    }

    pub fn has_ready(&self) -> bool {
        match self.gaps.first() {
            Some((at, gap)) => *at > 0 || matches!(gap, Gap::Large(_)),
            None => !self.bytes.is_empty(),
        }
    }

    /// The replies that come before the first one that is pending or held.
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
        let ready = self.gaps.iter().take_while(|(_, gap)| matches!(gap, Gap::Large(_))).count();
        let end = self.gaps.get(ready).map_or(self.bytes.len(), |(at, _)| *at);
        self.bytes.drain(..end);
        self.bytes.shrink_to(2 * REPLY_BYTES);
        self.drop_gaps(0..ready);
        self.gaps.shrink_to(1024);
        self.gaps.iter_mut().for_each(|(at, _)| *at -= end);
        self.record_size();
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
