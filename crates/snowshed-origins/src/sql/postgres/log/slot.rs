//! The replication connection and its temporary slot. The server ends both by itself if this node
//! dies, is paused or is cut off.

use std::collections::BTreeMap;
use std::time::Duration;

use postgres_protocol::escape::escape_literal;
use postgres_protocol::message::frontend;
use serde::{Deserialize, Serialize};

use super::publication::PUBLICATION;
use super::{ANSWER_TIMEOUT, Peer, Session, Wire, columns, unexpected, unique_name, within};
use crate::Error;
use crate::error::Fault;
use crate::sql::postgres::PRELUDE;

/// How long a new slot waits for the transactions that are writing. It holds the log back meanwhile.
pub(super) const WRITERS_TIMEOUT: Duration = Duration::from_secs(30);

const SETTINGS: &str = "SET wal_sender_timeout = '10s'; SET idle_session_timeout = '45s'; \
    SET lock_timeout = '35s'; SET statement_timeout = 0; \
    SET default_transaction_isolation = 'read committed'";

/// What a stream needs in order to go on where another has got to.
#[derive(Serialize, Deserialize)]
pub(super) struct Place {
    pub(super) lsn: u64,
    slot: String,
    /// What was last seen of each watched table and view.
    pub(super) definitions: Definitions,
}

/// A digest of each definition, by the name of its table or view.
pub(super) type Definitions = BTreeMap<String, String>;

impl Place {
    pub(super) fn parse(position: &[u8]) -> Option<Self> {
        serde_json::from_slice(position).ok()
    }

    pub(super) fn to_bytes(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("it is made of numbers and strings")
    }
}

/// Opens a replication connection.
pub(super) async fn connect(peer: &Peer) -> Result<Session, Error> {
    let opened = peer.connect(&[("replication", "database")]).await;
    let mut session = opened.map_err(|error| error.context("can't connect for replication"))?;
    // Changed rows must be spelt as loaded ones are.
    let text_forms = PRELUDE.replace("true)", "false)");
    session.table(&format!("{SETTINGS}; {text_forms}"), ANSWER_TIMEOUT).await?;
    Ok(session)
}

pub(super) struct Slot {
    session: Session,
    name: String,
}

impl Slot {
    pub(super) fn new(session: Session) -> Self {
        Self { session, name: unique_name() }
    }

    /// Copies the slot of `place`, unless it is gone.
    pub(super) async fn copy(&mut self, place: Option<Place>) -> Result<Option<Place>, Error> {
        let Some(place) = place else { return Ok(None) };
        let (from, to) = (escape_literal(&place.slot), &self.name);
        let copy = format!("SELECT 1 FROM pg_copy_logical_replication_slot({from}, '{to}', true)");
        match self.session.row::<1>(&copy).await {
            Ok(_) => Ok(Some(Place { slot: self.name.clone(), ..place })),
            Err(error) if error.fault == Fault::Lost => Err(error),
            Err(error) => {
                tracing::warn!(%error, "can't resume reading the database's log where the last node stopped, so its caches start cold");
                Ok(None)
            }
        }
    }

    pub(super) async fn create(&mut self, definitions: Definitions) -> Result<Place, Error> {
        let slot = self.name.clone();
        let create =
            format!("CREATE_REPLICATION_SLOT {slot} TEMPORARY LOGICAL pgoutput NOEXPORT_SNAPSHOT");
        let waiting = CancelOnDrop(&mut self.session);
        let created = waiting.0.table(&create, WRITERS_TIMEOUT).await.map_err(|error| {
            error.context("can't create a replication slot, which waits for open transactions")
        });
        let [_, lsn, _, _] = columns(created?.pop().unwrap_or_default())?;
        let half = |digits| u64::from_str_radix(digits, 16).map_err(|_| unexpected());
        let (high, low) = lsn.split_once('/').ok_or_else(unexpected)?;
        drop(waiting);
        Ok(Place { lsn: half(high)? << 32 | half(low)?, slot, definitions })
    }

    /// The server sends what commits after `lsn`, or after what the slot's source had acknowledged.
    pub(super) async fn start(self, lsn: u64) -> Result<(Wire, String), Error> {
        let Self { session: Session { mut wire, .. }, name } = self;
        let start = format!(
            "START_REPLICATION SLOT {name} LOGICAL {:X}/{:X} \
             (proto_version '1', publication_names '{PUBLICATION}', messages 'true')",
            lsn >> 32,
            lsn as u32,
        );
        frontend::query(&start, &mut wire.output)?;
        within(ANSWER_TIMEOUT, wire.send()).await?;
        Ok((wire, name))
    }
}

/// A server that waits for a lock doesn't notice that its client has gone, and would keep the slot.
struct CancelOnDrop<'a>(&'a mut Session);

impl Drop for CancelOnDrop<'_> {
    fn drop(&mut self) {
        if let (false, Ok(runtime)) = (self.0.idle, tokio::runtime::Handle::try_current()) {
            let cancel = self.0.wire.backend.cancel(self.0.server.clone());
            runtime.spawn(within(ANSWER_TIMEOUT, cancel));
        }
    }
}
