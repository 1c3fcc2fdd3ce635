//! Takes deleted rows out of a filter. Taking out a key that never went in would hide other rows, so
//! a key goes only if the origin says that it is gone and the snapshot's scan is known to have found it.

use std::sync::Arc;

use super::snapshot::Snapshots;
use crate::Error;
use crate::cache::Core;
use crate::fleet::Change;
use crate::flight::Purpose;
use crate::name::Name;

impl Core {
    pub async fn remove(self: &Arc<Self>, names: Vec<Name>) -> Result<(), Error> {
        // On a schedule, a row that is absent in this period may exist in the next.
        let membership = self
            .filter
            .as_ref()
            .filter(|filter| filter.settings.kind.removes() && self.periods.is_none());
        // Read before the origin is asked: a later scan may have found the row again.
        let snapshot = membership.and_then(|membership| {
            Some((Snapshots { core: self, membership }, membership.head()?))
        });
        self.node.write_all(&self.name, names.iter().cloned(), Change::Forget).await?;
        let Some((snapshots, head)) = snapshot else { return Ok(()) };

        for names in names.chunks(self.wave_size()) {
            // A key that fails to load, or whose absence is not held, waits for the rebuild.
            let _ = self.load_in_background(names.iter().cloned(), None, Purpose::Warm).await;
            let tag = self.open_tag(self.node.clock.now());
            let gone = names.iter().filter(|name| {
                tag.is_some_and(|tag| matches!(self.tier.get(name, tag), Some((None, _))))
            });
            let hashes = snapshots
                .scanned(&head, gone.map(|name| name.bytes().filter_hash().0).collect())
                .await?;
            let removal = |hashes| Change::Remove { snapshot: head.id, hashes };
            self.node.write_all(&self.name, hashes.into_iter(), removal).await?;
        }
        Ok(())
    }
}
