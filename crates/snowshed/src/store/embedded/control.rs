//! The embedded store's control key: epoch, log, generations, catalog, presence and permits, which are
//! kept or lost together. The scripts that start with `control.lua` are the same for Redis.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::marks::StoredMarks;
use super::permits::Permits;
use super::rounds::{RoundEvent, Rounds};
use crate::base::{Time, micros};
use crate::store::*;

#[derive(Clone, Default)]
pub struct ControlKey {
    replication_id: u64,
    head: Position,
    born: Time,
    /// Whether this is the store's first epoch, so that no presence can be left from an earlier one.
    first: bool,
    pub longest: Duration,
    log: VecDeque<Arc<[u8]>>,
    log_bytes: usize,
    rounds: Rounds,
    generations: BTreeMap<String, u64>,
    marks: StoredMarks,
    catalog: Vec<Arc<[u8]>>,
    in_catalog: BTreeSet<Arc<[u8]>>,
    present: BTreeMap<u64, GrantedPresence>,
    /// When all the presence that has been granted so far ends.
    presence_ends: Time,
    origins: BTreeMap<Arc<str>, Permits>,
    /// The pushes that the last step has made, each for one node or for all.
    pub outbox: Vec<(Option<u64>, Push)>,
}

#[derive(Clone)]
struct GrantedPresence {
    until: Time,
    name: Arc<str>,
    understands: u8,
}

/// The first of these items, up to a page's worth.
fn page_of<'a>(items: impl Iterator<Item = &'a Arc<[u8]>>) -> Vec<Vec<u8>> {
    let mut bytes = 0;
    let fits = |item: &&Arc<[u8]>| {
        let has_room = bytes < PAGE_BYTES;
        bytes += item.len();
        has_room
    };
    items.take_while(fits).map(|item| item.to_vec()).collect()
}

impl ControlKey {
    pub fn new(epoch: u64, replication_id: u64, longest: Duration, now: Time) -> Self {
        let head = Position { epoch, index: 0 };
        Self { replication_id, head, born: now, longest, ..Self::default() }
    }

    pub fn first(epoch: u64, now: Time) -> Self {
        Self { first: true, ..Self::new(epoch, 0, Duration::ZERO, now) }
    }

    /// Whether a new epoch must take its place.
    pub fn is_over(&self, replication_id: u64, now: Time) -> bool {
        let is_full = self.catalog.len() as u64 > CATALOG_SIZE && self.age(now) > CATALOG_AGE;
        self.replication_id != replication_id || is_full
    }

    pub fn observe(&mut self, now: Time, longest: Duration) {
        self.longest = self.longest.max(longest);
        self.present.retain(|_, presence| presence.until > now);
    }

    fn age(&self, now: Time) -> Duration {
        Duration::from_micros(now - self.born)
            + if self.first { self.longest } else { Duration::ZERO }
    }

    fn position(&self, index: u64) -> Position {
        Position { epoch: self.head.epoch, index }
    }

    pub fn renew(&mut self, renewal: &Renewal, now: Time, time: Timestamp) -> Page {
        if !self.present.contains_key(&renewal.node) {
            for (origin, held) in &renewal.permits {
                let doubtful = ![0, self.head.epoch].contains(&renewal.from.epoch);
                self.origins.entry(origin.clone()).or_default().arrive(
                    renewal.node,
                    *held,
                    doubtful,
                );
            }
        }
        for declaration in renewal.declare.iter().map(|bytes| Arc::<[u8]>::from(&bytes[..])) {
            if self.in_catalog.insert(declaration.clone()) {
                self.catalog.push(declaration);
            }
        }
        self.rounds.awaited.retain(|node| self.present.contains_key(node));
        if renewal.from.has_reached(self.position(self.rounds.pushed)) {
            self.rounds.awaited.remove(&renewal.node);
        }
        self.advance(now);

        let (until, name) = (now + micros(renewal.liveness), renewal.name.clone());
        let presence = GrantedPresence { until, name, understands: renewal.understands };
        self.present.entry(renewal.node).or_insert(presence).until = until;
        self.presence_ends = self.presence_ends.max(until);
        let records = self.read_log(renewal.from);
        let marks = match records {
            Records::Following(_) => MarkHistory::default(),
            Records::Gap(_) => self.marks.history(self.head.index),
        };
        Page {
            head: self.head,
            records,
            marks,
            confirmed: self.rounds.confirmed,
            report_due: self.rounds.awaited.contains(&renewal.node),
            catalog: self.read_catalog(renewal.catalog),
            nodes: self.present.keys().copied().collect(),
            time,
            age: self.age(now),
            longest: self.longest,
        }
    }

    pub fn leave(&mut self, node: u64, now: Time) {
        self.present.remove(&node);
        self.rounds.awaited.retain(|node| self.present.contains_key(node));
        self.advance(now);
    }

    /// Takes a node's report, and says whether it was the last that the round waited for.
    pub fn report(&mut self, node: u64, at: Position) -> bool {
        at.has_reached(self.position(self.rounds.pushed))
            && self.rounds.awaited.remove(&node)
            && self.rounds.awaited.is_empty()
    }

    pub fn advance(&mut self, now: Time) {
        let present = self.present.keys().copied();
        match self.rounds.advance(self.head.index, present, self.presence_ends, now) {
            Some(RoundEvent::Started(index)) => {
                let (from, to) = (self.position(index), self.head.index);
                let records = self.records_after(from).unwrap_or_default();
                self.outbox.push((None, Push::Round { from, to, records }));
            }
            Some(RoundEvent::AllConfirmed(writers)) => {
                let confirmed = |writer| (Some(writer), Push::Confirmed(self.head));
                self.outbox.extend(writers.into_iter().map(confirmed));
            }
            None => {}
        }
    }

    pub fn confirmed(&self, now: Time) -> Confirmed {
        let is_settled = self.age(now) >= self.longest;
        Confirmed { at: self.position(self.rounds.confirmed), is_settled }
    }

    pub fn nodes(&self) -> Vec<PresentNode> {
        let describe = |(&node, presence): (&u64, &GrantedPresence)| PresentNode {
            node,
            name: presence.name.to_string(),
            understands: presence.understands,
            report_due: self.rounds.awaited.contains(&node),
        };
        self.present.iter().map(describe).collect()
    }

    fn records_after(&self, from: Position) -> Option<Vec<Vec<u8>>> {
        let behind = self.head.has_reached(from).then(|| self.head.index - from.index)?;
        Some(page_of(self.log.range(self.log.len().checked_sub(behind as usize)?..)))
    }

    pub fn read_log(&self, from: Position) -> Records {
        match self.records_after(from) {
            Some(records) => Records::Following(records),
            None => Records::Gap(self.generations.clone().into_iter().collect()),
        }
    }

    fn read_catalog(&self, from: Position) -> CatalogPage {
        let start = if from.epoch == self.head.epoch { from.index as usize } else { 0 };
        let start = start.min(self.catalog.len());
        let declarations = page_of(self.catalog[start..].iter());
        CatalogPage { end: self.position((start + declarations.len()) as u64), declarations }
    }

    pub fn append(&mut self, append: &Append, now: Time) -> Appended {
        if append.catalog != self.position(self.catalog.len() as u64) {
            return Appended::CatalogUnread(self.read_catalog(append.catalog));
        }
        self.head.index += 1;
        self.log.push_back(append.record[..].into());
        self.log_bytes += append.record.len();
        while self.log.len() as u64 > LOG_RECORDS || self.log_bytes > LOG_BYTES {
            self.log_bytes -= self.log.pop_front().map_or(0, |record| record.len());
        }
        self.generations
            .extend(append.cutovers.iter().map(|cache| (cache.clone(), self.head.index)));
        self.marks.add(append, self.head.index);
        self.rounds.next_writers.insert(append.writer);
        self.advance(now);
        let is_confirmed = self.rounds.confirmed == self.head.index;
        let presence_left = if is_confirmed { 0 } else { self.presence_ends.saturating_sub(now) };
        let presence_left = Duration::from_micros(presence_left);
        Appended::Done(Receipt {
            at: self.head,
            presence_left,
            age: self.age(now),
            longest: self.longest,
        })
    }

    /// The grant, and the nodes to wake.
    pub fn permits(&mut self, request: &PermitRequest, now: Time) -> (Grant, Vec<u64>) {
        if request.epoch != self.head.epoch || !self.present.contains_key(&request.node) {
            return (Grant::Refused, Vec::new());
        }
        let is_young = self.age(now) < self.longest;
        let permits = self.origins.entry(request.origin.clone()).or_default();
        permits.answer(request, |node| self.present.contains_key(&node), now, is_young)
    }
}
