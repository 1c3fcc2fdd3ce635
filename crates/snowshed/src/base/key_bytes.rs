//! A key as the engine holds it. Each string of bytes has exactly one form. One that spells a
//! number is held as that number, so that integer keys are never formatted on a hit.

use std::hash::{Hash, Hasher};

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use snowshed_filter::KeyHash;

const INLINE: usize = 22;

/// A key's bytes, borrowed. Make one with `into` from bytes, text or an integer; an integer is the
/// same key as its decimal text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KeyBytes<'a>(Borrowed<'a>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Borrowed<'a> {
    Plus(u64),
    Minus(u64),
    Text(&'a [u8]),
}

impl KeyBytes<'_> {
    #[inline(always)]
    pub(crate) fn feed(self, hasher: &mut impl Hasher) {
        match self.0 {
            Borrowed::Plus(number) => hasher.write_u64(number),
            Borrowed::Minus(number) => {
                // The sign is input of its own. Folded into the 64 bits, it would make two keys equal.
                hasher.write_u64(number);
                hasher.write_u8(1);
            }
            Borrowed::Text(bytes) => hasher.write(bytes),
        }
    }

    /// Shows the key's bytes to `visit`.
    pub fn with_slice<R>(self, visit: impl FnOnce(&[u8]) -> R) -> R {
        let mut digits = itoa::Buffer::new();
        visit(match self.0 {
            Borrowed::Plus(number) => digits.format(number).as_bytes(),
            Borrowed::Minus(number) => digits.format(-i128::from(number)).as_bytes(),
            Borrowed::Text(bytes) => bytes,
        })
    }

    pub(crate) fn is_too_long(self) -> bool {
        matches!(self.0, Borrowed::Text(bytes) if bytes.len() > super::MAX_KEY_BYTES)
    }

    /// The hash that filter snapshots hold, so part of the stored format.
    #[inline]
    pub(crate) fn filter_hash(self) -> KeyHash {
        match self.0 {
            Borrowed::Plus(number) => KeyHash::of(&number.to_le_bytes()),
            Borrowed::Minus(number) => KeyHash::of(&(-i128::from(number)).to_le_bytes()),
            // Flipped, so that text never stands for the number with the same bytes.
            Borrowed::Text(bytes) => KeyHash(!KeyHash::of(bytes).0),
        }
    }
}

impl From<u64> for KeyBytes<'_> {
    #[inline]
    fn from(number: u64) -> Self {
        Self(Borrowed::Plus(number))
    }
}

impl From<i64> for KeyBytes<'_> {
    #[inline]
    fn from(number: i64) -> Self {
        let size = number.unsigned_abs();
        Self(if number < 0 { Borrowed::Minus(size) } else { Borrowed::Plus(size) })
    }
}

impl<'a> From<&'a [u8]> for KeyBytes<'a> {
    #[inline]
    fn from(bytes: &'a [u8]) -> Self {
        let number = match bytes {
            b"0" => Some(Borrowed::Plus(0)),
            [b'1'..=b'9', ..] => decimal(bytes).map(Borrowed::Plus),
            [b'-', b'1'..=b'9', ..] => decimal(&bytes[1..]).map(Borrowed::Minus),
            _ => None,
        };
        Self(number.unwrap_or(Borrowed::Text(bytes)))
    }
}

impl<'a> From<&'a str> for KeyBytes<'a> {
    #[inline]
    fn from(text: &'a str) -> Self {
        text.as_bytes().into()
    }
}

#[inline]
fn decimal(digits: &[u8]) -> Option<u64> {
    // Nineteen digits can't overflow.
    let (safe, rest) = digits.split_at(digits.len().min(19));
    let digit = |byte: &u8| byte.is_ascii_digit().then(|| u64::from(byte - b'0'));
    let number = safe.iter().try_fold(0, |number, byte| Some(number * 10 + digit(byte)?))?;
    rest.iter()
        .try_fold(number, |number: u64, byte| number.checked_mul(10)?.checked_add(digit(byte)?))
}

/// A key's bytes, owned.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum KeyBuf {
    Plus(u64),
    Minus(u64),
    Short(u8, [u8; INLINE]),
    Long(Box<[u8]>),
}

impl KeyBuf {
    #[inline]
    pub fn bytes(&self) -> KeyBytes<'_> {
        KeyBytes(match self {
            Self::Plus(number) => Borrowed::Plus(*number),
            Self::Minus(number) => Borrowed::Minus(*number),
            Self::Short(length, bytes) => Borrowed::Text(&bytes[..usize::from(*length)]),
            Self::Long(bytes) => Borrowed::Text(bytes),
        })
    }

    #[inline(always)]
    pub fn is(&self, key: KeyBytes<'_>) -> bool {
        match key.0 {
            Borrowed::Plus(number) => matches!(self, Self::Plus(own) if *own == number),
            Borrowed::Minus(number) => matches!(self, Self::Minus(own) if *own == number),
            Borrowed::Text(_) => self.bytes() == key,
        }
    }

    /// The bytes held outside the value itself.
    pub fn heap_size(&self) -> usize {
        if let Self::Long(bytes) = self { bytes.len() } else { 0 }
    }
}

impl From<KeyBytes<'_>> for KeyBuf {
    fn from(key: KeyBytes<'_>) -> Self {
        match key.0 {
            Borrowed::Plus(number) => Self::Plus(number),
            Borrowed::Minus(number) => Self::Minus(number),
            Borrowed::Text(bytes) if bytes.len() > INLINE => Self::Long(bytes.into()),
            Borrowed::Text(bytes) => {
                let mut inline = [0; INLINE];
                inline[..bytes.len()].copy_from_slice(bytes);
                Self::Short(bytes.len() as u8, inline)
            }
        }
    }
}

impl Hash for KeyBuf {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.bytes().feed(state);
    }
}

impl Serialize for KeyBuf {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.bytes().with_slice(|bytes| serializer.serialize_bytes(bytes))
    }
}

impl<'de> Deserialize<'de> for KeyBuf {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        <&[u8]>::deserialize(deserializer).map(|bytes| KeyBytes::from(bytes).into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_keeps_its_own_bytes() {
        let (most, past) = ("18446744073709551615", "18446744073709551616");
        let long = "x".repeat(INLINE + 1);
        for text in ["", "0", "-0", "00", "7", "07", "+7", "-7", "7 ", "-", most, past, &long] {
            let key = KeyBuf::from(KeyBytes::from(text));
            key.bytes().with_slice(|bytes| assert_eq!(bytes, text.as_bytes()));
        }
    }

    #[test]
    fn an_integer_is_the_same_key_as_its_text() {
        assert_eq!(KeyBytes::from(42u64), KeyBytes::from("42"));
        assert_eq!(KeyBytes::from(i64::MIN), KeyBytes::from("-9223372036854775808"));
    }
}
