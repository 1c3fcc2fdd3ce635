//! Keeps a node's filter whole and recent. It loads the fleet's snapshot if there is one, and otherwise
//! scans the origin as the only node that does. The old filter serves until a new one is ready.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::oneshot;
use tokio::time::sleep;
use tracing::Instrument;

use super::snapshot::{Built, Head, Snapshots};
use super::{Hashes, MAX_KEYS, Membership};
use crate::Error;
use crate::cache::Core;
use crate::clock::{Time, micros};
use crate::fleet::Change;
use crate::name::Name;
use crate::signal::{compute, until};
use crate::store::{LOG_BYTES, LOG_RECORDS, Position};

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// The pause between looks while there is no filter, or somebody waits for a scan.
const EAGER: Duration = Duration::from_millis(100);
/// A rebuild that comes forward waits this long after the last scan, and twenty times that scan's length.
const MIN_AGE: u64 = 10_000_000;
/// Fewer keys than this are built into a filter without leaving the runtime.
const SMALL_SCAN: usize = 10_000;

struct Keeper<'a> {
    core: &'a Arc<Core>,
    membership: &'a Membership,
    snapshots: Snapshots<'a>,
    /// A snapshot that could not be loaded.
    damaged: Option<u64>,
    /// No scan before this time, unless somebody asks. The pause doubles while scans fail.
    not_before: Time,
    pause: u64,
    /// The log's index and size when the store's delta was last known to be recent.
    checked: (u64, u64),
}

impl Core {
    pub async fn keep_filter(self: Arc<Self>) {
        let Some(membership) = &self.filter else { return };
        let snapshots = Snapshots { core: &self, membership };
        let mut keeper = Keeper {
            core: &self,
            membership,
            snapshots,
            damaged: None,
            not_before: 0,
            pause: 0,
            checked: (0, 0),
        };
        loop {
            self.node.reattachment().await;
            membership.share_spot_checks(self.node.follower.lock().nodes.len());
            let outcome = keeper.look().await;
            membership.collect(false);
            if let Err(error) = &outcome {
                if membership.error.lock().replace(error.to_string()) != Some(error.to_string()) {
                    tracing::warn!(cache = self.name, %error, "could not make a new filter; any old one stays");
                }
                membership
                    .asked
                    .lock()
                    .drain(..)
                    .for_each(|caller| drop(caller.send(Err(error.clone()))));
            }
            let active = membership.head().is_some();
            if active || outcome.is_err() {
                let _ = membership.settled.set(());
            }
            let eager = outcome.is_ok() && (!active || !membership.asked.lock().is_empty());
            until(membership.changed.notified(), sleep(if eager { EAGER } else { LOOK_EVERY }))
                .await;
        }
    }

    pub async fn rebuild(&self) -> Result<(), Error> {
        let membership =
            self.filter.as_ref().ok_or_else(|| Error::invalid("the cache has no filter"))?;
        let (done, outcome) = oneshot::channel();
        {
            let mut asked = membership.asked.lock();
            asked.retain(|caller| !caller.is_closed());
            asked.push(done);
        }
        membership.changed.notify_one();
        let outcome = until(self.node.detachment(), outcome).await;
        outcome.map_or_else(
            || Err(self.node.presence.failure()),
            |sent| sent.unwrap_or(Err(Error::Overloaded)),
        )
    }

    /// A spot check found a row that the filter lacks.
    pub fn found_unannounced(&self, name: &Name) {
        if self
            .filter
            .as_ref()
            .is_some_and(|membership| !membership.missed_a_row.swap(true, Relaxed))
        {
            tracing::warn!(
                cache = self.name,
                "found a row that nobody announced; invalidate a key after inserting it"
            );
        }
        drop(self.node.write(&self.name, Change::Announce(vec![name.clone()])));
    }
}

impl Keeper<'_> {
    async fn look(&mut self) -> Result<(), Error> {
        let node = &self.core.node;
        self.core.period_open().await?;
        let stored = self.snapshots.head().await?;
        let is_newer = |head: &&Head| {
            self.membership.head().is_none_or(|own| own.id != head.id && own.began <= head.began)
        };
        if let Some(head) =
            stored.as_ref().filter(is_newer).filter(|head| self.damaged != Some(head.id))
        {
            self.adopt(head).await?;
        }
        if !self.is_scan_due(stored.as_ref()) {
            return self.keep_delta_recent().await;
        }
        let lease = self.snapshots.key("lease");
        let scan = async {
            // Another node may have finished a scan since the head was read.
            let asked = !self.membership.asked.lock().is_empty();
            if asked || self.snapshots.head().await? == stored { self.scan().await } else { Ok(()) }
        };
        node.alone(lease, scan).await?.unwrap_or(Ok(()))
    }

    fn is_scan_due(&self, stored: Option<&Head>) -> bool {
        let node = &self.core.node;
        let due = match (self.membership.head(), stored) {
            (Some(own), Some(stored)) if self.damaged != Some(stored.id) => {
                let age = (node.time().as_microsecond() - own.began).max(0) as u64;
                let early = self.membership.is_worn() && age > MIN_AGE.max(20 * own.took);
                early || age > micros(self.membership.settings.rebuild).max(2 * own.took)
            }
            _ => true,
        };
        (due && node.clock.now() >= self.not_before) || !self.membership.asked.lock().is_empty()
    }

    /// Starts collecting announcements. Returns the place in the log from which it has them all, the
    /// generation there, and the period. If the period then ends, so does the collecting.
    fn begin(&self) -> (Position, u64, Timestamp) {
        let followed = self.core.node.follower.lock();
        self.membership.collect(true);
        (followed.at, followed.generation(&self.core.name), self.core.flights.lock().view.period)
    }

    async fn adopt(&mut self, head: &Head) -> Result<(), Error> {
        let (at, generation, period) = self.begin();
        if (at.epoch, generation, period.as_second()) != (head.epoch, head.generation, head.period)
        {
            return Ok(());
        }
        match self.snapshots.fetch(head, at).await? {
            Some((filter, delta)) => {
                self.membership.install(head.clone(), filter, delta);
                *self.membership.error.lock() = None;
            }
            None => {
                tracing::warn!(
                    cache = self.core.name,
                    "the filter's snapshot is incomplete or damaged"
                );
                self.damaged = Some(head.id);
            }
        }
        Ok(())
    }

    async fn scan(&mut self) -> Result<(), Error> {
        let clock = &self.core.node.clock;
        let (started, callers) = (clock.now(), std::mem::take(&mut *self.membership.asked.lock()));
        // Set first, so that it also holds if the lease is lost and this is dropped.
        self.not_before = started + self.pause;
        let outcome = self
            .scan_and_publish()
            .instrument(tracing::info_span!("scan", cache = self.core.name))
            .await;
        let took = clock.now() - started;
        self.pause = match outcome {
            Ok(_) => 3 * took,
            Err(_) => (2 * self.pause)
                .max(3 * took)
                .max(1_000_000)
                .min(micros(self.membership.settings.rebuild)),
        };
        self.not_before = clock.now() + self.pause;
        match outcome {
            Ok(false) => self.membership.asked.lock().extend(callers),
            _ => {
                callers.into_iter().for_each(|caller| drop(caller.send(outcome.clone().map(drop))))
            }
        }
        outcome.map(drop)
    }

    /// `false` if a cutover or a gap in the log made the scan useless.
    async fn scan_and_publish(&self) -> Result<bool, Error> {
        let (node, settings) = (&self.core.node, &self.membership.settings);
        let (at, generation, period) = self.begin();
        let (began, started, hashes) = (node.time(), node.clock.now(), Hashes::default());
        let as_of = if self.core.periods.is_some() { period } else { began };
        self.core
            .budget
            .call(as_of, settings.timeout, |call| (settings.scan)(hashes.clone(), call))
            .await?;
        let took = node.clock.now() - started;
        self.core.wait_out_early_change(period).await;
        let hashes = std::mem::take(&mut *hashes.lock());
        if hashes.len() > MAX_KEYS {
            return Err(Error::invalid(format_args!("the scan found more than {MAX_KEYS} keys")));
        }
        let mut head = Head {
            id: node.random.next(),
            epoch: at.epoch,
            generation,
            began: began.as_microsecond(),
            took,
            keys: 0,
            chunks: 0,
            first_hashes: Vec::new(),
            period: period.as_second(),
        };
        let (kind, rate) = (settings.kind, settings.false_positive_rate);
        let long = hashes.len() > SMALL_SCAN;
        let (built, head) =
            compute(long, move || (Built::new(hashes, kind, rate, &mut head), head)).await;

        let (filter, written) = self.snapshots.write_chunks(head.id, built?).await;
        let installed = self.membership.install(head.clone(), filter, Default::default());
        if !installed || written.is_err() {
            let _ = self.snapshots.delete(&head).await;
            return written.map(|()| false);
        }
        tracing::info!(keys = head.keys, "built a filter");
        *self.membership.error.lock() = None;
        self.snapshots.publish(&head).await.map(|()| true)
    }

    /// Writes the delta again well before the log is trimmed past it, unless another node has.
    async fn keep_delta_recent(&mut self) -> Result<(), Error> {
        let (index, bytes) = {
            let followed = self.core.node.follower.lock();
            (followed.at.index, followed.bytes)
        };
        let (checked_index, checked_bytes) = self.checked;
        let recent = index.abs_diff(checked_index) < LOG_RECORDS / 4
            && bytes - checked_bytes < LOG_BYTES as u64 / 4;
        if let Some(own) = self.membership.head().filter(|_| !recent) {
            if self
                .snapshots
                .delta_index(own.id)
                .await?
                .is_none_or(|stored| stored <= checked_index.midpoint(index))
            {
                self.snapshots.write_delta().await?;
            }
            self.checked = (index, bytes);
        }
        Ok(())
    }
}
