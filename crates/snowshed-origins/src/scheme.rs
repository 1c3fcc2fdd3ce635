//! The schemes that frameworks give a URL, and the paths of SQLite's.

use std::path::Path;

use percent_encoding::percent_decode_str;

use crate::error::bail;
use crate::{Error, Kind};

/// Parameters of an SQLite URL that change nothing for a reader. So do Go's, which begin with `_`.
const IGNORED: &str =
    "cache connection_limit socket_timeout timeout pool uri check_same_thread parseTime";

/// What `url` is for, and what follows the colon of its scheme.
pub(crate) fn split(url: &str) -> Option<(Kind, &str)> {
    let (scheme, rest) = url.split_once(':')?;
    let scheme = scheme.to_ascii_lowercase();
    // After a `+`, SQLAlchemy names its driver.
    let kind = match scheme.split('+').next()? {
        "jdbc" | "r2dbc" => return split(rest),
        "postgres" | "postgresql" | "postgis" | "pgsql" | "psql" | "pgx" => Kind::Postgres,
        "mysql" | "mysql2" | "mysqlgis" | "mariadb" | "trilogy" => Kind::Mysql,
        "sqlite" | "sqlite3" | "spatialite" | "file" => return Some((Kind::Sqlite, rest)),
        _ if scheme == "http" || scheme == "https" => Kind::Http,
        _ => return None,
    };
    rest.starts_with("//").then_some((kind, rest))
}

/// The file that an SQLite URL names.
pub(crate) fn sqlite_path(url: &str) -> Result<String, Error> {
    let rest = split(url).map_or("", |(_, rest)| rest);
    let scheme = url[..url.len() - rest.len()].to_ascii_lowercase();
    let (path, parameters) = rest.split_once('?').unwrap_or((rest, ""));
    let path = path.strip_prefix("//").unwrap_or(path);
    // SQLAlchemy puts three slashes before a relative path, and four before an absolute one.
    let is_sqlalchemy = scheme.contains('+') || path.starts_with("/./") || path.starts_with("//");
    let path = path.strip_prefix('/').filter(|_| is_sqlalchemy).unwrap_or(path);
    if path.is_empty() || path.ends_with(":memory:") || parameters.contains("mode=memory") {
        bail!(
            "an SQLite URL needs the path of a file, as in sqlite://shop.db or sqlite:///var/lib/shop.db"
        );
    }
    let mut names = parameters.split('&').filter_map(|pair| pair.split('=').next());
    let is_known = |name: &str| {
        matches!(name, "" | "mode")
            || name.starts_with('_')
            || IGNORED.split(' ').any(|known| known == name)
    };
    if let Some(name) = names.find(|name| !is_known(name)) {
        bail!("the origin's URL has a parameter `{name}` that is not supported");
    }
    Ok(match &*scheme {
        "file:" => percent_decode_str(path).decode_utf8_lossy().into(),
        _ => path.into(),
    })
}

/// `url`, but if it names an SQLite file by a relative path, with that path taken from `folder`.
pub fn anchor_url(url: &str, folder: &Path) -> String {
    match (split(url), sqlite_path(url)) {
        (Some((Kind::Sqlite, _)), Ok(path)) => format!("sqlite://{}", folder.join(path).display()),
        _ => url.into(),
    }
}
