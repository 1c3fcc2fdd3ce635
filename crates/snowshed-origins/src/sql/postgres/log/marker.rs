//! Markers, which go through the log behind all earlier commits. DDL is not in the log, so each marker
//! also carries a digest of each watched definition.

use postgres_protocol::Oid;

use super::parents::Parents;
use super::publication::{PUBLICATION, refuse_to_be_standby};
use super::slot::Definitions;
use super::{ANSWER_TIMEOUT, Session, as_table, unique_name};
use crate::Error;
use crate::error::bail;
use crate::follow::change::TableId;
use crate::follow::stream::{Versions, Watched, within};

pub(super) struct Markers {
    session: Session,
    /// Tells this stream's markers from all other messages in the log.
    prefix: String,
    relations: Vec<TableId>,
    parents: Parents,
}

/// What a marker's message says.
pub(super) struct Marker {
    pub(super) number: u64,
    pub(super) definitions: Definitions,
}

impl Markers {
    pub(super) async fn prepare(mut session: Session, watched: &Watched) -> Result<Self, Error> {
        let (prefix, relations) = (unique_name(), relations(watched));
        let digests = include_str!("definitions.sql")
            .replace("{publication}", PUBLICATION)
            .replace("{calls_functions}", &(!watched.functions.is_empty()).to_string())
            .replace("{watched}", &as_table(relations.iter()));
        // The plan is made once, and must stay quick as the catalog grows.
        let prepare = format!(
            "SET plan_cache_mode = force_generic_plan; SET enable_seqscan = off; \
             PREPARE definitions AS {digests}; \
             PREPARE mark (text) AS SELECT pg_logical_emit_message(true, '{prefix}', $1 || ' ' || ({digests}))"
        );
        session.table(&prepare, ANSWER_TIMEOUT).await?;
        Ok(Self { session, prefix, relations, parents: Parents::default() })
    }

    pub(super) fn session(&mut self) -> &mut Session {
        &mut self.session
    }

    pub(super) fn prefix(&self) -> String {
        self.prefix.clone()
    }

    pub(super) async fn definitions(&mut self) -> Result<Definitions, Error> {
        let [digests] = self.session.row("EXECUTE definitions").await?;
        Ok(definitions(&self.relations, &digests))
    }

    pub(super) async fn watch(&mut self, parents: Vec<(Oid, TableId)>) -> Result<(), Error> {
        self.parents = Parents::prepare(&mut self.session, parents).await?;
        Ok(())
    }

    pub(super) async fn versions(&mut self) -> Result<Versions, Error> {
        self.parents.versions(&mut self.session).await
    }

    /// Reads the answer to a question whose asker has gone, if there is one.
    pub(super) async fn settle(&mut self) -> Result<(), Error> {
        if self.session.idle {
            return Ok(());
        }
        within(ANSWER_TIMEOUT, self.session.exchange(|_| Ok(()))).await
    }

    pub(super) async fn mark(&mut self, number: u64) -> Result<(), Error> {
        self.session.row::<1>(&format!("EXECUTE mark ('{number}')")).await.map(drop)
    }

    /// Fails if the database would be better off without `slot`.
    pub(super) async fn check_harmless(&mut self, slot: &str) -> Result<(), Error> {
        let about = format!(
            "SELECT current_setting('synchronous_standby_names'), current_setting('application_name'), \
             (SELECT pg_size_pretty(held) FROM pg_replication_slots, \
                pg_wal_lsn_diff(pg_current_wal_lsn(), restart_lsn) held \
                WHERE slot_name = '{slot}' AND held > 2 * pg_size_bytes(current_setting('max_wal_size')))"
        );
        let [standbys, own_name, too_much] = self.session.row(&about).await?;
        if !too_much.is_empty() {
            bail!(
                "the slot held back {too_much} of log, over twice `max_wal_size`, so it was dropped"
            );
        }
        refuse_to_be_standby(&standbys, &own_name)
    }
}

impl Marker {
    pub(super) fn parse(content: &[u8], relations: &[TableId]) -> Option<Self> {
        let (number, digests) = str::from_utf8(content).ok()?.split_once(' ')?;
        Some(Self { number: number.parse().ok()?, definitions: definitions(relations, digests) })
    }
}

/// The tables and views, in the order of a marker's digests.
pub(super) fn relations(watched: &Watched) -> Vec<TableId> {
    watched.tables.union(&watched.views).cloned().collect()
}

/// A relation's key in [`Definitions`].
pub(super) fn name_of(relation: &TableId) -> String {
    format!("{:?}.{:?}", relation.schema, relation.name)
}

fn definitions(relations: &[TableId], digests: &str) -> Definitions {
    relations.iter().map(name_of).zip(digests.split(' ').map(String::from)).collect()
}
