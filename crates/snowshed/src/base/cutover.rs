//! A schedule of cutovers: a cron line in a time zone. A local time that the clocks skip fires at the
//! next valid instant, and one that they repeat fires once, the first time.

use std::sync::Arc;
use std::time::Duration;

use croner::Cron;
use croner::parser::{CronParser, Seconds, Year};
use futures_util::future::BoxFuture;
use jiff::civil::DateTime;
use jiff::tz::{AmbiguousOffset, TimeZone};
use jiff::{SignedDuration, Timestamp, ZonedDateTime};

use super::{BoxError, Call, Error};

type Ready = Arc<dyn Fn(Call) -> BoxFuture<'static, Result<bool, BoxError>> + Send + Sync>;

/// Instants at which all of a cache's values end, by the store's clock.
///
/// The origin must do one of three things: honour `as_of`, say when it is [`ready`](Cutover::ready),
/// or change within [`hold`](Cutover::hold) of the instant.
#[derive(Clone)]
#[must_use]
pub struct Cutover {
    /// The schedule and the time zone, as they were given.
    pub(crate) text: (String, String),
    cron: Cron,
    zone: TimeZone,
    pub(crate) hold: Option<Duration>,
    pub(crate) ready: Option<Ready>,
}

impl Cutover {
    /// `schedule` has five cron fields, or six with seconds first; Sunday is 0 or 7. `timezone` is an
    /// IANA name such as `Europe/Berlin`.
    pub fn new(schedule: &str, timezone: &str) -> Result<Self, Error> {
        let bad = |cause: &dyn std::fmt::Display| {
            Error::invalid(format_args!("the schedule {schedule:?} {cause}"))
        };
        let parser =
            CronParser::builder().seconds(Seconds::Optional).year(Year::Disallowed).build();
        let cron = parser
            .parse(schedule)
            .map_err(|error| bad(&format_args!("is not a cron line: {error}")))?;
        let zone = TimeZone::get(timezone.trim())
            .ok()
            .filter(|zone| !zone.is_unknown())
            .ok_or_else(|| {
                Error::invalid(format_args!(
                    "the time zone {timezone:?} is unknown; use an IANA name such as Europe/Berlin"
                ))
            })?;
        let cutover =
            Self { text: (schedule.into(), timezone.into()), cron, zone, hold: None, ready: None };
        cutover.next_after(Timestamp::now()).ok_or_else(|| bad(&"never fires"))?;
        Ok(cutover)
    }

    /// How far from the instant the origin's data may change. Requests wait for that long after it, and
    /// loads that end that close before it are answered only then. The default is a second, or none
    /// with `as_of` or `ready`.
    pub fn hold(mut self, hold: Duration) -> Self {
        self.hold = Some(hold);
        self
    }

    /// Asks the origin whether the data of the period that starts at [`Call::as_of`] is in. Until it
    /// is, reads wait for `queue_wait` and then fail with [`Error::NotReady`].
    pub fn ready<F, E>(mut self, ask: impl Fn(Call) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<bool, E>> + Send + 'static,
        E: Into<BoxError>,
    {
        self.ready = Some(Arc::new(move |call| {
            let answer = ask(call);
            Box::pin(async { answer.await.map_err(Into::into) })
        }));
        self
    }

    /// The cutovers after a time, in the schedule's time zone.
    pub fn upcoming(&self, after: Timestamp) -> impl Iterator<Item = ZonedDateTime> {
        let instants = std::iter::successors(self.next_after(after), |&last| self.next_after(last));
        instants.map(|instant| instant.to_zoned_datetime(self.zone.clone()))
    }

    pub(crate) fn next_after(&self, time: Timestamp) -> Option<Timestamp> {
        let mut local = self.latest_local(time)?;
        loop {
            local = self.cron.find_next_occurrence(&local, false).ok()?;
            if let instant = self.instant_of(local)?
                && instant > time
            {
                return Some(instant);
            }
        }
    }

    /// The last cutover at or before a time.
    pub(crate) fn last_by(&self, time: Timestamp) -> Option<Timestamp> {
        self.instant_of(self.cron.find_previous_occurrence(&self.latest_local(time)?, true).ok()?)
    }

    /// The latest whole second that the wall clock has shown by `time`. While an hour is being
    /// repeated, that is the end of its first pass.
    fn latest_local(&self, time: Timestamp) -> Option<DateTime> {
        let time = Timestamp::from_second(time.as_second()).ok()?;
        let second = SignedDuration::from_secs(1);
        let change = self.zone.preceding(time.checked_add(second).ok()?).next();
        let before_change = change.map(|change| self.zone.to_datetime(change.timestamp() - second));
        before_change.max(Some(self.zone.to_datetime(time)))
    }

    fn instant_of(&self, local: DateTime) -> Option<Timestamp> {
        let instant = self.zone.to_ambiguous_timestamp(local);
        let earlier = instant.earlier().ok()?;
        match instant.offset() {
            AmbiguousOffset::Gap { .. } => Some(self.zone.following(earlier).next()?.timestamp()),
            _ => Some(earlier),
        }
    }
}

impl std::fmt::Debug for Cutover {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter
            .debug_tuple("Cutover")
            .field(&self.cron.as_str())
            .field(&self.zone.iana_name())
            .finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The next three cutovers in Berlin, each checked to be the start of its own period.
    fn three(schedule: &str, after: &str) -> Vec<String> {
        let cutover = Cutover::new(schedule, "Europe/Berlin").unwrap();
        let instants: Vec<_> = cutover.upcoming(after.parse().unwrap()).take(3).collect();
        for pair in instants.windows(2) {
            let (start, end) = (pair[0].timestamp(), pair[1].timestamp());
            assert_eq!(cutover.last_by(start), Some(start));
            assert_eq!(cutover.last_by(end - Duration::from_micros(1)), Some(start));
        }
        instants.iter().map(|instant| instant.strftime("%d %H:%M%:::z").to_string()).collect()
    }

    #[test]
    fn five_in_the_morning_fires_once_a_day_when_the_clocks_change() {
        assert_eq!(
            three("0 5 * * *", "2027-03-27T00:00Z"),
            ["27 05:00+01", "28 05:00+02", "29 05:00+02"]
        );
        assert_eq!(
            three("0 5 * * *", "2027-10-30T00:00Z"),
            ["30 05:00+02", "31 05:00+01", "01 05:00+01"]
        );
    }

    #[test]
    fn a_skipped_time_fires_at_the_next_valid_instant() {
        assert_eq!(
            three("30 2 * * *", "2027-03-27T00:00Z"),
            ["27 02:30+01", "28 03:00+02", "29 02:30+02"]
        );
        assert_eq!(
            three("*/20 * * * *", "2027-03-28T00:30Z"),
            ["28 01:40+01", "28 03:00+02", "28 03:20+02"]
        );
    }

    #[test]
    fn a_repeated_time_fires_once() {
        assert_eq!(
            three("30 2 * * *", "2027-10-30T00:00Z"),
            ["30 02:30+02", "31 02:30+02", "01 02:30+01"]
        );
        assert_eq!(
            three("*/20 * * * *", "2027-10-31T00:30Z"),
            ["31 02:40+02", "31 03:00+01", "31 03:20+01"]
        );
    }

    #[test]
    fn sunday_is_0_or_7_and_seconds_come_first() {
        assert_eq!(
            three("0 0 * * 0", "2027-01-01T00:00Z"),
            three("0 0 0 * * 7", "2027-01-01T00:00Z")
        );
        assert_eq!(three("0 0 * * 7", "2027-01-01T00:00Z")[0], "03 00:00+01");
    }

    #[test]
    fn a_bad_schedule_or_zone_is_named() {
        for (schedule, zone, cause) in [
            ("61 * * * *", "UTC", "not a cron line"),
            ("* * *", "UTC", "not a cron line"),
            ("0 0 30 2 *", "UTC", "never fires"),
            ("0 0 * * *", "Mars/Olympus", "is unknown"),
            ("0 0 * * *", "", "is unknown"),
        ] {
            let error = Cutover::new(schedule, zone).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
