use std::time::Duration;

use super::{Action, Answer, History, Span, Violation};

const MINUTE: Duration = Duration::from_secs(60);

fn row(version: u64) -> Answer {
    Answer::Row { version, period: 0 }
}

/// Key 1 has gone from `before` to `after`.
fn changed(before: Option<u64>, after: Option<u64>) -> History {
    let history = History::default();
    before.into_iter().for_each(|version| history.record(Action::Existing { key: 1, version }));
    history.record(Action::Write { key: 1, version: after });
    history
}

fn invalidate(history: &History) -> Span {
    history.begin(Action::Invalidate { node: 0, keys: vec![1] })
}

fn read(history: &History) -> Span {
    history.begin(Action::Read { node: 1, key: 1 })
}

fn call(history: &History, node: usize) -> Span {
    history.begin(Action::Call { node, keys: vec![1], period: 0 })
}

#[track_caller]
fn assert_broken(outcome: Result<(), Violation>, cause: &str) {
    let violation = outcome.unwrap_err().0;
    assert!(violation.starts_with(cause), "{violation}");
}

#[test]
fn an_old_answer_after_an_invalidation_or_a_cutover_is_caught() {
    for (before, after, answer, cause) in [
        (Some(1), Some(2), row(1), "a stale read"),
        (Some(1), None, row(1), "a stale read"),
        (None, Some(2), Answer::Absent, "a stale read of an absence"),
        (None, Some(2), Answer::Refused, "a hidden row"),
    ] {
        for action in [Action::Invalidate { node: 0, keys: vec![1] }, Action::Cutover { node: 0 }] {
            let history = changed(before, after);
            history.begin(action).succeed();
            read(&history).answer(after.map_or(Answer::Absent, row));
            history.check_no_stale_read().unwrap();
            read(&history).answer(answer);
            assert_broken(history.check_no_stale_read(), cause);
        }
    }
}

#[test]
fn an_old_value_may_be_read_until_an_invalidation_has_succeeded() {
    let history = changed(Some(1), Some(2));
    drop(invalidate(&history));
    let (invalidation, overlapping) = (invalidate(&history), read(&history));
    invalidation.succeed();
    overlapping.answer(row(1));
    history.check_no_stale_read().unwrap();
}

#[test]
fn writes_that_overlap_may_have_taken_effect_in_either_order() {
    let history = History::default();
    let first = history.begin(Action::Write { key: 1, version: Some(1) });
    history.record(Action::Write { key: 1, version: Some(2) });
    drop(first);
    invalidate(&history).succeed();
    [1, 2].into_iter().for_each(|version| read(&history).answer(row(version)));
    history.check_no_stale_read().unwrap();
}

#[test]
fn an_answer_that_the_origin_never_gave_is_caught() {
    for answer in [row(3), Answer::Absent, Answer::Refused] {
        let history = changed(Some(1), Some(2));
        read(&history).answer(answer);
        assert!(history.check_no_stale_read().unwrap_err().0.contains("never so"));
    }
}

#[test]
fn a_removal_drops_an_absence_but_announces_nothing() {
    let history = changed(None, Some(2));
    history.begin(Action::Remove { node: 0, keys: vec![1] }).succeed();
    read(&history).answer(Answer::Refused);
    history.check_no_stale_read().unwrap();
    read(&history).answer(Answer::Absent);
    assert_broken(history.check_no_stale_read(), "a stale read");
}

#[tokio::test(start_paused = true)]
async fn only_a_read_that_spans_a_cutover_may_get_either_period() {
    for (period, spans, kept) in
        [(1, true, true), (2, true, true), (0, false, false), (2, false, false)]
    {
        let history = History::default();
        tokio::time::sleep(MINUTE).await;
        let reading = read(&history);
        tokio::time::sleep(if spans { MINUTE } else { MINUTE / 2 }).await;
        reading.answer(Answer::Row { version: 1, period });
        assert_eq!(history.check_on_time(|time| time.as_secs() / 60).is_ok(), kept);
    }
}

#[test]
fn a_second_load_needs_a_lost_lease() {
    for (between, excused) in [
        (Action::Invalidate { node: 0, keys: vec![1] }, true),
        (Action::Invalidate { node: 0, keys: vec![2] }, false),
        (Action::Loss("a flush".into()), true),
        (Action::Lapse { node: 0 }, true),
        (Action::Lapse { node: 2 }, false),
    ] {
        let history = History::default();
        let _first = call(&history, 0);
        history.record(between);
        call(&history, 1).succeed();
        assert_eq!(history.check_one_load(Duration::ZERO, MINUTE).is_ok(), excused);
    }
}

#[test]
fn a_key_is_loaded_again_after_a_failure_but_not_after_a_success() {
    let history = History::default();
    drop(call(&history, 0));
    call(&history, 1).succeed();
    history.check_one_load(MINUTE, MINUTE).unwrap();
    call(&history, 0).succeed();
    assert_broken(history.check_one_load(MINUTE, MINUTE), "a second load");
}

#[test]
fn attached_nodes_share_one_limit_and_a_lapsed_node_is_outside_it() {
    let history = History::default();
    let _calls = [call(&history, 0), call(&history, 1)];
    history.record(Action::Lapse { node: 0 });
    let _third = call(&history, 2);
    history.check_bounded_origin(2).unwrap();
    let _fourth = call(&history, 0);
    assert_broken(history.check_bounded_origin(2), "too many calls");
}

#[test]
fn a_detached_node_keeps_to_its_share() {
    let history = History::default();
    let _detached = history.begin(Action::Detached { node: 0, share: 1 });
    let _calls = [call(&history, 0), call(&history, 1), call(&history, 1)];
    history.check_bounded_origin(2).unwrap();
    let _second = call(&history, 0);
    assert_broken(history.check_bounded_origin(2), "too many calls: over 1 by one node");
}
