//! A limit on one kind of a cache's loads, as a part of `max_concurrency`. It follows when that changes.

use std::cmp::Ordering;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::Budget;

pub(crate) struct Turns {
    budget: Arc<Budget>,
    part_of: fn(usize) -> usize,
    semaphore: Arc<Semaphore>,
    /// The semaphore's permits, free or not.
    issued: Mutex<usize>,
}

impl Turns {
    pub fn new(budget: &Arc<Budget>, part_of: fn(usize) -> usize) -> Self {
        let count = part_of(budget.limits().max_concurrency);
        let semaphore = Arc::new(Semaphore::new(count));
        Self { budget: budget.clone(), part_of, semaphore, issued: count.into() }
    }

    pub fn count(&self) -> usize {
        (self.part_of)(self.budget.limits().max_concurrency)
    }

    /// Waits for a turn. They are granted in order.
    pub async fn take(&self) -> OwnedSemaphorePermit {
        loop {
            let turn = self.semaphore.clone().acquire_owned().await.expect("it is never closed");
            let (count, issued) = (self.count(), &mut *self.issued.lock());
            match count.cmp(issued) {
                Ordering::Less => {
                    turn.forget();
                    *issued -= 1;
                }
                Ordering::Equal => return turn,
                Ordering::Greater => {
                    self.semaphore.add_permits(count - *issued);
                    *issued = count;
                    return turn;
                }
            }
        }
    }
}
