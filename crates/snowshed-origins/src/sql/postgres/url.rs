//! A PostgreSQL URL, read as libpq reads it, with the parameters that other clients add.

use std::sync::Arc;

use jiff::tz::TimeZone;
use parking_lot::RwLock;

use super::server::{Role, Server};
use crate::address::{Address, plain, variable};
use crate::error::bail;
use crate::hosts::Hosts;
use crate::origin::time_zone;
use crate::sql::Database;
use crate::tls::{Mode, Tls};
use crate::{Error, Kind};

/// Opens the URL whose scheme is followed by `rest`.
pub(crate) fn open(rest: &str, zone: Option<TimeZone>) -> Result<Database, Error> {
    let mut address = Address::of_database("postgres", rest)?;
    read_environment(&mut address);
    let hosts = address.take_hosts(5432)?;
    let mut tls = Tls::take(&mut address)?;
    // Checking the server's certificate keeps out the same impostor that channel binding would.
    if address.take(&["channel_binding"]).is_some_and(|binding| binding == "require") {
        tls.mode = Mode::VerifyFull;
    }
    if address.take(&["gssencmode"]).is_some_and(|mode| mode == "require") {
        bail!("GSSAPI encryption is not supported; use `sslmode`");
    }
    if address.user.is_none() {
        bail!("the URL needs a user, as in postgres://app@localhost/shop");
    }
    let zone = zone.or(address.take(&["timezone"]).as_deref().map(time_zone).transpose()?);
    let startup = [
        ("user", address.user.clone()),
        ("database", address.database.clone()),
        ("client_encoding", Some("UTF8".into())),
        ("application_name", address.take(&["application_name"]).or(Some("snowshed".into()))),
        ("options", address.take(&["options"])),
        ("TimeZone", zone.as_ref().and_then(TimeZone::iana_name).map(String::from)),
    ];
    let startup = startup.into_iter().filter_map(|(name, value)| Some((name, value?))).collect();
    let (search_path, roles) = (search_path(&mut address), roles(&mut address)?);
    address.finish()?;
    let mut name = address.name(&hosts);
    name.extend(search_path.iter().map(|path| format!("?search_path={path}")));
    let server = Server {
        hosts: Hosts::new(hosts),
        roles,
        tls,
        startup,
        password: address.password,
        search_path,
        types: RwLock::default(),
    };
    Ok(Database::new(Kind::Postgres, name, zone, Arc::new(server)))
}

/// Fills in what the URL leaves out.
fn read_environment(address: &mut Address) {
    address.user = address.user.take().or_else(|| variable("PGUSER")).or_else(|| variable("USER"));
    address.password = address.password.take().or_else(|| variable("PGPASSWORD"));
    address.database = address.database.take().or_else(|| variable("PGDATABASE"));
    if let [(None, _)] = address.hosts[..] {
        address.default_to_variable(&["host"], "PGHOST");
    }
    if let [(_, None)] = address.hosts[..] {
        address.default_to_variable(&["port"], "PGPORT");
    }
    address.default_to_variable(&["options"], "PGOPTIONS");
    address.default_to_variable(&["sslmode", "ssl"], "PGSSLMODE");
    if address.get(&["sslmode"]).is_some_and(|mode| mode.starts_with("verify")) {
        address.default_to_variable(&["sslrootcert", "ssl-ca"], "PGSSLROOTCERT");
    }
}

/// A list of quoted names. Prisma's `schema` is one exact name, and the others are lists in SQL.
fn search_path(address: &mut Address) -> Option<String> {
    let exact = address.take(&["schema"]).map(|name| vec![name]);
    let list = address.take(&["currentSchema", "search_path", "schema_search_path"]);
    let unquoted = |name: &str| match name.trim().strip_prefix('"') {
        Some(quoted) => quoted.strip_suffix('"').unwrap_or(quoted).replace("\"\"", "\""),
        None => name.trim().to_ascii_lowercase(),
    };
    let names = list.map(|list| list.split(',').map(unquoted).collect()).or(exact)?;
    let names = names.iter().filter(|name| !name.is_empty()).map(|name| Kind::Postgres.quote(name));
    Some(names.collect::<Vec<_>>().join(",")).filter(|path| !path.is_empty())
}

/// The kinds of server that will do, the best first.
fn roles(address: &mut Address) -> Result<&'static [Role], Error> {
    let wanted = address.take(&["target_session_attrs", "targetServerType"]);
    Ok(match &*plain(wanted.as_deref().unwrap_or("any")) {
        "any" => &[Role::Any],
        "readwrite" => &[Role::ReadWrite],
        "readonly" => &[Role::ReadOnly],
        "primary" | "master" => &[Role::Primary],
        "standby" | "secondary" | "slave" => &[Role::Standby],
        "preferprimary" => &[Role::Primary, Role::Any],
        "preferstandby" | "prefersecondary" | "preferslave" => &[Role::Standby, Role::Any],
        _ => bail!(
            "`target_session_attrs` must be any, read-write, read-only, primary, standby or prefer-standby"
        ),
    })
}
