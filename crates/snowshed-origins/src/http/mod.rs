//! HTTP origins. Requests go to the configured host and nowhere else: no redirect is followed and
//! no proxy is used.

mod body;
mod download;
mod freshness;
mod path;
mod service;
mod tag_headers;

use std::sync::Arc;
use std::time::Duration;

use hyper::body::Incoming;
use hyper::{Response, StatusCode};
use jiff::Timestamp;
use snowshed::{BoxError, Call, Loaded, RetryAfter};

use self::body::Body;
pub use self::download::Download;
pub(crate) use self::path::Path;
pub(crate) use self::service::Service;
use crate::census::Census;
use crate::error::{Fault, bail};
use crate::{BigNumbers, Error, KeyRule, SourceSettings, TagTemplates};

const MAX_LINE_BYTES: usize = 64 << 10;
/// The end of an answer that goes only to those who asked for it. It is past by any clock.
const NOT_KEPT: Timestamp = Timestamp::UNIX_EPOCH;

/// One cache's path on a service.
pub(crate) struct Lookup {
    service: Arc<Service>,
    pub(crate) path: Path,
    pub(crate) rule: KeyRule,
    pub(crate) tags: TagTemplates,
}

impl Lookup {
    pub(crate) fn new(service: &Arc<Service>, settings: &SourceSettings) -> Result<Self, Error> {
        let SourceSettings { query, path, key, many, valid_until, big_numbers, tags, .. } =
            settings;
        let (None, Some(path)) = (query, path) else {
            bail!(
                "a cache on an HTTP origin needs a `path`, such as \"/products/{{key}}\", and no `query`"
            );
        };
        if *many || valid_until.is_some() || *big_numbers != BigNumbers::Number {
            bail!("`many`, `valid_until` and `big_numbers` are only for SQL origins");
        }
        if key.is_keyless() && path.contains("{key}") {
            bail!("the key has no parts, so the path can't have {{key}}");
        }
        let path = if key.is_keyless() { Path::without_key(path) } else { Path::with_key(path) }?;
        tags.check_columns(&[])?;
        Ok(Self { service: service.clone(), path, rule: key.clone(), tags: tags.clone() })
    }

    pub(crate) fn shape(&self) -> String {
        format!("http {} {}", crate::key::spelling(&self.rule), self.path.text)
    }

    pub(crate) async fn load(
        &self,
        keys: &[Vec<u8>],
        call: &Call,
    ) -> Result<Vec<Loaded<Vec<u8>>>, BoxError> {
        let mut outcomes = Vec::with_capacity(keys.len());
        for key in keys {
            outcomes.push(self.load_one(key, call.as_of()).await?);
        }
        Ok(outcomes)
    }

    async fn load_one(&self, key: &[u8], as_of: Timestamp) -> Result<Loaded<Vec<u8>>, BoxError> {
        if !self.path.holds(key) {
            return Ok(Loaded::Absent);
        }
        let asked = Timestamp::now();
        let mut response = self.service.get(&self.path.fill(key, as_of)).await?;
        let until = freshness::life(response.headers()).map(|life| match life {
            Duration::ZERO => NOT_KEPT,
            life => asked.checked_add(life).unwrap_or(Timestamp::MAX),
        });
        // Reading any body to its end lets the connection be used again.
        let body = Body::whole(&mut response).await;
        let tagged = |outcome| tag_headers::apply(response.headers(), outcome);
        if response.status() == StatusCode::OK {
            return match (body, until) {
                (Ok(value), None) => Ok(tagged(Loaded::Row(value))),
                (Ok(value), Some(until)) => Ok(tagged(Loaded::RowUntil(value, until))),
                (Err(error), _) if error.fault == Fault::Key => Ok(Loaded::Failed(error.into())),
                (Err(error), _) => Err(error.into()),
            };
        }
        let error = self.refusal(&response).into();
        match (response.status().as_u16(), pause(&response)) {
            (404 | 410, _) => Ok(tagged(until.map_or(Loaded::Absent, Loaded::AbsentUntil))),
            (_, Some(pause)) => Err(RetryAfter { pause, error }.into()),
            // These are about the origin or our use of it. The rest can be about one key, and a
            // caller who sends such keys must not open the breaker.
            (401 | 407 | 408 | 429 | 500.., None) => Err(error),
            (_, None) => Ok(Loaded::Failed(error)),
        }
    }

    pub(crate) async fn check(&self) -> Result<Vec<String>, Error> {
        let outcome = self.load_one(&crate::key::example(&self.rule, 0), Timestamp::now()).await;
        match outcome.map(|it| if let Loaded::Tagged(inner, _) = it { *inner } else { it }) {
            Ok(Loaded::Failed(error)) => Ok(vec![format!("for a made-up key, {error}")]),
            Ok(Loaded::RowUntil(_, until) | Loaded::AbsentUntil(until)) if until == NOT_KEPT => {
                Ok(vec![
                    "the answer for a made-up key forbids caching, and such answers are not kept; \
                 have the origin send `s-maxage` or `CDN-Cache-Control` with those that may be"
                        .into(),
                ])
            }
            Ok(_) => Ok(Vec::new()),
            Err(error) => Err(Error::new(error)),
        }
    }

    pub(crate) async fn ready(&self, path: &Path, call: &Call) -> Result<bool, Error> {
        let mut response = self.service.get(&path.fill(b"", call.as_of())).await?;
        if let Err(error) = Body::whole(&mut response).await
            && error.fault != Fault::Key
        {
            return Err(error);
        }
        match response.status().as_u16() {
            200 => Ok(true),
            404 | 410 => Ok(false),
            _ => Err(self.refusal(&response)),
        }
    }

    pub(crate) async fn scan(
        &self,
        path: &Path,
        mut census: Census,
        call: &Call,
    ) -> Result<(), Error> {
        let mut response = self.service.get(&path.fill(b"", call.as_of())).await?;
        if response.status() != StatusCode::OK {
            return Err(self.refusal(&response));
        }
        let kind = response.headers().get("content-type").and_then(|kind| kind.to_str().ok());
        if kind.is_some_and(|kind| kind.starts_with("text/html")) {
            bail!("the filter's `keys` gave an HTML page, not one key a line");
        }
        let (mut body, mut line) = (Body::of(&mut response)?, Vec::new());
        while !census.is_full()
            && let Some(chunk) = body.next().await?
        {
            for piece in chunk.split_inclusive(|byte| *byte == b'\n') {
                line.extend_from_slice(piece);
                if line.len() > MAX_LINE_BYTES {
                    bail!("the filter's `keys` gave a line longer than 64 KiB, not one key a line");
                }
                if line.ends_with(b"\n") {
                    count_line(&mut census, &line)?;
                    line.clear();
                }
            }
        }
        count_line(&mut census, &line)?;
        census.finish()
    }

    fn refusal(&self, response: &Response<Incoming>) -> Error {
        let status = response.status();
        let note = if status.is_redirection() { ", and redirects are not followed" } else { "" };
        Error::new(format!("{} answered {status}{note}", self.service.name))
    }
}

fn count_line(census: &mut Census, line: &[u8]) -> Result<(), Error> {
    let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line);
    let line = line.strip_suffix(b"\n").unwrap_or(line);
    let line = line.strip_suffix(b"\r").unwrap_or(line);
    let trimmed = line.trim_ascii();
    if trimmed == b"[" || trimmed.starts_with(b"[\"") {
        bail!("the filter's `keys` gave a JSON array, not one key a line");
    }
    if !trimmed.is_empty() {
        census.count(trimmed);
    }
    // The spaces may be stray or part of the key, and a filter can hold both readings.
    if !trimmed.is_empty() && trimmed != line {
        census.count(line);
    }
    Ok(())
}

/// What `Retry-After` asks for, in seconds or as a date.
fn pause(response: &Response<Incoming>) -> Option<Duration> {
    let text = freshness::text(response.headers(), "retry-after")?;
    text.parse()
        .map(Duration::from_secs)
        .ok()
        .or_else(|| Timestamp::now().duration_until(freshness::date(text)?).try_into().ok())
}
