//! A record of the log: the format byte, then postcard. Variants keep their order.

use serde::{Deserialize, Serialize};

use crate::name::Name;
use crate::pin::Mark;
use crate::store::FORMAT;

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
    Invalidate(Vec<Name>),
    /// These keys' rows are said to be gone, so they are not announced.
    Forget(Vec<Name>),
    /// Any row may have changed.
    Cutover,
    /// These keys' rows exist.
    Announce(Vec<Name>),
    /// These hashes are in that filter snapshot, and their rows are gone.
    Remove {
        snapshot: u64,
        hashes: Vec<u64>,
    },
    Pin(Vec<(Name, Mark)>),
}

impl Change {
    /// The keys whose entries and local copies go.
    pub fn dropped(&self) -> &[Name] {
        match self {
            Self::Invalidate(names) | Self::Forget(names) => names,
            _ => &[],
        }
    }

    /// The keys that filters must let through.
    pub fn announced(&self) -> &[Name] {
        match self {
            Self::Invalidate(names) | Self::Announce(names) => names,
            _ => &[],
        }
    }

    pub fn len(&self) -> usize {
        match self {
            Self::Invalidate(names) | Self::Forget(names) | Self::Announce(names) => names.len(),
            Self::Cutover => 1,
            Self::Remove { hashes, .. } => hashes.len(),
            Self::Pin(marks) => marks.len(),
        }
    }
}

impl Record {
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
    use crate::KeyBytes;

    #[test]
    fn format_1_reads_as_it_was_written() {
        let stored = b"\x01\x07\x02\x01a\x00\x02\x0242\x01x\x01b\x02";
        let names = vec![KeyBytes::from(42u64).into(), KeyBytes::from("x").into()];
        let changes = vec![("a".into(), Change::Invalidate(names)), ("b".into(), Change::Cutover)];
        assert_eq!(Record { writer: 7, changes }.encode(), stored);
        assert_eq!(Record::decode(stored).unwrap().encode(), stored);
    }
}
