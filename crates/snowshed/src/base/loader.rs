//! How a cache gets rows from its origin.

use std::time::Duration;

use jiff::Timestamp;

use super::{BoxError, Call};

/// Loads rows by key. The `build` methods of a cache make one from a closure; implement it to give
/// each key its own outcome, or to cancel work at the origin.
pub trait Loader<K, V>: Send + Sync + 'static {
    /// Loads `keys`, which are distinct, and returns one outcome for each, in their order.
    ///
    /// The future is dropped at the origin's `timeout`. An error fails every key and counts towards
    /// the breaker, unless it is a [`BadKey`]. Those keys are next loaded in smaller batches.
    fn load(
        &self,
        keys: &[K],
        call: &Call,
    ) -> impl Future<Output = Result<Vec<Loaded<V>>, BoxError>> + Send;

    /// The most keys in one call.
    fn batch_size(&self) -> usize {
        1000
    }

    /// Whether rows are chosen by [`Call::as_of`], so that the next period can be loaded early.
    fn takes_as_of(&self) -> bool {
        false
    }
}

/// What the origin said about one key.
#[derive(Debug)]
pub enum Loaded<V> {
    /// The row.
    Row(V),
    /// The row, and the instant from which it must not be served.
    RowUntil(V, Timestamp),
    /// There is no such row.
    Absent,
    /// There is no such row, and from this instant the origin must be asked again.
    AbsentUntil(Timestamp),
    /// This key failed. The rest of its batch and the breaker are not affected.
    Failed(BoxError),
    /// Another outcome, with tags. Make it with [`Loaded::tagged`].
    Tagged(Box<Loaded<V>>, Vec<Vec<u8>>),
}

impl<V> Loaded<V> {
    /// Adds tags to a row or an absence. It then ends when any of them is [purged](crate::Shed::purge),
    /// or is the full name, `CACHE:KEY`, of a key that is invalidated.
    pub fn tagged(self, tags: impl IntoIterator<Item: Into<Vec<u8>>>) -> Self {
        let tags: Vec<_> = tags.into_iter().map(Into::into).collect();
        if tags.is_empty() { self } else { Self::Tagged(Box::new(self), tags) }
    }

    /// Converts the row.
    pub fn map<W>(self, convert: impl FnOnce(V) -> W) -> Loaded<W> {
        match self {
            Self::Row(row) => Loaded::Row(convert(row)),
            Self::RowUntil(row, until) => Loaded::RowUntil(convert(row), until),
            Self::Absent => Loaded::Absent,
            Self::AbsentUntil(until) => Loaded::AbsentUntil(until),
            Self::Failed(error) => Loaded::Failed(error),
            Self::Tagged(outcome, tags) => Loaded::Tagged(Box::new(outcome.map(convert)), tags),
        }
    }
}

impl<V> From<Option<V>> for Loaded<V> {
    fn from(row: Option<V>) -> Self {
        row.map_or(Self::Absent, Self::Row)
    }
}

/// The error for a batch that the origin refused because of some key in it. The batch is halved
/// until that key fails alone, and the breaker stays shut.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct BadKey(pub BoxError);

/// The error for an origin that asked for a pause. The node leaves it alone for that long, up to
/// five minutes.
#[derive(Debug, thiserror::Error)]
#[error("{error}")]
pub struct RetryAfter {
    /// How long the origin asked for.
    pub pause: Duration,
    /// What the origin said.
    pub error: BoxError,
}
