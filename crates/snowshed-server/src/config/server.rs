//! The `server` table.

use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZero;
use std::time::Duration;

use bytesize::ByteSize;
use rustls::pki_types::CertificateDer;
use snowshed::Timestamp;
use snowshed_origins::chain_end;
use tokio_rustls::TlsAcceptor;

use super::reader::{Result, Setting};
use super::tls;

/// Why an address beyond loopback is refused.
pub const NEEDS_CALLERS: &str = "with no [caller.NAME] table anyone could read every row, \
    so the server listens only on loopback; add a caller with a token";

/// How the lines of the log are written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogFormat {
    /// For people.
    Text,
    /// One JSON object on each line.
    Json,
}

/// Where and how the server listens.
pub struct ServerConfig {
    /// The address of the RESP port.
    pub resp: SocketAddr,
    /// The address of the HTTP port.
    pub http: SocketAddr,
    /// How many threads serve connections.
    pub threads: usize,
    /// How the log is written.
    pub log: LogFormat,
    /// How long the ports stay open after the node has stopped being ready.
    pub shutdown_delay: Duration,
    pub(super) certificate_end: Option<Timestamp>,
    pub(crate) memory: Option<usize>,
    pub(crate) max_connections: usize,
    pub(crate) client_timeout: Duration,
    pub(crate) tls: Option<TlsAcceptor>,
}

impl Default for ServerConfig {
    fn default() -> Self {
        Self {
            resp: (Ipv4Addr::LOCALHOST, 6380).into(),
            http: (Ipv4Addr::LOCALHOST, 8380).into(),
            threads: std::thread::available_parallelism().map_or(1, NonZero::get),
            log: LogFormat::Text,
            shutdown_delay: Duration::from_secs(5),
            certificate_end: None,
            memory: None,
            max_connections: 16_000,
            client_timeout: Duration::from_secs(30),
            tls: None,
        }
    }
}

impl ServerConfig {
    pub(super) fn read(setting: &Setting, has_callers: bool) -> Result<Self> {
        let table = setting.table(&[
            "resp",
            "http",
            "threads",
            "log",
            "memory",
            "tls",
            "max_connections",
            "client_timeout",
            "shutdown_delay",
        ])?;
        let default = Self::default();
        let address = |setting: &Setting| match address(setting)? {
            address if has_callers || address.ip().is_loopback() => Ok(address),
            _ => Err(setting.error(NEEDS_CALLERS)),
        };
        let (tls, certificate_end) = table.get("tls", acceptor)?.unzip();
        let server = Self {
            resp: table.get("resp", address)?.unwrap_or(default.resp),
            http: table.get("http", address)?.unwrap_or(default.http),
            threads: table.get("threads", |n| n.number(1..=1024))?.unwrap_or(default.threads),
            log: table.get("log", log_format)?.unwrap_or(default.log),
            memory: table.get("memory", memory)?,
            max_connections: (table.get("max_connections", |n| n.number(1..=1_000_000))?)
                .unwrap_or(default.max_connections),
            client_timeout: (table.get("client_timeout", Setting::duration)?)
                .unwrap_or(default.client_timeout),
            shutdown_delay: (table.get("shutdown_delay", Setting::duration_or_zero)?)
                .unwrap_or(default.shutdown_delay),
            tls,
            certificate_end: certificate_end.flatten(),
        };
        if server.resp == server.http && server.resp.port() != 0 {
            return Err(setting.error("`resp` and `http` have the same address"));
        }
        Ok(server)
    }

    /// Whether both ports speak TLS.
    pub fn has_tls(&self) -> bool {
        self.tls.is_some()
    }
}

pub(super) fn address(setting: &Setting) -> Result<SocketAddr> {
    let text = setting.word().map(|text| text.replacen("localhost:", "127.0.0.1:", 1));
    match text.ok().and_then(|text| text.parse().ok()) {
        Some(address) => Ok(address),
        None => setting.parsed(r#"an IP address and a port, such as "127.0.0.1:6380""#),
    }
}

pub(super) fn certificates(setting: &Setting) -> Result<Vec<CertificateDer<'static>>> {
    tls::certificates(&setting.pem()?).map_err(|cause| setting.error(cause))
}

fn log_format(setting: &Setting) -> Result<LogFormat> {
    setting.choice("format", &[("text", LogFormat::Text), ("json", LogFormat::Json)])
}

fn memory(setting: &Setting) -> Result<usize> {
    let size: ByteSize = setting.parsed(r#"a size, such as "256MiB" or "2GB""#)?;
    let bytes = usize::try_from(size.as_u64()).ok().filter(|&bytes| bytes >= 64 << 10);
    bytes.ok_or_else(|| setting.error(r#"must be at least "64KiB"; a bare number counts bytes"#))
}

/// With the end of its certificate.
fn acceptor(setting: &Setting) -> Result<(TlsAcceptor, Option<Timestamp>)> {
    let table = setting.table(&["cert", "key"])?;
    let (cert, key) = (table.need("cert")?, table.need("key")?);
    let chain = certificates(cert)?;
    let key = tls::private_key(&key.pem()?).map_err(|cause| key.error(cause))?;
    let end = chain_end(&chain);
    tls::acceptor(chain, key).map(|acceptor| (acceptor, end)).map_err(|error| {
        setting.error(format_args!("`cert` and `key` do not make a usable pair: {error}"))
    })
}
