//! Paces the looks that idle caches take at the store, so that their cost doesn't grow with their
//! number. The log tells a node of every change to pins and filters, and a flush starts a new epoch.
//! These looks find only what nobody announces, such as an eviction.

use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::sleep;

/// The least time between two looks by one task, and by any two tasks of a node.
const REST: Duration = Duration::from_secs(1);
const SPACING: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(crate) struct Patrol {
    /// Granted in order.
    line: Mutex<()>,
}

impl Patrol {
    /// Waits until it is this task's turn to look.
    pub(super) async fn turn(&self) {
        sleep(REST - SPACING).await;
        let _first = self.line.lock().await;
        sleep(SPACING).await;
    }
}
