//! An entry's bytes, as far as they are read and written outside the scripts. `entry.lua` gives the
//! layout.

use std::time::Duration;

use tokio::time::Instant;

use super::number;
use crate::store::{Claim, Claimed, Ending, FORMAT, Lease, Settlement};

/// The format, and the start of the replication id.
const HEADER: usize = 13;
/// The length of an entry that holds only a lease.
pub const BARE_LEASE: usize = HEADER + 3 * 8 + 2 + 3 * 6 + 2 + 4;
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

/// What an entry holds for one stamp. Tokens are zero for none, and times are in milliseconds.
#[derive(Default)]
struct SlotBytes<'a> {
    stamp: u64,
    token: u64,
    has_waiters: bool,
    failures: u8,
    filled_by: u64,
    lease_until: u64,
    pause_until: u64,
    expires: u64,
    error: &'a [u8],
    value: &'a [u8],
}

impl<'a> SlotBytes<'a> {
    fn write(&self, bytes: &mut Vec<u8>) {
        let mut put = |number: u64, width| bytes.extend_from_slice(&number.to_le_bytes()[..width]);
        put(self.stamp, 8);
        put(self.token, 8);
        put(self.has_waiters.into(), 1);
        put(self.failures.into(), 1);
        put(self.filled_by, 8);
        put(self.lease_until, 6);
        put(self.pause_until, 6);
        put(self.expires, 6);
        put(self.error.len() as u64, 2);
        bytes.extend_from_slice(self.error);
        bytes.extend_from_slice(&(self.value.len() as u32).to_le_bytes());
        bytes.extend_from_slice(self.value);
    }

    /// Takes one slot off the front of `bytes`.
    fn read(bytes: &mut &'a [u8]) -> Option<Self> {
        let take = |bytes: &mut &[u8], width| bytes.split_off(..width).map(number);
        let sized = |bytes: &mut &'a [u8], width| {
            let length = take(bytes, width)? as usize;
            bytes.split_off(..length)
        };
        Some(Self {
            stamp: take(bytes, 8)?,
            token: take(bytes, 8)?,
            has_waiters: take(bytes, 1)? == 1,
            failures: take(bytes, 1)? as u8,
            filled_by: take(bytes, 8)?,
            lease_until: take(bytes, 6)?,
            pause_until: take(bytes, 6)?,
            expires: take(bytes, 6)?,
            error: sized(bytes, 2)?,
            value: sized(bytes, 4)?,
        })
    }
}

pub fn millis(span: Duration) -> u64 {
    span.as_millis().min(NEVER.into()) as u64
}

pub fn put_lease(bytes: &mut Vec<u8>, lease: &Lease) {
    bytes.extend_from_slice(&lease.stamp.to_le_bytes());
    bytes.extend_from_slice(&lease.token.to_le_bytes());
}

/// With no identity, the header is one that no entry has.
fn put_header(bytes: &mut Vec<u8>, identity: Option<&Identity>) {
    bytes.extend_from_slice(&identity.map_or([0; HEADER], |identity| identity.header));
}

/// How an entry starts that holds this lease with no waiters.
pub fn put_start(bytes: &mut Vec<u8>, identity: Option<&Identity>, lease: &Lease) {
    put_header(bytes, identity);
    put_lease(bytes, lease);
    bytes.push(0);
}

/// An entry that holds only this lease.
pub fn put_bare_lease(bytes: &mut Vec<u8>, identity: &Identity, lease: &Lease, length: Duration) {
    put_header(bytes, Some(identity));
    let (stamp, token, lease_until) = (lease.stamp, lease.token, identity.millis + millis(length));
    SlotBytes { stamp, token, lease_until, ..SlotBytes::default() }.write(bytes);
}

/// A settlement's life in milliseconds.
pub fn life_of(settlement: &Settlement) -> u64 {
    if let Ending::Fill { life, .. } = settlement.ending { millis(life) } else { 0 }
}

/// Whether a settlement's entry can be stored just as [`put_outcome`] writes it.
pub fn is_plain_fill(settlement: &Settlement) -> bool {
    let has_no_end = matches!(settlement.ending, Ending::Fill { ends: None, .. });
    has_no_end && !settlement.for_waiters && life_of(settlement) > 0
}

/// The entry that stands for a settlement in `settle.lua`.
pub fn put_outcome(bytes: &mut Vec<u8>, identity: Option<&Identity>, settlement: &Settlement) {
    let Settlement { lease, ending, for_waiters } = settlement;
    let mut slot =
        SlotBytes { stamp: lease.stamp, has_waiters: *for_waiters, ..Default::default() };
    match ending {
        Ending::Fill { bytes, life, ends } => {
            slot.filled_by = lease.token;
            slot.value = bytes;
            slot.expires = identity.map_or(0, |identity| identity.millis + millis(*life));
            slot.pause_until =
                ends.map_or(NEVER, |ends| ends.as_millisecond().clamp(1, NEVER as i64) as u64);
        }
        Ending::Fail(error) => (slot.failures, slot.error) = (1, error),
        Ending::Release => {}
    }
    put_header(bytes, identity);
    slot.write(bytes);
}

/// The value with which an entry answers a claim, if it does.
pub fn find_hit(mut entry: Vec<u8>, identity: &Identity, claim: &Claim) -> Option<Claimed> {
    let mut rest = entry.strip_prefix(&identity.header)?;
    let slot = std::iter::from_fn(|| SlotBytes::read(&mut rest))
        .find(|slot| slot.stamp == claim.lease.stamp)?;
    let (filled_by, life) = (slot.filled_by, slot.expires.saturating_sub(identity.millis));
    if life == 0 || claim.rejected == Some(filled_by) {
        return None;
    }
    // The value keeps the entry's allocation.
    let end = entry.len() - rest.len();
    let start = end - slot.value.len();
    entry.truncate(end);
    entry.drain(..start);
    Some(Claimed::Hit { bytes: entry, life: Duration::from_millis(life), filled_by })
}
