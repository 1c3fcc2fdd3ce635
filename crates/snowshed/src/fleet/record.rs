//! A record of the log: the format byte, then postcard. Variants keep their order.

use serde::{Deserialize, Serialize};

use crate::base::KeyBuf;
use crate::store::{FORMAT, StoreKey, entry_key};

#[derive(Serialize, Deserialize)]
pub(crate) struct Record {
    /// The node that waits for acknowledgements.
    pub writer: u64,
    /// Each with its cache's name.
    pub changes: Vec<(String, Change)>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Change {
    /// These keys' rows changed, and may be new.
    Invalidate(Vec<KeyBuf>),
    /// These keys' rows are said to be gone, so they are not announced.
    Forget(Vec<KeyBuf>),
    /// Any row may have changed.
    Cutover,
    /// These keys' rows exist.
    Announce(Vec<KeyBuf>),
    /// These hashes are in that filter snapshot, and their rows are gone.
    Remove { snapshot: u64, hashes: Vec<u64> },
    /// These keys were pinned or unpinned.
    Pin(Vec<(KeyBuf, PinMark)>),
}

/// That a key was pinned or unpinned, and when. Of two marks on one key, the greater counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct PinMark {
    /// Microseconds by the store's clock.
    pub time: i64,
    pub pinned: bool,
}

impl Change {
    /// The keys whose entries and local copies go.
    pub fn dropped(&self) -> &[KeyBuf] {
        match self {
            Self::Invalidate(keys) | Self::Forget(keys) => keys,
            _ => &[],
        }
    }

    /// The keys that filters must let through.
    pub fn announced(&self) -> &[KeyBuf] {
        match self {
            Self::Invalidate(keys) | Self::Announce(keys) => keys,
            _ => &[],
        }
    }

    pub fn len(&self) -> usize {
        match self {
            Self::Invalidate(keys) | Self::Forget(keys) | Self::Announce(keys) => keys.len(),
            Self::Cutover => 1,
            Self::Remove { hashes, .. } => hashes.len(),
            Self::Pin(marks) => marks.len(),
        }
    }
}

impl Record {
    /// The entries of the shared tier that it ends.
    pub(super) fn entry_keys(&self) -> Vec<StoreKey> {
        let mut entries = Vec::new();
        for (cache, change) in &self.changes {
            entries.extend(change.dropped().iter().map(|key| entry_key(cache, key)));
        }
        entries
    }

    /// The caches that it cuts over.
    pub(super) fn cutovers(&self) -> Vec<String> {
        let cutovers = self.changes.iter().filter(|(_, change)| matches!(change, Change::Cutover));
        cutovers.map(|(cache, _)| cache.clone()).collect()
    }

    pub fn encode(&self) -> Vec<u8> {
        postcard::to_extend(self, vec![FORMAT]).expect("a record has nothing that postcard refuses")
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes.strip_prefix(&[FORMAT])?).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::KeyBytes;

    #[test]
    fn format_1_reads_as_it_was_written() {
        let stored = b"\x01\x07\x02\x01a\x00\x02\x0242\x01x\x01b\x02";
        let keys = vec![KeyBytes::from(42u64).into(), KeyBytes::from("x").into()];
        let changes = vec![("a".into(), Change::Invalidate(keys)), ("b".into(), Change::Cutover)];
        assert_eq!(Record { writer: 7, changes }.encode(), stored);
        assert_eq!(Record::decode(stored).unwrap().encode(), stored);
    }
}
