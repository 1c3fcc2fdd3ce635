//! What goes wrong during a storm. Most faults wait for a step of the protocol, and strike while its reply is on
//! the way, since that is where the races are.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::join_all;
use snowshed::testing::{Control as _, Entries, StoreKey};
use testkit::history::Action;
use tokio::time::{sleep, timeout};

use crate::callers::{start_change, start_read};
use crate::fleet::{Fleet, Member};
use crate::link::{Step, Trouble, at_once};
use crate::pages;
use crate::process::Pause;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Stop,
    /// The application's runtime is blocked, while the node keeps its presence.
    Block,
    Crash,
    Close,
    Join,
    Link(Trouble),
    /// Every link at once.
    Outage(Trouble),
    Evict,
    EvictControl,
    /// A bit of a snapshot or of the pins changes.
    Damage,
    Flush,
    /// A failover to a replica that is behind.
    Rollback,
    /// A flush that one node doesn't hear of, while rows change and a new node builds pages through it.
    Strand,
}

impl Fault {
    pub const ALL: &[Self] = &[
        Self::Stop,
        Self::Stop,
        Self::Block,
        Self::Crash,
        Self::Close,
        Self::Join,
        Self::Link(Trouble::Slow(30)),
        Self::Link(Trouble::Slow(150)),
        Self::Link(Trouble::Lossy),
        Self::Link(Trouble::Deaf),
        Self::Link(Trouble::NoRenewals),
        Self::Link(Trouble::OneWay),
        Self::Link(Trouble::Silent),
        Self::Link(Trouble::Refused),
        Self::Outage(Trouble::Slow(30)),
        Self::Outage(Trouble::Silent),
        Self::Outage(Trouble::Refused),
        Self::Evict,
        Self::EvictControl,
        Self::Damage,
        Self::Flush,
        Self::Rollback,
        Self::Rollback,
        Self::Strand,
    ];
}

/// A node that has never heard from the store takes its schedule from the machine's clock, which no seed decides and
/// no promise covers. So it is spared until then.
pub fn is_spared(fleet: &Fleet, member: &Member) -> bool {
    fleet.plan.schedule.is_some() && member.takes_presence() && member.shed.status().nodes == 0
}

/// Ends when the last fault has.
pub async fn inflict(fleet: &Arc<Fleet>) {
    let (plan, dice) = (&fleet.plan, &fleet.dice);
    let strike = async |&fault: &Fault| {
        sleep(dice.up_to(plan.storm * 3 / 4)).await;
        let victim = fleet.any_node();
        if is_spared(fleet, &victim) {
            return;
        }
        // A node can only be stale about what it holds.
        if dice.chance(0.5) {
            start_read(fleet, victim.clone(), (0..plan.keys).collect());
        }
        // A link often slows before it fails, so that its last reply is late but still in time.
        if dice.chance(0.3) {
            fleet.history.record(Action::Note(format!("node {} slows", victim.number)));
            victim.link.suffer(Trouble::Slow(16), plan.liveness / 2);
        }
        let steps = [Step::Claim, Step::Delete, Step::Append, Step::Report, Step::Permits];
        let step = if dice.chance(0.5) { Step::Renew } else { dice.pick(&steps) };
        let _ = timeout(plan.liveness / 2, victim.link.next(step)).await;
        strike(fleet, fault, victim).await;
    };
    join_all(plan.faults.iter().map(strike)).await;
}

async fn strike(fleet: &Arc<Fleet>, fault: Fault, victim: Arc<Member>) {
    let (plan, dice, store) = (&fleet.plan, &fleet.dice, &fleet.network.store);
    // Half of them outlast a presence, and the invalidation that waits for it to end.
    let span = dice.pick(&[Duration::ZERO, plan.liveness * 11 / 10]) + dice.up_to(plan.liveness);
    let label = format!("{fault:?}, node {}", victim.number);
    // A node that comes or goes excuses no other node's second load.
    let is_loss = !matches!(fault, Fault::Crash | Fault::Close | Fault::Join);
    let _event =
        fleet.history.begin(if is_loss { Action::Loss(label) } else { Action::Note(label) });
    if plan.changes > 0.0 {
        (0..dice.number(0..=3)).for_each(|_| start_change(fleet, fleet.any_node()));
    }
    match fault {
        Fault::Stop | Fault::Block => {
            // Otherwise the pushes that wait for a paused node hide its other mistakes.
            if dice.chance(0.6) {
                victim.link.suffer(Trouble::Deaf, span);
            }
            victim.process.pause(if fault == Fault::Stop {
                Pause::Everything
            } else {
                Pause::Application
            });
            sleep(span).await;
            victim.process.resume();
        }
        Fault::Crash | Fault::Close | Fault::Join => replace(fleet, fault, &victim),
        Fault::Link(trouble) => {
            victim.link.suffer(trouble, span);
            sleep(span).await;
        }
        Fault::Outage(trouble) => {
            let members = fleet.living().into_iter().filter(|member| !is_spared(fleet, member));
            members.for_each(|member| member.link.suffer(trouble, span));
            sleep(span).await;
        }
        Fault::Strand => strand(fleet, &victim).await,
        Fault::Evict => at_once(store.delete(&some_keys(fleet))).expect("the store works"),
        Fault::Damage => some_keys(fleet).iter().for_each(|key| damage(fleet, key)),
        Fault::EvictControl | Fault::Flush | Fault::Rollback => {
            forget(fleet, fault, span / 2).await;
            // The node goes on with a presence that the store no longer knows of.
            if dice.chance(0.5) {
                victim.link.suffer(Trouble::Silent, span);
                sleep(span).await;
            }
        }
    }
    start_read(fleet, victim, (0..plan.keys).collect());
}

/// Makes the store start a new epoch. A rollback loses all that happens during `lag`.
async fn forget(fleet: &Fleet, fault: Fault, lag: Duration) {
    let store = &fleet.network.store;
    match fault {
        Fault::EvictControl => store.evict_control(),
        Fault::Flush => store.flush(),
        _ => {
            let backup = store.backup();
            sleep(lag).await;
            store.restore(backup);
        }
    }
}

async fn strand(fleet: &Arc<Fleet>, victim: &Member) {
    let (plan, dice) = (&fleet.plan, &fleet.dice);
    victim.link.suffer(Trouble::Silent, 2 * plan.liveness);
    let is_flushed_first = dice.chance(0.5);
    if is_flushed_first {
        fleet.network.store.flush();
    }
    if plan.changes > 0.0 {
        (0..3).for_each(|_| start_change(fleet, fleet.any_node()));
    }
    sleep(6 * plan.latency).await;
    if !is_flushed_first {
        fleet.network.store.flush();
    }
    // Nodes that knew the victim load nothing until its permits have run out.
    let newcomer = fleet.join(true);
    for _ in 0..4 {
        sleep(plan.liveness / 8).await;
        pages::start_read(fleet, &newcomer, &fleet.any_keys());
    }
    sleep(2 * plan.liveness).await;
}

fn replace(fleet: &Arc<Fleet>, fault: Fault, victim: &Member) {
    if fault == Fault::Crash {
        victim.process.kill();
        fleet.network.presences.ended(victim.number);
    } else if fault == Fault::Close {
        victim.closing.store(true, Relaxed);
        let shed = victim.shed.clone();
        victim.spawn("close", async move { shed.close().await });
    }
    if fault == Fault::Join || fleet.living().len() < 2 || fleet.dice.chance(0.5) {
        let newcomer = fleet.join(fleet.dice.chance(0.8));
        if fleet.plan.schedule.is_none() && fleet.dice.chance(0.2) {
            newcomer.link.suffer(Trouble::Refused, fleet.dice.up_to(fleet.plan.liveness));
        }
    }
}

fn some_keys(fleet: &Fleet) -> Vec<StoreKey> {
    fleet.network.store.keys().into_iter().filter(|_| fleet.dice.chance(0.5)).collect()
}

fn damage(fleet: &Fleet, key: &StoreKey) {
    let (dice, store) = (&fleet.dice, &fleet.network.store);
    let mut blob = at_once(store.read_blob(key, None)).expect("the store works");
    if let Some(last) = blob.len().checked_sub(1) {
        blob[dice.number(0..=last as u64) as usize] ^= 1 << dice.number(0..=7);
        at_once(store.write_blob(key, &blob, None)).expect("the store works");
    }
}
