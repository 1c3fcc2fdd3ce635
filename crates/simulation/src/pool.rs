//! Each node's pool of connections to the origin. Idle ones stay open until the budget recalls them.

use std::sync::Arc;

use parking_lot::Mutex;
use snowshed::{Call, Seat};

/// The number of connections of each node, and the most that the fleet has had beyond one for each.
#[derive(Default)]
pub struct Census {
    open: Mutex<Vec<usize>>,
    peak: Mutex<usize>,
}

impl Census {
    pub fn peak(&self) -> usize {
        *self.peak.lock()
    }
}

pub struct Pool {
    census: Arc<Census>,
    node: usize,
    idle: Mutex<Vec<Open>>,
}

/// Dropping it closes it.
pub struct Open {
    census: Arc<Census>,
    node: usize,
    _seat: Option<Seat>,
}

impl Pool {
    pub fn new(census: Arc<Census>, node: usize) -> Arc<Self> {
        census.open.lock().resize(node + 1, 0);
        Arc::new(Self { census, node, idle: Mutex::default() })
    }

    pub fn take(self: &Arc<Self>, call: &Call) -> Open {
        if let Some(idle) = self.idle.lock().pop() {
            return idle;
        }
        let (mut open, mut peak) = (self.census.open.lock(), self.census.peak.lock());
        open[self.node] += 1;
        *peak = open.iter().map(|count| count.saturating_sub(1)).sum::<usize>().max(*peak);
        let pool = Arc::downgrade(self);
        let seat = call.seat(move || drop(pool.upgrade().and_then(|pool| pool.idle.lock().pop())));
        Open { census: self.census.clone(), node: self.node, _seat: seat }
    }

    pub fn put_back(&self, connection: Open) {
        self.idle.lock().push(connection);
    }

    pub fn close_idle(&self) {
        self.idle.lock().clear();
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        self.census.open.lock()[self.node] -= 1;
    }
}
