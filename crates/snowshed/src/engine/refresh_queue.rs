//! The keys that were hit late in their life, and wait to be loaded again before they expire.

use std::collections::VecDeque;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::flight::Purpose;
use crate::base::KeyBuf;

/// Past this many, a key is loaded only when it is missed.
const MAX_KEYS: usize = 100_000;

#[derive(Default)]
pub(crate) struct RefreshQueue {
    keys: Mutex<VecDeque<(KeyBuf, Purpose)>>,
    added: Notify,
}

impl RefreshQueue {
    pub(super) fn add(&self, key: KeyBuf, absence: bool) {
        let mut keys = self.keys.lock();
        if keys.len() < MAX_KEYS {
            keys.push_back((key, Purpose::Refresh { absence }));
            self.added.notify_one();
        }
    }

    /// Waits until there are keys, and returns how many.
    pub async fn wait(&self) -> usize {
        loop {
            if let count @ 1.. = { self.keys.lock().len() } {
                return count;
            }
            self.added.notified().await;
        }
    }

    pub fn take(&self, most: usize) -> Vec<(KeyBuf, Purpose)> {
        let mut keys = self.keys.lock();
        let count = keys.len().min(most);
        keys.drain(..count).collect()
    }
}
