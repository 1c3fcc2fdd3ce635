//! Once the faults are over, the fleet recovers unaided: every call ends, reads and changes succeed on every node,
//! and no permit, lease or retry is left.

use std::sync::Arc;
use std::time::Duration;

use snowshed::testing::{
    Claim, Claimed, Control as _, Entries, Grant, LaneId, LaneRequest, Lease, PermitRequest,
    Renewal,
};
use testkit::history::{Action, Violation};
use tokio::time::{Instant, sleep, timeout};

use crate::callers::{change, read};
use crate::fleet::{Fleet, NAME};
use crate::link::at_once;
use crate::plan::{PERIOD, Plan};

/// How long each stage may take, in multiples of `liveness`, beyond a fixed time for the library's own pauses.
const PATIENCE: u32 = 10;
const PAUSES: Duration = Duration::from_secs(15);
/// The node id under which the store is inspected.
const INSPECTOR: u64 = 1;

pub async fn check(fleet: &Arc<Fleet>) -> Result<(), Violation> {
    fleet.history.record(Action::Note("the storm is over".into()));
    fleet.origin.heal();
    eventually(fleet, async || calls_have_ended(fleet)).await?;
    let keys: Vec<_> = (0..fleet.plan.keys).collect();
    for member in fleet.living() {
        let changes = async || {
            let changed =
                fleet.plan.changes == 0.0 || change(fleet, &member, &fleet.any_keys()).await;
            require(changed, "changes fail", member.number)
        };
        eventually(fleet, changes).await?;
        // Apart from the change, since `max_wait` may be shorter than any load of a changed row.
        let reads =
            async || require(read(fleet, &member, &keys).await, "reads fail", member.number);
        // If the rows don't all fit in memory, some need a round trip, which may be longer than that too.
        let Plan { max_wait, latency, memory, .. } = fleet.plan;
        if memory >= 1 << 20 || max_wait.is_none_or(|wait| wait > 2 * latency) {
            eventually(fleet, reads).await?;
        }
    }
    eventually(fleet, async || nodes_are_idle(fleet).and_then(|()| store_is_idle(fleet))).await
}

async fn eventually(
    fleet: &Fleet,
    check: impl AsyncFn() -> Result<(), String>,
) -> Result<(), Violation> {
    let patience = PAUSES + PATIENCE * fleet.plan.liveness;
    let deadline = Instant::now() + patience;
    loop {
        match timeout(patience, check()).await.unwrap_or_else(|_| Err("a call hangs".into())) {
            Ok(()) => return Ok(()),
            Err(cause) if Instant::now() > deadline => {
                return Err(Violation(format!("no recovery: {cause}")));
            }
            Err(_) => sleep(fleet.dice.up_to(fleet.plan.liveness / 4)).await,
        }
    }
}

fn require(holds: bool, otherwise: &str, node: usize) -> Result<(), String> {
    if holds { Ok(()) } else { Err(format!("{otherwise} on node {node}")) }
}

fn calls_have_ended(fleet: &Fleet) -> Result<(), String> {
    for member in fleet.members().iter().filter(|member| !member.process.is_killed()) {
        if let Some((name, _)) = member.calls.lock().iter().find(|(_, task)| !task.is_finished()) {
            return Err(format!("a {name} hangs on node {}", member.number));
        }
    }
    Ok(())
}

fn nodes_are_idle(fleet: &Fleet) -> Result<(), String> {
    for member in fleet.living() {
        member.pool.close_idle();
        let (status, node) = (member.shed.status(), member.number);
        require(status.attached || !member.takes_presence(), "presence is missing", node)?;
        require(status.pending_invalidations == 0, "retries are left", node)?;
        let is_idle = status.origins.iter().all(|origin| origin.running + origin.queued == 0);
        require(is_idle, "permits are held or awaited", node)?;
        let mut filters = status.caches.iter().filter_map(|cache| cache.filter.as_ref());
        // A scan that outlasts its period is of no use.
        let can_scan = fleet.plan.schedule.is_none() || fleet.plan.load_time < PERIOD / 4;
        require(!can_scan || filters.all(|filter| filter.active), "the filter is off", node)?;
    }
    Ok(())
}

/// Takes every permit and lease for no time at all, which only works if nobody holds any.
fn store_is_idle(fleet: &Fleet) -> Result<(), String> {
    let (store, liveness) = (&fleet.network.store, fleet.plan.liveness);
    let renewal = Renewal { node: INSPECTOR, liveness, longest: liveness, ..Renewal::default() };
    let epoch = at_once(store.renew(&renewal)).expect("the store works").head.epoch;
    let limit = fleet.plan.max_concurrency as u32;
    let mut request = PermitRequest {
        origin: NAME.into(),
        node: INSPECTOR,
        epoch,
        serial: 2 * fleet.history.now().as_millis() as u64,
        lanes: vec![LaneRequest { lane: LaneId::of_cache(NAME), held: 0, wanted: limit }],
        kept: 0,
        is_shared: fleet.plan.has_stuck_cache,
        limit,
        per_second: None,
    };
    let grant = at_once(store.permits(&request)).expect("the store works");
    (request.serial, request.lanes) = (request.serial + 1, Vec::new());
    at_once(store.permits(&request)).and(at_once(store.leave(INSPECTOR))).expect("the store works");
    let all = LaneId::of_cache(NAME).room(0, limit, limit, request.is_shared);
    if grant != (Grant::Permits { granted: vec![all], recalled: 0 }) {
        return Err("permits are left in the store".into());
    }
    for (key, stamp) in fleet.network.claimed.lock().iter().cloned() {
        if key.ends_with(b"/leader") {
            continue;
        }
        let lease = Lease { key, stamp, token: INSPECTOR };
        let ask = |claim: &Claim| {
            at_once(store.claim(std::slice::from_ref(claim), Duration::ZERO)).remove(0)
        };
        let mut claim = Claim::first(lease);
        if let Ok(Claimed::Hit { filled_by, .. }) = ask(&claim) {
            claim.rejected = Some(filled_by);
        }
        if let Ok(Claimed::Busy { .. }) = ask(&claim) {
            return Err(format!("a lease is left on {}", claim.lease.key.escape_ascii()));
        }
    }
    Ok(())
}
