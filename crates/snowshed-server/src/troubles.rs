//! What is wrong with a node, in sentences that the status page and `snowshed status` both show.

use snowshed::{CacheStatus, FollowStatus, Status};

pub fn troubles(node: &Status) -> Vec<String> {
    let mut all = Vec::new();
    if !node.attached {
        all.push(
            "This node can't reach Redis. Its reads go to the origins, within their limits, \
             and its invalidations fail."
                .into(),
        );
    }
    if let count @ 1.. = node.pending_invalidations {
        all.push(format!(
            "Invalidations that failed and are being retried: {count}. \
             Until then other nodes may serve the old values."
        ));
    }
    all.extend(node.origins.iter().filter(|origin| origin.breaker_open).map(|origin| {
        format!("Loads from {} keep failing, so they are paused. Misses get an error.", origin.name)
    }));
    all.extend(node.caches.iter().flat_map(of_cache));
    all.extend(node.following.iter().filter(|it| it.behind).map(of_following));
    all
}

fn of_cache(cache: &CacheStatus) -> impl Iterator<Item = String> {
    let name = &cache.name;
    let load = (cache.load_error.as_ref())
        .map(|error| format!("A load of {name} failed in the last minute: {error}"));
    let poll = cache.changes.as_ref().and_then(|changes| changes.error.as_ref()).map(|error| {
        format!("The poll for changes to {name} fails, so changed rows stay stale: {error}")
    });
    let scan = (cache.filter.as_ref().and_then(|filter| filter.error.as_ref()))
        .map(|error| format!("The filter of {name} could not be rebuilt: {error}"));
    [load, poll, scan].into_iter().flatten()
}

fn of_following(FollowStatus { origin, error, .. }: &FollowStatus) -> String {
    let end = error.as_ref().map_or(".".into(), |error| format!(": {error}"));
    format!(
        "Changes to {origin} are not arriving in time, so its values are kept only for max_lag{end}"
    )
}
