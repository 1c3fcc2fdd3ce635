//! Runs a group's follower on one of its nodes. The lease only saves work: a heartbeat is true whoever writes
//! it, since a leader begins with a cutover unless it goes on from another's position with no gap, or
//! another group has followed the cache up to where this one starts.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::convert::Infallible;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{join, try_join_all};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::sleep;

use super::member::Member;
use super::offers::{Offers, SUCCESSOR_BEGINS};
use super::succession::FollowedCache;
use crate::base::{BoxError, Error, KeyBuf, KeyBytes, TagId, Time, check_tag, micros, until, when};
use crate::fleet::{Change, Fleet, FollowMessage, node_name};
use crate::store::{Position, origin_key};

/// How long a closing leader waits for a successor to show itself.
const SUCCESSOR_SHOWS: Duration = Duration::from_millis(500);
/// The pause after a follower fails. It doubles while they keep failing.
const FIRST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// Reads an origin's log of changes, for [`Shed::follow`](crate::Shed::follow). `snowshed-origins` has one for
/// databases.
pub trait Follower: Send + Sync + 'static {
    /// Runs on the node that leads: opens the log, calls [`Lead::begin`], and then invalidates what changes
    /// and answers [`Lead::next_sync`]. It must fail if an invalidation does. The future is dropped when
    /// the node stops leading.
    fn lead(&self, lead: &Lead) -> impl Future<Output = Result<Infallible, BoxError>> + Send;

    /// Is called on every node when the origin may have moved to another server. Loads that start later must
    /// not use a connection that is open now, and a leader must not answer a later
    /// [`Lead::next_sync`] from the old server's log. It must not wait.
    fn reconnect(&self) {}
}

/// Where a follower has opened the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    /// At [`Lead::handover`], with no gap.
    Resumed,
    /// Anywhere else. Every commit that it won't read is visible by now.
    Fresh,
}

/// A moment by which a follower is asked to have caught up.
#[derive(Clone, Copy, Debug)]
pub struct SyncPoint {
    time: Timestamp,
    covers: Position,
}

/// One node's turn as the leader.
pub struct Lead {
    member: Arc<Member>,
    group: u64,
    handover: Option<Vec<u8>>,
    offered: Mutex<Option<Vec<u8>>>,
    /// When the next heartbeat is due. `None` until the follower has begun.
    heartbeat_due: Mutex<Option<Time>>,
}

impl Lead {
    /// What the last leader offered, if it is closing and may still be reading.
    pub fn handover(&self) -> Option<&[u8]> {
        self.handover.as_deref()
    }

    /// Waits until the closing leader has caught up with this moment, and says whether it did. A follower needs
    /// this before it resumes if it sees some changes only while it is watching.
    pub async fn overlap(&self) -> Result<bool, Error> {
        self.member.catch_up(SUCCESSOR_BEGINS / 2).await
    }

    /// Call this once the log is open. After a fresh start it cuts the caches over, but for those that an
    /// earlier follower on this node has kept up to date.
    pub async fn begin(&self, start: Start) -> Result<(), Error> {
        if start == Start::Fresh {
            self.member.write(FollowMessage::Reconnect).await?;
            let caches = self.caches_with_a_gap().await?;
            try_join_all(caches.iter().map(|it| self.cutover(it.name(), "start"))).await?;
        }
        *self.heartbeat_due.lock() = Some(0);
        self.member.state.lock().error = None;
        self.member.changed.notify_waiters();
        self.member.send(FollowMessage::Successor { group: self.group, has_begun: true });
        let (origin, resumed) = (&*self.member.budget.name, start == Start::Resumed);
        tracing::info!(origin, resumed, "following the origin's log");
        Ok(())
    }

    /// The caches for which no other group gives a heartbeat from after the log was opened.
    async fn caches_with_a_gap(&self) -> Result<Vec<&FollowedCache>, Error> {
        let (member, mut asked, mut gaps) = (&*self.member, BTreeMap::new(), Vec::new());
        let patience = member.max_lag.min(SUCCESSOR_BEGINS) / 2;
        for cache in &member.caches {
            let last = cache.in_charge_instead_of(member).filter(|last| !last.status().behind);
            let group = last.as_ref().and_then(|last| last.group.get()).map(|group| group.id);
            let is_covered = match (last, group.filter(|group| *group != self.group)) {
                (Some(last), Some(group)) => match asked.entry(group) {
                    Entry::Occupied(known) => *known.get(),
                    Entry::Vacant(unknown) => *unknown.insert(last.catch_up(patience).await?),
                },
                _ => false,
            };
            gaps.extend((!is_covered).then_some(cache));
        }
        Ok(gaps)
    }

    /// Says what a successor needs in order to go on after all that has been invalidated so far.
    pub fn offer_handover(&self, position: Vec<u8>) {
        *self.offered.lock() = Some(position);
    }

    /// Invalidates keys.
    pub async fn invalidate(&self, cache: &str, keys: Vec<Vec<u8>>) -> Result<(), Error> {
        let keys = keys.into_iter().map(|key| KeyBuf::from(KeyBytes::from(&key[..])));
        self.member.fleet.writer.invalidate(cache, keys).await
    }

    /// Purges tags in one cache. Nothing says which keys that ends, so it also ends every value that names
    /// any key of that cache as a tag.
    pub async fn purge(&self, cache: &str, tags: Vec<Vec<u8>>) -> Result<(), Error> {
        tags.iter().try_for_each(|tag| check_tag(tag))?;
        let writer = &self.member.fleet.writer;
        let named =
            writer.write(cache, Change::MarkFamily(TagId::of_family(cache.as_bytes()).named()));
        let tags = tags.iter().map(|tag| KeyBytes::from(&tag[..]).into()).collect();
        let (named, purged) = join(named, writer.purge(cache, tags)).await;
        named.and(purged)
    }

    /// Cuts a cache over, and counts that under `cause`.
    pub async fn cutover(&self, cache: &str, cause: &'static str) -> Result<(), Error> {
        *self.member.state.lock().cutovers.entry(cause.into()).or_default() += 1;
        self.member.fleet.writer.cutover(cache).await
    }

    /// Ends when a heartbeat is due, or somebody asks for one. Dropping the future loses nothing.
    pub async fn next_sync(&self) -> SyncPoint {
        let (member, Fleet { host, store_clock, .. }) = (&self.member, &self.member.fleet);
        let due = when(&member.changed, || *self.heartbeat_due.lock()).await;
        let asked = when(&member.changed, || member.state.lock().wants_heartbeat.then_some(()));
        until(host.clock.sleep_until(due), asked).await;

        let every = (member.max_lag / 5).min(Duration::from_secs(1));
        *self.heartbeat_due.lock() = Some(host.clock.now() + micros(every));
        member.state.lock().wants_heartbeat = false;
        SyncPoint { covers: member.fleet.log.position(), time: store_clock.now() }
    }

    /// Call this once every commit that had returned, or was visible, before `point` was given has been invalidated.
    pub async fn synced(&self, SyncPoint { time, covers }: SyncPoint) -> Result<(), Error> {
        let (group, time) = (self.group, time.as_microsecond());
        self.member.send(FollowMessage::Heartbeat { group, time, covers, leader: node_name() });
        Ok(())
    }

    /// Offers the position to the group, and says whether there may be anybody to take it.
    async fn offer(&self) -> bool {
        let has_others = self.has_younger_member().await
            || !self.member.fleet.store.nodes().await.is_ok_and(|nodes| nodes.len() <= 1);
        let Some(position) = self.offered.lock().take().filter(|_| has_others) else {
            return false;
        };
        let message = FollowMessage::Handover { group: self.group, position };
        self.member.write(message).await.is_ok()
    }

    /// Whether this node has a newer member of this group. That may still be finding out which group it is in.
    async fn has_younger_member(&self) -> bool {
        let Some(younger) = self.member.state.lock().younger.upgrade() else { return false };
        let group = when(&younger.changed, || younger.group.get().map(|group| group.id));
        until(until(younger.stopped(), sleep(SUCCESSOR_BEGINS / 2)), group).await
            == Some(self.group)
    }

    /// Says whether one has shown itself.
    async fn wait_for_successor(&self) -> bool {
        let member = &self.member;
        let successor = |is_far_enough: fn(bool) -> bool| {
            when(&member.changed, move || {
                member.state.lock().successor_has_begun.filter(|it| is_far_enough(*it))
            })
        };
        let has_shown = until(sleep(SUCCESSOR_SHOWS), successor(|_| true)).await.is_some();
        if has_shown {
            until(sleep(SUCCESSOR_BEGINS), successor(|has_begun| has_begun)).await;
        }
        has_shown
    }

    /// Tells the fleet that no heartbeat will come. Any member that is left falls back to a window.
    async fn end_group(&self) {
        let member = &*self.member;
        let has_moved_on = |cache: &FollowedCache| {
            let other = cache.in_charge_instead_of(member);
            other.is_some_and(|it| it.group.get().is_some_and(|group| group.id != self.group))
        };
        let left = member.caches.iter().filter(|cache| !has_moved_on(cache));
        let marks = left.flat_map(FollowedCache::marks).collect();
        let written = member.write(FollowMessage::End { group: self.group, marks });
        until(sleep(SUCCESSOR_SHOWS), written).await;
    }
}

/// Leads whenever no other member does, until this one is stopped.
pub(super) async fn take_turns(
    member: &Arc<Member>,
    group: u64,
    offers: &Offers,
    follower: &impl Follower,
) {
    let Fleet { host, presence, .. } = &member.fleet;
    let mut pause = FIRST_PAUSE;
    while until(member.stopped(), presence.attached()).await.is_some() && !host.closing.is_set() {
        let (started, handover) = (host.clock.now(), offers.open_to(group));
        let rest = match take_turn(member, group, offers, follower).await {
            // The last leader has offered its place, and is about to give up its lease.
            Ok(()) if handover.is_some() => Duration::from_millis(20),
            Ok(()) => presence.liveness() / 10,
            Err(error) => {
                tracing::warn!(origin = &*member.budget.name, %error, "could not follow the origin's log");
                member.state.lock().error = Some(error.to_string());
                member.changed.notify_waiters();
                let has_lasted = host.clock.now() > started + micros(6 * LONGEST_PAUSE);
                pause = if has_lasted { FIRST_PAUSE } else { pause };
                let rest = pause;
                pause = LONGEST_PAUSE.min(2 * pause);
                rest
            }
        };
        let offered = when(&member.changed, || {
            offers.open_to(group).filter(|it| Some(it) != handover.as_ref())
        });
        if until(until(offered, sleep(rest)), member.stopped()).await.is_some() {
            return;
        }
    }
}

/// Runs the follower if this node gets the lease, until it fails, loses that, or has handed over.
async fn take_turn(
    member: &Arc<Member>,
    group: u64,
    offers: &Offers,
    follower: &impl Follower,
) -> Result<(), BoxError> {
    let lead = OnceLock::new();
    let follow = async {
        let (handover, (offered, heartbeat_due)) = (offers.open_to(group), Default::default());
        if handover.is_some() {
            member.send(FollowMessage::Successor { group, has_begun: false });
        }
        member.state.lock().is_leading = true;
        let lead = lead.get_or_init(|| Lead {
            member: member.clone(),
            group,
            handover,
            offered,
            heartbeat_due,
        });
        let outcome = AssertUnwindSafe(follower.lead(lead)).catch_unwind().await;
        outcome.unwrap_or_else(|_| Err("the follower panicked".into()))
    };
    let mut follow = Box::pin(follow);
    let lease = origin_key(group, "leader");
    // Every node hears of the offer before the lease is free, so whichever member gets that can take it up.
    let mut is_offered = false;
    let offer = async {
        member.stopped().await;
        let Some(lead) = lead.get() else { return };
        is_offered = until(sleep(SUCCESSOR_BEGINS), lead.offer()).await == Some(true);
    };
    let ended = member.fleet.leases.lead(lease, until(offer, &mut follow)).await;
    // The lease gives `Some(None)` if this member was stopped while it led.
    if let Some(lead) = lead.get().filter(|_| is_offered || matches!(ended, Ok(Some(None)))) {
        // The follower reads on until its successor does.
        let successor = until(follow, async { is_offered && lead.wait_for_successor().await });
        let has_no_successor = successor.await == Some(false);
        // A node that closes is usually replaced, and its successor may only be slow.
        let is_closing = member.fleet.host.closing.is_set();
        if has_no_successor && !is_closing && lead.heartbeat_due.lock().is_some() {
            lead.end_group().await;
        }
    }
    member.state.lock().is_leading = false;
    match ended {
        Ok(Some(Some(Err(error)))) => Err(error),
        Ok(None) if lead.get().is_some() => {
            let cause = "this node stalled, or Redis lost its data";
            tracing::warn!(
                origin = &*member.budget.name,
                "stopped reading the origin's log, since {cause}"
            );
            Ok(())
        }
        _ => Ok(()),
    }
}
