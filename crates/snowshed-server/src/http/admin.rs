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
use crate::callers::Permission;
use crate::limits::{ARGUMENTS, BODY_BYTES};
use crate::routes::Route;

enum Operation {
    Cutover,
    Rebuild,
    OnKeys(Action),
}

pub async fn delete(route: &Route, key: &[u8]) -> Result<Response, Problem> {
    let key = route.canonical(key).ok_or_else(Problem::breaks_key_rules)?;
    Action::Invalidate.apply(route, &[key]).await?;
    Ok(done())
}

/// Serves `/admin/` followed by `path`.
pub async fn post(
    app: &App,
    account: &Account,
    head: &Parts,
    path: &str,
    body: Incoming,
) -> Result<Response, Problem> {
    let (cache, operation) = path.split_once('/').ok_or_else(Problem::no_such_path)?;
    let (permission, operation) = match operation {
        "cutover" => (Permission::Admin, Operation::Cutover),
        "rebuild" => (Permission::Admin, Operation::Rebuild),
        "warm" => (Permission::Admin, Operation::OnKeys(Action::Warm)),
        "pin" => (Permission::Admin, Operation::OnKeys(Action::Pin)),
        "unpin" => (Permission::Admin, Operation::OnKeys(Action::Unpin)),
        "remove" => (Permission::Admin, Operation::OnKeys(Action::Remove)),
        "invalidate" => (Permission::Invalidate, Operation::OnKeys(Action::Invalidate)),
        _ => return Err(Problem::no_such_path()),
    };
    if head.method != Method::POST {
        return Err(Problem::method("POST"));
    }
    let identity = access::identify(app, &head.headers)?;
    let route = access::route(app, &identity, permission, cache)?;
    match operation {
        Operation::Cutover => route.cutover(&identity).await?,
        Operation::Rebuild => route.cache().rebuild().await?,
        Operation::OnKeys(action) => return on_keys(app, account, route, action, body).await,
    }
    Ok(done())
}

async fn on_keys(
    app: &App,
    account: &Account,
    route: &Route,
    action: Action,
    body: Incoming,
) -> Result<Response, Problem> {
    let mut reservation = account.reservation();
    let late = |_| Problem::new(StatusCode::REQUEST_TIMEOUT, "timeout", "the body came too slowly");
    let body =
        timeout(app.client_timeout, receive(body, &mut reservation)).await.map_err(late)??;
    let given = parse_keys(&body).map_err(Problem::bad_request)?;
    let keys: Vec<_> = given.iter().filter_map(|key| route.canonical(key.as_bytes())).collect();
    action.apply(route, &keys).await?;
    let mut counts =
        serde_json::json!({ "keys": given.len(), "refused": given.len() - keys.len() });
    if route.is_keyless() {
        counts["keyless"] = true.into();
    }
    Ok(ok(JSON, counts.to_string()))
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
        f.write_str("a JSON array of keys")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self::Value, A::Error> {
        let mut keys = Vec::new();
        while let Some(item) = items.next_element::<&RawValue>()?.map(RawValue::get) {
            if keys.len() == ARGUMENTS {
                return Err(de::Error::custom(format_args!("more than {ARGUMENTS} keys")));
            }
            keys.push(match item.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-') {
                true => item.to_owned(),
                false => serde_json::from_str(item)
                    .map_err(|_| de::Error::custom("a key must be a string or an integer"))?,
            });
        }
        Ok(keys)
    }
}

fn done() -> Response {
    respond(StatusCode::NO_CONTENT, HeaderMap::new(), None)
}
