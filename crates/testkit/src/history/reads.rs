//! The promises about what reads get: no stale read, no hidden row, and on time.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Action, Answer, Event, History, Moment, Violation};

/// One state of a row.
struct State<'a> {
    version: Option<u64>,
    /// `None` for the state that the row began in.
    write: Option<&'a Event>,
    /// The first write to end that surely came after this one.
    replaced_by: Option<&'a Event>,
}

#[derive(Default)]
struct Row<'a> {
    existing: Option<u64>,
    writes: Vec<(Option<u64>, &'a Event)>,
    /// Those that succeeded, with the cutovers, in the order of their starts.
    invalidations: Vec<&'a Event>,
    reads: Vec<(Answer, &'a Event)>,
}

impl<'a> Row<'a> {
    fn states(&self) -> Vec<State<'a>> {
        let first_after = |moment: Moment| {
            let later = self.writes.partition_point(|(_, write)| write.start < moment);
            self.writes[later..].iter().map(|(_, write)| *write).min_by_key(|write| write.end)
        };
        let first =
            State { version: self.existing, write: None, replaced_by: first_after(Moment::FIRST) };
        let state = |&(version, write): &(_, &'a Event)| State {
            version,
            write: Some(write),
            replaced_by: first_after(write.end),
        };
        std::iter::once(first).chain(self.writes.iter().map(state)).collect()
    }

    /// The latest invalidation to start, of those that a read must respect.
    fn barrier(&self, read: &Event, answer: Answer) -> Option<&'a Event> {
        let started = self.invalidations.partition_point(|event| event.start < read.start);
        self.invalidations[..started].iter().rev().copied().find(|event| {
            let unannounced = matches!(event.action, Action::Remove { .. });
            event.end < read.start && !(unannounced && answer == Answer::Refused)
        })
    }

    fn check(&self) -> Result<(), Violation> {
        let states = self.states();
        for &(answer, read) in &self.reads {
            let (version, cause) = match answer {
                Answer::Row { version, .. } => (Some(version), "a stale read"),
                Answer::Absent => (None, "a stale read of an absence"),
                Answer::Refused => (None, "a hidden row"),
                Answer::Failed => continue,
            };
            let barrier = self.barrier(read, answer);
            let is_stale = |state: &State| {
                state.replaced_by.zip(barrier).is_some_and(|(next, fence)| next.end < fence.start)
            };
            let mut matching = states.iter().rev().filter(|state| {
                state.version == version && state.write.is_none_or(|write| write.start < read.end)
            });
            if matching.clone().all(is_stale) {
                return Err(match matching.next() {
                    Some(state) => {
                        let shown = [state.write, state.replaced_by, barrier, Some(read)];
                        Violation::new(cause, shown.into_iter().flatten())
                    }
                    None => Violation::new(format!("{cause}: the row was never so"), [read]),
                });
            }
        }
        Ok(())
    }
}

impl History {
    /// No stale read and no hidden row. Every answer is a state that its row had by the end of the read, and none
    /// is one that had been replaced when an invalidation or cutover began that succeeded before the read did.
    ///
    /// A filter's refusal is held to the same rule, except that [`Action::Remove`] announces nothing to it.
    pub fn check_no_stale_read(&self) -> Result<(), Violation> {
        let record = self.record.lock();
        let mut rows = BTreeMap::<u64, Row>::new();
        for event in &record.events {
            match event.action {
                Action::Existing { key, version } => {
                    rows.entry(key).or_default().existing = Some(version);
                }
                Action::Write { key, version } => {
                    rows.entry(key).or_default().writes.push((version, event));
                }
                Action::Read { key, .. } => {
                    let reads = &mut rows.entry(key).or_default().reads;
                    reads.extend(event.answer.map(|answer| (answer, event)));
                }
                _ => {}
            }
        }
        for event in record.events.iter().filter(|event| event.succeeded) {
            match &event.action {
                Action::Invalidate { keys, .. } | Action::Remove { keys, .. } => {
                    keys.iter()
                        .for_each(|key| rows.entry(*key).or_default().invalidations.push(event));
                }
                Action::Cutover { .. } => {
                    rows.values_mut().for_each(|row| row.invalidations.push(event));
                }
                _ => {}
            }
        }
        rows.values().try_for_each(Row::check)
    }

    /// On time. Every row read is of a period that was current at some point of the read. `period_at` gives the
    /// period by the store's clock at a time of this history.
    pub fn check_on_time(&self, period_at: impl Fn(Duration) -> u64) -> Result<(), Violation> {
        for event in &self.record.lock().events {
            if let Some(Answer::Row { period, .. }) = event.answer {
                let due = period_at(event.start.time)..=period_at(event.end.time);
                if !due.contains(&period) {
                    return Err(Violation::new(format!("the wrong period, not {due:?}"), [event]));
                }
            }
        }
        Ok(())
    }
}
