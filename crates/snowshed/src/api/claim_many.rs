//! Claims of many keys, for a caller who loads them in batches.

use std::marker::PhantomData;
use std::sync::Arc;

use jiff::Timestamp;

use super::Cache;
use super::cache::typed;
use crate::base::{BoxError, Error, Key, Loaded, Value};
use crate::engine::{Answer, ClaimOfMany, JobOfMany, LoadScope, Unclaimed};

/// What [`Cache::claim_many`] gives. Call [`Claims::next`] until that is `None`, and then take the answers.
#[must_use]
pub struct Claims<V> {
    claim: ClaimOfMany,
    answers: Vec<Option<Result<Answer<V>, Error>>>,
}

/// The fleet-wide right to load up to 1,000 keys in one call, which holds one of the origin's permits.
/// Dropping it hands the right on.
#[must_use]
pub struct BatchGuard<V> {
    batch: JobOfMany,
    value: PhantomData<fn(V)>,
}

/// Records reads of caches for one load, from any task or thread. Its values end with all that was read.
#[derive(Clone)]
pub struct Recorder(Arc<LoadScope>);

impl<K: Key, V: Value> Cache<K, V> {
    /// [`Cache::claim`] for many keys, whose misses the caller loads together.
    pub fn claim_many(&self, keys: &[K]) -> Result<Claims<V>, Error> {
        self.check_has_no_loader()?;
        let in_memory = |key: &K| {
            self.hits.get(key.borrow()).map(|(value, source)| Ok(Answer { value, source }))
        };
        let answers: Vec<_> = keys.iter().map(in_memory).collect();
        let missed = (0..keys.len())
            .filter(|&index| answers[index].is_none())
            .map(|index| (index, self.hits.spelling.held_as(keys[index].borrow())));
        let claim = ClaimOfMany::new(self.running.parts.misses.clone(), missed.collect());
        Ok(Claims { claim, answers })
    }
}

impl<V: Value> Claims<V> {
    /// The next keys that this caller is to load, or `None` once all have their answers. Fill, fail or drop
    /// the last guard first. A key comes again if its guard was dropped, or if its batch had to be split.
    pub async fn next(&mut self) -> Option<BatchGuard<V>> {
        Some(BatchGuard { batch: self.claim.next_job().await?, value: PhantomData })
    }

    /// An outcome for each key, in order. One that has none yet is [`Error::NotCached`].
    pub fn into_answers(self) -> Vec<Result<Answer<V>, Error>> {
        let Self { claim, mut answers } = self;
        for (index, outcome) in claim.outcomes {
            answers[index] = Some(typed(outcome));
        }
        answers.into_iter().map(|answer| answer.unwrap_or(Err(Error::NotCached))).collect()
    }
}

impl<V: Value> BatchGuard<V> {
    /// The keys to load, by their places among those that were claimed. Of two that are equal, only the first.
    pub fn indexes(&self) -> impl Iterator<Item = usize> {
        self.batch.indexes.iter().copied().flatten()
    }

    /// Run the code that loads the values through this.
    pub fn recorder(&self) -> Recorder {
        Recorder(self.batch.job.scope.clone())
    }

    /// The start of the period being loaded; with no scheduled cutover, now.
    pub fn as_of(&self) -> Timestamp {
        self.batch.job.call.as_of()
    }

    /// Gives each key its outcome, in the order of [`BatchGuard::indexes`]. Any that are left over are handed on.
    pub fn fill(self, loaded: impl IntoIterator<Item = Loaded<V>>) {
        let (JobOfMany { job, indexes }, mut loaded) = (self.batch, loaded.into_iter());
        let outcome = |index: Option<usize>| {
            index.and_then(|_| loaded.next()).unwrap_or_else(|| Loaded::Failed(Unclaimed.into()))
        };
        job.finish(Ok(indexes.into_iter().map(outcome).collect()));
    }

    /// Fails the whole call, as an error from a [`Loader`](crate::Loader) does.
    pub fn fail(self, error: impl Into<BoxError>) {
        self.batch.job.finish::<V>(Err(error.into()));
    }
}

impl Recorder {
    /// Records what `work` reads. The load lends it its permit.
    pub fn run<F: Future>(&self, work: F) -> impl Future<Output = F::Output> + use<F> {
        self.0.clone().run(work)
    }
}
