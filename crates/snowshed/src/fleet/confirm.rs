//! Waits until no node can answer from before a record: each has acknowledged it, has left, or has
//! run out of the presence that it had when the record was appended.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Roster;
use crate::base::{Clock, Time, micros, until};
use crate::store::{Position, Receipt};

/// Nodes come and go under new ids. Forgetting one only makes a writer wait longer.
const MAX_NODES: usize = 4096;

pub(super) struct Confirmations {
    clock: Clock,
    roster: Arc<Roster>,
    /// How far each node has applied the log, or `None` once it has left.
    heard: Mutex<BTreeMap<u64, Option<Position>>>,
    changed: Notify,
}

impl Confirmations {
    pub fn new(clock: Clock, roster: Arc<Roster>) -> Self {
        Self { clock, roster, heard: Mutex::default(), changed: Notify::new() }
    }

    pub fn note(&self, node: u64, at: Position) {
        self.update(node, |heard| {
            if let Some(last) = heard.as_mut().filter(|last| !last.has_reached(at)) {
                *last = at;
            }
        });
    }

    pub fn note_left(&self, node: u64) {
        self.update(node, |heard| *heard = None);
    }

    fn update(&self, node: u64, change: impl FnOnce(&mut Option<Position>)) {
        let mut heard = self.heard.lock();
        if heard.len() >= MAX_NODES {
            heard.clear();
        }
        change(heard.entry(node).or_insert(Some(Position::default())));
        drop(heard);
        self.changed.notify_waiters();
    }

    /// Drops from `awaited` the nodes that have applied the log up to `at`, or left.
    fn strike(&self, awaited: &mut Vec<(u64, Time)>, at: Position) {
        let heard = self.heard.lock();
        let is_behind = |last: Position| !last.has_reached(at);
        awaited.retain(|(node, _)| heard.get(node).is_none_or(|last| last.is_some_and(is_behind)));
    }

    /// `receipt` is the reply to an append, and has just arrived.
    pub async fn wait_for(&self, receipt: &Receipt) {
        let received = self.clock.now();
        self.roster.note_liveness(receipt.longest);
        // Nodes that were present in an earlier epoch are not on the list.
        let epoch_settled =
            received + micros(self.roster.longest_liveness().saturating_sub(receipt.age));
        let ends = |&(node, remaining)| (node, received + micros(remaining));
        let mut awaited: Vec<_> = receipt.present.iter().map(ends).collect();
        loop {
            let changed = self.changed.notified();
            self.strike(&mut awaited, receipt.at);
            let last = awaited.iter().map(|(_, ends)| *ends).fold(epoch_settled, Time::max);
            if self.clock.now() >= last {
                return;
            }
            until(changed, self.clock.sleep_until(last)).await;
        }
    }
}
