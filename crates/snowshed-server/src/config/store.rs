//! The `store` table.

use std::path::PathBuf;
use std::time::Duration;

use snowshed::{Shed, Timestamp};
use snowshed_origins::chain_end;

use super::reader::{Place, Result, Setting, configure};
use super::server::certificates;

/// How a node reaches its fleet.
pub struct StoreConfig {
    /// Where the table stands.
    pub place: Place,
    pub(super) certificate_end: Option<Timestamp>,
    redis: Option<String>,
    username: Option<String>,
    password: Option<String>,
    sentinel_password: Option<String>,
    ca_file: Option<PathBuf>,
    cert: Option<PathBuf>,
    key: Option<PathBuf>,
    namespace: Option<String>,
    liveness: Option<Duration>,
}

impl StoreConfig {
    pub(super) fn embedded(place: Place) -> Self {
        Self {
            place,
            certificate_end: None,
            redis: None,
            username: None,
            password: None,
            sentinel_password: None,
            ca_file: None,
            cert: None,
            key: None,
            namespace: None,
            liveness: None,
        }
    }

    pub(super) fn read(setting: &Setting) -> Result<Self> {
        let table = setting.table(&[
            "url",
            "username",
            "password",
            "sentinel_password",
            "ca_file",
            "cert",
            "key",
            "namespace",
            "liveness",
        ])?;
        // A fleet that quietly fell back to the embedded store would serve stale reads.
        let url = table.need("url")?;
        Ok(Self {
            place: url.place(),
            redis: Some(url.word()?),
            username: table.get("username", Setting::word)?,
            password: table.get("password", Setting::text)?,
            sentinel_password: table.get("sentinel_password", Setting::text)?,
            ca_file: table.get("ca_file", pem_file)?,
            cert: table.get("cert", pem_file)?,
            certificate_end: table.get("cert", certificates)?.and_then(|chain| chain_end(&chain)),
            key: table.get("key", pem_file)?,
            namespace: table
                .get("namespace", |name| name.checked_name("namespace", &name.word()?))?,
            liveness: table.get("liveness", liveness)?,
        })
    }

    /// Whether the table was left out, so that the fleet is this one process.
    pub fn is_embedded(&self) -> bool {
        self.redis.is_none()
    }

    /// A node on this store, with no cache yet. It must be called inside a tokio runtime.
    pub fn open(&self) -> Result<Shed> {
        self.open_with(None)
    }

    pub(crate) fn open_with(&self, memory: Option<usize>) -> Result<Shed> {
        let mut builder = Shed::builder();
        if let Some(bytes) = memory {
            builder = builder.memory(bytes);
        }
        let builder = configure!(
            builder,
            self,
            [redis, username, password, sentinel_password, ca_file, cert, key, namespace, liveness]
        );
        builder.build().map_err(|error| self.place.error(error))
    }
}

/// The path of a PEM file that can be read.
fn pem_file(setting: &Setting) -> Result<PathBuf> {
    // Taken as a path, a private key would be repeated in the error.
    if setting.word()?.contains("-----BEGIN") {
        return Err(setting.error("must be the path of a PEM file, not its text"));
    }
    setting.pem()?;
    setting.path()
}

fn liveness(setting: &Setting) -> Result<Duration> {
    let range = Duration::from_millis(200)..=Duration::from_secs(300);
    let liveness = Some(setting.duration()?).filter(|liveness| range.contains(liveness));
    liveness.ok_or_else(|| setting.error("must be from 200ms to 5m"))
}
