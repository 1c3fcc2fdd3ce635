//! A value as the local tier keeps it. A small one is only its bytes, since all else about it is
//! quick to work out again; a large one is sent without a copy, and remembers the rest.

use std::borrow::Cow;
use std::sync::OnceLock;

use bytes::Bytes;
use serde::de::IgnoredAny;
use snowshed::{BoxError, Value};
use xxhash_rust::xxh3::xxh3_64;

pub const SMALL_BYTES: usize = 1024;

/// Sixteen hex digits between quotes.
pub type Etag = [u8; 18];

pub enum Body {
    Small(Box<[u8]>),
    Large(Box<Large>),
}

pub struct Large {
    bytes: Bytes,
    hash: OnceLock<u64>,
    is_json: OnceLock<bool>,
}

impl Body {
    pub fn new(plain: &[u8]) -> Self {
        if plain.len() <= SMALL_BYTES {
            return Self::Small(plain.into());
        }
        let (hash, is_json) = Default::default();
        Self::Large(Box::new(Large { bytes: Bytes::copy_from_slice(plain), hash, is_json }))
    }

    /// Brings the start of the value into the processor's cache.
    #[inline]
    pub fn prefetch(&self) {
        // Reads a byte from each of its first cache lines.
        let byte = |at: usize| self.plain().get(at).copied().unwrap_or_default();
        std::hint::black_box(
            byte(0) ^ byte(64) ^ byte(self.plain().len().min(192).wrapping_sub(1)),
        );
    }

    #[inline]
    pub fn plain(&self) -> &[u8] {
        match self {
            Self::Small(bytes) => bytes,
            Self::Large(large) => &large.bytes,
        }
    }

    pub fn to_bytes(&self) -> Bytes {
        match self {
            Self::Small(bytes) => Bytes::copy_from_slice(bytes),
            Self::Large(large) => large.bytes.clone(),
        }
    }

    pub fn etag(&self) -> Etag {
        let hash = self.remembered(|large| &large.hash, xxh3_64);
        std::array::from_fn(|at| match at {
            1..=16 => b"0123456789abcdef"[(hash >> (64 - 4 * at)) as usize % 16],
            _ => b'"',
        })
    }

    pub fn is_json(&self) -> bool {
        self.remembered(
            |large| &large.is_json,
            |plain| {
                str::from_utf8(plain)
                    .is_ok_and(|text| serde_json::from_str::<IgnoredAny>(text).is_ok())
            },
        )
    }

    /// Works something out from the bytes: once for a large value, and each time for a small one.
    fn remembered<T: Copy>(&self, cell: fn(&Large) -> &OnceLock<T>, of: fn(&[u8]) -> T) -> T {
        match self {
            Self::Small(bytes) => of(bytes),
            Self::Large(large) => *cell(large).get_or_init(|| of(&large.bytes)),
        }
    }
}

impl Value for Body {
    fn encode(&self) -> Result<Cow<'_, [u8]>, BoxError> {
        Ok(self.plain().into())
    }

    fn decode(bytes: &[u8]) -> Result<Self, BoxError> {
        Ok(Self::new(bytes))
    }
}
