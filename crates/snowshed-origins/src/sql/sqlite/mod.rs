//! SQLite. Queries run on tokio's blocking threads, on connections that can't write.

mod log;
mod operand;
mod values;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use jiff::tz::TimeZone;
use parking_lot::Mutex;

use rusqlite::{InterruptHandle, OpenFlags};

use self::values::{bind, read, render};
use super::template::Template;
use super::time::Zone;
use super::{
    Access, Cancel, Connection, Database, Driver, Ignores, KeyColumn, Pending, Prepared,
    SharedSink, Slot, Statement, identity,
};
use crate::KeyPart;
use crate::error::{Fault, bail};
use crate::follow::stream::ChangeLog;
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
        Box::pin(blocking(move || Ok(Box::new(self.open(access)?) as _)))
    }

    fn change_log(self: Arc<Self>) -> Result<Arc<dyn ChangeLog>, Error> {
        Ok(Arc::new(self))
    }

    fn schema_query(&self) -> &'static str {
        include_str!("schema.sql")
    }

    fn identify<'a>(&self, _: &'a mut dyn Connection) -> Pending<'a, String> {
        let path = self.path.clone();
        Box::pin(blocking(move || identity::of_file(&path)))
    }
}

impl File {
    fn open(self: Arc<Self>, access: Access) -> Result<Handle, Error> {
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
            a.chars().map(KeyPart::fold_case).cmp(b.chars().map(KeyPart::fold_case))
        })?;
        operand::register(&sqlite, &self.zone)?;
        let interrupt = Arc::new(sqlite.get_interrupt_handle());
        Ok(Handle {
            file: self,
            inode,
            modified: Arc::default(),
            sqlite: Arc::new(Mutex::new(sqlite)),
            interrupt,
        })
    }

    fn modified(&self) -> Option<SystemTime> {
        self.path.metadata().and_then(|file| file.modified()).ok()
    }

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
    /// The file's time at the last piece of work.
    modified: Arc<Mutex<Option<SystemTime>>>,
    sqlite: Arc<Mutex<rusqlite::Connection>>,
    interrupt: Arc<InterruptHandle>,
}

impl Handle {
    fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&rusqlite::Connection, &TimeZone) -> Result<T, Error> + Send + 'static,
    ) -> Pending<'_, T> {
        let (sqlite, file, inode) = (self.sqlite.clone(), self.file.clone(), self.inode);
        let last_modified = self.modified.clone();
        Box::pin(blocking(move || {
            if inode.is_some() && inode != file.inode() {
                return Err(Error::with_fault(Fault::Lost, "the file was replaced"));
            }
            let (sqlite, modified) = (sqlite.lock(), file.modified());
            // SQLite keeps its pages if a file that was copied over this one has had as many commits.
            if std::mem::replace(&mut *last_modified.lock(), modified) != modified {
                sqlite.release_memory()?;
            }
            work(&sqlite, &file.zone)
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
    fn describe_column(&mut self, select: Arc<str>) -> Pending<'_, KeyColumn> {
        self.run(move |sqlite, _| {
            let prepared = prepare_afresh(sqlite, &select)?;
            let column = prepared.columns().next();
            let mut key = values::key_column(column.as_ref().and_then(|it| it.decl_type()));
            // A `UNION` compares as its first column does, and SQLite has only three collations.
            let equates = |other: &str| {
                let texts = format!("SELECT * FROM ({select}) UNION VALUES ('a'), ('{other}')");
                sqlite
                    .query_row(&format!("SELECT count(*) = 1 FROM ({texts})"), [], |row| row.get(0))
            };
            key.caseless = equates("A")?;
            if equates("a ")? {
                key.ignores = key.ignores.max(Ignores::Accents);
            }
            Ok(key)
        })
    }

    fn describe(&mut self, query: Arc<Template>, slots: Vec<Slot>) -> Pending<'_, Prepared> {
        self.run(move |sqlite, _| {
            let prepared = prepare_afresh(sqlite, &query.render(|_| "?".into()))?;
            let names = prepared.column_names().map(String::from).collect();
            Ok(Prepared { names, slots, repeats: false })
        })
    }

    fn query(&mut self, statement: Arc<Statement>, sink: SharedSink) -> Pending<'_, ()> {
        self.run(move |sqlite, zone| {
            let sql = render(&statement, zone);
            let mut prepared = sqlite.prepare_cached(&sql)?;
            bind(&mut prepared, &statement, zone)?;
            match read(&mut prepared, statement.query.purpose, &sink, &Zone(Ok(zone.clone()))) {
                // A statement that is still valid has failed on some row.
                Err(error) if error.fault == Fault::Invalid && sqlite.prepare(&sql).is_ok() => {
                    Err(Error::with_fault(Fault::Key, error))
                }
                outcome => outcome,
            }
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
        Cancel::Request(Box::new(move || {
            interrupt.interrupt();
            Box::pin(async { Ok(()) })
        }))
    }

    fn is_remote(&self) -> bool {
        false
    }
}

/// Preparing alone would not notice that the schema has changed.
fn prepare_afresh<'a>(
    sqlite: &'a rusqlite::Connection,
    sql: &str,
) -> rusqlite::Result<rusqlite::Statement<'a>> {
    sqlite.prepare("SELECT 1 FROM sqlite_schema")?.exists([])?;
    sqlite.prepare(sql)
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
            rusqlite::Error::SqlInputError { msg, .. } => Self::with_fault(Fault::Invalid, msg),
            // SQLite's code for any error in a statement or in a row's values.
            error if error.sqlite_error_code() == Some(rusqlite::ErrorCode::Unknown) => {
                Self::with_fault(Fault::Invalid, error)
            }
            error => Self::new(error),
        }
    }
}
