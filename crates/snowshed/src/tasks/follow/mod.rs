//! Following an origin's own log of changes. The nodes that follow one database for the same caches are a
//! group. Its leader runs the [`Follower`], which writes ordinary invalidations.
//!
//! A followed cache answers only for `max_lag` after the time in one of two kinds of record. A **heartbeat**
//! says that all earlier commits have been invalidated. While none comes, members write **windows**, and serve
//! only what was loaded after the last. So whatever fails, nothing is served that lags by more.
//!
//! | Part | Job |
//! |---|---|
//! | `member` | One node's part in one group: how long its caches may answer |
//! | `leader` | Elections, handovers, and what the follower is given |
//! | `offers` | What closing leaders have offered their successors |
//! | `succession` | Passes a cache from one member to another, when the node's config changes |
//! | `sync` | Waits until every group of an origin has caught up |

mod leader;
mod member;
mod offers;
mod succession;
mod sync;

use std::sync::Arc;

pub use self::leader::{Follower, Lead, Start, SyncPoint};
pub use self::member::FollowStatus;
pub(crate) use self::member::Member;
use self::offers::Offers;
pub(crate) use self::succession::{FollowedCache, MemberHandle, Succession};
use self::sync::Syncs;
use crate::base::{Error, Registry};
use crate::fleet::{Declaration, Fleet, FollowListener, FollowMessage};
use crate::store::Position;

/// All of a node's following.
pub(crate) struct Followers {
    fleet: Fleet,
    /// By origin.
    members: Registry<Member>,
    offers: Offers,
    syncs: Syncs,
}

impl Followers {
    pub fn new(fleet: &Fleet) -> Arc<Self> {
        let (members, offers) = (Registry::default(), Offers::new(fleet.host.clock));
        let followers =
            Arc::new(Self { fleet: fleet.clone(), members, offers, syncs: Syncs::new(fleet) });
        let listener: Arc<dyn FollowListener> = followers.clone();
        fleet.log.set_follow_listener(Arc::downgrade(&listener));
        followers
    }

    pub fn start(self: &Arc<Self>, member: &Arc<Member>, follower: impl Follower) {
        for older in self.members.named(&member.budget.name) {
            older.state.lock().younger = Arc::downgrade(member);
        }
        self.fleet.log.between_records(|progress| {
            member.reset(progress.at);
            self.members.add(&member.budget.name, member);
        });
        self.fleet.declare(|| Declaration::followed(&member.set));
        // The task keeps this listener for as long as it hands over.
        let (listener, member) = (self.clone(), member.clone());
        self.fleet.host.spawn(async move { member.run(&listener.offers, follower).await });
    }

    pub fn members(&self) -> Vec<Arc<Member>> {
        self.members.all()
    }

    pub async fn sync(&self, origin: Option<&str>) -> Result<(), Error> {
        self.syncs.sync(origin).await
    }
}

impl FollowListener for Followers {
    fn hear(&self, origin: &str, at: Position, message: &FollowMessage) {
        let members =
            if origin == ALL_ORIGINS { self.members() } else { self.members.named(origin) };
        self.offers.hear(message);
        members.iter().for_each(|member| member.hear(at, message));
        self.syncs.hear(origin, at, message);
    }

    fn reset(&self, at: Position) {
        self.members().iter().for_each(|member| member.reset(at));
        self.syncs.reset();
    }

    fn declarations(&self) -> Vec<Declaration> {
        let members = self.members();
        let groups = members.iter().filter_map(|it| it.group.get().map(Declaration::follow));
        groups.chain(members.iter().map(|member| Declaration::followed(&member.set))).collect()
    }

    fn is_idle(&self) -> bool {
        self.members().iter().all(|member| member.has_ended.is_set())
    }
}

/// Stands in a message for the name of every origin.
const ALL_ORIGINS: &str = "";
