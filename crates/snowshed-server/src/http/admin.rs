//! The requests that change something.

use std::fmt;

use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use hyper::http::request::Parts;
use hyper::{HeaderMap, Method, StatusCode};
use serde::de::{self, Deserializer, SeqAccess, Visitor};
use serde_json::value::RawValue;
use tokio::time::timeout;

use super::access;
use super::problem::Problem;
use super::response::{JSON, Response, ok, respond};
use crate::app::App;
use crate::batch::Action;
use crate::buffers::{Account, NoMemory, Reservation};
use crate::callers::{Identity, Permission};
use crate::invalidation::{Invalidation, NamedKey, invalidate};
use crate::limits::{ARGUMENTS, BODY_BYTES};
use crate::purge;
use crate::routes::Key;

enum Operation {
    Cutover,
    Rebuild,
    Invalidate,
    OnKeys(Action),
}

pub async fn delete(
    app: &App,
    identity: &Identity,
    cache: &str,
    key: &[u8],
) -> Result<Response, Problem> {
    match invalidate_in(app, identity, cache, [key]).await? {
        0 => Ok(done()),
        _ => Err(Problem::breaks_key_rules()),
    }
}

/// Invalidates keys of a cache that any node has. Returns how many of them no rule takes.
async fn invalidate_in<'k>(
    app: &App,
    identity: &Identity,
    cache: &'k str,
    keys: impl IntoIterator<Item = &'k [u8]>,
) -> Result<usize, Problem> {
    let keys: Vec<_> = keys.into_iter().map(|key| NamedKey::Split { cache, key }).collect();
    let mut refused = 0;
    for outcome in invalidate(app, identity, &keys).await {
        match outcome {
            Invalidation::Done => {}
            Invalidation::BreaksKeyRules => refused += 1,
            Invalidation::UnknownCache => return Err(access::unknown_cache()),
            Invalidation::Forbidden(cache) => {
                return Err(access::forbidden(identity, Permission::Invalidate, &cache));
            }
            Invalidation::Failed(error) => return Err(error.into()),
        }
    }
    Ok(refused)
}

/// Serves `/admin/` followed by `path`.
pub async fn post(
    app: &App,
    account: &Account,
    head: &Parts,
    path: &str,
    body: Incoming,
) -> Result<Response, Problem> {
    if path == "purge" {
        return purge_tags(app, account, head, body).await;
    }
    if path == "reload" {
        return reload(app, head).await;
    }
    if path == "sync" {
        return sync(app, head).await;
    }
    let (cache, operation) = path.split_once('/').ok_or_else(Problem::no_such_path)?;
    let operation = match operation {
        "inspect" => return super::inspect::get(app, head, cache).await,
        "cutover" => Operation::Cutover,
        "rebuild" => Operation::Rebuild,
        "invalidate" => Operation::Invalidate,
        "warm" => Operation::OnKeys(Action::Warm),
        "pin" => Operation::OnKeys(Action::Pin),
        "unpin" => Operation::OnKeys(Action::Unpin),
        "remove" => Operation::OnKeys(Action::Remove),
        _ => return Err(Problem::no_such_path()),
    };
    if head.method != Method::POST {
        return Err(Problem::method("POST"));
    }
    let identity = access::identify(app, &head.headers)?;
    let route = || access::route(app, &identity, Permission::Admin, cache);
    let mut reservation = account.reservation();
    match operation {
        Operation::Cutover => route()?.cutover(&identity).await?,
        Operation::Rebuild => route()?.cache().rebuild().await?,
        Operation::Invalidate => {
            let cache = access::cache_to_invalidate(app, &identity, cache)?;
            let keys = receive_keys(app, body, &mut reservation).await?;
            if keys.is_empty() && !app.shed.fleet_caches().has(&cache) {
                return Err(access::unknown_cache());
            }
            let refused =
                invalidate_in(app, &identity, &cache, keys.iter().map(Vec::as_slice)).await?;
            return Ok(counts(keys.len(), refused, app.shed.fleet_caches().is_keyless(&cache)));
        }
        Operation::OnKeys(action) => {
            let route = access::route_for_keys(app, &identity, Permission::Admin, cache)?;
            let keys = receive_keys(app, body, &mut reservation).await?;
            access::permit_keys(&identity, Permission::Admin, route, &keys)?;
            action.apply(route, &keys, &identity).await?;
            let refused = keys.iter().filter(|key| !route.takes(key)).count();
            return Ok(counts(keys.len(), refused, route.is_keyless()));
        }
    }
    Ok(done())
}

async fn purge_tags(
    app: &App,
    account: &Account,
    head: &Parts,
    body: Incoming,
) -> Result<Response, Problem> {
    if head.method != Method::POST {
        return Err(Problem::method("POST"));
    }
    let identity = access::identify(app, &head.headers)?;
    purge::permit(&identity).map_err(Problem::forbidden)?;
    let mut reservation = account.reservation();
    let tags = receive_keys(app, body, &mut reservation).await?;
    purge::check(&tags).map_err(Problem::bad_request)?;
    purge::purge(app, &identity, &tags).await?;
    let mut receipt = serde_json::json!({ "tags": tags.len() });
    if let Some(caches) = purge::only_in(app, &identity) {
        receipt["only_in"] = caches.into();
    }
    Ok(ok(JSON, receipt.to_string()))
}

async fn sync(app: &App, head: &Parts) -> Result<Response, Problem> {
    if head.method != Method::POST {
        return Err(Problem::method("POST"));
    }
    let identity = access::identify(app, &head.headers)?;
    identity.check_somewhere(Permission::Invalidate).map_err(Problem::forbidden)?;
    let origin = head.uri.query().filter(|query| !query.is_empty()).map(|query| {
        query
            .strip_prefix("origin=")
            .ok_or_else(|| Problem::bad_request("the only parameter is `origin`"))
    });
    app.sync(origin.transpose()?.map(access::percent_decode).as_deref()).await?;
    Ok(done())
}

async fn reload(app: &App, head: &Parts) -> Result<Response, Problem> {
    if head.method != Method::POST {
        return Err(Problem::method("POST"));
    }
    let identity = access::identify(app, &head.headers)?;
    if !identity.may_on_every_cache(Permission::Admin) {
        let name = identity.name();
        return Err(Problem::forbidden(format_args!(
            "caller '{name}' lacks the 'admin' permission on every cache"
        )));
    }
    let refused = |error| Problem::new(StatusCode::UNPROCESSABLE_ENTITY, "config", error);
    Ok(ok(JSON, serde_json::json!(app.reloads.run().await.map_err(refused)?).to_string()))
}

fn counts(keys: usize, refused: usize, is_keyless: bool) -> Response {
    let mut counts = serde_json::json!({ "keys": keys, "refused": refused });
    if is_keyless {
        counts["keyless"] = true.into();
    }
    ok(JSON, counts.to_string())
}

async fn receive_keys(
    app: &App,
    body: Incoming,
    reservation: &mut Reservation,
) -> Result<Vec<Key>, Problem> {
    let late = |_| Problem::new(StatusCode::REQUEST_TIMEOUT, "timeout", "the body came too slowly");
    let body = timeout(app.client_timeout, receive(body, reservation)).await.map_err(late)??;
    Ok(parse_keys(&body).map_err(Problem::bad_request)?.into_iter().map(Key::from).collect())
}

async fn receive(mut body: Incoming, reservation: &mut Reservation) -> Result<Vec<u8>, Problem> {
    let mut bytes = Vec::new();
    loop {
        if (bytes.len() as u64).saturating_add(body.size_hint().lower()) > BODY_BYTES as u64 {
            return Err(Problem::too_large(format!("the body is over {BODY_BYTES} bytes")));
        }
        reservation.try_resize(bytes.len())?;
        let frame = tokio::select! {
            frame = body.frame() => frame,
            () = reservation.account().stalled_in_the_way() => return Err(NoMemory.into()),
        };
        let Some(frame) = frame else { return Ok(bytes) };
        bytes.extend_from_slice(
            &frame.map_err(Problem::bad_request)?.into_data().unwrap_or_default(),
        );
    }
}

fn parse_keys(body: &[u8]) -> serde_json::Result<Vec<String>> {
    let mut json =
        serde_json::Deserializer::from_slice(body.strip_prefix(b"\xef\xbb\xbf").unwrap_or(body));
    let keys = json.deserialize_seq(KeysVisitor)?;
    json.end().map(|()| keys)
}

/// Stops at the limit instead of after it, and keeps every digit of an integer.
struct KeysVisitor;

impl<'de> Visitor<'de> for KeysVisitor {
    type Value = Vec<String>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON array of keys or tags")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self::Value, A::Error> {
        let mut keys = Vec::new();
        while let Some(item) = items.next_element::<&RawValue>()?.map(RawValue::get) {
            if keys.len() == ARGUMENTS {
                return Err(de::Error::custom(format_args!("more than {ARGUMENTS} keys or tags")));
            }
            keys.push(match item.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-') {
                true => item.to_owned(),
                false => serde_json::from_str(item).map_err(|_| {
                    de::Error::custom("a key or tag must be a string or an integer")
                })?,
            });
        }
        Ok(keys)
    }
}

fn done() -> Response {
    respond(StatusCode::NO_CONTENT, HeaderMap::new(), None)
}
