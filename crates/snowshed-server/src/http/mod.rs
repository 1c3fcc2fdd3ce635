//! The HTTP API, on bare hyper.

mod access;
mod admin;
mod pages;
mod problem;
mod read;
mod watch;

use std::borrow::Cow;
use std::convert::Infallible;
use std::io;
use std::pin::pin;

use bytes::Bytes;
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::header::{CACHE_CONTROL, CONTENT_TYPE, HeaderValue, X_CONTENT_TYPE_OPTIONS};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{HeaderMap, Method, Request, StatusCode};
use hyper_util::rt::TokioIo;
use percent_encoding::percent_decode_str;
use tokio_util::sync::CancellationToken;

use crate::app::App;
use crate::callers::Permission;
use crate::limits::HEAD_BYTES;
use crate::net::{Stream, hang_up};
use problem::Problem;
use watch::Watch;

pub const BUSY: &[u8] = b"HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\n\
    content-type: application/problem+json\r\nretry-after: 1\r\n\r\n\
    {\"status\":503,\"code\":\"overloaded\",\"title\":\"Service Unavailable\",\
    \"detail\":\"max_connections is reached\"}";

const JSON: HeaderValue = HeaderValue::from_static("application/json");

type Response = hyper::Response<Full<Bytes>>;

pub async fn serve(app: &App, mut stream: Stream, stop: CancellationToken) -> io::Result<()> {
    let watch = Watch::default();
    let service = service_fn(|request| async {
        watch.begin();
        let response = dispatch(app, request).await.unwrap_or_else(Problem::into_response);
        watch.end();
        Ok::<_, Infallible>(response)
    });
    let served = {
        let mut connection = pin!(
            http1::Builder::new()
                .half_close(true)
                .max_buf_size(HEAD_BYTES)
                .serve_connection(TokioIo::new(watch.over(&mut stream)), service)
        );
        tokio::select! {
            biased;
            served = &mut connection => served,
            ended = watch.run_out(app.client_timeout) => return ended,
            () = stop.cancelled() => {
                connection.as_mut().graceful_shutdown();
                connection.await
            }
        }
    };
    hang_up(stream).await;
    served.map_err(io::Error::other)
}

async fn dispatch(app: &App, request: Request<Incoming>) -> Result<Response, Problem> {
    let (head, body) = request.into_parts();
    access::screen(app, &head)?;
    let is_read = matches!(head.method, Method::GET | Method::HEAD);

    if let Some(rest) = head.uri.path().strip_prefix("/v1/") {
        let (cache, key) = rest.split_once('/').map_or((rest, None), |(c, key)| (c, Some(key)));
        let permission = match key {
            _ if is_read => Permission::Read,
            Some(_) if head.method == Method::DELETE => Permission::Invalidate,
            Some(_) => return Err(Problem::method("GET, HEAD, DELETE")),
            None => return Err(Problem::method("GET, HEAD")),
        };
        let identity = access::identify(app, &head.headers)?;
        let route = access::open(app, &identity, permission, cache)?;
        return match key.map(decode) {
            Some(key) if is_read => read::one(route, &identity, &key, head.headers).await,
            Some(key) => Box::pin(admin::delete(route, &key)).await,
            None => Box::pin(read::many(app, route, &identity, head.uri.query())).await,
        };
    }
    match head.uri.path().strip_prefix("/admin/") {
        Some(rest) => Box::pin(admin::post(app, &head, rest, body)).await,
        None => pages::get(app, &head, is_read),
    }
}

fn decode(segment: &str) -> Cow<'_, [u8]> {
    percent_decode_str(segment).into()
}

/// A response that no browser sniffs and no proxy reuses unasked. `headers` may be a request's,
/// emptied, which saves an allocation.
fn respond(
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
    let mut response = Response::new(body.map(Full::new).unwrap_or_default());
    *response.status_mut() = status;
    *response.headers_mut() = headers;
    response
}

fn ok(content_type: HeaderValue, body: impl Into<Bytes>) -> Response {
    respond(StatusCode::OK, HeaderMap::new(), Some((content_type, body.into())))
}
