//! The way to a running fleet: the HTTP API of any one of its nodes.

mod tls;

use std::error::Error;
use std::path::PathBuf;

use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Bytes;
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HeaderValue};
use hyper::{Method, Request, StatusCode, Uri};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use snowshed::BoxError;
use snowshed_server::{NeededPermission, NodeAddress, ServerConfig, read_token};

use self::tls::Trust;
use crate::deadline::Deadline;
use crate::output::one_line;

const MAX_REPLY_BYTES: usize = 64 << 20;

// A flag goes before the config, and the config before the environment.
#[derive(clap::Args)]
#[command(next_help_heading = "Reaching the fleet")]
pub struct RemoteArgs {
    /// Any node's HTTP address, if not 127.0.0.1:8380; or set SNOWSHED_URL
    #[arg(long, short)]
    url: Option<String>,
    /// A caller's token or JWT. Other users can see arguments, so prefer SNOWSHED_TOKEN
    #[arg(long)]
    token: Option<String>,
    /// Take the address, the certificate and a fitting token from a node's config
    #[arg(long, short, value_name = "FILE")]
    config: Option<PathBuf>,
    /// PEM certificates to trust in place of the system's; or set SNOWSHED_CA_FILE
    #[arg(long, value_name = "FILE")]
    ca_file: Option<PathBuf>,
    #[command(flatten)]
    deadline: Deadline,
}

pub struct Remote {
    client: Client<HttpsConnector<HttpConnector>, Full<Bytes>>,
    base: String,
    authorization: Option<HeaderValue>,
    deadline: Deadline,
}

impl RemoteArgs {
    pub fn open(&self, needed: Option<NeededPermission>) -> Result<Remote, BoxError> {
        let (url, certificate) = match (&self.url, &self.config) {
            (Some(url), _) => (Some(url.clone()), None),
            (None, Some(config)) => {
                let NodeAddress { url, certificate } = NodeAddress::read(config)?;
                (Some(url), certificate)
            }
            (None, None) => (variable("SNOWSHED_URL"), None),
        };
        let base = base_url(&url.unwrap_or_else(|| ServerConfig::default().http.to_string()))?;

        let token = match (&self.token, &self.config) {
            (Some(token), _) => Some(token.clone()),
            (None, Some(config)) => match read_token(config, needed) {
                Ok(token) => token,
                Err(error) => Some(variable("SNOWSHED_TOKEN").ok_or(error)?),
            },
            (None, None) => variable("SNOWSHED_TOKEN"),
        };
        let header = |token: String| HeaderValue::try_from(format!("Bearer {}", token.trim()));
        let authorization = token.map(header).transpose().map_err(|_| "a token is one line")?;

        let trust = match (self.ca_file.clone(), certificate) {
            _ if base.starts_with("http:") => Trust::Nobody,
            (Some(file), _) => Trust::File(file),
            (None, Some(certificate)) => Trust::Exactly(certificate),
            (None, None) => {
                variable("SNOWSHED_CA_FILE").map_or(Trust::System, |file| Trust::File(file.into()))
            }
        };
        let connector = HttpsConnectorBuilder::new().with_tls_config(trust.client_config()?);
        let connector = connector.https_or_http().enable_http1().build();
        let client = Client::builder(TokioExecutor::new()).build(connector);
        Ok(Remote { client, base, authorization, deadline: self.deadline })
    }
}

impl Remote {
    pub async fn get(&self, path: &str) -> Result<Bytes, BoxError> {
        self.call(Method::GET, path, Vec::new(), StatusCode::OK).await
    }

    pub async fn post(
        &self,
        path: &str,
        body: Vec<u8>,
        expected: StatusCode,
    ) -> Result<Bytes, BoxError> {
        self.call(Method::POST, path, body, expected).await
    }

    /// Posts to `/admin/CACHE/OPERATION`. Any status but `expected` is an error.
    pub async fn admin(
        &self,
        cache: &str,
        operation: &str,
        body: Vec<u8>,
        expected: StatusCode,
    ) -> Result<Bytes, BoxError> {
        let path = format!("/admin/{}/{operation}", utf8_percent_encode(cache, NON_ALPHANUMERIC));
        self.call(Method::POST, &path, body, expected).await
    }

    async fn call(
        &self,
        method: Method,
        path: &str,
        body: Vec<u8>,
        expected: StatusCode,
    ) -> Result<Bytes, BoxError> {
        let base = &self.base;
        let mut request = Request::builder().method(method).uri(format!("{base}{path}"));
        if let Some(authorization) = &self.authorization {
            request = request.header(AUTHORIZATION, authorization);
        }
        let request = request.header(CONTENT_TYPE, "application/json").body(body.into())?;
        let exchange = async {
            let (head, body) = self.client.request(request).await?.into_parts();
            let body = Limited::new(body, MAX_REPLY_BYTES).collect().await?.to_bytes();
            Ok::<_, BoxError>((head.status, body))
        };
        match self.deadline.run(exchange).await {
            Ok((status, body)) if status == expected => Ok(body),
            Ok((status, body)) => {
                Err(format!("{base} answered {status}{}", explain_refusal(&body)).into())
            }
            Err(error) => {
                let cause = std::iter::successors(Some(&*error as &dyn Error), |e| (*e).source());
                let cause = cause.last().unwrap_or(&*error);
                Err(format!("cannot talk to a node's HTTP port at {base}: {cause}").into())
            }
        }
    }
}

fn explain_refusal(body: &[u8]) -> String {
    #[derive(Deserialize)]
    struct Problem {
        code: String,
        detail: String,
    }
    let Ok(Problem { code, detail }) = serde_json::from_slice(body) else {
        return ", which is not a snowshed node's answer".into();
    };
    let hint = match code.as_str() {
        "unauthorized" => "; give a token in SNOWSHED_TOKEN, --token or --config",
        "unknown-cache" => {
            "; give the name as `snowshed status` lists it, and any key apart from it"
        }
        _ => "",
    };
    format!(": {}{hint}", one_line(&detail))
}

/// The address with a scheme, and no final slash. Errors don't quote it, in case it holds a password.
fn base_url(address: &str) -> Result<String, BoxError> {
    let address = address.trim().trim_end_matches('/');
    let scheme = if address.contains("://") { "" } else { "http://" };
    let base = format!("{scheme}{address}");
    let is_http = base.starts_with("http://") || base.starts_with("https://");
    match is_http && !base.contains(['@', '?', '#']) && base.parse::<Uri>().is_ok() {
        true => Ok(base),
        false => Err("a node's address is http://HOST:PORT or https://HOST:PORT".into()),
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.trim().is_empty())
}
