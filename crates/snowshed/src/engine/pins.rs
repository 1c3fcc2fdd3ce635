//! The keys of a cache that the fleet keeps loaded. Of two marks on a key the later wins, so nodes
//! that merge each other's marks, in any order, end up with the same pins.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::base::KeyBuf;
use crate::fleet::PinMark;
use crate::store::blob;

/// How many unpinned keys are remembered, so that a node that was away can't pin them again.
const MAX_UNPINNED: usize = 100_000;

#[derive(Default)]
pub(crate) struct Pins {
    marks: BTreeMap<KeyBuf, PinMark>,
    pinned: usize,
    /// The blob of `marks`, until they change.
    blob: Option<Arc<[u8]>>,
}

impl Pins {
    pub fn mark(&self, key: &KeyBuf) -> Option<PinMark> {
        self.marks.get(key).copied()
    }

    pub fn is_pinned(&self, key: &KeyBuf) -> bool {
        self.mark(key).is_some_and(|mark| mark.pinned)
    }

    pub fn pinned_count(&self) -> usize {
        self.pinned
    }

    /// The number of keys that are pinned, or remembered as unpinned.
    pub fn mark_count(&self) -> usize {
        self.marks.len()
    }

    pub fn pinned_keys(&self) -> Vec<KeyBuf> {
        self.marks.iter().filter(|(_, mark)| mark.pinned).map(|(key, _)| key.clone()).collect()
    }

    /// Keeps the mark if it is the key's latest, and says whether it is.
    pub(super) fn merge(&mut self, key: &KeyBuf, mark: PinMark) -> bool {
        if self.mark(key).is_some_and(|old| old >= mark) {
            return false;
        }
        self.pinned = self.pinned + usize::from(mark.pinned) - usize::from(self.is_pinned(key));
        self.marks.insert(key.clone(), mark);
        self.blob = None;
        true
    }

    /// The marks as the store keeps them. Equal marks give equal bytes on every node.
    pub fn blob(&mut self) -> Arc<[u8]> {
        if self.marks.len() - self.pinned > MAX_UNPINNED {
            let unpinned = self.marks.iter().filter(|(_, mark)| !mark.pinned);
            let mut oldest_first: Vec<_> =
                unpinned.map(|(key, mark)| (*mark, key.clone())).collect();
            oldest_first.sort();
            for (_, key) in oldest_first.iter().rev().skip(MAX_UNPINNED) {
                self.marks.remove(key);
            }
        }
        self.blob.get_or_insert_with(|| blob::seal_value(&self.marks).into()).clone()
    }
}

#[cfg(test)]
#[test]
fn format_1_pins_read_as_they_were_written() {
    let stored = b"\x01\x16\xc6\xde\xcc\xd7\xec\xe0\x81\x02\x0242\x0e\x01\x01x\x10\x00";
    let marks = [
        (KeyBuf::Plus(42), PinMark { time: 7, pinned: true }),
        (crate::base::KeyBytes::from("x").into(), PinMark { time: 8, pinned: false }),
    ];
    let mut pins = Pins::default();
    marks.iter().for_each(|(key, mark)| _ = pins.merge(key, *mark));
    assert_eq!(pins.blob()[..], stored[..]);
    assert_eq!(blob::open_value(stored), Some(marks.to_vec()));
}
