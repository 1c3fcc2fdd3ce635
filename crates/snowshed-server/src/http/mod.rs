//! The HTTP API, on bare hyper.

mod access;
mod admin;
mod inspect;
mod pages;
mod problem;
mod read;
mod response;
mod stall;

use std::convert::Infallible;
use std::io;
use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::header::{CONNECTION, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request};
use hyper_util::rt::TokioIo;

use crate::app::{App, CurrentApp, Node};
use crate::buffers::{Account, Reservation};
use crate::callers::Permission;
use crate::limits::{HEAD_BYTES, SMALL_BODY_BYTES};
use crate::routes::Route;
use crate::stream::{Stream, hang_up};
use access::percent_decode;
use problem::Problem;
use response::Response;
use stall::StallTimer;

pub const BUSY: &[u8] = b"HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\n\
    content-type: application/problem+json\r\nretry-after: 1\r\n\r\n\
    {\"status\":503,\"code\":\"overloaded\",\"title\":\"Service Unavailable\",\
    \"detail\":\"max_connections is reached\"}";

fn protocol() -> http1::Builder {
    let mut builder = http1::Builder::new();
    builder.half_close(true).max_buf_size(HEAD_BYTES);
    builder
}

pub async fn serve(node: &Node, current: &CurrentApp, mut stream: Stream) -> io::Result<()> {
    let (timer, account) = (StallTimer::default(), node.buffers.account());
    // A token of its own, because polling a shared one would take a shared lock.
    let stop = node.closing.child_token();
    let service = service_fn(|request| async {
        timer.begin_answer();
        let response = dispatch(&current.load(), &account, request).await;
        let mut response = response.unwrap_or_else(Problem::into_response);
        // A client that kept the connection could send its next request just as the port closes.
        if node.is_leaving.load(Relaxed) {
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        let response = response.map(|body| Full::new(reserved_until_sent(body, &account)));
        timer.end_answer(&account);
        Ok::<_, Infallible>(response)
    });
    let served = {
        let io = TokioIo::new(timer.watch(&mut stream));
        let mut connection = pin!(protocol().serve_connection(io, service));
        tokio::select! {
            biased;
            served = &mut connection => served,
            ended = timer.run_out(node.client_timeout, &account) => return ended,
            () = stop.cancelled() => {
                connection.as_mut().graceful_shutdown();
                connection.await
            }
        }
    };
    hang_up(stream).await;
    served.map_err(io::Error::other)
}

/// Answers one request on a connection past `max_connections`, if it is for a probe or the metrics.
pub async fn serve_probe(app: &App, mut stream: Stream) -> io::Result<()> {
    let account = app.buffers.account();
    let service = service_fn(|request: Request<Incoming>| async {
        let response = match request.uri().path() {
            "/healthz" | "/readyz" | "/metrics" => dispatch(app, &account, request).await,
            _ => Err(Problem::overloaded("max_connections is reached")),
        };
        Ok::<_, Infallible>(response.unwrap_or_else(Problem::into_response).map(Full::new))
    });
    let served =
        protocol().keep_alive(false).serve_connection(TokioIo::new(&mut stream), service).await;
    hang_up(stream).await;
    served.map_err(io::Error::other)
}

async fn dispatch(
    app: &App,
    account: &Account,
    request: Request<Incoming>,
) -> Result<Response, Problem> {
    let (head, body) = request.into_parts();
    access::refuse_web_pages(app, &head)?;
    access::learn_key(app, &head.headers).await;
    let is_read = matches!(head.method, Method::GET | Method::HEAD);

    if let Some(rest) = head.uri.path().strip_prefix("/v1/") {
        let (cache, key) = rest.split_once('/').map_or((rest, None), |(c, key)| (c, Some(key)));
        let is_keyless = || match is_read {
            true => app.routes.named(&percent_decode(cache)).is_some_and(Route::is_keyless),
            false => {
                app.shed.fleet_caches().is_keyless(&String::from_utf8_lossy(&percent_decode(cache)))
            }
        };
        let key = key.or_else(|| is_keyless().then_some("")).map(percent_decode);
        if !is_read {
            let key = key.ok_or_else(|| Problem::method("GET, HEAD"))?;
            if head.method != Method::DELETE {
                return Err(Problem::method("GET, HEAD, DELETE"));
            }
            let identity = access::identify(app, &head.headers)?;
            let cache = access::cache_to_invalidate(app, &identity, cache)?;
            return Box::pin(admin::delete(app, &identity, &cache, &key)).await;
        }
        let identity = access::identify(app, &head.headers)?;
        let route = access::route_for_keys(app, &identity, Permission::Read, cache)?;
        return match key {
            Some(key) => read::one(route, &identity, account, &key, head.headers).await,
            None => Box::pin(read::many(route, &identity, account, head.uri.query())).await,
        };
    }
    match head.uri.path().strip_prefix("/admin/") {
        Some(rest) => Box::pin(admin::post(app, account, &head, rest, body)).await,
        None => pages::get(app, &head, is_read),
    }
}

/// Counts a large body against the budget for as long as hyper holds it. Whoever made the body has
/// just seen that there is room.
fn reserved_until_sent(body: Bytes, account: &Account) -> Bytes {
    struct ReservedBody {
        body: Bytes,
        _reservation: Reservation,
    }
    impl AsRef<[u8]> for ReservedBody {
        fn as_ref(&self) -> &[u8] {
            &self.body
        }
    }
    if body.len() <= SMALL_BODY_BYTES {
        return body;
    }
    let mut reservation = account.reservation();
    reservation.record(body.len());
    Bytes::from_owner(ReservedBody { body, _reservation: reservation })
}
