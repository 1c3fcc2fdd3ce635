//! The `changes` query. It finds the rows that changed since a time, also if their transaction was
//! open for long on PostgreSQL, or if it is not known which zone their times are in.

mod transactions;

use std::sync::{Arc, OnceLock};

use jiff::fmt::temporal::Pieces;
use jiff::tz::{Offset, TimeZone};
use jiff::{SignedDuration, Timestamp};
use snowshed::Call;

use self::transactions::Transactions;
use super::row::{Row, Scalar};
use super::template::Template;
use super::time::Zone;
use super::{Lookup, Sink, Statement};
use crate::error::bail;
use crate::{Error, KeyRule, Kind};

const MAX_CHANGES: usize = 5_000_000;
/// How far ahead of now a time may be, and still count as a possible reading of a time with no zone.
const MAX_CLOCK_LEAD: SignedDuration = SignedDuration::from_mins(1);

/// Canonical keys, each with the time of its change.
type Changed = Vec<(Vec<u8>, Timestamp)>;

pub(crate) struct ChangeQuery {
    lookup: Arc<Lookup>,
    query: Arc<Template>,
    transactions: Transactions,
    /// What [`ChangeQuery::doubtful_zone`] has found.
    doubtful_zone: OnceLock<Option<TimeZone>>,
}

impl ChangeQuery {
    pub(crate) fn new(lookup: Arc<Lookup>, query: Arc<Template>) -> Self {
        Self {
            lookup,
            query,
            transactions: Transactions::default(),
            doubtful_zone: OnceLock::new(),
        }
    }

    pub(crate) async fn run(&self, mut since: Timestamp, call: &Call) -> Result<Changed, Error> {
        let database = &self.lookup.database;
        if database.kind == Kind::Postgres {
            since = self.transactions.reach_back(database, since, call).await?;
        }
        let doubtful_zone = self.doubtful_zone(call).await?;
        // East of UTC, a time that is kept in UTC looks that many hours old to the database.
        let lag = doubtful_zone.map_or(0, |zone| zone.to_offset(since).seconds().max(0));
        let asked = since - SignedDuration::from_secs(lag.into());
        let changes = ChangedRows {
            rule: self.lookup.rule.clone(),
            since,
            zone: Zone::default(),
            in_doubt_until: doubtful_zone.map(|_| call.as_of() + MAX_CLOCK_LEAD),
            found: Vec::new(),
        };
        Ok(self.ask(asked, changes, call).await?.found)
    }

    pub(crate) async fn check(&self, call: &Call) -> Result<(), Error> {
        if let Some(zone) = self.doubtful_zone(call).await? {
            bail!("{}", advice(zone));
        }
        self.run(call.as_of(), call).await.map(drop)
    }

    /// The database's zone, if the change times could be in either that or UTC: they have no zone of
    /// their own, and the origin has no `timezone`.
    async fn doubtful_zone(&self, call: &Call) -> Result<Option<&TimeZone>, Error> {
        if let Some(known) = self.doubtful_zone.get() {
            return Ok(known.as_ref());
        }
        let database = &self.lookup.database;
        if database.zone.is_some() {
            return Ok(None);
        }
        let mut doubtful = database.own_zone(call).await?.0.ok().filter(|zone| !is_utc(zone));
        if let Some(zone) = &doubtful {
            let long_ago = Timestamp::UNIX_EPOCH + SignedDuration::from_hours(24);
            match self.ask(long_ago, FirstTime::default(), call).await?.lacks_zone {
                Some(true) => tracing::warn!(origin = database.name, "{}", advice(zone)),
                Some(false) => doubtful = None,
                // There is no row to judge by yet.
                None => return Ok(None),
            }
        }
        Ok(self.doubtful_zone.get_or_init(|| doubtful).as_ref())
    }

    async fn ask<S: Sink>(&self, since: Timestamp, sink: S, call: &Call) -> Result<S, Error> {
        let statement = Statement::without_keys(&self.query, since);
        self.lookup.database.read_from_primary(statement, sink, call).await
    }
}

fn is_utc(zone: &TimeZone) -> bool {
    let now = Timestamp::now();
    zone.to_offset(now) == Offset::UTC && zone.following(now).next().is_none()
}

fn advice(zone: &TimeZone) -> String {
    let name = Zone(Ok(zone.clone())).name().unwrap_or_else(|| "the database's".into());
    format!(
        "the times that `changes` returns have no zone, and the database is not in UTC; set the \
         origin's `timezone` to the one that they are written in (UTC or {name}), or each poll must \
         allow for both"
    )
}

/// Looks at the first change time that is not null.
#[derive(Default)]
struct FirstTime {
    lacks_zone: Option<bool>,
}

impl Sink for FirstTime {
    fn start(&mut self, _: &[String], _: &Zone) -> Result<(), Error> {
        Ok(())
    }

    fn row(&mut self, row: &Row) -> Result<(), Error> {
        let Some(time) = row.iter().last().filter(|cell| !cell.is(Scalar::Null)) else {
            return Ok(());
        };
        self.lacks_zone = Some(Pieces::parse(time.text).is_ok_and(|time| time.offset().is_none()));
        Err(Error::enough())
    }
}

struct ChangedRows {
    rule: KeyRule,
    since: Timestamp,
    zone: Zone,
    /// If set, each time is read both in `zone` and in UTC, and counts if it is no later than this.
    in_doubt_until: Option<Timestamp>,
    found: Changed,
}

impl Sink for ChangedRows {
    fn start(&mut self, names: &[String], zone: &Zone) -> Result<(), Error> {
        let (parts, columns) = (self.rule.parts().len(), names.len());
        if columns != parts + 1 {
            bail!(
                "the `changes` query must return the key's {parts} column(s) and then the time of the \
                 change, but returns {columns} column(s)"
            );
        }
        self.zone = zone.clone();
        self.found.clear();
        Ok(())
    }

    fn row(&mut self, row: &Row) -> Result<(), Error> {
        if self.found.len() == MAX_CHANGES {
            bail!("the `changes` query returned more than {MAX_CHANGES} rows");
        }
        let time_in = |zone: &Zone| match zone.instant(row.get(self.rule.parts().len())) {
            Ok(time) => Ok(time.unwrap_or(self.since)),
            Err(error) => Err(error.context("the time of a change")),
        };
        let mut time = time_in(&self.zone)?;
        if let Some(until) = self.in_doubt_until {
            let mut readings = [time, time_in(&Zone::default())?].into_iter();
            let Some(recent) = readings.find(|time| (self.since..=until).contains(time)) else {
                return Ok(());
            };
            time = recent;
        }
        let mut key = Vec::new();
        // A key that this node's rule refuses may be one of another node's, for which it also polls.
        if row.spell_key(self.rule.parts(), &self.zone, &mut key) {
            self.found.push((key, time));
        }
        Ok(())
    }
}
