//! SQLite. Queries run on tokio's blocking threads, on connections that can't write.

mod operand;
mod values;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use jiff::tz::TimeZone;
use parking_lot::Mutex;

use rusqlite::{InterruptHandle, OpenFlags};

use self::values::{bind, read, render};
use super::row::Scalar;
use super::template::{Template, placeholders};
use super::time::Zone;
use super::{
    Access, Cancel, Connection, Database, Description, Driver, KeyColumn, Pending, SharedSink,
    Statement,
};
use crate::error::{Fault, bail};
use crate::key::lower;
use crate::{Error, Kind};

/// How long a query waits for a writer's lock.
const BUSY_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) fn open(path: &str, zone: Option<TimeZone>) -> Database {
    let file = File { path: path.into(), zone: zone.clone().unwrap_or(TimeZone::UTC) };
    Database::new(Kind::Sqlite, format!("sqlite://{path}"), zone, Arc::new(file))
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
            operand::register(&sqlite, &self.zone)?;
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
            // Preparing alone would not notice that the schema has changed.
            sqlite.prepare("SELECT 1 FROM sqlite_schema")?.exists([])?;
            let prepared = sqlite
                .prepare(&query.render(&format!("IN (VALUES {})", placeholders(1, parts)), "?"))?;
            let key = |(index, column): (usize, rusqlite::Column<'_>)| {
                let declared = column.decl_type().unwrap_or("").to_ascii_uppercase();
                // Any column can hold any value, so none is known to refuse a key.
                let scalar = match () {
                    () if ["CHAR", "TEXT", "CLOB"].iter().any(|word| declared.contains(word)) => {
                        Scalar::Text
                    }
                    () if declared.contains("BLOB") => Scalar::Bytes,
                    () => Scalar::Other,
                };
                let collation =
                    prepared.column_metadata(index).ok().flatten().and_then(|found| found.4);
                let is = |name: &[u8]| {
                    collation.as_ref().is_some_and(|it| it.to_bytes().eq_ignore_ascii_case(name))
                };
                KeyColumn {
                    scalar,
                    caseless: is(b"NOCASE"),
                    loose: is(b"RTRIM"),
                    type_name: String::new(),
                }
            };
            Ok(Description {
                names: prepared.column_names().map(String::from).collect(),
                keys: prepared.columns().take(parts).enumerate().map(key).collect(),
            })
        })
    }

    fn query(&mut self, statement: Arc<Statement>, sink: SharedSink) -> Pending<'_, ()> {
        self.run(move |sqlite, zone| {
            let mut prepared = sqlite.prepare_cached(&render(&statement, zone))?;
            bind(&mut prepared, &statement, zone)?;
            read(&mut prepared, &sink, &Zone(Ok(zone.clone())))
        })
    }

    fn execute(&mut self, script: Arc<str>) -> Pending<'_, Vec<String>> {
        self.run(move |sqlite, _| Ok(sqlite.execute_batch(&script).map(|()| Vec::new())?))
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
