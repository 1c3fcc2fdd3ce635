//! A deterministic simulation: real nodes on one thread and a paused clock, around one embedded store, with a
//! simulated network, origin and callers. A seed decides everything, so a run repeats exactly.
//!
//! A run is a storm of calls and faults, then a recovery in which everything must work again, and then the checks
//! of [`testkit::history`]. It does not cover the Redis store's scripts, or races between threads within one poll.

mod callers;
mod dice;
mod faults;
mod fleet;
mod follower;
mod link;
mod neighbour;
mod origin;
mod pages;
mod plan;
mod pool;
mod presence;
mod process;
mod recovery;
mod spelling;
mod spin;

use std::fmt;
use std::sync::Arc;

use futures_util::future::join3;
use testkit::history::{History, Violation};

use crate::fleet::Fleet;

/// A run that has ended. It prints as its settings and its history, then any broken promise.
pub struct Run {
    /// What decided it.
    pub seed: u64,
    /// All that happened.
    pub history: History,
    /// What the checks found.
    pub outcome: Result<(), Violation>,
    plan: plan::Plan,
}

/// Runs the fleet that `seed` describes.
pub fn run(seed: u64) -> Run {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_time().start_paused(true).build().expect("a runtime can start");
    runtime.block_on(async {
        let fleet = Fleet::start(seed);
        join3(callers::call(&fleet), neighbour::call(&fleet), faults::inflict(&fleet)).await;
        let recovered = recovery::check(&fleet).await;
        let outcome = check(&fleet).and(recovered);
        fleet.members().iter().for_each(|member| member.process.kill());
        Run { seed, history: fleet.history.copy(), outcome, plan: fleet.plan.clone() }
    })
}

fn check(fleet: &Arc<Fleet>) -> Result<(), Violation> {
    let (history, plan) = (&fleet.history, &fleet.plan);
    if let Some(member) = fleet.members().iter().find(|member| member.process.has_panicked()) {
        return Err(Violation(format!("a panic on node {}", member.number)));
    }
    history.check_no_stale_read()?;
    if let Some(time) = fleet.network.spin.time() {
        return Err(Violation(format!("a busy loop of calls to the store at {time:?}")));
    }
    history.check_on_time(|time| plan.period_at(plan.store_start + time))?;
    history.check_bounded_origin(plan.max_concurrency)?;
    neighbour::check(fleet)?;
    // The connections of a node that is paused, dead or cut off are outside the promise.
    if plan.faults.is_empty() && fleet.connections.peak() > plan.max_concurrency {
        return Err(Violation("too many connections".into()));
    }
    if plan.has_mixed_configs {
        // Each spelling of a key is loaded once, and the history doesn't tell them apart.
        return Ok(());
    }
    if plan.max_lag.is_some() {
        // The history has neither the follower's invalidations nor its cutovers.
        return Ok(());
    }
    if plan.has_tags && (plan.is_forgetful || !plan.faults.is_empty()) {
        // A tagged value is loaded again if its tags' marks are lost, or a dead node holds up their confirmation.
        return Ok(());
    }
    history.check_one_load(plan.time_to_refresh(), plan.queue_wait + 3 * plan.liveness)
}

impl fmt::Display for Run {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}\n{:#?}\n\nseed {}: ", self.history, self.plan, self.seed)?;
        match &self.outcome {
            Ok(()) => write!(formatter, "every promise was kept"),
            Err(violation) => write!(formatter, "{}", violation.0),
        }
    }
}
