//! Instants, from the ways that databases write them.

use jiff::Timestamp;
use jiff::fmt::temporal::Pieces;
use jiff::tz::TimeZone;

use super::row::{Cell, Scalar, Type};
use crate::Error;
use crate::error::bail;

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

    /// The instant in a cell. A number counts seconds from 1970. Null and times too late to reckon
    /// with, such as `infinity`, give `None`.
    pub(super) fn instant(&self, cell: Cell<'_>) -> Result<Option<Timestamp>, Error> {
        let text = String::from_utf8_lossy(cell.text);
        let instant = match cell.kind {
            Type::Scalar(Scalar::Null) => return Ok(None),
            Type::Scalar(Scalar::Int | Scalar::Decimal | Scalar::Float) => {
                let seconds = text.parse::<f64>().ok();
                seconds.and_then(|seconds| Timestamp::from_microsecond((seconds * 1e6) as i64).ok())
            }
            _ if text == "infinity" || text.starts_with("9999-12-3") => return Ok(None),
            _ if text == "-infinity" => Some(Timestamp::constant(1, 0)),
            _ => self.parse(cell.text)?,
        };
        match instant {
            Some(_) => Ok(instant),
            None => bail!("`{text:.40}` is not a time, or a number of seconds since 1970"),
        }
    }
}
