//! Waits until no node can answer from before the commits that have returned so far. For each group that is
//! when a heartbeat covers this node's request, or when all that the group was allowed to serve has run out,
//! or when every node has heard that the group has ended. Values that are tagged with followed keys don't run out,
//! so the node ends those itself, for each cache that no heartbeat has answered for.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::ALL_ORIGINS;
use crate::base::{Error, TagId, Time, micros, until, when};
use crate::fleet::{Change, Fleet, FollowGroup, FollowMessage};
use crate::store::Position;

pub(super) struct Syncs {
    fleet: Fleet,
    requests: AtomicU64,
    heard: Mutex<FollowNews>,
    changed: Notify,
    has_warned: AtomicBool,
}

/// Why a sync need wait no longer for a group.
#[derive(Clone, Copy, PartialEq)]
enum Answer {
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
        let (requests, heard, changed, has_warned) = Default::default();
        Self { fleet: fleet.clone(), requests, heard, changed, has_warned }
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
        let (written, groups) = (host.clock.now(), catalog.groups(origin));
        let mut origins = catalog.followed_origins();
        origins.retain(|it| origin.is_none() || it == name);
        if origins.is_empty() && groups.is_empty() {
            if origin.is_some() {
                return Err(Error::invalid(format_args!(
                    "no node follows the origin {name:.140?}"
                )));
            }
            self.warn_once("a sync did nothing, since no node of this fleet follows a database");
            return Ok(());
        }

        let request =
            self.heard.lock().requests.get(name).filter(|it| it.0 >= number).map(|it| it.1);
        let wait = async |group: &FollowGroup| {
            let run_out = host.clock.sleep_until(written + micros(group.max_lag));
            let answer = || self.heard.lock().answer(group, request?, started);
            until(run_out, when(&self.changed, answer)).await.unwrap_or(Answer::Silent)
        };
        let answers: Vec<_> = groups.iter().zip(join_all(groups.iter().map(wait)).await).collect();
        let caches = self.unanswered(&origins, &answers);
        if caches.is_empty() {
            self.has_warned.store(false, Relaxed);
        } else {
            self.warn_once(
                "no node is keeping up with the database, so each sync ends all values that are tagged with followed keys",
            );
        }
        if !caches.is_empty() || answers.iter().any(|(_, answer)| *answer == Answer::Ended) {
            // A node that has this record has that end too.
            let marks = caches.iter().flat_map(|cache| TagId::of_cache(cache)).collect();
            writer.write(name, Change::Follow(FollowMessage::Unanswered { marks })).await?;
        }
        Ok(())
    }

    /// The caches that may have a silent leader, or have none. A cache whose origin has been renamed is
    /// answered for under the new name.
    fn unanswered(
        &self,
        origins: &[String],
        answers: &[(&FollowGroup, Answer)],
    ) -> BTreeSet<String> {
        let with = |wanted: Answer| -> BTreeSet<_> {
            let groups = answers.iter().filter(|(_, answer)| *answer == wanted);
            groups.map(|(group, _)| &*group.origin).collect()
        };
        let (catalog, caught_up) = (&self.fleet.catalog, with(Answer::CaughtUp));
        let others = origins.iter().map(String::as_str).filter(|it| !caught_up.contains(it));
        let mut caches = catalog.followed_caches(&others.collect());
        if !caches.is_empty() {
            caches = &caches - &catalog.followed_caches(&caught_up);
        }
        &caches | &catalog.followed_caches(&with(Answer::Silent))
    }

    /// A program may sync for each of its requests.
    fn warn_once(&self, message: &str) {
        if !self.has_warned.swap(true, Relaxed) {
            tracing::warn!("{message}");
        }
    }
}

impl FollowNews {
    /// What a group has made of a request, for a sync that `started` then. `None` if that is still open.
    fn answer(&self, group: &FollowGroup, request: Position, started: Time) -> Option<Answer> {
        let news = self.groups.get(&group.id).copied().unwrap_or_default();
        if news.covered.has_reached(request) {
            Some(Answer::CaughtUp)
        } else if news.allowed.max(self.since) + micros(group.max_lag) < started {
            Some(Answer::NoMembers)
        } else {
            (news.is_over || news.ended.has_reached(request)).then_some(Answer::Ended)
        }
    }
}
