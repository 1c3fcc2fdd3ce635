//! An origin: one database or HTTP service. Opening it does no I/O.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use jiff::tz::TimeZone;
use snowshed::OriginBuilder;

use crate::error::bail;
use crate::sql::{self, Database};
use crate::{Error, Source, SourceSettings, Table, scheme};

/// Where an origin is, and how to read it.
#[derive(Clone, Default)]
pub struct OriginSettings {
    /// `postgres://`, `mysql://`, `sqlite://`, `http://` or `https://`, or a framework's name for one.
    pub url: String,
    /// SQL: the time zone of columns that have none. The database's, if left out.
    pub timezone: Option<String>,
    /// PostgreSQL and MySQL: the URLs of replicas, which take loads whenever they have caught up.
    pub replicas: Vec<String>,
    /// PostgreSQL and MySQL: `url` is a replica, and its rows are to be cached although they may be
    /// older than their invalidation.
    pub lagging: bool,
    /// HTTP: headers for every request.
    pub headers: BTreeMap<String, String>,
}

/// What an origin speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// PostgreSQL.
    Postgres,
    /// MySQL or MariaDB.
    Mysql,
    /// SQLite.
    Sqlite,
    /// HTTP or HTTPS.
    Http,
}

impl Kind {
    /// Quotes the name of a table or column for this kind of database.
    pub fn quote(self, identifier: &str) -> String {
        let mark = if self == Self::Mysql { "`" } else { "\"" };
        format!("{mark}{}{mark}", identifier.replace(mark, &mark.repeat(2)))
    }
}

/// A database or HTTP service. Clones share its connections. It displays without any secret.
#[derive(Clone)]
pub struct Origin(pub(crate) Backend);

#[derive(Clone)]
pub(crate) enum Backend {
    Sql(Arc<Database>),
    #[cfg(feature = "http")]
    Http(Arc<crate::http::Service>),
}

impl Origin {
    /// Checks the settings. Connections are made when they are first needed.
    pub fn open(settings: &OriginSettings) -> Result<Self, Error> {
        let url = settings.url.trim();
        let zone = settings.timezone.as_deref().map(time_zone).transpose()?;
        #[cfg(feature = "http")]
        if let Some((Kind::Http, _)) = scheme::split(url) {
            if zone.is_some() {
                bail!("`timezone` is only for SQL origins");
            }
            if settings.lagging || !settings.replicas.is_empty() {
                bail!("`replicas` and `lagging` are only for PostgreSQL, MySQL and MariaDB");
            }
            let service = crate::http::Service::new(url, &settings.headers)?;
            return Ok(Self(Backend::Http(Arc::new(service))));
        }
        let database = open_database(url, zone)?;
        if !settings.headers.is_empty() {
            bail!("`headers` is only for HTTP origins");
        }
        let open_replica = |url: &String| match scheme::split(url.trim()) {
            Some((kind, _)) if kind == database.kind => {
                open_database(url.trim(), database.zone.clone())
            }
            _ => bail!("a replica's URL must be for the same kind of database as `url`"),
        };
        let replicas = settings.replicas.iter().map(open_replica).collect::<Result<_, _>>()?;
        Ok(Self(Backend::Sql(Arc::new(database.with_replicas(replicas, settings.lagging)?))))
    }

    /// Opens `url` with default settings.
    pub fn from_url(url: &str) -> Result<Self, Error> {
        Self::open(&OriginSettings { url: url.into(), ..OriginSettings::default() })
    }

    /// What this origin speaks.
    pub fn kind(&self) -> Kind {
        self.database().map_or(Kind::Http, |database| database.kind)
    }

    /// What the settings say about which rows a query or path gives: the hosts, database, user and
    /// search path, however the URL spells them, or the headers. It holds no secret, and no parameter
    /// that changes no row.
    pub fn identity(&self) -> String {
        // These may hold a token.
        let rest = match &self.0 {
            Backend::Sql(database) => database.options(),
            #[cfg(feature = "http")]
            Backend::Http(service) => &service.identity,
        };
        // Rows that may be stale are only for nodes that accept them.
        let lagging = if self.database().is_ok_and(|it| it.is_lagging()) { " lagging" } else { "" };
        format!("{self} {:016x}{lagging}", xxhash_rust::xxh3::xxh3_64(rest.as_bytes()))
    }

    /// Tells a budget which origin this is: its [`identity`](Self::identity) and, for a database,
    /// how to ask what server it is on. Nodes then share no rows with those that read another.
    pub fn identify(&self, budget: OriginBuilder) -> OriginBuilder {
        let budget = budget.identity(self.identity());
        match self.database().cloned() {
            Ok(database) => budget.ask_identity(move |call| database.clone().identify(call)),
            Err(_) => budget,
        }
    }

    /// When the client certificate that its URL names ends, going by the file as it is now.
    pub fn certificate_end(&self) -> Option<jiff::Timestamp> {
        match &self.0 {
            Backend::Sql(database) => database.certificate_end(),
            #[cfg(feature = "http")]
            Backend::Http(service) => service.tls.certificate_end(),
        }
    }

    /// Has an HTTP origin read its certificate files again. A database does so for each connection.
    pub fn reread_certificates(&self) {
        #[cfg(feature = "http")]
        if let Backend::Http(service) = &self.0 {
            service.reread_certificates();
        }
    }

    /// One cache's way to load from this origin.
    pub fn source(&self, settings: &SourceSettings) -> Result<Source, Error> {
        Source::new(self, settings)
    }

    /// Fails if the database can't be reached, or is a replica and `lagging` is not set.
    pub async fn check(&self) -> Result<(), Error> {
        self.database()?.require_primary(&crate::source::unbudgeted()).await
    }

    /// Says how the replica at this place in `replicas` stands, or fails if it could take no load.
    pub async fn check_replica(&self, index: usize) -> Result<String, Error> {
        self.database()?.check_replica(index).await
    }

    /// Runs plain statements on a connection of their own. A missing SQLite file is created.
    pub async fn execute(&self, sql: &str) -> Result<(), Error> {
        self.database()?.execute(sql).await.map(drop)
    }

    /// Runs one plain query and returns all of its cells as text.
    pub async fn rows(&self, sql: &str) -> Result<Vec<Vec<Option<String>>>, Error> {
        self.database()?.rows(sql).await
    }

    /// The tables and views that this user can see, by name.
    pub async fn tables(&self) -> Result<Vec<Table>, Error> {
        sql::schema::tables(self.database()?).await
    }

    /// The IANA name of the zone in which times without one are read, if that zone has a name.
    pub async fn timezone(&self) -> Result<Option<String>, Error> {
        self.database()?.zone_name().await
    }

    /// The database at `url`, whose times are read as this one's are.
    pub(crate) fn in_same_zone(&self, url: &str) -> Result<Self, Error> {
        let database = open_database(url.trim(), self.database()?.zone.clone())?;
        Ok(Self(Backend::Sql(Arc::new(database))))
    }

    pub(crate) fn database(&self) -> Result<&Arc<Database>, Error> {
        match &self.0 {
            Backend::Sql(database) => Ok(database),
            #[cfg(feature = "http")]
            Backend::Http(_) => bail!("{self} is not an SQL database"),
        }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match &self.0 {
            Backend::Sql(database) => &database.name,
            #[cfg(feature = "http")]
            Backend::Http(service) => &service.name,
        })
    }
}

impl fmt::Debug for Origin {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Origin({self})")
    }
}

fn open_database(url: &str, zone: Option<TimeZone>) -> Result<Database, Error> {
    match scheme::split(url) {
        #[cfg(feature = "postgres")]
        Some((Kind::Postgres, rest)) => sql::postgres::open(rest, zone),
        #[cfg(feature = "mysql")]
        Some((Kind::Mysql, rest)) => sql::mysql::open(rest, zone),
        #[cfg(feature = "sqlite")]
        Some((Kind::Sqlite, _)) => Ok(sql::sqlite::open(&scheme::sqlite_path(url)?, zone)),
        _ => bail!("an origin's URL must start with one of {}", schemes().join(", ")),
    }
}

pub(crate) fn time_zone(name: &str) -> Result<TimeZone, Error> {
    TimeZone::get(name.trim()).map_err(|_| {
        Error::new(format!("`{name}` is not a time zone; write one like `Asia/Shanghai`"))
    })
}

fn schemes() -> Vec<&'static str> {
    let all = [
        (cfg!(feature = "postgres"), "postgres://"),
        (cfg!(feature = "mysql"), "mysql://"),
        (cfg!(feature = "sqlite"), "sqlite://"),
        (cfg!(feature = "http"), "http://, https://"),
    ];
    all.into_iter().filter_map(|(built, scheme)| built.then_some(scheme)).collect()
}
