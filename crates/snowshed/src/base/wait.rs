//! Waiting for a condition, a deadline or the end of a node, in an order that never depends on chance.

use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::sync::{Notify, SetOnce};

/// Runs `work` until `stop` is done, which gives `None`.
pub(crate) fn until<S: Future, W: Future>(stop: S, work: W) -> Until<S, W> {
    Until { stop, work }
}

pin_project_lite::pin_project! {
    /// Half the size of an `async fn`, which would hold each future twice.
    pub(crate) struct Until<S, W> {
        #[pin]
        stop: S,
        #[pin]
        work: W,
    }
}

impl<S: Future, W: Future> Future for Until<S, W> {
    type Output = Option<W::Output>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        match this.work.poll(context) {
            Poll::Ready(output) => Poll::Ready(Some(output)),
            Poll::Pending => this.stop.poll(context).map(|_| None),
        }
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

/// A flag that is set once, and can be waited for.
#[derive(Default)]
pub(crate) struct Latch(SetOnce<()>);

impl Latch {
    pub fn set(&self) {
        let _ = self.0.set(());
    }

    pub fn is_set(&self) -> bool {
        self.0.initialized()
    }

    pub fn wait(&self) -> impl Future {
        self.0.wait()
    }
}
