//! Caches whose callers load their own values.

use std::marker::PhantomData;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::timeout;

use super::Cache;
use super::cache::typed;
use super::get::Got;
use crate::base::{BoxError, Error, Key, Loaded, Value};
use crate::engine::{Allowance, Answer, ClaimEnd, ClaimInFlight, Job, Source};

/// What [`Cache::claim`] gives.
pub enum ValueOrGuard<V> {
    /// The key was cached, or another caller has loaded it.
    Value(Answer<V>),
    /// This caller is to load it.
    Guard(LoadGuard<V>),
}

/// The fleet-wide right to load one key, while other claims wait. Dropping it hands the right on. It
/// holds one of the origin's permits for as long as it lives, also past the origin's `timeout`.
#[must_use]
pub struct LoadGuard<V> {
    job: Job,
    claim: Box<ClaimInFlight>,
    value: PhantomData<fn(V)>,
}

impl<K: Key, V: Value> Cache<K, V> {
    /// The value of a cache [without a loader](crate::CacheBuilder::build_without_loader). Of all the callers
    /// in the fleet who miss the key, one runs its `load`, in its own task; if that is dropped, another does.
    /// So does one caller when the value is late in its life.
    pub async fn get_with<E: Into<BoxError>>(
        &self,
        key: &K::Ref,
        load: impl Future<Output = Result<Option<V>, E>>,
    ) -> Got<V> {
        let guard = match self.claim(key, None).await? {
            ValueOrGuard::Value(answer) => return Ok(answer.value),
            ValueOrGuard::Guard(guard) => guard,
        };
        let load = async { load.await.map(Loaded::from).map_err(Into::into) };
        let loaded = timeout(guard.time_left(), guard.run(load)).await;
        let LoadGuard { job, claim, .. } = guard;
        // After the timeout the job is kept until its flight has ended, so that this counts as a failure.
        let _unfinished = match loaded {
            Ok(loaded) => {
                job.finish(loaded.map(|loaded| vec![loaded]));
                None
            }
            Err(_) => Some(job),
        };
        Ok(typed(claim.end().await.0)?.value)
    }

    /// [`Cache::get_with`] in two steps: gives the value, or the right to load it. With an allowance, a miss
    /// spends from it.
    pub async fn claim(
        &self,
        key: &K::Ref,
        allowance: Option<&Allowance>,
    ) -> Result<ValueOrGuard<V>, Error> {
        self.check_has_no_loader()?;
        if let Some((value, source)) = self.hits.get(key) {
            return Ok(ValueOrGuard::Value(Answer { value, source }));
        }
        let key = self.hits.spelling.held_as(key);
        Ok(match Box::pin(self.running.parts.misses.claim(&key, allowance)).await {
            ClaimEnd::Answered(outcome) => ValueOrGuard::Value(typed(outcome)?),
            ClaimEnd::Job(job, claim) => {
                ValueOrGuard::Guard(LoadGuard { job, claim, value: PhantomData })
            }
        })
    }

    pub(super) fn check_has_no_loader(&self) -> Result<(), Error> {
        let refusal =
            || Error::invalid(format_args!("the cache {} loads its own values", self.name()));
        (!self.running.parts.misses.has_loader).then_some(()).ok_or_else(refusal)
    }
}

impl<V: Value> LoadGuard<V> {
    /// Runs the code that loads the value. The value then ends with all that this code reads from caches.
    pub fn run<F: Future>(&self, load: F) -> impl Future<Output = F::Output> + use<F, V> {
        self.job.scope.clone().run(load)
    }

    /// Gives the key its value or absence, at once. The future says whether it was stored: it is not if the key
    /// was invalidated or purged meanwhile, the origin's `timeout` has passed, or the node is detached.
    pub fn fill(self, loaded: Loaded<V>) -> impl Future<Output = bool> + Send + use<V> {
        self.finish(Ok(loaded))
    }

    /// Fails the claims that wait, at once. The future says whether the right to load was still held.
    pub fn fail<E: Into<BoxError>>(
        self,
        error: E,
    ) -> impl Future<Output = bool> + Send + use<V, E> {
        self.finish(Err(error.into()))
    }

    /// The time until the origin's `timeout`, when the claims that wait fail.
    pub fn time_left(&self) -> Duration {
        self.job.call.time_left().unwrap_or(Duration::MAX)
    }

    /// The start of the period being loaded; with no scheduled cutover, now.
    pub fn as_of(&self) -> Timestamp {
        self.job.call.as_of()
    }

    fn finish(
        self,
        loaded: Result<Loaded<V>, BoxError>,
    ) -> impl Future<Output = bool> + Send + use<V> {
        let is_failure = matches!(loaded, Err(_) | Ok(Loaded::Failed(_)));
        let (lease_was_held, claim) =
            (self.job.finish(loaded.map(|loaded| vec![loaded])), self.claim);
        async move {
            let Some(lease_was_held) = lease_was_held else { return false };
            let (outcome, was_current) = claim.end().await;
            let is_own = matches!(outcome, Ok((_, Source::Origin)));
            was_current && (is_own || is_failure) && lease_was_held.await.unwrap_or(true)
        }
    }
}
