//! PostgreSQL. A query is one round trip and one transaction, and leaves nothing in the session, so
//! a pooler may hand the server's connection to someone else after each.
//!
//! This speaks through `postgres-protocol`, not `tokio-postgres`, which asks for results in binary,
//! where only known types can be read, and looks types up with named statements, which poolers lose.

mod describe;
mod log;
mod parameters;
mod server;
mod standing;
mod types;
mod url;
mod wire;

use std::sync::Arc;

use fallible_iterator::FallibleIterator;
use jiff::tz::TimeZone;
use postgres_protocol::message::backend::{DataRowBody, Message, RowDescriptionBody};
use postgres_protocol::message::frontend;
use postgres_protocol::{IsNull, Oid};

use self::server::Server;
pub(crate) use self::url::open;
use self::wire::Wire;
use super::replicas::Standing;
use super::row::{Row, Scalar};
use super::template::{Template, Use};
use super::time::Zone;
use super::{
    Cancel, Connection, KeyColumn, Pending, Prepared, SharedSink, Slot, Statement, Terms, array,
};
use crate::Error;
use crate::error::bail;

/// Goes before each query, to fix the text forms for that transaction, and to learn the time zone and
/// whether the server is a standby. Behind a pooler, that can change within a connection.
const PRELUDE: &str = "SELECT current_setting('TimeZone'), pg_is_in_recovery(), \
    set_config('DateStyle', 'ISO', true), set_config('IntervalStyle', 'iso_8601', true), \
    set_config('bytea_output', 'hex', true), set_config('extra_float_digits', '3', true)";

struct Session {
    server: Arc<Server>,
    wire: Wire,
    idle: bool,
    ran_on_a_replica: bool,
}

impl Connection for Session {
    fn set_terms(&mut self, terms: Terms) -> Pending<'_, ()> {
        Box::pin(async move { self.wire.set_for_each_transaction(&self.server, terms) })
    }

    fn describe_column(&mut self, select: Arc<str>) -> Pending<'_, KeyColumn> {
        Box::pin(async move { self.key_column(&select).await })
    }

    fn describe(&mut self, query: Arc<Template>, slots: Vec<Slot>) -> Pending<'_, Prepared> {
        Box::pin(async move { self.prepare(&query, slots).await })
    }

    fn query(&mut self, statement: Arc<Statement>, sink: SharedSink) -> Pending<'_, ()> {
        Box::pin(async move {
            let unknown = self.run(&statement, &sink).await?;
            if !unknown.is_empty() {
                // The schema has changed since the query was described.
                self.learn_types(&unknown).await?;
                if !self.run(&statement, &sink).await?.is_empty() {
                    bail!("the types of the query's columns keep changing");
                }
            }
            Ok(())
        })
    }

    fn execute(&mut self, script: Arc<str>) -> Pending<'_, Vec<String>> {
        Box::pin(async move {
            frontend::query(&script, &mut self.wire.output)?;
            let mut column = Vec::new();
            self.exchange(|message| {
                if let Message::DataRow(body) = message {
                    column.extend(texts(&body)?.into_iter().next());
                }
                Ok(())
            })
            .await?;
            Ok(column)
        })
    }

    fn standing(&mut self) -> Pending<'_, Standing> {
        Box::pin(self.ask_for_standing())
    }

    fn ran_on_a_replica(&self) -> bool {
        self.ran_on_a_replica
    }

    fn is_idle(&self) -> bool {
        self.idle
    }

    fn canceller(&self) -> Cancel {
        let (server, backend) = (self.server.clone(), self.wire.backend);
        Cancel::Request(Box::new(move || Box::pin(backend.cancel(server.clone()))))
    }

    fn session(&self) -> Option<Arc<str>> {
        self.wire.session.clone()
    }
}

impl Session {
    fn new(server: Arc<Server>, wire: Wire) -> Self {
        Self { server, wire, idle: true, ran_on_a_replica: false }
    }

    /// Gives the rows to `sink`, or returns the types that have to be learnt first.
    async fn run(&mut self, statement: &Statement, sink: &SharedSink) -> Result<Vec<Oid>, Error> {
        let (sql, values) = parameters::bind(statement);
        self.queue(PRELUDE, &[], &[])?;
        self.queue(&sql, &[types::TIMESTAMPTZ], &values)?;

        let server = self.server.clone();
        let (mut zone, mut kinds, mut unknown, mut row) =
            (None, Vec::new(), Vec::new(), Row::default());
        let mut in_recovery = false;
        let outcome = self
            .sync(|message| match (message, &zone) {
                (Message::DataRow(body), None) => {
                    let prelude = texts(&body)?;
                    zone = Some(zone_named(prelude.first().map_or("", |name| name)));
                    in_recovery = prelude.get(1).is_some_and(|answer| answer == "t");
                    Ok(())
                }
                (Message::RowDescription(body), Some(zone)) => {
                    let (names, columns) = fields(&body)?;
                    let types = server.types.read();
                    kinds = columns
                        .iter()
                        .map(|id| types.get(*id).map_or(Scalar::Other.into(), |found| found.0))
                        .collect();
                    // Only a value can differ by a type that is not built in.
                    if statement.query.purpose == Use::Load {
                        unknown =
                            columns.into_iter().filter(|id| types.get(*id).is_none()).collect();
                    }
                    sink.lock().start(&names, zone)
                }
                (Message::DataRow(body), Some(_)) if unknown.is_empty() => {
                    row.clear();
                    let mut ranges = body.ranges();
                    for kind in &kinds {
                        match ranges.next()?.flatten() {
                            Some(range) => row.push(*kind, &body.buffer()[range]),
                            None => row.push(Scalar::Null, b""),
                        }
                    }
                    sink.lock().row(&row)
                }
                _ => Ok(()),
            })
            .await;
        self.ran_on_a_replica = in_recovery;
        outcome.map(|()| unknown)
    }

    async fn learn_types(&mut self, ids: &[Oid]) -> Result<(), Error> {
        let server = self.server.clone();
        if ids.iter().all(|id| server.types.read().get(*id).is_some()) {
            return Ok(());
        }
        let ids: Vec<_> = ids.iter().map(Oid::to_string).collect();
        self.queue(types::CATALOG_QUERY, &[], &[array::literal(ids.iter().map(String::as_bytes))])?;
        self.sync(|message| {
            if let Message::DataRow(body) = message {
                server.types.write().learn(&texts(&body)?);
            }
            Ok(())
        })
        .await
    }

    /// Adds an unnamed statement, with parameters and results as text, to the next `sync`.
    fn queue(&mut self, sql: &str, types: &[Oid], values: &[Vec<u8>]) -> Result<(), Error> {
        let output = &mut self.wire.output;
        self.idle = false;
        frontend::parse("", sql, types.iter().copied(), output)?;
        let write = |value: &Vec<u8>, output: &mut bytes::BytesMut| {
            output.extend_from_slice(value);
            Ok(IsNull::No)
        };
        frontend::bind("", "", [], values, write, [], output)
            .map_err(|_| Error::new("the keys are too large"))?;
        frontend::describe(b'P', "", output)?;
        Ok(frontend::execute("", 0, output)?)
    }

    async fn sync(&mut self, take: impl FnMut(Message) -> Result<(), Error>) -> Result<(), Error> {
        frontend::sync(&mut self.wire.output);
        self.exchange(take).await
    }

    /// Sends what is queued, and gives the answers to `take` until the server is ready for more.
    async fn exchange(
        &mut self,
        mut take: impl FnMut(Message) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.idle = false;
        self.wire.send().await?;
        let mut failure = None;
        loop {
            match self.wire.receive().await {
                Ok(Message::ReadyForQuery(body)) => {
                    self.idle = body.status() == b'I';
                    return failure.map_or(Ok(()), Err);
                }
                Ok(Message::ErrorResponse(body)) => failure = Some(wire::server_error(&body)),
                Ok(message) => take(message)?,
                Err(error) => return Err(failure.map_or(error, Error::lost)),
            }
        }
    }
}

fn fields(body: &RowDescriptionBody) -> Result<(Vec<String>, Vec<Oid>), Error> {
    Ok(body.fields().map(|field| Ok((field.name().to_owned(), field.type_oid()))).unzip()?)
}

fn texts(body: &DataRowBody) -> Result<Vec<String>, Error> {
    let text = |range| String::from_utf8_lossy(&body.buffer()[range]).into_owned();
    Ok(body.ranges().map(|range| Ok(range.map(text).unwrap_or_default())).collect()?)
}

fn zone_named(name: &str) -> Zone {
    Zone(TimeZone::get(name).or_else(|_| TimeZone::posix(name)).map_err(|_| name.into()))
}
