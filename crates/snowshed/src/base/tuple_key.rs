//! Tuples as keys. Their parts are joined by `:` and otherwise left as they are, just as a
//! [`KeyRule`](super::KeyRule) with `parts` has them, so a program and a server agree on every key.
//!
//! That is unambiguous as long as only the last text part contains `:`. In any other part a `:` is
//! written with a byte that no text has, so such a key is no server's.

use smallvec::SmallVec;

use super::key_rule::split_parts;
use super::{Key, KeyBytes};

type TupleBytes = SmallVec<[u8; 128]>;

/// Never in UTF-8. It is followed by 1 to stand for `:`, and by itself to stand for itself.
const ESCAPE: u8 = 0xff;

fn push_part<K: Key>(joined: &mut TupleBytes, part: &K, is_last_text: bool) {
    K::with_bytes(part.borrow(), |part| {
        part.with_slice(|bytes| {
            for &byte in bytes {
                match byte {
                    b':' if !is_last_text => joined.extend([ESCAPE, 1]),
                    ESCAPE if !is_last_text => joined.extend([ESCAPE, ESCAPE]),
                    _ => joined.push(byte),
                }
            }
        })
    });
    joined.push(b':');
}

fn read_part<K: Key>(bytes: &[u8], is_last_text: bool) -> Option<K> {
    let (mut part, mut rest) = (TupleBytes::new(), bytes.iter().copied());
    while let Some(byte) = rest.next() {
        part.push(match byte {
            ESCAPE if !is_last_text && rest.next()? == 1 => b':',
            _ => byte,
        });
    }
    K::from_bytes(&part)
}

/// The index of the last part that may contain `:`.
fn last_text(may_have_colon: &[bool]) -> usize {
    may_have_colon.iter().rposition(|&may| may).unwrap_or(0)
}

/// Users' pins keep the spelling in which they have always been stored: a `\` before each `:` or `\`.
fn push_pin_part<K: Key>(joined: &mut Vec<u8>, part: &K) {
    for byte in part.to_pin() {
        if matches!(byte, b':' | b'\\') {
            joined.push(b'\\');
        }
        joined.push(byte);
    }
    joined.push(b':');
}

fn take_pin_part<K: Key>(rest: &mut std::slice::Iter<'_, u8>) -> Option<K> {
    let mut part = TupleBytes::new();
    loop {
        match rest.next() {
            None | Some(b':') => return K::from_pin(&part),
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
                let (mut joined, text) = (TupleBytes::new(), last_text(&[$($part::MAY_HAVE_COLON),*]));
                $(push_part(&mut joined, &key.$index, $index == text);)*
                visit(joined[..joined.len() - 1].into())
            }

            fn from_bytes(bytes: &[u8]) -> Option<Self> {
                let may_have_colon = [$($part::MAY_HAVE_COLON),*];
                let text = last_text(&may_have_colon);
                let mut parts = split_parts(bytes, may_have_colon.len(), text);
                Some(($(read_part::<$part>(parts.next()?, $index == text)?,)*))
            }

            fn to_pin(&self) -> Vec<u8> {
                let mut joined = Vec::new();
                $(push_pin_part(&mut joined, &self.$index);)*
                joined.pop();
                joined
            }

            fn from_pin(bytes: &[u8]) -> Option<Self> {
                let mut rest = bytes.iter();
                let key = ($(take_pin_part::<$part>(&mut rest)?,)*);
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
    use crate::base::KeyBuf;

    #[test]
    fn tuples_with_separators_in_their_parts_stay_apart() {
        let parts: [&[u8]; 8] = [b"", b":", b"a:b", b"a\\", b"\\:", b"\xff", b"\xff\x01", b"a"];
        for key in parts.iter().flat_map(|left| parts.map(|right| (left.to_vec(), right.to_vec())))
        {
            assert_eq!(KeyBuf::of(&key).to_key(), Some(key.clone()));
            assert_eq!(Key::from_pin(&key.to_pin()), Some(key));
        }
    }

    #[test]
    fn a_tuple_is_spelt_as_a_server_spells_its_parts() {
        let text = |text: &str| text.to_owned();
        assert_eq!(KeyBuf::of(&(7u32, text("12:30"))), KeyBuf::of(&text("7:12:30")));
        assert_eq!(KeyBuf::of(&(text(r"a\b"), text(r"c:\"), 7u8)), KeyBuf::of(&text(r"a\b:c:\:7")));
    }

    #[test]
    fn format_1_pins_of_tuples_read_as_they_were_written() {
        assert_eq!(Key::from_pin(br"7:12\:30\\"), Some((7u32, r"12:30\".to_owned())));
    }
}
