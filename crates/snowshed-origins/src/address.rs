//! The URL of a networked origin. Errors never quote it, since it may hold a password.

use percent_encoding::percent_decode_str;
use url::Url;

use crate::Error;
use crate::error::bail;
use crate::hosts::Host;

const HINT: &str = "percent-encode any `@`, `/`, `?` or `#` in a password";

/// What database clients are told about their own pools, timeouts, logs and conversions. None of it
/// changes which rows a query gives, or who can read them on the way.
const IGNORED: &str = "\
    pgbouncer connection_limit pool_timeout pool pool_size pool_mode max_pool_size min_pool_size \
    max_overflow pool_recycle pool_pre_ping pool_max_conns pool_min_conns pool_max_conn_lifetime \
    pool_max_conn_idle_time pool_health_check_period max_connection_lifetime \
    max_idle_connection_lifetime wait_for_connections queue_limit conn_max_age checkout_timeout \
    reaping_frequency supa \
    timeout connect_timeout connection_timeout login_timeout socket_timeout read_timeout \
    write_timeout idle_timeout query_timeout command_timeout statement_timeout lock_timeout \
    idle_in_transaction_session_timeout keepalives keepalives_idle keepalives_interval \
    keepalives_count tcp_keep_alive tcp_user_timeout reconnect auto_reconnect max_reconnects \
    fail_over_read_only load_balance_hosts host_recheck_seconds \
    statement_cache_size statement_cache_capacity prepared_statement_cache_size prepare_threshold \
    prepared_statements prepared_statement_cache_queries prefer_query_mode default_query_exec_mode \
    binary_parameters cache_prep_stmts prep_stmt_cache_size prep_stmt_cache_sql_limit \
    use_server_prep_stmts interpolate_params rewrite_batched_inserts rewrite_batched_statements \
    multi_statements multiple_statements allow_multi_queries default_row_fetch_size \
    use_cursor_fetch autocommit advisory_locks compress max_allowed_packet \
    charset encoding client_encoding character_encoding character_set_results use_unicode \
    collation connection_collation parse_time zero_date_time_behavior use_legacy_datetime_code \
    use_jdbc_compliant_timezone_shift tiny_int1_is_bit date_strings support_big_numbers \
    big_number_strings string_type server_version \
    allow_public_key_retrieval allow_native_passwords create_database_if_not_exist \
    ssl_sni ssl_negotiation ssl_compression use_libpq_compat fallback_application_name";

/// A URL's parts, decoded. Drivers take the parameters they know, and refuse the rest.
pub(crate) struct Address {
    /// With the first host only.
    pub(crate) url: Url,
    /// The names and ports that are given. There is at least one entry.
    pub(crate) hosts: Vec<(Option<String>, Option<u16>)>,
    pub(crate) user: Option<String>,
    pub(crate) password: Option<String>,
    pub(crate) database: Option<String>,
    parameters: Vec<(String, String)>,
}

impl Address {
    /// Reads a database's URL from `rest`, which follows its scheme. It may list several hosts.
    pub(crate) fn of_database(scheme: &str, rest: &str) -> Result<Self, Error> {
        let rest = rest.trim_start_matches("//");
        let (authority, tail) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        let (login, hosts) = authority.split_at(authority.rfind('@').map_or(0, |at| at + 1));
        // As Go's MySQL driver writes it.
        let hosts = hosts.strip_prefix("tcp(").and_then(|it| it.strip_suffix(')')).unwrap_or(hosts);
        let mut addresses = hosts.split(',').map(|host| {
            // `user@/database?host=/run/postgresql` is usual, though not a URL by the standard.
            let is_unnamed = host.is_empty() || host.starts_with(':');
            let name = if is_unnamed { "localhost" } else { "" };
            let mut address = Self::parse(&format!("{scheme}://{login}{name}{host}{tail}"))?;
            address.hosts[0].0.take_if(|_| is_unnamed);
            Ok::<_, Error>(address)
        });
        let mut first = addresses.next().expect("a split gives at least one piece")?;
        for other in addresses {
            first.hosts.extend(other?.hosts);
        }
        // The tail of a password that was cut at such a character would be shown as a name.
        let mut names = first.parameters.iter().map(|(name, _)| &**name);
        if first.url.path().contains('@') || names.any(|name| name.contains('@')) {
            bail!("the origin's URL is ambiguous; {HINT}");
        }
        first.user = first.take(&["user", "username"]).or(first.user);
        first.password = first.take(&["password"]).or(first.password);
        first.database = first.take(&["dbname", "database"]).or(first.database);
        // These are shown in messages.
        let names = [&first.user, &first.database, &first.hosts[0].0].into_iter().flatten();
        let values = first.parameters.iter().map(|(_, value)| value).filter(|it| it.contains(';'));
        if names.chain(values).any(|text| text.to_lowercase().contains("password=")) {
            bail!(
                "the origin's URL has `password=` inside another part; start its parameters with `?`, and join them with `&`"
            );
        }
        first.take(&IGNORED.split(' ').collect::<Vec<_>>());
        Ok(first)
    }

    pub(crate) fn parse(text: &str) -> Result<Self, Error> {
        let url = Url::parse(text)
            .map_err(|error| Error::new(format!("the origin's URL is wrong ({error}); {HINT}")))?;
        if url.fragment().is_some() {
            bail!("the origin's URL is ambiguous; {HINT}");
        }
        let pairs = url.query().unwrap_or("").split('&').filter(|pair| !pair.is_empty());
        let given = |text: &str| (!text.is_empty()).then(|| decode(text));
        let host = match url.host() {
            Some(url::Host::Ipv6(address)) => Some(address.to_string()),
            _ => url.host_str().and_then(given),
        };
        Ok(Self {
            hosts: vec![(host, url.port())],
            user: given(url.username()),
            password: url.password().and_then(given),
            database: given(url.path().trim_start_matches('/')),
            parameters: pairs
                .map(|pair| pair.split_once('=').unwrap_or((pair, "")))
                .map(|(name, value)| (decode(name), decode(value)))
                .collect(),
            url,
        })
    }

    /// Takes out the parameters that have one of these names, and gives the last one's value.
    pub(crate) fn take(&mut self, names: &[&str]) -> Option<String> {
        let taken = self.parameters.extract_if(.., |(name, _)| is_among(name, names));
        taken.last().map(|(_, value)| value)
    }

    pub(crate) fn get(&self, names: &[&str]) -> Option<&str> {
        self.parameters.iter().rfind(|(name, _)| is_among(name, names)).map(|(_, value)| &**value)
    }

    /// If no parameter has one of these names, gives the first the environment variable's value.
    pub(crate) fn default_to_variable(&mut self, names: &[&str], name_of_variable: &str) {
        if let (None, Some(value)) = (self.get(names), variable(name_of_variable)) {
            self.parameters.push((names[0].into(), value));
        }
    }

    /// Takes out the hosts, which the parameters `host` and `port` replace. Each of those is a
    /// list, and one port serves every host.
    pub(crate) fn take_hosts(&mut self, default_port: u16) -> Result<Vec<Host>, Error> {
        let (mut names, mut ports): (Vec<_>, Vec<_>) = self.hosts.drain(..).unzip();
        if let Some(list) = self.take(&["host"]) {
            names = list.split(',').map(|name| (!name.is_empty()).then(|| name.into())).collect();
        }
        if let Some(list) = self.take(&["port"]) {
            let numbers: Result<_, _> =
                list.split(',').map(|port| port.parse().map(Some)).collect();
            ports = numbers.map_err(|_| Error::new("the URL's `port` is not a port number"))?;
        }
        if ports.len() != 1 && ports.len() != names.len() {
            bail!("the URL has {} ports for {} hosts", ports.len(), names.len());
        }
        let host = |(name, port): (Option<String>, &Option<u16>)| Host {
            name: name.unwrap_or_else(|| "localhost".into()),
            port: port.unwrap_or(default_port),
        };
        Ok(names.into_iter().zip(ports.iter().cycle()).map(host).collect())
    }

    /// Refuses the parameters that nobody took.
    pub(crate) fn finish(&self) -> Result<(), Error> {
        match self.parameters.first() {
            Some((name, _)) => {
                bail!("the origin's URL has a parameter `{name}` that is not supported")
            }
            None => Ok(()),
        }
    }

    /// The database's address without secrets, for messages.
    pub(crate) fn name(&self, hosts: &[Host]) -> String {
        let hosts = hosts.iter().map(Host::to_string).collect::<Vec<_>>().join(",");
        let user = self.user.as_ref().map(|user| format!("{user}@")).unwrap_or_default();
        let database = self.database.as_deref().unwrap_or("");
        format!("{}://{user}{hosts}/{database}", self.url.scheme())
    }
}

/// A name or a choice without its case and punctuation, since each client has its own: `ssl-mode`,
/// `sslMode`, `ssl_mode`.
pub(crate) fn plain(word: &str) -> String {
    word.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

/// An environment variable, unless it is empty.
pub(crate) fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_among(name: &str, names: &[&str]) -> bool {
    let name = plain(name);
    names.iter().any(|known| plain(known) == name)
}

fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}
