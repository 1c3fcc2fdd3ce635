//! The invalidations that failed, kept until the store is back. They take bounded memory: too many
//! keys or tags of one cache become a cutover of it, and too many tags of all caches a cutover of them all.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::base::KeyBuf;

/// Keys and tags of one cache that may wait for a retry.
const MAX_KEYS: usize = 100_000;

#[derive(Default)]
pub(super) struct Retries {
    waiting: Mutex<BTreeMap<String, Retry>>,
    /// How many keys and cutovers have been taken, and are being tried now.
    under_way: Mutex<usize>,
    added: Notify,
}

pub(super) enum Retry {
    Some { keys: Vec<KeyBuf>, tags: Vec<KeyBuf> },
    Cutover,
}

fn count_of(retries: &BTreeMap<String, Retry>) -> usize {
    let count = |retry: &Retry| match retry {
        Retry::Some { keys, tags } => keys.len() + tags.len(),
        Retry::Cutover => 1,
    };
    retries.values().map(count).sum()
}

impl Retries {
    pub fn add(&self, cache: &str, retry: Retry) {
        let mut waiting = self.waiting.lock();
        let earlier = waiting
            .entry(cache.into())
            .or_insert(Retry::Some { keys: Vec::new(), tags: Vec::new() });
        match (&mut *earlier, retry) {
            (Retry::Some { keys, tags }, Retry::Some { keys: more_keys, tags: more_tags })
                if keys.len() + tags.len() + more_keys.len() + more_tags.len() <= MAX_KEYS =>
            {
                keys.extend(more_keys);
                tags.extend(more_tags);
            }
            _ => *earlier = Retry::Cutover,
        }
        self.added.notify_one();
    }

    /// Ends once something has been added since it last ended.
    pub async fn added(&self) {
        self.added.notified().await;
    }

    /// Takes them all. They still count until [`Retries::tried`].
    pub fn take(&self) -> BTreeMap<String, Retry> {
        let mut waiting = self.waiting.lock();
        *self.under_way.lock() = count_of(&waiting);
        std::mem::take(&mut *waiting)
    }

    pub fn tried(&self) {
        *self.under_way.lock() = 0;
    }

    /// The number of keys and cutovers.
    pub fn count(&self) -> usize {
        let waiting = self.waiting.lock();
        count_of(&waiting) + *self.under_way.lock()
    }
}
