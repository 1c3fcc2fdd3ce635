//! PostgreSQL. A query is one round trip and one transaction, and leaves nothing in the session, so
//! a pooler may hand the server's connection to someone else after each.
//!
//! This speaks through `postgres-protocol`, not `tokio-postgres`, which asks for results in binary,
//! where only known types can be read, and looks types up with named statements, which poolers lose.

mod server;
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
use super::row::{Row, Scalar, Type};
use super::template::{Template, Use};
use super::time::Zone;
use super::{
    Cancel, Connection, Description, KeyColumn, Pending, SharedSink, Statement, Terms, array,
};
use crate::Error;
use crate::error::bail;

/// Goes before each query, to fix the text forms for that transaction and learn the time zone.
const PRELUDE: &str = "SELECT current_setting('TimeZone'), set_config('DateStyle', 'ISO', true), \
    set_config('IntervalStyle', 'iso_8601', true), set_config('bytea_output', 'hex', true), \
    set_config('extra_float_digits', '3', true)";

struct Session {
    server: Arc<Server>,
    wire: Wire,
    idle: bool,
}

impl Connection for Session {
    fn set_terms(&mut self, terms: Terms) -> Pending<'_, ()> {
        Box::pin(async move { self.wire.set_for_each_transaction(&self.server, terms) })
    }

    fn describe(&mut self, query: Arc<Template>, parts: usize) -> Pending<'_, Description> {
        Box::pin(async move {
            let key = (0..parts).map(|part| format!("${}", part + 2)).collect::<Vec<_>>().join(",");
            let sql = query.render(&format!("IN (({key}))"), "$1");
            frontend::parse("", &sql, [types::TIMESTAMPTZ], &mut self.wire.output)?;
            frontend::describe(b'S', "", &mut self.wire.output)?;
            let (mut parameters, mut names, mut columns) = (Vec::new(), Vec::new(), Vec::new());
            let mut sources: Vec<_> = Vec::new();
            self.sync(|message| {
                match message {
                    Message::ParameterDescription(body) => {
                        parameters = body.parameters().skip(1).collect()?
                    }
                    Message::RowDescription(body) => {
                        (names, columns) = fields(&body)?;
                        sources = body
                            .fields()
                            .map(|it| Ok((it.table_oid(), it.column_id())))
                            .collect()?;
                    }
                    _ => {}
                }
                Ok(())
            })
            .await?;
            if parameters.contains(&types::RECORD) {
                bail!(
                    "the query compares several columns with `:keys`, so the key needs as many `parts`"
                );
            }
            self.learn_types(&[&parameters[..], &columns].concat()).await?;
            let mut keys = Vec::new();
            for (id, source) in parameters.into_iter().zip(sources).take(parts) {
                let mut key = match self.server.types.read().get(id) {
                    Some((Type::Scalar(scalar), name)) => KeyColumn {
                        scalar,
                        caseless: name.ends_with("citext"),
                        loose: false,
                        type_name: name.into(),
                    },
                    _ => bail!("an array can't be a key"),
                };
                if matches!(key.scalar, Scalar::Text | Scalar::Padded) {
                    self.learn_collation(&mut key, source).await?;
                }
                keys.push(key);
            }
            Ok(Description { names, keys })
        })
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

    fn is_idle(&self) -> bool {
        self.idle
    }

    fn canceller(&self) -> Cancel {
        let (server, backend) = (self.server.clone(), self.wire.backend);
        Box::new(move || Box::pin(backend.cancel(server.clone())))
    }
}

impl Session {
    fn new(server: Arc<Server>, wire: Wire) -> Self {
        Self { server, wire, idle: true }
    }

    /// Gives the rows to `sink`, or returns the types that have to be learnt first.
    async fn run(&mut self, statement: &Statement, sink: &SharedSink) -> Result<Vec<Oid>, Error> {
        let width = statement.parts.len();
        let keys = (0..width).map(|part| {
            array::literal(statement.cells.iter().skip(part).step_by(width).map(|cell| cell.text))
        });
        let values: Vec<_> =
            [format!("{:.6}", statement.time).into_bytes()].into_iter().chain(keys).collect();
        self.queue(PRELUDE, &[], &[])?;
        self.queue(
            &statement.query.render(&in_keys(statement), "$1"),
            &[types::TIMESTAMPTZ],
            &values,
        )?;

        let server = self.server.clone();
        let (mut zone, mut kinds, mut unknown, mut row) =
            (None, Vec::new(), Vec::new(), Row::default());
        self.sync(|message| match (message, &zone) {
            (Message::DataRow(body), None) => {
                zone = Some(zone_named(texts(&body)?.first().map_or("", |name| name)));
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
                    unknown = columns.into_iter().filter(|id| types.get(*id).is_none()).collect();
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
        .await?;
        Ok(unknown)
    }

    /// Notes what the collation of a table's column ignores.
    async fn learn_collation(
        &mut self,
        key: &mut KeyColumn,
        (table, column): (Oid, i16),
    ) -> Result<(), Error> {
        let source = [table.to_string().into(), column.to_string().into()];
        self.queue(types::COLLATION_QUERY, &[], &source)?;
        self.sync(|message| {
            if let Message::DataRow(body) = message
                && let [case, more] = &texts(&body)?[..]
            {
                key.loose = true;
                key.caseless |= case == "t";
                if more == "t" {
                    key.scalar = Scalar::Other;
                }
            }
            Ok(())
        })
        .await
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

/// Keys go as one array for each part, so the query's text doesn't grow with the batch.
fn in_keys(statement: &Statement) -> String {
    let (mut arrays, mut names, mut values) = (Vec::new(), Vec::new(), Vec::new());
    for (part, (_, KeyColumn { scalar, type_name, .. })) in statement.parts.iter().enumerate() {
        let is_enum = *scalar == Scalar::Label;
        arrays.push(format!("${}::{}[]", part + 2, if is_enum { "text" } else { type_name }));
        names.push(format!("k{part}"));
        values.push(match is_enum {
            // A cast would fail on a key that is no label.
            true => format!(
                "(SELECT e FROM unnest(enum_range(NULL::{type_name})) e WHERE e::text = k{part})"
            ),
            false => format!("k{part}"),
        });
    }
    match &arrays[..] {
        [array] if names == values => format!("= ANY({array})"),
        _ => format!(
            "IN (SELECT {} FROM unnest({}) k({}))",
            values.join(","),
            arrays.join(","),
            names.join(",")
        ),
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
