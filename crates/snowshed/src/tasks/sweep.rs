//! Reloads a cache's hot keys, in batches, whenever all that it held has ended at once.

use std::sync::Arc;

use super::CacheParts;
use super::background::Background;
use crate::base::until;
use crate::engine::Purpose;

pub(super) fn keep_sweeping(
    parts: &CacheParts,
    background: Arc<Background>,
) -> impl Future + use<> {
    let (presence, contents, periods) =
        (parts.fleet.presence.clone(), parts.contents.clone(), parts.periods.clone());
    async move {
        let request = &contents.sweep;
        loop {
            request.asked().await;
            contents.identified.wait().await;
            presence.attached().await;
            while periods.wait_until_open().await.is_err() {}
            let Some(ended) = request.take() else { continue };
            let mut hot = background.hot_keys(ended).await.into_iter();
            // Callers wait for the first wave, so it may use every permit. It starts before their
            // misses do, so that they join it.
            let first_wave = hot.by_ref().take(background.wave_size());
            background.start(first_wave.map(|key| (key, Purpose::Warm)), None);
            request.mark_started();
            until(request.asked(), background.load(hot, None, Purpose::Warm)).await;
        }
    }
}
