//! Connecting to MySQL and MariaDB, and cancelling a connection's query.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use jiff::tz::TimeZone;
use mysql_async::prelude::Queryable;
use mysql_async::{ClientIdentity, Conn, DriverError, OptsBuilder, SslOpts};
use tokio::sync::OnceCell;

use super::{Session, zone};
use crate::address::Address;
use crate::sql::{Access, Cancel, Connection, Database, Driver, Pending};
use crate::tls::{Mode, Tls};
use crate::{Error, Kind};

/// MariaDB turns a list of 1,000 values into a table to join, which it then plans badly.
const SETUP: &str = "SET NAMES utf8mb4 /*M!100318 , in_predicate_conversion_threshold = 0 */";

pub(crate) fn open(url: &str, zone: Option<TimeZone>) -> Result<Database, Error> {
    let mut address = Address::parse(url, 3306)?;
    let tls = Tls::take(&mut address)?;
    let socket = address.take(&["socket"]);
    // Text always travels as UTF-8.
    address.take(&["charset"]);
    address.finish()?;
    let name = address.name();
    let options = OptsBuilder::default()
        .ip_or_hostname(address.host)
        .tcp_port(address.port)
        .user(address.user)
        .pass(address.password)
        .db_name(address.database)
        .prefer_socket(false)
        .socket(socket.clone())
        .stmt_cache_size(64);
    let plain = AtomicBool::new(socket.is_some());
    let server = Server { options, tls, plain, zone: OnceCell::new_with(zone.clone()) };
    Ok(Database::new(Kind::Mysql, name, zone, Arc::new(server)))
}

struct Server {
    options: OptsBuilder,
    tls: Tls,
    /// Whether the server is known to lack TLS. It counts each attempt against this host.
    plain: AtomicBool,
    zone: OnceCell<TimeZone>,
}

impl Driver for Server {
    fn connect(self: Arc<Self>, _: Access) -> Pending<'static, Box<dyn Connection>> {
        Box::pin(async move {
            let mut conn = self.sign_in().await?;
            conn.query_drop(SETUP).await?;
            let zone = self.zone.get_or_try_init(|| zone::learn(&mut conn)).await?.clone();
            let id = conn.id();
            let client = client_of(&mut conn, id).await?;
            Ok(Box::new(Session::new(conn, Backend { server: self, id, client }, zone)) as _)
        })
    }

    fn schema_query(&self) -> &'static str {
        include_str!("schema.sql")
    }
}

impl Server {
    async fn sign_in(&self) -> Result<Conn, Error> {
        let optional = self.tls.mode == Mode::Prefer;
        let mut lacks_tls = optional && self.plain.load(Relaxed);
        if self.tls.mode != Mode::Disable && !lacks_tls {
            match Conn::new(self.options.clone().ssl_opts(self.tls_options()?)).await {
                Err(mysql_async::Error::Driver(DriverError::NoClientSslFlagFromServer))
                    if optional =>
                {
                    lacks_tls = true
                }
                // As other clients do, when the two sides can't agree on TLS.
                Err(mysql_async::Error::Io(_)) if optional => {}
                result => return Ok(result?),
            }
        }
        let conn = Conn::new(self.options.clone()).await;
        self.plain.store(lacks_tls && conn.is_ok(), Relaxed);
        Ok(conn?)
    }

    fn tls_options(&self) -> Result<SslOpts, Error> {
        // The driver can't check a certificate without its name, so `verify-ca` checks both.
        let checks = self.tls.mode >= Mode::VerifyCa;
        let file = |path: &String| PathBuf::from(path).into();
        let identity = self.tls.identity.as_ref();
        Ok(SslOpts::default()
            .with_root_certs(self.tls.roots()?.iter().map(|root| root.to_vec().into()).collect())
            .with_disable_built_in_roots(checks)
            .with_danger_accept_invalid_certs(!checks)
            .with_client_identity(
                identity.map(|(chain, key)| ClientIdentity::new(file(chain), file(key))),
            ))
    }
}

/// Which server has connection `id`, and from where. The id alone may be someone else's on a server
/// that has restarted, or on another one behind the same address.
async fn client_of(conn: &mut Conn, id: u32) -> Result<Option<String>, Error> {
    let sql = "SELECT CONCAT_WS(' ', @@hostname, @@port, HOST) FROM information_schema.PROCESSLIST";
    Ok(conn.query_first(format!("{sql} WHERE ID = {id}")).await?)
}

/// The server's side of a connection.
pub(super) struct Backend {
    server: Arc<Server>,
    id: u32,
    client: Option<String>,
}

impl Backend {
    pub(super) fn canceller(&self) -> Cancel {
        let (server, id, client) = (self.server.clone(), self.id, self.client.clone());
        Box::new(move || {
            let (server, client) = (server.clone(), client.clone());
            Box::pin(async move {
                let mut other = server.sign_in().await?;
                if client_of(&mut other, id).await? == client {
                    other.query_drop(format!("KILL QUERY {id}")).await?;
                }
                Ok(other.disconnect().await?)
            })
        })
    }
}
