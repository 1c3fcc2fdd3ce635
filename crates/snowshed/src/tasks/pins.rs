//! Keeps pinned keys loaded, and the pins themselves safe. Every node holds them all, and so does the
//! store; whichever has lost some gets them back from the others.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::sleep;

use super::background::Background;
use super::{CacheParts, Patrol};
use crate::base::{Clock, Error, KeyBuf, Latch, until};
use crate::engine::{Contents, Expiry, Purpose};
use crate::fleet::{Change, PinMark, Presence, StoreClock, Writer};
use crate::store::{Store, blob, cache_key};

const MAX_PINS: usize = 100_000;
const SYNC_EVERY: Duration = Duration::from_secs(1);
/// The syncs after a start or a change. The first may come before another node has stored its pins.
const PROMPT_SYNCS: u32 = 3;

pub(crate) struct PinKeeper {
    clock: Clock,
    store: Arc<dyn Store>,
    store_clock: Arc<StoreClock>,
    presence: Arc<Presence>,
    writer: Arc<Writer>,
    contents: Arc<Contents>,
    expiry: Arc<Expiry>,
    background: Arc<Background>,
    patrol: Arc<Patrol>,
    /// Set once the store's pins have been read, and their keys loaded.
    pub(super) loaded: Latch,
}

impl PinKeeper {
    pub(super) fn new(parts: &CacheParts, background: Arc<Background>) -> Self {
        let CacheParts { fleet, contents, expiry, .. } = parts;
        Self {
            clock: fleet.host.clock,
            store: fleet.store.clone(),
            store_clock: fleet.store_clock.clone(),
            presence: fleet.presence.clone(),
            writer: fleet.writer.clone(),
            contents: contents.clone(),
            expiry: expiry.clone(),
            background,
            patrol: parts.patrol.clone(),
            loaded: Latch::default(),
        }
    }

    /// Pins or unpins keys on every node. They are spelt as pins are stored.
    pub async fn set_pinned(&self, keys: &[KeyBuf], pinned: bool) -> Result<(), Error> {
        self.presence.wait_out_lapse().await;
        let marks = self.new_marks(keys, pinned)?;
        self.writer.write_all(self.contents.name(), marks.clone().into_iter(), Change::Pin).await?;
        self.contents.merge_pins(marks.iter().map(|(key, mark)| (key, *mark)));
        // Every node has them now. The store's copy is rewritten whole, so a small change to a large
        // set leaves that to the next round.
        if self.contents.pins().mark_count() <= 1000 + 11 * keys.len() {
            let _ = self.sync().await;
        }
        Ok(())
    }

    /// Marks that are later than any that these keys have.
    fn new_marks(&self, keys: &[KeyBuf], pinned: bool) -> Result<BTreeMap<KeyBuf, PinMark>, Error> {
        let (now, pins) = (self.store_clock.now().as_microsecond(), self.contents.pins());
        let mark = |key: &KeyBuf| {
            let time = pins.latest_mark(key).map_or(now, |old| now.max(old.time + 1));
            (key.clone(), PinMark { time, pinned })
        };
        let others = if pinned { Vec::new() } else { pins.spellings_of(keys) };
        let marks: BTreeMap<_, _> =
            keys.iter().chain(&others).filter(|key| !key.bytes().is_too_long()).map(mark).collect();
        let added = marks
            .keys()
            .filter(|key| pinned && !pins.latest_mark(key).is_some_and(|old| old.pinned))
            .count();
        if added > 0 && pins.pinned_count() + added > MAX_PINS {
            return Err(Error::invalid(format_args!(
                "a cache can have at most {MAX_PINS} pinned keys"
            )));
        }
        Ok(marks)
    }

    /// Merges the store's pins with this node's, in both directions.
    async fn sync(&self) -> Result<(), Error> {
        let key = cache_key("pins", self.contents.name(), "all");
        let header = self.store.read_blob(&key, Some(blob::HEADER)).await?;
        let both_are_empty = header.is_empty() && self.contents.pins().mark_count() == 0;
        if both_are_empty || header == self.contents.pins().blob()[..blob::HEADER] {
            return Ok(());
        }
        let stored = self.store.read_blob(&key, None).await?;
        let marks: Vec<(KeyBuf, PinMark)> = blob::open_value(&stored).unwrap_or_default();
        self.contents.merge_pins(marks.iter().map(|(key, mark)| (key, *mark)));
        let own = self.contents.pins().blob();
        if *own != stored {
            self.store.write_blob(&key, &own, None).await?;
        }
        Ok(())
    }

    pub(super) async fn keep_stored(self: Arc<Self>) {
        let mut prompt_syncs = PROMPT_SYNCS;
        loop {
            self.presence.attached().await;
            if self.contents.pins_in_doubt.notified().now_or_never().is_some() {
                prompt_syncs = PROMPT_SYNCS;
            }
            match self.sync().await {
                Ok(()) => prompt_syncs = prompt_syncs.saturating_sub(1),
                Err(error) => {
                    let cache = self.contents.name();
                    tracing::debug!(cache, %error, "the store's pins are not up to date");
                }
            }
            if !self.loaded.is_set() {
                self.load_those_due().await;
                self.loaded.set();
            }
            if prompt_syncs > 0 {
                sleep(SYNC_EVERY).await;
            } else if until(self.contents.pins_in_doubt.notified(), self.patrol.turn())
                .await
                .is_none()
            {
                prompt_syncs = PROMPT_SYNCS;
            }
        }
    }

    /// Looks at each pin at least twice within its refresh window.
    pub(super) async fn keep_loaded(self: Arc<Self>) {
        loop {
            let half_window = Duration::from_micros(self.expiry.refresh_window(false) / 2);
            sleep(half_window.clamp(SYNC_EVERY / 50, SYNC_EVERY)).await;
            self.load_those_due().await;
        }
    }

    /// Loads the pinned keys that aren't held, or are late in their life.
    async fn load_those_due(&self) {
        let (stamp_id, now) = (self.contents.stamp_id(), self.clock.now());
        let (mut values, mut absences) = (Vec::new(), Vec::new());
        let pinned = self.contents.pins().pinned_keys();
        for key in pinned {
            let Some((value, life)) = self.contents.local.get(&key, stamp_id) else {
                values.push(key);
                continue;
            };
            let absence = value.is_none();
            let window = if life.has_fixed_end() { 0 } else { self.expiry.refresh_window(absence) };
            if now + window >= life.expires() {
                if absence { absences.push(key) } else { values.push(key) }
            }
        }
        for (keys, absence) in [(values, false), (absences, true)] {
            // A key that fails is due again at the next look.
            let _ =
                self.background.load(keys.into_iter(), None, Purpose::Refresh { absence }).await;
        }
    }
}
