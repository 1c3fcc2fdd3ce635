//! Pins belong to the fleet. Every node holds them all, and so does the store; whichever has lost some
//! gets them back from the others, and of two marks on a key the later wins.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};
use tokio::sync::SetOnce;
use tokio::time::sleep;

use crate::cache::Core;
use crate::fleet::Change;
use crate::flight::Purpose;
use crate::name::Name;
use crate::{Error, blob};

const MAX_PINS: usize = 100_000;
/// How many unpinned keys are remembered, so that a node that was away can't pin them again.
const MAX_UNPINNED: usize = 100_000;
const SYNC_EVERY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Mark {
    /// Microseconds by the store's clock.
    time: i64,
    pinned: bool,
}

#[derive(Default)]
pub(crate) struct Pins {
    marks: Mutex<Marks>,
    /// Set once the store's pins have been read, and their keys loaded.
    pub loaded: SetOnce<()>,
}

#[derive(Default)]
pub(crate) struct Marks {
    by_key: BTreeMap<Name, Mark>,
    pinned: usize,
    /// The blob of `by_key`, until that changes.
    sealed: Option<Arc<[u8]>>,
}

impl Pins {
    pub fn lock(&self) -> MutexGuard<'_, Marks> {
        self.marks.lock()
    }
}

impl Marks {
    pub fn has(&self, name: &Name) -> bool {
        self.by_key.get(name).is_some_and(|mark| mark.pinned)
    }

    pub fn count(&self) -> usize {
        self.pinned
    }

    /// Equal marks give equal bytes on every node.
    fn sealed(&mut self) -> Arc<[u8]> {
        if self.by_key.len() - self.pinned > MAX_UNPINNED {
            let unpinned = self.by_key.iter().filter(|(_, mark)| !mark.pinned);
            let mut oldest_first: Vec<_> =
                unpinned.map(|(name, mark)| (*mark, name.clone())).collect();
            oldest_first.sort();
            for (_, name) in oldest_first.iter().rev().skip(MAX_UNPINNED) {
                self.by_key.remove(name);
            }
        }
        self.sealed.get_or_insert_with(|| blob::seal_value(&self.by_key).into()).clone()
    }
}

impl Core {
    pub fn merge_pins(&self, marks: impl IntoIterator<Item = (Name, Mark)>) {
        let mut own = self.pins.lock();
        for (name, mark) in marks {
            if own.by_key.get(&name).is_none_or(|old| *old < mark) {
                self.tier.set_pinned(&name, mark.pinned);
                own.pinned = own.pinned + usize::from(mark.pinned) - usize::from(own.has(&name));
                own.by_key.insert(name, mark);
                own.sealed = None;
            }
        }
    }

    /// The pinned keys that this version of the cache can load.
    pub fn pinned_keys(&self) -> Vec<Name> {
        let marks = self.pins.lock();
        let mut names: Vec<_> = marks
            .by_key
            .iter()
            .filter(|(_, mark)| mark.pinned)
            .map(|(name, _)| name.clone())
            .collect();
        drop(marks);
        names.retain(|name| self.rows.accepts(name));
        names
    }

    pub async fn set_pinned(&self, names: &[Name], pinned: bool) -> Result<(), Error> {
        self.node.attachment().await;
        let now = self.node.time().as_microsecond();
        let (marks, held) = {
            let own = self.pins.lock();
            let mark = |name: &Name| {
                let time = own.by_key.get(name).map_or(now, |old| now.max(old.time + 1));
                (name.clone(), Mark { time, pinned })
            };
            let marks: BTreeMap<_, _> =
                names.iter().filter(|name| !name.bytes().is_too_long()).map(mark).collect();
            if pinned && own.pinned + marks.keys().filter(|name| !own.has(name)).count() > MAX_PINS
            {
                return Err(Error::invalid(format_args!("a cache can have {MAX_PINS} pins")));
            }
            (marks, own.by_key.len())
        };
        self.node.write_all(&self.name, marks.clone().into_iter(), Change::Pin).await?;
        self.merge_pins(marks);
        // Every node has them now. The store's copy is rewritten whole, so a small change to a large
        // set leaves that to the next round.
        if held <= 1000 + 10 * names.len() {
            let _ = self.sync_pins().await;
        }
        Ok(())
    }

    async fn sync_pins(&self) -> Result<(), Error> {
        let (store, key) = (&self.node.store, self.store_key("pins", "all"));
        let header = store.read_blob(&key, Some(blob::HEADER)).await?;
        if header == self.pins.lock().sealed()[..blob::HEADER]
            || (header.is_empty() && self.pins.lock().by_key.is_empty())
        {
            return Ok(());
        }
        let stored = store.read_blob(&key, None).await?;
        self.merge_pins(blob::open_value::<Vec<(Name, Mark)>>(&stored).unwrap_or_default());
        let own = self.pins.lock().sealed();
        if *own != stored {
            store.write_blob(&key, &own, None).await?;
        }
        Ok(())
    }

    pub async fn keep_pins_stored(self: Arc<Self>) {
        loop {
            self.node.reattachment().await;
            let synced = self.sync_pins().await;
            if !self.pins.loaded.initialized() {
                self.load_pins().await;
                let _ = self.pins.loaded.set(());
            }
            if let Err(error) = synced {
                tracing::debug!(cache = self.name, %error, "the store's pins are not up to date");
            }
            sleep(SYNC_EVERY).await;
        }
    }

    /// Looks at each pin at least twice within its refresh window.
    pub async fn keep_pins_loaded(self: Arc<Self>) {
        loop {
            let often = Duration::from_micros(self.expiry.window(false) / 2)
                .clamp(SYNC_EVERY / 50, SYNC_EVERY);
            sleep(often).await;
            self.load_pins().await;
        }
    }

    async fn load_pins(self: &Arc<Self>) {
        let (tag, now) =
            (self.tag.load(std::sync::atomic::Ordering::Acquire), self.node.clock.now());
        let mut due = [Vec::new(), Vec::new()];
        for name in self.pinned_keys() {
            let held = self.tier.get(&name, tag);
            let absence = matches!(held, Some((None, _)));
            let window = |life: &crate::local::Life| {
                if life.is_firm() { 0 } else { self.expiry.window(absence) }
            };
            if held.is_none_or(|(_, life)| now + window(&life) >= life.expires()) {
                due[usize::from(absence)].push(name);
            }
        }
        for (names, absence) in due.into_iter().zip([false, true]) {
            // A key that fails is due again at the next look.
            let _ = self
                .load_in_background(names.into_iter(), None, Purpose::Refresh { absence })
                .await;
        }
    }
}

#[cfg(test)]
#[test]
fn format_1_pins_read_as_they_were_written() {
    let stored = b"\x01\x16\xc6\xde\xcc\xd7\xec\xe0\x81\x02\x0242\x0e\x01\x01x\x10\x00";
    let marks = [
        (Name::Plus(42), Mark { time: 7, pinned: true }),
        (crate::KeyBytes::from("x").into(), Mark { time: 8, pinned: false }),
    ];
    assert_eq!(
        Marks { by_key: marks.clone().into(), pinned: 1, sealed: None }.sealed()[..],
        stored[..]
    );
    assert_eq!(blob::open_value(stored), Some(marks.to_vec()));
}
