//! One small document that is fetched now and then, such as an issuer's keys.

use std::collections::BTreeMap;

use hyper::StatusCode;
use url::{Host, Position, Url};

use super::Service;
use super::body::Body;
use crate::Error;
use crate::error::bail;

/// A URL whose answer can be trusted: `https://`, or `http://` on this machine. As for an origin, its
/// `sslrootcert` names an authority to trust. It displays as its scheme and host.
#[derive(PartialEq)]
pub struct Download {
    /// All but the path and the server's own parameters.
    service: String,
    path: String,
    name: String,
}

impl Download {
    /// Checks the URL, with no I/O.
    pub fn new(url: &str) -> Result<Self, Error> {
        let url = Url::parse(url).map_err(|error| Error::new(format!("is not a URL ({error})")))?;
        let is_local = match url.host() {
            Some(Host::Ipv4(address)) => address.is_loopback(),
            Some(Host::Ipv6(address)) => address.is_loopback(),
            name => name == Some(Host::Domain("localhost")),
        };
        if !(url.scheme() == "https" || url.scheme() == "http" && is_local) {
            bail!("must start with https://, unless its host is this machine");
        }
        let (ours, theirs): (Vec<_>, Vec<_>) =
            url.query().unwrap_or("").split('&').partition(|pair| pair.starts_with("ssl"));
        let service = format!("{}/?{}", &url[..Position::BeforePath], ours.join("&"));
        let path = format!("{}?{}", url.path(), theirs.join("&")).trim_end_matches('?').into();
        let name = Service::new(&service, &BTreeMap::new())?.name;
        Ok(Self { service, path, name })
    }

    /// The document, on a connection of its own. Any status but 200 is an error.
    pub async fn get(&self, max_bytes: usize) -> Result<Vec<u8>, Error> {
        let mut response = Service::new(&self.service, &BTreeMap::new())?.get(&self.path).await?;
        if response.status() != StatusCode::OK {
            bail!("{self} answered {}", response.status());
        }
        let document = Body::up_to(&mut response, max_bytes).await?;
        document.ok_or_else(|| Error::new(format!("{self} sent more than {max_bytes} bytes")))
    }
}

impl std::fmt::Display for Download {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&self.name)
    }
}
