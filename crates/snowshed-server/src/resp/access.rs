//! Which cache a key names, and whether the caller may use it. A command with a forbidden key does
//! nothing at all, and so does any but `DEL` with a cache that this node lacks.

use super::command::shortened;
use super::parser::Args;
use super::session::Session;
use crate::callers::{Identity, Permission};
use crate::load_tokens::Load;
use crate::routes::Route;

pub fn unknown_cache(key: &[u8]) -> String {
    let hint = "a key is CACHE:KEY, and `snowshed status` lists the caches";
    format!("ERR unknown cache for the key '{}': {hint}", shortened(key))
}

/// The cache and the key in `CACHE:KEY`.
#[inline]
pub fn route<'a, 'k>(
    session: &Session<'a>,
    permission: Permission,
    key: &'k [u8],
) -> Result<(&'a Route, &'k [u8]), String> {
    let (route, key) = session.app.routes.split(key).ok_or_else(|| unknown_cache(key))?;
    permit_key(session, permission, route, key)?;
    Ok((route, key))
}

/// The cache and the key of each argument, once all of them are known to be permitted.
pub fn route_all<'a, 'k>(
    session: &Session<'a>,
    permission: Permission,
    keys: Args<'k>,
) -> Result<impl Iterator<Item = (&'a Route, &'k [u8])> + use<'a, 'k>, String> {
    check_all(session, permission, keys.clone())?;
    let routes = &session.app.routes;
    Ok(keys.filter_map(|key| routes.split(key)))
}

pub fn check_all(
    session: &Session<'_>,
    permission: Permission,
    keys: Args<'_>,
) -> Result<(), String> {
    let (mut last, is_bound) = (None::<&Route>, session.identity()?.is_bound());
    for key in keys {
        if is_bound || last.is_none_or(|last| last.own_key(key).is_none()) {
            last = Some(route(session, permission, key)?.0);
        }
    }
    Ok(())
}

/// For a command on a whole cache.
pub fn permit(session: &Session<'_>, permission: Permission, route: &Route) -> Result<(), String> {
    let identity = session.identity()?;
    identity
        .may(permission, route.index())
        .then_some(())
        .ok_or_else(|| refusal(identity, permission, route))
}

#[inline]
pub fn permit_key(
    session: &Session<'_>,
    permission: Permission,
    route: &Route,
    key: &[u8],
) -> Result<(), String> {
    let identity = session.identity()?;
    route
        .permits(identity, permission, key)
        .then_some(())
        .ok_or_else(|| refusal(identity, permission, route))
}

/// A load goes on through a reload, also one that changes or removes its cache.
pub fn permit_fill(session: &Session<'_>, Load { route, key, .. }: &Load) -> Result<(), String> {
    let (identity, now) = (session.identity()?, session.app.routes.named(route.name().as_bytes()));
    let may_fill = now.is_none_or(|now| identity.may_on_own_keys(Permission::Fill, now.index()));
    (may_fill && route.is_key_of(identity, key))
        .then_some(())
        .ok_or_else(|| refusal(identity, Permission::Fill, route))
}

fn refusal(identity: &Identity, permission: Permission, route: &Route) -> String {
    format!("NOPERM {}", identity.refusal(permission, route.name()))
}

pub fn permit_somewhere(session: &Session<'_>, permission: Permission) -> Result<(), String> {
    session.identity()?.check_somewhere(permission).map_err(|refusal| format!("NOPERM {refusal}"))
}

/// A claim may give a value or the duty to fill, and one that can't be filled would only keep others waiting.
pub fn permit_claim(session: &Session<'_>, route: &Route, key: &[u8]) -> Result<(), String> {
    if !route.is_loaded_by_clients() {
        let cache = route.name();
        return Err(format!("ERR cache '{cache}' is not on a client:// origin: read it with GET"));
    }
    permit_key(session, Permission::Fill, route, key)
}
