//! The config file. Reading it checks all that can be checked without a connection.
//!
//! A setting that is left out stays `None` here, so that each default is written once, in the library.

mod build;
mod cache;
mod caller;
mod contact;
mod defences;
mod digest;
mod fixed;
mod follow;
mod origin;
mod reader;
mod server;
mod store;
mod text;
mod tls;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use snowshed::Timestamp;

use crate::callers::{Caller, Credential, KeySet};
pub(crate) use build::Built;
pub use cache::CacheConfig;
pub use contact::{NeededPermission, NodeAddress, read_token};
pub use defences::{ChangesConfig, CutoverConfig, FilterConfig};
use fixed::FixedSettings;
pub use follow::FollowConfig;
pub use origin::{CLIENT_URL, OriginConfig};
pub use reader::{ConfigError, Place};
use reader::{Result, Setting, from_environment, read_file};
pub(crate) use server::NEEDS_CALLERS;
pub use server::{LogFormat, ServerConfig};
pub use store::StoreConfig;

/// A checked config.
pub struct Config {
    /// The `server` table.
    pub server: ServerConfig,
    /// The `store` table.
    pub store: StoreConfig,
    /// The `origin.NAME` tables, in the file's order.
    pub origins: Vec<OriginConfig>,
    /// The `cache.NAME` tables, in the file's order.
    pub caches: Vec<CacheConfig>,
    pub(crate) callers: Vec<(Credential, Caller)>,
    /// One for each `jwks_url`.
    pub(crate) key_sets: Vec<Arc<KeySet>>,
    file: PathBuf,
    fixed: FixedSettings,
}

impl Config {
    /// Reads `file`, taking `${NAME}` from the process's environment.
    pub fn read(file: &Path) -> Result<Self> {
        Self::read_with(file, &from_environment)
    }

    /// Reads `file`, taking `${NAME}` from `env`. A reload takes it from the process's environment.
    pub fn read_with(file: &Path, env: &dyn Fn(&str) -> Option<String>) -> Result<Self> {
        read_file(file, env, |root| Self::from_root(file, root, None))
    }

    /// Reads its file as it is now. Origins, queries and keys that are the same are shared with this config, so
    /// their connections and all that is known of them stay.
    pub(crate) fn read_again(&self) -> Result<Self> {
        let file = &self.file;
        let mut next =
            read_file(file, &from_environment, |root| Self::from_root(file, root, Some(self)))?;
        next.fixed.check_same_as(&self.fixed, Place::file(file))?;
        // These may have been changed since the file was read.
        (next.server.resp, next.server.http) = (self.server.resp, self.server.http);
        if next.callers.is_empty()
            && ![next.server.resp, next.server.http].iter().all(|it| it.ip().is_loopback())
        {
            return Err(Place::file(file).error(NEEDS_CALLERS));
        }
        Ok(next)
    }

    fn from_root(file: &Path, root: &Setting, last: Option<&Self>) -> Result<Self> {
        let root = root.table(&["server", "store", "origin", "cache", "caller"])?;
        let mut origins = (root.named("origin")?.iter())
            .map(|(name, table)| {
                OriginConfig::read(name, table, last.map_or(&[], |it| &it.origins))
            })
            .collect::<Result<Vec<_>>>()?;
        let caches = (root.named("cache")?.iter())
            .map(|(name, table)| {
                CacheConfig::read(name, table, &origins, last.map_or(&[], |it| &it.caches))
            })
            .collect::<Result<Vec<_>>>()?;
        for (index, origin) in origins.iter_mut().enumerate() {
            let own = caches.iter().filter(|cache| cache.origin == index);
            origin.follow = origin.follow.take().and_then(|follow| follow.with(own));
        }
        let (callers, key_sets) =
            caller::read_all(&root.named("caller")?, &caches, last.map_or(&[], |it| &it.key_sets))?;
        let server = root.get("server", |table| ServerConfig::read(table, !callers.is_empty()))?;
        let store = root.get("store", StoreConfig::read)?;
        if caches.is_empty() {
            let cause =
                "there is no [cache.NAME] table; `snowshed init URL` prints a working config";
            return Err(Place::file(file).error(cause));
        }
        let store = store.unwrap_or_else(|| StoreConfig::embedded(Place::file(file)));
        let (file, fixed) = (file.into(), FixedSettings::read(&root)?);
        Ok(Self {
            server: server.unwrap_or_default(),
            store,
            origins,
            caches,
            callers,
            key_sets,
            file,
            fixed,
        })
    }

    /// The setting that names each certificate that a node presents, and when that ends.
    pub(crate) fn certificate_ends(&self) -> Vec<(String, Timestamp)> {
        let of_origin = |it: &OriginConfig| {
            (format!("origin.{}", it.name), it.origin.as_ref().and_then(|it| it.certificate_end()))
        };
        [
            ("server.tls".into(), self.server.certificate_end),
            ("store".into(), self.store.certificate_end),
        ]
        .into_iter()
        .chain(self.origins.iter().map(of_origin))
        .filter_map(|(setting, end)| Some((setting, end?)))
        .collect()
    }

    /// Fetches each `jwks_url`. Gives its host, and how many keys it has that can be used.
    pub async fn fetch_keys(
        &self,
    ) -> Vec<(String, std::result::Result<usize, snowshed::BoxError>)> {
        let fetch = async |keys: &Arc<KeySet>| (keys.url.to_string(), keys.fetch().await);
        futures_util::future::join_all(self.key_sets.iter().map(fetch)).await
    }

    /// The names of the `caller.NAME` tables.
    pub fn callers(&self) -> impl Iterator<Item = &str> {
        self.callers.iter().map(|(_, caller)| caller.name.as_str())
    }
}
