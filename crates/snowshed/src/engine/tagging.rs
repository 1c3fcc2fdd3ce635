//! Gives what one cache loads its tags, and the position in the log from which marks count against it.
//!
//! That is the confirmed position from before the load. The node's own won't do, since the loader may read
//! through another node that is still behind.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use jiff::Timestamp;

use super::load_scope::Sources;
use crate::base::{Error, TagNames, check_tags, until};
use crate::fleet::{Catalog, Confirmations, Fleet, Presence, Purges, Watch};
use crate::local::ValueTags;
use crate::store::Position;

pub(super) struct Tagging {
    cache: String,
    presence: Arc<Presence>,
    confirmations: Arc<Confirmations>,
    purges: Arc<Purges>,
    catalog: Arc<Catalog>,
    watch: Watch,
    /// Whether the cache has had any value with tags, and any without.
    has_had_tagged: AtomicBool,
    has_had_untagged: AtomicBool,
}

impl Tagging {
    pub fn new(cache: &str, fleet: &Fleet) -> Self {
        Self {
            cache: cache.into(),
            presence: fleet.presence.clone(),
            confirmations: fleet.confirmations.clone(),
            purges: fleet.purges.clone(),
            catalog: fleet.catalog.clone(),
            watch: fleet.watch(),
            has_had_tagged: AtomicBool::new(false),
            has_had_untagged: AtomicBool::new(false),
        }
    }

    /// Call this before loading. Only writers are told when their records are confirmed, so without it a load
    /// that follows a purge would be void from the start. A cache that has shown no tags is spared the round trip.
    pub async fn refresh_position(&self) {
        if self.has_had_untagged.load(Relaxed) && !self.has_had_tagged.load(Relaxed) {
            return;
        }
        let last_mark = self.purges.last();
        if !self.position_in(last_mark.epoch).has_reached(last_mark) && self.presence.is_attached()
        {
            Box::pin(until(self.presence.detached(), self.confirmations.refresh())).await;
        }
    }

    pub fn position_in(&self, epoch: u64) -> Position {
        self.confirmations.position_in(epoch)
    }

    pub fn is_void(&self, tags: Option<&ValueTags>) -> bool {
        tags.is_some_and(|tags| self.purges.marks().is_void(tags))
    }

    pub fn note_value(&self, has_tags: bool) {
        let seen = if has_tags { &self.has_had_tagged } else { &self.has_had_untagged };
        if !seen.load(Relaxed) {
            seen.store(true, Relaxed);
        }
    }

    /// When a value with these tags must end, if one of them names a key of a cache that has a schedule.
    /// Its load began at `began`, by the store's clock.
    pub fn scheduled_end(&self, own: &[Vec<u8>], began: Timestamp) -> Option<Timestamp> {
        if own.is_empty() { None } else { self.catalog.next_cutover(own, began) }
    }

    /// The tags of a value whose loader gave it `own`, and read `sources`.
    pub fn tags_for(
        &self,
        mut own: Vec<Vec<u8>>,
        sources: &Sources,
        since: Position,
    ) -> Result<Option<Arc<ValueTags>>, Error> {
        let has_tags = !own.is_empty() || sources.tags.len() > 0;
        self.note_value(has_tags);
        if !has_tags {
            return Ok(None);
        }
        own.sort_unstable();
        own.dedup();
        check_tags(&own).map_err(Error::origin)?;
        let mut all = sources.tags.clone();
        own.iter().for_each(|tag| all.add_tag(&self.cache, tag));
        all.families.iter().for_each(|family| self.watch.add(*family));
        let mut names = TagNames::default();
        own.iter().for_each(|tag| names.add(&[tag]));
        names.add_all(&sources.tag_names);
        names.shrink();
        Ok(Some(Arc::new(ValueTags { ids: all.into_ids().map_err(Error::origin)?, since, names })))
    }
}
