#![doc = include_str!("../README.md")]

// The layers, from the top. Each imports only from those below it.
mod api; // What programs call: nodes, caches and their settings.

mod tasks; // What each cache does unasked: refreshes, sweeps, pins, schedules, scans, polls, following.

mod engine; // One cache's reads. `engine/miss.rs` tells the story of a miss.

mod filter; // Which keys the origin is known not to have.

mod origin; // The budget of calls to an origin.

mod fleet; // This node among the others. `fleet/writer.rs` tells the story of an invalidation.

mod local; // The node's own memory.

mod store; // Redis, and its stand-in for a node by itself.

mod base; // Keys, values, loaders, errors, time and tasks.

pub use api::{
    BatchGuard, Cache, CacheBuilder, CacheStatus, Claims, FleetCaches, Follow, Following,
    Inspection, LoadGuard, Origin, OriginBuilder, Recorder, Shed, ShedBuilder, Status,
    TurnedAwayBy, ValueOrGuard,
};
pub use base::{
    BadKey, BoxError, Call, Case, Cause, Cutover, Error, Key, KeyBytes, KeyPart, KeyRule,
    KeySettings, KeyType, Letters, Loaded, Loader, MAX_KEY_BYTES, MAX_TAG_BYTES, MAX_TAGS,
    MAX_VALUE_BYTES, NoRoom, RetryAfter, Seat, TaskWrapper, Value, check_name, check_tags,
};
pub use engine::{Allowance, Answer, MissBudget, Peeked, Reads, Source};
pub use filter::{Filter, FilterStatus, Scan};
pub use jiff::Timestamp;
pub use local::Cached;
pub use origin::OriginStatus;
pub use snowshed_filter::Kind as FilterKind;
pub use tasks::{Changes, ChangesStatus, FollowStatus, Follower, Lead, Start, SyncPoint};

/// The stores and the scheduler's hook, for snowshed's own tests. This is not a stable interface.
#[cfg(feature = "testing")]
pub mod testing {
    pub use crate::base::{TagId, TaskWrapper};
    pub use crate::store::embedded::{Backup, Embedded};
    pub use crate::store::redis::{Redis, Settings};
    pub use crate::store::*;
}

/// What `snowshed drill` needs to reach the same Redis as a node. This is not a stable interface.
#[cfg(feature = "drill")]
pub mod drill {
    pub use crate::store::redis::{Redis, Settings};
}
