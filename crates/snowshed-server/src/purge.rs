//! Purges tags for a caller, in the caches that are open to it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use snowshed::{Error, MAX_TAGS, check_tags};

use crate::app::App;
use crate::callers::{Identity, Permission};
use crate::routes::Route;

pub type Tag = Vec<u8>;

/// Refuses a tag that no value can have. One purge may name more of them than one value.
pub fn check(tags: &[Tag]) -> Result<(), Error> {
    tags.chunks(MAX_TAGS).try_for_each(check_tags)
}

/// Says why, if the caller may not purge. A tag can be on any key, so one that is bound to some keys may not.
pub fn permit(identity: &Identity) -> Result<(), String> {
    identity.check_somewhere(Permission::Invalidate)?;
    match identity.is_bound() {
        true => {
            Err(format!("caller '{}' is bound to its own keys, so it can't purge", identity.name()))
        }
        false => Ok(()),
    }
}

/// The caches that a caller's purges are limited to. `None` if they reach every cache of the fleet.
pub fn only_in<'a>(app: &'a App, identity: &Identity) -> Option<Vec<&'a str>> {
    let may = |route: &&Arc<Route>| identity.may(Permission::Invalidate, route.index());
    let is_limited = !identity.may_on_every_cache(Permission::Invalidate);
    is_limited.then(|| app.routes.all().iter().filter(may).map(|route| route.name()).collect())
}

pub async fn purge(app: &App, identity: &Identity, tags: &[Tag]) -> Result<(), Error> {
    if tags.is_empty() {
        return Ok(());
    }
    let started = Instant::now();
    let outcome = match only_in(app, identity) {
        None => app.shed.purge(tags).await,
        Some(caches) => app.shed.purge_in(&caches, tags).await,
    };
    app.invalidations.waits.record(started.elapsed(), tags.len());
    outcome.inspect(|()| _ = app.invalidations.purged.fetch_add(tags.len() as u64, Relaxed))
}
