//! A load that waits for another load of the same origin lends it its permit. Otherwise such loads could
//! hold every permit, each waiting for one more.

use std::any::Any;
use std::sync::{Arc, Weak};

use tokio::sync::Semaphore;

use super::{Lane, Permit};

pub(crate) struct Loan {
    permit: Weak<dyn Any + Send + Sync>,
    /// One borrower has it at a time.
    turn: Arc<Semaphore>,
}

impl Loan {
    pub fn new(permit: Weak<dyn Any + Send + Sync>) -> Self {
        Self { permit, turn: Arc::new(Semaphore::new(1)) }
    }

    /// Whether the lender's call still has its permit.
    pub fn is_open(&self) -> bool {
        self.permit.strong_count() > 0
    }

    /// Waits for the permit, which is never if the lender has given it back.
    pub async fn borrow(&self, lane: &Lane) -> Permit {
        let turn = self.turn.clone().acquire_owned().await;
        match self.permit.upgrade() {
            Some(permit) => lane.borrowed_permit(Box::new((permit, turn))),
            None => {
                drop(turn);
                std::future::pending().await
            }
        }
    }
}
