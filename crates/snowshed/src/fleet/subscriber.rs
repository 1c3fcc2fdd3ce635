//! What the fleet asks of a cache.

use super::{Change, Declaration};
use crate::base::KeyBuf;

/// A cache, as the fleet sees it. No method may wait: they run on the thread that keeps presence.
pub(crate) trait Subscriber: Send + Sync {
    fn cache_name(&self) -> &str;

    fn declaration(&self) -> &Declaration;

    /// Applies a change to some of its keys. Once this returns, no read gets what it invalidated.
    fn apply(&self, change: &Change);

    /// Starts again under this epoch and generation, holding nothing. This follows a cutover, or a
    /// gap in the log.
    fn reset(&self, epoch: u64, generation: u64);

    /// Drops all that it holds, for a cutover that has not reached the log yet.
    fn forget_all(&self);

    /// Another node has stopped loading this key, so a flight that waits for it can look again.
    fn wake(&self, key: &KeyBuf);

    /// Wake-ups may have been missed, so every flight that waits should look again.
    fn wake_all(&self);

    /// Whether it has no load under way.
    fn is_idle(&self) -> bool;
}
