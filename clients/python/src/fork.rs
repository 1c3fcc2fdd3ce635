//! A forked child has its parent's nodes and sockets, but none of their threads. It must neither use nor drop
//! them, and must find no lock held. So the library's tasks stand still during a fork, and all that belongs
//! to one process is kept in a [`NotInherited`].

use std::future::poll_fn;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::thread::sleep;
use std::time::Duration;

use futures_util::future::BoxFuture;
use pyo3::prelude::*;

use crate::{errors, sigterm};

const PAUSE: Duration = Duration::from_micros(50);

static GENERATION: AtomicU64 = AtomicU64::new(0);
// These two are a read-write lock that a child can reset, whoever was waiting for it.
static FORKS: AtomicUsize = AtomicUsize::new(0);
static POLLS: AtomicUsize = AtomicUsize::new(0);

/// How many forks lie between this process and the one that imported the module.
#[pyfunction]
pub fn generation() -> u64 {
    GENERATION.load(Relaxed)
}

/// Python's own hooks won't do: other threads run between them and the fork, and uWSGI skips them.
#[allow(unsafe_code)]
pub fn watch() {
    extern "C" fn before() {
        FORKS.fetch_add(1, SeqCst);
        while POLLS.load(SeqCst) > 0 {
            sleep(PAUSE);
        }
    }
    extern "C" fn in_parent() {
        FORKS.fetch_sub(1, SeqCst);
    }
    extern "C" fn in_child() {
        GENERATION.fetch_add(1, SeqCst);
        FORKS.store(0, SeqCst);
        POLLS.store(0, SeqCst);
        sigterm::forget_parent();
    }
    // SAFETY: The handlers only use atomics and sleep, and Python never unloads a module.
    unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
}

/// Makes a task that is never in the middle of a poll during a fork.
pub fn between_forks(mut task: BoxFuture<'static, ()>) -> BoxFuture<'static, ()> {
    Box::pin(poll_fn(move |context| {
        let _polling = Polling::begin();
        task.as_mut().poll(context)
    }))
}

struct Polling;

impl Polling {
    fn begin() -> Self {
        loop {
            POLLS.fetch_add(1, SeqCst);
            if FORKS.load(SeqCst) == 0 {
                return Self;
            }
            POLLS.fetch_sub(1, SeqCst);
            while FORKS.load(SeqCst) > 0 {
                sleep(PAUSE);
            }
        }
    }
}

impl Drop for Polling {
    fn drop(&mut self) {
        POLLS.fetch_sub(1, SeqCst);
    }
}

/// A value that a forked child can't reach, and never drops.
pub struct NotInherited<T> {
    generation: u64,
    value: Option<T>,
}

impl<T> NotInherited<T> {
    pub fn new(value: T) -> Self {
        Self { generation: generation(), value: Some(value) }
    }

    #[inline]
    pub fn get(&self) -> Option<&T> {
        self.value.as_ref().filter(|_| self.generation == generation())
    }

    pub fn need(&self) -> PyResult<&T> {
        self.get().ok_or_else(|| errors::Closed::new_err("this call began in the parent process"))
    }
}

impl<T> Drop for NotInherited<T> {
    fn drop(&mut self) {
        if self.generation != generation() {
            std::mem::forget(self.value.take());
        }
    }
}
