//! Reads of one key, and of many.

use std::collections::HashSet;
use std::mem::take;
use std::sync::LazyLock;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hyper::header::{ETAG, HeaderName, HeaderValue, IF_NONE_MATCH};
use hyper::{HeaderMap, StatusCode};
use serde_json::json;
use snowshed::Source;

use super::access::{percent_decode, permit_keys};
use super::problem::{PROBLEM_JSON, Problem};
use super::response::{JSON, Response, ok, respond};
use crate::batch::Batch;
use crate::body::Body;
use crate::buffers::{Account, NoMemory, Reservation};
use crate::callers::{Identity, Permission};
use crate::limits::{BATCH_BYTES, BATCH_KEYS, MODEST_BUFFER_BYTES, SMALL_BODY_BYTES};
use crate::routes::Route;

const CACHE_STATUS: HeaderName = HeaderName::from_static("cache-status");
const OCTETS: HeaderValue = HeaderValue::from_static("application/octet-stream");

pub async fn one(
    route: &Route,
    identity: &Identity,
    account: &Account,
    key: &[u8],
    mut headers: HeaderMap,
) -> Result<Response, Problem> {
    permit_keys(identity, Permission::Read, route, &[key])?;
    let answer_if_room = |value: Option<&Body>, source| {
        let size = value.map_or(0, |body| body.plain().len());
        let has_room = size <= SMALL_BODY_BYTES || account.reservation().try_resize(size).is_ok();
        has_room.then(|| answer(route, value, source, take(&mut headers)))
    };
    // With a hit that there is no room for, the batch waits until there is.
    if let Some(response) = route.peek(key, answer_if_room).flatten() {
        return Ok(response);
    }
    let mut batch = Batch::default();
    let index = batch.push(route, key.into());
    let answers = Box::pin(batch.load(identity, account)).await;
    let loaded = answers.get(index)?;
    Ok(answer(route, loaded.value.as_deref(), loaded.source, headers))
}

/// The response to a request with these `headers`.
fn answer(route: &Route, value: Option<&Body>, source: Source, mut headers: HeaderMap) -> Response {
    // A flood of junk keys gets these, so they cost no more than a hit.
    static BROKEN: LazyLock<String> = LazyLock::new(|| Problem::breaks_key_rules().document());
    static ABSENT: LazyLock<String> = LazyLock::new(|| {
        Problem::new(StatusCode::NOT_FOUND, "absent", "the origin has no such row").document()
    });
    let problem = |document: &'static str| Some((PROBLEM_JSON, document.into()));

    let value = value.map(|body| (body, body.etag()));
    let is_current = value.is_some_and(|(_, etag)| has_etag(&headers, &etag));
    headers.clear();
    headers.insert(CACHE_STATUS, cache_status(source));
    let Some((body, etag)) = value else {
        return match source {
            Source::KeyRule => respond(StatusCode::BAD_REQUEST, headers, problem(&BROKEN)),
            _ => respond(StatusCode::NOT_FOUND, headers, problem(&ABSENT)),
        };
    };
    headers.insert(ETAG, HeaderValue::from_bytes(&etag).expect("an ETag is quoted hex digits"));
    if is_current {
        return respond(StatusCode::NOT_MODIFIED, headers, None);
    }
    // Never the origin's own type: a browser must not run what an origin sent.
    let content_type = if route.is_json(body) { JSON } else { OCTETS };
    respond(StatusCode::OK, headers, Some((content_type, body.to_bytes())))
}

fn has_etag(headers: &HeaderMap, etag: &[u8]) -> bool {
    (headers.get_all(IF_NONE_MATCH).iter())
        .flat_map(|list| list.as_bytes().split(|&byte| byte == b','))
        .map(<[u8]>::trim_ascii)
        .any(|given| given == b"*" || given.strip_prefix(b"W/").unwrap_or(given) == etag)
}

fn cache_status(source: Source) -> HeaderValue {
    HeaderValue::from_static(match source {
        Source::Local => "snowshed; hit",
        Source::KeyRule => "snowshed; detail=key-rule",
        Source::Filter => "snowshed; hit; detail=filter",
        Source::Shared => "snowshed; hit; detail=shared",
        Source::Stale => "snowshed; hit; detail=stale",
        Source::Origin => "snowshed; fwd=miss",
        Source::Merged => "snowshed; fwd=miss; collapsed",
    })
}

pub async fn many(
    route: &Route,
    identity: &Identity,
    account: &Account,
    query: Option<&str>,
) -> Result<Response, Problem> {
    let mut object = JsonObject { json: vec![b'{'], reservation: account.reservation() };
    let keys = keys_in(query.unwrap_or_default())?;
    permit_keys(identity, Permission::Read, route, &keys)?;
    let mut keys = keys.into_iter().peekable();
    while keys.peek().is_some() {
        // Large replies that waited halfway would each hold what the others wait for.
        if object.json.len() > MODEST_BUFFER_BYTES && account.is_in_the_way() {
            return Err(NoMemory.into());
        }
        let (mut batch, mut misses) = (Batch::default(), Vec::new());
        while let Some(name) = keys.next_if(|_| !batch.is_full()) {
            let add_if_room = |value: Option<&Body>, _| {
                object.reserve_for(value).ok().map(|()| object.add(route, &name, value))
            };
            match route.peek(name.as_bytes(), add_if_room).flatten() {
                Some(added) => added?,
                None => {
                    let index = batch.push(route, name.as_bytes().into());
                    misses.push((name, index));
                }
            }
        }
        let answers = batch.load(identity, account).await;
        for (name, index) in misses {
            object.add(route, &name, answers.value(index)?)?;
        }
    }
    object.json.push(b'}');
    Ok(ok(JSON, object.json))
}

/// The distinct `key` parameters of a query string.
fn keys_in(query: &str) -> Result<Vec<String>, Problem> {
    let (mut keys, mut seen) = (Vec::new(), HashSet::new());
    let query = query.replace('+', " ");
    let pairs = query.split('&').map(|pair| pair.split_once('=').unwrap_or((pair, "")));
    for (_, key) in pairs.filter(|(name, _)| *name == "key") {
        let key = String::from_utf8(percent_decode(key).into())
            .map_err(|_| Problem::bad_request("a key must be UTF-8, to be a name in JSON"))?;
        if seen.insert(key.clone()) {
            keys.push(key);
        }
    }
    match keys.len() {
        1..=BATCH_KEYS => Ok(keys),
        _ => Err(Problem::bad_request(format!("give 1 to {BATCH_KEYS} keys, as ?key=A&key=B"))),
    }
}

/// The reply to a read of many keys.
struct JsonObject {
    json: Vec<u8>,
    reservation: Reservation,
}

impl JsonObject {
    fn reserve_for(&mut self, value: Option<&Body>) -> Result<(), NoMemory> {
        let Some(body) = value else { return Ok(()) };
        self.reservation.try_resize(self.json.len() + body.plain().len())
    }

    fn add(&mut self, route: &Route, name: &str, value: Option<&Body>) -> Result<(), Problem> {
        if self.json.len() > 1 {
            self.json.push(b',');
        }
        self.write(&json!(name));
        self.json.push(b':');
        match value.map(|body| (body.plain(), route.is_json(body))) {
            None => self.json.extend_from_slice(b"null"),
            // A value that reads `null` goes as text, to stay distinct from absence.
            Some((plain, true)) if plain.trim_ascii() != b"null" => {
                self.json.extend_from_slice(plain)
            }
            Some((plain, _)) => self.write(&match str::from_utf8(plain) {
                Ok(text) => json!(text),
                Err(_) => json!({ "base64": STANDARD.encode(plain) }),
            }),
        }
        if self.json.len() > BATCH_BYTES {
            let detail = format!("the values come to over {BATCH_BYTES} bytes; ask for fewer");
            return Err(Problem::too_large(detail));
        }
        self.reservation.record(self.json.len());
        Ok(())
    }

    fn write(&mut self, value: &serde_json::Value) {
        serde_json::to_writer(&mut self.json, value).expect("a Vec takes any write");
    }
}
