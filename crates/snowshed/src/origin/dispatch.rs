//! Hands out an origin's permits on one node: those that the store grants while the node is attached,
//! and its last equal share while it is detached.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::MutexGuard;

use super::budget::{Booking, Budget, BudgetState};
use super::lines::Waiter;
use crate::base::{Rate, Time, micros, until};
use crate::fleet::{Members, Standing};
use crate::store::{Grant, LaneId, LaneRequest, PermitRequest};

/// How often to ask again when refused, in case the push was lost or the limit is a rate.
const POLL: u64 = 25_000;
/// For this long after a grant, permits that come back are used again without asking the store.
const REUSE: u64 = 5_000;
/// A store that takes longer than this to answer is stalled.
const STALL: u64 = 100_000;

/// What the store last heard from this node.
#[derive(PartialEq)]
struct Report {
    arrivals: u64,
    held: BTreeMap<LaneId, u32>,
    /// The permits that are kept for idle connections.
    idle: u32,
    waiting: bool,
}

/// The lanes that the store last gave more permits, and so may use theirs again until a time. Any other may
/// hold more than it would be given now.
#[derive(Default)]
struct Reusable {
    lanes: Vec<LaneId>,
    until: Time,
}

impl Report {
    /// What the store knows once it has `granted` that many in the first lanes of a request.
    fn after(lanes: &[LaneRequest], granted: &[u32], kept: u32, arrivals: u64) -> Self {
        let outcomes = || lanes.iter().zip(granted.iter().chain(std::iter::repeat(&0)));
        let held = outcomes().map(|(asked, more)| (asked.lane, asked.held + more));
        let held: BTreeMap<_, _> = held.filter(|(_, count)| *count > 0).collect();
        let waiting = outcomes().any(|(asked, more)| *more < asked.wanted);
        Self { arrivals, idle: kept.saturating_sub(held.values().sum()), held, waiting }
    }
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
        let (mut not_before, mut reusable) = (0, Reusable::default());
        loop {
            // Tasks that are ready to run join the line, or give their permits back, first.
            tokio::task::yield_now().await;
            let rest_until = match self.next_step(reported.as_ref(), not_before, &reusable) {
                DispatchStep::Done => return,
                DispatchStep::Again => continue,
                DispatchStep::Rest(time) => time,
                DispatchStep::Ask(request, arrivals) => {
                    let granted = self.ask(&request, arrivals).await;
                    reported = (granted.as_ref()).map(|granted| {
                        Report::after(&request.lanes, granted, request.kept, arrivals)
                    });
                    let now = self.host.clock.now();
                    // With a rate, the store counts every call.
                    let outcomes = request.lanes.iter().zip(granted.iter().flatten());
                    let lanes: Vec<_> =
                        outcomes.filter(|(_, count)| **count > 0).map(|(it, _)| it.lane).collect();
                    if !lanes.is_empty() && self.limits().max_per_second.is_none() {
                        reusable = Reusable { lanes, until: now + REUSE };
                    }
                    if reported.as_ref().is_some_and(|report| !report.waiting) {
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
        reported: Option<&Report>,
        not_before: Time,
        reusable: &Reusable,
    ) -> DispatchStep {
        let Members { epoch, arrivals, count: nodes, regrouping_until } = self.roster.members();
        let (standing, now) = (self.presence.standing(), self.host.clock.now());
        let mut state = self.state.lock();
        let regrouping = now < regrouping_until;
        let limit = self.limits().max_concurrency as u32;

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
        let recent = reported
            .filter(|report| report.arrivals == arrivals && !regrouping && now < reusable.until);
        if let Some(step) = recent.and_then(|report| self.reuse(&mut state, report, reusable)) {
            return step;
        }
        let (running, kept) = (state.lines.running(), state.seats.kept());
        let room = if regrouping { 0 } else { limit.saturating_sub(running) };
        let lanes = state.lines.requests(room);
        let current = Report::after(&lanes, &[], kept, arrivals);
        if std::mem::take(&mut state.may_be_recalled)
            || current.waiting
            || reported != Some(&current)
        {
            state.booked = running + room.min(lanes.iter().map(|lane| lane.wanted).sum());
            let request = PermitRequest {
                origin: self.name.clone(),
                node: self.node,
                epoch,
                serial: self.requests.fetch_add(1, Relaxed) + 1,
                lanes,
                kept,
                is_shared: state.caches.len() > 1,
                limit,
                per_second: self.limits().max_per_second,
            };
            state.begin_stall(now + STALL, self.presence.liveness());
            return DispatchStep::Ask(request, arrivals);
        }
        if regrouping {
            return DispatchStep::Rest(regrouping_until.min(now + STALL));
        }
        state.end_stall(now);
        let expiry = self.expire(&mut state, now);
        state.dispatching = !state.lines.is_idle();
        if state.dispatching {
            DispatchStep::Rest(expiry.min(self.presence.until()))
        } else {
            DispatchStep::Done
        }
    }

    /// Hands permits that have just come back to others of their lane. `None` if the store must be asked.
    fn reuse(
        self: &Arc<Self>,
        state: &mut MutexGuard<'_, BudgetState>,
        report: &Report,
        reusable: &Reusable,
    ) -> Option<DispatchStep> {
        let (mut permits, mut has_spare) = (Vec::new(), false);
        for (&lane, held) in report.held.iter().filter(|(lane, _)| reusable.lanes.contains(lane)) {
            let spare = held.saturating_sub(state.lines.running_in(lane));
            has_spare |= spare > 0;
            permits.extend(self.grant(state, lane, spare));
        }
        if !permits.is_empty() {
            MutexGuard::unlocked(state, || hand_over(permits));
            return Some(DispatchStep::Again);
        }
        (has_spare && state.lines.queued() == 0).then_some(DispatchStep::Rest(reusable.until))
    }

    /// Hands out this node's share of a fleet of `nodes`, without asking the store.
    fn detached_step(
        self: &Arc<Self>,
        mut state: MutexGuard<'_, BudgetState>,
        nodes: usize,
        now: Time,
    ) -> DispatchStep {
        let limit = self.limits().max_concurrency;
        state.end_stall(now);
        state.booked = 0;
        // A node that has never seen its fleet takes one permit.
        let nodes = if nodes == 0 { limit } else { nodes };
        let share = (limit / nodes).max(1) as u32;
        let rate =
            self.limits().max_per_second.map(|most| Rate::smooth(f64::from(most) / nodes as f64));
        let (mut permits, mut next_due) = (Vec::new(), None);
        let (mut unused, is_shared) =
            (share.saturating_sub(state.lines.running()), state.caches.len() > 1);
        for LaneRequest { lane, held, wanted } in state.lines.requests(unused) {
            let room = wanted.min(lane.room(held, unused, share, is_shared));
            let granted =
                rate.map_or(room, |rate| rate.take(&mut state.due, now, room.into()) as u32);
            next_due =
                next_due.or(rate.filter(|_| granted < room).map(|rate| rate.next(state.due)));
            permits.extend(self.grant(&mut state, lane, granted));
            unused -= granted;
        }
        let expiry = self.expire(&mut state, now);
        let (idle, surplus) = (state.lines.is_idle(), state.seats.kept().saturating_sub(share));
        state.dispatching = !idle;
        drop(state);
        self.recall(surplus);
        hand_over(permits);
        if idle {
            DispatchStep::Done
        } else {
            DispatchStep::Rest(expiry.min(next_due.unwrap_or(Time::MAX)))
        }
    }

    /// Asks the store, and hands out what it grants. `None` if it gave no answer that counts.
    async fn ask(self: &Arc<Self>, request: &PermitRequest, arrivals: u64) -> Option<Vec<u32>> {
        let reply = until(self.presence.detached(), self.store.permits(request)).await;
        // After a pause the grant may have lapsed with the node's presence, even if that is back by now.
        let holds = self.presence.is_attached() && self.roster.members().arrivals == arrivals;
        let grant = match reply.filter(|_| holds) {
            Some(Ok(Grant::Permits { granted, recalled })) => Some((granted, recalled)),
            Some(Err(error)) if !std::mem::replace(&mut self.state.lock().warned, true) => {
                tracing::warn!(origin = &*self.name, %error, "can't ask Redis for a turn at the origin, so loads wait");
                None
            }
            _ => None,
        };
        let now = self.host.clock.now();
        let mut state = self.state.lock();
        state.booked = request.lanes.iter().map(|lane| lane.held).sum();
        let (granted, recalled) = grant?;
        let (mut permits, mut is_short) = (Vec::new(), false);
        for (asked, &count) in request.lanes.iter().zip(&granted) {
            state.booked += count;
            is_short |= count < asked.wanted;
            permits.extend(self.grant(&mut state, asked.lane, count));
        }
        state.warned = false;
        state.end_stall(now);
        // Those who came during the request are owed one of their own, if there is room.
        let calls = state.lines.running() as usize + state.lines.queued();
        if is_short || calls > self.limits().max_concurrency {
            self.expire(&mut state, now);
        }
        drop(state);
        self.recall(recalled);
        hand_over(permits);
        Some(granted)
    }

    fn grant(
        self: &Arc<Self>,
        state: &mut BudgetState,
        lane: LaneId,
        count: u32,
    ) -> Vec<(Waiter, Booking)> {
        let permit = |waiter| (waiter, Booking { budget: self.clone(), lane, lent: None });
        state.lines.start(lane, count).into_iter().map(permit).collect()
    }

    /// Turns away those who have waited too long, and returns when the next will have.
    fn expire(&self, state: &mut BudgetState, now: Time) -> Time {
        let time = state.queue_time(now);
        let next = state.lines.expire(time, micros(self.limits().queue_wait));
        next.map_or(Time::MAX, |deadline| now + (deadline - time))
    }
}

/// Outside the lock, which a permit that nobody takes needs when it is dropped.
fn hand_over(permits: Vec<(Waiter, Booking)>) {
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
