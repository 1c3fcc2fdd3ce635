//! Applies the log in order. A record is acknowledged, and a renewal counts, only once everything up
//! to it has been applied; what can't be replayed voids all that the node holds.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;

use super::{Change, Record};
use crate::cache::Core;
use crate::clock::{Offset, Time, micros};
use crate::node::Node;
use crate::store::{Page, Position, Records};

pub(crate) struct Follower {
    state: Mutex<Followed>,
    wants_presence: AtomicBool,
    /// Asks for a renewal now, which also catches up.
    pub behind: Notify,
    /// Says that there are writers to acknowledge.
    pub owing: Notify,
}

/// What the node knows of its fleet. While this is locked, no record is applied.
pub(crate) struct Followed {
    pub at: Position,
    /// The size of all the records applied so far.
    pub bytes: u64,
    generations: BTreeMap<String, u64>,
    /// The writers of records that are applied but not acknowledged.
    owed: BTreeSet<u64>,
    /// The fleet as last heard, and while it regroups, those who are not yet back.
    pub nodes: BTreeSet<u64>,
    /// Until this time, nodes of an earlier epoch may hold permits that the store doesn't know of.
    pub regrouping_until: Time,
    /// Counts the times that the store may have forgotten this node's permits.
    pub arrivals: u64,
    /// When the epoch began, on this node's clock.
    pub born: i64,
    pub longest: Duration,
}

impl Followed {
    pub fn generation(&self, cache: &str) -> u64 {
        self.generations.get(cache).copied().unwrap_or_default()
    }

    /// Takes the writers that are owed an acknowledgement.
    pub fn take_owed(&mut self) -> Vec<u64> {
        std::mem::take(&mut self.owed).into_iter().collect()
    }
}

impl Follower {
    pub fn new(liveness: Duration) -> Self {
        let state = Followed {
            at: Position::default(),
            bytes: 0,
            generations: BTreeMap::new(),
            owed: BTreeSet::new(),
            nodes: BTreeSet::new(),
            regrouping_until: 0,
            arrivals: 0,
            born: 0,
            longest: liveness,
        };
        let (behind, owing) = (Notify::new(), Notify::new());
        Self { state: Mutex::new(state), wants_presence: AtomicBool::new(false), behind, owing }
    }

    pub fn lock(&self) -> MutexGuard<'_, Followed> {
        self.state.lock()
    }

    pub fn wants_presence(&self) -> bool {
        self.wants_presence.load(SeqCst)
    }
}

impl Node {
    /// Makes a cache follow the log from here on. The node's first cache makes it take presence.
    pub fn enrol(&self, core: &Arc<Core>) {
        let followed = self.follower.lock();
        core.restart(followed.at.epoch, followed.generation(&core.name));
        self.caches.add(core.clone(), |_| false);
        if !self.follower.wants_presence.swap(true, SeqCst) {
            self.follower.behind.notify_one();
        }
    }

    /// Applies a pushed record if it is the next one, and otherwise asks for what is missing.
    pub(super) fn follow_push(&self, at: Position, record: &[u8]) {
        let mut followed = self.follower.lock();
        if at.epoch == followed.at.epoch && at.index <= followed.at.index + 1 {
            self.apply(&mut followed, at.index, record);
        } else if self.follower.wants_presence() {
            self.follower.behind.notify_one();
        }
    }

    /// Applies the reply to a renewal, and grants presence if that brings the node up to date.
    pub(super) fn follow_renewal(&self, sent: Time, from: Position, page: Page) {
        let now = self.clock.now();
        let measured = Offset::measure(sent, now, page.time);
        let mut followed = self.follower.lock();
        let new_epoch = page.head.epoch != followed.at.epoch;
        {
            let mut offset = self.offset.lock();
            *offset =
                Some(offset.filter(|_| !new_epoch).map_or(measured, |old| old.refine(measured)));
        }
        followed.longest = followed.longest.max(page.longest);
        if new_epoch {
            tracing::info!(epoch = format_args!("{:016x}", page.head.epoch), "following an epoch");
            followed.born = now as i64 - micros(page.age) as i64;
            followed.regrouping_until = now + micros(followed.longest.saturating_sub(page.age));
        }
        let present = BTreeSet::from_iter(page.nodes);
        if present.is_superset(&followed.nodes) || now >= followed.regrouping_until {
            (followed.nodes, followed.regrouping_until) = (present, 0);
        } else {
            followed.nodes.extend(present);
        }
        let arrived = new_epoch || now >= self.presence.until();
        followed.arrivals += u64::from(arrived);

        match page.records {
            Records::Following(records) => {
                for (record, index) in records.iter().zip(from.index + 1..) {
                    self.apply(&mut followed, index, record);
                }
            }
            Records::Gap(generations) if new_epoch || followed.at.index < page.head.index => {
                (followed.at, followed.generations) =
                    (page.head, generations.into_iter().collect());
                self.restart(&followed);
            }
            Records::Gap(_) => {}
        }
        if followed.at.index >= page.head.index {
            self.presence.grant(sent);
        } else {
            self.follower.behind.notify_one();
        }
        if arrived {
            self.budgets.all().iter().for_each(|budget| budget.start_dispatch());
        }
    }

    fn restart(&self, followed: &Followed) {
        for core in self.caches.all() {
            core.restart(followed.at.epoch, followed.generation(&core.name));
        }
    }

    fn apply(&self, followed: &mut Followed, index: u64, bytes: &[u8]) {
        if index != followed.at.index + 1 {
            return;
        }
        followed.bytes += bytes.len() as u64;
        followed.at.index = index;
        let Some(record) = Record::decode(bytes) else {
            // It may have been a cutover. Under a generation of its own, this node trusts no entry.
            tracing::error!("a record of the log can't be read, so all that is cached is dropped");
            followed
                .generations
                .extend(self.caches.all().iter().map(|core| (core.name.clone(), index)));
            return self.restart(followed);
        };
        for (cache, change) in &record.changes {
            if let Change::Cutover = change {
                followed.generations.insert(cache.clone(), index);
                self.each_cache(cache.as_bytes(), |core| core.restart(followed.at.epoch, index));
            } else {
                self.each_cache(cache.as_bytes(), |core| core.apply(change));
            }
        }
        if record.writer == self.id {
            self.acknowledgements.note(self.id, followed.at);
        } else {
            followed.owed.insert(record.writer);
            self.follower.owing.notify_one();
        }
    }
}
