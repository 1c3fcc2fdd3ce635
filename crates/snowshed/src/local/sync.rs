//! The primitives that the table is built on. The `loom` tests compile the table's files against
//! their own version of this module.

pub use std::sync::atomic::{AtomicPtr, AtomicU64};
pub use std::thread_local;

pub use parking_lot::Mutex;
/// A mutex in a `static`, which `loom` must make anew for each run.
pub use parking_lot::Mutex as StaticMutex;
