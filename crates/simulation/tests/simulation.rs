//! The quick, fixed set of seeds. `scripts/simulate` runs many more.

use std::collections::BTreeSet;

use simulation::run;
use testkit::history::{Action, Answer, Event};

fn kind(event: &Event) -> Option<&'static str> {
    Some(match (&event.action, event.answer) {
        (_, Some(Answer::Row { period: 0, .. })) => "a row",
        (_, Some(Answer::Row { .. })) => "a row of a period",
        (_, Some(Answer::Absent)) => "an absence",
        (_, Some(Answer::Refused)) => "a refusal",
        (_, Some(Answer::Failed)) => "a failed read",
        (Action::Invalidate { .. }, _) if event.succeeded => "an invalidation",
        (Action::Invalidate { .. }, _) => "a failed invalidation",
        (Action::Remove { .. }, _) if event.succeeded => "a removal",
        (Action::Cutover { .. }, _) if event.succeeded => "a cutover",
        (Action::Detached { .. }, _) => "a detached node",
        _ => return None,
    })
}

#[test]
fn the_first_seeds_keep_every_promise_and_meet_every_kind_of_outcome() {
    let mut kinds = BTreeSet::new();
    for run in (0..120).map(run) {
        assert!(run.outcome.is_ok(), "{run}");
        kinds.extend(run.history.events().iter().filter_map(kind));
    }
    assert_eq!(kinds.len(), 10, "only {kinds:?}");
}

#[test]
fn a_seed_repeats_exactly_and_another_does_not() {
    let mut previous = Vec::new();
    for seed in 1000..1020 {
        let events = run(seed).history.events();
        let elsewhere = std::thread::spawn(move || run(seed).history.events()).join().unwrap();
        assert!(events == elsewhere && events != previous, "seed {seed}");
        previous = events;
    }
}
