//! The rounds in which the embedded store's log goes out. `round.lua` is the same for Redis.

use std::collections::BTreeSet;

use crate::base::Time;

#[derive(Clone, Default)]
pub struct Rounds {
    /// The index at which the last finished round ended.
    pub confirmed: u64,
    /// The index at which the round under way ends, if it is greater than `confirmed`.
    pub pushed: u64,
    /// The nodes whose reports that round waits for.
    pub awaited: BTreeSet<u64>,
    /// When it ends without them.
    deadline: Time,
    /// The writers of its records, and of those that wait for the next.
    round_writers: BTreeSet<u64>,
    pub next_writers: BTreeSet<u64>,
}

/// What moving the rounds on has brought about.
pub enum RoundEvent {
    /// A round has started, with the records after this index.
    Started(u64),
    /// The whole log is confirmed, which these writers must be told.
    AllConfirmed(BTreeSet<u64>),
}

impl Rounds {
    /// Ends the round under way if it is over, and starts the next if the log has grown to `head`. All the
    /// presence that has been granted ends by `presence_ends`.
    pub fn advance(
        &mut self,
        head: u64,
        present: impl Iterator<Item = u64>,
        presence_ends: Time,
        now: Time,
    ) -> Option<RoundEvent> {
        let is_waiting = !self.awaited.is_empty() && now < self.deadline;
        if is_waiting || self.confirmed == head {
            return None;
        }
        self.confirmed = self.pushed;
        self.awaited = present.filter(|_| head > self.pushed).collect();
        self.pushed = head;
        let mut finished_writers = std::mem::take(&mut self.round_writers);
        if self.awaited.is_empty() {
            self.confirmed = head;
            finished_writers.append(&mut self.next_writers);
            return Some(RoundEvent::AllConfirmed(finished_writers));
        }
        // A node gets presence beyond this time only by applying the whole log as it is by then.
        self.deadline = presence_ends;
        self.round_writers = std::mem::take(&mut self.next_writers);
        Some(RoundEvent::Started(self.confirmed))
    }
}
