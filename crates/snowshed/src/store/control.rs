//! The half of a store that holds what nodes share besides entries: the epoch, the log, presence, the
//! catalog of caches, the marks of tags, and permits. These are kept in one key, so they are lost together or not at all.
//!
//! The log goes out in **rounds**. A round pushes all the records that are new since the last, and ends
//! once each node that was present at its start has reported them applied, has left, or has run out of
//! the presence that it had then. Records that come meanwhile go out together in the next round. So a
//! node makes one report for each round, however many invalidations there are.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Grant, PermitRequest, Reply, StoreKey};
use crate::base::{Error, TagId};

/// The log keeps at most this many records.
pub const LOG_RECORDS: u64 = 20_000;
/// The log keeps at most this many bytes.
pub const LOG_BYTES: usize = 8 << 20;
/// The store keeps about this many bytes of marks: 8 for each, and 12 for each record that has any.
pub const MARK_BYTES: usize = 2 << 20;
/// It keeps them, and drops them, in chunks of about this size.
pub const MARK_CHUNK_BYTES: usize = 2 << 10;
/// A reply or a push stops adding records, or declarations, once it has this many bytes of them.
pub const PAGE_BYTES: usize = 1 << 20;
/// Nothing leaves the catalog during an epoch. Past this many declarations a new epoch starts, in which
/// only the caches that are still in use are declared.
pub const CATALOG_SIZE: u64 = 100_000;
/// An epoch is not ended for its catalog's size until it is this old.
pub const CATALOG_AGE: Duration = Duration::from_secs(3600);

/// What the nodes of a fleet share besides entries.
pub trait Control: Send + Sync + 'static {
    /// Grants presence, declares caches, reports the node's position, and reads the log.
    fn renew<'a>(&'a self, renewal: &'a Renewal) -> Reply<'a, Page>;

    /// Reads the log after `from`.
    fn read_log(&self, from: Position) -> Reply<'_, Records>;

    /// Ends a node's presence.
    fn leave(&self, node: u64) -> Reply<'_, ()>;

    /// Adds a record to the log, unless its writer has not seen the whole catalog.
    fn append<'a>(&'a self, append: &'a Append) -> Reply<'a, Appended>;

    /// Says that `node` has applied the log up to `at`.
    fn report(&self, node: u64, at: Position) -> Reply<'_, ()>;

    /// How far the log is confirmed.
    fn confirmed(&self) -> Reply<'_, Confirmed>;

    /// The present nodes.
    fn nodes(&self) -> Reply<'_, Vec<PresentNode>>;

    /// Hands pushes for `node` to `sink` until the connection fails. Pushes can be lost.
    fn listen(&self, node: u64, sink: Sink) -> BoxFuture<'_, Error>;

    /// Reports the permits that a node still holds, and asks for more.
    fn permits<'a>(&'a self, request: &'a PermitRequest) -> Reply<'a, Grant>;

    /// Reads a blob, or its first `most` bytes. A missing one is empty.
    fn read_blob<'a>(&'a self, key: &'a StoreKey, most: Option<usize>) -> Reply<'a, Vec<u8>>;

    /// Writes a blob, to keep for `life` or for good.
    fn write_blob<'a>(
        &'a self,
        key: &'a StoreKey,
        bytes: &'a [u8],
        life: Option<Duration>,
    ) -> Reply<'a, ()>;
}

/// A place in the log, or in the catalog. Epoch 0 is "none yet".
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    /// Random, and new whenever the store may have lost anything.
    pub epoch: u64,
    /// The number of items in this epoch up to here.
    pub index: u64,
}

impl Position {
    /// Whether this is `other`, or after it in the same epoch.
    pub fn has_reached(self, other: Self) -> bool {
        self.epoch == other.epoch && self.index >= other.index
    }
}

/// A request for presence.
#[derive(Clone, Debug, Default)]
pub struct Renewal {
    /// The node.
    pub node: u64,
    /// By which a person can find it: its host and process.
    pub name: Arc<str>,
    /// Its [`REVISION`](super::REVISION).
    pub understands: u8,
    /// How long the presence lasts.
    pub liveness: Duration,
    /// The longest `liveness` that the node has seen.
    pub longest: Duration,
    /// How far the node has applied the log.
    pub from: Position,
    /// How far it has read the catalog.
    pub catalog: Position,
    /// Declarations to add to the catalog, unless it has them.
    pub declare: Vec<Vec<u8>>,
    /// The permits that it holds by origin, which count from now if it was not present. If it comes from another
    /// epoch, it counts as holding them all until it asks again or this epoch is `longest` old.
    pub permits: Vec<(Arc<str>, u32)>,
}

/// The state of the fleet, and a stretch of its log.
#[derive(Clone, Debug)]
pub struct Page {
    /// The last record's position.
    pub head: Position,
    /// The records asked for, or what stands in for them.
    pub records: Records,
    /// If those are a [`Records::Gap`], the marks up to `head`. Otherwise it is empty.
    pub marks: MarkHistory,
    /// The index at which the last finished round ended.
    pub confirmed: u64,
    /// Whether the round under way waits for this node's report.
    pub report_due: bool,
    /// What the node has not read of the catalog.
    pub catalog: CatalogPage,
    /// The present nodes.
    pub nodes: Vec<u64>,
    /// The store's time.
    pub time: Timestamp,
    /// The epoch's age.
    pub age: Duration,
    /// The longest `liveness` that any node or writer has reported.
    pub longest: Duration,
}

/// What brings a node up to date with the log.
#[derive(Clone, Debug, PartialEq)]
pub enum Records {
    /// The records right after the position asked for; not all of them, if they are large.
    Following(Vec<Vec<u8>>),
    /// They are gone, or of another epoch. Instead, each cache's generation, where it is not zero.
    Gap(Vec<(String, u64)>),
}

/// The tags that records have marked, as far back as the store remembers.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct MarkHistory {
    /// The marks of the records up to this index may have been dropped.
    pub floor: u64,
    /// Each with the index of its record, in no order. Of a family, only the last mark is here.
    pub marks: Vec<(u64, TagId)>,
}

/// The answer to [`Control::confirmed`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Confirmed {
    /// Where the last finished round ended.
    pub at: Position,
    /// Whether the epoch is older than any presence from an earlier one can be.
    pub is_settled: bool,
}

/// The declarations after the position asked for, or from the start if that was in another epoch.
#[derive(Clone, Debug, PartialEq)]
pub struct CatalogPage {
    /// Not all of them, if they are large.
    pub declarations: Vec<Vec<u8>>,
    /// The position of the last one here.
    pub end: Position,
}

/// A record for the log.
#[derive(Clone, Debug, Default)]
pub struct Append {
    /// The node to tell when the record's round has ended.
    pub writer: u64,
    /// The record.
    pub record: Vec<u8>,
    /// The caches whose generation becomes this record's index.
    pub cutovers: Vec<String>,
    /// The tags that it marks. The store keeps the latest [`MARK_BYTES`] of these.
    pub marks: Vec<TagId>,
    /// The families that it marks. The store keeps each one's last mark for the whole epoch.
    pub family_marks: Vec<TagId>,
    /// How far the writer had read the catalog when it made the record.
    pub catalog: Position,
    /// The longest `liveness` that the writer has seen.
    pub longest: Duration,
}

/// The answer to an [`Append`].
#[derive(Clone, Debug)]
pub enum Appended {
    /// The record is in the log.
    Done(Receipt),
    /// It is not, since the catalog has more than the writer knew.
    CatalogUnread(CatalogPage),
}

/// What a writer must wait for.
#[derive(Clone, Debug)]
pub struct Receipt {
    /// The record's position.
    pub at: Position,
    /// The time until all the presence that has been granted so far has ended. It is zero if no node is
    /// present, since the record's round has then ended already.
    pub presence_left: Duration,
    /// The epoch's age.
    pub age: Duration,
    /// The longest `liveness` that any node or writer has reported.
    pub longest: Duration,
}

/// A node that has presence.
#[derive(Clone, Debug, PartialEq)]
pub struct PresentNode {
    /// The node.
    pub node: u64,
    /// From its [`Renewal`].
    pub name: String,
    /// From its [`Renewal`].
    pub understands: u8,
    /// Whether the round under way waits for its report.
    pub report_due: bool,
}

/// Takes pushes.
pub type Sink = Arc<dyn Fn(Push) + Send + Sync>;

/// What the store tells a listener unasked.
#[derive(Clone, Debug, PartialEq)]
pub enum Push {
    /// Pushes arrive from now on; earlier ones may have been missed.
    Listening,
    /// A new epoch has started.
    Epoch,
    /// A round has started, and every present node must report.
    Round {
        /// Where the last round ended, so the log is confirmed up to here.
        from: Position,
        /// The index at which this one ends.
        to: u64,
        /// The records after `from`; not all of them, if they are large or trimmed.
        records: Vec<Vec<u8>>,
    },
    /// A round with a record of this node has ended here, and none follows it yet.
    Confirmed(Position),
    /// These keys' leases have ended.
    Wake(Vec<StoreKey>),
    /// This node is next in line for a free permit.
    Permits,
}
