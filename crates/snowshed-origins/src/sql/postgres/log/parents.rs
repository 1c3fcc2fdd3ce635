//! A partition that is attached and then dropped leaves no trace in the log or the catalog, though a load
//! may have read its rows. But PostgreSQL parses a prepared statement again once a table that it names has
//! been altered, and `'now'` is the time of parsing. Naming the table by `regclass` takes no lock on it.

use postgres_protocol::Oid;

use super::{ANSWER_TIMEOUT, Session, columns};
use crate::Error;
use crate::follow::change::TableId;
use crate::follow::stream::Versions;

/// The watched tables that have, or may have, partitions or heirs. Each has a statement in one session.
#[derive(Default)]
pub(super) struct Parents(Vec<TableId>);

impl Parents {
    /// Each of `parents` is a table, and the watched table that it is, or is part of.
    pub(super) async fn prepare(
        session: &mut Session,
        parents: Vec<(Oid, TableId)>,
    ) -> Result<Self, Error> {
        let prepare = |(at, (oid, _)): (usize, &(Oid, TableId))| {
            format!("PREPARE parent_{at} AS SELECT 'now'::timestamptz, '{oid}'::regclass;")
        };
        let script: String = parents.iter().enumerate().map(prepare).collect();
        session.table(&script, ANSWER_TIMEOUT).await?;
        Ok(Self(parents.into_iter().map(|(_, watched)| watched).collect()))
    }

    pub(super) async fn versions(&self, session: &mut Session) -> Result<Versions, Error> {
        let mut versions = Versions::new();
        if self.0.is_empty() {
            return Ok(versions);
        }
        let script: String = (0..self.0.len()).map(|at| format!("EXECUTE parent_{at};")).collect();
        for (watched, row) in self.0.iter().zip(session.table(&script, ANSWER_TIMEOUT).await?) {
            let [parsed, _name] = columns(row)?;
            versions.entry(watched.clone()).or_default().push_str(&parsed);
        }
        Ok(versions)
    }
}
