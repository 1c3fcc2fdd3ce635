//! The call to a loader in which the present code runs. A loader may read caches, and those reads find
//! it here. So its value takes on the tags and the ends of what it read, it lends its permit to the loads
//! that it waits for, and it is stopped if it would wait for itself.

use std::any::Any;
use std::sync::{Arc, OnceLock, Weak};

use jiff::Timestamp;
use parking_lot::Mutex;

use super::flight::Flight;
use crate::base::{Call, KeyBuf, TagNames, TagSet};
use crate::local::ValueTags;
use crate::origin::{Budget, Loan};

pub(crate) struct LoadScope {
    pub(super) flights: Vec<Arc<Flight>>,
    budget: Arc<Budget>,
    permit: Weak<dyn Any + Send + Sync>,
    loan: OnceLock<Arc<Loan>>,
    sources: Mutex<Sources>,
}

/// What a loader has read from caches.
#[derive(Default)]
pub(super) struct Sources {
    pub tags: TagSet,
    pub tag_names: TagNames,
    /// When the first of those values ends.
    end: Option<Timestamp>,
    /// The reads that have given no value: they failed, were given up, or are still under way.
    unusable: usize,
}

impl Sources {
    /// The instant from which a value that was built from these must not be served.
    pub fn end(&self) -> Option<Timestamp> {
        if self.unusable > 0 { Some(Timestamp::UNIX_EPOCH) } else { self.end }
    }
}

tokio::task_local! {
    static SCOPE: Option<Arc<LoadScope>>;
}

impl LoadScope {
    pub(super) fn new(flights: Vec<Arc<Flight>>, budget: Arc<Budget>, call: &Call) -> Arc<Self> {
        let (loan, sources) = Default::default();
        Arc::new(Self { flights, budget, permit: call.permit(), loan, sources })
    }

    #[inline(always)]
    pub fn is_entered() -> bool {
        SCOPE.try_with(|_| ()).is_ok()
    }

    pub fn current() -> Option<Arc<Self>> {
        SCOPE.try_with(Clone::clone).ok().flatten()
    }

    pub fn run<F: Future>(self: Arc<Self>, loader: F) -> impl Future<Output = F::Output> {
        SCOPE.scope(Some(self), loader)
    }

    /// Carries [`LoadScope::current`] over to a loader on another thread.
    pub fn run_blocking<T>(scope: Option<Arc<Self>>, loader: impl FnOnce() -> T) -> T {
        SCOPE.sync_scope(scope, loader)
    }

    /// Whether this load, or any load that waits for it, is loading `flight`.
    pub(super) fn includes(&self, flight: &Arc<Flight>) -> bool {
        self.flights.iter().any(|own| Arc::ptr_eq(own, flight))
            || self.parents().into_iter().any(|parent| parent.includes(flight))
    }

    /// The permit, for a load that draws on this budget, of this load or the nearest that waits for it.
    pub(super) fn loan_for(&self, budget: &Arc<Budget>) -> Option<Arc<Loan>> {
        if Arc::ptr_eq(budget, &self.budget) {
            return Some(
                self.loan.get_or_init(|| Arc::new(Loan::new(self.permit.clone()))).clone(),
            );
        }
        self.parents().into_iter().find_map(|parent| parent.loan_for(budget))
    }

    fn parents(&self) -> Vec<&Arc<Self>> {
        let mut parents: Vec<_> =
            self.flights.iter().filter_map(|own| own.parent.as_ref()).collect();
        parents.dedup_by(|one, other| Arc::ptr_eq(one, other));
        parents
    }

    /// Each of these reads keeps the value from being stored, until [`LoadScope::add_source`].
    pub(super) fn begin_reads(&self, count: usize) {
        self.sources.lock().unusable += count;
    }

    pub(super) fn add_source(
        &self,
        (cache, key): (&str, &KeyBuf),
        tags: Option<&ValueTags>,
        end: Timestamp,
    ) {
        let sources = &mut *self.sources.lock();
        sources.unusable = sources.unusable.saturating_sub(1);
        sources.end = Some(sources.end.map_or(end, |first| first.min(end)));
        key.bytes().with_slice(|key| sources.tag_names.add(&[cache.as_bytes(), b":", key]));
        tags.iter().for_each(|tags| sources.tag_names.add_all(&tags.names));
        sources.tags.add_key(cache, key);
        sources.tags.add(tags.map_or(&[], |tags| &tags.ids));
    }

    pub(super) fn take_sources(&self) -> Sources {
        let mut sources = std::mem::take(&mut *self.sources.lock());
        sources.tags.remove_repeats();
        sources
    }
}
