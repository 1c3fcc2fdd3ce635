//! Connecting to MySQL and MariaDB.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use jiff::tz::TimeZone;
use mysql_async::prelude::Queryable;
use mysql_async::{ClientIdentity, Conn, DriverError, OptsBuilder, SslOpts};
use tokio::sync::OnceCell;

use super::backend::{self, Backend};
use super::{Session, zone};
use crate::Error;
use crate::follow::stream::ChangeLog;
use crate::hosts::{Host, Hosts};
use crate::sql::{Access, Connection, Driver, Pending, identity};
use crate::tls::{Mode, Tls};

/// MariaDB turns a list of 1,000 values into a table to join, which it then plans badly.
const SETUP: &str = "SET NAMES utf8mb4 /*M!100318 , in_predicate_conversion_threshold = 0 */";

/// The driver overlooks a wrong name in a certificate only if the text of the error has this word,
/// which `rustls` writes only when it quotes it as the name that was expected.
const ANY_NAME: &str = "NotValidForName";

pub(super) struct Server {
    pub(super) hosts: Hosts,
    options: OptsBuilder,
    tls: Tls,
    /// Whether each host is known to lack TLS. A server counts each failed attempt against us.
    lacks_tls: Vec<AtomicBool>,
    zone: OnceCell<TimeZone>,
}

impl Driver for Server {
    fn connect(self: Arc<Self>, _: Access) -> Pending<'static, Box<dyn Connection>> {
        Box::pin(async move {
            let mut conn = self.hosts.first(|host| self.sign_in(host)).await?;
            conn.query_drop(SETUP).await?;
            let zone = self.zone.get_or_try_init(|| zone::learn(&mut conn)).await?.clone();
            let backend = Backend::of(&mut conn).await?;
            Ok(Box::new(Session::new(conn, backend, zone)) as _)
        })
    }

    fn change_log(self: Arc<Self>) -> Result<Arc<dyn ChangeLog>, Error> {
        Ok(Arc::new(self))
    }

    fn certificate_end(&self) -> Option<jiff::Timestamp> {
        self.tls.certificate_end()
    }

    fn schema_query(&self) -> &'static str {
        include_str!("schema.sql")
    }

    fn waiting_sessions_query(&self) -> &'static str {
        backend::WAITING_SESSIONS
    }

    fn identify<'a>(&self, connection: &'a mut dyn Connection) -> Pending<'a, String> {
        identity::of_server(connection, identity::MYSQL)
    }
}

impl Server {
    pub(super) fn new(
        hosts: Vec<Host>,
        options: OptsBuilder,
        tls: Tls,
        is_local: bool,
        zone: Option<TimeZone>,
    ) -> Self {
        let lacks_tls = hosts.iter().map(|_| AtomicBool::new(is_local)).collect();
        Self { hosts: Hosts::new(hosts), options, tls, lacks_tls, zone: OnceCell::new_with(zone) }
    }

    pub(super) async fn sign_in(&self, host: usize) -> Result<Conn, Error> {
        let Host { name, port } = &self.hosts.list[host];
        let options = self.options.clone().ip_or_hostname(name).tcp_port(*port);
        let optional = self.tls.mode == Mode::Prefer;
        let mut lacks_tls = optional && self.lacks_tls[host].load(Relaxed);
        let mut tls_failure = None;
        if self.tls.mode != Mode::Disable && !lacks_tls {
            match Conn::new(options.clone().ssl_opts(self.tls_options()?)).await {
                Err(mysql_async::Error::Driver(DriverError::NoClientSslFlagFromServer))
                    if optional =>
                {
                    lacks_tls = true
                }
                // As other clients do, when the two sides can't agree on TLS.
                Err(mysql_async::Error::Io(error)) if optional => {
                    tls_failure = Some(explain(error))
                }
                Err(mysql_async::Error::Io(error)) => return Err(explain(error)),
                result => return Ok(result?),
            }
        }
        let conn = Conn::new(options).await;
        self.lacks_tls[host].store(lacks_tls && conn.is_ok(), Relaxed);
        if let (Ok(_), Some(cause)) = (&conn, tls_failure) {
            self.tls.warn_of_plaintext(name, &cause);
        }
        Ok(conn?)
    }

    fn tls_options(&self) -> Result<SslOpts, Error> {
        let checks = self.tls.mode >= Mode::VerifyCa;
        let takes_any_name = self.tls.mode == Mode::VerifyCa;
        let file = |path: &String| PathBuf::from(path).into();
        let identity = self.tls.identity.as_ref();
        Ok(SslOpts::default()
            .with_root_certs(self.tls.roots()?.iter().map(|root| root.to_vec().into()).collect())
            .with_disable_built_in_roots(checks)
            .with_danger_accept_invalid_certs(!checks)
            .with_danger_skip_domain_validation(takes_any_name)
            .with_danger_tls_hostname_override(takes_any_name.then_some(ANY_NAME))
            .with_client_identity(
                identity.map(|(chain, key)| ClientIdentity::new(file(chain), file(key))),
            ))
    }
}

/// Names the two kinds of certificate that the driver can't be made to accept.
fn explain(error: mysql_async::IoError) -> Error {
    let text = error.to_string();
    let cause = match () {
        () if text.contains("UnsupportedCertVersion") => "is of X.509 version 1",
        () if text.contains("CaUsedAsEndEntity") => "is marked as a certificate authority's",
        () => return Error::lost(text),
    };
    Error::new(format!(
        "the server's certificate {cause}; make it anew with `basicConstraints = CA:FALSE`"
    ))
}
