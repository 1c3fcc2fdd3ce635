//! SQLite. Queries run on tokio's blocking threads, on connections that can't write.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use jiff::tz::{Offset, TimeZone};
use parking_lot::Mutex;
use rusqlite::types::ValueRef;
use rusqlite::{InterruptHandle, OpenFlags};
use uuid::Uuid;

use super::row::{Row, Scalar};
use super::template::{Piece, Template, Use, placeholders};
use super::time::Zone;
use super::{
    Access, Cancel, Connection, Database, Description, Driver, KeyColumn, Pending, SharedSink,
    Statement,
};
use crate::error::{Fault, bail};
use crate::key::{Part, lower};
use crate::{Error, Kind};

/// How long a query waits for a writer's lock.
const BUSY_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) fn open(path: &str, zone: Option<TimeZone>) -> Result<Database, Error> {
    if path.is_empty() || path.ends_with(":memory:") || path.contains('?') {
        bail!(
            "an SQLite URL is just the path of a file, as in sqlite://shop.db or sqlite:///var/lib/shop.db"
        );
    }
    let file = File { path: path.into(), zone: zone.clone().unwrap_or(TimeZone::UTC) };
    Ok(Database::new(Kind::Sqlite, format!("sqlite://{path}"), zone, Arc::new(file)))
}

struct File {
    path: PathBuf,
    zone: TimeZone,
}

impl Driver for File {
    fn connect(self: Arc<Self>, access: Access) -> Pending<'static, Box<dyn Connection>> {
        Box::pin(blocking(move || {
            let flags = match access {
                Access::Read if !self.path.try_exists().map_err(Error::new)? => {
                    bail!("there is no such file")
                }
                Access::Read => OpenFlags::SQLITE_OPEN_READ_ONLY,
                Access::Write => OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_CREATE,
            };
            let inode = self.inode();
            let sqlite = rusqlite::Connection::open_with_flags(
                &self.path,
                flags | OpenFlags::SQLITE_OPEN_NO_MUTEX,
            )?;
            sqlite.busy_timeout(BUSY_TIMEOUT)?;
            sqlite.set_prepared_statement_cache_capacity(64);
            // Otherwise a misspelt name in double quotes is taken for a string.
            sqlite.set_db_config(
                rusqlite::config::DbConfig::SQLITE_DBCONFIG_DQS_DML,
                access == Access::Write,
            )?;
            sqlite.create_collation("caseless", |a, b| {
                a.chars().map(lower).cmp(b.chars().map(lower))
            })?;
            let zone = Zone(Ok(self.zone.clone()));
            sqlite.create_collation("instant", move |a, b| {
                match (zone.parse(a.as_bytes()), zone.parse(b.as_bytes())) {
                    (Ok(Some(a)), Ok(Some(b))) => a.cmp(&b),
                    _ => a.cmp(b),
                }
            })?;
            let interrupt = Arc::new(sqlite.get_interrupt_handle());
            Ok(Box::new(Handle {
                file: self,
                inode,
                sqlite: Arc::new(Mutex::new(sqlite)),
                interrupt,
            }) as _)
        }))
    }

    fn schema_query(&self) -> &'static str {
        include_str!("schema.sql")
    }
}

impl File {
    /// What tells this file from one that is moved into its place. Elsewhere than on Unix, an open
    /// file can't be replaced.
    fn inode(&self) -> Option<u64> {
        #[cfg(unix)]
        return self.path.metadata().ok().map(|file| std::os::unix::fs::MetadataExt::ino(&file));
        #[cfg(not(unix))]
        None
    }
}

struct Handle {
    file: Arc<File>,
    inode: Option<u64>,
    sqlite: Arc<Mutex<rusqlite::Connection>>,
    interrupt: Arc<InterruptHandle>,
}

impl Handle {
    fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&rusqlite::Connection, &TimeZone) -> Result<T, Error> + Send + 'static,
    ) -> Pending<'_, T> {
        let (sqlite, file, inode) = (self.sqlite.clone(), self.file.clone(), self.inode);
        Box::pin(blocking(move || {
            if inode.is_some() && inode != file.inode() {
                return Err(Error::with_fault(Fault::Lost, "the file was replaced"));
            }
            work(&sqlite.lock(), &file.zone)
        }))
    }
}

impl Drop for Handle {
    /// A runtime that shuts down waits for its blocking threads.
    fn drop(&mut self) {
        self.interrupt.interrupt();
    }
}

impl Connection for Handle {
    fn describe(&mut self, query: Arc<Template>, parts: usize) -> Pending<'_, Description> {
        self.run(move |sqlite, _| {
            let prepared = sqlite
                .prepare(&query.render(&format!("IN (VALUES {})", placeholders(1, parts)), "?"))?;
            let key = |column: rusqlite::Column<'_>| {
                let declared = column.decl_type().unwrap_or("").to_ascii_uppercase();
                // Any column can hold any value, so none is known to refuse a key.
                let scalar = match () {
                    () if ["CHAR", "TEXT", "CLOB"].iter().any(|word| declared.contains(word)) => {
                        Scalar::Text
                    }
                    () if declared.contains("BLOB") => Scalar::Bytes,
                    () => Scalar::Other,
                };
                KeyColumn { scalar, type_name: declared }
            };
            Ok(Description {
                names: prepared.column_names().map(String::from).collect(),
                keys: prepared.columns().take(parts).map(key).collect(),
            })
        })
    }

    fn query(&mut self, statement: Arc<Statement>, sink: SharedSink) -> Pending<'_, ()> {
        self.run(move |sqlite, zone| {
            // SQLite keeps times as text, in many forms. `:since` does without the collation that
            // compares them, because it would cost the query its index.
            let time =
                if statement.query.purpose == Use::Changes { "?" } else { "(? COLLATE instant)" };
            let mut prepared =
                sqlite.prepare_cached(&statement.query.render(&in_keys(&statement), time))?;
            bind(&mut prepared, &statement, zone)?;
            read(&mut prepared, &sink, &Zone(Ok(zone.clone())))
        })
    }

    fn execute(&mut self, script: Arc<str>) -> Pending<'_, ()> {
        self.run(move |sqlite, _| Ok(sqlite.execute_batch(&script)?))
    }

    fn is_idle(&self) -> bool {
        true
    }

    fn canceller(&self) -> Cancel {
        let interrupt = self.interrupt.clone();
        Box::new(move || {
            interrupt.interrupt();
            Box::pin(async { Ok(()) })
        })
    }
}

fn in_keys(statement: &Statement) -> String {
    let width = statement.parts.len();
    // `NOCASE` knows only ASCII, so it would not match the row `Émile` to our lower-case key.
    let needs_unicode = |part: usize| {
        let mut cells = statement.cells.iter().skip(part).step_by(width);
        let cased = |letter: char| !letter.is_ascii() && letter.is_lowercase();
        statement.parts[part].0.is_caseless()
            && cells.any(|cell| String::from_utf8_lossy(cell.text).contains(cased))
    };
    let values = placeholders(statement.padded_key_count(), width);
    if width == 1 && !needs_unicode(0) {
        return format!("IN ({values})");
    }
    // SQLite uses an index for rows from a `SELECT`, but not for a bare `VALUES`.
    let column = |part| {
        format!("column{}{}", part + 1, if needs_unicode(part) { " COLLATE caseless" } else { "" })
    };
    format!(
        "IN (SELECT {} FROM (VALUES {values}))",
        (0..width).map(column).collect::<Vec<_>>().join(",")
    )
}

fn bind(
    prepared: &mut rusqlite::Statement<'_>,
    statement: &Statement,
    zone: &TimeZone,
) -> Result<(), Error> {
    let mut bound = 0;
    for piece in &statement.query.pieces {
        let mut next = |value: ValueRef<'_>| {
            bound += 1;
            prepared.raw_bind_parameter(bound, value)
        };
        match piece {
            Piece::Sql(_) => {}
            Piece::Time => next(time_text(statement.time, zone).as_str().into())?,
            Piece::Keys => statement
                .padded_cells()
                .try_for_each(|(part, text)| next(key_value(part, text, &mut [0; 16])))?,
        }
    }
    if bound != prepared.parameter_count() {
        bail!("the query has a parameter of its own, such as `?`, which nothing fills");
    }
    Ok(())
}

fn key_value<'a>(
    (part, column): &(Part, KeyColumn),
    text: &'a [u8],
    uuid: &'a mut [u8; 16],
) -> ValueRef<'a> {
    let number = str::from_utf8(text).ok().and_then(|text| text.parse::<i64>().ok());
    let number = number.filter(|number| itoa::Buffer::new().format(*number).as_bytes() == text);
    match (part, column.scalar, number) {
        (Part::Uuid, Scalar::Bytes, _) => {
            *uuid = Uuid::try_parse_ascii(text).unwrap_or_default().into_bytes();
            ValueRef::Blob(uuid)
        }
        (_, Scalar::Bytes, _) => ValueRef::Blob(text),
        (_, Scalar::Other, Some(number)) => ValueRef::Integer(number),
        _ => ValueRef::Text(text),
    }
}

/// A time as SQLite's own functions write it.
fn time_text(time: Timestamp, zone: &TimeZone) -> String {
    let time = time.to_zoned_datetime(zone.clone());
    let format = if time.offset() == Offset::UTC { "%F %T%.f" } else { "%F %T%.f%:z" };
    time.strftime(format).to_string()
}

fn read(
    prepared: &mut rusqlite::Statement<'_>,
    sink: &SharedSink,
    zone: &Zone,
) -> Result<(), Error> {
    let columns = |prepared: &rusqlite::Statement<'_>| -> (Vec<String>, Vec<Scalar>) {
        prepared
            .columns()
            .map(|column| (column.name().into(), declared(column.decl_type())))
            .unzip()
    };
    let (names, mut scalars) = columns(prepared);
    let (mut sink, mut row, mut first) = (sink.lock(), Row::default(), true);
    sink.start(&names, zone)?;
    let mut rows = prepared.raw_query();
    while let Some(found) = rows.next()? {
        // The first step prepares the statement again if the schema has changed.
        if std::mem::take(&mut first) {
            let names;
            (names, scalars) = columns(found.as_ref());
            sink.start(&names, zone)?;
        }
        row.clear();
        for (index, scalar) in scalars.iter().enumerate() {
            match (found.get_ref(index)?, *scalar) {
                (ValueRef::Null, _) => row.push(Scalar::Null, b""),
                (ValueRef::Integer(0), Scalar::Bool) => row.push(Scalar::Bool, b"f"),
                (ValueRef::Integer(1), Scalar::Bool) => row.push(Scalar::Bool, b"t"),
                (ValueRef::Integer(number), _) => row.push_int(number),
                (ValueRef::Real(f64::INFINITY), _) => row.push(Scalar::Float, b"Infinity"),
                (ValueRef::Real(f64::NEG_INFINITY), _) => row.push(Scalar::Float, b"-Infinity"),
                (ValueRef::Real(number), _) => {
                    row.push_display(Scalar::Float, format_args!("{number:?}"))
                }
                (ValueRef::Text(text), Scalar::Json | Scalar::Time) => row.push(*scalar, text),
                (ValueRef::Text(text), _) => row.push(Scalar::Text, text),
                (ValueRef::Blob(bytes), _) => row.push(Scalar::Bytes, bytes),
            }
        }
        sink.row(&row)?;
    }
    Ok(())
}

/// What a column's declared type adds to the type of its values.
fn declared(name: Option<&str>) -> Scalar {
    match name.unwrap_or("").to_ascii_uppercase() {
        name if name.starts_with("BOOL") => Scalar::Bool,
        name if name.starts_with("JSON") => Scalar::Json,
        name if name.starts_with("DATETIME") || name.starts_with("TIMESTAMP") => Scalar::Time,
        _ => Scalar::Text,
    }
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.map_err(Error::new)?
}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        match error {
            // Its own text quotes the query with all its placeholders.
            rusqlite::Error::SqlInputError { msg, .. } => Self::new(msg),
            error => Self::new(error),
        }
    }
}
