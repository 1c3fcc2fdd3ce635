//! The store: what holds the shared tier, leases, the log and presence. Each method is one atomic
//! step for each key, and any key may vanish at any time.

pub(crate) mod blob;
pub(crate) mod embedded;
mod keys;
mod permits;
pub(crate) mod redis;

use std::sync::Arc;
use std::time::Duration;

pub use futures_util::future::BoxFuture;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub use self::keys::StoreKey;
pub(crate) use self::keys::{cache_key, entry_key, origin_key, split_entry_key};
pub use self::permits::{Grant, LaneId, LaneRequest, PermitRequest, RECALL_WAIT};
use crate::base::Error;

/// The version of everything kept in the store, and of every message sent through it.
pub const FORMAT: u8 = 1;

/// How many stamps one key can hold. The least recently written gives way.
pub const SLOTS: usize = 4;
/// The log keeps at most this many records.
pub const LOG_RECORDS: u64 = 20_000;
/// The log keeps at most this many bytes.
pub const LOG_BYTES: usize = 8 << 20;
/// A reply stops adding records once it has this many bytes of them.
pub const PAGE_BYTES: usize = 1 << 20;
/// How long a lease outlasts its end if nobody takes it, and an error its pause.
pub const GRACE: Duration = Duration::from_secs(5);
/// How long a fill that is only for waiters lives.
pub const WAITERS_LIFE: Duration = Duration::from_secs(1);
/// How long a node that was refused a permit keeps its place in line without asking again.
pub const PLACE_IN_LINE: Duration = Duration::from_millis(500);

/// The answer for each item of a batch, in its order.
pub type Answers<'a, T> = BoxFuture<'a, Vec<Result<T, Error>>>;

/// One answer.
pub type Reply<'a, T> = BoxFuture<'a, Result<T, Error>>;

/// Both halves of a store.
pub trait Store: Entries + Control {}

impl<T: Entries + Control> Store for T {}

/// The shared tier and its leases.
pub trait Entries: Send + Sync + 'static {
    /// Reads each key, or takes its lease for `length` if nobody holds it.
    fn claim<'a>(&'a self, claims: &'a [Claim], length: Duration) -> Answers<'a, Claimed>;

    /// Makes each lease end `length` from now. `false` means that it was lost.
    fn extend<'a>(&'a self, leases: &'a [Lease], length: Duration) -> Answers<'a, bool>;

    /// Ends each lease and wakes its waiters. `false` means that it was lost, and nothing was written.
    fn settle<'a>(&'a self, settlements: &'a [Settlement]) -> Answers<'a, bool>;

    /// Removes all that each key holds: values, leases or a blob.
    fn delete<'a>(&'a self, keys: &'a [StoreKey]) -> Reply<'a, ()>;
}

/// What the nodes of a fleet share besides entries.
pub trait Control: Send + Sync + 'static {
    /// Grants presence, and reads the log.
    fn renew<'a>(&'a self, renewal: &'a Renewal) -> Reply<'a, Page>;

    /// Reads the log after `from`, without granting presence.
    fn read_log(&self, from: Position) -> Reply<'_, Page>;

    /// Ends a node's presence, and tells the writers who wait for it.
    fn leave(&self, node: u64) -> Reply<'_, ()>;

    /// Adds a record to the log and pushes it to every listener.
    fn append<'a>(&'a self, append: &'a Append) -> Reply<'a, Receipt>;

    /// Tells `writers` that `node` has applied the log up to `at`.
    fn acknowledge<'a>(&'a self, node: u64, at: Position, writers: &'a [u64]) -> Reply<'a, ()>;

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

/// The right to load one key under one stamp.
#[derive(Clone, Debug)]
pub struct Lease {
    /// The key.
    pub key: StoreKey,
    /// The hash of the epoch, generation, period, version and origin's identity.
    pub stamp: u64,
    /// Random, never zero, and used for only one claim of a key and stamp.
    pub token: u64,
}

/// A request for a value or, failing that, its lease.
#[derive(Clone, Debug)]
pub struct Claim {
    /// The lease to take.
    pub lease: Lease,
    /// A value with no more life left than this is a miss, unless it is firm.
    pub fresh_for: Duration,
    /// From the last [`Claimed::Busy`], if this claim follows one.
    pub failures_seen: Option<u8>,
}

/// The answer to a [`Claim`].
#[derive(Clone, Debug, PartialEq)]
pub enum Claimed {
    /// The shared tier has a value or an absence.
    Hit(Fill),
    /// The claim took the lease.
    Leased,
    /// Another flight holds the lease, and will wake this one.
    Busy {
        /// The other lease's token.
        token: u64,
        /// The time until it ends, unless it is extended.
        remaining: Duration,
        /// How many loads of this key have failed in a row, wrapping at 250.
        failures: u8,
    },
    /// The load that this claim waited for failed, or loads keep failing and are paused.
    Failed(Vec<u8>),
}

/// A value or an absence in the shared tier.
#[derive(Clone, Debug, PartialEq)]
pub struct Fill {
    /// `None` for an absence.
    pub value: Option<Vec<u8>>,
    /// The time that it has left.
    pub life: Duration,
    /// Whether it ends at a fixed instant, so that loading it again early would not lengthen it.
    pub firm: bool,
}

/// The end of a lease.
#[derive(Clone, Debug)]
pub struct Settlement {
    /// The lease.
    pub lease: Lease,
    /// What to leave in the key.
    pub ending: Ending,
    /// Leave it only if a flight is waiting, and a fill for [`WAITERS_LIFE`] at most.
    pub for_waiters: bool,
}

/// What a lease leaves in its key.
#[derive(Clone, Debug)]
pub enum Ending {
    /// A value or an absence, and any instant by which it ends, however late it arrives.
    Fill(Fill, Option<Timestamp>),
    /// An error. Any value stays. From the second failure in a row, loads pause for 50 ms,
    /// doubling up to a second.
    Fail(Vec<u8>),
    /// Nothing.
    Release,
}

/// A place in the log. Positions are consecutive within an epoch, and epoch 0 is "none yet".
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    /// Random, and new whenever the store may have lost anything.
    pub epoch: u64,
    /// The number of records up to here.
    pub index: u64,
}

impl Position {
    /// Whether this is `other`, or after it in the same epoch.
    pub fn has_reached(self, other: Self) -> bool {
        self.epoch == other.epoch && self.index >= other.index
    }
}

/// A request for presence.
#[derive(Clone, Debug)]
pub struct Renewal {
    /// The node.
    pub node: u64,
    /// How long the presence lasts.
    pub liveness: Duration,
    /// The longest `liveness` that the node has seen.
    pub longest: Duration,
    /// How far the node has applied the log.
    pub from: Position,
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
    /// The present nodes.
    pub nodes: Vec<u64>,
    /// The store's time.
    pub time: Timestamp,
    /// The epoch's age.
    pub age: Duration,
    /// The longest `liveness` that any node or writer has reported.
    pub longest: Duration,
}

/// The part of a [`Page`] that brings a node up to date.
#[derive(Clone, Debug, PartialEq)]
pub enum Records {
    /// The records right after the position asked for; not all of them, if they are large.
    Following(Vec<Vec<u8>>),
    /// They are gone, or of another epoch. Instead, each cache's generation, where it is not zero.
    Gap(Vec<(String, u64)>),
}

/// A record for the log.
#[derive(Clone, Debug)]
pub struct Append {
    /// The record.
    pub record: Vec<u8>,
    /// The caches whose generation becomes this record's index.
    pub cutovers: Vec<String>,
    /// The longest `liveness` that the writer has seen.
    pub longest: Duration,
}

/// What a writer must wait for.
#[derive(Clone, Debug)]
pub struct Receipt {
    /// The record's position.
    pub at: Position,
    /// Each present node, and the time that its presence has left.
    pub present: Vec<(u64, Duration)>,
    /// The epoch's age.
    pub age: Duration,
    /// The longest `liveness` that any node or writer has reported.
    pub longest: Duration,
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
    /// A record was appended.
    Record(Position, Vec<u8>),
    /// A node has applied the log up to here.
    Acknowledged(u64, Position),
    /// A node has given up its presence.
    Left(u64),
    /// These keys' leases have ended.
    Wake(Vec<StoreKey>),
    /// This node is next in line for a free permit.
    Permits,
}
