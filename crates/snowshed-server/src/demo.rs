//! A small shop in a temporary SQLite file, to try the server with no set-up.

use std::path::PathBuf;

use snowshed::BoxError;
use snowshed_origins::Origin;
use tempfile::TempDir;

use crate::config::{Config, ConfigError};

/// The demo's database and config. Dropping it deletes them.
pub struct Demo {
    folder: TempDir,
}

impl Demo {
    /// Generates the shop, and writes a config for it.
    pub async fn create() -> Result<Self, BoxError> {
        let demo = Self { folder: TempDir::with_prefix("snowshed-demo-")? };
        std::fs::write(demo.config_file(), include_str!("../assets/demo.toml"))?;
        let origin = Origin::from_url(&format!("sqlite://{}", demo.database().display()))?;
        origin.execute(include_str!("../assets/demo.sql")).await?;
        Ok(demo)
    }

    /// The SQLite file.
    pub fn database(&self) -> PathBuf {
        self.folder.path().join("shop.db")
    }

    /// The config's file, which is an example to copy.
    pub fn config_file(&self) -> PathBuf {
        self.folder.path().join("snowshed.toml")
    }

    /// The config, read from that file.
    pub fn config(&self) -> Result<Config, ConfigError> {
        Config::read(&self.config_file())
    }
}
