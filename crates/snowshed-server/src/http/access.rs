//! Who may make a request.
//!
//! With callers, the token is the guard: a browser never adds one by itself. Without them, being on
//! this machine is, so a request that a web page made the browser send must be told apart.

use std::borrow::Cow;
use std::net::IpAddr;
use std::sync::Arc;

use hyper::header::{AUTHORIZATION, HOST, ORIGIN};
use hyper::http::request::Parts;
use hyper::{HeaderMap, StatusCode};
use percent_encoding::percent_decode_str;

use super::problem::Problem;
use crate::app::App;
use crate::callers::{Identity, Permission};
use crate::routes::Route;

/// Refuses requests from web pages, if there are no callers.
pub fn refuse_web_pages(app: &App, head: &Parts) -> Result<(), Problem> {
    if app.callers.anyone().is_none() {
        return Ok(());
    }
    let refuse = |detail| Err(Problem::forbidden(detail));
    let host = head.headers.get(HOST).map(|host| host.as_bytes());
    // A page whose own name has been pointed at this machine still sends that name.
    if !host.is_none_or(is_loopback) {
        return refuse("with no callers configured, Host must be localhost or a loopback address");
    }
    let is_foreign = head.headers.iter().any(|(name, value)| match name.as_str() {
        // Following a link to the status page is harmless: it can't be framed or read.
        "sec-fetch-site" => {
            !matches!(value.as_bytes(), b"same-origin" | b"none") && head.uri != "/"
        }
        _ if name == ORIGIN => {
            let authority = value.to_str().ok().and_then(|origin| origin.split_once("://"));
            authority.is_none_or(|(_, authority)| Some(authority.as_bytes()) != host)
        }
        _ => false,
    });
    match is_foreign {
        true => refuse("with no callers configured, requests from other web pages are refused"),
        false => Ok(()),
    }
}

fn is_loopback(host: &[u8]) -> bool {
    let Ok(host) = str::from_utf8(host) else { return false };
    let port = host.rsplit_once(':').filter(|(_, port)| port.bytes().all(|b| b.is_ascii_digit()));
    let name = port.map_or(host, |(name, _)| name);
    name == "127.0.0.1"
        || name.eq_ignore_ascii_case("localhost")
        || name.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

fn bearer_token(headers: &HeaderMap) -> Option<&[u8]> {
    let (scheme, token) =
        headers.get(AUTHORIZATION)?.as_bytes().split_at_checked("Bearer ".len())?;
    scheme.eq_ignore_ascii_case(b"Bearer ").then(|| token.trim_ascii())
}

/// Fetches the key that signed the request's token, if its issuer has just begun to use that.
pub async fn learn_key(app: &App, headers: &HeaderMap) {
    if let Some(token) = bearer_token(headers) {
        app.callers.learn_key_of(token).await;
    }
}

pub fn identify<'a>(app: &'a App, headers: &HeaderMap) -> Result<Cow<'a, Arc<Identity>>, Problem> {
    if let Some(anyone) = app.callers.anyone() {
        return Ok(Cow::Borrowed(anyone));
    }
    let token = bearer_token(headers)
        .ok_or_else(|| Problem::unauthorized("send `Authorization: Bearer TOKEN`"))?;
    app.callers.authenticate(None, token).map(Cow::Owned).map_err(Problem::unauthorized)
}

/// The cache that a path segment names, if the caller has `permission` on all of it.
pub fn route<'a>(
    app: &'a App,
    identity: &Identity,
    permission: Permission,
    segment: &str,
) -> Result<&'a Route, Problem> {
    let route = route_for_keys(app, identity, permission, segment)?;
    if !identity.may(permission, route.index()) {
        return Err(forbidden(identity, permission, route.name()));
    }
    Ok(route)
}

/// The same, if the caller has `permission` at least on its own keys. [`permit_keys`] must follow.
pub fn route_for_keys<'a>(
    app: &'a App,
    identity: &Identity,
    permission: Permission,
    segment: &str,
) -> Result<&'a Route, Problem> {
    let route = app.routes.named(&percent_decode(segment)).ok_or_else(unknown_cache)?;
    if !identity.may_on_own_keys(permission, route.index()) {
        return Err(forbidden(identity, permission, route.name()));
    }
    Ok(route)
}

pub fn permit_keys(
    identity: &Identity,
    permission: Permission,
    route: &Route,
    keys: &[impl AsRef<[u8]>],
) -> Result<(), Problem> {
    match keys.iter().all(|key| route.permits(identity, permission, key.as_ref())) {
        true => Ok(()),
        false => Err(forbidden(identity, permission, route.name())),
    }
}

/// The name in a path segment, if the caller may invalidate there. Only other nodes may have that cache.
pub fn cache_to_invalidate(
    app: &App,
    identity: &Identity,
    segment: &str,
) -> Result<String, Problem> {
    if !identity.may_on_every_cache(Permission::Invalidate) {
        route_for_keys(app, identity, Permission::Invalidate, segment)?;
    }
    String::from_utf8(percent_decode(segment).into()).map_err(|_| unknown_cache())
}

pub fn unknown_cache() -> Problem {
    Problem::new(StatusCode::NOT_FOUND, "unknown-cache", "no cache has this name")
}

pub fn forbidden(identity: &Identity, permission: Permission, cache: &str) -> Problem {
    Problem::forbidden(identity.refusal(permission, cache))
}

pub fn percent_decode(segment: &str) -> Cow<'_, [u8]> {
    percent_decode_str(segment).into()
}
