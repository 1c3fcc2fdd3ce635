//! MySQL and MariaDB, through prepared statements with a placeholder for each key.

mod backend;
mod log;
mod server;
mod standing;
mod url;
mod values;
mod zone;

use std::sync::Arc;

use foldhash::HashMap;
use jiff::tz::{Offset, TimeZone};
use mysql_async::prelude::Queryable;
use mysql_async::{Column, Conn, DriverError};

use self::backend::Backend;
use self::standing::ReplicaSigns;
pub(crate) use self::url::open;
use super::replicas::Standing;
use super::row::{Row, Scalar};
use super::template::{Piece, Template, placeholders};
use super::time::Zone;
use super::{
    Cancel, Connection, Ignores, KeyColumn, Pending, Prepared, SharedSink, Slot, Statement, Terms,
};
use crate::error::Fault;
use crate::{Error, Kind};

struct Session {
    conn: Conn,
    backend: Backend,
    zone: TimeZone,
    /// The session's `time_zone`. At a fixed offset no `TIMESTAMP` is ambiguous.
    offset: Option<Offset>,
    /// Which of the columns that may be MariaDB's `JSON` are, by schema, table and name.
    json: HashMap<[String; 3], Scalar>,
    idle: bool,
    signs: ReplicaSigns,
}

impl Connection for Session {
    fn set_terms(&mut self, terms: Terms) -> Pending<'_, ()> {
        Box::pin(self.backend.set_time_limit(&mut self.conn, terms))
    }

    fn describe_column(&mut self, select: Arc<str>) -> Pending<'_, KeyColumn> {
        Box::pin(async move {
            let columns = self.columns(&select).await?;
            let mut key = values::key_column(&columns[0]);
            if key.scalar == Scalar::Text {
                let name = self.conn.query_first(format!("SELECT COLLATION(({select}))")).await?;
                (key.caseless, key.ignores) = collation(&name.unwrap_or(String::new()));
            }
            Ok(key)
        })
    }

    fn describe(&mut self, query: Arc<Template>, slots: Vec<Slot>) -> Pending<'_, Prepared> {
        Box::pin(async move {
            let columns = self.columns(&query.render(|_| "?".into())).await?;
            Ok(Prepared { names: names(&columns), slots, repeats: false })
        })
    }

    fn query(&mut self, statement: Arc<Statement>, sink: SharedSink) -> Pending<'_, ()> {
        Box::pin(async move {
            let offset = self.zone.to_offset(statement.time);
            self.set_offset(offset).await?;
            let sql = statement.query.render(|piece| match piece {
                Piece::Keys => {
                    format!(
                        "IN ({})",
                        placeholders(statement.padded_key_count(), statement.slots.len())
                    )
                }
                _ => "?".into(),
            });
            let prepared = self.conn.prep(sql).await?;
            let mut columns = prepared.columns();
            loop {
                self.learn_json(&columns).await?;
                let mut result =
                    self.conn.exec_iter(&prepared, values::parameters(&statement, offset)).await?;
                columns = result.columns().unwrap_or_default();
                let scalars = columns.iter().map(|column| match values::may_be_json(column) {
                    true => self.json.get(&source(column)).copied(),
                    false => Some(values::scalar(column)),
                });
                let Some(scalars) = scalars.collect::<Option<Vec<_>>>() else {
                    // The schema has changed since the statement was prepared.
                    result.drop_result().await?;
                    continue;
                };
                self.idle = false;
                sink.lock().start(&names(&columns), &Zone(Ok(self.zone.clone())))?;
                let mut row = Row::default();
                while let Some(found) = result.next().await? {
                    row.clear();
                    for (index, (column, scalar)) in columns.iter().zip(&scalars).enumerate() {
                        values::push(&mut row, column, *scalar, &found[index], offset);
                    }
                    sink.lock().row(&row)?;
                }
                result.drop_result().await?;
                self.idle = true;
                return Ok(());
            }
        })
    }

    fn execute(&mut self, script: Arc<str>) -> Pending<'_, Vec<String>> {
        Box::pin(async move { first_column(&mut self.conn, &script).await })
    }

    fn standing(&mut self) -> Pending<'_, Standing> {
        Box::pin(self.ask_for_standing())
    }

    fn is_replica(&mut self) -> Pending<'_, bool> {
        Box::pin(self.signs.any_shows(&mut self.conn))
    }

    fn is_idle(&self) -> bool {
        self.idle
    }

    fn canceller(&self) -> Cancel {
        self.backend.canceller()
    }

    fn session(&self) -> Option<Arc<str>> {
        self.backend.session.clone()
    }
}

impl Session {
    fn new(conn: Conn, backend: Backend, zone: TimeZone) -> Self {
        Self {
            conn,
            backend,
            zone,
            offset: None,
            json: HashMap::default(),
            idle: true,
            signs: ReplicaSigns::default(),
        }
    }

    async fn set_offset(&mut self, offset: Offset) -> Result<(), Error> {
        if self.offset != Some(offset) {
            let minutes = offset.seconds().abs() / 60;
            let sign = if offset.is_negative() { '-' } else { '+' };
            self.conn
                .query_drop(format!(
                    "SET time_zone = '{sign}{:02}:{:02}'",
                    minutes / 60,
                    minutes % 60
                ))
                .await?;
            self.offset = Some(offset);
        }
        Ok(())
    }

    async fn columns(&mut self, sql: &str) -> Result<Arc<[Column]>, Error> {
        // A kept statement would not show a change to the schema, so this text is one that no load
        // has, and it is closed at once.
        let prepared = self.conn.prep(format!(" {sql}")).await?;
        let columns = prepared.columns();
        self.conn.close(prepared).await?;
        Ok(columns)
    }

    async fn learn_json(&mut self, columns: &[Column]) -> Result<(), Error> {
        const CHECKED: &str = "SELECT 0 /*M! + COUNT(*) FROM information_schema.CHECK_CONSTRAINTS \
            WHERE CONSTRAINT_SCHEMA = ? AND TABLE_NAME = ? AND CHECK_CLAUSE = ? */";
        for source in columns.iter().filter(|column| values::may_be_json(column)).map(source) {
            if !self.json.contains_key(&source) {
                let [schema, table, name] = &source;
                let prepared = self.conn.prep(CHECKED).await?;
                let check = format!("json_valid({})", Kind::Mysql.quote(name));
                let is_json = prepared.num_params() > 0
                    && self.conn.exec_first(prepared, (schema, table, check)).await? > Some(0);
                self.json.insert(source, if is_json { Scalar::Json } else { Scalar::Text });
            }
        }
        Ok(())
    }
}

/// Runs plain statements, and returns the first column of their rows.
async fn first_column(conn: &mut Conn, script: &str) -> Result<Vec<String>, Error> {
    let mut result = conn.query_iter(script).await?;
    let mut column = Vec::new();
    while !result.is_empty() {
        result.for_each(|row| column.extend(row.get_opt(0).and_then(Result::ok))).await?;
    }
    result.drop_result().await?;
    Ok(column)
}

/// Whether a collation ignores case, and what else it may ignore.
fn collation(name: &str) -> (bool, Ignores) {
    // These take some ASCII letters for one, such as `i` and `j`, or `i` and `y`.
    let languages = ["_roman_", "_la_", "_lithuanian_", "_lt_", "_latvian_", "_lv_"];
    let ignores = match name {
        // Other binary collations still ignore trailing spaces.
        _ if name.ends_with("nopad_bin") || name.ends_with("0900_bin") => Ignores::Nothing,
        _ if languages.iter().any(|language| name.contains(language)) => Ignores::Anything,
        _ => Ignores::Accents,
    };
    (name.ends_with("_ci"), ignores)
}

fn source(column: &Column) -> [String; 3] {
    [column.schema_str(), column.org_table_str(), column.org_name_str()].map(String::from)
}

fn names(columns: &[Column]) -> Vec<String> {
    columns.iter().map(|column| column.name_str().into()).collect()
}

impl From<mysql_async::Error> for Error {
    fn from(error: mysql_async::Error) -> Self {
        let error = match error {
            mysql_async::Error::Server(error) => error,
            mysql_async::Error::Io(error) => return Self::lost(error),
            mysql_async::Error::Driver(DriverError::ConnectionClosed) => {
                return Self::lost("the server closed it");
            }
            mysql_async::Error::Driver(error) => return Self::new(error),
            error => return Self::new(error),
        };
        let fault = match error.code {
            // Shutting down, connection killed, idle for too long.
            1053 | 1927 | 4031 => Fault::Lost,
            // A text that can't be converted to the character set of the column beside it.
            1267 | 1270 | 1271 | 3854 | 3988 => Fault::Character,
            // What a key, a row or a function can cause. 1644 is `SIGNAL`.
            1242 | 1300 | 1366 | 1525 | 1644 => Fault::Key,
            _ if error.state.starts_with("22") => Fault::Key,
            // An ambiguous name, rows of two widths, types that can't be compared, and bad syntax.
            1052 | 1241 | 4078 => Fault::Invalid,
            _ if error.state.starts_with("42") => Fault::Invalid,
            _ => Fault::Final,
        };
        Self::with_fault(fault, format_args!("{} (error {})", error.message, error.code))
    }
}
