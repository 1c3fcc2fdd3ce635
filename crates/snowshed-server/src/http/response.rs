//! Responses, with the headers that all of them have.

use bytes::Bytes;
use hyper::header::{CACHE_CONTROL, CONTENT_TYPE, HeaderValue, X_CONTENT_TYPE_OPTIONS};
use hyper::{HeaderMap, StatusCode};

pub const JSON: HeaderValue = HeaderValue::from_static("application/json");

pub type Response = hyper::Response<Bytes>;

/// A response that no browser sniffs and no proxy reuses unasked. `headers` may be a request's,
/// emptied, which saves an allocation.
pub fn respond(
    status: StatusCode,
    mut headers: HeaderMap,
    body: Option<(HeaderValue, Bytes)>,
) -> Response {
    headers.insert(CACHE_CONTROL, const { HeaderValue::from_static("no-cache") });
    let body = body.map(|(content_type, bytes)| {
        headers.insert(CONTENT_TYPE, content_type);
        headers.insert(X_CONTENT_TYPE_OPTIONS, const { HeaderValue::from_static("nosniff") });
        bytes
    });
    let mut response = Response::new(body.unwrap_or_default());
    *response.status_mut() = status;
    *response.headers_mut() = headers;
    response
}

pub fn ok(content_type: HeaderValue, body: impl Into<Bytes>) -> Response {
    respond(StatusCode::OK, HeaderMap::new(), Some((content_type, body.into())))
}
