//! The types that can be keys. A key is known across the fleet by its bytes, which are its text, so
//! a library that invalidates `42` reaches a server that cached `product:42`.

use std::borrow::Borrow;

use smallvec::SmallVec;

use super::{KeyBuf, KeyBytes};

/// A cache's key: an integer, `String`, `Vec<u8>`, a tuple of up to four keys, or, with the `uuid`
/// feature, a `Uuid`. Two keys are equal if and only if their bytes are.
pub trait Key: Clone + Borrow<Self::Ref> + Send + Sync + 'static {
    /// The form that reads take: `str` for `String`, `[u8]` for `Vec<u8>`, otherwise `Self`.
    type Ref: ?Sized + Sync;

    /// Shows the key's bytes to `visit`.
    fn with_bytes<R>(key: &Self::Ref, visit: impl FnOnce(KeyBytes<'_>) -> R) -> R;

    /// The key with these bytes, if this type has one.
    fn from_bytes(bytes: &[u8]) -> Option<Self>;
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

    fn with_bytes<R>(key: &Self, visit: impl FnOnce(KeyBytes<'_>) -> R) -> R {
        visit(key.hyphenated().encode_lower(&mut Self::encode_buffer()).as_bytes().into())
    }

    fn from_bytes(bytes: &[u8]) -> Option<Self> {
        Self::try_parse_ascii(bytes).ok()
    }
}

type TupleBytes = SmallVec<[u8; 128]>;

/// Parts end with `:`. A `:` or `\` inside one has a `\` before it.
fn push_part<K: Key>(joined: &mut TupleBytes, part: &K) {
    K::with_bytes(part.borrow(), |part| {
        part.with_slice(|bytes| {
            for &byte in bytes {
                if matches!(byte, b':' | b'\\') {
                    joined.push(b'\\');
                }
                joined.push(byte);
            }
        })
    });
    joined.push(b':');
}

fn take_part<K: Key>(rest: &mut std::slice::Iter<'_, u8>) -> Option<K> {
    let mut part = TupleBytes::new();
    loop {
        match rest.next() {
            None | Some(b':') => return K::from_bytes(&part),
            Some(b'\\') => part.push(*rest.next()?),
            Some(&byte) => part.push(byte),
        }
    }
}

macro_rules! tuple_key {
    ($($part:ident $index:tt),*) => {
        impl<$($part: Key),*> Key for ($($part,)*) {
            type Ref = Self;

            fn with_bytes<R>(key: &Self, visit: impl FnOnce(KeyBytes<'_>) -> R) -> R {
                let mut joined = TupleBytes::new();
                $(push_part(&mut joined, &key.$index);)*
                visit(joined[..joined.len() - 1].into())
            }

            fn from_bytes(bytes: &[u8]) -> Option<Self> {
                let mut rest = bytes.iter();
                let key = ($(take_part::<$part>(&mut rest)?,)*);
                rest.next().is_none().then_some(key)
            }
        }
    };
}

tuple_key!(A 0, B 1);
tuple_key!(A 0, B 1, C 2);
tuple_key!(A 0, B 1, C 2, D 3);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tuples_with_separators_in_their_parts_stay_apart() {
        let pairs = [("a:b", "c"), ("a", "b:c"), ("a\\", "b:c"), ("", ""), (":", "\\")];
        for (left, right) in pairs {
            let key = (left.to_owned(), right.to_owned());
            assert_eq!(KeyBuf::of(&key).to_key(), Some(key));
        }
        assert_eq!(KeyBuf::of(&(7u32, "x".to_owned())), KeyBuf::of(&"7:x".to_owned()));
    }
}
