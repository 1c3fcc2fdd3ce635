//! Values, which the library holds as bytes, since it must store and drop them without the GIL.

use std::borrow::Cow;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use pyo3::prelude::*;
use snowshed::{BoxError, Cached};
use xxhash_rust::xxh3::xxh3_64;

/// The hashes of values that Python failed to decode. The library takes such a value in Redis for a miss.
/// When two share a slot, the older is only tried again.
static UNDECODABLE: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; _];

fn slot_of(hash: u64) -> &'static AtomicU64 {
    &UNDECODABLE[hash as usize % UNDECODABLE.len()]
}

pub struct Stored {
    pub bytes: Box<[u8]>,
    /// With `copy=False`, the object that every caller gets.
    pub shared: OnceLock<Py<PyAny>>,
}

impl Stored {
    pub fn new(bytes: &[u8]) -> Self {
        Self { bytes: bytes.into(), shared: OnceLock::new() }
    }

    pub fn mark_undecodable(&self) {
        let hash = xxh3_64(&self.bytes);
        slot_of(hash).store(hash, Relaxed);
    }
}

impl snowshed::Value for Stored {
    fn encode(&self) -> Result<Cow<'_, [u8]>, BoxError> {
        Ok(Cow::Borrowed(&self.bytes))
    }

    fn decode(bytes: &[u8]) -> Result<Self, BoxError> {
        let hash = xxh3_64(bytes);
        if slot_of(hash).load(Relaxed) == hash {
            return Err("Python could not decode it".into());
        }
        Ok(Self::new(bytes))
    }
}

/// A value that a read gave, not yet decoded.
#[pyclass(frozen, module = "snowshed._native")]
pub struct Value(pub Cached<Stored>);
