//! PostgreSQL's long transactions. A row's change time is usually its transaction's start, but the row
//! shows only at the commit. So once a long transaction has ended, polls reach back to its start.

use std::collections::HashMap;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use snowshed::Call;

use crate::Error;
use crate::sql::template::Template;
use crate::sql::{Database, Statement};

/// Each open transaction of this database, with its start in whole seconds if our role may see that.
/// Any role sees the lock that a transaction holds on its own id. The result has at least one row.
const OPEN: &str = "\
    SELECT floor(extract(epoch FROM now()))::int8, virtualxid, floor(extract(epoch FROM xact_start))::int8
    FROM (SELECT 1) one LEFT JOIN (pg_locks JOIN pg_stat_activity USING (pid))
    ON locktype = 'virtualxid' AND granted AND datname = current_database() AND usesysid IS NOT NULL
        AND pid <> pg_backend_pid()";

/// The furthest that a poll reaches back for a transaction, since it reads every change from then on.
const MAX_REACH: SignedDuration = SignedDuration::from_hours(1);
/// An application may take a row's time just before it begins the transaction.
const MARGIN: SignedDuration = SignedDuration::from_secs(1);

#[derive(Default)]
pub(super) struct Transactions(Mutex<Watched>);

#[derive(Default)]
struct Watched {
    /// The database's time at the last look.
    looked: Option<Timestamp>,
    /// By id, the earliest time at which each may have started.
    open: HashMap<String, Timestamp>,
    ended: Vec<Ended>,
}

/// It is remembered until polls have moved past its end, in case the poll that first saw it fails.
struct Ended {
    started: Timestamp,
    noticed: Timestamp,
}

impl Transactions {
    /// Where a poll must start in place of `since`. Ask before the poll, so that it sees the rows of
    /// every transaction that is found to have ended.
    pub(super) async fn reach_back(
        &self,
        database: &Arc<Database>,
        since: Timestamp,
        call: &Call,
    ) -> Result<Timestamp, Error> {
        let statement = Statement::without_keys(&Arc::new(Template::plain(OPEN)), since);
        let rows: Vec<Vec<Option<String>>> = database.query(statement, Vec::new(), call).await?;
        let time =
            |cell: &Option<String>| Timestamp::from_second(cell.as_ref()?.parse().ok()?).ok();

        let watched = &mut *self.0.lock();
        let mut open = HashMap::new();
        for row in &rows {
            if let Some(id) = &row[1] {
                // One that the last look did not find has started since then.
                let started = watched.open.remove(id).or(time(&row[2])).or(watched.looked);
                open.insert(id.clone(), started.unwrap_or(since));
            }
        }
        watched.looked = rows.first().and_then(|row| time(&row[0]));
        let gone = std::mem::replace(&mut watched.open, open).into_values();
        let noticed = call.as_of();
        watched.ended.extend(gone.map(|started| Ended { started: started - MARGIN, noticed }));
        watched.ended.retain(|ended| ended.noticed >= since);
        // Those that this poll covers anyway must not hold back the polls after it.
        watched.ended.retain(|ended| ended.started < since);

        let earliest = watched.ended.iter().map(|ended| ended.started).min();
        Ok(earliest.map_or(since, |earliest| earliest.max(since - MAX_REACH)))
    }
}
