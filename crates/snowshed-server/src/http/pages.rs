//! What the server says about itself.

use hyper::StatusCode;
use hyper::header::{ACCEPT, CONTENT_SECURITY_POLICY, CONTENT_TYPE, HeaderValue};
use hyper::http::request::Parts;
use serde_json::{Value, json};

use super::access;
use super::problem::Problem;
use super::response::{JSON, Response, ok};
use crate::app::{App, VERSION};
use crate::metrics;
use crate::status::NodeReport;

const PAGE: &str = include_str!("../../assets/status.html");
const SCRIPT: &str = include_str!("../../assets/status.js");
const STYLE: &str = include_str!("../../assets/status.css");
const OPENAPI: &str = include_str!("../../assets/openapi.json");

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
    img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";
const HTML: HeaderValue = HeaderValue::from_static("text/html; charset=utf-8");

pub fn get(app: &App, head: &Parts, is_read: bool) -> Result<Response, Problem> {
    let page: fn(&App, &Parts) -> Result<Response, Problem> = match head.uri.path() {
        "/healthz" => |_, _| text("text/plain; charset=utf-8", "ok\n"),
        "/readyz" => readiness,
        "/metrics" => prometheus,
        "/status" => status,
        "/openapi.json" => openapi,
        "/" => status_page,
        "/status.js" => |_, _| text("text/javascript; charset=utf-8", SCRIPT),
        "/status.css" => |_, _| text("text/css; charset=utf-8", STYLE),
        _ => return Err(Problem::no_such_path()),
    };
    if is_read { page(app, head) } else { Err(Problem::method("GET, HEAD")) }
}

fn text(content_type: &'static str, body: impl Into<bytes::Bytes>) -> Result<Response, Problem> {
    Ok(ok(HeaderValue::from_static(content_type), body))
}

fn readiness(app: &App, _: &Parts) -> Result<Response, Problem> {
    if !app.is_ready() {
        let detail =
            "the node is connecting to Redis and loading its filters and pins, or is stopping";
        return Err(Problem::new(StatusCode::SERVICE_UNAVAILABLE, "not-ready", detail));
    }
    text("text/plain; charset=utf-8", "ready\n")
}

fn prometheus(app: &App, head: &Parts) -> Result<Response, Problem> {
    let identity = access::identify(app, &head.headers)?;
    let report = NodeReport::new(app, &identity);
    text("text/plain; version=0.0.4; charset=utf-8", metrics::render(app, &report))
}

fn status(app: &App, head: &Parts) -> Result<Response, Problem> {
    let identity = access::identify(app, &head.headers)?;
    Ok(ok(JSON, json!(NodeReport::new(app, &identity).with_details(app, &identity)).to_string()))
}

fn openapi(app: &App, _: &Parts) -> Result<Response, Problem> {
    let mut document: Value = serde_json::from_str(OPENAPI).expect("the document is JSON");
    document["info"]["version"] = VERSION.into();
    if app.callers.anyone().is_some() {
        document["security"] = json!([]);
    }
    Ok(ok(JSON, document.to_string()))
}

/// The page holds no data. A browser gets it even with a 401, and the page then asks for a token.
fn status_page(app: &App, head: &Parts) -> Result<Response, Problem> {
    let accept = head.headers.get(ACCEPT).and_then(|accept| accept.to_str().ok());
    let mut response = match access::identify(app, &head.headers) {
        Ok(_) => ok(HTML, PAGE),
        Err(problem) if accept.is_some_and(|accept| accept.contains("text/html")) => {
            problem.into_response().map(|_| PAGE.into())
        }
        Err(problem) => return Err(problem),
    };
    response.headers_mut().insert(CONTENT_TYPE, HTML);
    response.headers_mut().insert(CONTENT_SECURITY_POLICY, HeaderValue::from_static(POLICY));
    Ok(response)
}
