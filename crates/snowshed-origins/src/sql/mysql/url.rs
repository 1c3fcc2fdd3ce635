//! A MySQL URL, with the parameters that its many clients give it.

use std::sync::Arc;

use jiff::tz::{Offset, TimeZone};
use mysql_async::OptsBuilder;

use super::server::Server;
use crate::address::{Address, variable};
use crate::origin::time_zone;
use crate::sql::Database;
use crate::tls::Tls;
use crate::{Error, Kind};

/// Opens the URL whose scheme is followed by `rest`.
pub(crate) fn open(rest: &str, zone: Option<TimeZone>) -> Result<Database, Error> {
    let mut address = Address::of_database("mysql", rest)?;
    let hosts = address.take_hosts(3306)?;
    let tls = Tls::take(&mut address)?;
    let socket = address.take(&["socket", "unix_socket", "socketPath"]);
    let url_zone = address.take(&["serverTimezone", "connectionTimeZone", "timezone", "loc"]);
    let zone = match (zone, url_zone) {
        (None, Some(name)) => zone_in_url(&name)?,
        (zone, _) => zone,
    };
    address.finish()?;
    let mut name = address.name(&hosts);
    name.extend(socket.iter().map(|path| format!("?socket={path}")));
    let is_local = socket.is_some();
    let options = OptsBuilder::default()
        .user(address.user)
        .pass(address.password.or_else(|| variable("MYSQL_PWD")))
        .db_name(address.database)
        .prefer_socket(false)
        .socket(socket)
        .stmt_cache_size(64);
    let server = Server::new(hosts, options, tls, is_local, zone.clone());
    Ok(Database::new(Kind::Mysql, name, zone, Arc::new(server)))
}

/// The zone in which the application reads times that have none: a name, `Z`, `+08:00` or `GMT+8`.
/// One that is only said to be the local one is taken to be the server's.
fn zone_in_url(name: &str) -> Result<Option<TimeZone>, Error> {
    let name = name.to_ascii_uppercase();
    let offset = name.trim_start_matches("GMT").trim_start_matches("UTC");
    let (hours, minutes) = offset.split_once(':').unwrap_or((offset, "0"));
    match (&*name, hours.parse::<i8>(), minutes.parse::<u8>()) {
        ("LOCAL" | "SERVER" | "AUTO", ..) => Ok(None),
        ("Z", ..) => Ok(Some(TimeZone::UTC)),
        (_, Ok(hours), Ok(minutes)) => {
            let seconds = i32::from(hours).abs() * 3600 + i32::from(minutes) * 60;
            let seconds = if offset.starts_with('-') { -seconds } else { seconds };
            Ok(Some(TimeZone::fixed(Offset::from_seconds(seconds).map_err(Error::new)?)))
        }
        _ => time_zone(&name).map(Some),
    }
}
