#![doc = include_str!("../README.md")]

mod allowance;
mod background;
mod blob;
mod cache;
mod changes;
mod clock;
mod counters;
mod cutover;
mod error;
mod expiry;
mod filter;
mod fleet;
mod flight;
mod key;
mod lease;
mod loader;
mod local;
mod merge;
mod name;
mod node;
mod origin;
mod period;
mod pin;
mod random;
mod rate;
mod shed;
mod signal;
mod stamp;
mod status;
#[doc(hidden)]
pub mod store;
mod value;

pub use allowance::{Allowance, MissBudget};
pub use cache::{Answer, Cache, CacheBuilder, Peeked, Source};
pub use changes::Changes;
pub use cutover::Cutover;
pub use error::{BoxError, Cause, Error};
pub use filter::{Filter, Scan};
pub use jiff::Timestamp;
pub use key::Key;
pub use loader::{BadKey, Call, Loaded, Loader, RetryAfter};
pub use local::Cached;
pub use name::KeyBytes;
#[doc(hidden)]
pub use node::TaskWrapper;
pub use origin::{Origin, OriginBuilder};
pub use shed::{Shed, ShedBuilder};
pub use snowshed_filter::Kind as FilterKind;
pub use status::{CacheStatus, FilterStatus, OriginStatus, Reads, Status};
pub use value::Value;

/// The longest key, in bytes. Reading a longer one is an error.
pub const MAX_KEY_BYTES: usize = 1024;

/// The largest value, in bytes once encoded. Loading a larger one is that key's error.
pub const MAX_VALUE_BYTES: usize = 16 << 20;
