//! Takes deleted rows out of a filter. Taking out a key that never went in would hide other rows, so
//! a key goes only if the origin says that it is gone and the snapshot's scan is known to have found it.

use std::sync::Arc;

use super::FilterKeeper;
use crate::base::{Error, KeyBuf};
use crate::engine::Purpose;
use crate::fleet::{Change, Writer};
use crate::tasks::Tasks;

/// Invalidates the keys, and takes them out of the cache's filter if it has one that allows this.
/// `keys` are those that this cache takes, as it spells them.
pub(crate) async fn remove(
    writer: &Arc<Writer>,
    cache: &str,
    tasks: &Tasks,
    as_given: impl Iterator<Item = KeyBuf>,
    keys: Vec<KeyBuf>,
) -> Result<(), Error> {
    // On a schedule, a row that is absent in this period may exist in the next.
    let can_remove = |keeper: &&FilterKeeper| {
        keeper.filter.settings.kind.removes() && keeper.periods.schedule().is_none()
    };
    let keeper = tasks.filter.as_deref().filter(can_remove);
    // Read before the origin is asked: a later scan may have found the row again.
    let head = keeper.and_then(|keeper| keeper.filter.head());
    writer.write_all(cache, as_given, Change::InvalidateDeleted).await?;
    let (Some(keeper), Some(head)) = (keeper, head) else { return Ok(()) };

    let background = &tasks.background;
    for keys in keys.chunks(background.wave_size()) {
        // A key that fails to load, or whose absence is not held, waits for the next scan.
        let _ = background.load(keys.iter().cloned(), None, Purpose::Warm).await;
        let gone = keys.iter().filter(|key| background.is_absent(key));
        let gone = gone.map(|key| key.bytes().filter_hash().0).collect();
        let hashes = keeper.snapshots.found_by_scan(&head, gone).await?;
        let removal = |hashes| Change::Remove { snapshot: head.id, hashes };
        writer.write_all(cache, hashes.into_iter(), removal).await?;
    }
    Ok(())
}
