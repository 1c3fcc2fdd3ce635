//! An entry's bytes, as far as they are read and written outside the scripts. `entry.lua` gives the
//! layout.

use std::time::Duration;

use tokio::time::Instant;

use super::number;
use crate::store::{Claim, Ending, FORMAT, Fill, Lease, Settlement};

const HEADER: usize = 13;
/// A slot's length up to its error.
const FIXED: usize = 39;
/// The length of an entry that holds only a lease.
pub const BARE_LEASE: usize = HEADER + FIXED + 4;
const FAIL: u8 = 8;
/// Later than any time, and still exact in Lua.
const NEVER: u64 = 1 << 46;

/// Which primary a server was, and what its clock read.
#[derive(Clone, Copy)]
pub struct Identity {
    header: [u8; HEADER],
    millis: u64,
    heard: Instant,
}

impl Identity {
    pub fn new(replication_id: &[u8], millis: u64) -> Option<Self> {
        let header = [&[FORMAT], replication_id].concat().try_into().ok()?;
        Some(Self { header, millis, heard: Instant::now() })
    }

    /// With its clock moved on to now, unless it is too old to trust.
    pub fn now(mut self) -> Option<Self> {
        let age = self.heard.elapsed();
        self.millis += millis(age);
        (age < Duration::from_secs(5)).then_some(self)
    }

    pub fn is(&self, other: &Self) -> bool {
        self.header == other.header
    }
}

pub fn millis(span: Duration) -> u64 {
    span.as_millis().min(NEVER.into()) as u64
}

pub fn put_time(bytes: &mut Vec<u8>, millis: u64) {
    bytes.extend_from_slice(&millis.to_le_bytes()[..6]);
}

pub fn put_lease(bytes: &mut Vec<u8>, lease: &Lease) {
    bytes.extend_from_slice(&lease.stamp.to_le_bytes());
    bytes.extend_from_slice(&lease.token.to_le_bytes());
}

/// The fill that a slot's kind, life and value stand for.
pub fn fill(kind: u8, life_ms: u64, bytes: Vec<u8>) -> Fill {
    Fill {
        value: (kind & 1 == 1).then_some(bytes),
        life: Duration::from_millis(life_ms),
        firm: kind > 4,
    }
}

/// How an entry starts that holds this lease with no waiters. With no identity, no entry starts so.
pub fn put_start(bytes: &mut Vec<u8>, identity: Option<&Identity>, lease: &Lease) {
    bytes.extend_from_slice(&identity.map_or([0; HEADER], |identity| identity.header));
    put_lease(bytes, lease);
    bytes.push(0);
}

/// An entry that holds only this lease.
pub fn put_bare_lease(bytes: &mut Vec<u8>, identity: &Identity, lease: &Lease, length: Duration) {
    put_start(bytes, Some(identity), lease);
    bytes.extend_from_slice(&[0; 2]);
    put_time(bytes, identity.millis + millis(length));
    bytes.extend_from_slice(&[0; 18]);
}

/// Whether a settlement's entry can be stored as it is, and its life in milliseconds.
pub fn plain_life(settlement: &Settlement) -> (bool, u64) {
    let Ending::Fill(fill, ends) = &settlement.ending else { return (false, 0) };
    (ends.is_none() && !settlement.for_waiters && millis(fill.life) > 0, millis(fill.life))
}

/// The entry that stands for a settlement in `settle.lua`.
pub fn put_outcome(bytes: &mut Vec<u8>, identity: Option<&Identity>, settlement: &Settlement) {
    let (kind, ends, error, value) = match &settlement.ending {
        Ending::Fill(Fill { value, firm, .. }, ends) => {
            let kind = (if value.is_some() { 1 } else { 2 }) + 4 * u8::from(*firm);
            (kind, *ends, &[][..], value.as_deref().unwrap_or_default())
        }
        Ending::Fail(error) => (FAIL, None, &error[..], &[][..]),
        Ending::Release => (0, None, &[][..], &[][..]),
    };
    bytes.extend_from_slice(&identity.map_or([0; HEADER], |identity| identity.header));
    bytes.extend_from_slice(&settlement.lease.stamp.to_le_bytes());
    bytes.extend_from_slice(&[0; 8]);
    bytes.extend_from_slice(&[settlement.for_waiters.into(), 0, kind]);
    put_time(bytes, 0);
    put_time(bytes, ends.map_or(NEVER, |ends| ends.as_millisecond().clamp(1, NEVER as i64) as u64));
    put_time(bytes, identity.map_or(0, |identity| identity.millis + plain_life(settlement).1));
    bytes.extend_from_slice(&(error.len() as u16).to_le_bytes());
    bytes.extend_from_slice(error);
    bytes.extend_from_slice(&(value.len() as u32).to_le_bytes());
    bytes.extend_from_slice(value);
}

/// The value or absence with which an entry answers a claim, if it does.
pub fn find_hit(mut entry: Vec<u8>, identity: &Identity, claim: &Claim) -> Option<Fill> {
    let mut at = entry.starts_with(&identity.header).then_some(HEADER)?;
    loop {
        let slot = entry.get(at..at + FIXED)?;
        let length_at = at + FIXED + number(&slot[37..39]) as usize;
        let start = length_at + 4;
        let end = start + number(entry.get(length_at..start)?) as usize;
        if slot[..8] == claim.lease.stamp.to_le_bytes() {
            let (kind, life) = (slot[18], number(&slot[31..37]).saturating_sub(identity.millis));
            let needed = if kind > 4 { 0 } else { millis(claim.fresh_for) };
            if kind == 0 || life <= needed || end > entry.len() {
                return None;
            }
            entry.truncate(end);
            entry.drain(..start);
            return Some(fill(kind, life, entry));
        }
        at = end;
    }
}
