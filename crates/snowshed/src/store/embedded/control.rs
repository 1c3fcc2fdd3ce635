//! The embedded store's control key: epoch, log, generations, presence and permits, which are kept
//! or lost together.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::permits::Permits;
use crate::base::{Time, micros};
use crate::store::*;

#[derive(Clone, Default)]
pub struct ControlKey {
    pub replication_id: u64,
    head: Position,
    born: Time,
    /// Whether this is the store's first epoch, so that no presence can be left from an earlier one.
    first: bool,
    longest: Duration,
    log: VecDeque<Arc<[u8]>>,
    log_bytes: usize,
    generations: BTreeMap<String, u64>,
    present: BTreeMap<u64, Time>,
    origins: BTreeMap<Arc<str>, Permits>,
}

impl ControlKey {
    pub fn new(epoch: u64, replication_id: u64, now: Time) -> Self {
        Self { replication_id, head: Position { epoch, index: 0 }, born: now, ..Self::default() }
    }

    pub fn first(epoch: u64, now: Time) -> Self {
        Self { first: true, ..Self::new(epoch, 0, now) }
    }

    pub fn observe(&mut self, now: Time, longest: Duration) {
        self.longest = self.longest.max(longest);
        self.present.retain(|_, until| *until > now);
    }

    fn age(&self, now: Time) -> Duration {
        Duration::from_micros(now - self.born)
            + if self.first { self.longest } else { Duration::ZERO }
    }

    pub fn renew(&mut self, renewal: &Renewal, now: Time) {
        if self.present.insert(renewal.node, now + micros(renewal.liveness)).is_none() {
            for (origin, held) in &renewal.permits {
                let doubtful = ![0, self.head.epoch].contains(&renewal.from.epoch);
                self.origins.entry(origin.clone()).or_default().arrive(
                    renewal.node,
                    *held,
                    doubtful,
                );
            }
        }
    }

    pub fn leave(&mut self, node: u64) {
        self.present.remove(&node);
    }

    pub fn page(&self, from: Position, now: Time, time: Timestamp) -> Page {
        let behind =
            self.head.index.checked_sub(from.index).filter(|_| from.epoch == self.head.epoch);
        let records = match behind.and_then(|behind| self.log.len().checked_sub(behind as usize)) {
            Some(skipped) => {
                let mut bytes = 0;
                let fits = |record: &&Arc<[u8]>| {
                    bytes += record.len();
                    bytes - record.len() < PAGE_BYTES
                };
                let page = self.log.range(skipped..).take_while(fits);
                Records::Following(page.map(|record| record.to_vec()).collect())
            }
            None => Records::Gap(self.generations.clone().into_iter().collect()),
        };
        let (nodes, age) = (self.present.keys().copied().collect(), self.age(now));
        Page { head: self.head, records, nodes, time, age, longest: self.longest }
    }

    pub fn append(&mut self, append: &Append, now: Time) -> Receipt {
        self.head.index += 1;
        self.log.push_back(append.record[..].into());
        self.log_bytes += append.record.len();
        while self.log.len() as u64 > LOG_RECORDS || self.log_bytes > LOG_BYTES {
            self.log_bytes -= self.log.pop_front().map_or(0, |record| record.len());
        }
        self.generations
            .extend(append.cutovers.iter().map(|cache| (cache.clone(), self.head.index)));
        let remaining = |(&node, until): (&u64, &Time)| (node, Duration::from_micros(until - now));
        let present = self.present.iter().map(remaining).collect();
        Receipt { at: self.head, present, age: self.age(now), longest: self.longest }
    }

    /// The grant, and the nodes to wake.
    pub fn permits(&mut self, request: &PermitRequest, now: Time) -> (Grant, Vec<u64>) {
        if request.epoch != self.head.epoch || !self.present.contains_key(&request.node) {
            return (Grant::Refused, Vec::new());
        }
        let is_young = self.age(now) < self.longest;
        let permits = self.origins.entry(request.origin.clone()).or_default();
        permits.retain(|node| self.present.contains_key(&node));
        permits.answer(request, now, is_young)
    }
}
