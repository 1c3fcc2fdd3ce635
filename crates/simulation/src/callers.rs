//! The application: it reads, changes rows and invalidates them, and now and then warms, pins and rebuilds.

use std::sync::Arc;

use snowshed::Source;
use testkit::history::{Action, Answer};
use tokio::time::{sleep, timeout};

use crate::fleet::{Fleet, Member, NAME};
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
        span.answer(
            match outcome.as_ref().map(|answer| (answer.value.as_deref(), answer.source)) {
                Ok((Some(&(version, period)), _)) => Answer::Row { version, period },
                Ok((None, Source::Filter)) => Answer::Refused,
                // A rule's refusal says nothing of the row.
                Ok((None, Source::KeyRule)) | Err(_) => Answer::Failed,
                Ok((None, _)) => Answer::Absent,
            },
        );
    }
    outcomes.iter().all(Result::is_ok)
}

pub fn start_read(fleet: &Arc<Fleet>, member: Arc<Member>, keys: Vec<u64>) {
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

/// Changes rows, tells the cache in one of the three ways, and says whether that succeeded.
pub async fn change(fleet: &Fleet, member: &Member, keys: &[u64]) -> bool {
    let (dice, history, node) = (&fleet.dice, &fleet.history, member.number);
    let deleting = dice.chance(0.3);
    keys.iter().for_each(|&key| fleet.origin.write(key, !deleting));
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
        _ => {
            let span = history.begin(Action::Invalidate { node, keys: keys.into() });
            (span, member.shed.invalidate(NAME, &spell(keys)).await)
        }
    };
    outcome.map(|()| span.succeed()).is_ok()
}

pub fn start_change(fleet: &Arc<Fleet>, member: Arc<Member>) {
    let (fleet, keys) = (fleet.clone(), fleet.any_keys());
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
