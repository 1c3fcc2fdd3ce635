//! What every layer uses. Nothing here knows about caches, the fleet or the store.

mod batcher;
mod call;
mod clock;
mod cutover;
mod error;
mod host;
mod key;
mod key_bytes;
mod key_rule;
mod key_settings;
mod load_memory;
mod loader;
mod name;
mod plain_spelling;
pub(crate) mod random;
mod rare_letters;
mod rate;
mod registry;
mod tag;
mod tag_names;
mod tuple_key;
mod value;
mod wait;

pub(crate) use self::batcher::{BatchQueue, SendsBatches, Turn, weight_of};
pub use self::call::{Call, NoRoom, Seat};
pub(crate) use self::call::{CloseIdle, GivesSeats};
pub(crate) use self::clock::{Clock, Offset, Time, Window, micros};
pub use self::cutover::Cutover;
pub use self::error::{BoxError, Cause, Error};
pub(crate) use self::host::Host;
pub use self::host::TaskWrapper;
pub use self::key::Key;
pub(crate) use self::key_bytes::KeyBuf;
pub use self::key_bytes::KeyBytes;
pub use self::key_rule::{KeyPart, KeyRule};
pub use self::key_settings::{Case, KeySettings, KeyType};
pub(crate) use self::load_memory::{LoadAccount, LoadMemory, Room};
pub use self::loader::{BadKey, Loaded, Loader, RetryAfter};
pub(crate) use self::name::MAX_NAME_BYTES;
pub use self::name::check_name;
pub(crate) use self::random::{Random, SecretHasher};
pub use self::rare_letters::Letters;
pub(crate) use self::rate::Rate;
pub(crate) use self::registry::Registry;
pub use self::tag::{MAX_TAG_BYTES, MAX_TAGS, TagId, check_tags};
pub(crate) use self::tag::{TagSet, check_tag};
pub(crate) use self::tag_names::TagNames;
pub use self::value::Value;
pub(crate) use self::wait::{Latch, compute, until, when};

/// The longest key, in bytes. Reading a longer one is an error.
pub const MAX_KEY_BYTES: usize = 1024;

/// The largest value, in bytes once encoded. Loading a larger one is that key's error.
pub const MAX_VALUE_BYTES: usize = 16 << 20;
