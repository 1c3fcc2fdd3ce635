//! A value as the local tier keeps it: ready to be written to either protocol.

use std::borrow::Cow;
use std::io::Write;
use std::sync::OnceLock;

use bytes::Bytes;
use serde::de::IgnoredAny;
use snowshed::{BoxError, Value};
use xxhash_rust::xxh3::xxh3_64;

/// Sixteen hex digits between quotes.
const ETAG_BYTES: usize = 18;

/// A RESP bulk string followed by its `ETag`, in one allocation.
pub struct Body {
    bytes: Bytes,
    /// Where the plain value starts.
    start: u8,
    is_json: OnceLock<bool>,
}

impl Body {
    pub fn new(plain: &[u8]) -> Self {
        let mut digits = itoa::Buffer::new();
        let length = digits.format(plain.len()).as_bytes();
        let start = length.len() + 3;
        let mut etag = [0; ETAG_BYTES];
        write!(&mut etag[..], "\"{:016x}\"", xxh3_64(plain)).expect("the tag has a fixed length");
        let bytes = [b"$", length, b"\r\n", plain, b"\r\n", &etag].concat();
        Self { bytes: bytes.into(), start: start as u8, is_json: OnceLock::new() }
    }

    /// Brings the start of the value into the processor's cache.
    #[inline]
    pub fn prefetch(&self) {
        let byte = |at: usize| self.bytes.get(at).copied().unwrap_or_default();
        std::hint::black_box(byte(0) ^ byte(64));
    }

    pub fn resp(&self) -> &[u8] {
        &self.bytes[..self.bytes.len() - ETAG_BYTES]
    }

    pub fn plain(&self) -> &[u8] {
        &self.bytes[self.start.into()..self.bytes.len() - ETAG_BYTES - 2]
    }

    pub fn etag(&self) -> &[u8] {
        &self.bytes[self.bytes.len() - ETAG_BYTES..]
    }

    /// An owned handle on one of the parts above, without a copy.
    pub fn share(&self, part: fn(&Self) -> &[u8]) -> Bytes {
        self.bytes.slice_ref(part(self))
    }

    pub fn is_json(&self) -> bool {
        *self.is_json.get_or_init(|| {
            str::from_utf8(self.plain())
                .is_ok_and(|text| serde_json::from_str::<IgnoredAny>(text).is_ok())
        })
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
