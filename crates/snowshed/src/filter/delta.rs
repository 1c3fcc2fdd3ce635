//! What the log has said since a scan began. It only grows, so order and repetition don't matter.

use std::collections::HashSet;

use foldhash::fast::RandomState;
use serde::{Deserialize, Serialize};

use crate::fleet::Change;

/// Announcements and removals since a scan. Past this, the filter is off until the next.
pub(super) const MAX_DELTA: usize = 1_000_000;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Delta {
    pub(super) announced: HashSet<u64, RandomState>,
    /// Each hash comes after the id of the snapshot that it was taken out of.
    pub(super) removed: HashSet<(u64, u64), RandomState>,
}

impl Delta {
    pub(super) fn len(&self) -> usize {
        self.announced.len() + self.removed.len()
    }

    pub fn is_too_large(&self) -> bool {
        self.len() > MAX_DELTA
    }

    pub fn note(&mut self, change: &Change) {
        self.announced.extend(change.announced().iter().map(|key| key.bytes().filter_hash().0));
        if let Change::Remove { snapshot, hashes } = change {
            self.removed.extend(hashes.iter().map(|&hash| (*snapshot, hash)));
        }
    }
}
