//! What a node knows of which keys exist: a snapshot, and what the log has said since its scan.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use jiff::Timestamp;
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};
use snowshed_filter::{Filter, KeyHash};
use tokio::sync::Notify;

use super::delta::{Delta, MAX_DELTA};
use super::settings::FilterSettings;
use super::snapshot::SnapshotHead;
use crate::base::{Clock, KeyBytes, Rate, Time};
use crate::fleet::Change;

/// Refused keys that the fleet loads anyway, each second, to find rows that nobody announced.
const SPOT_CHECKS: u64 = 5;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Verdict {
    Passed,
    Refused,
    /// The filter lacks the key, but it is loaded anyway.
    SpotCheck,
}

pub(crate) struct KeyFilter {
    state: RwLock<FilterState>,
    /// The first time at which a refused key may be let through.
    next_spot_check: AtomicU64,
    /// This node's share of the spot checks, and when the next is due.
    spot_checks: Mutex<(Rate, Time)>,
    spot_checks_made: AtomicU64,
    /// Set when a spot check finds a row.
    hid_a_row: AtomicBool,
    /// Set while new rows may go unannounced for a time.
    is_paused: AtomicBool,
    pub settings: FilterSettings,
    /// Tells the task that keeps the filter to look at it now.
    pub needs_attention: Notify,
}

#[derive(Default)]
struct FilterState {
    in_use: Option<InUse>,
    /// Collected while a new snapshot is being scanned or fetched.
    pending: Option<Delta>,
}

struct InUse {
    head: SnapshotHead,
    filter: Filter,
    delta: Delta,
}

impl InUse {
    fn announce(&mut self, hash: u64) {
        // A Bloom filter keeps what it has, so most changed rows need no room here.
        if self.filter.kind().removes() || !self.filter.contains(KeyHash(hash)) {
            self.delta.announced.insert(hash);
        }
    }

    /// Taking a hash out twice would take another key's place.
    fn remove(&mut self, snapshot: u64, hash: u64) {
        if snapshot == self.head.id && self.delta.removed.insert((snapshot, hash)) {
            self.filter.remove(KeyHash(hash));
        }
    }

    fn add(&mut self, delta: Delta) {
        delta.announced.into_iter().for_each(|hash| self.announce(hash));
        delta.removed.into_iter().for_each(|(snapshot, hash)| self.remove(snapshot, hash));
    }
}

fn spot_check_rate(nodes: usize) -> Rate {
    let nodes = nodes.max(1) as u64;
    Rate::new(SPOT_CHECKS as f64 / nodes as f64, (SPOT_CHECKS / nodes).max(2))
}

impl KeyFilter {
    pub fn new(settings: FilterSettings) -> Self {
        let (state, next_spot_check, hid_a_row, is_paused, needs_attention) = Default::default();
        let spot_checks = Mutex::new((spot_check_rate(1), 0));
        Self {
            state,
            next_spot_check,
            spot_checks,
            spot_checks_made: AtomicU64::new(0),
            hid_a_row,
            is_paused,
            settings,
            needs_attention,
        }
    }

    #[inline]
    pub fn lacks(&self, key: KeyBytes<'_>) -> bool {
        let hash = key.filter_hash();
        let lacks = |it: &InUse| !it.filter.contains(hash) && !it.delta.announced.contains(&hash.0);
        let lacks = self.state.read().in_use.as_ref().is_some_and(lacks);
        lacks
            && !self.is_paused.load(Relaxed)
            && self.settings.covers.as_ref().is_none_or(|covers| key.with_slice(covers))
    }

    /// Whether the key is turned away, with no spot check due at `now`.
    #[inline]
    pub fn refuses(&self, key: KeyBytes<'_>, now: Time) -> bool {
        now < self.next_spot_check.load(Relaxed) && self.lacks(key)
    }

    pub fn admit(&self, key: KeyBytes<'_>, clock: &Clock) -> Verdict {
        if !self.lacks(key) {
            return Verdict::Passed;
        }
        // On the clock that `refuses` reads, so that the two agree.
        let now = clock.upper_bound();
        let (rate, due) = &mut *self.spot_checks.lock();
        let taken = rate.take(due, now, 1);
        self.next_spot_check.store(rate.next(*due), Relaxed);
        self.spot_checks_made.fetch_add(taken, Relaxed);
        if taken == 1 { Verdict::SpotCheck } else { Verdict::Refused }
    }

    pub fn set_paused(&self, is_paused: bool) {
        self.is_paused.store(is_paused, Relaxed);
    }

    pub fn share_spot_checks(&self, nodes: usize) {
        self.spot_checks.lock().0 = spot_check_rate(nodes);
    }

    /// A spot check found a row, which brings the next scan forward.
    pub fn note_hidden_row(&self, cache: &str) {
        if !self.hid_a_row.swap(true, Relaxed) {
            let advice = "invalidate a key after inserting its row";
            tracing::warn!(cache, "the filter was hiding a row that exists; {advice}");
        }
    }

    pub fn apply(&self, change: &Change) {
        if let Change::NewSnapshot = change {
            return self.needs_attention.notify_one();
        }
        let state = &mut *self.state.write();
        if let Some(pending) = &mut state.pending {
            pending.note(change);
        }
        if let Some(in_use) = &mut state.in_use {
            change.announced().iter().for_each(|key| in_use.announce(key.bytes().filter_hash().0));
            if let Change::Remove { snapshot, hashes } = change {
                hashes.iter().for_each(|&hash| in_use.remove(*snapshot, hash));
            }
        }
        state.pending.take_if(|pending| pending.is_too_large());
        state.in_use.take_if(|in_use| in_use.delta.is_too_large());
    }

    /// Announcements may have been missed, or any row may be new. This also ends any collecting.
    pub fn switch_off(&self) {
        *self.state.write() = FilterState::default();
        self.needs_attention.notify_one();
    }

    /// Starts to collect announcements, for a snapshot that is about to be scanned or fetched.
    pub fn start_collecting(&self) {
        self.state.write().pending = Some(Delta::default());
    }

    pub fn stop_collecting(&self) {
        self.state.write().pending = None;
    }

    /// Puts a snapshot to use, with the `earlier` announcements and those collected. Returns `false`,
    /// and does nothing, if the collecting was ended.
    pub fn install(&self, head: SnapshotHead, filter: Filter, earlier: Delta) -> bool {
        let mut in_use = InUse { head, filter, delta: Delta::default() };
        in_use.add(earlier);
        let mut state = self.state.write();
        let Some(pending) = state.pending.take() else { return false };
        in_use.add(pending);
        let old = state.in_use.replace(in_use);
        // Freeing a large filter takes a while, and reads need the lock.
        drop(state);
        drop(old);
        self.hid_a_row.store(false, Relaxed);
        true
    }

    pub fn head(&self) -> Option<SnapshotHead> {
        self.state.read().in_use.as_ref().map(|in_use| in_use.head.clone())
    }

    /// The snapshot's id, and all that has been applied to it.
    pub fn delta(&self) -> Option<(u64, Delta)> {
        self.state.read().in_use.as_ref().map(|in_use| (in_use.head.id, in_use.delta.clone()))
    }

    /// Whether so much has changed since the scan that the next should come early.
    pub fn needs_early_scan(&self) -> bool {
        let has_changed_much = |in_use: &InUse| {
            in_use.delta.len() > (in_use.head.keys as usize / 4).clamp(10_000, MAX_DELTA / 2)
        };
        self.hid_a_row.load(Relaxed)
            || self.state.read().in_use.as_ref().is_some_and(has_changed_much)
    }

    pub fn status(&self, error: Option<String>) -> FilterStatus {
        let state = self.state.read();
        let in_use = state.in_use.as_ref();
        FilterStatus {
            kind: self.settings.kind.name().into(),
            active: in_use.is_some() && !self.is_paused.load(Relaxed),
            keys: in_use.map_or(0, |it| it.head.keys),
            bytes: in_use.map_or(0, |it| it.filter.size_in_bytes()),
            announced: in_use.map_or(0, |it| it.delta.announced.len()),
            scanned_at: in_use.and_then(|it| Timestamp::from_microsecond(it.head.began).ok()),
            spot_checks: self.spot_checks_made.load(Relaxed),
            error,
        }
    }
}

/// A filter's health.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FilterStatus {
    /// `bloom`, `counting` or `cuckoo`.
    pub kind: String,
    /// Whether it is whole, and so turns keys away.
    pub active: bool,
    /// The keys that its scan found.
    pub keys: u64,
    /// Its size in memory.
    pub bytes: usize,
    /// The keys announced since its scan.
    pub announced: usize,
    /// When its scan began.
    pub scanned_at: Option<Timestamp>,
    /// The reads of keys that it lacks which this node let through all the same, to find rows that it hides.
    #[serde(default)]
    pub spot_checks: u64,
    /// Why the last attempt at a new one failed.
    pub error: Option<String>,
}
