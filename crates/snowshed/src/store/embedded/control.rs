//! The embedded store's control key: epoch, log, generations, presence and permits, which are kept
//! or lost together.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use crate::clock::{Time, micros};
use crate::rate::Rate;
use crate::store::*;

#[derive(Clone, Default)]
pub struct Control {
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

#[derive(Clone, Default)]
struct Permits {
    holders: BTreeMap<u64, Holder>,
    due: Time,
}

#[derive(Clone, Default)]
struct Holder {
    held: u32,
    serial: u64,
    /// Since when it has wanted more than it was given.
    waiting: Option<Time>,
    asked: Time,
    /// Whether `held` is from a renewal, after whose sending the old epoch may have granted more.
    doubtful: bool,
}

impl Control {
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
                let holders = &mut self.origins.entry(origin.clone()).or_default().holders;
                let holder = holders.entry(renewal.node).or_default();
                holder.held = *held;
                holder.doubtful = ![0, self.head.epoch].contains(&renewal.from.epoch);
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

    /// The grant, and the node to wake if a permit is left for it.
    pub fn permits(&mut self, request: &PermitRequest, now: Time) -> (Grant, Option<u64>) {
        let young = self.age(now) < self.longest;
        let Permits { holders, due } = self.origins.entry(request.origin.clone()).or_default();
        holders.retain(|node, _| self.present.contains_key(node));
        let late = holders.get(&request.node).is_some_and(|own| own.serial >= request.serial);
        if late || request.epoch != self.head.epoch || !self.present.contains_key(&request.node) {
            return (Grant::Refused, None);
        }
        let waiting =
            |holder: &Holder| holder.waiting.filter(|_| holder.asked + micros(PLACE_IN_LINE) > now);
        let since = holders.remove(&request.node).as_ref().and_then(waiting).unwrap_or(now);
        let busy =
            holders.values().filter(|holder| holder.held > 0 || waiting(holder).is_some()).count()
                as u32;
        let contended = holders.values().any(|holder| waiting(holder).is_some());
        let share = if contended { request.limit.div_ceil(busy + 1) } else { request.limit };
        // A node that has its share could take nothing, and would only wake this one in turn.
        let line = holders.iter().filter(|(_, holder)| holder.held < share);
        let line = line.filter_map(|(&node, holder)| Some((waiting(holder)?, node)));
        let ahead = line.clone().filter(|&(other, _)| other < since).count() as u32;
        let next = line.min().map(|(_, node)| node);

        let in_use = request.held
            + holders
                .values()
                .map(|holder| if holder.doubtful && young { request.limit } else { holder.held })
                .sum::<u32>();
        let rate = request.per_second.map(|per_second| Rate::smooth(per_second.into()));
        let allowed = rate.map_or(u32::MAX, |rate| rate.available(*due, now) as u32);
        let free = request.limit.saturating_sub(in_use).min(allowed);
        let granted =
            request.wanted.min(free.saturating_sub(ahead)).min(share.saturating_sub(request.held));
        if let Some(rate) = rate {
            rate.take(due, now, granted.into());
        }
        let waiting = (granted < request.wanted).then_some(if granted > 0 { now } else { since });
        let own = Holder {
            held: request.held + granted,
            serial: request.serial,
            waiting,
            asked: now,
            doubtful: false,
        };
        holders.insert(request.node, own);
        (Grant::Permits(granted), next.filter(|_| free > granted))
    }
}
