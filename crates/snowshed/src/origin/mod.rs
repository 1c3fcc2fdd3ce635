//! An origin's budget. Every call to an origin goes through [`Permit::call`], and attached nodes
//! together hold no more permits than `max_concurrency`.

mod breaker;
mod budget;
mod dispatch;
mod identity;
mod lane;
mod lines;
mod loan;
mod seats;
mod turns;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

pub(crate) use self::breaker::{Breaker, CallKind};
pub use self::budget::OriginStatus;
pub(crate) use self::budget::{Budget, Permit};
pub(crate) use self::identity::{IdentityQuestion, OriginIdentity};
pub(crate) use self::lane::Lane;
pub(crate) use self::lines::Priority;
pub(crate) use self::loan::Loan;
pub(crate) use self::turns::Turns;
use crate::base::Registry;
use crate::fleet::{Fleet, PermitHolder};

#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub max_concurrency: usize,
    pub max_per_second: Option<u32>,
    pub timeout: Duration,
    pub queue_wait: Duration,
}

/// The budgets of all of a node's origins.
#[derive(Default)]
pub(crate) struct Budgets {
    by_name: Registry<Budget>,
    /// Numbers requests for permits. The store remembers it for longer than a budget may live.
    requests: Arc<AtomicU64>,
}

impl Budgets {
    /// The budget of this name. If the node has none yet, it gets these settings.
    pub fn get_or_add(
        &self,
        fleet: &Fleet,
        name: &str,
        limits: Limits,
        identity: Arc<OriginIdentity>,
    ) -> Arc<Budget> {
        let make =
            || Arc::new(Budget::new(fleet, self.requests.clone(), name.into(), limits, identity));
        self.by_name.get_or_add(name, make)
    }

    pub fn contains(&self, budget: &Arc<Budget>) -> bool {
        self.by_name.named(&budget.name).iter().any(|own| Arc::ptr_eq(own, budget))
    }

    pub fn all(&self) -> Vec<Arc<Budget>> {
        self.by_name.all()
    }
}

impl PermitHolder for Budgets {
    fn held(&self) -> Vec<(Arc<str>, u32)> {
        self.all().iter().map(|budget| (budget.name.clone(), budget.held())).collect()
    }

    fn arrived(&self) {
        self.all().iter().for_each(Budget::start_dispatch);
    }

    fn permits_changed(&self) {
        self.all().iter().for_each(Budget::heed_push);
    }
}
