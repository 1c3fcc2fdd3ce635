//! Where Redis is and how to log in to it. No error here repeats the URL, which may hold a password.

use std::path::PathBuf;
use std::time::Duration;

use percent_encoding::percent_decode_str;
use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::{
    AsyncConnectionConfig, Client, ConnectionAddr, IntoConnectionInfo, ProtocolVersion,
    RedisConnectionInfo, RedisResult,
};

use super::tls;
use crate::base::Error;

/// How to reach Redis. What is given here wins over what the URL says.
#[derive(Clone, Default)]
pub struct Settings {
    /// `redis[s][+cluster|+sentinel]://[USER:PASSWORD@]HOST[:PORT][,HOST[:PORT]…][/PRIMARY][/DB]`,
    /// where `valkey` can stand for `redis`.
    pub url: String,
    /// The ACL user.
    pub username: Option<String>,
    /// The password.
    pub password: Option<String>,
    /// The sentinels' password, if it is not the primary's.
    pub sentinel_password: Option<String>,
    /// The certificates to trust, in PEM, instead of the system's.
    pub ca_file: Option<PathBuf>,
    /// The client's certificate, in PEM.
    pub cert: Option<PathBuf>,
    /// Its private key, in PEM.
    pub key: Option<PathBuf>,
}

/// A host and a port.
pub type Server = (String, u16);

/// What the URL says is at its hosts.
pub enum Deployment {
    /// One host, which is either the only server or a node of a cluster.
    OneHost,
    Sentinel {
        primary: String,
    },
    Cluster,
}

/// [`Settings`] that have been read and checked.
pub struct Address {
    pub deployment: Deployment,
    /// The URL's hosts.
    pub seeds: Vec<Server>,
    pub database: u32,
    username: Option<String>,
    password: Option<String>,
    sentinel_password: Option<String>,
    tls: Option<tls::Files>,
}

/// What a connection is for.
#[derive(Clone, Copy)]
pub enum ConnectionUse {
    Commands,
    Pushes,
    /// A sentinel that has no password refuses a login, so the first attempt makes none.
    SentinelWithoutLogin,
    SentinelWithLogin,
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

/// `HOST[:PORT],HOST[:PORT]…`
fn parse_hosts(hosts: &str, default_port: u16) -> Result<Vec<Server>, Error> {
    let parse = |text: &str| match parse_server(text.trim(), default_port) {
        Some((host, port)) if !host.is_empty() => Ok((host, port)),
        _ => Err(invalid("needs a host, with a port from 0 to 65535 or none")),
    };
    hosts.split(',').map(parse).collect()
}

fn parse_database(path: &[&str]) -> Result<u32, Error> {
    let database = match path {
        [] => Some(0),
        [number] => number.parse().ok(),
        _ => None,
    };
    database.ok_or_else(|| invalid("must end with a database number or nothing"))
}

fn unknown_scheme() -> Error {
    invalid(
        "must start with redis://, rediss://, valkey:// or valkeys://, \
         or one of them with +cluster or +sentinel",
    )
}

impl Address {
    pub fn new(settings: &Settings) -> Result<Self, Error> {
        let (scheme, rest) = settings.url.trim().split_once("://").ok_or_else(unknown_scheme)?;
        let scheme = scheme.to_ascii_lowercase();
        let (protocol, suffix) = scheme.split_once('+').unwrap_or((&scheme, ""));
        let tls = match protocol {
            "redis" | "valkey" => tls::refuse_files(settings).map(|()| None)?,
            "rediss" | "valkeys" => Some(tls::Files::read(settings)?),
            _ => return Err(unknown_scheme()),
        };

        let (login, rest) = rest.rsplit_once('@').unwrap_or(("", rest));
        let (username, password) = login.split_once(':').unwrap_or((login, ""));
        if rest.contains(['?', '#']) {
            return Err(invalid("takes no query or fragment"));
        }
        let (hosts, path) = rest.split_once('/').unwrap_or((rest, ""));
        let path: Vec<_> = path.split('/').filter(|part| !part.is_empty()).collect();
        let (deployment, default_port, path) = match (suffix, &path[..]) {
            ("", path) => (Deployment::OneHost, 6379, path),
            ("cluster", path) => (Deployment::Cluster, 6379, path),
            ("sentinel", [primary, path @ ..]) => {
                let primary = decoded(primary).unwrap_or_default();
                (Deployment::Sentinel { primary }, 26379, path)
            }
            ("sentinel", []) => {
                return Err(invalid("must end with the primary's name, as in /mymaster"));
            }
            _ => return Err(unknown_scheme()),
        };

        let address = Self {
            deployment,
            seeds: parse_hosts(hosts, default_port)?,
            database: parse_database(path)?,
            username: settings.username.clone().or_else(|| decoded(username)),
            password: settings.password.clone().or_else(|| decoded(password)),
            sentinel_password: settings.sentinel_password.clone(),
            tls,
        };
        address.check()?;
        Ok(address)
    }

    /// Refuses parts that don't go together.
    fn check(&self) -> Result<(), Error> {
        match self.deployment {
            Deployment::OneHost if self.seeds.len() > 1 => {
                Err(invalid("has several hosts, so it needs +cluster or +sentinel"))
            }
            Deployment::Cluster if self.database != 0 => {
                Err(invalid("of a cluster takes no database"))
            }
            Deployment::OneHost | Deployment::Cluster if self.sentinel_password.is_some() => {
                Err(invalid("needs +sentinel for sentinel_password to be used"))
            }
            _ => self
                .client(&self.seeds[0], ConnectionUse::Commands)
                .map(drop)
                .map_err(Error::invalid),
        }
    }

    /// The user name and the password.
    fn login(&self, purpose: ConnectionUse) -> (Option<&String>, Option<&String>) {
        match (purpose, &self.sentinel_password) {
            (ConnectionUse::SentinelWithoutLogin, _) => (None, None),
            (ConnectionUse::SentinelWithLogin, Some(password)) => (None, Some(password)),
            _ => (self.username.as_ref(), self.password.as_ref()),
        }
    }

    fn client(&self, (host, port): &Server, purpose: ConnectionUse) -> RedisResult<Client> {
        let mut session = RedisConnectionInfo::default().set_skip_set_lib_name();
        let (username, password) = self.login(purpose);
        if let Some(username) = username {
            session = session.set_username(username);
        }
        if let Some(password) = password {
            session = session.set_password(password);
        }
        let session = match purpose {
            ConnectionUse::Commands => session.set_db(self.database.into()),
            ConnectionUse::Pushes => session.set_protocol(ProtocolVersion::RESP3),
            ConnectionUse::SentinelWithoutLogin | ConnectionUse::SentinelWithLogin => session,
        };
        let (host, port) = (host.clone(), *port);
        let server = match self.tls {
            Some(_) => ConnectionAddr::TcpTls { host, port, insecure: false, tls_params: None },
            None => ConnectionAddr::Tcp(host, port),
        };
        let tcp = TcpSettings::default().set_nodelay(true);
        let info = server.into_connection_info()?.set_redis_settings(session).set_tcp_settings(tcp);
        match &self.tls {
            Some(files) => Client::build_with_tls(info, files.latest()),
            None => Client::open(info),
        }
    }

    /// Connects within `timeout`. Replies on the connection have no timeout of their own.
    pub async fn connect(
        &self,
        server: &Server,
        purpose: ConnectionUse,
        config: AsyncConnectionConfig,
        timeout: Duration,
    ) -> RedisResult<MultiplexedConnection> {
        let config = config.set_connection_timeout(Some(timeout)).set_response_timeout(None);
        self.client(server, purpose)?.get_multiplexed_async_connection_with_config(&config).await
    }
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
        assert!(
            matches!(address.deployment, Deployment::Sentinel { primary } if primary == "main")
        );
    }

    #[test]
    fn every_form_can_be_spelt_with_valkey() {
        for (protocol, uses_tls) in [("valkey", false), ("valkeys", true), ("VALKEYS", true)] {
            let parse = |rest| parse(&format!("{protocol}{rest}")).unwrap();
            let forms = ["://a/1", "+cluster://a,b", "+sentinel://a/main"].map(parse);
            assert!(forms.iter().all(|address| address.tls.is_some() == uses_tls));
            assert!(matches!(
                forms.map(|address| address.deployment),
                [Deployment::OneHost, Deployment::Cluster, Deployment::Sentinel { .. }]
            ));
        }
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
