//! Keeping and ending leases. A lease is extended only while its holder lives, and never grows longer.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;

use crate::Error;
use crate::cache::Core;
use crate::merge::{self, Merges, Queue};
use crate::node::Node;
use crate::signal::until;
use crate::store::{Claim, Claimed, Ending, Lease, Settlement, StoreKey};

/// Extensions in each `liveness`. With ten, a stall of most of `liveness` loses no lease.
const EXTENSIONS: u32 = 10;

/// While fills of more weight than this wait or are on the wire, no new leases are asked for.
const BACKLOG: usize = 4000;
/// The weight of fills that may wait all the same, for leases already held: 256 MiB of large values.
/// Past it, leases end without their values.
const MAX_WAITING: usize = 65_536;

pub(crate) type Settler = Queue<Settlement>;

fn weight(ending: &Ending) -> usize {
    match ending {
        Ending::Fill(fill, _) => merge::weight_of(fill.value.as_ref().map_or(0, Vec::len)),
        _ => 1,
    }
}

impl Merges<Settlement> for Node {
    /// A lease is not extended while its fill waits here, so a whole sweep goes out at once.
    const WORKERS: usize = 16;

    fn queue(&self) -> &Settler {
        &self.settler
    }

    fn node(&self) -> &Node {
        self
    }

    fn weight(&self, settlement: &Settlement) -> usize {
        weight(&settlement.ending)
    }

    async fn send(self: &Arc<Self>, settlements: Vec<Settlement>) {
        // A lease that can't be ended runs out by itself.
        let answers = until(self.detachment(), self.store.settle(&settlements)).await;
        if let Some(Err(error)) = answers.into_iter().flatten().find(Result::is_err) {
            tracing::debug!(%error, "a fill was not stored");
        }
    }
}

impl Node {
    pub fn settle(self: &Arc<Self>, mut settlements: Vec<Settlement>) {
        if self.settler.weight() > MAX_WAITING {
            let large = settlements.iter_mut().filter(|settlement| weight(&settlement.ending) > 1);
            large.for_each(|settlement| settlement.ending = Ending::Release);
        }
        merge::submit(self, settlements);
    }

    /// Ends once the store has nearly caught up with this node's fills.
    pub async fn fills_caught_up(&self) {
        while self.settler.weight() > BACKLOG {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }

    /// Runs `work` as the only node of the fleet that does. `None` if another holds the lease on
    /// `key`, or takes it over meanwhile.
    pub async fn alone<T>(
        self: &Arc<Self>,
        key: StoreKey,
        work: impl Future<Output = T>,
    ) -> Result<Option<T>, Error> {
        let lease = Lease { key, stamp: 0, token: self.random.next() };
        let claim = [Claim { lease, fresh_for: Default::default(), failures_seen: None }];
        if self.store.claim(&claim, self.liveness).await.remove(0)? != Claimed::Leased {
            return Ok(None);
        }
        let [Claim { lease, .. }] = claim;
        let held = Held(self, [lease]);
        let lost = async {
            while self.store.extend(&held.1, self.liveness).await[0].as_ref().ok() != Some(&false) {
                tokio::time::sleep(self.liveness / EXTENSIONS).await;
            }
        };
        Ok(until(lost, work).await)
    }
}

struct Held<'a>(&'a Arc<Node>, [Lease; 1]);

impl Drop for Held<'_> {
    fn drop(&mut self) {
        let lease = self.1[0].clone();
        self.0.settle(vec![Settlement { lease, ending: Ending::Release, for_waiters: true }]);
    }
}

impl Core {
    /// The watchdog: extends the leases of this cache's flights, each of which ends by its deadline.
    pub async fn extend_leases(&self) {
        let turns = Arc::new(Semaphore::new(EXTENSIONS as usize));
        loop {
            tokio::time::sleep(self.node.liveness / EXTENSIONS).await;
            let leases = self.flights.lock().leases_held_since_last_asked();
            if !leases.is_empty() {
                // Apart, so that a call that gets no answer delays no later one. A lost lease shows
                // when its fill is refused.
                let (node, turn) = (self.node.clone(), turns.clone().acquire_owned().await);
                self.node.spawn(async move {
                    node.store.extend(&leases, node.liveness).await;
                    drop(turn);
                });
            }
        }
    }
}
