//! What can go wrong. An error is never an absence, and is never served as a value.

use std::fmt;
use std::sync::Arc;

/// Any error that a loader returns.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Why a call failed. All the callers of one flight get clones of one error.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The load failed or panicked.
    #[error("the origin failed: {message}")]
    Origin {
        /// The loader's error and its causes, as text.
        message: Arc<str>,
        /// The loader's own error, on the node that ran it.
        #[source]
        source: Option<Cause>,
    },
    /// The load passed the origin's `timeout`, or the caller waited for `max_wait`.
    #[error("the value did not arrive in time")]
    Timeout,
    /// The load could not start within `queue_wait`, or a bounded queue is full.
    #[error("too many loads are running or waiting; try again shortly")]
    Overloaded,
    /// A cutover has passed, and the origin does not have the new period's data yet.
    #[error("a scheduled cutover has passed, and the origin does not have the new data yet")]
    NotReady,
    /// The caller has used up its budget of misses.
    #[error("too many misses from this caller")]
    Throttled,
    /// The store did not confirm the call.
    #[error("the store failed: {0}")]
    Store(Arc<str>),
    /// A loader read a key that it is itself loading.
    #[error("a loader read its own key through the cache")]
    Cycle,
    /// The cache has no loader, and nobody has filled this key.
    #[error("the key is not cached, and its cache has no loader")]
    NotCached,
    /// A setting or an argument is wrong, or past its limit.
    #[error("{0}")]
    Invalid(Arc<str>),
    /// The node has been closed.
    #[error("the node is closed")]
    Closed,
}

impl Error {
    pub(crate) fn origin(error: impl Into<BoxError>) -> Self {
        let error: Arc<dyn std::error::Error + Send + Sync> = error.into().into();
        Self::Origin { message: with_causes(&*error).into(), source: Some(Cause(error)) }
    }

    pub(crate) fn store(error: impl fmt::Display) -> Self {
        Self::Store(error.to_string().into())
    }

    pub(crate) fn key_too_long() -> Self {
        Self::invalid(format_args!("the key is longer than {} bytes", super::MAX_KEY_BYTES))
    }

    pub(crate) fn invalid(message: impl fmt::Display) -> Self {
        Self::Invalid(message.to_string().into())
    }
}

/// A loader's own error, shared among callers. It dereferences to that error, for `downcast_ref`.
#[derive(Clone, Debug)]
pub struct Cause(Arc<dyn std::error::Error + Send + Sync>);

impl std::ops::Deref for Cause {
    type Target = dyn std::error::Error + Send + Sync;

    fn deref(&self) -> &Self::Target {
        &*self.0
    }
}

fn with_causes(error: &(dyn std::error::Error + 'static)) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| cause.source()) {
        let cause = cause.to_string();
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}
