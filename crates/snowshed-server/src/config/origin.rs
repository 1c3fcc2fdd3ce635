//! The `origin.NAME` tables.

use std::time::Duration;

use snowshed::{OriginBuilder, Shed};
use snowshed_origins::{Origin, OriginSettings, anchor_url};

use super::digest::Digest;
use super::follow::FollowConfig;
use super::reader::{Place, Result, Setting, Table, configure};

/// The `url` of an origin whose caches are loaded by the clients that claim their keys.
pub const CLIENT_URL: &str = "client://";

/// The settings that can change while its caches and connections stay.
const BESIDE_THE_CONNECTION: &[&str] =
    &["max_concurrency", "max_per_second", "timeout", "queue_wait", "follow", "max_lag"];

/// An origin and its budget.
pub struct OriginConfig {
    /// The `NAME` of its table.
    pub name: String,
    /// Where the table stands.
    pub place: Place,
    /// The origin, which connects at its first call. `None` for `client://`.
    pub origin: Option<Origin>,
    /// Where each of its `replicas` stands.
    pub replicas: Vec<Place>,
    /// Its `follow`, if that is on and some cache follows.
    pub follow: Option<FollowConfig>,
    /// Of its name and its connection.
    pub(super) digest: Digest,
    max_concurrency: Option<usize>,
    max_per_second: Option<u32>,
    timeout: Option<Duration>,
    queue_wait: Option<Duration>,
}

impl OriginConfig {
    pub(super) fn read(name: &str, setting: &Setting, last: &[Self]) -> Result<Self> {
        let table = setting.table(&[
            "url",
            "max_concurrency",
            "max_per_second",
            "timeout",
            "queue_wait",
            "timezone",
            "headers",
            "follow",
            "max_lag",
            "replicas",
            "lagging",
        ])?;
        let digest = table.digest_of(|name| !BESIDE_THE_CONNECTION.contains(&name));
        let origin = match last.iter().find(|last| last.digest == digest) {
            Some(same) => same.origin.clone(),
            None => open(&table)?,
        };
        Ok(Self {
            name: setting.checked_name("origin name", name)?,
            place: setting.place(),
            follow: FollowConfig::read(&table, origin.as_ref())?,
            origin,
            digest,
            replicas: table
                .get("replicas", |list| list.list(|url| Ok(url.place())))?
                .unwrap_or_default(),
            max_concurrency: table.get("max_concurrency", |n| n.number(1..=10_000))?,
            max_per_second: table.get("max_per_second", |n| n.number(1..=10_000_000))?,
            timeout: table.get("timeout", Setting::duration)?,
            queue_wait: table.get("queue_wait", Setting::duration)?,
        })
    }

    pub(super) fn budget(&self, shed: &Shed) -> OriginBuilder {
        let builder = match &self.origin {
            Some(origin) => origin.identify(shed.origin(&self.name)),
            None => shed.origin(&self.name),
        };
        configure!(builder, self, [max_concurrency, max_per_second, timeout, queue_wait])
    }
}

fn open(table: &Table) -> Result<Option<Origin>> {
    let url = table.need("url")?;
    if url.word()?.to_ascii_lowercase().starts_with("client:") {
        if !url.word()?.eq_ignore_ascii_case(CLIENT_URL) {
            return Err(url.error(format_args!("write `{CLIENT_URL}`, with nothing after it")));
        }
        table.refuse(
            &["timezone", "headers", "replicas", "lagging"],
            "does not apply to a client:// origin",
        )?;
        return Ok(None);
    }
    // Opening after each setting lays an error at the line that causes it.
    let open = |settings: &OriginSettings, added: &Setting| {
        Origin::open(settings).map_err(|error| added.error(error))
    };
    let anchored = anchor_url(&url.word()?, url.folder());
    let mut settings = OriginSettings { url: anchored, ..OriginSettings::default() };
    let mut origin = open(&settings, url)?;
    if let Some(timezone) = table.find("timezone") {
        settings.timezone = Some(timezone.word()?);
        origin = open(&settings, timezone)?;
    }
    for (name, value) in table.named("headers")? {
        settings.headers.insert(name.into(), value.word()?);
        origin = open(&settings, &value)?;
    }
    let replicas = table.get("replicas", |list| list.list(|url| Ok((url.word()?, url.place()))))?;
    for (url, place) in replicas.unwrap_or_default() {
        settings.replicas.push(url);
        origin = Origin::open(&settings).map_err(|error| place.error(error))?;
    }
    if let Some(lagging) = table.find("lagging") {
        settings.lagging = lagging.flag()?;
        origin = open(&settings, lagging)?;
    }
    Ok(Some(origin))
}
