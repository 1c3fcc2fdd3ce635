//! Keeps a slow or failing key from failing the other keys of its batch again and again. When a call
//! fails, nothing says which key is to blame, so all are suspects until they load. Next time they
//! are loaded in small groups, and the keys of a group that fails are at once loaded alone.

use std::collections::HashMap;
use std::hash::BuildHasher;

use parking_lot::Mutex;

use crate::base::{KeyBuf, SecretHasher};
use crate::origin::CallKind;

/// The suspects of one cache that a node remembers. Past this it starts afresh.
const MAX_SUSPECTS: usize = 20_000;
/// About the square root of a full batch, which finds one bad key in the fewest calls.
const GROUP_SIZE: usize = 32;

/// What is held against a key.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Suspicion {
    #[default]
    None,
    /// Its last load failed, in a call with other keys.
    FailedInBatch,
    /// After that its group failed too. This lasts only for the present flight.
    FailedInGroup,
    /// Its last load failed in a call of its own.
    FailedAlone,
}

impl Suspicion {
    /// The most keys in a call for such a key, if that is `usual` for others.
    pub fn batch_size(self, usual: usize) -> usize {
        match self {
            Self::None => usual,
            Self::FailedInBatch => usual.min(GROUP_SIZE),
            Self::FailedInGroup | Self::FailedAlone => 1,
        }
    }

    /// Whether the key has only failed with others, and so is probably healthy.
    pub fn is_doubtful(self) -> bool {
        matches!(self, Self::FailedInBatch | Self::FailedInGroup)
    }

    pub fn call_kind(self) -> CallKind {
        if self == Self::FailedAlone { CallKind::FailingKey } else { CallKind::Usual }
    }
}

/// The shared tier remembers a failure for all nodes, but only briefly. This remembers it for one
/// node, until the key loads.
pub(super) struct Suspects {
    hasher: SecretHasher,
    by_hash: Mutex<HashMap<u64, Suspicion, SecretHasher>>,
}

impl Suspects {
    pub fn new(seed: u64) -> Self {
        let hasher = SecretHasher::with_seed(seed);
        Self { by_hash: Mutex::new(HashMap::with_hasher(hasher.clone())), hasher }
    }

    pub fn is_empty(&self) -> bool {
        self.by_hash.lock().is_empty()
    }

    pub fn get(&self, key: &KeyBuf) -> Suspicion {
        self.by_hash.lock().get(&self.hasher.hash_one(key)).copied().unwrap_or_default()
    }

    pub fn set(&self, key: &KeyBuf, suspicion: Suspicion) {
        let (hash, mut by_hash) = (self.hasher.hash_one(key), self.by_hash.lock());
        if suspicion == Suspicion::None {
            by_hash.remove(&hash);
            return;
        }
        if by_hash.len() == MAX_SUSPECTS {
            by_hash.clear();
        }
        by_hash.insert(hash, suspicion);
    }
}

#[cfg(test)]
#[test]
fn the_table_is_bounded_and_has_the_latest_suspect() {
    let suspects = Suspects::new(1);
    for key in (0..3 * MAX_SUSPECTS as u64).map(KeyBuf::Plus) {
        suspects.set(&key, Suspicion::FailedAlone);
        assert_eq!(suspects.get(&key), Suspicion::FailedAlone);
        assert!(suspects.by_hash.lock().len() <= MAX_SUSPECTS);
    }
}
