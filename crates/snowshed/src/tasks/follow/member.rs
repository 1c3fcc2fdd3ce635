//! One node's part in one group. It lets its caches answer for as long as the last heartbeat or window allows,
//! and writes a window itself shortly before that ends.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use futures_util::future::join;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tokio::time::sleep;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::leader::{self, Follower};
use super::offers::Offers;
use super::succession::FollowedCache;
use crate::base::{Error, Latch, Time, micros, until, when};
use crate::fleet::{Change, Declaration, Fleet, FollowGroup, FollowMessage, FollowedSet};
use crate::origin::{Budget, OriginIdentity};
use crate::store::Position;

pub(crate) struct Member {
    pub(super) fleet: Fleet,
    pub(super) budget: Arc<Budget>,
    identity: Arc<OriginIdentity>,
    pub(super) caches: Vec<FollowedCache>,
    /// Tells a node that syncs which caches to answer for itself, should no leader do so.
    pub(super) set: FollowedSet,
    pub(super) max_lag: Duration,
    fingerprint: String,
    /// Known once the origin has said what it is.
    pub(super) group: OnceLock<FollowGroup>,
    /// Calls [`Follower::reconnect`], once this member runs.
    reconnect: OnceLock<Box<dyn Fn() + Send + Sync>>,
    pub(super) state: Mutex<MemberState>,
    pub(super) changed: Notify,
    /// Set to make it stop, and once it has.
    pub stopping: Latch,
    pub(super) has_ended: Latch,
}

#[derive(Default)]
pub(super) struct MemberState {
    /// When the caches must stop answering, and the window that they are in.
    until: Time,
    window: Option<u64>,
    /// Whether they have been allowed to answer in this epoch, so that other values may be built from theirs.
    has_answered: bool,
    /// A `sync` may have returned without waiting for this group, if it had no right to answer at that place in
    /// the log. So only a heartbeat that covers it counts.
    must_cover: Position,
    /// Whether anybody waits for a heartbeat.
    pub wants_heartbeat: bool,
    /// The last heartbeat's time, and its leader.
    heartbeat: Option<(Time, String)>,
    /// The name of its last request for a heartbeat, and that one's place in the log once it has come.
    own_request: (u64, Option<Position>),
    /// What the last heartbeat covers.
    covered: Position,
    /// Since the last offer to hand over, whether a successor has shown itself, and if so, whether it has begun.
    pub successor_has_begun: Option<bool>,
    /// The node's latest other member on this origin, which may be that successor.
    pub younger: Weak<Member>,
    pub is_leading: bool,
    pub error: Option<String>,
    pub cutovers: BTreeMap<String, u64>,
}

impl Member {
    pub fn new(
        fleet: &Fleet,
        (budget, identity): (Arc<Budget>, Arc<OriginIdentity>),
        caches: Vec<FollowedCache>,
        fingerprint: String,
        max_lag: Duration,
    ) -> Arc<Self> {
        let (group, reconnect, state, changed, stopping, has_ended) = Default::default();
        let (fleet, origin) = (fleet.clone(), budget.name.to_string());
        let names: Vec<_> = caches.iter().map(|cache| cache.name().to_owned()).collect();
        let id = xxh3_64(format!("{:?}", (&origin, &names)).as_bytes());
        Arc::new(Self {
            fleet,
            budget,
            identity,
            caches,
            set: FollowedSet { id, origin, caches: names },
            max_lag,
            fingerprint,
            group,
            reconnect,
            state,
            changed,
            stopping,
            has_ended,
        })
    }

    pub(super) async fn run(self: &Arc<Self>, offers: &Offers, follower: impl Follower) {
        let _ended = SetOnDrop(&self.has_ended);
        let follower = Arc::new(follower);
        let told = follower.clone();
        self.reconnect.get_or_init(|| Box::new(move || told.reconnect()));
        let Some(identity) = until(self.stopped(), self.identity.confirmed.wait()).await else {
            return;
        };
        let (origin, set) = (self.set.origin.clone(), self.set.id);
        let what = format!("{:?}", (set, &self.fingerprint, micros(self.max_lag)));
        let id = xxh3_64_with_seed(what.as_bytes(), *identity);
        let group = FollowGroup { origin, id, max_lag: self.max_lag, set };
        // A node that syncs must know of the group before this node answers as one of it.
        self.fleet.declare(|| Declaration::follow(self.group.get_or_init(|| group)));
        self.changed.notify_waiters();
        let windows = until(self.stopped(), self.write_windows(id));
        join(windows, leader::take_turns(self, id, offers, &*follower)).await;
    }

    /// Ends when the node closes, or nobody needs this member any more.
    pub(super) async fn stopped(&self) {
        until(self.fleet.host.closing.wait(), self.stopping.wait()).await;
    }

    /// Ends once there has been a heartbeat, or a failure to lead.
    pub async fn settled(&self) {
        let is_settled = || {
            let state = self.state.lock();
            (state.heartbeat.is_some() || state.error.is_some()).then_some(())
        };
        let patience = self.max_lag.min(Duration::from_secs(5)) + self.fleet.presence.liveness();
        let given_up = until(sleep(patience), self.identity.failed.wait());
        until(given_up, when(&self.changed, is_settled)).await;
    }

    /// Starts to write a message. If it is lost, time makes up for it.
    pub(super) fn send(&self, message: FollowMessage) {
        drop(self.fleet.writer.write(&self.budget.name, Change::Follow(message)));
    }

    /// Ends once every node has the message.
    pub(super) async fn write(&self, message: FollowMessage) -> Result<(), Error> {
        self.fleet.writer.write(&self.budget.name, Change::Follow(message)).await
    }

    /// Asks its group's leader for a heartbeat, and says whether one that was begun after this call came in time.
    pub(super) async fn catch_up(&self, patience: Duration) -> Result<bool, Error> {
        // With a name of its own, no earlier request of this node's can be taken for it.
        let name = self.fleet.host.random.next();
        self.state.lock().own_request = (name, None);
        self.write(FollowMessage::Sync { node: name, number: 0 }).await?;
        let covered = || {
            let state = self.state.lock();
            state.own_request.1.filter(|request| state.covered.has_reached(*request))
        };
        Ok(until(sleep(patience), when(&self.changed, covered)).await.is_some())
    }

    fn reconnect(&self) {
        self.reconnect.get().iter().for_each(|reconnect| reconnect());
    }

    async fn write_windows(&self, group: u64) {
        let Fleet { host, presence, store_clock, .. } = &self.fleet;
        loop {
            presence.attached().await;
            // Members take different times, so that usually only one writes.
            let margin =
                (micros(self.max_lag) as f64 * (0.05 + 0.1 * host.random.fraction())) as u64;
            let (changed, until_then) = (self.changed.notified(), self.state.lock().until);
            if host.clock.now() + margin < until_then {
                until(changed, host.clock.sleep_until(until_then - margin)).await;
                continue;
            }
            let marks = self.caches.iter().flat_map(FollowedCache::marks);
            let has_answered = self.state.lock().has_answered;
            let marks = marks.filter(|_| has_answered).collect();
            self.send(FollowMessage::Window {
                group,
                time: store_clock.now().as_microsecond(),
                marks,
            });
            let moved =
                when(&self.changed, || (self.state.lock().until != until_then).then_some(()));
            until(sleep(presence.liveness() / 6), moved).await;
        }
    }

    pub(super) fn hear(&self, at: Position, message: &FollowMessage) {
        let (state, now) = (&mut *self.state.lock(), self.fleet.host.clock.now());
        let own = self.group.get().map(|group| group.id);
        let max_lag = micros(self.max_lag);
        let on_own_clock = |time: i64| {
            let time = Timestamp::from_microsecond(time).unwrap_or_default();
            self.fleet.store_clock.offset().window(time).first.min(now)
        };
        // Less than a fifth is too little to go back to, and too little to stay with.
        let is_ample = |until: Time| until > now + max_lag / 5;
        match message {
            FollowMessage::Sync { node, .. } => {
                if *node == state.own_request.0 {
                    state.own_request.1 = Some(at);
                }
                if now >= state.until {
                    state.must_cover = at;
                }
                state.wants_heartbeat = true;
            }
            FollowMessage::Heartbeat { group, time, covers, leader } if Some(*group) == own => {
                let (time, until) = (on_own_clock(*time), on_own_clock(*time) + max_lag);
                let is_better =
                    if state.window.is_some() { is_ample(until) } else { until > state.until };
                if covers.has_reached(state.must_cover) {
                    state.covered = *covers;
                    state.heartbeat = Some((time, leader.clone()));
                    if is_better {
                        self.allow(state, until, None);
                    }
                }
            }
            FollowMessage::Window { group, time, marks } if Some(*group) == own => {
                let has_the_marks_needed = !marks.is_empty() || !state.has_answered;
                if has_the_marks_needed && !is_ample(state.until) {
                    self.allow(state, on_own_clock(*time) + max_lag, Some(at.index));
                }
                state.wants_heartbeat = true;
            }
            FollowMessage::End { group, .. } if Some(*group) == own => {
                (state.must_cover, state.wants_heartbeat) = (at, true);
                self.allow(state, 0, state.window);
            }
            FollowMessage::Reconnect => self.reconnect(),
            FollowMessage::Handover { group, .. } if Some(*group) == own => {
                state.successor_has_begun = None;
            }
            FollowMessage::Successor { group, has_begun } if Some(*group) == own => {
                state.successor_has_begun = Some(*has_begun);
            }
            _ => return,
        }
        self.changed.notify_waiters();
    }

    pub(super) fn reset(&self, at: Position) {
        let state = &mut *self.state.lock();
        state.has_answered &= state.must_cover.epoch == at.epoch;
        (state.must_cover, state.wants_heartbeat) = (at, true);
        self.reconnect();
        self.allow(state, 0, state.window);
        self.changed.notify_waiters();
    }

    fn allow(&self, state: &mut MemberState, until: Time, window: Option<u64>) {
        let origin = &*self.budget.name;
        if state.heartbeat.is_some() && state.window.is_none() && window.is_some() {
            tracing::warn!(origin, "following is behind, so values are kept only for max_lag");
            self.reconnect();
        }
        (state.until, state.window) = (until, window);
        state.has_answered |= until > 0;
        self.caches.iter().for_each(|cache| cache.allow(self, until, window));
    }

    pub fn status(&self) -> FollowStatus {
        let (state, now) = (self.state.lock(), self.fleet.host.clock.now());
        let behind = state.window.is_some() || now >= state.until;
        let heartbeat = state.heartbeat.as_ref();
        FollowStatus {
            origin: self.budget.name.to_string(),
            leading: state.is_leading,
            leader: heartbeat.filter(|_| !behind).map(|(_, leader)| leader.clone()),
            lag_seconds: heartbeat.map(|(time, _)| now.saturating_sub(*time) as f64 / 1e6),
            behind,
            error: state.error.clone().filter(|_| behind),
            cutovers: state.cutovers.clone(),
        }
    }
}

struct SetOnDrop<'a>(&'a Latch);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.set();
    }
}

/// How following one origin stands, as one node sees it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FollowStatus {
    /// The origin's name.
    pub origin: String,
    /// Whether this node leads.
    pub leading: bool,
    /// The host and process of the node that leads, unless following is behind.
    pub leader: Option<String>,
    /// The age of the last heartbeat: all earlier commits have been invalidated. Heartbeats come five times
    /// in each `max_lag`, and at least once a second.
    pub lag_seconds: Option<f64>,
    /// Whether heartbeats are overdue, so that values are kept only for `max_lag`, and filters are off.
    pub behind: bool,
    /// While it is behind, why this node last failed to lead.
    pub error: Option<String>,
    /// The cutovers that this node has made as the leader, by cause.
    pub cutovers: BTreeMap<String, u64>,
}
