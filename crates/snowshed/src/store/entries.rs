//! The half of a store that holds the shared tier and its leases. To the store a value is only bytes
//! with a life; what they mean, and whether they are still of use, is for the nodes to say.

use std::time::Duration;

use jiff::Timestamp;

use super::{Answers, Reply, StoreKey};

/// How many stamps one key can hold. The least recently leased gives way.
pub const SLOTS: usize = 4;
/// How long a lease outlasts its end if nobody takes it.
pub const GRACE: Duration = Duration::from_secs(5);
/// How long an error outlasts its pause, so that the key's next load knows of it.
pub const FAILURE_LIFE: Duration = Duration::from_secs(60);
/// How long a fill that is only for waiters lives.
pub const WAITERS_LIFE: Duration = Duration::from_secs(1);

/// The shared tier and its leases.
pub trait Entries: Send + Sync + 'static {
    /// Reads each key, or takes its lease for `length` if nobody holds it. If that is zero it only
    /// reads: it counts as no waiter, and [`Claimed::Leased`] says that there was nothing to read.
    fn claim<'a>(&'a self, claims: &'a [Claim], length: Duration) -> Answers<'a, Claimed>;

    /// Makes each lease end `length` from now. `false` means that it was lost.
    fn extend<'a>(&'a self, leases: &'a [Lease], length: Duration) -> Answers<'a, bool>;

    /// Ends each lease and wakes its waiters. `false` means that it was lost, and nothing was written.
    fn settle<'a>(&'a self, settlements: &'a [Settlement]) -> Answers<'a, bool>;

    /// About how many bytes each key holds, which is the most that a claim of it reads.
    fn sizes<'a>(&'a self, keys: &'a [StoreKey]) -> Answers<'a, usize>;

    /// What a key holds under one stamp. It changes nothing.
    fn inspect<'a>(&'a self, key: &'a StoreKey, stamp: u64) -> Reply<'a, SlotContents>;

    /// Removes all that each key holds: values, leases or a blob.
    fn delete<'a>(&'a self, keys: &'a [StoreKey]) -> Reply<'a, ()>;
}

/// The right to load one key under one stamp.
#[derive(Clone, Debug)]
pub struct Lease {
    /// The key.
    pub key: StoreKey,
    /// The hash of the stamp.
    pub stamp: u64,
    /// Random, never zero, and used for only one claim of a key and stamp.
    pub token: u64,
}

/// A request for a value or, failing that, its lease.
#[derive(Clone, Debug)]
pub struct Claim {
    /// The lease to take.
    pub lease: Lease,
    /// The `filled_by` of a value that the node has seen and has no use for, as when it is about to
    /// expire. For this claim that value doesn't count; for others it stays until it is replaced.
    pub rejected: Option<u64>,
    /// From the last [`Claimed::Busy`], if this claim follows one.
    pub failures_seen: Option<u8>,
}

impl Claim {
    /// A claim that follows no other.
    pub fn first(lease: Lease) -> Self {
        Self { lease, rejected: None, failures_seen: None }
    }
}

/// The answer to a [`Claim`].
#[derive(Clone, Debug, PartialEq)]
pub enum Claimed {
    /// The shared tier has a value.
    Hit {
        /// The value.
        bytes: Vec<u8>,
        /// The time that it has left.
        life: Duration,
        /// The token of the lease that left it there.
        filled_by: u64,
    },
    /// The claim took the lease.
    Leased,
    /// The same, for a key whose last load failed with this error.
    LeasedAfter(Vec<u8>),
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

/// What a key holds under one stamp.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SlotContents {
    /// Its value, and the time that this has left.
    pub value: Option<(Vec<u8>, Duration)>,
    /// Whether a flight holds its lease.
    pub is_leased: bool,
    /// The error of its last load, if that failed.
    pub failure: Option<Vec<u8>>,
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
    /// A value.
    Fill {
        /// The value.
        bytes: Vec<u8>,
        /// How long it lives.
        life: Duration,
        /// An instant by which it ends, however late it arrives.
        ends: Option<Timestamp>,
    },
    /// An error. Any value stays. From the second failure in a row, loads pause for 50 ms,
    /// doubling up to 2 s.
    Fail(Vec<u8>),
    /// Nothing.
    Release,
}
