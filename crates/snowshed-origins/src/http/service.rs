//! The connections to one HTTP service.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http_body_util::Empty;
use hyper::body::Incoming;
use hyper::header::{ACCEPT_ENCODING, AUTHORIZATION, HeaderName, HeaderValue, USER_AGENT};
use hyper::{HeaderMap, Request, Response, Uri};
use hyper_rustls::HttpsConnector;
use hyper_util::client::legacy::{Client, connect::HttpConnector};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use parking_lot::Mutex;

use crate::address::Address;
use crate::error::bail;
use crate::tls::{Mode, Tls};
use crate::{CONNECT_TIMEOUT, Error};

const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// Some frameworks send a line for each tag.
const MAX_HEADERS: usize = 2000;

type Pool = Client<HttpsConnector<HttpConnector>, Empty<Bytes>>;

pub(crate) struct Service {
    /// The scheme, host and port. A path could hold a token.
    pub(crate) name: String,
    base: String,
    /// All that may choose whose rows the service gives, as a token may. It must not be shown.
    pub(crate) identity: String,
    headers: HeaderMap,
    pub(crate) tls: Tls,
    pool: Mutex<Option<Pool>>,
}

impl Service {
    pub(crate) fn new(url: &str, headers: &BTreeMap<String, String>) -> Result<Self, Error> {
        let mut address = Address::parse(url)?;
        if address.take(&["sslmode"]).is_some() {
            bail!("an https:// origin's certificate is always checked, so it takes no `sslmode`");
        }
        let mode = if address.url.scheme() == "https" { Mode::VerifyFull } else { Mode::Disable };
        let tls = Tls::with_files(mode, &mut address)?;
        address
            .finish()
            .map_err(|error| Error::new(format!("{error}; put it in the cache's `path`")))?;

        let mut map = HeaderMap::new();
        if address.user.is_some() || address.password.is_some() {
            let login = [address.user, address.password].map(Option::unwrap_or_default).join(":");
            let basic = format!("Basic {}", BASE64_STANDARD.encode(login));
            map.insert(AUTHORIZATION, basic.try_into().map_err(Error::new)?);
        }
        for (name, value) in headers {
            let Ok(name) = HeaderName::try_from(name.trim()) else {
                bail!("a name in `headers` has a character that HTTP doesn't allow");
            };
            let Ok(value) = HeaderValue::try_from(value.trim()) else {
                bail!("the header `{name}` has a line break or a control character in its value");
            };
            map.insert(name, value);
        }
        let name = address.url.origin().ascii_serialization();
        let base = format!("{name}{}", address.url.path().trim_end_matches('/'));
        let lines =
            map.iter().map(|(name, value)| format!("{name}: {}", value.as_bytes().escape_ascii()));
        let identity = format!("{base} {:?}", BTreeSet::from_iter(lines));
        let agent = concat!("snowshed/", env!("CARGO_PKG_VERSION"));
        map.entry(USER_AGENT).or_insert(HeaderValue::from_static(agent));
        // Without this, a server may choose any encoding.
        map.entry(ACCEPT_ENCODING).or_insert(HeaderValue::from_static("identity"));
        Ok(Self { name, base, identity, headers: map, tls, pool: Mutex::default() })
    }

    pub(super) async fn get(&self, path: &str) -> Result<Response<Incoming>, Error> {
        let pool = self.pool()?;
        let mut request = Request::new(Empty::new());
        *request.uri_mut() = Uri::try_from(format!("{}{path}", self.base)).map_err(Error::new)?;
        *request.headers_mut() = self.headers.clone();
        let response = match pool.request(request.clone()).await {
            // A server may close an idle connection just as a request sets out on it.
            Err(error) if !error.is_connect() => pool.request(request).await,
            response => response,
        };
        response
            .map_err(|error| root_cause(&error).context(format_args!("can't reach {}", self.name)))
    }

    /// Later requests get new connections, if the URL names files that may have been replaced.
    pub(crate) fn reread_certificates(&self) {
        self.pool.lock().take_if(|_| self.tls.has_files());
    }

    fn pool(&self) -> Result<Pool, Error> {
        match &mut *self.pool.lock() {
            Some(pool) => Ok(pool.clone()),
            none => Ok(none.insert(self.new_pool()?).clone()),
        }
    }

    fn new_pool(&self) -> Result<Pool, Error> {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
        Ok(Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_TIMEOUT)
            .http1_max_headers(MAX_HEADERS)
            .build(HttpsConnector::from((tcp, self.tls.client_config()?))))
    }
}

pub(super) fn root_cause(error: &(dyn std::error::Error + 'static)) -> Error {
    Error::new(std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error))
}
