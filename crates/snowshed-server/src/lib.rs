//! The snowshed server: the caches of a config file, served over RESP and HTTP.
//!
//! ```no_run
//! # async fn serve() -> Result<(), snowshed::BoxError> {
//! use snowshed_server::{Config, Server};
//!
//! let server = Server::start(Config::read("snowshed.toml".as_ref())?).await?;
//! println!("RESP on {}", server.resp_addr());
//! server.shutdown().await;
//! # Ok(())
//! # }
//! ```
//!
//! Each module imports only from its own row of this table, or from those below it.
//!
//! | Modules | Job |
//! |---|---|
//! | `server`, `loaded`, `demo`, `port` | Start, reload and stop; accept connections |
//! | `resp`, `http` | The protocols |
//! | `metrics`, `status`, `troubles`, `config` | What the server reports, and what it is told |
//! | `invalidation`, `purge` | What both protocols ask of the fleet |
//! | `app`, `batch`, `routes`, `load_tokens` | What connections share, and the way from a key to its cache |
//! | `callers`, `buffers`, `body`, `histogram`, `stream`, `workers`, `reloads`, `limits` | Parts that know nothing of caches |

mod app;
mod batch;
mod body;
mod buffers;
mod callers;
mod config;
mod demo;
mod histogram;
mod http;
mod invalidation;
mod limits;
mod load_tokens;
mod loaded;
mod metrics;
mod port;
mod purge;
mod reloads;
mod resp;
mod routes;
mod server;
mod status;
mod stream;
mod troubles;
mod workers;

pub use config::{
    CLIENT_URL, CacheConfig, ChangesConfig, Config, ConfigError, CutoverConfig, FilterConfig,
    FollowConfig, LogFormat, NeededPermission, NodeAddress, OriginConfig, Place, ServerConfig,
    StoreConfig, read_token,
};
pub use demo::Demo;
pub use reloads::{ReloadError, Reloaded};
pub use server::{Server, StartError};
