//! `GET /admin/CACHE/inspect`.

use hyper::Method;
use hyper::http::request::Parts;
use serde_json::json;

use super::access::{self, percent_decode};
use super::problem::Problem;
use super::response::{JSON, Response, ok};
use crate::app::App;
use crate::callers::Permission;

pub async fn get(app: &App, head: &Parts, cache: &str) -> Result<Response, Problem> {
    if !matches!(head.method, Method::GET | Method::HEAD) {
        return Err(Problem::method("GET, HEAD"));
    }
    let identity = access::identify(app, &head.headers)?;
    let route = access::route_for_keys(app, &identity, Permission::Admin, cache)?;
    let query = head.uri.query().unwrap_or_default().replace('+', " ");
    let keys: Vec<_> = query.split('&').filter_map(|pair| pair.strip_prefix("key=")).collect();
    let key = match keys[..] {
        [key] => percent_decode(key),
        [] if route.is_keyless() => Default::default(),
        _ => return Err(Problem::bad_request("give one key, as ?key=KEY")),
    };
    access::permit_keys(&identity, Permission::Admin, route, &[&key])?;
    let inspection = route.inspect(&identity, &key).await.map_err(Problem::bad_request)?;
    Ok(ok(JSON, json!(inspection).to_string()))
}
