//! The promises about what the origin sees: one load, and a bounded number of calls.

use std::collections::HashMap;
use std::time::Duration;

use super::{Action, Event, History, Violation};

impl History {
    /// One load. No key is loaded for a period while another load of it runs, or within `life` after one that
    /// succeeded; give a `life` shorter than the time to the first refresh.
    ///
    /// A second load is excused by anything that can lose a lease or an entry, from `slack` before the first load
    /// on: an invalidation of the key, a cutover, a loss, or a lapse of either node. `slack` is the longest that a
    /// flight can take from its claim to its call, or that a failed invalidation goes on being retried.
    pub fn check_one_load(&self, life: Duration, slack: Duration) -> Result<(), Violation> {
        let record = self.record.lock();
        let is_upset =
            |event: &&Event| !matches!(event.action, Action::Read { .. } | Action::Call { .. });
        let upsets: Vec<_> = record.events.iter().filter(is_upset).collect();
        let mut last = HashMap::new();
        for second in &record.events {
            let Action::Call { node, keys, period } = &second.action else { continue };
            for key in keys {
                let Some((other, first)) = last.insert((key, period), (node, second)) else {
                    continue;
                };
                let held =
                    first.succeeded && second.start.time < first.end.time.saturating_add(life);
                let since = first.start.time.saturating_sub(slack);
                let excuses = |upset: &&Event| {
                    let concerns = match &upset.action {
                        Action::Invalidate { keys, .. } | Action::Remove { keys, .. } => {
                            keys.contains(key)
                        }
                        Action::Lapse { node: lapsed } => lapsed == node || lapsed == other,
                        action => matches!(action, Action::Cutover { .. } | Action::Loss(_)),
                    };
                    concerns && upset.start < second.start && upset.end.time >= since
                };
                if (held || second.start < first.end) && !upsets.iter().any(excuses) {
                    return Err(Violation::new(
                        format!("a second load of key {key}"),
                        [first, second],
                    ));
                }
            }
        }
        Ok(())
    }

    /// Bounded origin. Attached nodes together run at most `max_concurrency` calls, no one node ever runs more, and
    /// a detached node starts none that takes it past its share.
    ///
    /// A call whose node has lapsed since it began no longer counts as the fleet's: its permit ends with the node's
    /// presence, and nobody can stop a query on behalf of a node that is paused or cut off.
    pub fn check_bounded_origin(&self, max_concurrency: usize) -> Result<(), Violation> {
        self.check_bounded_calls(max_concurrency, |_| true)
    }

    /// The same bound on only those calls whose keys `counts` picks.
    pub fn check_bounded_calls(
        &self,
        max_concurrency: usize,
        counts: impl Fn(&[u64]) -> bool,
    ) -> Result<(), Violation> {
        let record = self.record.lock();
        let mut running = Vec::<(usize, bool, &Event)>::new();
        let mut states = Vec::<&Event>::new();
        for event in &record.events {
            running.retain(|(.., call)| call.end > event.start);
            states.retain(|state| state.end > event.start);
            match event.action {
                Action::Lapse { node } | Action::Detached { node, .. } => {
                    running
                        .iter_mut()
                        .for_each(|(caller, attached, _)| *attached &= *caller != node);
                    states.push(event);
                }
                Action::Call { node, ref keys, .. } if counts(keys) => {
                    let (mut attached, mut own_limit) = (true, max_concurrency);
                    for state in &states {
                        match state.action {
                            Action::Lapse { node: lapsed } => attached &= lapsed != node,
                            Action::Detached { node: detached, share } if detached == node => {
                                (attached, own_limit) = (false, share.max(1));
                            }
                            _ => {}
                        }
                    }
                    running.push((node, attached, event));
                    let own = running.iter().filter(|(caller, ..)| *caller == node);
                    at_most(own_limit, "one node", own.map(|(.., call)| *call))?;
                    let fleet = running.iter().filter(|(_, attached, _)| *attached);
                    at_most(max_concurrency, "attached nodes", fleet.map(|(.., call)| *call))?;
                }
                _ => {}
            }
        }
        Ok(())
    }
}

fn at_most<'a>(
    limit: usize,
    whose: &str,
    calls: impl Iterator<Item = &'a Event> + Clone,
) -> Result<(), Violation> {
    if calls.clone().count() > limit {
        return Err(Violation::new(format!("too many calls: over {limit} by {whose}"), calls));
    }
    Ok(())
}
