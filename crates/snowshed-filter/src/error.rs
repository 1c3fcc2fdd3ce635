//! Why a filter could not be made, added to or read.

use crate::{Kind, MAX_KEYS, MAX_RATE, MIN_RATE};

/// Why a filter could not be made, added to or read.
#[derive(Clone, PartialEq, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The false-positive rate is outside [`MIN_RATE`] to [`MAX_RATE`], or is not a number.
    #[error(
        "a {kind} filter needs a false-positive rate from {MIN_RATE} to {MAX_RATE} \
         (0.01 means 1%), not {rate}"
    )]
    Rate {
        /// The kind of filter asked for.
        kind: Kind,
        /// The rate asked for.
        rate: f64,
    },
    /// The key count is above [`MAX_KEYS`].
    #[error("a filter can be sized for at most {MAX_KEYS} keys, not {0}")]
    TooManyKeys(u64),
    /// The allocator refused this many bytes.
    #[error("could not allocate {0} bytes for the filter")]
    OutOfMemory(u64),
    /// A cuckoo filter has no room for the key. It still holds every key it held before.
    #[error("the cuckoo filter is full, or the same key was inserted too many times")]
    Full,
    /// The text names no [`Kind`].
    #[error("unknown filter kind {0:?}: use \"bloom\", \"counting\" or \"cuckoo\"")]
    UnknownKind(String),
    /// The bytes are not a whole, intact snapshot.
    #[error("damaged filter snapshot: {0}")]
    Damaged(&'static str),
    /// The snapshot is in a format version that this build can't read.
    #[error("the filter snapshot has format version {0}, which this build can't read")]
    Version(u8),
    /// The snapshot holds another kind of filter. [`Filter`](crate::Filter) reads any kind.
    #[error("the snapshot holds a {found} filter, not a {expected} filter")]
    WrongKind {
        /// The kind that was asked to read the snapshot.
        expected: Kind,
        /// The kind that wrote it.
        found: Kind,
    },
}
