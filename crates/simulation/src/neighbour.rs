//! A second cache on the origin, whose loads never end, as if its table were locked.

use std::future::pending;
use std::sync::Arc;

use snowshed::{BoxError, Cache, Call, Loaded, Loader, Shed};
use testkit::history::{Action, Violation};
use tokio::time::sleep;

use crate::faults::Fault;
use crate::fleet::Fleet;
use crate::origin::Connection;

/// Its keys begin here, which tells its calls from the others in the history.
const FIRST_KEY: u64 = 1_000_000;
/// How many reads it gets in a storm.
const READS: u32 = 60;

struct Stuck(Connection);

impl Loader<u64, u64> for Stuck {
    async fn load(&self, keys: &[u64], call: &Call) -> Result<Vec<Loaded<u64>>, BoxError> {
        let Connection { origin, node, pool } = &self.0;
        origin.network.presences.record();
        let action = Action::Call { node: *node, keys: keys.into(), period: 0 };
        let (_span, _connection) = (origin.network.history.begin(action), pool.take(call));
        pending().await
    }

    fn batch_size(&self) -> usize {
        1
    }
}

pub fn cache(shed: &Shed, budget: &snowshed::Origin, connection: Connection) -> Cache<u64, u64> {
    shed.cache("stuck").origin(budget).build_with(Stuck(connection))
}

/// Reads it on any node until the storm is over.
pub async fn call(fleet: &Arc<Fleet>) {
    let mut key = FIRST_KEY;
    while fleet.plan.has_stuck_cache && fleet.history.now() < fleet.plan.storm {
        sleep(fleet.dice.up_to(fleet.plan.storm * 2 / READS)).await;
        let member = fleet.any_node();
        if let Some(stuck) = member.stuck.clone() {
            member.spawn("stuck read", async move { drop(stuck.get(&key).await) });
        }
        key += 1;
    }
}

/// Contained. It leaves a quarter of the permits to its neighbour, or one if there are two or three.
pub fn check(fleet: &Fleet) -> Result<(), Violation> {
    // A node tells a new epoch how many permits it holds as it joins, and only later for which caches. If
    // that is held up, as these faults can do to their victim, it is outside the promise.
    let losses = [Fault::Flush, Fault::EvictControl, Fault::Rollback, Fault::Strand];
    if losses.iter().any(|fault| fleet.plan.faults.contains(fault)) {
        return Ok(());
    }
    let limit = fleet.plan.max_concurrency;
    let most = (limit - (limit / 4).max(1)).max(1);
    let outcome = fleet.history.check_bounded_calls(most, |keys| keys.first() >= Some(&FIRST_KEY));
    outcome.map_err(|Violation(how)| Violation(format!("a neighbour's share taken: {how}")))
}
