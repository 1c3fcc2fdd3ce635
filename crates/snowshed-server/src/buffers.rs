//! One budget for the large buffers of all connections, so that many clients together cannot
//! take more memory than a few could.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::limits::{FREE_BUFFER_BYTES, SHARED_BUFFER_BYTES};

#[derive(Clone, Default)]
pub struct Buffers {
    used: Arc<AtomicUsize>,
}

impl Buffers {
    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    /// An empty share, for one buffer.
    pub fn share(&self) -> Share {
        Share { buffers: self.clone(), held: 0 }
    }
}

/// One buffer's part of the budget, given back on drop.
pub struct Share {
    buffers: Buffers,
    held: usize,
}

impl Share {
    /// Covers a buffer of `bytes`, or says that there is no room. Shrinking always succeeds.
    pub fn resize(&mut self, bytes: usize) -> bool {
        let wanted = bytes.saturating_sub(FREE_BUFFER_BYTES);
        if wanted == self.held {
            return true;
        }
        let resized = self.buffers.used.fetch_update(Relaxed, Relaxed, |used| {
            Some(used - self.held + wanted).filter(|&used| used <= SHARED_BUFFER_BYTES)
        });
        if resized.is_ok() {
            self.held = wanted;
        }
        resized.is_ok()
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.resize(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_budget_refuses_large_buffers_but_not_small_ones() {
        let buffers = Buffers::default();
        let (mut first, mut second) = (buffers.share(), buffers.share());
        assert!(first.resize(SHARED_BUFFER_BYTES + FREE_BUFFER_BYTES));
        assert!(second.resize(FREE_BUFFER_BYTES));
        assert!(!second.resize(FREE_BUFFER_BYTES + 1));
        drop(first);
        assert!(second.resize(FREE_BUFFER_BYTES + 1));
        assert_eq!(buffers.used(), 1);
    }
}
