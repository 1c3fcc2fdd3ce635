//! Who is in the fleet, as this node last heard.

use std::collections::BTreeSet;
use std::time::Duration;

use parking_lot::Mutex;

use crate::base::{Time, micros};
use crate::store::Page;

pub(crate) struct Roster(Mutex<Heard>);

struct Heard {
    members: Members,
    /// The present nodes and, early in an epoch, those of the last one that are not back yet.
    ids: BTreeSet<u64>,
    /// When the epoch began on this node's clock, which may be before that clock's zero.
    epoch_start: i64,
    longest_liveness: Duration,
}

/// The fleet at one moment.
#[derive(Clone, Copy, Default)]
pub(crate) struct Members {
    pub epoch: u64,
    /// The number of nodes; zero before the store has answered.
    pub count: usize,
    /// Until this time, nodes of an earlier epoch may hold permits that the store doesn't know of.
    pub regrouping_until: Time,
    /// How often this node has joined or come back. Each time, the store may have forgotten its permits.
    pub arrivals: u64,
}

impl Roster {
    pub(super) fn new(liveness: Duration) -> Self {
        let (members, ids) = Default::default();
        Self(Mutex::new(Heard { members, ids, epoch_start: 0, longest_liveness: liveness }))
    }

    pub fn members(&self) -> Members {
        self.0.lock().members
    }

    pub fn epoch_age(&self, now: Time) -> Duration {
        Duration::from_micros((now as i64 - self.0.lock().epoch_start).max(0) as u64)
    }

    /// The longest `liveness` that any node is known to have used. A node of an earlier epoch may go on
    /// answering for this long.
    pub(super) fn longest_liveness(&self) -> Duration {
        self.0.lock().longest_liveness
    }

    pub(super) fn note_liveness(&self, liveness: Duration) {
        let mut heard = self.0.lock();
        heard.longest_liveness = heard.longest_liveness.max(liveness);
    }

    /// Takes in the reply to a renewal. `arrived` says that this node had no presence in its epoch.
    pub(super) fn update(&self, page: &Page, arrived: bool, now: Time) {
        let heard = &mut *self.0.lock();
        let members = &mut heard.members;
        heard.longest_liveness = heard.longest_liveness.max(page.longest);
        if page.head.epoch != members.epoch {
            members.epoch = page.head.epoch;
            members.regrouping_until =
                now + micros(heard.longest_liveness.saturating_sub(page.age));
            heard.epoch_start = now as i64 - micros(page.age) as i64;
        }
        let present = BTreeSet::from_iter(page.nodes.iter().copied());
        if present.is_superset(&heard.ids) || now >= members.regrouping_until {
            heard.ids = present;
            members.regrouping_until = 0;
        } else {
            heard.ids.extend(present);
        }
        members.count = heard.ids.len();
        members.arrivals += u64::from(arrived);
    }
}
