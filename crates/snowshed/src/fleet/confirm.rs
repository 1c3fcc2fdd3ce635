//! The confirmed position is the place in the log up to which every node has applied the records, or has
//! lost the right to answer. A writer waits for it to reach its own record, and a tagged value carries the one
//! from before its load.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Roster;
use crate::base::{Error, Host, micros, until, when};
use crate::store::{Confirmed, Position, Receipt, Store};

/// A wait of this long is logged, with the nodes that cause it.
const SLOW: Duration = Duration::from_millis(500);
/// The least time between two such lines, in microseconds.
const LOG_EVERY: u64 = 1_000_000;

/// How a writer's wait ended.
#[derive(PartialEq)]
pub(super) enum Waited {
    /// The record was confirmed while its epoch still lasted.
    ForReports,
    /// It waited for presence to run out, and the epoch may have ended meanwhile.
    ForTime,
}

pub(crate) struct Confirmations {
    host: Arc<Host>,
    store: Arc<dyn Store>,
    roster: Arc<Roster>,
    /// Where the last round that this node has heard of ended.
    confirmed: Mutex<Position>,
    /// The last epoch that was known to be older than any presence from before it.
    settled_epoch: AtomicU64,
    changed: Notify,
    next_log_line: AtomicU64,
}

impl Confirmations {
    pub(super) fn new(host: Arc<Host>, store: Arc<dyn Store>, roster: Arc<Roster>) -> Self {
        let (confirmed, settled_epoch, changed, next_log_line) = Default::default();
        Self { host, store, roster, confirmed, settled_epoch, changed, next_log_line }
    }

    /// The confirmed position in an epoch, as far as this node knows. Nodes of an earlier epoch take part
    /// in no round, so nothing is confirmed until their presence has run out.
    pub fn position_in(&self, epoch: u64) -> Position {
        let confirmed = *self.confirmed.lock();
        let counts = confirmed.epoch == epoch && self.settled_epoch.load(Relaxed) == epoch;
        if counts { confirmed } else { Position { epoch, index: 0 } }
    }

    /// Asks the store, and returns its epoch.
    pub async fn refresh(&self) -> Result<u64, Error> {
        let confirmed = self.store.confirmed().await?;
        self.note_answer(confirmed);
        Ok(confirmed.at.epoch)
    }

    pub(super) fn note_answer(&self, Confirmed { at, is_settled }: Confirmed) {
        if is_settled {
            self.settled_epoch.store(at.epoch, Relaxed);
        }
        self.note(at);
    }

    pub(super) fn note(&self, at: Position) {
        let mut confirmed = self.confirmed.lock();
        if !confirmed.has_reached(at) {
            *confirmed = at;
            drop(confirmed);
            self.changed.notify_waiters();
        }
    }

    /// Waits until no node can answer from before a record. `receipt` has just arrived.
    pub(super) async fn wait_for(&self, receipt: &Receipt) -> Waited {
        let (clock, received) = (&self.host.clock, self.host.clock.now());
        self.roster.note_liveness(receipt.longest);

        // The news that the round has ended can be lost. But once all the presence that nodes had at the
        // append has run out, any node that still answers has caught up in order to get more.
        let presence_ends = received + micros(receipt.presence_left);
        let is_reached = || self.confirmed.lock().has_reached(receipt.at);
        let reached = || when(&self.changed, || is_reached().then_some(()));
        let slow_from = received + micros(SLOW);
        if slow_from < presence_ends
            && until(clock.sleep_until(slow_from), reached()).await.is_none()
        {
            self.log_delay();
        }
        if clock.now() < presence_ends {
            until(clock.sleep_until(presence_ends), reached()).await;
        }

        // As in `position_in`, nothing is confirmed in a young epoch.
        let epoch_settled =
            received + micros(self.roster.longest_liveness().saturating_sub(receipt.age));
        if clock.now() < epoch_settled {
            clock.sleep_until(epoch_settled).await;
        }
        let is_reported = receipt.presence_left.is_zero() || is_reached();
        if is_reported && epoch_settled == received { Waited::ForReports } else { Waited::ForTime }
    }

    /// Asks the store in the background which nodes have not reported, and names them.
    fn log_delay(&self) {
        let now = self.host.clock.now();
        let postpone = |due| (now >= due).then_some(now + LOG_EVERY);
        if self.next_log_line.fetch_update(Relaxed, Relaxed, postpone).is_err() {
            return;
        }
        let store = self.store.clone();
        self.host.spawn(async move {
            let nodes = store.nodes().await.unwrap_or_default();
            for late in nodes.iter().filter(|node| node.report_due) {
                tracing::warn!(
                    node = format_args!("{:016x}", late.node),
                    name = late.name,
                    revision = late.understands,
                    "invalidations are waiting for a node that is slow, cut off or dead"
                );
            }
        });
    }
}
