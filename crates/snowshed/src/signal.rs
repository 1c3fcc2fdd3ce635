//! Waiting for a condition, a deadline or the end of a node, in an order that never depends on chance.

use std::pin::pin;

use futures_util::future::{Either, select};
use tokio::sync::Notify;

/// Runs `work` until `stop` is done, which gives `None`.
pub(crate) async fn until<T>(stop: impl Future, work: impl Future<Output = T>) -> Option<T> {
    match select(pin!(work), pin!(stop)).await {
        Either::Left((output, _)) => Some(output),
        Either::Right(_) => None,
    }
}

/// Waits until `check` gives a value. Whoever changes what it reads then calls `notify_waiters`.
pub(crate) async fn when<T>(changed: &Notify, mut check: impl FnMut() -> Option<T>) -> T {
    loop {
        let change = changed.notified();
        if let Some(value) = check() {
            return value;
        }
        change.await;
    }
}

/// Runs `work`, on a thread for blocking work if it is `long`.
pub(crate) async fn compute<T: Send + 'static>(
    long: bool,
    work: impl FnOnce() -> T + Send + 'static,
) -> T {
    if !long {
        return work();
    }
    match tokio::task::spawn_blocking(work).await.map_err(|error| error.try_into_panic()) {
        Ok(output) => output,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down, and this task with it.
        Err(Err(_)) => std::future::pending().await,
    }
}
