//! `DEL`, and the `SHED` commands, which change what the fleet holds.

use super::access;
use super::command::{shortened, wrong_arity};
use super::parser::Args;
use super::replies::{PendingReply, Replies};
use super::session::Session;
use crate::batch::{Action, Batch};
use crate::callers::{Identity, Permission};
use crate::invalidation::{Invalidation, NamedKey};

/// Leaves the keys to the batch of deletes, unless the caller is known to lack the permission for one.
pub fn del(session: &mut Session<'_>, keys: Args<'_>) -> Result<(), String> {
    session.identity()?;
    for (route, key) in keys.clone().filter_map(|key| session.app.routes.split(key)) {
        access::permit_key(session, Permission::Invalidate, route, key)?;
    }
    let first = session.deletes.len();
    session.deletes.extend(keys.map(|key| NamedKey::Joined(key.into())));
    session.replies.pending(PendingReply::Deleted(first..session.deletes.len()));
    Ok(())
}

/// Leaves the tags to the batch of deletes.
pub fn purge(session: &mut Session<'_>, tags: Args<'_>) -> Result<(), String> {
    crate::purge::permit(session.identity()?).map_err(|refusal| format!("NOPERM {refusal}"))?;
    let tags: Vec<_> = tags.map(<[u8]>::to_vec).collect();
    crate::purge::check(&tags).map_err(|error| format!("ERR {error}"))?;
    session.replies.pending(PendingReply::Purged(tags.len()));
    session.purges.extend(tags);
    Ok(())
}

/// The reply to one `DEL`: the number of its keys that any node could have held, or its first error.
pub fn reply(
    replies: &mut Replies,
    identity: &Identity,
    keys: &[NamedKey<'_>],
    outcomes: &[Invalidation],
) {
    for (key, outcome) in keys.iter().zip(outcomes) {
        match outcome {
            Invalidation::Done | Invalidation::BreaksKeyRules => {}
            Invalidation::UnknownCache => {
                return replies.error(access::unknown_cache(key.as_given()));
            }
            Invalidation::Forbidden(cache) => {
                return replies.error(format_args!(
                    "NOPERM {}",
                    identity.refusal(Permission::Invalidate, cache)
                ));
            }
            Invalidation::Failed(error) => return replies.failure(error),
        }
    }
    replies.integer(outcomes.iter().filter(|it| matches!(it, Invalidation::Done)).count());
}

pub async fn admin(
    session: &mut Session<'_>,
    action: Action,
    keys: Args<'_>,
) -> Result<(), String> {
    let (count, mut batch) = (keys.len(), Batch::default());
    let keys = access::route_all(session, Permission::Admin, keys)?;
    let keys: Vec<_> = keys.map(|(route, key)| batch.push(route, key.into())).collect();
    let outcomes = batch.apply(action, session.identity()?).await;
    match outcomes.of(&keys) {
        Ok(()) => session.replies.integer(count),
        Err(error) => session.replies.failure(&error),
    }
    Ok(())
}

pub async fn sync(session: &mut Session<'_>, mut args: Args<'_>) -> Result<(), String> {
    let (origin, None) = (args.next(), args.next()) else { return Err(wrong_arity("shed.sync")) };
    access::permit_somewhere(session, Permission::Invalidate)?;
    match session.app.sync(origin).await {
        Ok(()) => session.replies.status("OK"),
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
