//! Which cache a key names, and whether the caller may use it. A command with a forbidden key does
//! nothing at all, and so does any but `DEL` with a cache that this node lacks.

use super::command::shortened;
use super::parser::Args;
use super::session::Session;
use crate::callers::Permission;
use crate::routes::Route;

pub fn unknown_cache(key: &[u8]) -> String {
    format!("ERR unknown cache for the key '{}': a key is CACHE:KEY", shortened(key))
}

/// The cache and the key in `CACHE:KEY`.
#[inline]
pub fn route<'a, 'k>(
    session: &Session<'a>,
    permission: Permission,
    key: &'k [u8],
) -> Result<(&'a Route, &'k [u8]), String> {
    let (route, key) = session.app.routes.split(key).ok_or_else(|| unknown_cache(key))?;
    permit(session, permission, route)?;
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
    let mut last = None::<&Route>;
    for key in keys {
        if last.is_none_or(|last| last.own_key(key).is_none()) {
            last = Some(route(session, permission, key)?.0);
        }
    }
    Ok(())
}

#[inline]
pub fn permit(session: &Session<'_>, permission: Permission, route: &Route) -> Result<(), String> {
    let identity = session.identity()?;
    match identity.may(permission, route.index()) {
        true => Ok(()),
        false => Err(format!("NOPERM {}", identity.refusal(permission, route.name()))),
    }
}

pub fn permit_somewhere(session: &Session<'_>, permission: Permission) -> Result<(), String> {
    session.identity()?.check_somewhere(permission).map_err(|refusal| format!("NOPERM {refusal}"))
}

/// A claim may give a value or the duty to fill, and one that can't be filled would only keep others waiting.
pub fn permit_claim(session: &Session<'_>, route: &Route) -> Result<(), String> {
    if !route.is_loaded_by_clients() {
        let cache = route.name();
        return Err(format!("ERR cache '{cache}' is not on a client:// origin: read it with GET"));
    }
    permit(session, Permission::Fill, route)
}
