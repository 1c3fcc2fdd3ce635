//! Instants, from the ways that databases write them.

use std::sync::Arc;

use jiff::Timestamp;
use jiff::fmt::temporal::Pieces;
use jiff::tz::{self, TimeZone};
use snowshed::Call;

use super::row::{Cell, Row, Scalar};
use super::template::Template;
use super::{Database, Sink, Statement};
use crate::Error;
use crate::error::bail;
use crate::source::unbudgeted;

/// The time zone of values that have none, or the name of one that isn't known here.
#[derive(Clone)]
pub(super) struct Zone(pub(super) Result<TimeZone, String>);

impl Default for Zone {
    fn default() -> Self {
        Self(Ok(TimeZone::UTC))
    }
}

impl Zone {
    /// The instant that `text` names, if it names one. A date names its start.
    pub(super) fn parse(&self, text: &[u8]) -> Result<Option<Timestamp>, Error> {
        let Ok(pieces) = Pieces::parse(text) else { return Ok(None) };
        let civil = pieces.date().to_datetime(pieces.time().unwrap_or_default());
        Ok(match (pieces.to_numeric_offset(), &self.0) {
            (Some(offset), _) => offset.to_timestamp(civil).ok(),
            (None, Ok(zone)) => zone.to_timestamp(civil).ok(),
            (None, Err(name)) => {
                bail!("the database's time zone `{name}` is not known; set the origin's `timezone`")
            }
        })
    }

    /// As [`Zone::parse`], but also for the forms that frameworks keep in SQLite: with a space before
    /// the offset, with a zone's abbreviation after it or `UTC` in its place, or a number.
    pub(super) fn parse_loosely(&self, text: &str) -> Result<Option<Timestamp>, Error> {
        if let Some(instant) = self.parse(text.as_bytes())? {
            return Ok(Some(instant));
        }
        let mut words = text.split(' ');
        match (words.next(), words.next(), words.next()) {
            (Some(number), None, _) => Ok(number.parse().ok().and_then(Unit::instant)),
            (Some(date), Some(time), Some(offset)) => {
                let offset = if matches!(offset, "UTC" | "Z") { "+00" } else { offset };
                self.parse(format!("{date} {time}{offset}").as_bytes())
            }
            _ => Ok(None),
        }
    }

    /// The instant in a cell. Null and times too late to reckon with, such as `infinity`, give `None`.
    pub(super) fn instant(&self, cell: Cell<'_>) -> Result<Option<Timestamp>, Error> {
        let text = String::from_utf8_lossy(cell.text);
        let instant = match &*text {
            _ if cell.is(Scalar::Null) => return Ok(None),
            _ if text == "infinity" || text.starts_with("9999-12-3") => return Ok(None),
            _ if text.parse().is_ok_and(means_never) => return Ok(None),
            "-infinity" => Some(Timestamp::constant(1, 0)),
            _ => self.parse_loosely(&text)?,
        };
        match instant {
            Some(_) => Ok(instant),
            None => bail!("`{text:.40}` is not a time, or a number of seconds since 1970"),
        }
    }

    /// The zone's IANA name. A fixed offset goes by the name of a zone that has always had it.
    pub(super) fn name(&self) -> Option<String> {
        let zone = self.0.as_ref().ok()?;
        if let Some(name) = zone.iana_name() {
            return Some(name.into());
        }
        let (offset, since) = (zone.to_fixed_offset().ok()?, Timestamp::UNIX_EPOCH);
        let has_offset = |name: &String| {
            TimeZone::get(name).is_ok_and(|other| {
                other.to_offset(since) == offset && other.following(since).next().is_none()
            })
        };
        let names = tz::db().available().map(|name| name.to_string()).filter(has_offset);
        names.min_by_key(|name| !name.starts_with("Etc/GMT"))
    }
}

/// What a time that is kept as a number counts. All but Julian days count from 1970.
#[derive(Clone, Copy)]
pub(super) enum Unit {
    JulianDays,
    Seconds,
    Milliseconds,
    Microseconds,
    Nanoseconds,
}

/// The start of 1970, in milliseconds since the first Julian day.
const JULIAN_EPOCH: f64 = 210_866_760_000_000.0;
const DAY_MILLISECONDS: f64 = 86_400_000.0;

impl Unit {
    /// A number's size tells its unit, for any time from 1979 to 9999. Earlier times must be seconds
    /// or Julian days.
    pub(super) fn of(number: f64) -> Self {
        match number.abs() {
            _ if means_never(number) => Self::Seconds,
            _ if (1_721_059.5..5_373_484.5).contains(&number) => Self::JulianDays,
            ..2.6e11 => Self::Seconds,
            ..2.6e14 => Self::Milliseconds,
            ..2.6e17 => Self::Microseconds,
            _ => Self::Nanoseconds,
        }
    }

    /// An instant in this unit. A Julian day is rounded as SQLite's `julianday` rounds it.
    #[cfg(feature = "sqlite")]
    pub(super) fn count(self, time: Timestamp) -> f64 {
        match self {
            Self::JulianDays => (time.as_millisecond() as f64 + JULIAN_EPOCH) / DAY_MILLISECONDS,
            Self::Seconds => time.as_microsecond() as f64 / 1e6,
            Self::Milliseconds => time.as_microsecond() as f64 / 1e3,
            Self::Microseconds => time.as_microsecond() as f64,
            Self::Nanoseconds => time.as_nanosecond() as f64,
        }
    }

    fn instant(number: f64) -> Option<Timestamp> {
        let microseconds = match Self::of(number) {
            _ if number.is_nan() => return None,
            Self::JulianDays => (number * DAY_MILLISECONDS - JULIAN_EPOCH).round() * 1e3,
            Self::Seconds => number * 1e6,
            Self::Milliseconds => number * 1e3,
            Self::Microseconds => number,
            Self::Nanoseconds => number / 1e3,
        };
        Timestamp::from_microsecond(microseconds.round() as i64).ok()
    }
}

/// Whether a number is one that people write for "never", and that would otherwise fall in 2001.
fn means_never(number: f64) -> bool {
    [1e12, 1e15, 1e18].iter().any(|&power| (power - 1.0..=power).contains(&number))
}

impl Database {
    /// The zone in which times that have none are read.
    pub(super) async fn own_zone(self: &Arc<Self>, call: &Call) -> Result<Zone, Error> {
        let query = Arc::new(Template::plain("SELECT 1"));
        self.query(Statement::without_keys(&query, call.as_of()), Zone::default(), call).await
    }

    pub(crate) async fn zone_name(self: &Arc<Self>) -> Result<Option<String>, Error> {
        Ok(self.own_zone(&unbudgeted()).await?.name())
    }
}

impl Sink for Zone {
    fn start(&mut self, _: &[String], zone: &Zone) -> Result<(), Error> {
        self.clone_from(zone);
        Ok(())
    }

    fn row(&mut self, _: &Row) -> Result<(), Error> {
        Ok(())
    }
}
