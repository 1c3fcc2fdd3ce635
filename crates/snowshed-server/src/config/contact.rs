//! What a node's config says about reaching that node. The rest is left unread, so an operator's shell
//! needs none of the variables that hold the database's or Redis's password.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;

use rustls::pki_types::CertificateDer;

use super::reader::{Place, Result, Setting, from_environment, read_file};
use super::server::{ServerConfig, address, certificates};

/// A node's HTTP port.
pub struct NodeAddress {
    /// `http://` or `https://`, and an address that this machine can connect to.
    pub url: String,
    /// The certificate that the port presents, if it speaks TLS.
    pub certificate: Option<CertificateDer<'static>>,
}

/// What a caller must be allowed to do.
#[derive(Clone, Copy)]
pub struct NeededPermission<'a> {
    /// A word of `can`.
    pub permission: &'static str,
    /// The cache's name, or `None` for every cache.
    pub cache: Option<&'a str>,
}

impl NodeAddress {
    /// Reads `server.http` and `server.tls.cert`.
    pub fn read(file: &Path) -> Result<Self> {
        read_file(file, &from_environment, |root| {
            let http = match root.at(&["server", "http"]) {
                Some(setting) => fixed_address(&setting)?,
                None => ServerConfig::default().http,
            };
            let chain =
                root.at(&["server", "tls", "cert"]).as_ref().map(certificates).transpose()?;
            let certificate = chain.and_then(|chain| chain.into_iter().next());
            let scheme = if certificate.is_some() { "https" } else { "http" };
            Ok(Self { url: format!("{scheme}://{http}"), certificate })
        })
    }
}

fn fixed_address(setting: &Setting) -> Result<SocketAddr> {
    let mut address = address(setting)?;
    match address {
        _ if address.port() == 0 => return Err(setting.error("has no fixed port; give --url")),
        _ if !address.ip().is_unspecified() => {}
        SocketAddr::V4(_) => address.set_ip(Ipv4Addr::LOCALHOST.into()),
        SocketAddr::V6(_) => address.set_ip(Ipv6Addr::LOCALHOST.into()),
    }
    Ok(address)
}

/// The token of a caller that has the `needed` permission, preferring one that sees every cache.
/// `None` if the config has no callers.
pub fn read_token(file: &Path, needed: Option<NeededPermission<'_>>) -> Result<Option<String>> {
    read_file(file, &from_environment, |root| {
        let callers = root.at(&["caller"]).map(|callers| callers.entries()).transpose()?;
        let mut callers = callers.unwrap_or_default();
        if callers.is_empty() {
            return Ok(None);
        }
        callers.retain(|(_, caller)| needed.is_none_or(|needed| is_allowed(caller, needed)));
        callers.sort_by_key(|(_, caller)| caller.at(&["caches"]).is_some());

        let detail = needed.map(|NeededPermission { permission, cache }| {
            format!(
                " and `{permission}` on {} cache",
                if cache.is_some() { "this" } else { "every" }
            )
        });
        let cause = format!("no caller has a `token`{}", detail.unwrap_or_default());
        let mut error = Place::file(file).error(cause);
        for token in callers.iter().filter_map(|(_, caller)| caller.at(&["token"])) {
            match token.word() {
                Ok(token) => return Ok(Some(token)),
                // Its variable is not set in this shell, but another caller's may be.
                Err(unset) => error = unset,
            }
        }
        Err(error)
    })
}

fn is_allowed(caller: &Setting, NeededPermission { permission, cache }: NeededPermission) -> bool {
    let has = |list: Setting, wanted: &str| {
        list.list(|item| Ok(item.word().ok()))
            .is_ok_and(|words| words.contains(&Some(wanted.into())))
    };
    caller.at(&["can"]).is_some_and(|can| has(can, permission))
        && caller.at(&["caches"]).is_none_or(|caches| cache.is_some_and(|it| has(caches, it)))
}
