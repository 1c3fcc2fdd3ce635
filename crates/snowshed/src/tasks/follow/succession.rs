//! Which member says how long a cache may answer. A cache that is followed anew stays with its old member until
//! the new one has a heartbeat, so it keeps its values, and loses nothing if the new follower fails.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::Member;
use crate::base::{TagId, Time};
use crate::engine::Contents;

/// Keeps a member running.
pub(crate) struct MemberHandle(pub Arc<Member>);

impl Drop for MemberHandle {
    fn drop(&mut self) {
        self.0.stopping.set();
    }
}

/// One cache's members. The cache owns this.
#[derive(Default)]
pub(crate) struct Succession(Mutex<Incumbents>);

#[derive(Default)]
struct Incumbents {
    in_charge: Option<Arc<MemberHandle>>,
    next: Option<Arc<MemberHandle>>,
}

impl Succession {
    pub fn add(&self, member: &Arc<MemberHandle>) {
        let members = &mut *self.0.lock();
        let place =
            if members.in_charge.is_none() { &mut members.in_charge } else { &mut members.next };
        *place = Some(member.clone());
    }

    pub fn in_charge(&self) -> Option<Arc<Member>> {
        Some(self.0.lock().in_charge.as_ref()?.0.clone())
    }
}

/// A cache, as one of its members has it.
pub(crate) struct FollowedCache {
    pub contents: Arc<Contents>,
    pub succession: Weak<Succession>,
}

impl FollowedCache {
    pub(super) fn name(&self) -> &str {
        self.contents.name()
    }

    /// What ends the values that were built from this cache's.
    pub(super) fn marks(&self) -> [TagId; 2] {
        TagId::of_cache(self.name())
    }

    /// The other member that is in charge, if there is one.
    pub(super) fn in_charge_instead_of(&self, member: &Member) -> Option<Arc<Member>> {
        let in_charge = self.succession.upgrade()?.in_charge()?;
        (!std::ptr::eq(&*in_charge, member)).then_some(in_charge)
    }

    /// Lets the cache answer `until` then, if `member` is in charge, or is next and has a heartbeat.
    pub(super) fn allow(&self, member: &Member, until: Time, window: Option<u64>) {
        let Some(succession) = self.succession.upgrade() else { return };
        let members = &mut *succession.0.lock();
        let is_this = |it: &Arc<MemberHandle>| std::ptr::eq(&*it.0, member);
        let has_heartbeat = until > 0 && window.is_none();
        if let Some(next) = members.next.take_if(|next| has_heartbeat && is_this(next)) {
            members.in_charge = Some(next);
        }
        if members.in_charge.as_ref().is_some_and(is_this) {
            self.contents.allow_until(until, window);
        }
    }
}
