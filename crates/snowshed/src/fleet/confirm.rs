//! Waits until no node can answer from before a record: each has acknowledged it, has left, or has
//! run out of the presence that it had when the record was appended.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::clock::{Time, micros};
use crate::node::Node;
use crate::signal::until;
use crate::store::{Position, Receipt};

/// Nodes come and go under new ids. Forgetting one only makes a writer wait longer.
const MAX_NODES: usize = 4096;

#[derive(Default)]
pub(crate) struct Acknowledgements {
    /// How far each node has applied the log, or `None` once it has left.
    heard: Mutex<BTreeMap<u64, Option<Position>>>,
    changed: Notify,
}

impl Acknowledgements {
    pub fn note(&self, node: u64, at: Position) {
        self.update(node, |heard| {
            if let Some(last) = heard
                && (last.epoch != at.epoch || last.index < at.index)
            {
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
        let is_behind = |last: Position| last.epoch != at.epoch || last.index < at.index;
        awaited.retain(|(node, _)| heard.get(node).is_none_or(|last| last.is_some_and(is_behind)));
    }
}

impl Node {
    /// `receipt` is the reply to an append, and arrived at `received`.
    pub(super) async fn confirm(&self, receipt: &Receipt, received: Time) {
        let longest = {
            let mut followed = self.follower.lock();
            followed.longest = followed.longest.max(receipt.longest);
            followed.longest
        };
        // Nodes that were present in an earlier epoch are not on the list.
        let epoch_settled = received + micros(longest.saturating_sub(receipt.age));
        let ends = |&(node, remaining)| (node, received + micros(remaining));
        let mut awaited: Vec<_> = receipt.present.iter().map(ends).collect();
        loop {
            let changed = self.acknowledgements.changed.notified();
            self.acknowledgements.strike(&mut awaited, receipt.at);
            let last = awaited.iter().map(|(_, ends)| *ends).fold(epoch_settled, Time::max);
            if self.clock.now() >= last {
                return;
            }
            until(changed, self.clock.sleep_until(last)).await;
        }
    }
}
