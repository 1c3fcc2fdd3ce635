//! Extends the leases of a cache's flights, so that a slow load is not taken over by another node. Each
//! try at a load ends by its origin's `queue_wait` and `timeout`, and a flight has few, so no lease is extended for ever.

use std::sync::Arc;

use tokio::sync::Semaphore;
use tokio::time::sleep;

use super::CacheParts;
use crate::fleet::EXTENSIONS;

pub(super) fn extend_leases(parts: &CacheParts) -> impl Future + use<> {
    let (host, leases) = (parts.fleet.host.clone(), parts.fleet.leases.clone());
    let (contents, every) = (parts.contents.clone(), parts.fleet.presence.liveness() / EXTENSIONS);
    let turns = Arc::new(Semaphore::new(EXTENSIONS as usize));
    async move {
        loop {
            sleep(every).await;
            let held = contents.flights().old_leases();
            if !held.is_empty() {
                // In a task of its own, so that a call that gets no answer delays no later one. A lost
                // lease shows when its fill is refused.
                let (leases, turn) = (leases.clone(), turns.clone().acquire_owned().await);
                host.spawn(async move {
                    leases.extend(&held).await;
                    drop(turn);
                });
            }
        }
    }
}
