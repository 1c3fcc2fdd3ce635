//! One key of the embedded store: a slot for each stamp, with a value, a lease, or both.

use std::time::Duration;

use jiff::Timestamp;

use crate::base::{Time, micros};
use crate::store::*;

#[derive(Clone)]
pub struct Entry {
    pub replication_id: u64,
    /// The most recently leased is last.
    slots: Vec<StampSlot>,
}

#[derive(Clone, Default)]
struct StampSlot {
    stamp: u64,
    token: Option<u64>,
    lease_until: Time,
    has_waiters: bool,
    value: Vec<u8>,
    filled_by: u64,
    expires: Time,
    failures: u8,
    error: Vec<u8>,
    pause_until: Time,
}

impl StampSlot {
    fn is_needed(&self, now: Time) -> bool {
        self.expires > now
            || (self.token.is_some() && self.lease_until + micros(GRACE) > now)
            || (self.failures > 0 && self.pause_until + micros(FAILURE_LIFE) > now)
    }

    /// The answer to a claim that is not to take the lease.
    fn answer(&mut self, claim: &Claim, waits: bool, now: Time) -> Option<Claimed> {
        if self.token == Some(claim.lease.token) {
            return Some(Claimed::Leased);
        }
        if self.expires > now && claim.rejected != Some(self.filled_by) {
            let (bytes, life) = (self.value.clone(), Duration::from_micros(self.expires - now));
            return Some(Claimed::Hit { bytes, life, filled_by: self.filled_by });
        }
        let failed_since = claim.failures_seen.is_some_and(|seen| seen != self.failures);
        if self.failures > 0 && (failed_since || self.pause_until > now) {
            return Some(Claimed::Failed(self.error.clone()));
        }
        let token = self.token.filter(|_| self.lease_until > now)?;
        self.has_waiters |= waits;
        let remaining = Duration::from_micros(self.lease_until - now);
        Some(Claimed::Busy { token, remaining, failures: self.failures })
    }
}

impl Entry {
    pub fn new(replication_id: u64) -> Self {
        Self { replication_id, slots: Vec::new() }
    }

    pub fn size(&self) -> usize {
        self.slots.iter().map(|slot| slot.value.len()).sum()
    }

    /// Drops the slots that have expired, and says whether any are left.
    pub fn prune(&mut self, now: Time) -> bool {
        self.slots.retain(|slot| slot.is_needed(now));
        !self.slots.is_empty()
    }

    pub fn claim(&mut self, claim: &Claim, length: Duration, now: Time) -> Claimed {
        let Lease { stamp, token, .. } = claim.lease;
        let index = self.slots.iter().position(|slot| slot.stamp == stamp);
        let only_reads = length.is_zero();
        let answer = index.and_then(|index| self.slots[index].answer(claim, !only_reads, now));
        if let Some(answer) = answer {
            return answer;
        }
        if only_reads {
            return Claimed::Leased;
        }
        let slot = index.map(|index| self.slots.remove(index)).unwrap_or_default();
        let answer = match slot.failures {
            0 => Claimed::Leased,
            _ => Claimed::LeasedAfter(slot.error.clone()),
        };
        if self.slots.len() == SLOTS {
            self.slots.remove(0);
        }
        self.slots.push(StampSlot {
            stamp,
            token: Some(token),
            lease_until: now + micros(length),
            ..slot
        });
        answer
    }

    pub fn inspect(&self, stamp: u64, now: Time) -> SlotContents {
        let slot = self.slots.iter().find(|slot| slot.stamp == stamp);
        slot.map_or_else(SlotContents::default, |slot| SlotContents {
            value: (slot.expires > now)
                .then(|| (slot.value.clone(), Duration::from_micros(slot.expires - now))),
            is_leased: slot.token.is_some() && slot.lease_until > now,
            failure: (slot.failures > 0).then(|| slot.error.clone()),
        })
    }

    fn leased(&mut self, lease: &Lease) -> Option<&mut StampSlot> {
        let held =
            |slot: &&mut StampSlot| slot.stamp == lease.stamp && slot.token == Some(lease.token);
        self.slots.iter_mut().find(held)
    }

    pub fn extend(&mut self, lease: &Lease, until: Time) -> bool {
        self.leased(lease).map(|slot| slot.lease_until = until).is_some()
    }

    /// Whether the lease had waiters, or `None` if it was lost.
    pub fn settle(&mut self, settlement: &Settlement, now: Time, time: Timestamp) -> Option<bool> {
        let slot = self.leased(&settlement.lease)?;
        slot.token = None;
        let had_waiters = std::mem::take(&mut slot.has_waiters);
        let wanted = had_waiters || !settlement.for_waiters;
        match &settlement.ending {
            Ending::Fill { bytes, life, ends } => {
                let left = ends.map_or(Duration::MAX, |ends| {
                    time.duration_until(ends).try_into().unwrap_or_default()
                });
                let most = if settlement.for_waiters { left.min(WAITERS_LIFE) } else { left };
                slot.value = if wanted { bytes.clone() } else { Vec::new() };
                slot.filled_by = settlement.lease.token;
                slot.expires = if wanted { now + micros(most.min(*life)) } else { 0 };
                slot.failures = 0;
            }
            Ending::Fail(error) if wanted => {
                slot.failures = slot.failures % 250 + 1;
                let pause = (25_000 << (slot.failures - 1).min(7)).min(2_000_000);
                slot.pause_until = if slot.failures == 1 { now } else { now + pause };
                slot.error.clone_from(error);
            }
            Ending::Fail(_) | Ending::Release => {}
        }
        Some(had_waiters)
    }
}
