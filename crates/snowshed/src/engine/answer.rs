//! What a read gives.

use crate::base::Error;
use crate::local::{AnyCached, Cached, Row};

/// A value or an absence, and where it came from.
#[derive(Debug)]
pub struct Answer<V> {
    /// `None` if there is no such row.
    pub value: Option<Cached<V>>,
    /// Where the read was answered.
    pub source: Source,
}

/// A value or an absence and where it came from, or `None` if the node's memory has no answer.
pub type Peeked<'a, V> = Option<(Option<&'a V>, Source)>;

/// An [`Answer`] or an error, for code that doesn't know the value's type.
pub(crate) type Outcome = Result<(Option<AnyCached>, Source), Error>;

/// An [`Outcome`] with all that is known of the value.
pub(crate) type Found = Result<(Row, Source), Error>;

/// Where a read was answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// In the node's memory.
    Local,
    /// The key breaks the cache's rule.
    KeyRule,
    /// The filter knows that there is no such row.
    Filter,
    /// In the shared tier, perhaps after waiting for another node's load.
    Shared,
    /// By a load that this read started.
    Origin,
    /// By a flight that was already under way on this node.
    Merged,
    /// From the node's memory under `stale_for`, since nothing better could be had.
    Stale,
}
