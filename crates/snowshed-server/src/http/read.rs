//! Reads of one key, and of many.

use std::collections::HashSet;
use std::mem::take;
use std::sync::LazyLock;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use hyper::header::{ETAG, HeaderName, HeaderValue, IF_NONE_MATCH};
use hyper::{HeaderMap, StatusCode};
use serde_json::json;
use snowshed::Source;

use super::problem::{PROBLEM_JSON, Problem};
use super::{JSON, Response, decode, ok, respond};
use crate::app::App;
use crate::batch::Batch;
use crate::body::Body;
use crate::buffers::Share;
use crate::callers::Identity;
use crate::limits::{BATCH_BYTES, BATCH_KEYS};
use crate::routes::{Peek, Route};

const CACHE_STATUS: HeaderName = HeaderName::from_static("cache-status");
const OCTETS: HeaderValue = HeaderValue::from_static("application/octet-stream");

pub fn breaks_key_rules() -> Problem {
    Problem::new(StatusCode::BAD_REQUEST, "key-rule", "the key breaks this cache's key rules")
}

pub async fn one(
    route: &Route,
    identity: &Identity,
    key: &[u8],
    mut headers: HeaderMap,
) -> Result<Response, Problem> {
    match route.peek(key, |value, source| answer(route, value, source, take(&mut headers))) {
        Peek::Hit(response) => Ok(response),
        Peek::Miss(key) => {
            let (keys, allowance) = ([key], identity.allowance());
            let loaded = Box::pin(route.load(&keys, allowance.as_ref())).await.swap_remove(0)?;
            Ok(answer(route, loaded.value.as_deref(), loaded.source, headers))
        }
    }
}

/// The response to a request with these `headers`.
fn answer(route: &Route, value: Option<&Body>, source: Source, mut headers: HeaderMap) -> Response {
    // A flood of junk keys gets these, so they cost no more than a hit.
    static BROKEN: LazyLock<String> = LazyLock::new(|| breaks_key_rules().document());
    static ABSENT: LazyLock<String> = LazyLock::new(|| {
        Problem::new(StatusCode::NOT_FOUND, "absent", "the origin has no such row").document()
    });
    let problem = |document: &'static str| Some((PROBLEM_JSON, document.into()));

    let value = value.map(|body| (body, body.etag()));
    let is_current = value.is_some_and(|(_, tag)| has_tag(&headers, &tag));
    headers.clear();
    headers.insert(CACHE_STATUS, cache_status(source));
    let Some((body, tag)) = value else {
        return match source {
            Source::KeyRule => respond(StatusCode::BAD_REQUEST, headers, problem(&BROKEN)),
            _ => respond(StatusCode::NOT_FOUND, headers, problem(&ABSENT)),
        };
    };
    headers.insert(ETAG, HeaderValue::from_bytes(&tag).expect("a tag is quoted hex digits"));
    if is_current {
        return respond(StatusCode::NOT_MODIFIED, headers, None);
    }
    // Never the origin's own type: a browser must not run what an origin sent.
    let content_type = if route.is_json(body) { JSON } else { OCTETS };
    respond(StatusCode::OK, headers, Some((content_type, body.to_bytes())))
}

fn has_tag(headers: &HeaderMap, tag: &[u8]) -> bool {
    (headers.get_all(IF_NONE_MATCH).iter())
        .flat_map(|list| list.as_bytes().split(|&byte| byte == b','))
        .map(<[u8]>::trim_ascii)
        .any(|given| given == b"*" || given.strip_prefix(b"W/").unwrap_or(given) == tag)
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
    app: &App,
    route: &Route,
    identity: &Identity,
    query: Option<&str>,
) -> Result<Response, Problem> {
    let mut object = Object { json: vec![b'{'], share: app.buffers.share() };
    let mut keys = keys_in(query.unwrap_or_default())?.into_iter().peekable();
    while keys.peek().is_some() {
        let (mut batch, mut misses) = (Batch::default(), Vec::new());
        while let Some(name) = keys.next_if(|_| !batch.is_full()) {
            match route.peek(name.as_bytes(), |value, _| object.add(route, &name, value)) {
                Peek::Hit(added) => added?,
                Peek::Miss(key) => misses.push((name, batch.push(route, key))),
            }
        }
        let answers = batch.load(identity).await;
        for (name, ticket) in misses {
            object.add(route, &name, answers.value(ticket)?)?;
        }
    }
    object.json.push(b'}');
    Ok(ok(JSON, Bytes::from_owner(object)))
}

/// The distinct `key` parameters of a query string.
fn keys_in(query: &str) -> Result<Vec<String>, Problem> {
    let (mut keys, mut seen) = (Vec::new(), HashSet::new());
    let query = query.replace('+', " ");
    let pairs = query.split('&').map(|pair| pair.split_once('=').unwrap_or((pair, "")));
    for (_, key) in pairs.filter(|(name, _)| *name == "key") {
        let key = String::from_utf8(decode(key).into())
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

/// A JSON object, counted against the buffer budget until the client has taken it.
struct Object {
    json: Vec<u8>,
    share: Share,
}

impl Object {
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
        self.share.resize(self.json.len()).then_some(()).ok_or_else(Problem::no_memory)
    }

    fn write(&mut self, value: &serde_json::Value) {
        serde_json::to_writer(&mut self.json, value).expect("a Vec takes any write");
    }
}

impl AsRef<[u8]> for Object {
    fn as_ref(&self) -> &[u8] {
        &self.json
    }
}
