//! Hands out an origin's permits on one node: those that the store grants while the node is attached,
//! and its last equal share while it is detached.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::MutexGuard;

use super::budget::{Budget, BudgetState, Permit, Waiter};
use crate::base::{Rate, Time, micros, until};
use crate::fleet::{Members, Standing};
use crate::store::{Grant, PermitRequest};

/// How often to ask again when refused, in case the push was lost or the limit is a rate.
const POLL: u64 = 25_000;
/// For this long after a grant, permits that come back are used again without asking the store.
const REUSE: u64 = 5_000;
/// A store that takes longer than this to answer is stalled.
const STALL: u64 = 100_000;

/// What the store last heard from this node.
#[derive(Clone, Copy, PartialEq)]
struct Report {
    arrivals: u64,
    held: usize,
    waiting: bool,
}

enum DispatchStep {
    Ask(PermitRequest, u64),
    /// Nothing to do before this time, unless something changes.
    Rest(Time),
    Again,
    Done,
}

impl Budget {
    /// Runs while anybody waits for or holds a permit.
    pub(super) async fn dispatch(self: Arc<Self>) {
        let mut reported = None;
        let (mut not_before, mut reuse_until) = (0, 0);
        loop {
            // Tasks that are ready to run join the line, or give their permits back, first.
            tokio::task::yield_now().await;
            let rest_until = match self.next_step(reported, not_before, reuse_until) {
                DispatchStep::Done => return,
                DispatchStep::Again => continue,
                DispatchStep::Rest(time) => time,
                DispatchStep::Ask(request, arrivals) => {
                    let granted = self.ask(&request, arrivals).await;
                    let wanted = request.wanted as usize;
                    reported = granted.map(|granted| Report {
                        arrivals,
                        held: request.held as usize + granted,
                        waiting: granted < wanted,
                    });
                    let now = self.host.clock.now();
                    // With a rate, the store counts every call.
                    if granted > Some(0) && self.limits.max_per_second.is_none() {
                        reuse_until = now + REUSE;
                    }
                    if granted == Some(wanted) {
                        continue;
                    }
                    not_before = if granted.is_none() { now + POLL } else { 0 };
                    now + POLL
                }
            };
            let changed = until(self.presence.next_change(), self.changed.notified());
            until(self.host.clock.sleep_until(rest_until), changed).await;
        }
    }

    fn next_step(
        self: &Arc<Self>,
        reported: Option<Report>,
        not_before: Time,
        reuse_until: Time,
    ) -> DispatchStep {
        let Members { epoch, arrivals, count: nodes, regrouping_until } = self.roster.members();
        let (standing, now) = (self.presence.standing(), self.host.clock.now());
        let mut state = self.state.lock();
        let regrouping = now < regrouping_until;
        let limit = self.limits.max_concurrency;

        if standing == Standing::Detached {
            return self.detached_step(state, nodes, now);
        }

        let blocked = standing != Standing::Attached || now < not_before;
        if blocked || regrouping {
            state.begin_stall(now, self.presence.liveness());
            if state.stall.is_some_and(|(_, counts_from)| now > counts_from) {
                self.expire(&mut state, now);
            }
        }
        if blocked {
            return DispatchStep::Rest(now + POLL);
        }
        let kept = reported
            .filter(|report| report.arrivals == arrivals && !regrouping && now < reuse_until);
        if let Some(spare @ 1..) = kept.map(|report| report.held.saturating_sub(state.running)) {
            if state.line.is_empty() {
                return DispatchStep::Rest(reuse_until);
            }
            let permits = self.grant(&mut state, spare);
            drop(state);
            hand_over(permits);
            return DispatchStep::Again;
        }
        let wanted =
            if regrouping { 0 } else { state.line.len().min(limit.saturating_sub(state.running)) };
        let settled = Report { arrivals, held: state.running, waiting: false };
        if wanted > 0 || reported != Some(settled) {
            state.booked = state.running + wanted;
            let request = PermitRequest {
                origin: self.name.clone(),
                node: self.node,
                epoch,
                serial: self.requests.fetch_add(1, Relaxed) + 1,
                held: state.running as u32,
                wanted: wanted as u32,
                limit: limit as u32,
                per_second: self.limits.max_per_second,
            };
            state.begin_stall(now + STALL, self.presence.liveness());
            return DispatchStep::Ask(request, arrivals);
        }
        if regrouping {
            return DispatchStep::Rest(regrouping_until.min(now + STALL));
        }
        state.end_stall(now);
        let expiry = self.expire(&mut state, now);
        state.dispatching = state.running > 0 || !state.line.is_empty();
        if state.dispatching {
            DispatchStep::Rest(expiry.min(self.presence.until()))
        } else {
            DispatchStep::Done
        }
    }

    /// Hands out this node's share of a fleet of `nodes`, without asking the store.
    fn detached_step(
        self: &Arc<Self>,
        mut state: MutexGuard<'_, BudgetState>,
        nodes: usize,
        now: Time,
    ) -> DispatchStep {
        let limit = self.limits.max_concurrency;
        state.end_stall(now);
        state.booked = 0;
        // A node that has never seen its fleet takes one permit.
        let nodes = if nodes == 0 { limit } else { nodes };
        let room = (limit / nodes).max(1).saturating_sub(state.running).min(state.line.len());
        let rate =
            self.limits.max_per_second.map(|most| Rate::smooth(f64::from(most) / nodes as f64));
        let granted =
            rate.map_or(room, |rate| rate.take(&mut state.due, now, room as u64) as usize);
        let next_due = rate.filter(|_| granted < room).map(|rate| rate.next(state.due));
        let permits = self.grant(&mut state, granted);
        let expiry = self.expire(&mut state, now);
        let idle = state.running == 0 && state.line.is_empty();
        state.dispatching = !idle;
        drop(state);
        hand_over(permits);
        if idle {
            DispatchStep::Done
        } else {
            DispatchStep::Rest(expiry.min(next_due.unwrap_or(Time::MAX)))
        }
    }

    /// Asks the store, and hands out what it grants. `None` if it gave no answer that counts.
    async fn ask(self: &Arc<Self>, request: &PermitRequest, arrivals: u64) -> Option<usize> {
        let reply = until(self.presence.detached(), self.store.permits(request)).await;
        // After a pause the grant may have lapsed with the node's presence, even if that is back by now.
        let holds = self.presence.is_attached() && self.roster.members().arrivals == arrivals;
        let granted = match reply.filter(|_| holds) {
            Some(Ok(Grant::Permits(granted))) => Some(granted as usize),
            Some(Err(error)) if !std::mem::replace(&mut self.state.lock().warned, true) => {
                tracing::warn!(origin = &*self.name, %error, "no permit can be had, so loads wait");
                None
            }
            _ => None,
        };
        let now = self.host.clock.now();
        let mut state = self.state.lock();
        state.booked = request.held as usize + granted.unwrap_or(0);
        let permits = self.grant(&mut state, granted.unwrap_or(0));
        if let Some(granted) = granted {
            state.warned = false;
            state.end_stall(now);
            // Those who came during the request are owed one of their own, if there is room.
            let no_room = state.running + state.line.len() > self.limits.max_concurrency;
            if no_room || granted < request.wanted as usize {
                self.expire(&mut state, now);
            }
        }
        drop(state);
        hand_over(permits);
        granted
    }

    fn grant(self: &Arc<Self>, state: &mut BudgetState, count: usize) -> Vec<(Waiter, Permit)> {
        let mut next = || {
            let urgent = state.line.iter().find(|(_, waiter)| waiter.priority.is_urgent());
            let place = *urgent.or(state.line.first_key_value())?.0;
            state.running += 1;
            Some((state.line.remove(&place)?, Permit(self.clone())))
        };
        std::iter::from_fn(&mut next).take(count).collect()
    }

    /// Turns away those who have waited too long, and returns when the next will have.
    fn expire(&self, state: &mut BudgetState, now: Time) -> Time {
        let time = state.queue_time(now);
        while let Some(first) = state.line.first_entry() {
            let deadline = first.key().0 + micros(self.limits.queue_wait);
            if deadline > time {
                return now + (deadline - time);
            }
            first.remove();
        }
        Time::MAX
    }
}

/// Outside the lock, which a permit that nobody takes needs when it is dropped.
fn hand_over(permits: Vec<(Waiter, Permit)>) {
    permits.into_iter().for_each(|(waiter, permit)| drop(waiter.granted.send(permit)));
}

impl BudgetState {
    /// A node that is cut off is detached within `liveness`. Any longer stall is of another kind.
    fn begin_stall(&mut self, from: Time, liveness: Duration) {
        self.stall.get_or_insert((from, from + micros(liveness)));
    }

    fn end_stall(&mut self, now: Time) {
        self.stalled = now - self.queue_time(now);
        self.stall = None;
    }
}
