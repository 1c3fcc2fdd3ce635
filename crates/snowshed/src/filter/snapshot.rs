//! The result of one scan, in the form in which nodes share it.

use serde::{Deserialize, Serialize};
use snowshed_filter::{Filter, KeyHash, Kind};

use crate::base::Error;

/// The store holds a snapshot in chunks of this size.
pub(crate) const CHUNK_BYTES: usize = 1 << 19;
pub(crate) const CHUNK_HASHES: usize = CHUNK_BYTES / 8;

/// Says what a snapshot is of, and how to find its chunks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct SnapshotHead {
    pub id: u64,
    pub epoch: u64,
    pub generation: u64,
    /// When the scan began, in microseconds by the store's clock.
    pub began: i64,
    /// How long it took, in microseconds.
    pub took: u64,
    pub keys: u64,
    pub chunks: usize,
    /// The first hash in each chunk of hashes.
    pub first_hashes: Vec<u64>,
    /// The start of the period whose rows were scanned, in seconds; zero without a schedule.
    pub period: i64,
    /// The identity of the origin that was scanned.
    pub origin: u64,
}

/// A filter that has just been built, and what the store needs of it.
pub(crate) struct NewSnapshot {
    pub head: SnapshotHead,
    pub filter: Filter,
    pub bytes: Vec<u8>,
    /// The scan's hashes in order, for the kinds of filter that can take keys out.
    pub hashes: Vec<KeyHash>,
}

impl NewSnapshot {
    /// Also fills in the head's sizes.
    pub fn build(
        mut head: SnapshotHead,
        mut hashes: Vec<KeyHash>,
        kind: Kind,
        rate: f64,
    ) -> Result<Self, Error> {
        hashes.sort_unstable();
        hashes.dedup();
        head.keys = hashes.len() as u64;
        let filter = Filter::build(kind, &hashes, rate).map_err(Error::invalid)?;
        let hashes = if kind.removes() { hashes } else { Vec::new() };
        let bytes = filter.to_bytes();
        head.chunks = bytes.len().div_ceil(CHUNK_BYTES);
        head.first_hashes = hashes.iter().step_by(CHUNK_HASHES).map(|hash| hash.0).collect();
        Ok(Self { head, filter, bytes, hashes })
    }
}

#[cfg(test)]
#[test]
fn a_head_reads_as_it_was_written() {
    use crate::store::blob;

    let head = SnapshotHead {
        id: 1,
        epoch: 2,
        generation: 3,
        began: 4,
        took: 5,
        keys: 6,
        chunks: 7,
        first_hashes: vec![8],
        period: 9,
        origin: 10,
    };
    let stored = blob::seal(b"\x01\x02\x03\x08\x05\x06\x07\x01\x08\x12\x0a");
    assert_eq!(blob::seal_value(&head), stored);
    assert_eq!(blob::open_value(&stored), Some(head));
}
