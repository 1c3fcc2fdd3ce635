//! What a node and the shared tier hold for one key. Looking loads nothing, takes no lease, and counts
//! as no read.

use std::sync::Arc;

use super::miss::Misses;
use super::shared_error;
use super::shared_tier::{MAX_UNDECODABLE, SharedTier};
use super::shared_value;
use super::stamp::Stamp;
use crate::base::{Error, KeyBuf, micros};
use crate::local::ValueTags;
use crate::store::entry_key;

#[derive(Default)]
pub(crate) struct KeyState {
    pub local: Option<HeldCopy>,
    /// A local copy that only `stale_for` lets the node serve.
    pub stale: Option<HeldCopy>,
    pub shared: SharedState,
    /// Why the shared tier could not be asked.
    pub store_error: Option<Error>,
    pub is_filtered_out: bool,
    pub is_loading: bool,
    pub is_pinned: bool,
}

#[derive(Default)]
pub(crate) struct SharedState {
    pub copy: Option<HeldCopy>,
    pub is_leased: bool,
    pub last_error: Option<Error>,
}

/// One tier's value or absence. Times are in microseconds.
pub(crate) struct HeldCopy {
    pub is_absence: bool,
    pub age: Option<u64>,
    pub life_left: u64,
    pub tags: Option<Arc<ValueTags>>,
}

impl Misses {
    pub async fn inspect(&self, key: &KeyBuf) -> KeyState {
        let stamp = {
            let flights = self.contents.flights();
            flights.stamps.of(flights.stamps.period)
        };
        let (mut shared, store_error) = match self.shared_tier.inspect(key, stamp).await {
            Ok(shared) => (shared, None),
            Err(error) => (SharedState::default(), Some(error)),
        };

        let (contents, now) = (&self.contents, self.host.clock.now());
        let (stamp_id, is_open) = (contents.stamp_id(), self.gate.open_stamp(now).is_some());
        shared.copy.take_if(|_| !is_open || stamp.id != Some(stamp_id));
        let held = contents.local.get_with_tags(&contents.memory, key, stamp_id).map(|row| {
            let is_absence = row.value.is_none();
            HeldCopy {
                is_absence,
                age: row.age(micros(self.expiry.lifetimes.of(is_absence)), now),
                life_left: row.expires.saturating_sub(now),
                tags: row.tags,
            }
        });
        let (local, stale) = match held {
            Some(held) if is_open && held.life_left > 0 => (Some(held), None),
            held => (None, held.filter(|_| self.stale(key, stamp_id).is_some())),
        };
        let has_value = local.as_ref().is_some_and(|held| !held.is_absence);
        let filter = contents.filter.as_ref().filter(|_| is_open && !has_value);
        let is_filtered_out = filter.is_some_and(|filter| filter.lacks(key.bytes()));
        let is_loading = contents.flights().has(key);
        let is_pinned = contents.pins().is_pinned(key);
        KeyState { local, stale, shared, store_error, is_filtered_out, is_loading, is_pinned }
    }
}

impl SharedTier {
    /// Goes through the key's slots as a claim would, and gives a copy only if a claim would use it.
    async fn inspect(&self, key: &KeyBuf, stamp: Stamp) -> Result<SharedState, Error> {
        let store_key = entry_key(self.contents.name(), key);
        let _memory = self.memory.for_read(self.contents.sizes.mean()).await;
        for undecodable in 0..MAX_UNDECODABLE {
            let hash = stamp.hash.wrapping_add(undecodable.into());
            let slot = self.leases.inspect(&store_key, hash).await?;
            let last_error = slot.failure.as_deref().map(shared_error::decode);
            let empty = SharedState { copy: None, is_leased: slot.is_leased, last_error };
            let Some((bytes, life)) = slot.value else { return Ok(empty) };
            let Ok((encoding, facts, tags)) = shared_value::decode(&bytes, stamp.epoch) else {
                continue;
            };
            let age = facts.age_at(self.store_clock.now().as_millisecond());
            let own_life = micros(self.expiry.lifetimes.of(facts.absent)).saturating_sub(age);
            if own_life == 0 || self.tagging.is_void(tags.as_ref()) {
                return Ok(empty);
            }
            if facts.absent || self.loader.decode(key, encoding).is_some() {
                let (life_left, tags) = (own_life.min(micros(life)), tags.map(Arc::new));
                let copy = HeldCopy { is_absence: facts.absent, age: Some(age), life_left, tags };
                return Ok(SharedState { copy: Some(copy), ..empty });
            }
        }
        Ok(SharedState::default())
    }
}
