//! One cache's way into its origin's budget.

use std::any::Any;
use std::sync::Arc;

use jiff::Timestamp;

use super::budget::Booking;
use super::{Budget, OriginIdentity, Permit, Priority};
use crate::base::{BoxError, Call, Error, Time};
use crate::store::LaneId;

/// While it lives, the origin's other caches leave room for it.
pub(crate) struct Lane {
    pub budget: Arc<Budget>,
    pub identity: Arc<OriginIdentity>,
    id: LaneId,
}

impl Lane {
    pub fn new(budget: &Arc<Budget>, identity: Arc<OriginIdentity>, cache: &str) -> Arc<Self> {
        let id = LaneId::of_cache(cache);
        *budget.state.lock().caches.entry(id).or_default() += 1;
        Arc::new(Self { budget: budget.clone(), identity, id })
    }

    /// Waits for a permit, as one who has waited `since` that queue time.
    pub async fn permit(&self, since: Time, priority: Priority) -> Result<Permit, Error> {
        self.budget.permit(self.id, &self.identity, since, priority).await
    }

    /// Waits, for as long as it takes, for a permit to scan.
    pub async fn scan_permit(&self) -> Result<Permit, Error> {
        let since = self.budget.queue_time();
        self.budget.permit(LaneId::SCANS, &self.identity, since, Priority::Caller).await
    }

    pub(super) fn borrowed_permit(&self, lent: Box<dyn Any + Send + Sync>) -> Permit {
        let booking = Booking { budget: self.budget.clone(), lane: self.id, lent: Some(lent) };
        Permit { booking, identity: self.identity.clone() }
    }

    /// Waits for a permit, then calls the origin.
    pub async fn call<T, F: Future<Output = Result<T, BoxError>>>(
        &self,
        as_of: Timestamp,
        call: impl FnOnce(Call) -> F,
    ) -> Result<T, Error> {
        self.permit(self.budget.queue_time(), Priority::Caller).await?.call(as_of, call).await
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        let caches = &mut self.budget.state.lock().caches;
        caches.entry(self.id).and_modify(|count| *count -= 1);
        caches.retain(|_, count| *count > 0);
    }
}
