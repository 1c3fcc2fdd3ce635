//! How a cache with no loader gets a key loaded by one of the callers who claim it. Its flights are like any
//! others, with a lease, a permit and a timeout. Only the call to the loader differs: that offers the job
//! to the flight's claimers, and waits for the one who takes it.

use std::any::Any;
use std::marker::PhantomData;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use super::flight::Flight;
use super::load_scope::LoadScope;
use crate::base::{BoxError, Call, Loaded, Loader, when};

/// One flight's claimers.
#[derive(Default)]
pub(super) struct Handoff {
    state: Mutex<HandoffState>,
    offered: Notify,
}

#[derive(Default)]
struct HandoffState {
    claimers: usize,
    job: Option<Job>,
    /// The claimer who loaded wants to know whether the shared tier took the outcome.
    listener: Option<oneshot::Sender<bool>>,
}

/// The right to load one key. If it is dropped, its flight ends, and the other claimers start another.
pub(crate) struct Job {
    pub call: Call,
    pub scope: Arc<LoadScope>,
    outcome: oneshot::Sender<Box<dyn Any + Send>>,
}

/// What a claimer hands in.
type JobOutcome<V> = Result<Loaded<V>, BoxError>;

impl Job {
    /// Unless the flight has timed out, this returns what will say whether its lease was still held.
    pub fn finish<V: Send + 'static>(
        self,
        outcome: JobOutcome<V>,
    ) -> Option<oneshot::Receiver<bool>> {
        let (listener, was_held) = oneshot::channel();
        self.scope.flights[0].handoff.as_ref()?.state.lock().listener = Some(listener);
        self.outcome.send(Box::new(outcome)).ok().map(|()| was_held)
    }
}

impl Handoff {
    pub fn take_listener(&self) -> Option<oneshot::Sender<bool>> {
        self.state.lock().listener.take()
    }

    fn offer(&self, job: Job) {
        let mut state = self.state.lock();
        if state.claimers > 0 {
            state.job = Some(job);
            drop(state);
            self.offered.notify_waiters();
        }
    }
}

/// One caller who would load a flight's key.
pub(super) struct Claimer(Arc<Flight>);

impl Claimer {
    /// `None` if the flight's cache has a loader, or the flight only reads.
    pub fn of(flight: &Arc<Flight>) -> Option<Self> {
        flight.handoff.as_ref()?.state.lock().claimers += 1;
        Some(Self(flight.clone()))
    }

    fn handoff(&self) -> &Handoff {
        self.0.handoff.as_ref().expect("only such a flight has claimers")
    }

    /// Ends only for the claimer who gets the job.
    pub async fn job(&self) -> Job {
        when(&self.handoff().offered, || self.handoff().state.lock().job.take()).await
    }
}

impl Drop for Claimer {
    fn drop(&mut self) {
        let mut state = self.handoff().state.lock();
        state.claimers -= 1;
        let unwanted = if state.claimers == 0 { state.job.take() } else { None };
        drop(state);
        drop(unwanted);
    }
}

/// Stands in for the loader of a cache that has none.
pub(crate) struct ByClaimers<V>(pub PhantomData<fn() -> V>);

/// The failure of a key whose job nobody finished. Nothing is held against the key or the origin.
#[derive(Debug, thiserror::Error)]
#[error("no caller that claimed the key filled it")]
pub(super) struct Unclaimed;

impl<K: Sync, V: Send + 'static> Loader<K, V> for ByClaimers<V> {
    async fn load(&self, _: &[K], call: &Call) -> Result<Vec<Loaded<V>>, BoxError> {
        let scope = LoadScope::current().ok_or(Unclaimed)?;
        let (flight, (outcome, finished)) = (scope.flights[0].clone(), oneshot::channel());
        flight.handoff.as_ref().ok_or(Unclaimed)?.offer(Job { call: call.clone(), scope, outcome });
        let Ok(outcome) = finished.await else { return Ok(vec![Loaded::Failed(Unclaimed.into())]) };
        let outcome: JobOutcome<V> = *outcome.downcast().expect("a cache has one value type");
        Ok(vec![outcome?])
    }

    fn batch_size(&self) -> usize {
        1
    }
}
