//! The `filter`, `cutover` and `changes` tables of a cache.

use std::time::Duration;

use jiff::tz::TimeZone;
use snowshed::{Changes, Cutover, Filter, FilterKind};
use snowshed_origins::{ChangeFeed, KeyScan, ReadyCheck, Source};

use super::reader::{Place, Result, Setting, configure};
use crate::routes::Key;

pub(super) const NOT_FOR_CLIENTS: &str =
    "does not apply to a client:// origin, whose values come from SHED.FILL";

/// A cache's filter.
pub struct FilterConfig {
    /// Where `keys` stands.
    pub place: Place,
    /// The query or path in `keys`.
    pub scan: KeyScan,
    kind: Option<FilterKind>,
    false_positive_rate: Option<f64>,
    rebuild: Option<Duration>,
    timeout: Option<Duration>,
}

impl FilterConfig {
    pub(super) fn read(setting: &Setting, source: &Source) -> Result<Self> {
        let table =
            setting.table(&["keys", "kind", "false_positive_rate", "rebuild", "timeout"])?;
        let keys = table.need("keys")?;
        let kinds = [
            ("bloom", FilterKind::Bloom),
            ("counting", FilterKind::Counting),
            ("cuckoo", FilterKind::Cuckoo),
        ];
        Ok(Self {
            place: keys.place(),
            scan: source.key_scan(&keys.word()?).map_err(|error| keys.error(error))?,
            kind: table.get("kind", |kind| kind.choice("kind", &kinds))?,
            false_positive_rate: table.get("false_positive_rate", |n| n.number(1e-6..=0.5))?,
            rebuild: table.get("rebuild", Setting::duration)?,
            timeout: table.get("timeout", Setting::duration)?,
        })
    }

    pub(super) fn build(&self) -> Filter<Key> {
        configure!(self.scan.filter(), self, [kind, false_positive_rate, rebuild, timeout])
    }
}

/// A cache's scheduled cutover.
pub struct CutoverConfig {
    /// Where the table stands.
    pub place: Place,
    /// The schedule, which can list its upcoming instants.
    pub schedule: Cutover,
    /// The query or path in `ready`.
    pub ready: Option<ReadyCheck>,
    hold: Option<Duration>,
}

impl CutoverConfig {
    pub(super) fn read(setting: &Setting, source: Option<&Source>) -> Result<Self> {
        let table = setting.table(&["schedule", "timezone", "hold", "ready"])?;
        let schedule = match (table.need("schedule"), table.find("ready")) {
            (Err(_), Some(ready)) => {
                Err(ready.error("applies only to scheduled cutovers, so it needs a `schedule`"))
            }
            (schedule, _) => schedule,
        }?;
        let zone = table.find("timezone").ok_or_else(|| {
            schedule.error(r#"needs a `timezone` beside it, such as "UTC" or "Asia/Shanghai""#)
        })?;
        let timezone = zone.word()?;
        if TimeZone::get(&timezone).is_err() {
            return Err(zone.error(r#"unknown time zone; expected a name such as "Asia/Shanghai""#));
        }
        let ready = |ready: &Setting| {
            let source = source.ok_or_else(|| ready.error(NOT_FOR_CLIENTS))?;
            source.ready_check(&ready.word()?).map_err(|error| ready.error(error))
        };
        Ok(Self {
            place: setting.place(),
            schedule: Cutover::new(&schedule.word()?, &timezone).map_err(|e| schedule.error(e))?,
            ready: table.get("ready", ready)?,
            hold: table.get("hold", Setting::duration_or_zero)?,
        })
    }

    pub(super) fn build(&self) -> Cutover {
        let cutover = configure!(self.schedule.clone(), self, [hold]);
        match self.ready.clone() {
            Some(ready) => cutover.ready(move |call| ready.run(call)),
            None => cutover,
        }
    }
}

/// A cache's poll for changed rows.
pub struct ChangesConfig {
    /// Where `query` stands.
    pub place: Place,
    /// The query.
    pub feed: ChangeFeed,
    every: Option<Duration>,
    overlap: Option<Duration>,
}

impl ChangesConfig {
    pub(super) fn read(setting: &Setting, source: &Source) -> Result<Self> {
        let table = setting.table(&["query", "every", "overlap"])?;
        let query = table.need("query")?;
        Ok(Self {
            place: query.place(),
            feed: source.change_feed(&query.word()?).map_err(|error| query.error(error))?,
            every: table.get("every", Setting::duration)?,
            overlap: table.get("overlap", Setting::duration_or_zero)?,
        })
    }

    pub(super) fn build(&self) -> Changes<Key> {
        let feed = self.feed.clone();
        configure!(Changes::new(move |since, call| feed.run(since, call)), self, [every, overlap])
    }
}
