//! Budgets of misses, so that one caller who floods the cache can't use up the origin's budget.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::base::{Clock, Rate, Time};

/// Subjects that missed within the last second. Any beyond this many share one allowance.
const MAX_SUBJECTS: usize = 200_000;
const PRUNE_EVERY: u64 = 250_000;

/// Gives each subject (a user, a token, an address) its own rate of misses, in bounded memory.
/// Local hits and refused keys cost nothing.
#[derive(Clone)]
pub struct MissBudget(Arc<MissRates>);

struct MissRates {
    rate: Rate,
    clock: Clock,
    hasher: RandomState,
    subjects: Mutex<Subjects>,
}

#[derive(Default)]
struct Subjects {
    due: HashMap<u64, Time, foldhash::fast::RandomState>,
    overflow: Time,
    pruned: Time,
}

impl MissBudget {
    /// Lets each subject miss this many keys a second (at least one), all at once if it likes.
    pub fn per_second(misses: u32) -> Self {
        let misses = misses.max(1);
        Self(Arc::new(MissRates {
            rate: Rate::new(misses.into(), misses.into()),
            clock: Clock::tokio(),
            hasher: RandomState::new(),
            subjects: Mutex::default(),
        }))
    }

    /// One subject's share, to pass to [`Cache::get_each`](crate::Cache::get_each).
    pub fn of(&self, subject: impl AsRef<[u8]>) -> Allowance {
        Allowance { budget: self.clone(), subject: self.0.hasher.hash_one(subject.as_ref()) }
    }
}

/// One subject's share of a [`MissBudget`].
#[derive(Clone)]
pub struct Allowance {
    budget: MissBudget,
    subject: u64,
}

impl Allowance {
    /// Spends one miss, if there is one left.
    pub(crate) fn spend(&self) -> bool {
        let budget = &*self.budget.0;
        let now = budget.clock.now();
        let subjects = &mut *budget.subjects.lock();
        if now >= subjects.pruned + PRUNE_EVERY {
            subjects.due.retain(|_, due| *due > now);
            subjects.pruned = now;
        }
        let fits = subjects.due.len() < MAX_SUBJECTS || subjects.due.contains_key(&self.subject);
        let due = if fits {
            subjects.due.entry(self.subject).or_default()
        } else {
            &mut subjects.overflow
        };
        budget.rate.take(due, now, 1) == 1
    }
}
