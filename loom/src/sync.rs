//! What the library's `local/sync.rs` gives the table, but watched by loom.

use std::any::{Any, TypeId};
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::sync::atomic::Ordering::{self, SeqCst};

use loom::sync::{MutexGuard, atomic};

/// Loom takes a `SeqCst` access for `AcqRel`, but does model `SeqCst` fences. So a `SeqCst` write is
/// followed by one, which keeps it before the thread's later loads, as it is on real processors.
fn fence_after<T>(order: Ordering, written: T) -> T {
    if order == SeqCst {
        atomic::fence(SeqCst);
    }
    written
}

pub struct AtomicU64(atomic::AtomicU64);

impl AtomicU64 {
    pub fn new(value: u64) -> Self {
        Self(atomic::AtomicU64::new(value))
    }

    pub fn load(&self, order: Ordering) -> u64 {
        self.0.load(order)
    }

    pub fn store(&self, value: u64, order: Ordering) {
        fence_after(order, self.0.store(value, order));
    }

    pub fn fetch_add(&self, value: u64, order: Ordering) -> u64 {
        fence_after(order, self.0.fetch_add(value, order))
    }
}

pub struct AtomicPtr<T>(atomic::AtomicPtr<T>);

impl<T> AtomicPtr<T> {
    pub fn new(pointer: *mut T) -> Self {
        Self(atomic::AtomicPtr::new(pointer))
    }

    pub fn load(&self, order: Ordering) -> *mut T {
        self.0.load(order)
    }

    pub fn swap(&self, pointer: *mut T, order: Ordering) -> *mut T {
        fence_after(order, self.0.swap(pointer, order))
    }
}

pub struct Mutex<T>(loom::sync::Mutex<T>);

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self(loom::sync::Mutex::new(value))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap()
    }
}

std::thread_local! {
    /// This run's mutex for each type of `StaticMutex`. All of a model's threads share one real thread.
    static STATICS: RefCell<BTreeMap<TypeId, &'static dyn Any>> = RefCell::default();
}

pub fn reset_statics() {
    STATICS.take();
}

/// Starts each run from `T::default()`. Loom's own statics are gone before its threads have ended,
/// which is when the table last needs its own.
pub struct StaticMutex<T>(PhantomData<fn() -> T>);

impl<T: Default + 'static> StaticMutex<T> {
    pub const fn new(value: T) -> Self {
        std::mem::forget(value);
        Self(PhantomData)
    }

    pub fn lock(&self) -> MutexGuard<'static, T> {
        let new = || Box::leak(Box::new(Mutex::new(T::default()))) as &dyn Any;
        let mutex =
            STATICS.with_borrow_mut(|all| *all.entry(TypeId::of::<T>()).or_insert_with(new));
        mutex.downcast_ref::<Mutex<T>>().expect("it is kept under its type").lock()
    }
}

/// Loom's macro does not know `const { … }`.
macro_rules! loom_thread_local {
    ($($(#[$meta:meta])* static $name:ident: $type:ty = const $init:block;)*) => {
        loom::thread_local!($(static $name: $type = $init;)*);
    };
}

pub(crate) use loom_thread_local as thread_local;
