//! The types that can be keys. A key is known across the fleet by its bytes, which are its text, so
//! a library that invalidates `42` reaches a server that cached `product:42`.

use std::borrow::Borrow;

use super::{KeyBuf, KeyBytes};

/// A cache's key: an integer, `String`, `Vec<u8>`, a tuple of up to four keys, or, with the `uuid`
/// feature, a `Uuid`. Two keys are equal if and only if their bytes are.
pub trait Key: Clone + Borrow<Self::Ref> + Send + Sync + 'static {
    /// The form that reads take: `str` for `String`, `[u8]` for `Vec<u8>`, otherwise `Self`.
    type Ref: ?Sized + Sync;

    /// Whether its bytes can contain `:`. A tuple needs to know this of its parts.
    const MAY_HAVE_COLON: bool = true;

    /// Shows the key's bytes to `visit`.
    fn with_bytes<R>(key: &Self::Ref, visit: impl FnOnce(KeyBytes<'_>) -> R) -> R;

    /// The key with these bytes, if this type has one.
    fn from_bytes(bytes: &[u8]) -> Option<Self>;

    /// The bytes with which a pin of this key is stored. Only tuples have their own.
    fn to_pin(&self) -> Vec<u8> {
        Self::with_bytes(self.borrow(), |bytes| bytes.with_slice(<[u8]>::to_vec))
    }

    /// The key that [`Key::to_pin`] gives these bytes.
    fn from_pin(bytes: &[u8]) -> Option<Self> {
        Self::from_bytes(bytes)
    }
}

impl KeyBuf {
    pub(crate) fn of<K: Key>(key: &K) -> Self {
        K::with_bytes(key.borrow(), |bytes| bytes.into())
    }

    pub(crate) fn to_key<K: Key>(&self) -> Option<K> {
        self.bytes().with_slice(K::from_bytes)
    }
}

macro_rules! integer_keys {
    ($wide:ty: $($integer:ty)*) => {$(
        impl Key for $integer {
            type Ref = Self;
            const MAY_HAVE_COLON: bool = false;

            #[inline(always)]
            fn with_bytes<R>(key: &Self, visit: impl FnOnce(KeyBytes<'_>) -> R) -> R {
                visit((*key as $wide).into())
            }

            fn from_bytes(bytes: &[u8]) -> Option<Self> {
                str::from_utf8(bytes).ok()?.parse().ok()
            }
        }
    )*};
}

integer_keys!(u64: u8 u16 u32 u64 usize);
integer_keys!(i64: i8 i16 i32 i64 isize);

impl Key for String {
    type Ref = str;

    #[inline(always)]
    fn with_bytes<R>(key: &str, visit: impl FnOnce(KeyBytes<'_>) -> R) -> R {
        visit(key.into())
    }

    fn from_bytes(bytes: &[u8]) -> Option<Self> {
        Self::from_utf8(bytes.to_vec()).ok()
    }
}

impl Key for Vec<u8> {
    type Ref = [u8];

    #[inline(always)]
    fn with_bytes<R>(key: &[u8], visit: impl FnOnce(KeyBytes<'_>) -> R) -> R {
        visit(key.into())
    }

    fn from_bytes(bytes: &[u8]) -> Option<Self> {
        Some(bytes.to_vec())
    }
}

#[cfg(feature = "uuid")]
impl Key for uuid::Uuid {
    type Ref = Self;
    const MAY_HAVE_COLON: bool = false;

    fn with_bytes<R>(key: &Self, visit: impl FnOnce(KeyBytes<'_>) -> R) -> R {
        visit(key.hyphenated().encode_lower(&mut Self::encode_buffer()).as_bytes().into())
    }

    fn from_bytes(bytes: &[u8]) -> Option<Self> {
        Self::try_parse_ascii(bytes).ok()
    }
}
