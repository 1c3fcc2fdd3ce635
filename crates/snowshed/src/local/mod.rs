//! The local tier: what a node holds in its own memory. A hit takes no lock and writes to nothing
//! that other cores are reading, and all of a node's caches stay within one limit in bytes.
//!
//! | Part | Job |
//! |---|---|
//! | `tier` | One cache's values and absences: what the rest of the library calls |
//! | `memory`, `eviction` | The node's limit, and the choice of what to evict |
//! | `tag_index` | Which entries a purge ends |
//! | `entry`, `cached` | An entry, and the handle to it that a read returns |
//! | `entry_table`, `table` | Entries by key, and the concurrent hash table under them |

mod cached;
mod chunked_queue;
mod entry;
mod entry_table;
mod eviction;
mod memory;
mod sync;
mod table;
mod tag_index;
#[cfg(test)]
mod tests;
mod tier;

pub(crate) use self::cached::AnyCached;
pub use self::cached::Cached;
pub(crate) use self::entry::{EntryHeader, EntryState, LifeSteps, LocalEntry, StampId};
pub(crate) use self::entry_table::HashedKey;
pub(crate) use self::memory::Memory;
pub(crate) use self::table::ReadGuard;
pub(crate) use self::tag_index::ValueTags;
pub(crate) use self::tier::{AnyLocalTier, LocalTier, Put, Row};
