//! The seats that an origin's connections have in its budget. The budget limits the connections to
//! each server, so a primary and its replicas share seats: there are as many as the fullest pool needs.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use snowshed::{Call, Seat};

use super::Pool;

#[derive(Default)]
pub(super) struct Seating(Mutex<Taken>);

#[derive(Default)]
struct Taken {
    seats: Vec<Seat>,
    /// Each pool, and how many of its connections are seated.
    pools: Vec<(Weak<Pool>, usize)>,
}

/// One connection's use of a seat.
pub(super) struct Seated {
    seating: Arc<Seating>,
    pool: usize,
}

impl Seating {
    /// Returns the pool's number.
    pub(super) fn add(&self, pool: Weak<Pool>) -> usize {
        let pools = &mut self.0.lock().pools;
        pools.push((pool, 0));
        pools.len() - 1
    }

    /// `None` for a call that has no budget.
    pub(super) fn seat(self: &Arc<Self>, pool: usize, call: &Call) -> Option<Seated> {
        let seating = Arc::downgrade(self);
        let seat = call.seat(move || seating.upgrade().iter().for_each(|it| it.free_a_seat()))?;
        let mut taken = self.0.lock();
        taken.pools[pool].1 += 1;
        if taken.pools[pool].1 > taken.seats.len() {
            taken.seats.push(seat);
        }
        Some(Seated { seating: self.clone(), pool })
    }

    fn free_a_seat(&self) {
        let taken = self.0.lock();
        let fullest = taken.pools.iter().filter(|(_, seated)| *seated == taken.seats.len());
        let fullest: Vec<_> = fullest.filter_map(|(pool, _)| pool.upgrade()).collect();
        drop(taken);
        fullest.iter().for_each(|pool| pool.close_idle(1));
    }
}

impl Drop for Seated {
    fn drop(&mut self) {
        let mut taken = self.seating.0.lock();
        taken.pools[self.pool].1 -= 1;
        let needed = taken.pools.iter().map(|(_, seated)| *seated).max().unwrap_or(0);
        let _dropped_unlocked = taken.seats.split_off(needed);
        drop(taken);
    }
}
