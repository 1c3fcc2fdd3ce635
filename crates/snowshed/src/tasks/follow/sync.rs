//! Waits until no node can answer from before the commits that have returned so far. For each group that is
//! when a heartbeat covers this node's request, or when all that the group was allowed to serve has run out,
//! or when every node has heard that the group has ended. Values that are tagged with followed keys don't run out,
//! so the node ends those itself, for each cache that no heartbeat has answered for.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::ALL_ORIGINS;
use crate::base::{Error, TagId, Time, micros, until, when};
use crate::fleet::{Change, Fleet, FollowGroup, FollowMessage, FollowedSet};
use crate::store::Position;

pub(super) struct Syncs {
    fleet: Fleet,
    requests: AtomicU64,
    heard: Mutex<FollowNews>,
    changed: Notify,
    warned_of: Mutex<BTreeSet<Option<String>>>,
}

/// Why a sync need wait no longer for a group.
#[derive(Clone, Copy, PartialEq)]
enum GroupAnswer {
    CaughtUp,
    NoMembers,
    /// Other nodes may not have heard of that yet.
    Ended,
    /// All that it was allowed to serve has run out.
    Silent,
}

/// What this node has heard since it last had a gap in the log.
#[derive(Default)]
struct FollowNews {
    since: Time,
    /// For each origin, the number and the place of this node's last request.
    requests: BTreeMap<String, (u64, Position)>,
    groups: BTreeMap<u64, GroupNews>,
}

#[derive(Clone, Copy, Default)]
struct GroupNews {
    /// When its last heartbeat or window came.
    allowed: Time,
    covered: Position,
    /// The place of its last end, and whether no heartbeat or window has come since.
    ended: Position,
    is_over: bool,
}

impl Syncs {
    pub fn new(fleet: &Fleet) -> Self {
        let (requests, heard, changed, warned_of) = Default::default();
        Self { fleet: fleet.clone(), requests, heard, changed, warned_of }
    }

    pub fn hear(&self, origin: &str, at: Position, message: &FollowMessage) {
        let (heard, now) = (&mut *self.heard.lock(), self.fleet.host.clock.now());
        match *message {
            FollowMessage::Sync { node, number } if node == self.fleet.node => {
                if origin != ALL_ORIGINS && self.fleet.catalog.groups(Some(origin)).is_empty() {
                    return;
                }
                let last = heard.requests.entry(origin.into()).or_default();
                *last = (number.max(last.0), at);
            }
            FollowMessage::Heartbeat { group, covers, .. } => {
                let group = heard.groups.entry(group).or_default();
                (group.allowed, group.is_over) = (now, false);
                if !group.covered.has_reached(covers) {
                    group.covered = covers;
                }
            }
            FollowMessage::Window { group, .. } => {
                let group = heard.groups.entry(group).or_default();
                (group.allowed, group.is_over) = (now, false);
            }
            FollowMessage::End { group, .. } => {
                let group = heard.groups.entry(group).or_default();
                (group.ended, group.is_over) = (at, true);
            }
            _ => return,
        }
        self.changed.notify_waiters();
    }

    pub fn reset(&self) {
        *self.heard.lock() =
            FollowNews { since: self.fleet.host.clock.now(), ..FollowNews::default() };
    }

    pub async fn sync(&self, origin: Option<&str>) -> Result<(), Error> {
        let Fleet { node, host, presence, writer, catalog, .. } = &self.fleet;
        let (name, started) = (origin.unwrap_or(ALL_ORIGINS), host.clock.now());
        // The answers come through the log, which only a node with presence reads.
        presence.want();
        presence.wait_out_lapse().await;

        let number = self.requests.fetch_add(1, Relaxed) + 1;
        writer.write(name, Change::Follow(FollowMessage::Sync { node: *node, number })).await?;
        let written = host.clock.now();
        let (groups, sets) = (catalog.groups(origin), catalog.followed(origin));
        if sets.is_empty() && groups.is_empty() {
            if origin.is_some() {
                return Err(Error::invalid(format_args!(
                    "no node follows the origin {name:.140?}"
                )));
            }
            if self.is_new_warning(None) {
                tracing::warn!(
                    "a sync did nothing, since no node of this fleet follows a database"
                );
            }
            return Ok(());
        }

        let request =
            self.heard.lock().requests.get(name).filter(|it| it.0 >= number).map(|it| it.1);
        let wait = async |group: &FollowGroup| {
            let run_out = host.clock.sleep_until(written + micros(group.max_lag));
            let answer = || self.heard.lock().answer(group, request?, started);
            let answer = until(run_out, when(&self.changed, answer)).await;
            (group.set, answer.unwrap_or_else(|| self.heard.lock().lack_of_answer(group, written)))
        };
        let answers = join_all(groups.iter().map(wait)).await;
        let caches = unanswered(&sets, &answers);
        for &cache in caches.iter().filter(|cache| self.is_new_warning(Some(cache))) {
            tracing::warn!(
                cache,
                "no leader answered a sync for this cache; while none does, each sync ends all values that are tagged with its keys"
            );
        }
        if !caches.is_empty() || answers.iter().any(|(_, answer)| *answer == GroupAnswer::Ended) {
            // A node that has this record has that end too.
            let marks = caches.into_iter().flat_map(TagId::of_cache).collect();
            writer.write(name, Change::Follow(FollowMessage::Unanswered { marks })).await?;
        }
        Ok(())
    }

    /// A program may sync for each of its requests, so a warning is given once.
    fn is_new_warning(&self, cache: Option<&str>) -> bool {
        self.warned_of.lock().insert(cache.map(String::from))
    }
}

/// The caches that have a silent group, or none that has caught up. `answers` has each group's set.
fn unanswered<'a>(
    sets: &'a [Arc<FollowedSet>],
    answers: &[(u64, GroupAnswer)],
) -> BTreeSet<&'a str> {
    let has = |set: &FollowedSet, answer| answers.contains(&(set.id, answer));
    let caches = |is_wanted: &dyn Fn(&FollowedSet) -> bool| -> BTreeSet<_> {
        sets.iter()
            .filter(|set| is_wanted(set))
            .flat_map(|set| &set.caches)
            .map(String::as_str)
            .collect()
    };
    let mut left = caches(&|set| !has(set, GroupAnswer::CaughtUp));
    if !left.is_empty() {
        left = &left - &caches(&|set| has(set, GroupAnswer::CaughtUp));
    }
    &left | &caches(&|set| has(set, GroupAnswer::Silent))
}

impl FollowNews {
    /// What a group has made of a request, for a sync that `started` then. `None` if that is still open.
    fn answer(&self, group: &FollowGroup, request: Position, started: Time) -> Option<GroupAnswer> {
        let news = self.groups.get(&group.id).copied().unwrap_or_default();
        if news.covered.has_reached(request) {
            Some(GroupAnswer::CaughtUp)
        } else if news.allowed.max(self.since) + micros(group.max_lag) < started {
            Some(GroupAnswer::NoMembers)
        } else {
            (news.is_over || news.ended.has_reached(request)).then_some(GroupAnswer::Ended)
        }
    }

    /// What it means that a group has let `max_lag` pass since a request was `written`.
    fn lack_of_answer(&self, group: &FollowGroup, written: Time) -> GroupAnswer {
        let has_missed_nothing = self.since <= written;
        if has_missed_nothing && !self.groups.contains_key(&group.id) {
            GroupAnswer::NoMembers
        } else {
            GroupAnswer::Silent
        }
    }
}
