//! Reads PostgreSQL's log by logical replication, without ever harming the database.
//!
//! A stream has three connections: one for the log, one that waits until commits are visible, and
//! one that writes markers. The slot is temporary, so it ends with the first of them.

mod decode;
mod marker;
mod parents;
mod publication;
mod receive;
mod slot;
#[cfg(test)]
mod tests;
mod visibility;

use std::sync::Arc;
use std::time::Duration;

use postgres_protocol::message::backend::Message;
use postgres_protocol::message::frontend;

use self::decode::Decoder;
use self::marker::Markers;
use self::publication::Survey;
use self::slot::{Place, Slot};
use self::visibility::Visibility;
use super::server::{Role, Server};
use super::wire::{Backend, Wire};
use super::{Session, texts};
use crate::error::bail;
use crate::follow::change::TableId;
use crate::follow::stream::{ChangeLog, Pending, Stream, Watched, within};
use crate::sql::array;
use crate::{CONNECT_TIMEOUT, Error};

/// How long the answer to a small query may take.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
/// The same for one that reads much of the catalog.
const CATALOG_TIMEOUT: Duration = Duration::from_secs(30);

/// With `synchronous_commit = local`, a marker flushes all earlier commits to the log, and waits for no standby.
const SESSION_SETTINGS: &str = "SET synchronous_commit = local; SET jit = off; \
    SET default_transaction_read_only = off; SET default_transaction_isolation = 'read committed'; \
    SET idle_session_timeout = 0; SET statement_timeout = '30s'";

impl ChangeLog for Arc<Server> {
    fn setup<'a>(&'a self, watched: &'a Watched) -> Pending<'a, String> {
        Box::pin(async move { Survey::take(&mut primary(self).await?, watched).await?.setup() })
    }

    fn check<'a>(&'a self, watched: &'a Watched) -> Pending<'a, Vec<String>> {
        Box::pin(async move {
            let mut session = direct(self).await?;
            let advice = Survey::take(&mut session, watched).await?.check()?;
            slot::connect(&Peer::of(&session)).await?;
            Ok(advice)
        })
    }

    fn open<'a>(&'a self, watched: &'a Watched, resume: Option<&'a [u8]>) -> Pending<'a, Stream> {
        Box::pin(async move {
            let mut markers = Markers::prepare(direct(self).await?, watched).await?;
            // Before the survey, so that the first marker shows whatever changes after it.
            let definitions = markers.definitions().await?;
            let survey = Survey::take(markers.session(), watched).await?;
            survey.check()?;
            markers.watch(survey.parents()).await?;

            let peer = Peer::of(markers.session());
            let (replication, mut visibility) =
                tokio::try_join!(slot::connect(&peer), Visibility::connect(&peer))?;
            let mut slot = Slot::new(replication);
            let resumed = slot.copy(resume.and_then(Place::parse)).await?;
            let is_resumed = resumed.is_some();
            let place = match resumed {
                Some(place) => place,
                None => {
                    let place = slot.create(definitions).await?;
                    visibility.wait_for_open_writers().await?;
                    place
                }
            };
            let wire = slot.start(place.lsn).await?;
            let decoder = Decoder::new(markers.prefix(), watched, survey.owners(), place);
            let (reader, control) = receive::start(wire, decoder, visibility, markers);
            Ok(Stream { reader, control, is_resumed })
        })
    }
}

async fn primary(server: &Arc<Server>) -> Result<Session, Error> {
    let connect = server.hosts.first(|host| async move {
        let mut session = server.connect_to(host, Role::Any).await?;
        let about =
            "SELECT current_setting('server_version_num')::int >= 140000, pg_is_in_recovery()";
        match session.row(about).await? {
            [is_recent, _] if is_recent == "f" => bail!("`follow` needs PostgreSQL 14 or later"),
            [_, is_standby] if is_standby == "t" => {
                bail!("the server is a standby, and `follow` needs the primary")
            }
            _ => Ok(session),
        }
    });
    within(CONNECT_TIMEOUT, connect).await
}

/// A session of our own on the primary.
async fn direct(server: &Arc<Server>) -> Result<Session, Error> {
    let mut session = primary(server).await?;
    if session.wire.session.is_none() {
        bail!(
            "the URL leads to a pooler, which can't carry the log; set `follow` to a URL of the database itself"
        );
    }
    session.table(SESSION_SETTINGS, ANSWER_TIMEOUT).await?;
    Ok(session)
}

/// The server that a session is on.
struct Peer {
    server: Arc<Server>,
    backend: Backend,
    /// It ends with the time at which the server started.
    session_name: Arc<str>,
}

impl Peer {
    fn of(Session { server, wire, .. }: &Session) -> Self {
        let session_name = wire.session.clone().unwrap_or_default();
        Self { server: server.clone(), backend: wire.backend, session_name }
    }

    /// Opens another connection to it, with these extra startup parameters.
    async fn connect(&self, parameters: &[(&str, &str)]) -> Result<Session, Error> {
        let connect = async {
            let mut wire = self.backend.reconnect(&self.server).await?;
            wire.sign_in(&self.server, parameters).await?;
            Ok::<Wire, Error>(wire)
        };
        let mut session =
            Session::new(self.server.clone(), within(CONNECT_TIMEOUT, connect).await?);
        let [started] =
            session.row("SELECT extract(epoch FROM pg_postmaster_start_time())").await?;
        if !self.session_name.ends_with(&started) {
            bail!("the URL leads to more than one server, and `follow` needs only the primary");
        }
        Ok(session)
    }
}

impl Session {
    /// Runs plain statements, and returns their rows. NULL is empty.
    async fn table(&mut self, sql: &str, limit: Duration) -> Result<Vec<Vec<String>>, Error> {
        frontend::query(sql, &mut self.wire.output)?;
        let mut rows = Vec::new();
        let exchange = self.exchange(|message| {
            if let Message::DataRow(body) = message {
                rows.push(texts(&body)?);
            }
            Ok(())
        });
        within(limit, exchange).await?;
        Ok(rows)
    }

    /// The one row of a small query.
    async fn row<const N: usize>(&mut self, sql: &str) -> Result<[String; N], Error> {
        columns(self.table(sql, ANSWER_TIMEOUT).await?.pop().unwrap_or_default())
    }
}

fn columns<const N: usize>(row: Vec<String>) -> Result<[String; N], Error> {
    row.try_into().map_err(|_| unexpected())
}

fn unexpected() -> Error {
    Error::new("the server's answer is not what PostgreSQL gives")
}

/// A table expression `watched (schema, name, place)`, where places count from 1.
fn as_table<'a>(tables: impl Iterator<Item = &'a TableId> + Clone) -> String {
    let list = |part: fn(&TableId) -> &str| {
        let names = array::literal(tables.clone().map(|table| part(table).as_bytes()));
        postgres_protocol::escape::escape_literal(&String::from_utf8_lossy(&names))
    };
    let (schemas, names) = (list(|table| &table.schema), list(|table| &table.name));
    format!(
        "unnest({schemas}::name[], {names}::name[]) WITH ORDINALITY watched (schema, name, place)"
    )
}

/// A name that no other stream has.
fn unique_name() -> String {
    use std::hash::{BuildHasher, RandomState};
    format!("snowshed_{:016x}", RandomState::new().hash_one(std::process::id()))
}
