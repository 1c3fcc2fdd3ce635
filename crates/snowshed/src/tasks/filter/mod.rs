//! Keeps a node's filter whole and recent. It loads the fleet's snapshot if there is one, and otherwise
//! scans the origin as the only node that does. The old filter serves until a new one is ready.

mod remove;
mod snapshots;

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::sleep;
use tracing::Instrument;

pub(crate) use self::remove::remove;
use self::snapshots::Snapshots;
use super::{CacheParts, Patrol};
use crate::base::{Error, Latch, Time, compute, micros, until};
use crate::engine::{Contents, Periods};
use crate::filter::{FilterStatus, KeyFilter, NewSnapshot, SnapshotHead};
use crate::fleet::{Change, Fleet};
use crate::origin::{Lane, Permit};
use crate::store::{LOG_BYTES, LOG_RECORDS, Position};

/// The pause between checks of whether there is work to do.
const CHECK_EVERY: Duration = Duration::from_secs(1);
/// The same while there is no filter, or somebody waits for a scan.
const EAGER: Duration = Duration::from_millis(100);
/// An early scan waits this long after the last one, and twenty times that scan's length.
const MIN_AGE: u64 = 10_000_000;
/// Fewer keys than this are built into a filter without leaving the runtime.
const SMALL_SCAN: usize = 10_000;

pub(crate) struct FilterKeeper {
    fleet: Fleet,
    lane: Arc<Lane>,
    contents: Arc<Contents>,
    periods: Arc<Periods>,
    filter: Arc<KeyFilter>,
    snapshots: Snapshots,
    patrol: Arc<Patrol>,
    /// Why the last attempt at a new filter failed.
    error: Mutex<Option<String>>,
    /// Callers who wait for a scan.
    callers: Mutex<Vec<oneshot::Sender<Result<(), Error>>>>,
    /// Set once there has been a filter, or a failure to make one.
    pub(super) settled: Latch,
}

/// What the task remembers from one look to the next.
#[derive(Default)]
struct EarlierLooks {
    /// The id of a snapshot that could not be loaded.
    damaged: Option<u64>,
    /// No scan before this time, unless somebody asks.
    no_scan_before: Time,
    /// The pause after a scan. It doubles while scans fail.
    pause: u64,
    /// The log's index and size when the store's delta was last known to be recent.
    delta_checked: (u64, u64),
}

/// What a snapshot must be of to be used: the place in the log from which announcements are being
/// collected, the cache's generation there, its period, and its origin's identity.
struct Moment {
    at: Position,
    generation: u64,
    period: Timestamp,
    origin: u64,
}

impl Moment {
    fn fits(&self, head: &SnapshotHead) -> bool {
        (head.epoch, head.generation, head.period, head.origin)
            == (self.at.epoch, self.generation, self.period.as_second(), self.origin)
    }
}

enum LookEnd {
    Done,
    /// The log will say when it has finished, but not if it fails.
    AnotherNodeScans,
}

enum ScanEnd {
    Published,
    /// A cutover, a gap in the log or a wrong guess at the origin made the scan useless.
    Overtaken,
}

impl FilterKeeper {
    pub(super) fn new(parts: &CacheParts) -> Option<Self> {
        let filter = parts.contents.filter.clone()?;
        let store = parts.fleet.store.clone();
        Some(Self {
            fleet: parts.fleet.clone(),
            lane: parts.lane.clone(),
            contents: parts.contents.clone(),
            periods: parts.periods.clone(),
            snapshots: Snapshots::new(
                store,
                parts.contents.name(),
                &parts.version,
                &filter.settings,
            ),
            filter,
            patrol: parts.patrol.clone(),
            error: Mutex::default(),
            callers: Mutex::default(),
            settled: Latch::default(),
        })
    }

    pub fn status(&self) -> FilterStatus {
        let error = self.error.lock().clone();
        self.filter.status(error)
    }

    /// Scans now, and waits until the new filter is in use.
    pub async fn rebuild(&self) -> Result<(), Error> {
        let (caller, outcome) = oneshot::channel();
        {
            let mut callers = self.callers.lock();
            callers.retain(|caller| !caller.is_closed());
            callers.push(caller);
        }
        self.filter.needs_attention.notify_one();
        match until(self.fleet.presence.detached(), outcome).await {
            Some(sent) => sent.unwrap_or(Err(Error::Overloaded)),
            None => Err(self.fleet.presence.failure()),
        }
    }

    fn has_callers(&self) -> bool {
        !self.callers.lock().is_empty()
    }

    pub(super) async fn run(self: Arc<Self>) {
        let mut earlier = EarlierLooks::default();
        loop {
            self.fleet.presence.attached().await;
            let outcome = self.look(&mut earlier).await;
            self.filter.stop_collecting();
            if let Err(error) = &outcome {
                self.report(error);
            }
            let in_use = self.filter.head().is_some();
            if in_use || outcome.is_err() {
                self.settled.set();
            }
            let pause = async {
                match outcome {
                    Ok(LookEnd::AnotherNodeScans) if self.has_callers() => sleep(EAGER).await,
                    Ok(LookEnd::AnotherNodeScans) | Err(_) => sleep(CHECK_EVERY).await,
                    Ok(LookEnd::Done) => {
                        _ = until(self.patrol.turn(), self.work_is_due(&earlier)).await
                    }
                }
            };
            until(self.filter.needs_attention.notified(), pause).await;
        }
    }

    /// Ends once this node's own filter calls for a scan, or for a newer delta in the store.
    async fn work_is_due(&self, earlier: &EarlierLooks) {
        loop {
            self.filter.share_spot_checks(self.fleet.roster.members().count);
            let eager = self.filter.head().is_none() || self.has_callers();
            sleep(if eager { EAGER } else { CHECK_EVERY }).await;
            let own = self.filter.head();
            let needs_delta = own.is_some() && self.log_if_far_on(earlier).is_some();
            if needs_delta || self.is_scan_due(own.as_ref(), earlier) {
                return;
            }
        }
    }

    fn report(&self, error: &Error) {
        if self.error.lock().replace(error.to_string()) != Some(error.to_string()) {
            let cache = self.contents.name();
            tracing::warn!(cache, %error, "could not make a new filter; any old one stays");
        }
        for caller in self.callers.lock().drain(..) {
            let _ = caller.send(Err(error.clone()));
        }
    }

    async fn look(&self, earlier: &mut EarlierLooks) -> Result<LookEnd, Error> {
        self.contents.identified.wait().await;
        self.periods.wait_until_open().await?;
        let stored = self.stored_head().await?;
        if let Some(head) = &stored
            && earlier.damaged != Some(head.id)
            && self.filter.head().is_none_or(|own| own.id != head.id && own.began <= head.began)
        {
            self.adopt(head, earlier).await?;
        }
        if !self.is_scan_due(stored.as_ref(), earlier) {
            return self.keep_delta_recent(earlier).await.map(|()| LookEnd::Done);
        }
        let scan = async {
            // Another node may have finished a scan since the head was read.
            if self.has_callers() || self.stored_head().await? == stored {
                self.scan(earlier).await?;
            }
            Ok(LookEnd::Done)
        };
        let lease_key = self.snapshots.lease_key(self.moment(|| ()).origin);
        self.fleet.leases.lead(lease_key, scan).await?.unwrap_or(Ok(LookEnd::AnotherNodeScans))
    }

    /// The head of the store's snapshot, if that is of this epoch, generation, period and origin.
    async fn stored_head(&self) -> Result<Option<SnapshotHead>, Error> {
        let head = self.snapshots.head(self.moment(|| ()).origin).await?;
        Ok(head.filter(|head| self.moment(|| ()).fits(head)))
    }

    /// Runs `first`, and returns the moment at which it ran.
    fn moment(&self, first: impl FnOnce()) -> Moment {
        self.fleet.log.between_records(|progress| {
            first();
            let generation = progress.generation(self.contents.name());
            let stamps = &self.contents.flights().stamps;
            Moment { at: progress.at, generation, period: stamps.period, origin: stamps.origin }
        })
    }

    /// If any part of the moment changes later, so does the collecting.
    fn start_collecting(&self) -> Moment {
        self.moment(|| self.filter.start_collecting())
    }

    fn is_scan_due(&self, stored: Option<&SnapshotHead>, earlier: &EarlierLooks) -> bool {
        let due = match (self.filter.head(), stored) {
            (Some(own), Some(stored)) if earlier.damaged != Some(stored.id) => {
                let age = (self.fleet.store_clock.now().as_microsecond() - own.began).max(0) as u64;
                let early = self.filter.needs_early_scan() && age > MIN_AGE.max(20 * own.took);
                early || age > micros(self.filter.settings.rebuild).max(2 * own.took)
            }
            _ => true,
        };
        (due && self.fleet.host.clock.now() >= earlier.no_scan_before) || self.has_callers()
    }

    /// Puts another node's snapshot to use.
    async fn adopt(&self, head: &SnapshotHead, earlier: &mut EarlierLooks) -> Result<(), Error> {
        let moment = self.start_collecting();
        if !moment.fits(head) {
            return Ok(());
        }
        if let Some((filter, delta)) = self.snapshots.fetch(head, moment.at).await? {
            self.filter.install(head.clone(), filter, delta);
            *self.error.lock() = None;
        } else {
            let cache = self.contents.name();
            tracing::warn!(cache, "the filter's copy in Redis is incomplete or damaged");
            earlier.damaged = Some(head.id);
        }
        Ok(())
    }

    async fn scan(&self, earlier: &mut EarlierLooks) -> Result<(), Error> {
        let clock = &self.fleet.host.clock;
        let permit = self.lane.scan_permit().await;
        let (started, callers) = (clock.now(), std::mem::take(&mut *self.callers.lock()));
        // Set first, so that it also holds if the lease is lost and this is dropped.
        earlier.no_scan_before = started + earlier.pause;
        let span = tracing::info_span!("scan", cache = self.contents.name());
        let outcome = async { self.scan_and_publish(permit?).await }.instrument(span).await;
        let rest = 3 * (clock.now() - started);
        earlier.pause = match outcome {
            Ok(_) => rest,
            Err(_) => {
                let longest = micros(self.filter.settings.rebuild);
                rest.max(2 * earlier.pause).max(1_000_000).min(longest)
            }
        };
        earlier.no_scan_before = clock.now() + earlier.pause;
        if let Ok(ScanEnd::Overtaken) = outcome {
            self.callers.lock().extend(callers);
            return Ok(());
        }
        let outcome = outcome.map(drop);
        for caller in callers {
            let _ = caller.send(outcome.clone());
        }
        outcome
    }

    async fn scan_and_publish(&self, permit: Permit) -> Result<ScanEnd, Error> {
        let (Fleet { host, store_clock, .. }, settings) = (&self.fleet, &self.filter.settings);
        let moment = self.start_collecting();
        let (began, started) = (store_clock.now(), host.clock.now());
        let as_of = self.periods.as_of(moment.period);
        // The call itself confirms the origin's identity, if nothing has yet.
        let scan = |call| async {
            if !self.contents.origin.is(moment.origin) {
                return Ok(None);
            }
            settings.scan(call).await.map(Some)
        };
        let Some(hashes) = permit.call_within(settings.timeout, as_of, scan).await? else {
            return Ok(ScanEnd::Overtaken);
        };
        let head = SnapshotHead {
            id: host.random.next(),
            epoch: moment.at.epoch,
            generation: moment.generation,
            period: moment.period.as_second(),
            origin: moment.origin,
            began: began.as_microsecond(),
            took: host.clock.now() - started,
            keys: 0,
            chunks: 0,
            first_hashes: Vec::new(),
        };
        self.periods.wait_out_early_change().await;
        let (kind, rate) = (settings.kind, settings.false_positive_rate);
        let is_long = hashes.len() > SMALL_SCAN;
        let snapshot =
            compute(is_long, move || NewSnapshot::build(head, hashes, kind, rate)).await?;

        let written = self.snapshots.write_chunks(&snapshot).await;
        let NewSnapshot { head, filter, .. } = snapshot;
        let installed = self.filter.install(head.clone(), filter, Default::default());
        if !installed || written.is_err() {
            let _ = self.snapshots.delete(&head).await;
            return written.map(|()| ScanEnd::Overtaken);
        }
        tracing::info!(parent: None, cache = self.contents.name(), keys = head.keys, "built a filter");
        *self.error.lock() = None;
        self.write_delta().await?;
        self.snapshots.publish(&head).await?;
        // A node that doesn't hear of it finds it on its patrol.
        drop(self.fleet.writer.write(self.contents.name(), Change::NewSnapshot));
        Ok(ScanEnd::Published)
    }

    /// A node that fetches the snapshot needs the log from the stored delta on. So the delta is written
    /// again well before the log is trimmed past it, unless another node has done that.
    async fn keep_delta_recent(&self, earlier: &mut EarlierLooks) -> Result<(), Error> {
        if let (Some(own), Some((index, bytes))) = (self.filter.head(), self.log_if_far_on(earlier))
        {
            let stored_index = self.snapshots.delta_index(own.id).await?;
            if stored_index.is_none_or(|stored| stored <= earlier.delta_checked.0.midpoint(index)) {
                self.write_delta().await?;
            }
            earlier.delta_checked = (index, bytes);
        }
        Ok(())
    }

    /// The log's index and size, if it has moved far since the store's delta was known to be recent.
    fn log_if_far_on(&self, earlier: &EarlierLooks) -> Option<(u64, u64)> {
        let (index, bytes) = self.fleet.log.between_records(|now| (now.at.index, now.bytes));
        let (checked_index, checked_bytes) = earlier.delta_checked;
        let is_far = index.abs_diff(checked_index) >= LOG_RECORDS / 4
            || bytes - checked_bytes >= LOG_BYTES as u64 / 4;
        is_far.then_some((index, bytes))
    }

    async fn write_delta(&self) -> Result<(), Error> {
        let (index, own) =
            self.fleet.log.between_records(|now| (now.at.index, self.filter.delta()));
        let Some((id, delta)) = own else { return Ok(()) };
        self.snapshots.write_delta(id, index, &delta).await
    }
}
