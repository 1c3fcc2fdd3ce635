//! A change of prices that no contender is told of, and which price is right around it.

use std::sync::OnceLock;
use std::time::Duration;

use jiff::Timestamp;

use super::sandbox::{ID_STEP, Row, product};

/// One product in this many gets a new price.
pub const REPRICED_ONE_IN: u64 = 5;
pub const PRICE_RISE: u64 = 100;

pub struct Repricing {
    /// When the `UPDATE` was sent, and when it returned.
    pub sent: OnceLock<Timestamp>,
    pub committed: OnceLock<Timestamp>,
    /// How long after that any contender may still give the old price.
    pub grace: Duration,
}

impl Repricing {
    pub fn new(grace: Duration) -> Self {
        Self { sent: OnceLock::new(), committed: OnceLock::new(), grace }
    }

    /// If this is an old price, how long after the commit the read began.
    pub fn staleness(&self, id: u64, row: Option<Row>, started: Timestamp) -> Duration {
        let is_old = is_repriced(id) && row == product(id);
        let since_commit =
            self.committed.get().filter(|_| is_old).map(|at| at.duration_until(started));
        since_commit.and_then(|time| time.try_into().ok()).unwrap_or_default()
    }

    pub fn allows(&self, id: u64, row: Option<Row>, started: Timestamp, ended: Timestamp) -> bool {
        if row == product(id) {
            return self.staleness(id, row, started) <= self.grace;
        }
        let new = product(id).map(|old| Row { amount: old.amount + PRICE_RISE, ..old });
        is_repriced(id) && row == new && self.sent.get().is_some_and(|sent| ended >= *sent)
    }
}

fn is_repriced(id: u64) -> bool {
    id.is_multiple_of(REPRICED_ONE_IN * ID_STEP)
}

#[cfg(test)]
#[test]
fn an_old_price_is_wrong_only_once_the_grace_has_passed_and_a_new_one_only_before_the_write() {
    let second = |second| Timestamp::from_second(second).unwrap();
    let repricing = Repricing::new(Duration::from_secs(2));
    repricing.sent.set(second(10)).unwrap();
    repricing.committed.set(second(11)).unwrap();
    let allows = |id, rise, at| {
        let row = product(id).map(|old| Row { amount: old.amount + rise, ..old });
        repricing.allows(id, row, second(at), second(at))
    };
    assert!(allows(5000, 0, 9) && allows(5000, 0, 13) && !allows(5000, 0, 14));
    assert!(!allows(5000, PRICE_RISE, 9) && allows(5000, PRICE_RISE, 10));
    assert!(allows(4000, 0, 14) && !allows(4000, PRICE_RISE, 14));
}
