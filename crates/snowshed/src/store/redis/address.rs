//! Where Redis is and how to log in to it. No error here repeats the URL, which may hold a password.

use std::path::PathBuf;
use std::time::Duration;

use percent_encoding::percent_decode_str;
use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::{
    AsyncConnectionConfig, Client, ConnectionAddr, IntoConnectionInfo, ProtocolVersion,
    RedisConnectionInfo, RedisResult, TlsCertificates,
};

use super::topology::{SLOT_COUNT, Topology, slot_of};
use crate::{BoxError, Error};

/// How to reach Redis. What is given here wins over what the URL says.
#[derive(Clone, Default)]
pub struct Settings {
    /// `redis[s][+cluster|+sentinel]://[USER:PASSWORD@]HOST[:PORT][,HOST[:PORT]…][/PRIMARY][/DB]`
    pub url: String,
    /// The ACL user.
    pub username: Option<String>,
    /// The password.
    pub password: Option<String>,
    /// The certificates to trust, in PEM, instead of the system's.
    pub ca_file: Option<PathBuf>,
}

impl Settings {
    /// For the drill's baselines: an ordinary connection to each primary, and which of them has a key.
    /// They follow no failover or resharding.
    pub async fn connect_to_primaries(
        &self,
        timeout: Duration,
    ) -> Result<(Vec<MultiplexedConnection>, impl Fn(&[u8]) -> usize + use<>), BoxError> {
        let topology = Topology::new(Address::new(self)?);
        let routes = topology.routes(timeout).await?;
        let (mut servers, mut connections, mut places) = (Vec::new(), Vec::new(), Vec::new());
        for server in (0..SLOT_COUNT).map(|slot| routes.primary(slot)) {
            places.push(servers.iter().position(|known| *known == server).unwrap_or(servers.len()));
            if !servers.contains(&server) {
                let config = AsyncConnectionConfig::new();
                let mut connection =
                    topology.address.connect(server, Purpose::Commands, config, timeout).await?;
                connection.set_response_timeout(timeout);
                connections.push(connection);
                servers.push(server);
            }
        }
        Ok((connections, move |key: &[u8]| places[usize::from(slot_of(key))]))
    }
}

/// A host and a port.
pub type Server = (String, u16);

pub enum Layout {
    Standalone,
    Sentinel { primary: String },
    Cluster,
}

pub struct Address {
    pub layout: Layout,
    pub seeds: Vec<Server>,
    pub database: u32,
    username: Option<String>,
    password: Option<String>,
    tls: Option<TlsCertificates>,
}

/// What a connection is for.
#[derive(Clone, Copy)]
pub enum Purpose {
    Commands,
    Pushes,
    /// Sentinels have no databases, and may or may not share the primary's password.
    Sentinel {
        log_in: bool,
    },
}

fn invalid(cause: &str) -> Error {
    Error::invalid(format_args!("the Redis URL {cause}"))
}

fn decoded(text: &str) -> Option<String> {
    (!text.is_empty()).then(|| percent_decode_str(text).decode_utf8_lossy().into_owned())
}

pub fn parse_server(text: &str, default_port: u16) -> Option<Server> {
    let (host, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
        Some((host, port)) => (host, port.parse().ok()?),
        None => (text, default_port),
    };
    Some((host.trim_start_matches('[').trim_end_matches(']').to_owned(), port))
}

impl Address {
    pub fn new(settings: &Settings) -> Result<Self, Error> {
        let bad_scheme = || {
            invalid(
                "must start with redis:// or rediss://, or one of them with +cluster or +sentinel",
            )
        };
        let (scheme, rest) = settings.url.trim().split_once("://").ok_or_else(bad_scheme)?;
        let (scheme, layout) = scheme.split_once('+').unwrap_or((scheme, ""));
        let (login, rest) = rest.rsplit_once('@').unwrap_or(("", rest));
        let (username, password) = login.split_once(':').unwrap_or((login, ""));
        if rest.contains(['?', '#']) {
            return Err(invalid("takes no query or fragment"));
        }
        let mut path = rest.split('/');
        let hosts = path.next().unwrap_or_default();
        let mut path = path.filter(|part| !part.is_empty());

        let (layout, default_port) = match (scheme, layout) {
            ("redis" | "rediss", "") => (Layout::Standalone, 6379),
            ("redis" | "rediss", "cluster") => (Layout::Cluster, 6379),
            ("redis" | "rediss", "sentinel") => {
                let unnamed = || invalid("must end with the primary's name, as in /mymaster");
                (
                    Layout::Sentinel {
                        primary: path.next().and_then(decoded).ok_or_else(unnamed)?,
                    },
                    26379,
                )
            }
            _ => return Err(bad_scheme()),
        };
        let seed = |text: &str| {
            parse_server(text.trim(), default_port).filter(|(host, _)| !host.is_empty())
        };
        let seeds: Option<Vec<_>> = hosts.split(',').map(seed).collect();
        let seeds =
            seeds.ok_or_else(|| invalid("needs a host, with a port from 0 to 65535 or none"))?;
        let database = path.next().map_or(Some(0), |number| number.parse().ok());
        let database = database.filter(|_| path.next().is_none());
        let database =
            database.ok_or_else(|| invalid("must end with a database number or nothing"))?;
        match layout {
            Layout::Standalone if seeds.len() > 1 => {
                return Err(invalid("has several hosts, so it needs +cluster or +sentinel"));
            }
            Layout::Cluster if database != 0 => {
                return Err(invalid("of a cluster takes no database"));
            }
            _ => {}
        }
        let address = Self {
            layout,
            seeds,
            database,
            username: settings.username.clone().or_else(|| decoded(username)),
            password: settings.password.clone().or_else(|| decoded(password)),
            tls: certificates(scheme == "rediss", settings)?,
        };
        address.client(&address.seeds[0], Purpose::Commands).map_err(Error::invalid)?;
        Ok(address)
    }

    fn client(&self, (host, port): &Server, purpose: Purpose) -> RedisResult<Client> {
        let mut login = RedisConnectionInfo::default().set_skip_set_lib_name();
        if !matches!(purpose, Purpose::Sentinel { log_in: false }) {
            login = self.username.iter().fold(login, RedisConnectionInfo::set_username);
            login = self.password.iter().fold(login, RedisConnectionInfo::set_password);
        }
        let login = match purpose {
            Purpose::Commands => login.set_db(self.database.into()),
            Purpose::Pushes => login.set_protocol(ProtocolVersion::RESP3),
            Purpose::Sentinel { .. } => login,
        };
        let (host, port) = (host.clone(), *port);
        let server = match self.tls {
            Some(_) => ConnectionAddr::TcpTls { host, port, insecure: false, tls_params: None },
            None => ConnectionAddr::Tcp(host, port),
        };
        let tcp = TcpSettings::default().set_nodelay(true);
        let info = server.into_connection_info()?.set_redis_settings(login).set_tcp_settings(tcp);
        match &self.tls {
            Some(certificates) => Client::build_with_tls(info, certificates.clone()),
            None => Client::open(info),
        }
    }

    /// Connects within `timeout`. Replies on the connection have no timeout of their own.
    pub async fn connect(
        &self,
        server: &Server,
        purpose: Purpose,
        config: AsyncConnectionConfig,
        timeout: Duration,
    ) -> RedisResult<MultiplexedConnection> {
        let config = config.set_connection_timeout(Some(timeout)).set_response_timeout(None);
        self.client(server, purpose)?.get_multiplexed_async_connection_with_config(&config).await
    }
}

fn certificates(tls: bool, settings: &Settings) -> Result<Option<TlsCertificates>, Error> {
    if !tls {
        let unused = || Err(invalid("must start with rediss for ca_file to be used"));
        return settings.ca_file.as_ref().map_or(Ok(None), |_| unused());
    }
    // The client takes the process's provider. An application that has chosen one keeps it.
    #[allow(deprecated, reason = "`ring` lacks post-quantum key exchange, but builds anywhere")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let read = |path: &PathBuf| {
        let unreadable = |cause: &dyn std::fmt::Display| {
            Error::invalid(format_args!("ca_file {}: {cause}", path.display()))
        };
        let text = std::fs::read_to_string(path).map_err(|error| unreadable(&error))?;
        let start = text.find("-----BEGIN CERTIFICATE");
        let pem = &text[start.ok_or_else(|| unreadable(&"it holds no PEM certificate"))?..];
        Ok(pem.lines().map(str::trim).collect::<Vec<_>>().join("\n").into_bytes())
    };
    let root_cert = settings.ca_file.as_ref().map(read).transpose()?;
    Ok(Some(TlsCertificates { client_tls: None, root_cert }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(url: &str) -> Result<Address, Error> {
        Address::new(&Settings { url: url.into(), ..Settings::default() })
    }

    #[test]
    fn a_sentinel_url_gives_login_hosts_primary_and_database() {
        let address = parse("redis+sentinel://app:p%40ss@a,[::1]:5000/main/2").unwrap();
        assert_eq!(address.seeds, [("a".into(), 26379), ("::1".into(), 5000)]);
        assert_eq!((address.password.as_deref(), address.database), (Some("p@ss"), 2));
        assert!(matches!(address.layout, Layout::Sentinel { primary } if primary == "main"));
    }

    #[test]
    fn a_bad_url_names_its_fault_and_not_its_password() {
        for (url, cause) in [
            ("http://:hunter2@a", "must start with redis://"),
            ("redis://:hunter2@a:port", "needs a host"),
            ("redis://:hunter2@a,b", "several hosts"),
            ("redis://:hunter2@a/x", "database number"),
            ("redis+sentinel://:hunter2@a", "primary's name"),
            ("redis+cluster://:hunter2@a/1", "no database"),
        ] {
            let error = parse(url).err().unwrap().to_string();
            assert!(error.contains(cause) && !error.contains("hunter2"), "{error}");
        }
    }
}
