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
use crate::base::{BadKey, BoxError, Call, Loaded, Loader, when};

/// The claim that started a flight.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ClaimKind {
    OneKey,
    /// Flights with the same number may share a job, since one caller can load them all.
    ManyKeys(u64),
}

/// A job, on offer to the claimers of all its flights until one takes it or all have gone.
type Offer = Arc<Mutex<Option<Job>>>;

/// One flight's claimers.
pub(super) struct Handoff {
    pub started_by: ClaimKind,
    state: Mutex<HandoffState>,
    offered: Notify,
}

#[derive(Default)]
struct HandoffState {
    claimers: usize,
    offer: Option<Offer>,
    /// The claimer who loaded wants to know whether the shared tier took the outcome.
    listener: Option<oneshot::Sender<bool>>,
}

/// The right to load some keys. If it is dropped, their flights end, and the other claimers start new ones.
pub(crate) struct Job {
    pub call: Call,
    pub scope: Arc<LoadScope>,
    outcome: oneshot::Sender<Box<dyn Any + Send>>,
}

/// What a claimer hands in: an outcome for each of the job's flights.
type JobOutcome<V> = Result<Vec<Loaded<V>>, BoxError>;

impl Job {
    /// Unless the flight has timed out, this returns what will say whether its first lease was still held.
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
    pub fn new(started_by: ClaimKind) -> Self {
        Self { started_by, state: Mutex::default(), offered: Notify::new() }
    }

    pub fn take_listener(&self) -> Option<oneshot::Sender<bool>> {
        self.state.lock().listener.take()
    }

    fn offer(&self, offer: &Offer) {
        let mut state = self.state.lock();
        if state.claimers > 0 {
            state.offer = Some(offer.clone());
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
        let take = || {
            let offer = self.handoff().state.lock().offer.take()?;
            offer.lock().take()
        };
        when(&self.handoff().offered, take).await
    }
}

impl Drop for Claimer {
    fn drop(&mut self) {
        let mut state = self.handoff().state.lock();
        state.claimers -= 1;
        let unwanted = if state.claimers == 0 { state.offer.take() } else { None };
        drop(state);
        drop(unwanted);
    }
}

/// Stands in for the loader of a cache that has none.
pub(crate) struct ByClaimers<V>(pub PhantomData<fn() -> V>);

/// The failure of a key whose job nobody finished. Nothing is held against the key or the origin.
#[derive(Debug, thiserror::Error)]
#[error("no caller that claimed the key filled it")]
pub(crate) struct Unclaimed;

impl<K: Sync, V: Send + 'static> Loader<K, V> for ByClaimers<V> {
    async fn load(&self, keys: &[K], call: &Call) -> Result<Vec<Loaded<V>>, BoxError> {
        let scope = LoadScope::current().ok_or(Unclaimed)?;
        let (outcome, finished) = oneshot::channel();
        let job = Job { call: call.clone(), scope: scope.clone(), outcome };
        let offer = Arc::new(Mutex::new(Some(job)));
        for flight in &scope.flights {
            flight.handoff.as_ref().ok_or(Unclaimed)?.offer(&offer);
        }
        drop(offer);
        let Ok(outcome) = finished.await else {
            return Ok(keys.iter().map(|_| Loaded::Failed(Unclaimed.into())).collect());
        };
        let outcome: JobOutcome<V> = *outcome.downcast().expect("a cache has one value type");
        // A job always has all of its flights, so it can't be halved to find a bad key.
        outcome.map_err(|error| match error.downcast::<BadKey>() {
            Ok(bad) if keys.len() > 1 => bad.0,
            Ok(bad) => bad,
            Err(error) => error,
        })
    }

    fn batch_size(&self) -> usize {
        1
    }
}
