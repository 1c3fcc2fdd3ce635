//! The keys of a cache that the fleet keeps loaded. Of two marks on a key the later wins, so nodes
//! that merge each other's marks, in any order, end up with the same pins.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::base::KeyBuf;
use crate::fleet::PinMark;
use crate::store::blob;

/// How many unpinned keys are remembered, so that a node that was away can't pin them again.
const MAX_UNPINNED: usize = 100_000;

type KeyOfPin = Box<dyn Fn(&KeyBuf) -> Option<KeyBuf> + Send + Sync>;

pub(crate) struct Pins {
    /// As the fleet stores them, also those that this node's cache has no key for.
    marks: BTreeMap<KeyBuf, PinMark>,
    pinned: usize,
    /// The blob of `marks`, until they change.
    blob: Option<Arc<[u8]>>,
    /// The latest mark on each of this cache's keys, which several stored spellings may stand for.
    by_key: BTreeMap<KeyBuf, PinMark>,
    /// The keys of the pinned pins that are stored under other bytes.
    respelt: BTreeMap<KeyBuf, KeyBuf>,
    key_of_pin: KeyOfPin,
}

impl Pins {
    pub fn new(key_of_pin: impl Fn(&KeyBuf) -> Option<KeyBuf> + Send + Sync + 'static) -> Self {
        let (marks, pinned, blob, by_key, respelt) = Default::default();
        Self { marks, pinned, blob, by_key, respelt, key_of_pin: Box::new(key_of_pin) }
    }

    /// The latest mark that a new one on this pin must outdo.
    pub fn latest_mark(&self, pin: &KeyBuf) -> Option<PinMark> {
        let on_key = (self.key_of_pin)(pin).and_then(|key| self.by_key.get(&key));
        self.marks.get(pin).max(on_key).copied()
    }

    /// The other spellings under which these pins' keys are pinned.
    pub fn spellings_of(&self, pins: &[KeyBuf]) -> Vec<KeyBuf> {
        let keys: BTreeSet<_> = pins.iter().filter_map(&self.key_of_pin).collect();
        let respelt = self.respelt.iter().filter(|(_, key)| keys.contains(key));
        respelt.map(|(pin, _)| pin.clone()).collect()
    }

    pub fn is_pinned(&self, key: &KeyBuf) -> bool {
        self.by_key.get(key).is_some_and(|mark| mark.pinned)
    }

    pub fn pinned_count(&self) -> usize {
        self.pinned
    }

    /// The number of keys that are pinned, or remembered as unpinned.
    pub fn mark_count(&self) -> usize {
        self.marks.len()
    }

    pub fn pinned_keys(&self) -> Vec<KeyBuf> {
        self.by_key.iter().filter(|(_, mark)| mark.pinned).map(|(key, _)| key.clone()).collect()
    }

    /// Keeps the mark if it is the pin's latest. Returns the key whose latest mark it now is, if any.
    pub(super) fn merge(&mut self, pin: &KeyBuf, mark: PinMark) -> Option<KeyBuf> {
        let old = self.marks.get(pin).copied();
        if old >= Some(mark) {
            return None;
        }
        let was_pinned = old.is_some_and(|old| old.pinned);
        self.pinned = self.pinned + usize::from(mark.pinned) - usize::from(was_pinned);
        self.marks.insert(pin.clone(), mark);
        self.blob = None;

        let key = (self.key_of_pin)(pin)?;
        if mark.pinned && key != *pin {
            self.respelt.insert(pin.clone(), key.clone());
        } else {
            self.respelt.remove(pin);
        }
        if self.by_key.get(&key) >= Some(&mark) {
            return None;
        }
        self.by_key.insert(key.clone(), mark);
        Some(key)
    }

    /// The marks as the store keeps them. Equal marks give equal bytes on every node.
    pub fn blob(&mut self) -> Arc<[u8]> {
        if self.marks.len() - self.pinned > MAX_UNPINNED {
            let unpinned = self.marks.iter().filter(|(_, mark)| !mark.pinned);
            let mut oldest_first: Vec<_> =
                unpinned.map(|(key, mark)| (*mark, key.clone())).collect();
            oldest_first.sort();
            for (mark, pin) in oldest_first.iter().rev().skip(MAX_UNPINNED) {
                self.marks.remove(pin);
                if let Some(key) =
                    (self.key_of_pin)(pin).filter(|key| self.by_key.get(key) == Some(mark))
                {
                    self.by_key.remove(&key);
                }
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
    let mut pins = Pins::new(|pin| Some(pin.clone()));
    marks.iter().for_each(|(key, mark)| _ = pins.merge(key, *mark));
    assert_eq!(pins.blob()[..], stored[..]);
    assert_eq!(blob::open_value(stored), Some(marks.to_vec()));
}
