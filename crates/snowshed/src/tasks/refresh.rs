//! Reloads the keys that are hit late in their life, so that a hot key never expires.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::CacheParts;
use super::background::{Background, RETRY_AFTER};

/// The longest that a refresh waits for others to share its query.
const MAX_GATHER: Duration = Duration::from_millis(100);

pub(super) fn keep_refreshing(
    parts: &CacheParts,
    background: Arc<Background>,
) -> impl Future + use<> {
    let (host, queue) = (parts.fleet.host.clone(), parts.refreshes.clone());
    let (loader, contents, expiry) =
        (parts.loader.clone(), parts.contents.clone(), parts.expiry.clone());
    async move {
        loop {
            // Nobody waits for a refresh, so a little of its window is spent on filling the batch.
            if queue.wait().await < loader.batch_size() {
                let window = expiry.refresh_window(false).min(expiry.refresh_window(true));
                sleep(Duration::from_micros(window / 8).min(MAX_GATHER)).await;
            }
            let turn = background.turn().await;
            let keys = queue.take(loader.batch_size());
            let (background, contents) = (background.clone(), contents.clone());
            host.spawn(async move {
                for flight in background.start(keys.iter().cloned(), None).flights {
                    flight.outcome.wait().await;
                }
                drop(turn);
                // An entry that was not replaced may ask again.
                sleep(RETRY_AFTER).await;
                let stamp_id = contents.stamp_id();
                keys.iter().for_each(|(key, _)| contents.local.refresh_failed(key, stamp_id));
            });
        }
    }
}
