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

mod app;
mod batch;
mod body;
mod buffers;
mod callers;
mod config;
mod demo;
mod http;
mod limits;
mod metrics;
mod net;
mod resp;
mod routes;
mod server;
mod status;

pub use config::{
    CacheConfig, ChangesConfig, Config, ConfigError, CutoverConfig, FilterConfig, OriginConfig,
    Place, ServerConfig, StoreConfig, expand, read_text,
};
pub use demo::Demo;
pub use server::{Server, StartError};
