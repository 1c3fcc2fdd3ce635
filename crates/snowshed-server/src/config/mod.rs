//! The config file. Reading it checks all that can be checked without a connection.
//!
//! A setting that is left out stays `None` here, so that each default is written once, in the library.

mod cache;
mod caller;
mod defences;
mod origin;
mod reader;
mod server;
mod store;
mod text;
mod tls;

use std::path::Path;

use snowshed::Shed;

use crate::callers::{Caller, Credential};
pub use cache::CacheConfig;
pub use defences::{ChangesConfig, CutoverConfig, FilterConfig};
pub use origin::OriginConfig;
pub use reader::{ConfigError, Place};
use reader::{Document, Result};
pub(crate) use server::NEEDS_CALLERS;
pub use server::ServerConfig;
pub use store::StoreConfig;
pub use text::{expand, read_text};

/// Calls each builder method for which the config has a value.
macro_rules! configure {
    ($builder:expr, $config:expr, [$($setting:ident),+]) => {{
        let mut builder = $builder;
        $(if let Some(value) = &$config.$setting {
            builder = builder.$setting(Clone::clone(value));
        })+
        builder
    }};
}
use configure;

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
}

impl Config {
    /// Reads `file`, taking `${NAME}` from the process's environment.
    pub fn read(file: &Path) -> Result<Self> {
        Self::read_with(file, &|name| std::env::var(name).ok())
    }

    /// Reads `file`, taking `${NAME}` from `env`.
    pub fn read_with(file: &Path, env: &dyn Fn(&str) -> Option<String>) -> Result<Self> {
        let text = text::read_text(file).map_err(|cause| Place::file(file).error(cause))?;
        // A multi-line query must not get another `version` from the way its file was saved.
        let document = Document { file, text: &text.replace("\r\n", "\n"), env };
        let parsed = document.parse()?;
        let root =
            document.root(&parsed).table(&["server", "store", "origin", "cache", "caller"])?;

        let origins = (root.named("origin")?.iter())
            .map(|(name, table)| OriginConfig::read(name, table))
            .collect::<Result<Vec<_>>>()?;
        let caches = (root.named("cache")?.iter())
            .map(|(name, table)| CacheConfig::read(name, table, &origins))
            .collect::<Result<Vec<_>>>()?;
        let callers = caller::read_all(&root.named("caller")?, &caches)?;
        let server = root.get("server", |table| ServerConfig::read(table, !callers.is_empty()))?;
        let store = root.get("store", StoreConfig::read)?;
        if caches.is_empty() {
            let cause =
                "there is no [cache.NAME] table; `snowshed init URL` prints a working config";
            return Err(Place::file(file).error(cause));
        }
        let store = store.unwrap_or_else(|| StoreConfig::embedded(Place::file(file)));
        Ok(Self { server: server.unwrap_or_default(), store, origins, caches, callers })
    }

    /// Finds the settings that the library would refuse when a server starts. It does no I/O, since
    /// the caches are built on a runtime that never runs.
    pub fn try_building(&self) -> Result<()> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build();
        let runtime = runtime.map_err(|error| self.store.place.error(error))?;
        let built = {
            let _context = runtime.enter();
            let shed = Shed::embedded();
            let budgets: Vec<_> = self.origins.iter().map(|origin| origin.budget(&shed)).collect();
            let mut caches = self.caches.iter().enumerate();
            caches.try_for_each(|(index, cache)| {
                cache.route(index, &shed, &budgets[cache.origin]).map(drop)
            })
        };
        runtime.shutdown_background();
        built
    }

    /// The names of the `caller.NAME` tables.
    pub fn callers(&self) -> impl Iterator<Item = &str> {
        self.callers.iter().map(|(_, caller)| caller.name.as_str())
    }
}
