//! What the follower needs from each kind of database.
//!
//! Once the follower has dropped one of these futures, it asks that stream for nothing but
//! [`Control::versions`]. After any error it drops the stream, and the next leader starts with a cutover.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::time::timeout;

use super::change::{Event, TableId};
use crate::Error;

pub(crate) type Pending<'a, T> = BoxFuture<'a, Result<T, Error>>;

/// For each table that can change without a trace in the log, a text that changes when it does.
pub(crate) type Versions = BTreeMap<TableId, String>;

/// What the followed caches read.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Watched {
    /// As the queries and views name them. The stream finds their partitions, and whatever else
    /// changes their rows.
    pub(crate) tables: BTreeSet<TableId>,
    /// Only their definitions are watched.
    pub(crate) views: BTreeSet<TableId>,
    /// The names of the user's functions that are called. Their definitions are watched.
    pub(crate) functions: Vec<String>,
}

/// A database's log of changes. Making one does no I/O.
pub(crate) trait ChangeLog: Send + Sync {
    /// The SQL that makes `watched` followable. It is safe to run twice.
    fn setup<'a>(&'a self, watched: &'a Watched) -> Pending<'a, String>;

    /// Fails, saying what to run, unless `watched` can be followed. Otherwise it returns advice.
    fn check<'a>(&'a self, watched: &'a Watched) -> Pending<'a, Vec<String>>;

    /// Checks as `check` does, and starts to read: from `resume`, which is a [`Batch::position`] of
    /// a stream that may still be open on another node, or if that can't be done, from now.
    fn open<'a>(&'a self, watched: &'a Watched, resume: Option<&'a [u8]>) -> Pending<'a, Stream>;
}

/// An open log. Dropping it leaves nothing in the database.
pub(crate) struct Stream {
    pub(crate) reader: Box<dyn Reader>,
    pub(crate) control: Arc<dyn Control>,
    /// Whether it goes on from `resume` with no gap. If not, each commit is either visible by now or
    /// will be in an event.
    pub(crate) is_resumed: bool,
}

pub(crate) trait Reader: Send {
    /// Waits for more of the log, and returns all that is at hand, up to a few megabytes, once other
    /// sessions can see it. It fails if the database falls silent.
    fn next(&mut self) -> Pending<'_, Batch>;
}

/// Is used while [`Reader::next`] waits.
pub(crate) trait Control: Send + Sync {
    /// Has an [`Event::Marker`] come through the reader. Numbers rise, and calls don't overlap.
    fn mark(&self, number: u64) -> Pending<'_, ()>;

    /// They mean nothing to another stream, so one that takes over must overlap with this one.
    fn versions(&self) -> Pending<'_, Versions> {
        Box::pin(async { Ok(Versions::new()) })
    }

    /// Whether a stream can go on from a [`Batch::position`]. If not, it can only overlap with the one before.
    fn has_positions(&self) -> bool {
        true
    }

    /// The fleet has everything up to this [`Batch::position`], so the database may forget it.
    fn acknowledge(&self, _position: &[u8]) {}
}

#[derive(Debug)]
pub(crate) struct Batch {
    /// In the log's order. There may be none.
    pub(crate) events: Vec<Event>,
    /// What another node needs in order to go on after these events.
    pub(crate) position: Vec<u8>,
}

/// The result of a question to the database, unless the connection falls silent.
pub(crate) async fn within<T>(
    limit: Duration,
    work: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    timeout(limit, work).await.map_err(|_| Error::lost(format_args!("no answer in {limit:?}")))?
}
