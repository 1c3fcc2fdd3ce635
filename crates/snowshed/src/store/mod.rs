//! The store: what holds the shared tier, leases, the log and presence. Each method is one atomic
//! step for each key, and any key may vanish at any time.

pub(crate) mod blob;
mod control;
pub(crate) mod embedded;
mod entries;
pub(crate) mod fields;
mod keys;
mod permits;
pub(crate) mod redis;

pub use futures_util::future::BoxFuture;

pub use self::control::*;
pub use self::entries::*;
pub use self::keys::StoreKey;
pub(crate) use self::keys::{cache_key, entry_key, origin_key, split_entry_key};
pub use self::permits::*;
use crate::base::Error;

/// The version of the control key, of entries, and of every message sent through the store. Nodes of
/// two formats can't be in one fleet.
pub const FORMAT: u8 = 2;

/// Grows whenever a release learns a new kind of field. Nodes of any revisions can be in one fleet, and
/// presence carries each one's, so that a writer can tell whether they all know a kind.
pub const REVISION: u8 = 0;

/// The answer for each item of a batch, in its order.
pub type Answers<'a, T> = BoxFuture<'a, Vec<Result<T, Error>>>;

/// One answer.
pub type Reply<'a, T> = BoxFuture<'a, Result<T, Error>>;

/// Both halves of a store.
pub trait Store: Entries + Control {}

impl<T: Entries + Control> Store for T {}
