//! A filter as the store holds it, in blobs: a head; the filter's bytes in chunks; the delta up to some
//! place in the log; and, for kinds that can remove, the scan's sorted hashes in chunks.

use std::sync::Arc;
use std::time::Duration;

use snowshed_filter::Filter;

use crate::base::{Error, compute};
use crate::filter::{CHUNK_BYTES, CHUNK_HASHES, Delta, FilterSettings, NewSnapshot, SnapshotHead};
use crate::fleet::{Change, Record};
use crate::store::{Position, Records, Store, StoreKey, blob, cache_key};

/// One cache's snapshots in the store.
pub(super) struct Snapshots {
    store: Arc<dyn Store>,
    cache: String,
    /// Stands for all that nodes must agree on to share a snapshot, besides their origin's identity.
    family: u64,
    life: Duration,
}

impl Snapshots {
    pub fn new(
        store: Arc<dyn Store>,
        cache: &str,
        cache_version: &str,
        settings: &FilterSettings,
    ) -> Self {
        let (family, life) = (settings.fingerprint(cache_version), settings.snapshot_life());
        Self { store, cache: cache.into(), family, life }
    }

    fn key(&self, part: impl std::fmt::Display) -> StoreKey {
        cache_key("filter", &self.cache, format_args!("{:016x}/{part}", self.family))
    }

    fn part_key(&self, id: u64, kind: &str, index: usize) -> StoreKey {
        self.key(format_args!("{id:016x}/{kind}{index}"))
    }

    /// The key of the lease on scanning.
    pub fn lease_key(&self, origin: u64) -> StoreKey {
        self.key(format_args!("{origin:016x}/lease"))
    }

    fn head_key(&self, origin: u64) -> StoreKey {
        self.key(format_args!("{origin:016x}/head"))
    }

    pub async fn head(&self, origin: u64) -> Result<Option<SnapshotHead>, Error> {
        blob::read_value(&*self.store, &self.head_key(origin)).await
    }

    pub async fn write_chunks(&self, snapshot: &NewSnapshot) -> Result<(), Error> {
        let id = snapshot.head.id;
        for (index, chunk) in snapshot.bytes.chunks(CHUNK_BYTES).enumerate() {
            self.write_chunk(self.part_key(id, "bits", index), chunk).await?;
        }
        for (index, chunk) in snapshot.hashes.chunks(CHUNK_HASHES).enumerate() {
            let chunk: Vec<_> = chunk.iter().flat_map(|hash| hash.0.to_le_bytes()).collect();
            self.write_chunk(self.part_key(id, "hashes", index), &chunk).await?;
        }
        Ok(())
    }

    async fn write_chunk(&self, key: StoreKey, chunk: &[u8]) -> Result<(), Error> {
        self.store.write_blob(&key, &blob::seal(chunk), Some(self.life)).await
    }

    async fn read_chunk(
        &self,
        id: u64,
        kind: &str,
        index: usize,
    ) -> Result<Option<Vec<u8>>, Error> {
        blob::read_bytes(&*self.store, &self.part_key(id, kind, index)).await
    }

    /// Makes a snapshot whose other parts are written the fleet's, and deletes the one that it replaces.
    pub async fn publish(&self, head: &SnapshotHead) -> Result<(), Error> {
        let old = self.head(head.origin).await?;
        blob::write_value(&*self.store, &self.head_key(head.origin), head, self.life).await?;
        if let Some(old) = old {
            self.delete(&old).await?;
        }
        Ok(())
    }

    pub async fn delete(&self, head: &SnapshotHead) -> Result<(), Error> {
        let mut keys = Vec::new();
        for (kind, count) in
            [("bits", head.chunks), ("hashes", head.first_hashes.len()), ("delta", 1)]
        {
            keys.extend((0..count).map(|index| self.part_key(head.id, kind, index)));
        }
        self.store.delete(&keys).await
    }

    /// Writes a delta, with the index of the log that it reaches.
    pub async fn write_delta(&self, id: u64, index: u64, delta: &Delta) -> Result<(), Error> {
        let key = self.part_key(id, "delta", 0);
        blob::write_value(&*self.store, &key, &(index, delta), self.life).await
    }

    /// The index of the log that the store's delta reaches. Only its start is read, so it is unchecked.
    pub async fn delta_index(&self, id: u64) -> Result<Option<u64>, Error> {
        let key = self.part_key(id, "delta", 0);
        let start = self.store.read_blob(&key, Some(blob::HEADER + 10)).await?;
        Ok(start.get(blob::HEADER..).and_then(|content| postcard::from_bytes(content).ok()))
    }

    /// A snapshot's filter, and its delta at least up to `until`. `None` if any part is lost or damaged.
    pub async fn fetch(
        &self,
        head: &SnapshotHead,
        until: Position,
    ) -> Result<Option<(Filter, Delta)>, Error> {
        let Some(delta) = self.fetch_delta(head, until).await? else { return Ok(None) };
        let mut bytes = Vec::new();
        for index in 0..head.chunks {
            let Some(chunk) = self.read_chunk(head.id, "bits", index).await? else {
                return Ok(None);
            };
            bytes.extend_from_slice(&chunk);
        }
        let filter = compute(head.chunks > 1, move || Filter::from_bytes(&bytes).ok()).await;
        Ok(filter.map(|filter| (filter, delta)))
    }

    /// The stored delta, and then the log from where that ends.
    async fn fetch_delta(
        &self,
        head: &SnapshotHead,
        until: Position,
    ) -> Result<Option<Delta>, Error> {
        let key = self.part_key(head.id, "delta", 0);
        let stored = blob::read_value::<(u64, Delta)>(&*self.store, &key).await?;
        let Some((mut index, mut delta)) = stored else { return Ok(None) };
        while index < until.index {
            let records = match self.store.read_log(Position { epoch: head.epoch, index }).await? {
                Records::Following(records) if !records.is_empty() => records,
                _ => return Ok(None),
            };
            for record in &records {
                let Ok(record) = Record::decode(record) else { return Ok(None) };
                for (_, change) in record.changes.iter().filter(|(cache, _)| *cache == self.cache) {
                    if let Change::Unknown = change {
                        return Ok(None);
                    }
                    delta.note(change);
                }
            }
            if delta.is_too_large() {
                return Ok(None);
            }
            index += records.len() as u64;
        }
        Ok(Some(delta))
    }

    /// Those of `hashes` that the snapshot's scan is known to have found.
    pub async fn found_by_scan(
        &self,
        head: &SnapshotHead,
        mut hashes: Vec<u64>,
    ) -> Result<Vec<u64>, Error> {
        hashes.sort_unstable();
        let chunk_of =
            |hash: u64| head.first_hashes.partition_point(|&first| first <= hash).checked_sub(1);
        let mut found = Vec::new();
        for hashes in hashes.chunk_by(|&one, &other| chunk_of(one) == chunk_of(other)) {
            let Some(index) = chunk_of(hashes[0]) else { continue };
            let chunk = self.read_chunk(head.id, "hashes", index).await?.unwrap_or_default();
            let (listed, _) = chunk.as_chunks();
            let is_listed = |hash: &u64| {
                listed.binary_search_by_key(hash, |bytes| u64::from_le_bytes(*bytes)).is_ok()
            };
            found.extend(hashes.iter().copied().filter(is_listed));
        }
        Ok(found)
    }
}
