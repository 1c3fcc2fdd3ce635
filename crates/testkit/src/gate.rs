//! Gates hold loads after they have read their rows, so a test can force a race.

use tokio::sync::watch;

use crate::{PATIENCE, eventually};

/// Holds loads of a [`CountingOrigin`](crate::CountingOrigin) until it is released or dropped.
#[must_use = "dropping a gate releases it"]
pub struct Gate(watch::Sender<Passage>);

struct Passage {
    capacity: usize,
    arrivals: usize,
    released: bool,
}

/// The origin's side of a gate.
#[derive(Clone)]
pub(crate) struct Barrier(watch::Sender<Passage>);

impl Gate {
    /// A gate for the first `capacity` calls.
    pub(crate) fn new(capacity: usize) -> (Self, Barrier) {
        let passage = watch::Sender::new(Passage { capacity, arrivals: 0, released: false });
        (Self(passage.clone()), Barrier(passage))
    }

    /// How many calls have reached the gate, counting those since cancelled.
    pub fn arrivals(&self) -> usize {
        self.0.borrow().arrivals
    }

    /// Waits until a load is at the gate.
    pub async fn reached(&self) {
        self.reached_by(1).await;
    }

    /// Waits until `calls` calls have reached the gate.
    pub async fn reached_by(&self, calls: usize) {
        let mut passage = self.0.subscribe();
        let reached =
            tokio::time::timeout(PATIENCE, passage.wait_for(|passage| passage.arrivals >= calls))
                .await
                .is_ok();
        assert!(reached, "{} of {calls} loads reached the gate", self.arrivals());
    }

    /// [`reached`](Self::reached), for a test with no runtime.
    #[track_caller]
    pub fn blocking_reached(&self) {
        eventually("a load is at the gate", || self.arrivals() > 0);
    }

    /// Lets the held loads finish, and holds no more.
    pub fn release(&self) {
        self.0.send_modify(|passage| passage.released = true);
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        self.release();
    }
}

impl Barrier {
    /// Counts a call as arrived, if this gate holds it.
    pub fn catches(&self) -> bool {
        self.0.send_if_modified(|passage| {
            let caught = !passage.released && passage.arrivals < passage.capacity;
            passage.arrivals += usize::from(caught);
            caught
        })
    }

    pub async fn released(&self) {
        let _ = self.0.subscribe().wait_for(|passage| passage.released).await;
    }
}
