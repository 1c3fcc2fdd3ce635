//! The application: it reads, changes rows and invalidates them, and now and then warms, pins and rebuilds.

use std::sync::Arc;

use snowshed::{Error, Source};
use testkit::history::{Action, Answer};
use tokio::time::{sleep, timeout};

use crate::fleet::{Fleet, Member, NAME};
use crate::follower::wait_for_write;
use crate::origin::Row;
use crate::pages::{self, PAGES, group_of};
use crate::spelling::spell;

/// The mean number of calls in a storm, without the reads that follow each change.
const CALLS: u32 = 50;

/// Starts calls until the storm is over.
pub async fn call(fleet: &Arc<Fleet>) {
    let (plan, dice) = (&fleet.plan, &fleet.dice);
    while fleet.history.now() < plan.storm {
        let burst = dice.pick(&[1, 1, 1, 5]);
        sleep(dice.up_to(plan.storm * 4 / CALLS)).await;
        for _ in 0..burst {
            if dice.chance(plan.changes) {
                start_change(fleet, fleet.any_node());
            } else if dice.chance(plan.chores) {
                start_chore(fleet, fleet.any_node());
            } else {
                start_read(fleet, fleet.any_node(), fleet.any_keys());
            }
        }
    }
}

/// Reads keys, and says whether they all got an answer.
pub async fn read(fleet: &Fleet, member: &Member, keys: &[u64]) -> bool {
    let Some(cache) = member.cache.get() else { return true };
    let begin = |&key| fleet.history.begin(Action::Read { node: member.number, key });
    let spans: Vec<_> = keys.iter().map(begin).collect();
    let outcomes = cache.get_each(&spell(keys), None).await;
    for (span, outcome) in spans.into_iter().zip(&outcomes) {
        span.answer(answer_of(outcome));
    }
    outcomes.iter().all(Result::is_ok)
}

pub fn answer_of(outcome: &Result<snowshed::Answer<Row>, Error>) -> Answer {
    match outcome.as_ref().map(|answer| (answer.value.as_deref(), answer.source)) {
        Ok((Some(&(version, period)), _)) => Answer::Row { version, period },
        Ok((None, Source::Filter)) => Answer::Refused,
        // A rule's refusal says nothing of the row.
        Ok((None, Source::KeyRule)) | Err(_) => Answer::Failed,
        Ok((None, _)) => Answer::Absent,
    }
}

/// Reads rows and, at times, their pages.
pub fn start_read(fleet: &Arc<Fleet>, member: Arc<Member>, keys: Vec<u64>) {
    if fleet.plan.has_tags && fleet.dice.chance(0.6) {
        pages::start_read(fleet, &member, &keys[..keys.len().min(3)]);
    }
    let fleet = fleet.clone();
    member.clone().spawn("read", async move {
        if fleet.dice.chance(0.05) {
            let _ =
                timeout(fleet.dice.up_to(fleet.plan.load_time), read(&fleet, &member, &keys)).await;
        } else {
            read(&fleet, &member, &keys).await;
        }
    });
}

/// Changes rows, tells the cache in any of the ways, and says whether that succeeded.
pub async fn change(fleet: &Fleet, member: &Member, keys: &[u64]) -> bool {
    let (dice, history, node) = (&fleet.dice, &fleet.history, member.number);
    let deleting = dice.chance(0.3);
    keys.iter().for_each(|&key| fleet.origin.write(key, !deleting));
    if fleet.plan.max_lag.is_some() {
        return wait_for_write(fleet, member, keys).await;
    }
    // Removing a row that exists is a mistake, and must hide nothing.
    let removing = fleet.plan.filter.is_some() && dice.chance(if deleting { 0.8 } else { 0.15 });
    let (span, outcome) = match member.cache.get() {
        Some(cache) if removing => (
            history.begin(Action::Remove { node, keys: keys.into() }),
            cache.remove(&spell(keys)).await,
        ),
        _ if dice.chance(fleet.plan.chores) => {
            (history.begin(Action::Cutover { node }), member.shed.cutover(NAME).await)
        }
        _ if fleet.plan.has_tags && dice.chance(0.6) => return purge(fleet, member, keys).await,
        _ => {
            let span = history.begin(Action::Invalidate { node, keys: keys.into() });
            (span, member.shed.invalidate(NAME, &spell(keys)).await)
        }
    };
    outcome.map(|()| span.succeed()).is_ok()
}

/// Purges the rows' full names or their groups, and says whether that succeeded.
async fn purge(fleet: &Fleet, member: &Member, keys: &[u64]) -> bool {
    let (node, shed) = (member.number, &member.shed);
    if fleet.dice.chance(0.2) {
        let span = fleet.history.begin(Action::Invalidate { node, keys: keys.into() });
        let names = spell(keys).into_iter().map(|key| format!("{NAME}:{key}"));
        return shed.purge(names).await.map(|()| span.succeed()).is_ok();
    }
    let groups: Vec<_> = keys.iter().copied().map(group_of).collect();
    let keys = (0..fleet.plan.keys).filter(|key| groups.contains(&group_of(*key))).collect();
    // Like a removal, it announces nothing to the filter.
    let span = fleet.history.begin(Action::Remove { node, keys });
    let outcome = match fleet.dice.chance(0.3) {
        true => shed.purge_in(&[NAME, PAGES], groups).await,
        false => shed.purge(groups).await,
    };
    outcome.map(|()| span.succeed()).is_ok()
}

pub fn start_change(fleet: &Arc<Fleet>, member: Arc<Member>) {
    let (fleet, keys) = (fleet.clone(), fleet.any_keys());
    if fleet.plan.has_tags {
        // A page that is built while the change is on its way may get the old row from a node that is behind.
        let (fleet, reader, keys) = (fleet.clone(), fleet.any_node(), keys.clone());
        reader.clone().spawn("read", async move {
            sleep(fleet.dice.up_to(fleet.plan.latency * 4 + fleet.plan.liveness / 20)).await;
            pages::start_read(&fleet, &reader, &keys[..1]);
        });
    }
    member.clone().spawn("change", async move {
        if change(&fleet, &member, &keys).await {
            // A stale read is likeliest at this very moment.
            if fleet.dice.chance(0.8) {
                fleet.living().into_iter().for_each(|node| start_read(&fleet, node, keys.clone()));
            }
        }
    });
}

fn start_chore(fleet: &Arc<Fleet>, member: Arc<Member>) {
    let Some(cache) = member.cache.get().cloned() else { return };
    let (chore, keys) = (fleet.dice.pick(&["warm", "pin", "unpin", "rebuild"]), fleet.any_keys());
    let note = Action::Note(format!("node {}: {chore} {keys:?}", member.number));
    let history = fleet.history.clone();
    member.spawn(chore, async move {
        let (span, keys) = (history.begin(note), spell(&keys));
        let outcome = match chore {
            "warm" => cache.warm(keys).await,
            "pin" => cache.pin(&keys).await,
            "unpin" => cache.unpin(&keys).await,
            _ => cache.rebuild().await,
        };
        if outcome.is_ok() {
            span.succeed();
        }
    });
}
