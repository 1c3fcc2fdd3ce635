//! The server's time zone. It usually has no name but `SYSTEM` and an ambiguous abbreviation, so it
//! is recognised by its offsets.

use jiff::Timestamp;
use jiff::tz::{self, Offset, TimeZone};
use mysql_async::Conn;
use mysql_async::prelude::Queryable;

use crate::Error;

/// Samples are 8 days and an hour apart, so they meet every weekday and hour, from 1971 to 2037.
const STEP_SECONDS: i64 = (8 * 24 + 1) * 3600;
const FIRST_SECOND: i64 = 365 * 24 * 3600;

pub(super) async fn learn(conn: &mut Conn) -> Result<TimeZone, Error> {
    let upto = |end: u8| {
        (0..end).map(|digit| format!("SELECT {digit} n")).collect::<Vec<_>>().join(" UNION ALL ")
    };
    let (ten, thirty) = (upto(10), upto(30));
    let sql = format!(
        "SELECT t, TIMESTAMPDIFF(SECOND, '1970-01-01', FROM_UNIXTIME(t)) - t
         FROM (SELECT {FIRST_SECOND} + {STEP_SECONDS} * (a.n + 10 * b.n + 100 * c.n) t
               FROM ({ten}) a, ({ten}) b, ({thirty}) c) samples"
    );
    let samples: Vec<(i64, i32)> = conn.query(sql).await?;
    if let [(_, first), rest @ ..] = &samples[..]
        && rest.iter().all(|(_, offset)| offset == first)
    {
        return Ok(TimeZone::fixed(Offset::from_seconds(*first).map_err(Error::new)?));
    }
    tokio::task::spawn_blocking(move || nearest(&samples)).await.map_err(Error::new)?
}

/// The best fit, since the server's time zone data may be of another year than ours.
fn nearest(samples: &[(i64, i32)]) -> Result<TimeZone, Error> {
    let (mut best, mut fewest) = (None, samples.len() / 10);
    for zone in tz::db().available().filter_map(|name| TimeZone::get(name.as_str()).ok()) {
        let differs = |(second, offset): &&(i64, i32)| {
            Timestamp::from_second(*second)
                .is_ok_and(|time| zone.to_offset(time).seconds() != *offset)
        };
        let misses = samples.iter().filter(differs).take(fewest).count();
        if misses < fewest {
            (best, fewest) = (Some(zone), misses);
        }
    }
    best.ok_or_else(|| {
        Error::new("the server's time zone is not known; set the origin's `timezone`")
    })
}
