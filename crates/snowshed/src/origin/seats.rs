//! A node's open connections to an origin. All but one count as permits, in use or not, so the fleet
//! has at most `max_concurrency` connections and one for each node. Idle ones stay open until the
//! store says that another node waits for their permits.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use super::Budget;
use crate::base::{CloseIdle, GivesSeats, Seat};

#[derive(Default)]
pub(super) struct Seats {
    open: BTreeMap<u64, CloseIdle>,
    given: u64,
}

impl Seats {
    /// The permits that they need.
    pub fn kept(&self) -> u32 {
        self.open.len().saturating_sub(1) as u32
    }
}

struct TakenSeat(Weak<Budget>, u64);

impl GivesSeats for Budget {
    fn seat(self: Arc<Self>, close_idle: CloseIdle) -> Seat {
        let seats = &mut self.state.lock().seats;
        seats.given += 1;
        seats.open.insert(seats.given, close_idle);
        Seat { _place: Box::new(TakenSeat(Arc::downgrade(&self), seats.given)) }
    }
}

impl Drop for TakenSeat {
    fn drop(&mut self) {
        let Some(budget) = self.0.upgrade() else { return };
        let mut state = budget.state.lock();
        let frees_a_permit = state.seats.kept() > state.lines.running();
        let _dropped_unlocked = state.seats.open.remove(&self.1);
        drop(state);
        if frees_a_permit {
            budget.start_dispatch();
        }
    }
}

impl Budget {
    /// Asks for `count` idle connections to be closed.
    pub(super) fn recall(&self, count: u32) {
        let oldest: Vec<_> =
            self.state.lock().seats.open.values().take(count as usize).cloned().collect();
        oldest.iter().for_each(|close_idle| close_idle());
    }
}
