//! Takes, extends and ends leases. A lease is the fleet-wide right to load one key, or to do one job.
//! It lasts for `liveness` and is extended only while its holder lives, so a dead node's soon runs out.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::sleep;

use super::{Presence, Standing};
use crate::base::{BatchQueue, Error, Host, Room, SendsBatches, Turn, until, weight_of};
use crate::store::{Claim, Claimed, Ending, Lease, Settlement, SlotContents, Store, StoreKey};

/// Extensions in each `liveness`. With ten, a stall of most of `liveness` loses no lease.
pub(crate) const EXTENSIONS: u32 = 10;

/// While fills of more weight than this wait or are on the wire, no new leases are asked for.
const BACKLOG: usize = 4000;
/// The weight of fills that may wait all the same, for leases already held: 64 MiB. Only values
/// that were far larger than expected get past it, and then, leases end without their values.
const MAX_WAITING: usize = 16_384;
const FILL_PATIENCE: Duration = Duration::from_millis(50);

pub(crate) struct Leases {
    host: Arc<Host>,
    store: Arc<dyn Store>,
    presence: Arc<Presence>,
    settlements: BatchQueue<QueuedSettlement>,
}

pub(crate) struct QueuedSettlement {
    pub settlement: Settlement,
    /// The memory of its load, which is in use until the store has the value.
    pub room: Option<Arc<Room>>,
    /// Is told whether the lease was still held.
    pub listener: Option<oneshot::Sender<bool>>,
}

impl Leases {
    pub(super) fn new(host: Arc<Host>, store: Arc<dyn Store>, presence: Arc<Presence>) -> Self {
        Self { settlements: BatchQueue::new(host.clone()), host, store, presence }
    }

    /// Ends once the store has nearly caught up with this node's fills.
    pub async fn fills_caught_up(&self) {
        while self.settlements.weight() > BACKLOG {
            sleep(Duration::from_millis(1)).await;
        }
    }

    /// Reads each key or takes its lease. `None` if the node is detached, or becomes so meanwhile.
    pub async fn claim(&self, claims: &[Claim]) -> Option<Vec<Result<Claimed, Error>>> {
        self.claim_for(claims, self.presence.liveness()).await
    }

    /// The same without taking any lease.
    pub async fn read(&self, claims: &[Claim]) -> Option<Vec<Result<Claimed, Error>>> {
        self.claim_for(claims, Duration::ZERO).await
    }

    async fn claim_for(
        &self,
        claims: &[Claim],
        length: Duration,
    ) -> Option<Vec<Result<Claimed, Error>>> {
        if self.presence.standing() == Standing::Detached {
            return None;
        }
        until(self.presence.detached(), self.store.claim(claims, length)).await
    }

    /// The size of each key's entry. If the store can't say, no claim will read it either.
    pub async fn sizes(&self, keys: &[StoreKey]) -> Vec<usize> {
        let sizes = until(self.presence.detached(), self.store.sizes(keys)).await;
        sizes.into_iter().flatten().map(Result::unwrap_or_default).collect()
    }

    /// What a key holds under a stamp. A fill is sent only after its callers have their answer, so
    /// this gives those that are on their way a moment to arrive.
    pub async fn inspect(&self, key: &StoreKey, stamp: u64) -> Result<SlotContents, Error> {
        let sent = async {
            while !self.is_idle() {
                sleep(Duration::from_millis(1)).await;
            }
        };
        until(sleep(FILL_PATIENCE), sent).await;
        let contents = until(self.presence.detached(), self.store.inspect(key, stamp)).await;
        contents.unwrap_or_else(|| Err(self.presence.failure()))
    }

    /// Whether each lease was still held.
    pub async fn extend(&self, leases: &[Lease]) -> Vec<Result<bool, Error>> {
        self.store.extend(leases, self.presence.liveness()).await
    }

    /// Ends leases in the background, leaving their outcomes in the shared tier.
    pub fn settle(self: &Arc<Self>, mut queued: Vec<QueuedSettlement>) {
        if self.settlements.weight() > MAX_WAITING {
            let large = queued.iter_mut().filter(|it| weight(&it.settlement) > 1);
            large.for_each(|it| it.settlement.ending = Ending::Release);
        }
        self.submit(queued);
    }

    /// Runs `work` as the only node of the fleet that does. `None` if another holds the lease on
    /// `key`, or takes it over meanwhile.
    pub async fn lead<T>(
        self: &Arc<Self>,
        key: StoreKey,
        work: impl Future<Output = T>,
    ) -> Result<Option<T>, Error> {
        let liveness = self.presence.liveness();
        let lease = Lease { key, stamp: 0, token: self.host.random.next() };
        let claim = Claim::first(lease.clone());
        if self.store.claim(&[claim], liveness).await.remove(0)? != Claimed::Leased {
            return Ok(None);
        }
        let held = ReleaseOnDrop { leases: self, lease };
        let lost = async {
            while !matches!(self.extend(std::slice::from_ref(&held.lease)).await[0], Ok(false)) {
                sleep(liveness / EXTENSIONS).await;
            }
        };
        Ok(until(lost, work).await)
    }

    pub(super) fn is_idle(&self) -> bool {
        self.settlements.is_idle()
    }
}

impl SendsBatches for Leases {
    type Item = QueuedSettlement;
    /// A lease is not extended while its fill waits here, so a whole sweep goes out at once.
    const TURNS: usize = 16;

    fn queue(&self) -> &BatchQueue<QueuedSettlement> {
        &self.settlements
    }

    fn weight(&self, queued: &QueuedSettlement) -> usize {
        weight(&queued.settlement)
    }

    async fn send(self: Arc<Self>, queued: Vec<QueuedSettlement>, _turn: Turn<Self>) {
        let split = |it: QueuedSettlement| (it.settlement, (it.room, it.listener));
        let (settlements, others): (Vec<_>, Vec<_>) = queued.into_iter().map(split).unzip();
        // A lease that can't be ended runs out by itself.
        let answers = until(self.presence.detached(), self.store.settle(&settlements)).await;
        let answers = answers.unwrap_or_default();
        if let Some(Err(error)) = answers.iter().find(|answer| answer.is_err()) {
            tracing::debug!(%error, "a fill was not stored");
        }
        for (answer, (_room, listener)) in answers.into_iter().zip(others) {
            if let (Ok(was_held), Some(listener)) = (answer, listener) {
                let _ = listener.send(was_held);
            }
        }
    }
}

fn weight(settlement: &Settlement) -> usize {
    match &settlement.ending {
        Ending::Fill { bytes, .. } => weight_of(bytes.len()),
        _ => 1,
    }
}

struct ReleaseOnDrop<'a> {
    leases: &'a Arc<Leases>,
    lease: Lease,
}

impl Drop for ReleaseOnDrop<'_> {
    fn drop(&mut self) {
        let lease = self.lease.clone();
        let settlement = Settlement { lease, ending: Ending::Release, for_waiters: true };
        self.leases.settle(vec![QueuedSettlement { settlement, room: None, listener: None }]);
    }
}
