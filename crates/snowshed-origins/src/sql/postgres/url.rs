//! A PostgreSQL URL, read as libpq reads it.

use std::sync::Arc;

use jiff::tz::TimeZone;
use parking_lot::RwLock;

use super::Server;
use crate::address::Address;
use crate::error::bail;
use crate::sql::Database;
use crate::tls::{Mode, Tls};
use crate::{Error, Kind};

pub(crate) fn open(url: &str, zone: Option<TimeZone>) -> Result<Database, Error> {
    let mut address = Address::parse(url, 5432)?;
    let mut tls = Tls::take(&mut address)?;
    // Checking the server's certificate keeps out the same impostor that channel binding would.
    if address.take(&["channel_binding"]).is_some_and(|binding| binding == "require") {
        tls.mode = Mode::VerifyFull;
    }
    address.host = address.take(&["host"]).unwrap_or(address.host);
    if let Some(port) = address.take(&["port"]) {
        address.port =
            port.parse().map_err(|_| Error::new("the URL's `port` is not a port number"))?;
    }
    address.user = address.take(&["user"]).or(address.user);
    address.password = address.take(&["password"]).or(address.password);
    address.database = address.take(&["dbname"]).or(address.database);
    if address.host.contains(',') {
        bail!("a PostgreSQL URL can name only one host");
    }
    address.user = address.user.or_else(|| std::env::var("USER").ok());
    if address.user.is_none() {
        bail!("the URL needs a user, as in postgres://app@localhost/shop");
    }
    let startup = [
        ("user", address.user.clone()),
        ("database", address.database.clone()),
        ("client_encoding", Some("UTF8".into())),
        ("application_name", address.take(&["application_name"]).or(Some("snowshed".into()))),
        ("options", address.take(&["options"])),
        ("TimeZone", zone.as_ref().and_then(TimeZone::iana_name).map(String::from)),
    ];
    let startup = startup.into_iter().filter_map(|(name, value)| Some((name, value?))).collect();
    address.take(&["connect_timeout"]);
    address.finish()?;
    let name = address.name();
    Ok(Database::new(
        Kind::Postgres,
        name,
        zone,
        Arc::new(Server { address, tls, startup, types: RwLock::default() }),
    ))
}
