//! How long an origin lets a shared cache keep its answer, after RFC 9111.

use std::time::Duration;

use hyper::HeaderMap;
use jiff::Timestamp;

/// The first of these that an answer has decides. The first two let an origin tell the caches in
/// front of it something else than it tells browsers.
const HEADERS: [&str; 3] = ["cdn-cache-control", "surrogate-control", "cache-control"];

/// The life that the answer has left, if it sets one. A life that can't be read is none at all.
pub(super) fn life(headers: &HeaderMap) -> Option<Duration> {
    let directives = HEADERS.iter().map(|name| directives(headers, name)).find(|found| {
        let is_about_life =
            |name| ["no-store", "no-cache", "private", "max-age", "s-maxage"].contains(&name);
        found.iter().any(|(name, _)| is_about_life(name.as_str()))
    });
    let directives = directives.unwrap_or_default();
    let values = |wanted: &'static str| {
        directives.iter().filter(move |(name, _)| name == wanted).map(|(_, value)| value)
    };
    // With a value, the last two are only about the headers that it lists, and no header is kept.
    let is_barred = values("no-store").next().is_some()
        || values("no-cache").chain(values("private")).any(String::is_empty);
    if is_barred {
        return Some(Duration::ZERO);
    }
    let shortest = |name| values(name).map(|value| seconds(value)).min();
    let life = shortest("s-maxage").or_else(|| shortest("max-age")).or_else(|| expires(headers))?;
    let age = text(headers, "age").map_or(Duration::ZERO, seconds);
    Some(life.saturating_sub(age))
}

/// Each directive's name, and its value or an empty one.
fn directives(headers: &HeaderMap, name: &str) -> Vec<(String, String)> {
    let lines = headers.get_all(name).iter().map(|line| String::from_utf8_lossy(line.as_bytes()));
    let list = lines.collect::<Vec<_>>().join(",").to_ascii_lowercase();
    let directive = |text: &str| {
        let (name, value) = text.split_once('=').unwrap_or((text, ""));
        (name.trim().to_owned(), value.trim().trim_matches('"').to_owned())
    };
    list.split([',', ';']).map(directive).collect()
}

/// By the origin's own clock, if it gives the date.
fn expires(headers: &HeaderMap) -> Option<Duration> {
    let now = text(headers, "date").and_then(date).unwrap_or_else(Timestamp::now);
    let end = date(text(headers, "expires")?);
    Some(end.and_then(|end| now.duration_until(end).try_into().ok()).unwrap_or_default())
}

pub(super) fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

pub(super) fn date(text: &str) -> Option<Timestamp> {
    Some(jiff::fmt::rfc2822::parse(text).ok()?.timestamp())
}

/// `Surrogate-Control` may add `+` and a time for serving stale.
fn seconds(text: &str) -> Duration {
    let digits = text.split(['+', ',']).next().unwrap_or("").trim();
    let is_number = !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit());
    Duration::from_secs(if is_number { digits.parse().unwrap_or(u32::MAX).into() } else { 0 })
}
