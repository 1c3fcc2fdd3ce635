//! A shared pointer that is read without a lock and without touching its count. What it pointed to
//! lives on until every thread that could have read it has dropped its [`Guard`].
//!
//! This is the library's only `unsafe` code. With a ready-made concurrent map, which keeps its own
//! box around each entry, a local hit takes twice as long and an entry a third more memory.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicPtr, Ordering};

use seize::{Collector, Guard as _, LocalGuard};
use triomphe::{Arc, ArcBorrow};

/// There is only one, so every guard protects every slot. It frees when it is flushed.
static COLLECTOR: LazyLock<Collector> = LazyLock::new(|| Collector::new().batch_size(1024));

/// Keeps alive all that this thread reads from slots.
pub(crate) struct Guard(LocalGuard<'static>);

impl Guard {
    #[inline(always)]
    pub fn new() -> Self {
        Self(COLLECTOR.enter())
    }

    /// A small number that no other living thread has.
    #[inline(always)]
    pub fn thread(&self) -> usize {
        self.0.thread_id()
    }

    /// Has these freed as soon as today's readers are done. It costs a system call.
    pub(super) fn free(&self, retired: impl Iterator<Item = Retired>) {
        retired.for_each(drop);
        self.0.flush();
    }
}

/// Null, or a pointer from `Arc::into_raw` whose count the slot owns.
pub struct Slot<T>(AtomicPtr<T>, PhantomData<Arc<T>>);

impl<T> Default for Slot<T> {
    fn default() -> Self {
        Self(AtomicPtr::default(), PhantomData)
    }
}

impl<T: Send + Sync + 'static> Slot<T> {
    #[inline(always)]
    pub fn load<'g>(&'g self, guard: &'g Guard) -> Option<ArcBorrow<'g, T>> {
        let pointer = guard.0.protect(&self.0, Ordering::Acquire);
        // SAFETY: the slot's count is given up only by `drop`, which the borrow of the slot rules
        // out, or by the collector, which waits for the guard.
        (!pointer.is_null()).then(|| unsafe { ArcBorrow::from_ptr(pointer) })
    }

    pub fn replace(&self, new: Option<Arc<T>>, guard: &Guard) -> Option<Retired> {
        let new = new.map_or(null_mut(), |new| Arc::into_raw(new).cast_mut());
        let old = guard.0.swap(&self.0, new, Ordering::AcqRel);
        // SAFETY: the collector calls it once, with the pointer whose count the slot owned.
        let free = |old: *mut (), _: &Collector| drop(unsafe { Arc::from_raw(old.cast::<T>()) });
        (!old.is_null()).then(|| Retired(AtomicPtr::new(old.cast()), free))
    }
}

impl<T> Drop for Slot<T> {
    fn drop(&mut self) {
        let pointer = *self.0.get_mut();
        if !pointer.is_null() {
            // SAFETY: the slot owns this count, and all that was read through it borrowed it.
            drop(unsafe { Arc::from_raw(pointer) });
        }
    }
}

/// The count that a slot owned. Dropping it hands it to the collector.
pub struct Retired(AtomicPtr<()>, unsafe fn(*mut (), &Collector));

impl Drop for Retired {
    fn drop(&mut self) {
        // SAFETY: no guard made from now on can read it from the slot that it left. Its type is
        // `Send` and `'static`, so any thread may free it at any time.
        unsafe { COLLECTOR.retire(*self.0.get_mut(), self.1) }
    }
}
