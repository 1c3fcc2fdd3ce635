//! The config file. Reading it checks all that can be checked without a connection.
//!
//! A setting that is left out stays `None` here, so that each default is written once, in the library.

mod cache;
mod caller;
mod contact;
mod defences;
mod follow;
mod origin;
mod reader;
mod server;
mod store;
mod text;
mod tls;

use std::path::Path;

use snowshed::Shed;

use crate::callers::{Caller, Credential};
use crate::routes::Routes;
pub use cache::CacheConfig;
pub use contact::{NeededPermission, NodeAddress, read_token};
pub use defences::{ChangesConfig, CutoverConfig, FilterConfig};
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
}

impl Config {
    /// Reads `file`, taking `${NAME}` from the process's environment.
    pub fn read(file: &Path) -> Result<Self> {
        Self::read_with(file, &from_environment)
    }

    /// Reads `file`, taking `${NAME}` from `env`.
    pub fn read_with(file: &Path, env: &dyn Fn(&str) -> Option<String>) -> Result<Self> {
        read_file(file, env, |root| Self::from_root(file, root))
    }

    fn from_root(file: &Path, root: &Setting) -> Result<Self> {
        let root = root.table(&["server", "store", "origin", "cache", "caller"])?;
        let mut origins = (root.named("origin")?.iter())
            .map(|(name, table)| OriginConfig::read(name, table))
            .collect::<Result<Vec<_>>>()?;
        let caches = (root.named("cache")?.iter())
            .map(|(name, table)| CacheConfig::read(name, table, &origins))
            .collect::<Result<Vec<_>>>()?;
        for (index, origin) in origins.iter_mut().enumerate() {
            let own = caches.iter().filter(|cache| cache.origin == index);
            let followed = own.filter_map(CacheConfig::followed).collect();
            origin.follow = origin.follow.take().and_then(|follow| follow.with(followed));
        }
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

    /// Builds the origins, caches and followers on `shed`.
    pub(crate) fn build_routes(&self, shed: &Shed) -> Result<Routes> {
        let budgets: Vec<_> = self.origins.iter().map(|origin| origin.budget(shed)).collect();
        let mut routes = Vec::new();
        for (index, cache) in self.caches.iter().enumerate() {
            routes.push(cache.route(index, shed, &budgets[cache.origin])?);
        }
        let routes = Routes::new(routes);
        for (origin, budget) in self.origins.iter().zip(&budgets) {
            origin.follow.iter().for_each(|follow| follow.start(shed, budget, &routes));
        }
        Ok(routes)
    }

    /// Finds the settings that the library would refuse when a server starts. It does no I/O, since
    /// the caches are built on a runtime that never runs.
    pub fn try_building(&self) -> Result<()> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build();
        let runtime = runtime.map_err(|error| self.store.place.error(error))?;
        let built = {
            let _context = runtime.enter();
            self.build_routes(&Shed::embedded()).map(drop)
        };
        runtime.shutdown_background();
        built
    }

    /// The names of the `caller.NAME` tables.
    pub fn callers(&self) -> impl Iterator<Item = &str> {
        self.callers.iter().map(|(_, caller)| caller.name.as_str())
    }
}
