//! What a node knows of which keys exist: a snapshot, and what the log has said since its scan.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};
use snowshed_filter::{Filter, KeyHash};
use tokio::sync::{Notify, SetOnce, oneshot};
use xxhash_rust::xxh3::xxh3_64;

use super::Settings;
use super::snapshot::Head;
use crate::clock::{Clock, Time};
use crate::fleet::Change;
use crate::rate::Rate;
use crate::{Error, FilterStatus, KeyBytes};

/// Announcements and removals since a scan. Past this, the filter is off until the next.
const MAX_DELTA: usize = 1_000_000;
/// Refused keys that the fleet loads anyway, each second.
const SPOT_CHECKS: f64 = 5.0;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Verdict {
    Passed,
    Refused,
    SpotCheck,
}

/// What the log has said since a scan began. It only grows, so order and repetition don't matter.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Delta {
    announced: HashSet<u64, foldhash::fast::RandomState>,
    /// Each with the snapshot that it was taken out of.
    removed: HashSet<(u64, u64), foldhash::fast::RandomState>,
}

impl Delta {
    fn len(&self) -> usize {
        self.announced.len() + self.removed.len()
    }

    /// Says whether it is still within its limit.
    pub fn note(&mut self, change: &Change) -> bool {
        self.announced.extend(change.announced().iter().map(|name| name.bytes().filter_hash().0));
        if let Change::Remove { snapshot, hashes } = change {
            self.removed.extend(hashes.iter().map(|&hash| (*snapshot, hash)));
        }
        self.len() <= MAX_DELTA
    }
}

struct Active {
    head: Head,
    filter: Filter,
    delta: Delta,
}

impl Active {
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
}

#[derive(Default)]
struct State {
    active: Option<Active>,
    /// Collected while a new snapshot is being scanned or fetched.
    pending: Option<Delta>,
}

pub(crate) struct Membership {
    state: RwLock<State>,
    /// The first time at which a refused key may be let through.
    next_spot_check: AtomicU64,
    spot_checks: Mutex<(Rate, Time)>,
    pub(super) settings: Settings,
    /// Stands for all that nodes must agree on to share a snapshot.
    pub(super) lineage: u64,
    /// Set when a spot check finds a row.
    pub(super) missed_a_row: AtomicBool,
    pub(super) error: Mutex<Option<String>>,
    /// Callers who wait for a scan.
    pub(super) asked: Mutex<Vec<oneshot::Sender<Result<(), Error>>>>,
    pub(super) changed: Notify,
    /// Set once there has been a filter, or a failure to make one.
    pub settled: SetOnce<()>,
}

fn spot_rate(nodes: usize) -> Rate {
    Rate::new(SPOT_CHECKS / nodes.max(1) as f64, (SPOT_CHECKS as u64 / nodes.max(1) as u64).max(2))
}

impl Membership {
    pub fn new(settings: Settings, cache_version: &str) -> Result<Self, Error> {
        let Settings { kind, false_positive_rate, ref version, .. } = settings;
        kind.check_rate(false_positive_rate).map_err(Error::invalid)?;
        if settings.rebuild < Duration::from_secs(1) {
            return Err(Error::invalid("rebuild must be at least a second"));
        }
        let lineage = format!(
            "{} {false_positive_rate} {} {version}{cache_version}",
            kind.name(),
            version.len()
        );
        let (state, next_spot_check, missed_a_row, error, asked, changed, settled) =
            Default::default();
        let (spot_checks, lineage) = (Mutex::new((spot_rate(1), 0)), xxh3_64(lineage.as_bytes()));
        Ok(Self {
            state,
            next_spot_check,
            spot_checks,
            settings,
            lineage,
            missed_a_row,
            error,
            asked,
            changed,
            settled,
        })
    }

    #[inline]
    fn lacks(&self, key: KeyBytes<'_>) -> bool {
        let hash = key.filter_hash();
        let lacks = |active: &Active| {
            !active.filter.contains(hash) && !active.delta.announced.contains(&hash.0)
        };
        let lacks = self.state.read().active.as_ref().is_some_and(lacks);
        lacks && self.settings.covers.as_ref().is_none_or(|covers| key.with_slice(covers))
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
        if taken == 1 { Verdict::SpotCheck } else { Verdict::Refused }
    }

    pub(super) fn share_spot_checks(&self, nodes: usize) {
        self.spot_checks.lock().0 = spot_rate(nodes);
    }

    pub fn apply(&self, change: &Change) {
        let state = &mut *self.state.write();
        state.pending.take_if(|pending| !pending.note(change));
        if let Some(active) = &mut state.active {
            change
                .announced()
                .iter()
                .for_each(|name| active.announce(name.bytes().filter_hash().0));
            if let Change::Remove { snapshot, hashes } = change {
                hashes.iter().for_each(|&hash| active.remove(*snapshot, hash));
            }
        }
        state.active.take_if(|active| active.delta.len() > MAX_DELTA);
    }

    /// Announcements may have been missed, or any row may be new.
    pub fn switch_off(&self) {
        *self.state.write() = State::default();
        self.changed.notify_one();
    }

    /// Starts or stops collecting for a new snapshot.
    pub(super) fn collect(&self, collect: bool) {
        self.state.write().pending = collect.then(Delta::default);
    }

    /// Puts a snapshot to use, unless something was missed since collecting began.
    pub(super) fn install(&self, head: Head, filter: Filter, earlier: Delta) -> bool {
        let mut active = Active { head, filter, delta: Delta::default() };
        let mut add = |delta: Delta| {
            delta.announced.into_iter().for_each(|hash| active.announce(hash));
            delta.removed.into_iter().for_each(|(snapshot, hash)| active.remove(snapshot, hash));
        };
        add(earlier);
        let mut state = self.state.write();
        let Some(pending) = state.pending.take() else { return false };
        add(pending);
        let _old = state.active.replace(active);
        drop(state);
        self.missed_a_row.store(false, Relaxed);
        true
    }

    pub(super) fn head(&self) -> Option<Head> {
        self.state.read().active.as_ref().map(|active| active.head.clone())
    }

    pub(super) fn delta(&self) -> Option<(u64, Delta)> {
        self.state.read().active.as_ref().map(|active| (active.head.id, active.delta.clone()))
    }

    /// Whether so much has changed since the scan that the rebuild should come forward.
    pub(super) fn is_worn(&self) -> bool {
        let worn = |active: &Active| {
            active.delta.len() > (active.head.keys as usize / 4).clamp(10_000, MAX_DELTA / 2)
        };
        self.missed_a_row.load(Relaxed) || self.state.read().active.as_ref().is_some_and(worn)
    }

    pub fn status(&self) -> FilterStatus {
        let error = self.error.lock().clone();
        let state = self.state.read();
        let active = state.active.as_ref();
        FilterStatus {
            kind: self.settings.kind.name().into(),
            active: active.is_some(),
            keys: active.map_or(0, |active| active.head.keys),
            bytes: active.map_or(0, |active| active.filter.size_in_bytes()),
            announced: active.map_or(0, |active| active.delta.announced.len()),
            scanned_at: active.map(|active| active.head.scanned_at()),
            error,
        }
    }
}
