//! Waits until no node can answer from before the commits that have returned so far. For each group that is
//! when a heartbeat covers this node's request, or when all that the group was allowed to serve has run out,
//! or when every node has heard that the group has ended. If no group is left, it fails: nobody would end the
//! values that are tagged with their keys.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{ALL_ORIGINS, Member};
use crate::base::{Error, Time, micros, until, when};
use crate::fleet::{Change, Fleet, FollowGroup, FollowMessage};
use crate::store::Position;

pub(super) struct Syncs {
    fleet: Fleet,
    requests: AtomicU64,
    heard: Mutex<FollowNews>,
    changed: Notify,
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
    /// The place and time of its last end, and whether no heartbeat or window has come since.
    ended: Position,
    ended_at: Time,
    is_over: bool,
}

impl Syncs {
    pub fn new(fleet: &Fleet) -> Self {
        let (requests, heard, changed) = Default::default();
        Self { fleet: fleet.clone(), requests, heard, changed }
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
                (group.ended, group.ended_at, group.is_over) = (at, now, true);
            }
            _ => return,
        }
        self.changed.notify_waiters();
    }

    pub fn reset(&self) {
        *self.heard.lock() =
            FollowNews { since: self.fleet.host.clock.now(), ..FollowNews::default() };
    }

    pub async fn sync(&self, origin: Option<&str>, members: &[Arc<Member>]) -> Result<(), Error> {
        let Fleet { node, host, presence, writer, catalog, .. } = &self.fleet;
        let (name, started) = (origin.unwrap_or(ALL_ORIGINS), host.clock.now());
        // The answers come through the log, which only a node with presence reads.
        presence.want();
        presence.wait_out_lapse().await;

        let number = self.requests.fetch_add(1, Relaxed) + 1;
        writer.write(name, Change::Follow(FollowMessage::Sync { node: *node, number })).await?;
        let (written, groups) = (host.clock.now(), catalog.groups(origin));
        let follows_itself = members.iter().any(|it| origin.is_none() || *it.budget.name == *name);
        if groups.is_empty() && !follows_itself {
            if origin.is_some() {
                return Err(Error::invalid(format_args!(
                    "no node follows the origin {name:.140?}"
                )));
            }
            tracing::warn!("a sync did nothing, since no node of this fleet follows a database");
            return Ok(());
        }

        let request =
            self.heard.lock().requests.get(name).filter(|it| it.0 >= number).map(|it| it.1);
        // Once a group is done, this says whether that is only by its end, which other nodes may not have yet.
        let is_done = |group: &FollowGroup| {
            let (heard, request) = (self.heard.lock(), request?);
            let of_group = heard.groups.get(&group.id).copied().unwrap_or_default();
            let has_no_members =
                of_group.allowed.max(heard.since) + micros(group.max_lag) < started;
            let has_ended = of_group.is_over || of_group.ended.has_reached(request);
            let is_done = has_no_members || of_group.covered.has_reached(request);
            (is_done || has_ended).then_some(!is_done)
        };
        let wait = async |group: &FollowGroup| {
            let run_out = host.clock.sleep_until(written + micros(group.max_lag));
            until(run_out, when(&self.changed, || is_done(group))).await
        };
        if join_all(groups.iter().map(wait)).await.contains(&Some(true)) {
            // A node that has this record has that end too.
            writer.write(name, Change::Follow(FollowMessage::Sync { node: *node, number })).await?;
        }
        // A heartbeat, a window and an end each deal with the tagged values from before them.
        let (groups, heard) = (catalog.groups(origin), self.heard.lock());
        let has_answered = |news: &GroupNews| news.allowed.max(news.ended_at) >= started;
        let mut news = groups.iter().filter_map(|group| heard.groups.get(&group.id));
        if follows_itself || news.any(has_answered) { Ok(()) } else { Err(Error::NotFollowed) }
    }
}
