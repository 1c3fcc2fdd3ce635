//! Waiting for a condition, with a bound that only a broken test reaches.

use std::time::{Duration, Instant};

/// How long any wait lasts before the test fails.
pub const PATIENCE: Duration = Duration::from_secs(60);
const INTERVAL: Duration = Duration::from_millis(10);

/// Blocks until `condition` holds, and panics naming `what` after [`PATIENCE`].
#[track_caller]
pub fn eventually(what: &str, condition: impl FnMut() -> bool) {
    assert!(comes_true(condition), "gave up after {PATIENCE:?} waiting until {what}");
}

/// [`eventually`] on tokio's clock, paused or not: `eventually_async("it is loaded", async || ..).await`.
pub async fn eventually_async(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let start = tokio::time::Instant::now();
    while !condition().await {
        assert!(start.elapsed() < PATIENCE, "gave up after {PATIENCE:?} waiting until {what}");
        tokio::time::sleep(INTERVAL).await;
    }
}

pub(crate) fn comes_true(mut condition: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !condition() {
        if start.elapsed() > PATIENCE {
            return false;
        }
        std::thread::sleep(INTERVAL);
    }
    true
}
