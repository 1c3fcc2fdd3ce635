//! When all of a cache's values end at once, a sweep reloads the hot ones in batches. This is how the
//! sweep is asked for, and how misses wait for it to start, so that they join it and don't load alone.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::sleep;

use crate::base::{until, when};
use crate::local::StampId;

/// How long a miss waits for a sweep to start.
const PATIENCE: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(crate) struct SweepRequest {
    /// The stamp whose hot keys are to be reloaded, until the sweep takes it.
    ended: Mutex<Option<StampId>>,
    /// True from the request until the sweep's first flights have started.
    due: AtomicBool,
    changed: Notify,
}

impl SweepRequest {
    pub(super) fn ask(&self, ended: StampId) {
        let mut earliest = self.ended.lock();
        // A sweep also covers later stamps in the same table, and even and odd ones have a table each.
        if earliest.is_none_or(|earlier| earlier % 2 != ended % 2) {
            *earliest = Some(ended);
        }
        self.due.store(true, Ordering::Release);
        self.changed.notify_waiters();
    }

    pub(super) fn is_due(&self) -> bool {
        self.due.load(Ordering::Acquire)
    }

    pub(super) async fn wait_for_start(&self) {
        until(sleep(PATIENCE), when(&self.changed, || (!self.is_due()).then_some(()))).await;
    }

    /// Ends once there is a request to take.
    pub async fn asked(&self) {
        when(&self.changed, || *self.ended.lock()).await;
    }

    pub fn take(&self) -> Option<StampId> {
        self.ended.lock().take()
    }

    /// Lets the waiting misses go on, unless another sweep has been asked for meanwhile.
    pub fn mark_started(&self) {
        let ended = self.ended.lock();
        self.due.store(ended.is_some(), Ordering::Release);
        drop(ended);
        self.changed.notify_waiters();
    }
}
