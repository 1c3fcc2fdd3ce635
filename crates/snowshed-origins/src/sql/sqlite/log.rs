//! Follows an SQLite file. It has no log, and tells only that something was written.
//!
//! Asking takes a lock that could fail a writer who has no busy timeout. So between markers it is
//! asked only after the file's time or size has changed, which takes none.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rusqlite::ErrorCode;
use tokio::sync::watch;
use tokio::time::timeout;

use super::{File, Handle, blocking};
use crate::Error;
use crate::follow::change::{Cause, Event, TableId};
use crate::follow::stream::{Batch, ChangeLog, Control, Pending, Reader, Stream, Watched};
use crate::sql::Access;

const TICK: Duration = Duration::from_millis(10);
/// A commit shows a little after its bytes are written. So it is asked for again at each power of two
/// of ticks, up to this.
const LAST_LOOK: u32 = 128;

struct FileReader {
    handle: Handle,
    version: Version,
    marker: watch::Receiver<u64>,
    /// Of the file and its write-ahead log.
    outside: [Option<(SystemTime, u64)>; 2],
    quiet_ticks: u32,
}

#[derive(PartialEq)]
struct Version {
    /// It changes with each commit, and means nothing to another connection.
    commits: i64,
    /// This shows a file that was copied over it, to which SQLite may be blind.
    modified: Option<SystemTime>,
}

struct Markers(watch::Sender<u64>);

impl ChangeLog for Arc<File> {
    fn setup<'a>(&'a self, _: &'a Watched) -> Pending<'a, String> {
        Box::pin(async { Ok("-- SQLite needs nothing to be followed.\n".into()) })
    }

    fn check<'a>(&'a self, _: &'a Watched) -> Pending<'a, Vec<String>> {
        Box::pin(async move { open(self).await.map(|_| Vec::new()) })
    }

    fn open<'a>(&'a self, _: &'a Watched, _: Option<&'a [u8]>) -> Pending<'a, Stream> {
        Box::pin(async move {
            let ((handle, version), (sender, marker)) = (open(self).await?, watch::channel(0));
            let reader = FileReader { handle, version, marker, outside: [None; 2], quiet_ticks: 0 };
            let control = Arc::new(Markers(sender));
            Ok(Stream { reader: Box::new(reader), control, is_resumed: false })
        })
    }
}

impl Control for Markers {
    fn mark(&self, number: u64) -> Pending<'_, ()> {
        self.0.send_replace(number);
        Box::pin(async { Ok(()) })
    }

    fn has_positions(&self) -> bool {
        false
    }
}

impl Reader for FileReader {
    fn next(&mut self) -> Pending<'_, Batch> {
        Box::pin(async move {
            let mut events = Vec::new();
            while events.is_empty() {
                let marker = match timeout(TICK, self.marker.changed()).await {
                    Ok(marked) => Some(
                        marked.map(|()| *self.marker.borrow_and_update()).map_err(Error::new)?,
                    ),
                    Err(_) if self.looks_written_to().await? => None,
                    Err(_) => continue,
                };
                if self.has_changed().await? {
                    events.push(Event::Table(TableId::new("main", ""), Cause::Unlogged));
                }
                events.extend(marker.map(Event::Marker));
            }
            Ok(Batch { events, position: Vec::new() })
        })
    }
}

impl FileReader {
    async fn looks_written_to(&mut self) -> Result<bool, Error> {
        let file = self.handle.file.clone();
        let outside = blocking(move || {
            let path = file.path.canonicalize().map_err(Error::new)?;
            let mut log = path.clone().into_os_string();
            log.push("-wal");
            Ok([time_and_size(&path), time_and_size(log.as_ref())])
        });
        let outside = outside.await?;
        self.quiet_ticks =
            if outside == self.outside { self.quiet_ticks.saturating_add(1) } else { 1 };
        self.outside = outside;
        Ok(self.quiet_ticks <= LAST_LOOK && self.quiet_ticks.is_power_of_two())
    }

    async fn has_changed(&mut self) -> Result<bool, Error> {
        match version(&self.handle).await {
            Ok(version) => Ok(std::mem::replace(&mut self.version, version) != self.version),
            // It was replaced, or is being copied over.
            Err(_) => {
                (self.handle, self.version) = open(&self.handle.file).await?;
                Ok(true)
            }
        }
    }
}

async fn open(file: &Arc<File>) -> Result<(Handle, Version), Error> {
    let file = file.clone();
    let handle = blocking(move || file.open(Access::Read)).await?;
    let version = version(&handle).await?;
    Ok((handle, version))
}

/// It waits for as long as a writer keeps readers out.
async fn version(handle: &Handle) -> Result<Version, Error> {
    loop {
        let file = handle.file.clone();
        let asked = handle.run(move |sqlite, _| {
            match sqlite.query_row("PRAGMA data_version", [], |row| row.get(0)) {
                Err(error) if error.sqlite_error_code() == Some(ErrorCode::DatabaseBusy) => {
                    Ok(None)
                }
                commits => Ok(Some(Version { commits: commits?, modified: file.modified() })),
            }
        });
        if let Some(version) = asked.await? {
            return Ok(version);
        }
    }
}

fn time_and_size(path: &Path) -> Option<(SystemTime, u64)> {
    let file = path.metadata().ok()?;
    Some((file.modified().ok()?, file.len()))
}

#[cfg(test)]
mod tests {
    use testkit::Folder;

    use crate::Origin;
    use crate::follow::probe::{Open, log_at};
    use crate::follow::stream::Watched;

    const CHANGED: [&str; 1] = [" unlogged"];

    async fn database(folder: &Folder, name: &str, script: &str) -> Origin {
        let origin =
            Origin::from_url(&format!("sqlite://{}/{name}", folder.path().display())).unwrap();
        origin.execute(script).await.unwrap();
        origin
    }

    async fn follow(origin: &Origin) -> Open {
        Open::new(log_at(&origin.to_string()).open(&Watched::default(), None).await.unwrap())
    }

    #[tokio::test]
    async fn each_commit_comes_before_the_next_marker_and_also_without_one() {
        for journal in ["delete", "wal"] {
            let folder = Folder::new();
            let script = format!(
                "PRAGMA journal_mode = {journal}; CREATE TABLE t (v); INSERT INTO t VALUES (0)"
            );
            let origin = database(&folder, "a.db", &script).await;
            let mut open = follow(&origin).await;
            for _ in 0..20 {
                assert_eq!(open.sync().await, [""; 0]);
                origin.execute("UPDATE t SET v = v + 1").await.unwrap();
                assert_eq!(open.sync().await, CHANGED);
            }
            origin.execute("BEGIN; UPDATE t SET v = 0; ROLLBACK").await.unwrap();
            assert_eq!(open.sync().await, [""; 0]);
            origin.execute("DROP TABLE t").await.unwrap();
            assert_eq!(open.stream.reader.next().await.unwrap().events.len(), 1);
        }
    }

    #[tokio::test]
    async fn a_file_that_is_moved_or_copied_into_its_place_is_a_change() {
        let folder = Folder::new();
        let path = |value: u8| folder.path().join(format!("{value}.db"));
        // Their headers are all the same.
        let make = async |value: u8| {
            database(
                &folder,
                &format!("{value}.db"),
                &format!("CREATE TABLE t AS SELECT {value} v"),
            )
            .await
        };
        let origin = make(2).await;
        let mut open = follow(&origin).await;
        for value in 3..7 {
            origin.rows("SELECT v FROM t").await.unwrap();
            make(value).await;
            // A file's time moves in steps of a few milliseconds.
            tokio::time::sleep(super::TICK * 2).await;
            match value % 2 {
                0 => std::fs::rename(path(value), path(2)).unwrap(),
                _ => drop(std::fs::copy(path(value), path(2)).unwrap()),
            }
            assert_eq!(open.sync().await, CHANGED);
            assert_eq!(origin.rows("SELECT v FROM t").await.unwrap(), [[Some(value.to_string())]]);
            assert_eq!(open.sync().await, [""; 0]);
        }
    }
}
