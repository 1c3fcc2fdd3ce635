//! One budget for the buffers of all connections, so that many clients together cannot take more
//! memory than a few could.
//!
//! A connection reserves memory before it loads or keeps large values, and waits its turn if there is
//! none. Clients that have stopped reading or sending can't keep the others waiting: while the budget
//! is short, their connections are closed. A connection whose buffers are small never touches it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed, Ordering::SeqCst};
use std::time::Duration;

use tokio::sync::{Mutex, Notify};
use tokio::time::{sleep, timeout};

use crate::limits::{FREE_BUFFER_BYTES, MODEST_BUFFER_BYTES, SHARED_BUFFER_BYTES, STALL};

/// How much of the budget may be in use after a large reservation that did not wait its turn. What
/// lies above is always there for the first in line, whatever the others hold while they wait.
const CEILING_WITHOUT_WAITING: usize = SHARED_BUFFER_BYTES / 3 * 2;
/// The same for one that did wait. What lies above is for modest connections.
const CEILING_AFTER_WAITING: usize = SHARED_BUFFER_BYTES / 12 * 11;

pub struct BufferBudget {
    used: AtomicUsize,
    /// Held by the first of the reservations that wait. It is granted in order.
    first_in_line: Mutex<()>,
    freed: Notify,
    max_wait: Duration,
}

/// The memory was not free in time.
pub struct NoMemory;

impl BufferBudget {
    pub fn new(max_wait: Duration) -> Arc<Self> {
        let (used, first_in_line, freed) = Default::default();
        Arc::new(Self { used, first_in_line, freed, max_wait })
    }

    pub fn used(&self) -> usize {
        self.used.load(SeqCst)
    }

    /// An empty account, for a new connection.
    pub fn account(self: &Arc<Self>) -> Account {
        Account { budget: self.clone(), held: Arc::default() }
    }
}

/// The reservations of one connection. Only that connection's task changes them.
#[derive(Clone)]
pub struct Account {
    budget: Arc<BufferBudget>,
    held: Arc<AtomicUsize>,
}

impl Account {
    pub fn reservation(&self) -> Reservation {
        Reservation { account: self.clone(), bytes: 0 }
    }

    pub fn draws_on_budget(&self) -> bool {
        self.held.load(Relaxed) > FREE_BUFFER_BYTES
    }

    /// Whether this connection holds memory that others are short of.
    pub fn is_in_the_way(&self) -> bool {
        self.draws_on_budget() && self.budget.used() > CEILING_WITHOUT_WAITING
    }

    /// Race this against a wait for the client. If it ends first, close the connection.
    pub async fn stalled_in_the_way(&self) {
        loop {
            sleep(STALL).await;
            if self.is_in_the_way() {
                return;
            }
        }
    }

    pub fn max_wait(&self) -> Duration {
        self.budget.max_wait
    }
}

/// The memory of one buffer, given back on drop. Shrinking it always succeeds.
pub struct Reservation {
    account: Account,
    bytes: usize,
}

impl Reservation {
    pub fn account(&self) -> &Account {
        &self.account
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Covers `bytes`, if there is room now.
    pub fn try_resize(&mut self, bytes: usize) -> Result<(), NoMemory> {
        self.resize_under(CEILING_WITHOUT_WAITING, bytes)
    }

    /// Covers `bytes` once there is room, in the order of asking.
    pub async fn resize(&mut self, bytes: usize) -> Result<(), NoMemory> {
        if self.try_resize(bytes).is_ok() {
            return Ok(());
        }
        let budget = self.account.budget.clone();
        // Any more might never fit, so a larger reservation overdraws the budget by the rest.
        let awaited = bytes.min(CEILING_AFTER_WAITING - CEILING_WITHOUT_WAITING);
        let wait = async {
            let _first = budget.first_in_line.lock().await;
            while self.resize_under(CEILING_AFTER_WAITING, awaited).is_err() {
                budget.freed.notified().await;
            }
        };
        timeout(budget.max_wait, wait).await.map_err(|_| NoMemory)?;
        self.record(bytes);
        Ok(())
    }

    /// Covers `bytes` whether or not there is room. It is for memory that is in use already.
    pub fn record(&mut self, bytes: usize) {
        let _ = self.resize_under(usize::MAX, bytes);
    }

    #[inline]
    fn resize_under(&mut self, ceiling: usize, bytes: usize) -> Result<(), NoMemory> {
        let Account { budget, held } = &self.account;
        let held_before = held.load(Relaxed);
        let held_after = held_before - self.bytes + bytes;
        let [before, after] =
            [held_before, held_after].map(|held| held.saturating_sub(FREE_BUFFER_BYTES));
        if after > before {
            let is_modest = held_after <= MODEST_BUFFER_BYTES;
            let ceiling = if is_modest { ceiling.max(SHARED_BUFFER_BYTES) } else { ceiling };
            let grow = |used: usize| Some(used + after - before).filter(|&used| used <= ceiling);
            budget.used.fetch_update(SeqCst, SeqCst, grow).map_err(|_| NoMemory)?;
        } else if after < before {
            budget.used.fetch_sub(before - after, SeqCst);
            budget.freed.notify_one();
        }
        held.store(held_after, Relaxed);
        self.bytes = bytes;
        Ok(())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.record(0);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    const MIB: usize = 1 << 20;

    fn holding(budget: &Arc<BufferBudget>, bytes: usize) -> Reservation {
        let mut reservation = budget.account().reservation();
        reservation.record(FREE_BUFFER_BYTES + bytes);
        reservation
    }

    #[test]
    fn large_buffers_run_out_first_then_modest_ones_and_small_ones_never() {
        let budget = BufferBudget::new(Duration::ZERO);
        let fits = |bytes| budget.account().reservation().try_resize(bytes).is_ok();
        let large = holding(&budget, CEILING_AFTER_WAITING);
        assert!(!fits(MODEST_BUFFER_BYTES + 1) && fits(MODEST_BUFFER_BYTES));
        let rest = holding(&budget, SHARED_BUFFER_BYTES - CEILING_AFTER_WAITING);
        assert!(!fits(FREE_BUFFER_BYTES + 1) && fits(FREE_BUFFER_BYTES));
        drop((large, rest));
        assert_eq!(budget.used(), 0);
    }

    #[tokio::test]
    async fn reservations_that_wait_are_granted_in_order() {
        let budget = BufferBudget::new(Duration::from_secs(60));
        let full = holding(&budget, CEILING_AFTER_WAITING - 10 * MIB);
        let [mut first, mut second] = [(); 2].map(|()| budget.account().reservation());
        let (mut first, mut second) =
            (Box::pin(first.resize(40 * MIB)), Box::pin(second.resize(2 * MIB)));
        assert!((&mut first).now_or_never().is_none() && (&mut second).now_or_never().is_none());
        drop(full);
        assert!(first.await.is_ok() && second.await.is_ok());
    }
}
