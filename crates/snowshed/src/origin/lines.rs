//! The calls that wait for an origin's permits on one node, in a line for each lane.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tokio::sync::oneshot;

use super::budget::Booking;
use crate::base::Time;
use crate::store::{LaneId, LaneRequest};

#[derive(Clone)]
pub(crate) enum Priority {
    Caller,
    /// After callers' loads, unless this count of callers who wait for such loads is above zero.
    Background(Arc<AtomicUsize>),
}

pub(super) struct Waiter {
    pub priority: Priority,
    pub granted: oneshot::Sender<Booking>,
}

impl Waiter {
    fn is_urgent(&self) -> bool {
        match &self.priority {
            Priority::Caller => true,
            Priority::Background(joined) => joined.load(Relaxed) > 0,
        }
    }
}

/// Times here are on the clock that `queue_wait` runs on.
#[derive(Default)]
pub(super) struct Lines {
    /// Only the lanes in which something runs or waits.
    by_lane: BTreeMap<LaneId, LaneLine>,
    arrivals: u64,
}

#[derive(Default)]
struct LaneLine {
    /// By when each began to wait, and then in order of arrival.
    waiting: BTreeMap<(Time, u64), Waiter>,
    running: u32,
    /// When one of its calls last ended.
    served: Time,
}

impl Lines {
    pub fn join(&mut self, lane: LaneId, since: Time, waiter: Waiter) {
        self.arrivals += 1;
        self.by_lane.entry(lane).or_default().waiting.insert((since, self.arrivals), waiter);
    }

    /// Takes up to `count` out of a lane's line, callers first. They then count as running.
    pub fn start(&mut self, lane: LaneId, count: u32) -> Vec<Waiter> {
        let Some(LaneLine { waiting, running, .. }) = self.by_lane.get_mut(&lane) else {
            return Vec::new();
        };
        let next = || {
            let urgent = waiting.iter().find(|(_, waiter)| waiter.is_urgent());
            let place = *urgent.or(waiting.first_key_value())?.0;
            *running += 1;
            waiting.remove(&place)
        };
        std::iter::from_fn(next).take(count as usize).collect()
    }

    pub fn finish(&mut self, lane: LaneId, time: Time) {
        let line = self.by_lane.get_mut(&lane).expect("a lane with a permit is listed");
        (line.running, line.served) = (line.running - 1, time);
        if line.running == 0 && line.waiting.is_empty() {
            self.by_lane.remove(&lane);
        }
    }

    pub fn running(&self) -> u32 {
        self.by_lane.values().map(|line| line.running).sum()
    }

    pub fn running_in(&self, lane: LaneId) -> u32 {
        self.by_lane.get(&lane).map_or(0, |line| line.running)
    }

    pub fn queued(&self) -> usize {
        self.by_lane.values().map(|line| line.waiting.len()).sum()
    }

    pub fn is_idle(&self) -> bool {
        self.by_lane.is_empty()
    }

    /// What the lanes hold and want, if there is `room` for that many more. Lanes with a caller come
    /// first, then those that hold fewest, then those that have gone longest without their turn.
    pub fn requests(&self, room: u32) -> Vec<LaneRequest> {
        let mut lines: Vec<_> = self.by_lane.iter().collect();
        lines.sort_by_cached_key(|(_, line)| {
            let since = line.waiting.keys().next().map(|(since, _)| line.served.max(*since));
            (since.is_none(), !line.waiting.values().any(Waiter::is_urgent), line.running, since)
        });
        let request = |(place, (lane, line)): (usize, (&LaneId, &LaneLine))| {
            // Thousands of lanes may wait, and no more than `room` could get anything.
            let wanted =
                if place < room as usize { line.waiting.len().min(room as usize) } else { 0 };
            LaneRequest { lane: *lane, held: line.running, wanted: wanted as u32 }
        };
        lines.into_iter().enumerate().map(request).filter(|it| it.held + it.wanted > 0).collect()
    }

    /// Turns away those who have waited for `longest` at `time`, and returns when the next will
    /// have. Scans wait for as long as it takes, which spreads them out.
    pub fn expire(&mut self, time: Time, longest: u64) -> Option<Time> {
        let mut next = None;
        for (_, line) in self.by_lane.iter_mut().filter(|(lane, _)| **lane != LaneId::SCANS) {
            while let Some(first) = line.waiting.first_entry() {
                let deadline = first.key().0 + longest;
                if deadline > time {
                    next = Some(deadline.min(next.unwrap_or(Time::MAX)));
                    break;
                }
                first.remove();
            }
        }
        self.by_lane.retain(|_, line| line.running > 0 || !line.waiting.is_empty());
        next
    }
}
