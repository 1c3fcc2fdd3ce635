//! A cache's filter. It turns away only keys that were not in a complete scan of the origin in the
//! current period and have not been announced since; whenever that is in doubt, it turns away
//! nothing. `tasks/filter` does the scanning, and shares the result through the store.

mod delta;
mod key_filter;
mod settings;
mod snapshot;

pub(crate) use self::delta::Delta;
pub use self::key_filter::FilterStatus;
pub(crate) use self::key_filter::{KeyFilter, Verdict};
pub(crate) use self::settings::FilterSettings;
pub use self::settings::{Filter, Scan};
pub(crate) use self::snapshot::{CHUNK_BYTES, CHUNK_HASHES, NewSnapshot, SnapshotHead};
