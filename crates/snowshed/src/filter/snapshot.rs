//! A filter as the store holds it, in blobs: a head; the filter's bytes in chunks; the delta up to some
//! place in the log; and, for kinds that can remove, the scan's sorted hashes in chunks.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use snowshed_filter::{Filter, KeyHash};

use super::Membership;
use super::membership::Delta;
use crate::cache::Core;
use crate::fleet::Record;
use crate::signal::compute;
use crate::store::{Position, Records, StoreKey};
use crate::{Error, blob};

const CHUNK_BYTES: usize = 1 << 19;
const CHUNK_HASHES: usize = CHUNK_BYTES / 8;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Head {
    pub id: u64,
    pub epoch: u64,
    pub generation: u64,
    /// When the scan began, in microseconds by the store's clock, and how long it took.
    pub began: i64,
    pub took: u64,
    pub keys: u64,
    pub chunks: usize,
    /// The first hash in each chunk of hashes.
    pub first_hashes: Vec<u64>,
    /// The start of the period whose rows were scanned, in seconds; zero without a schedule.
    pub period: i64,
}

impl Head {
    pub fn scanned_at(&self) -> Timestamp {
        Timestamp::from_microsecond(self.began).unwrap_or_default()
    }
}

/// A filter, and what the store needs of it.
pub(super) struct Built {
    pub filter: Filter,
    bytes: Vec<u8>,
    hashes: Vec<KeyHash>,
}

impl Built {
    /// Also fills in the head's sizes.
    pub fn new(
        mut hashes: Vec<KeyHash>,
        kind: crate::FilterKind,
        rate: f64,
        head: &mut Head,
    ) -> Result<Self, Error> {
        hashes.sort_unstable();
        hashes.dedup();
        head.keys = hashes.len() as u64;
        let filter = Filter::build(kind, &hashes, rate).map_err(Error::invalid)?;
        let hashes = if kind.removes() { hashes } else { Vec::new() };
        let bytes = filter.to_bytes();
        head.chunks = bytes.len().div_ceil(CHUNK_BYTES);
        head.first_hashes = hashes.iter().step_by(CHUNK_HASHES).map(|hash| hash.0).collect();
        Ok(Self { filter, bytes, hashes })
    }
}

impl Membership {
    /// Long enough to outlast a rebuild that is late.
    pub fn snapshot_life(&self) -> std::time::Duration {
        self.settings.rebuild.saturating_mul(2).saturating_add(self.settings.timeout)
    }
}

/// One cache's snapshots in the store.
#[derive(Clone, Copy)]
pub(super) struct Snapshots<'a> {
    pub core: &'a Core,
    pub membership: &'a Membership,
}

impl Snapshots<'_> {
    pub fn key(&self, part: impl std::fmt::Display) -> StoreKey {
        self.core.store_key("filter", format_args!("{:016x}/{part}", self.membership.lineage))
    }

    fn part(&self, id: u64, kind: &str, index: usize) -> StoreKey {
        self.key(format_args!("{id:016x}/{kind}{index}"))
    }

    /// The store's head, if it is of this epoch, generation and period.
    pub async fn head(&self) -> Result<Option<Head>, Error> {
        let head: Option<Head> = self.core.node.read_value(&self.key("head")).await?;
        let view = &self.core.flights.lock().view;
        let current = (view.epoch, view.generation, view.period.as_second());
        Ok(head.filter(|head| (head.epoch, head.generation, head.period) == current))
    }

    /// Writes the chunks, and gives the filter back for use.
    pub async fn write_chunks(&self, id: u64, built: Built) -> (Filter, Result<(), Error>) {
        let Built { filter, bytes, hashes } = built;
        let written = async {
            for (index, chunk) in bytes.chunks(CHUNK_BYTES).enumerate() {
                self.write_chunk(self.part(id, "bits", index), chunk).await?;
            }
            for (index, chunk) in hashes.chunks(CHUNK_HASHES).enumerate() {
                let chunk: Vec<_> = chunk.iter().flat_map(|hash| hash.0.to_le_bytes()).collect();
                self.write_chunk(self.part(id, "hashes", index), &chunk).await?;
            }
            Ok(())
        };
        (filter, written.await)
    }

    async fn write_chunk(&self, key: StoreKey, chunk: &[u8]) -> Result<(), Error> {
        self.core
            .node
            .store
            .write_blob(&key, &blob::seal(chunk), Some(self.membership.snapshot_life()))
            .await
    }

    /// Makes a snapshot whose chunks are written the fleet's, and deletes the one that it replaces.
    pub async fn publish(&self, head: &Head) -> Result<(), Error> {
        let node = &self.core.node;
        let old: Option<Head> = node.read_value(&self.key("head")).await?;
        self.write_delta().await?;
        node.write_value(&self.key("head"), head, self.membership.snapshot_life()).await?;
        if let Some(old) = old {
            self.delete(&old).await?;
        }
        Ok(())
    }

    pub async fn delete(&self, head: &Head) -> Result<(), Error> {
        let parts = [("bits", head.chunks), ("hashes", head.first_hashes.len()), ("delta", 1)];
        let keys = parts
            .into_iter()
            .flat_map(|(kind, count)| (0..count).map(move |index| self.part(head.id, kind, index)));
        self.core.node.store.delete(&keys.collect::<Vec<_>>()).await
    }

    /// Writes this node's delta, with the index of the log that it reaches.
    pub async fn write_delta(&self) -> Result<(), Error> {
        let node = &self.core.node;
        let current = {
            let followed = node.follower.lock();
            self.membership.delta().map(|(id, delta)| (id, (followed.at.index, delta)))
        };
        let Some((id, delta)) = current else { return Ok(()) };
        node.write_value(&self.part(id, "delta", 0), &delta, self.membership.snapshot_life()).await
    }

    /// The index of the log that the store's delta reaches, unchecked.
    pub async fn delta_index(&self, id: u64) -> Result<Option<u64>, Error> {
        let start = self
            .core
            .node
            .store
            .read_blob(&self.part(id, "delta", 0), Some(blob::HEADER + 10))
            .await?;
        Ok(start.get(blob::HEADER..).and_then(|content| postcard::from_bytes(content).ok()))
    }

    /// A snapshot's filter, and its delta at least up to `until`. `None` if any part is lost or damaged.
    pub async fn fetch(
        &self,
        head: &Head,
        until: Position,
    ) -> Result<Option<(Filter, Delta)>, Error> {
        let node = &self.core.node;
        let Some((mut index, mut delta)) =
            node.read_value::<(u64, Delta)>(&self.part(head.id, "delta", 0)).await?
        else {
            return Ok(None);
        };
        while index < until.index {
            let page = node.store.read_log(Position { epoch: head.epoch, index }).await?;
            let records = match page.records {
                Records::Following(records) if !records.is_empty() => records,
                _ => return Ok(None),
            };
            for record in &records {
                let Some(record) = Record::decode(record) else { return Ok(None) };
                let mut own = record.changes.iter().filter(|(cache, _)| *cache == self.core.name);
                if !own.all(|(_, change)| delta.note(change)) {
                    return Ok(None);
                }
            }
            index += records.len() as u64;
        }
        let mut bytes = Vec::new();
        for index in 0..head.chunks {
            let Some(chunk) = node.read_bytes(&self.part(head.id, "bits", index)).await? else {
                return Ok(None);
            };
            bytes.extend_from_slice(&chunk);
        }
        let filter = compute(head.chunks > 1, move || Filter::from_bytes(&bytes).ok()).await;
        Ok(filter.map(|filter| (filter, delta)))
    }

    /// Those of `hashes` that the snapshot's scan is known to have found.
    pub async fn scanned(&self, head: &Head, mut hashes: Vec<u64>) -> Result<Vec<u64>, Error> {
        hashes.sort_unstable();
        let chunk_of =
            |hash: u64| head.first_hashes.partition_point(|&first| first <= hash).checked_sub(1);
        let mut found = Vec::new();
        for hashes in hashes.chunk_by(|&one, &other| chunk_of(one) == chunk_of(other)) {
            let Some(index) = chunk_of(hashes[0]) else { continue };
            let chunk = self
                .core
                .node
                .read_bytes(&self.part(head.id, "hashes", index))
                .await?
                .unwrap_or_default();
            let (listed, _) = chunk.as_chunks();
            let is_listed = |hash: &u64| {
                listed.binary_search_by_key(hash, |bytes| u64::from_le_bytes(*bytes)).is_ok()
            };
            found.extend(hashes.iter().copied().filter(is_listed));
        }
        Ok(found)
    }
}

#[cfg(test)]
#[test]
fn a_head_reads_as_it_was_written() {
    let head = Head {
        id: 1,
        epoch: 2,
        generation: 3,
        began: 4,
        took: 5,
        keys: 6,
        chunks: 7,
        first_hashes: vec![8],
        period: 9,
    };
    let stored = blob::seal(b"\x01\x02\x03\x08\x05\x06\x07\x01\x08\x12");
    assert_eq!(blob::seal_value(&head), stored);
    assert_eq!(blob::open_value(&stored), Some(head));
}
