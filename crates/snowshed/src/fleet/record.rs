//! A record of the log. It has one [field](crate::store::fields) for each change, whose content starts
//! with the cache's name, and one for the tags that those changes mark.

use serde::{Deserialize, Serialize};

use super::FollowMessage;
use crate::base::{KeyBuf, TagId};
use crate::store::fields::{self, Field, REQUIRED, Unreadable};
use crate::store::{StoreKey, entry_key};

const INVALIDATE: u8 = REQUIRED | 1;
const FORGET: u8 = REQUIRED | 2;
const CUTOVER: u8 = REQUIRED | 3;
const ANNOUNCE: u8 = REQUIRED | 4;
const REMOVE: u8 = 5;
const PIN: u8 = 6;
const NEW_SNAPSHOT: u8 = 7;
const MARKS: u8 = REQUIRED | 8;
const FOLLOW: u8 = 9;

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Record {
    /// Each with its cache's name.
    pub changes: Vec<(String, Change)>,
    pub marks: Vec<TagId>,
    /// Marks of whole caches. There are few of them, and each comes again and again.
    pub family_marks: Vec<TagId>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Change {
    /// These keys' rows changed, and may be new.
    Invalidate(Vec<KeyBuf>),
    /// These keys' rows are said to be gone, so they are not announced.
    InvalidateDeleted(Vec<KeyBuf>),
    /// Any row may have changed.
    Cutover,
    /// The values with these tags are out of date. The writer turns this into marks and invalidations.
    Purge(Vec<KeyBuf>),
    /// Values that depend on this family's keys may be out of date. The writer turns this into a mark.
    MarkFamily(TagId),
    /// This one comes with an origin's name, in place of a cache's.
    Follow(FollowMessage),
    /// These keys' rows exist.
    Announce(Vec<KeyBuf>),
    /// These hashes are in that filter snapshot, and their rows are gone.
    Remove { snapshot: u64, hashes: Vec<u64> },
    /// These keys were pinned or unpinned.
    Pin(Vec<(KeyBuf, PinMark)>),
    /// The store has a new snapshot of the cache's filter.
    NewSnapshot,
    /// A required change of a later release. This node drops all that it holds of the cache; the writer,
    /// which knows what the change means, has seen to the shared tier.
    Unknown,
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
            Self::Invalidate(keys) | Self::InvalidateDeleted(keys) => keys,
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

    /// The number of keys, or one.
    pub fn len(&self) -> usize {
        let keys = match self {
            Self::Invalidate(keys) | Self::InvalidateDeleted(keys) | Self::Announce(keys) => {
                keys.len()
            }
            Self::Purge(tags) => tags.len(),
            Self::Remove { hashes, .. } => hashes.len(),
            Self::Pin(marks) => marks.len(),
            _ => 0,
        };
        keys.max(1)
    }

    fn encode(&self, cache: &str, bytes: &mut Vec<u8>) {
        match self {
            Self::Invalidate(keys) => fields::push(bytes, INVALIDATE, &(cache, keys)),
            Self::InvalidateDeleted(keys) => fields::push(bytes, FORGET, &(cache, keys)),
            Self::Cutover => fields::push(bytes, CUTOVER, &cache),
            Self::Announce(keys) => fields::push(bytes, ANNOUNCE, &(cache, keys)),
            Self::Remove { snapshot, hashes } => {
                fields::push(bytes, REMOVE, &(cache, (snapshot, hashes)))
            }
            Self::Pin(marks) => fields::push(bytes, PIN, &(cache, marks)),
            Self::NewSnapshot => fields::push(bytes, NEW_SNAPSHOT, &cache),
            Self::Follow(message) => fields::push(bytes, FOLLOW, &(cache, message)),
            Self::Purge(_) | Self::MarkFamily(_) | Self::Unknown => {
                unreachable!("no record has such a change")
            }
        }
    }

    /// `None` for a change that this release doesn't know, and may skip.
    fn decode(field: &Field<'_>) -> Result<Option<Self>, Unreadable> {
        fn after_name<'a, T: Deserialize<'a>>(field: &Field<'a>) -> Result<T, Unreadable> {
            field.read::<(&str, T)>().map(|(_, content)| content)
        }
        Ok(Some(match field.kind {
            INVALIDATE => Self::Invalidate(after_name(field)?),
            FORGET => Self::InvalidateDeleted(after_name(field)?),
            CUTOVER => Self::Cutover,
            ANNOUNCE => Self::Announce(after_name(field)?),
            REMOVE => {
                after_name(field).map(|(snapshot, hashes)| Self::Remove { snapshot, hashes })?
            }
            PIN => Self::Pin(after_name(field)?),
            NEW_SNAPSHOT => Self::NewSnapshot,
            FOLLOW => match after_name(field) {
                Ok(message) => Self::Follow(message),
                Err(_) => return Ok(None),
            },
            _ if field.is_required() => Self::Unknown,
            _ => return Ok(None),
        }))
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

    pub(super) fn all_marks(&self) -> impl Iterator<Item = TagId> + Clone {
        self.marks.iter().chain(&self.family_marks).copied()
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.changes.iter().for_each(|(cache, change)| change.encode(cache, &mut bytes));
        if self.all_marks().next().is_some() {
            fields::push(&mut bytes, MARKS, &(&self.marks, &self.family_marks));
        }
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Unreadable> {
        let mut record = Self::default();
        for field in fields::split(bytes) {
            let field = field?;
            if field.kind == MARKS {
                (record.marks, record.family_marks) = field.read()?;
            } else if let Some(change) = Change::decode(&field)? {
                record.changes.push((field.read()?, change));
            }
        }
        Ok(record)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::KeyBytes;

    #[test]
    fn format_2_reads_as_it_was_written() {
        let stored =
            b"\x81\x08\0\0\0\x01a\x02\x0242\x01x\x83\x02\0\0\0\x01b\x88\x04\0\0\0\x01\x07\x01\x09";
        let keys = vec![KeyBytes::from(42u64).into(), KeyBytes::from("x").into()];
        let changes = vec![("a".into(), Change::Invalidate(keys)), ("b".into(), Change::Cutover)];
        let record = Record { changes, marks: vec![TagId(7)], family_marks: vec![TagId(9)] };
        assert_eq!(record.encode(), stored);
        assert_eq!(Record::decode(stored).unwrap(), record);
        assert!(Record::decode(&stored[..stored.len() - 1]).is_err());
    }

    #[test]
    fn a_later_releases_change_is_skipped_unless_it_is_required() {
        let stored = b"\x7f\x01\0\0\0?\xff\x03\0\0\0\x01a?\x83\x03\0\0\0\x01b?";
        let changes = vec![("a".into(), Change::Unknown), ("b".into(), Change::Cutover)];
        assert_eq!(Record::decode(stored).unwrap(), Record { changes, ..Record::default() });
    }
}
