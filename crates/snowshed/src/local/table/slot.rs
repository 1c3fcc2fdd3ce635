//! A shared pointer that is read without a lock and without changing its reference count. What it
//! pointed to lives on until every thread that could have read it has dropped its [`ReadGuard`].
//!
//! This is the library's only `unsafe` code. On a general concurrent map and its collector, a local
//! hit takes over twice as long, and an entry more than its 100 bytes.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use triomphe::{Arc, ArcBorrow};

use super::super::sync::{AtomicPtr, StaticMutex};
use super::guard::{GracePeriod, ReadGuard};

/// Null, or a pointer from `Arc::into_raw` whose reference the slot owns.
pub struct Slot<T>(AtomicPtr<T>, PhantomData<Arc<T>>);

impl<T> Default for Slot<T> {
    fn default() -> Self {
        Self(AtomicPtr::new(null_mut()), PhantomData)
    }
}

impl<T: Send + Sync + 'static> Slot<T> {
    #[inline(always)]
    pub fn load<'g>(&'g self, _: &'g ReadGuard) -> Option<ArcBorrow<'g, T>> {
        let pointer = self.0.load(SeqCst);
        // SAFETY: the slot's reference is given up only by its `drop`, which this borrow rules out, or
        // by `Garbage`, which waits for the guard.
        (!pointer.is_null()).then(|| unsafe { ArcBorrow::from_ptr(pointer) })
    }

    pub fn replace(&self, new: Option<Arc<T>>, garbage: &mut Garbage) {
        let new = new.map_or(null_mut(), |new| Arc::into_raw(new).cast_mut());
        let old = self.0.swap(new, SeqCst);
        if !old.is_null() {
            garbage.retired.push(Retired { pointer: old.cast(), release: release::<T> });
        }
    }
}

impl<T> Drop for Slot<T> {
    fn drop(&mut self) {
        let pointer = self.0.load(Relaxed);
        if !pointer.is_null() {
            // SAFETY: the slot owns this reference, and nothing that was read through it is still borrowed.
            unsafe { release::<T>(pointer.cast()) };
        }
    }
}

/// # Safety
/// The caller must own a reference that `Arc::<T>::into_raw` gave as this pointer, and no thread may
/// still be borrowing through it.
unsafe fn release<T>(pointer: *mut ()) {
    // SAFETY: as the caller has promised.
    drop(unsafe { Arc::from_raw(pointer.cast::<T>()) });
}

/// A reference that a slot owned, with its type erased so that all tables can share one list.
struct Retired {
    pointer: *mut (),
    release: unsafe fn(*mut ()),
}

// SAFETY: it stands for an `Arc<T>`, and `Slot::replace` demands that `T` is `Send` and `Sync`.
unsafe impl Send for Retired {}

/// What has been taken out of tables. Dropping this frees it at once if no thread is reading, and
/// otherwise leaves it for the drop of later garbage. That runs the items' own `drop`, so do it with
/// no lock held.
#[derive(Default)]
pub struct Garbage {
    retired: Vec<Retired>,
    bytes: usize,
}

impl Garbage {
    pub fn count(&self) -> usize {
        self.retired.len()
    }

    /// The size of the old buckets in it, and whatever the owner has added for the items.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn add_bytes(&mut self, bytes: usize) {
        self.bytes += bytes;
    }
}

impl Drop for Garbage {
    fn drop(&mut self) {
        static WAITING: StaticMutex<Vec<(GracePeriod, Vec<Retired>)>> =
            StaticMutex::new(Vec::new());
        let mut waiting = WAITING.lock();
        waiting.push((GracePeriod::begin(), std::mem::take(&mut self.retired)));
        let over = waiting.iter().take_while(|(period, _)| period.is_over()).count();
        let unreachable: Vec<_> = waiting.drain(..over).collect();
        // An item's own `drop` may use a table.
        drop(waiting);
        for Retired { pointer, release } in unreachable.into_iter().flat_map(|(_, list)| list) {
            // SAFETY: it left its slot before its grace period began, and that period is over.
            let free = AssertUnwindSafe(|| unsafe { release(pointer) });
            // An item whose `drop` panics is no reason to fail loads, or to keep the others.
            let _ = catch_unwind(free);
        }
    }
}
