//! The places in the log that closing leaders have offered. A node keeps these for all groups, since a member
//! that starts after an offer, as in a reload, may be the one that gets the lease.

use std::collections::BTreeMap;
use std::time::Duration;

use parking_lot::Mutex;

use crate::base::{Clock, Time, micros};
use crate::fleet::FollowMessage;

/// How long a closing leader reads on for its successor to begin.
pub(super) const SUCCESSOR_BEGINS: Duration = Duration::from_secs(5);

pub(super) struct Offers {
    clock: Clock,
    /// Each with the time at which it lapses.
    by_group: Mutex<BTreeMap<u64, (Vec<u8>, Time)>>,
}

impl Offers {
    pub fn new(clock: Clock) -> Self {
        Self { clock, by_group: Mutex::default() }
    }

    pub fn hear(&self, message: &FollowMessage) {
        match message {
            FollowMessage::Handover { group, position } => {
                let (offers, now) = (&mut *self.by_group.lock(), self.clock.now());
                offers.retain(|_, (_, lapses)| now < *lapses);
                offers.insert(*group, (position.clone(), now + micros(SUCCESSOR_BEGINS)));
            }
            FollowMessage::Successor { group, has_begun: true } => {
                self.by_group.lock().remove(group);
            }
            _ => {}
        }
    }

    pub fn open_to(&self, group: u64) -> Option<Vec<u8>> {
        let offers = self.by_group.lock();
        let (position, lapses) = offers.get(&group)?;
        (self.clock.now() < *lapses).then(|| position.clone())
    }
}
