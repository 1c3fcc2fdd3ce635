//! A shared pointer that is read without a lock and without touching its count. What it pointed to
//! lives on until every thread that could have read it has dropped its [`Guard`].
//!
//! This is the library's only `unsafe` code. On a general concurrent map and its collector, a local
//! hit takes over twice as long, and an entry more than its 100 bytes.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering::SeqCst};

use parking_lot::Mutex;
use triomphe::{Arc, ArcBorrow};

use super::guard::{Grace, Guard};

/// Null, or a pointer from `Arc::into_raw` whose count the slot owns.
pub struct Slot<T>(AtomicPtr<T>, PhantomData<Arc<T>>);

impl<T> Default for Slot<T> {
    fn default() -> Self {
        Self(AtomicPtr::default(), PhantomData)
    }
}

impl<T: Send + Sync + 'static> Slot<T> {
    #[inline(always)]
    pub fn load<'g>(&'g self, _: &'g Guard) -> Option<ArcBorrow<'g, T>> {
        let pointer = self.0.load(SeqCst);
        // SAFETY: the slot's count is given up only by its `drop`, which this borrow rules out, or
        // by `free`, which waits for the guard.
        (!pointer.is_null()).then(|| unsafe { ArcBorrow::from_ptr(pointer) })
    }

    pub fn replace(&self, new: Option<Arc<T>>) -> Option<Retired> {
        let old = self.0.swap(new.map_or(null_mut(), |new| Arc::into_raw(new).cast_mut()), SeqCst);
        let release = |old: *mut ()| drop(Self(AtomicPtr::new(old.cast()), PhantomData));
        (!old.is_null()).then(|| Retired(AtomicPtr::new(old.cast()), release))
    }
}

impl<T> Drop for Slot<T> {
    fn drop(&mut self) {
        let pointer = *self.0.get_mut();
        if !pointer.is_null() {
            // SAFETY: the slot owns this count, and nothing that was read through it is still borrowed.
            drop(unsafe { Arc::from_raw(pointer) });
        }
    }
}

/// The count that a slot owned, and how to give it up. It leaks unless it is passed to [`free`].
#[must_use]
pub struct Retired(AtomicPtr<()>, fn(*mut ()));

/// Frees these if no thread can be reading them, or else leaves them for a later call.
pub fn free(retired: Vec<Retired>) {
    static WAITING: Mutex<Vec<(Grace, Vec<Retired>)>> = Mutex::new(Vec::new());
    let mut waiting = WAITING.lock();
    waiting.push((Grace::begin(), retired));
    let over = waiting.iter().take_while(|(grace, _)| grace.is_over()).count();
    let unread: Vec<_> = waiting.drain(..over).collect();
    // A value's own `drop` may use a cache.
    drop(waiting);
    for Retired(pointer, release) in unread.into_iter().flat_map(|(_, retired)| retired) {
        // A value whose `drop` panics is no reason to fail loads, or to keep the others.
        let _ = std::panic::catch_unwind(|| release(pointer.into_inner()));
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicBool;

    use super::*;

    /// Says when it has been dropped, in memory that outlives it.
    struct Canary(&'static AtomicBool);

    impl Drop for Canary {
        fn drop(&mut self) {
            self.0.store(true, SeqCst);
        }
    }

    #[test]
    fn what_a_thread_is_reading_is_freed_after_it_has_finished_and_not_before() {
        static DROPPED: [AtomicBool; 20_000] = [const { AtomicBool::new(false) }; _];
        let (slot, done) = (Slot::<Canary>::default(), AtomicBool::new(false));
        let read = || {
            while !done.load(SeqCst) {
                let guard = Guard::new();
                let dropped = slot.load(&guard).map(|canary| canary.0);
                std::thread::yield_now();
                assert!(!dropped.is_some_and(|dropped| dropped.load(SeqCst)));
            }
        };
        std::thread::scope(|scope| {
            (0..3).for_each(|_| drop(scope.spawn(read)));
            for canary in DROPPED.iter().map(|flag| Some(Arc::new(Canary(flag)))).chain([None]) {
                free(slot.replace(canary).into_iter().collect());
            }
            done.store(true, SeqCst);
        });
        testkit::eventually("all are freed", || {
            free(Vec::new());
            DROPPED.iter().all(|dropped| dropped.load(SeqCst))
        });
    }
}
