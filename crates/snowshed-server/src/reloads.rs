//! Requests for a reload, and how they ended. One runs at a time, for all who asked before it began.

use std::sync::atomic::{AtomicBool, AtomicU64};

use serde::Serialize;
use tokio::sync::{mpsc, oneshot};

/// Later requests wait for room.
pub const QUEUED_RELOADS: usize = 64;

/// The caches that a reload touched, by name.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Reloaded {
    /// Those that are new.
    pub added: Vec<String>,
    /// Those that were built again, since their table or their origin's connection changed.
    pub changed: Vec<String>,
    /// Those that have ended.
    pub removed: Vec<String>,
}

/// Why a reload changed nothing.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct ReloadError(pub(crate) String);

pub type ReloadRequest = oneshot::Sender<Result<Reloaded, ReloadError>>;

pub struct Reloads {
    requests: mpsc::Sender<ReloadRequest>,
    pub succeeded: AtomicU64,
    pub failed: AtomicU64,
    pub last_has_failed: AtomicBool,
}

impl Reloads {
    pub fn new() -> (Self, mpsc::Receiver<ReloadRequest>) {
        let (requests, receiver) = mpsc::channel(QUEUED_RELOADS);
        let (succeeded, failed, last_has_failed) = Default::default();
        (Self { requests, succeeded, failed, last_has_failed }, receiver)
    }

    /// Has the file read again. Every request that starts after this has returned gets the new config.
    pub async fn run(&self) -> Result<Reloaded, ReloadError> {
        let (request, outcome) = oneshot::channel();
        // A request that is not taken is dropped, which ends the wait for it.
        let _ = self.requests.send(request).await;
        outcome.await.unwrap_or_else(|_| Err(ReloadError("the node is stopping".into())))
    }
}
