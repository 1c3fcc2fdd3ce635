//! What a node's config says about reaching it. The rest is left unread, so an operator's shell
//! needs none of the variables that hold the database's or Redis's password.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::{Path, PathBuf};

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use snowshed::BoxError;
use snowshed_server::{ServerConfig, expand, read_text};
use toml::{Table, Value};

use super::Need;

pub struct NodeConfig {
    file: PathBuf,
    root: Value,
}

impl NodeConfig {
    pub fn read(file: &Path) -> Result<Self, BoxError> {
        let name = file.display();
        let text = read_text(file).map_err(|cause| format!("{name}: {cause}"))?;
        // The whole error would quote the line, which may hold a secret.
        let root: Table = toml::from_str(&text).map_err(|error| {
            format!("{name}: {}; `snowshed check` shows the line", error.message())
        })?;
        Ok(Self { file: file.into(), root: Value::Table(root) })
    }

    pub fn url(&self) -> Result<String, BoxError> {
        let mut address: SocketAddr = match self.text(&["server", "http"])? {
            Some(text) => (text.replacen("localhost:", "127.0.0.1:", 1).parse().ok())
                .filter(|address: &SocketAddr| address.port() != 0)
                .ok_or_else(|| self.error("`server.http` is no fixed address; give --url"))?,
            None => ServerConfig::default().http,
        };
        match address {
            _ if !address.ip().is_unspecified() => {}
            SocketAddr::V4(_) => address.set_ip(Ipv4Addr::LOCALHOST.into()),
            SocketAddr::V6(_) => address.set_ip(Ipv6Addr::LOCALHOST.into()),
        }
        let scheme = if self.find(&["server", "tls"]).is_some() { "https" } else { "http" };
        Ok(format!("{scheme}://{address}"))
    }

    pub fn certificate(&self) -> Result<Option<CertificateDer<'static>>, BoxError> {
        let Some(mut pem) = self.text(&["server", "tls", "cert"])? else { return Ok(None) };
        let failed = |cause: String| self.error(&format!("server.tls.cert: {cause}"));
        if !pem.contains("-----BEGIN") {
            pem = read_text(&self.file.parent().unwrap_or(Path::new("")).join(pem))
                .map_err(failed)?;
        }
        let pem = pem.lines().map(str::trim).collect::<Vec<_>>().join("\n");
        let certificate = CertificateDer::from_pem_slice(pem.as_bytes());
        Ok(Some(certificate.map_err(|error| failed(error.to_string()))?))
    }

    /// The token of a caller that meets `need`, and sees the most caches. `None` if there are no callers.
    pub fn token(&self, need: Option<Need>) -> Result<Option<String>, BoxError> {
        let callers = self.find(&["caller"]).and_then(Value::as_table);
        let Some(callers) = callers.filter(|callers| !callers.is_empty()) else { return Ok(None) };
        let lists = |caller: &Value, setting, wanted| {
            let items = caller.get(setting)?.as_array()?;
            Some(items.iter().any(|item| item.as_str() == Some(wanted)))
        };
        let meets = |caller, Need { permission, cache }| {
            lists(caller, "can", permission) == Some(true)
                && lists(caller, "caches", cache) != Some(false)
        };
        let mut fitting: Vec<_> = callers
            .iter()
            .filter(|(_, caller)| need.is_none_or(|need| meets(caller, need)))
            .collect();
        fitting.sort_by_key(|(_, caller)| caller.get("caches").is_some());

        let permission = need.map(|need| format!(" and `{}` on this cache", need.permission));
        let permission = permission.unwrap_or_default();
        let mut error = self.error(&format!("no caller has a `token`{permission}"));
        for (name, _) in fitting {
            match self.text(&["caller", name, "token"]) {
                Ok(Some(token)) => return Ok(Some(token)),
                Ok(None) => {}
                Err(unset) => error = unset,
            }
        }
        Err(error)
    }

    fn find(&self, path: &[&str]) -> Option<&Value> {
        path.iter().try_fold(&self.root, |table, name| table.get(name))
    }

    fn text(&self, path: &[&str]) -> Result<Option<String>, BoxError> {
        let Some(value) = self.find(path) else { return Ok(None) };
        let text = value.as_str().ok_or_else(|| "expected text in quotes".to_owned());
        match text.and_then(|text| expand(text, &|name| std::env::var(name).ok())) {
            Ok(text) => Ok(Some(text.trim().into())),
            Err(cause) => Err(self.error(&format!("{}: {cause}", path.join(".")))),
        }
    }

    fn error(&self, cause: &str) -> BoxError {
        format!("{}: {cause}", self.file.display()).into()
    }
}
