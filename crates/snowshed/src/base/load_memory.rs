//! One budget for the values that are on their way into a node, so that large ones can't fill its
//! memory however many are asked for. A load has [`Room`] from before the origin is called until the
//! shared tier has its values. Loads of small values never wait for it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore, SemaphorePermit};

use super::{MAX_VALUE_BYTES, when};

/// For all loads. A value is copied a few times on its way, so the process needs a multiple of this.
const NODE_BYTES: usize = 48 << 20;
/// For one cache's loads, so that there is room for another's when its origin hangs.
const CACHE_BYTES: usize = NODE_BYTES - MAX_VALUE_BYTES;
/// Beyond that, for one value of each cache that holds nothing, so that several caches that hang
/// don't stop the rest.
const SPARE_BYTES: usize = 48 << 20;
/// For reads of the shared tier, which must not wait for any origin.
const READ_BYTES: usize = 32 << 20;

/// What a load may hold even when the budget is used up.
const FREE_BYTES: usize = 64 << 10;
const FREE_BYTES_PER_KEY: usize = 2 << 10;

pub(crate) struct LoadMemory {
    used: Mutex<usize>,
    freed: Notify,
    reads: Semaphore,
}

impl Default for LoadMemory {
    fn default() -> Self {
        Self { used: Mutex::new(0), freed: Notify::new(), reads: Semaphore::new(READ_BYTES) }
    }
}

impl LoadMemory {
    /// Waits until this much may be read from the shared tier.
    pub async fn for_read(&self, bytes: usize) -> Option<SemaphorePermit<'_>> {
        self.reads.acquire_many(bytes.min(READ_BYTES) as u32).await.ok()
    }
}

/// One cache's use of the node's [`LoadMemory`].
pub(crate) struct LoadAccount {
    node: Arc<LoadMemory>,
    /// Changes only under the node's lock.
    used: AtomicUsize,
    /// Held by the first of the cache's loads that wait. It is granted in order.
    first_in_line: tokio::sync::Mutex<()>,
}

impl LoadAccount {
    pub fn new(node: Arc<LoadMemory>) -> Arc<Self> {
        Arc::new(Self { node, used: AtomicUsize::new(0), first_in_line: Default::default() })
    }

    /// Room for this many values of this size, if they are so small that they need no reservation.
    pub fn free_room(self: &Arc<Self>, keys: usize, value_size: usize) -> Option<Arc<Room>> {
        let is_free = value_size <= FREE_BYTES_PER_KEY || keys * value_size <= FREE_BYTES;
        let state = RoomState { keys, ..RoomState::default() };
        is_free.then(|| Arc::new(Room { account: self.clone(), state: Mutex::new(state) }))
    }

    /// Waits for room for this many values of this size, or for one if the cache has no other room.
    pub async fn room(self: &Arc<Self>, keys: usize, value_size: usize) -> Arc<Room> {
        let room = Room { account: self.clone(), state: Mutex::default() };
        let _first = self.first_in_line.lock().await;
        let fits = || {
            room.try_for(keys, value_size)
                || self.used.load(Relaxed) == 0 && room.try_for(1, value_size)
        };
        when(&self.node.freed, || fits().then_some(())).await;
        Arc::new(room)
    }
}

/// The memory of one call to a loader. Dropping it gives it back.
pub(crate) struct Room {
    account: Arc<LoadAccount>,
    state: Mutex<RoomState>,
}

#[derive(Default)]
struct RoomState {
    keys: usize,
    reserved: usize,
    /// The rows that the loader has reported, and their size.
    rows: usize,
    row_bytes: usize,
    overflowed: bool,
}

impl Room {
    /// Makes it the room for this many values of this size, if that is free now.
    pub fn try_for(&self, keys: usize, value_size: usize) -> bool {
        let state = &mut *self.state.lock();
        let fits = self.try_cover(state, keys, (keys * value_size).min(MAX_VALUE_BYTES));
        if fits {
            state.keys = keys;
        }
        fits
    }

    pub fn keys(&self) -> usize {
        self.state.lock().keys
    }

    /// Counts a row, and says whether the loader may keep it. A lone key's rows may always be kept,
    /// since no smaller call could load them.
    pub fn add_row(&self, bytes: usize) -> bool {
        let state = &mut *self.state.lock();
        state.rows += 1;
        state.row_bytes = state.row_bytes.saturating_add(bytes);
        let (keys, needed) = (state.keys, state.row_bytes);
        if keys == 1 {
            self.set(
                state,
                &mut self.account.node.used.lock(),
                needed.min(MAX_VALUE_BYTES).max(state.reserved),
            );
        } else if !self.try_cover(state, keys, needed) {
            state.overflowed = true;
        }
        !state.overflowed
    }

    /// If a row was refused, the size that a value has at least, going by the rows so far.
    pub fn overflow(&self) -> Option<usize> {
        let state = self.state.lock();
        state.overflowed.then(|| state.row_bytes / state.rows.min(state.keys))
    }

    /// Covers exactly these bytes, which are in use already.
    pub fn record(&self, bytes: usize) {
        let state = &mut *self.state.lock();
        let is_less = bytes < state.reserved;
        self.set(state, &mut self.account.node.used.lock(), bytes);
        if is_less {
            self.account.node.freed.notify_waiters();
        }
    }

    fn try_cover(&self, state: &mut RoomState, keys: usize, bytes: usize) -> bool {
        if bytes <= state.reserved.max(FREE_BYTES + keys * FREE_BYTES_PER_KEY) {
            return true;
        }
        let (more, mut node_used) = (bytes - state.reserved, self.account.node.used.lock());
        let cache_used = self.account.used.load(Relaxed);
        let spare = if keys == 1 && cache_used == 0 { SPARE_BYTES } else { 0 };
        let free = (NODE_BYTES + spare).saturating_sub(*node_used);
        let fits = more <= free.min(CACHE_BYTES.saturating_sub(cache_used));
        if fits {
            self.set(state, &mut node_used, bytes);
        }
        fits
    }

    fn set(&self, state: &mut RoomState, node_used: &mut usize, bytes: usize) {
        *node_used = *node_used - state.reserved + bytes;
        self.account.used.store(self.account.used.load(Relaxed) - state.reserved + bytes, Relaxed);
        state.reserved = bytes;
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        self.record(0);
    }
}
