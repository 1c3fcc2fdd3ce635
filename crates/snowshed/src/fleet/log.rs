//! This node's place in the fleet's log. Records are applied to the caches in order and each once. If
//! some can't be had any more, every cache drops all that it holds.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;

use super::{Change, FollowListener, Purges, Record, Subscriber};
use crate::base::Registry;
use crate::store::{MarkHistory, Position, Records};

pub(crate) struct Log {
    progress: Mutex<Progress>,
    caches: Registry<dyn Subscriber>,
    purges: Arc<Purges>,
    follow_listener: OnceLock<Weak<dyn FollowListener>>,
}

/// How far the node has got.
#[derive(Default)]
pub(crate) struct Progress {
    pub at: Position,
    /// The size of all the records applied so far.
    pub bytes: u64,
    generations: BTreeMap<String, u64>,
}

impl Progress {
    /// The index of the cache's last cutover in this epoch, or zero.
    pub fn generation(&self, cache: &str) -> u64 {
        self.generations.get(cache).copied().unwrap_or_default()
    }
}

impl Log {
    pub(super) fn new(purges: Arc<Purges>) -> Self {
        Self {
            progress: Mutex::default(),
            caches: Registry::default(),
            purges,
            follow_listener: OnceLock::new(),
        }
    }

    /// Call this before the session starts.
    pub fn set_follow_listener(&self, listener: Weak<dyn FollowListener>) {
        let _ = self.follow_listener.set(listener);
    }

    pub(super) fn follow_listener(&self) -> Option<Arc<dyn FollowListener>> {
        self.follow_listener.get()?.upgrade()
    }

    pub fn position(&self) -> Position {
        self.progress.lock().at
    }

    /// Runs `look` while no record is being applied.
    pub fn between_records<T>(&self, look: impl FnOnce(&Progress) -> T) -> T {
        look(&self.progress.lock())
    }

    pub(super) fn caches(&self) -> &Registry<dyn Subscriber> {
        &self.caches
    }

    pub(super) fn subscribe(&self, cache: &Arc<dyn Subscriber>) {
        let progress = self.progress.lock();
        cache.reset(progress.at.epoch, progress.generation(cache.cache_name()));
        self.caches.add(cache.cache_name(), cache);
    }

    /// Applies the records that follow `from`, unless they would leave a gap. Returns the position then.
    pub(super) fn follow(&self, from: Position, records: &[Vec<u8>]) -> Position {
        let progress = &mut *self.progress.lock();
        for (record, index) in records.iter().zip(from.index + 1..) {
            if from.epoch == progress.at.epoch && index == progress.at.index + 1 {
                self.apply(progress, Position { index, ..from }, record);
                progress.at.index = index;
                progress.bytes += record.len() as u64;
            }
        }
        progress.at
    }

    /// Applies what the store gave when it was asked for the records between `from` and its `head`.
    pub(super) fn catch_up(
        &self,
        from: Position,
        head: Position,
        records: Records,
        marks: MarkHistory,
    ) -> Position {
        let generations = match records {
            Records::Following(records) => return self.follow(from, &records),
            Records::Gap(generations) => generations,
        };
        let progress = &mut *self.progress.lock();
        if !progress.at.has_reached(head) {
            progress.at = head;
            progress.generations = generations.into_iter().collect();
            self.purges.restore(head.epoch, marks);
            self.reset_all(progress);
        }
        progress.at
    }

    fn apply(&self, progress: &mut Progress, Position { epoch, index }: Position, bytes: &[u8]) {
        let Ok(record) = Record::decode(bytes) else {
            // It may have been a cutover. Under a generation of its own, this node trusts no entry.
            tracing::error!(
                "an invalidation from Redis can't be read, so all that is cached is dropped"
            );
            for cache in self.caches.all() {
                progress.generations.insert(cache.cache_name().into(), index);
            }
            self.purges.restore(epoch, MarkHistory { floor: index, marks: Vec::new() });
            return self.reset_all(progress);
        };
        self.purges.apply(index, record.all_marks());
        for (name, change) in &record.changes {
            if let Change::Follow(message) = change {
                self.follow_listener()
                    .inspect(|it| it.hear(name, Position { epoch, index }, message));
                continue;
            }
            if let Change::Cutover = change {
                progress.generations.insert(name.clone(), index);
            }
            for cache in self.caches.named(name) {
                match change {
                    Change::Cutover | Change::Unknown => {
                        cache.reset(epoch, progress.generation(name))
                    }
                    _ => cache.apply(change),
                }
            }
        }
    }

    fn reset_all(&self, progress: &Progress) {
        self.follow_listener().inspect(|listener| listener.reset(progress.at));
        for cache in self.caches.all() {
            cache.reset(progress.at.epoch, progress.generation(cache.cache_name()));
        }
    }
}
