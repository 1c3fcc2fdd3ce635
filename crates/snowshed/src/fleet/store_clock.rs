//! The store's clock, as this node has measured it. All nodes take scheduled times from it.

use jiff::Timestamp;
use parking_lot::Mutex;

use crate::base::{Clock, Offset};

pub(crate) struct StoreClock {
    clock: Clock,
    offset: Mutex<Option<Offset>>,
}

impl StoreClock {
    pub(super) fn new(clock: Clock) -> Self {
        Self { clock, offset: Mutex::new(None) }
    }

    /// The offset of the store's clock or, before the store has ever answered, of the system's.
    pub fn offset(&self) -> Offset {
        self.offset.lock().unwrap_or_else(|| {
            let now = self.clock.now();
            Offset::measure(now, now, Timestamp::now())
        })
    }

    /// The store's time, at the earliest.
    pub fn now(&self) -> Timestamp {
        self.offset().earliest(self.clock.now())
    }

    /// Keeps this measurement if it is better than the last.
    pub(super) fn refine(&self, measured: Offset) {
        let mut offset = self.offset.lock();
        *offset = Some(offset.map_or(measured, |old| old.refine(measured)));
    }

    /// Forgets earlier measurements, since a new epoch may be on another machine's clock.
    pub(super) fn replace(&self, measured: Offset) {
        *self.offset.lock() = Some(measured);
    }
}
