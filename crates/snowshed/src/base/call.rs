//! What a loader is given for one call to its origin.

use std::any::Any;
use std::sync::{Arc, Weak};
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use super::Room;

/// One call to the origin. It holds a permit from the origin's budget until its last clone is
/// dropped, so work that outlives the call's future, such as cancelling a query, keeps a clone.
#[derive(Clone)]
pub struct Call {
    as_of: Timestamp,
    deadline: Option<Instant>,
    budget: Option<Arc<dyn GivesSeats>>,
    room: Option<Arc<Room>>,
    permit: Arc<dyn Any + Send + Sync>,
}

/// An open connection's place in its origin's budget, from [`Call::seat`]. Drop it with the connection.
pub struct Seat {
    pub(crate) _place: Box<dyn Any + Send + Sync>,
}

pub(crate) type CloseIdle = Arc<dyn Fn() + Send + Sync>;

pub(crate) trait GivesSeats: Send + Sync {
    fn seat(self: Arc<Self>, close_idle: CloseIdle) -> Seat;
}

impl Call {
    /// A call that holds `permit`. Caches make their own; this is for running a loader by itself.
    pub fn new(as_of: Timestamp, permit: impl Any + Send + Sync) -> Self {
        Self { as_of, deadline: None, budget: None, room: None, permit: Arc::new(permit) }
    }

    pub(crate) fn within(self, budget: Arc<dyn GivesSeats>, timeout: Duration) -> Self {
        Self { deadline: Instant::now().checked_add(timeout), budget: Some(budget), ..self }
    }

    pub(crate) fn with_room(self, room: Option<Arc<Room>>) -> Self {
        Self { room, ..self }
    }

    /// The permit, for as long as any clone of this call lives.
    pub(crate) fn permit(&self) -> Weak<dyn Any + Send + Sync> {
        Arc::downgrade(&self.permit)
    }

    /// The start of the period being loaded; with no scheduled cutover, now.
    pub fn as_of(&self) -> Timestamp {
        self.as_of
    }

    /// The time until the call's future is dropped. Give it to an origin that can stop work itself.
    /// `None` for a call that no cache made.
    pub fn time_left(&self) -> Option<Duration> {
        self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()))
    }

    /// Reserves memory for one more row of this size. A loader that reads rows one by one calls this
    /// for each, and fails as soon as it does. The keys are then loaded again in smaller batches, and
    /// their callers see no error. It never fails in a call for one key.
    pub fn reserve(&self, bytes: usize) -> Result<(), NoRoom> {
        if self.room.as_ref().is_none_or(|room| room.add_row(bytes)) { Ok(()) } else { Err(NoRoom) }
    }

    /// Counts a pooled connection against the origin's `max_concurrency` for as long as the seat lives,
    /// also while it is idle. Each node has one seat beyond that.
    ///
    /// When another node needs the room, `close_idle` must close any one idle connection and drop its
    /// seat, without waiting. `None` for a call that no cache made.
    pub fn seat(&self, close_idle: impl Fn() + Send + Sync + 'static) -> Option<Seat> {
        self.budget.clone().map(|budget| budget.seat(Arc::new(close_idle)))
    }
}

/// The error of [`Call::reserve`].
#[derive(Debug, thiserror::Error)]
#[error("the batch's rows don't fit in the node's memory for loads")]
#[non_exhaustive]
pub struct NoRoom;
