//! The URL of a networked origin. Errors never quote it, since it may hold a password.

use std::collections::BTreeMap;

use percent_encoding::percent_decode_str;
use url::{Host, Url};

use crate::Error;
use crate::error::bail;

/// A URL's parts, decoded. Drivers take the parameters they know, and refuse the rest.
pub(crate) struct Address {
    pub(crate) url: Url,
    pub(crate) host: String,
    pub(crate) port: u16,
    pub(crate) user: Option<String>,
    pub(crate) password: Option<String>,
    pub(crate) database: Option<String>,
    parameters: BTreeMap<String, String>,
}

impl Address {
    pub(crate) fn parse(text: &str, default_port: u16) -> Result<Self, Error> {
        const HINT: &str = "percent-encode any `@`, `/`, `?` or `#` in a password";
        // `user@/database?host=/run/postgresql` is usual, though not a URL by the standard.
        let url = Url::parse(&text.replacen("@/", "@localhost/", 1))
            .map_err(|error| Error::new(format!("the origin's URL is wrong ({error}); {HINT}")))?;
        let pairs = url.query().unwrap_or("").split('&').filter(|pair| !pair.is_empty());
        let parameters: BTreeMap<_, _> = pairs
            .map(|pair| pair.split_once('=').unwrap_or((pair, "")))
            .map(|(name, value)| (decode(name), decode(value)))
            .collect();
        // The tail of a password that was cut at such a character would be shown as a name.
        let cut = url.path().contains('@') || parameters.keys().any(|name| name.contains('@'));
        if url.fragment().is_some() || (cut && !url.scheme().starts_with("http")) {
            bail!("the origin's URL is ambiguous; {HINT}");
        }
        let given = |text: &str| (!text.is_empty()).then(|| decode(text));
        Ok(Self {
            host: match url.host() {
                Some(Host::Ipv6(address)) => address.to_string(),
                _ => url.host_str().and_then(given).unwrap_or_else(|| "localhost".into()),
            },
            port: url.port_or_known_default().unwrap_or(default_port),
            user: given(url.username()),
            password: url.password().and_then(given),
            database: given(url.path().trim_start_matches('/')),
            parameters,
            url,
        })
    }

    /// Takes out the parameter that has one of these names.
    pub(crate) fn take(&mut self, names: &[&str]) -> Option<String> {
        names.iter().filter_map(|name| self.parameters.remove(*name)).last()
    }

    /// Refuses the parameters that nobody took.
    pub(crate) fn finish(&self) -> Result<(), Error> {
        match self.parameters.keys().next() {
            Some(name) => bail!("the origin's URL has a parameter `{name}` that is not supported"),
            None => Ok(()),
        }
    }

    /// The database's address without secrets, for messages.
    pub(crate) fn name(&self) -> String {
        let Self { host, port, .. } = self;
        let host = if host.contains(':') { format!("[{host}]") } else { host.clone() };
        let user = self.user.as_ref().map(|user| format!("{user}@")).unwrap_or_default();
        let database = self.database.as_deref().unwrap_or("");
        format!("{}://{user}{host}:{port}/{database}", self.url.scheme())
    }
}

fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}
