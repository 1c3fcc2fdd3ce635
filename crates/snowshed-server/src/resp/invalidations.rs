//! `DEL`, and the `SHED` commands, which change what the fleet holds.

use super::access;
use super::command::shortened;
use super::parser::Args;
use super::replies::PendingReply;
use super::session::Session;
use crate::batch::{Action, Batch, BatchIndex};
use crate::callers::Permission;
use crate::routes::Route;

pub fn del(session: &mut Session<'_>, keys: Args<'_>) -> Result<(), String> {
    let count = keys.len();
    let keys = access::route_all(session, Permission::Invalidate, keys)?;
    let keys = add_valid_keys(&mut session.deletes, keys);
    match keys.is_empty() {
        true => session.replies.integer(count),
        false => session.replies.pending(PendingReply::Deleted { count, keys }),
    }
    Ok(())
}

pub async fn admin(
    session: &mut Session<'_>,
    action: Action,
    keys: Args<'_>,
) -> Result<(), String> {
    let (count, mut batch) = (keys.len(), Batch::default());
    let keys = add_valid_keys(&mut batch, access::route_all(session, Permission::Admin, keys)?);
    match batch.apply(action).await.of(&keys) {
        Ok(()) => session.replies.integer(count),
        Err(error) => session.replies.failure(&error),
    }
    Ok(())
}

pub async fn cutover(session: &mut Session<'_>, cache: &[u8]) -> Result<(), String> {
    let route = session.app.routes.named(cache);
    let route = route.ok_or_else(|| format!("ERR unknown cache '{}'", shortened(cache)))?;
    access::permit(session, Permission::Admin, route)?;
    match route.cutover(session.identity()?).await {
        Ok(()) => session.replies.status("OK"),
        Err(error) => session.replies.failure(&error),
    }
    Ok(())
}

/// Adds the keys that keep their cache's rules. The others are never cached.
fn add_valid_keys<'a, 'k>(
    batch: &mut Batch<'a>,
    keys: impl Iterator<Item = (&'a Route, &'k [u8])>,
) -> Vec<BatchIndex> {
    keys.filter_map(|(route, key)| Some(batch.push(route, route.canonical(key)?))).collect()
}
