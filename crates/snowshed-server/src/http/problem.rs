//! Errors, as RFC 9457 problem documents. `code` tells apart those that share a status.

use std::fmt::Display;

use hyper::header::{ALLOW, HeaderName, HeaderValue, RETRY_AFTER, WWW_AUTHENTICATE};
use hyper::{HeaderMap, StatusCode};
use snowshed::Error;

use super::response::{Response, respond};
use crate::buffers::NoMemory;

pub const PROBLEM_JSON: HeaderValue = HeaderValue::from_static("application/problem+json");

pub struct Problem {
    status: StatusCode,
    code: &'static str,
    detail: String,
    header: Option<(HeaderName, &'static str)>,
}

impl Problem {
    pub fn new(status: StatusCode, code: &'static str, detail: impl Display) -> Self {
        let is_temporary = matches!(status.as_u16(), 429 | 503);
        let header = is_temporary.then_some((RETRY_AFTER, "1"));
        Self { status, code, detail: detail.to_string(), header }
    }

    pub fn bad_request(detail: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "bad-request", detail)
    }

    pub fn forbidden(detail: impl Display) -> Self {
        Self::new(StatusCode::FORBIDDEN, "forbidden", detail)
    }

    pub fn too_large(detail: impl Display) -> Self {
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, "too-large", detail)
    }

    pub fn overloaded(detail: impl Display) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "overloaded", detail)
    }

    pub fn breaks_key_rules() -> Self {
        Self::new(StatusCode::BAD_REQUEST, "key-rule", "the key breaks this cache's key rules")
    }

    pub fn no_such_path() -> Self {
        Self::new(StatusCode::NOT_FOUND, "unknown-path", "see /openapi.json for the paths")
    }

    pub fn unauthorized(detail: impl Display) -> Self {
        let header = Some((WWW_AUTHENTICATE, "Bearer realm=\"snowshed\""));
        Self { header, ..Self::new(StatusCode::UNAUTHORIZED, "unauthorized", detail) }
    }

    pub fn method(allowed: &'static str) -> Self {
        let detail = format_args!("this path takes {allowed}");
        let header = Some((ALLOW, allowed));
        Self { header, ..Self::new(StatusCode::METHOD_NOT_ALLOWED, "method", detail) }
    }

    pub fn document(&self) -> String {
        let (status, title) = (self.status.as_u16(), self.status.canonical_reason());
        serde_json::json!({ "status": status, "code": self.code, "title": title, "detail": self.detail })
            .to_string()
    }

    pub fn into_response(self) -> Response {
        let body = Some((PROBLEM_JSON, self.document().into()));
        let header = self.header.map(|(name, value)| (name, HeaderValue::from_static(value)));
        respond(self.status, HeaderMap::from_iter(header), body)
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        let (status, code) = match error {
            Error::Origin { .. } => (StatusCode::BAD_GATEWAY, "origin"),
            Error::Timeout => (StatusCode::GATEWAY_TIMEOUT, "timeout"),
            Error::Overloaded => (StatusCode::SERVICE_UNAVAILABLE, "overloaded"),
            Error::NotReady | Error::Closed => (StatusCode::SERVICE_UNAVAILABLE, "not-ready"),
            Error::Store(_) => (StatusCode::SERVICE_UNAVAILABLE, "store"),
            Error::Throttled => (StatusCode::TOO_MANY_REQUESTS, "throttled"),
            Error::NotCached => (StatusCode::NOT_FOUND, "not-cached"),
            Error::Invalid(_) => (StatusCode::CONFLICT, "conflict"),
            _ => (StatusCode::INTERNAL_SERVER_ERROR, "internal"),
        };
        Self::new(status, code, error)
    }
}

impl From<NoMemory> for Problem {
    fn from(_: NoMemory) -> Self {
        Self::overloaded("no memory is free for large requests")
    }
}
