//! A row as every driver hands it over: typed cells of text, in one buffer that is used again.

use std::borrow::Cow;
use std::fmt::Display;
use std::io::Write;

use uuid::Uuid;

use super::time::Zone;
use crate::KeyPart;

/// How to read a cell's text.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Scalar {
    Null,
    /// `t` or `f`.
    Bool,
    Int,
    Decimal,
    Float,
    Text,
    /// Text that is padded with spaces to a fixed length.
    Padded,
    /// A label of a PostgreSQL enum.
    Label,
    Uuid,
    Json,
    /// The bytes themselves.
    Bytes,
    /// Bytes, as `\x` and hexadecimal digits.
    Hex,
    Date,
    /// A date and time, with or without an offset.
    Time,
    /// An IP address or network.
    Inet,
    /// Text for which the database may have other spellings.
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Type {
    Scalar(Scalar),
    /// A PostgreSQL array, and the character between its elements.
    Array(Scalar, u8),
}

impl From<Scalar> for Type {
    fn from(scalar: Scalar) -> Self {
        Self::Scalar(scalar)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Cell<'a> {
    pub(super) kind: Type,
    pub(super) text: &'a [u8],
}

impl<'a> Cell<'a> {
    pub(super) fn is(&self, scalar: Scalar) -> bool {
        self.kind == Type::Scalar(scalar)
    }

    /// This cell as a part of a key. A time is spelt as values print it.
    pub(super) fn spelling(&self, part: &KeyPart, zone: &Zone) -> Cow<'a, [u8]> {
        let Type::Scalar(scalar) = self.kind else { return self.text.into() };
        let printed = match (scalar, part) {
            (Scalar::Padded, _) => return without_padding(self.text).into(),
            (Scalar::Decimal | Scalar::Float, KeyPart::Int(_)) => {
                return without_trailing_zeros(self.text).into();
            }
            (Scalar::Bytes, KeyPart::Uuid) => {
                Uuid::from_slice(self.text).ok().map(|id| id.to_string())
            }
            (Scalar::Time, _) => zone.parse(self.text).ok().flatten().map(|time| time.to_string()),
            _ => None,
        };
        printed.map_or(self.text.into(), |printed| printed.into_bytes().into())
    }
}

#[derive(Default)]
pub(super) struct Row {
    text: Vec<u8>,
    /// Each cell's type, and where its text ends.
    cells: Vec<(Type, usize)>,
}

impl Row {
    pub(super) fn clear(&mut self) {
        self.text.clear();
        self.cells.clear();
    }

    pub(super) fn push(&mut self, kind: impl Into<Type>, text: &[u8]) {
        self.text.extend_from_slice(text);
        self.cells.push((kind.into(), self.text.len()));
    }

    pub(super) fn push_int(&mut self, number: impl itoa::Integer) {
        self.push(Scalar::Int, itoa::Buffer::new().format(number).as_bytes());
    }

    pub(super) fn push_display(&mut self, kind: Scalar, value: impl Display) {
        write!(self.text, "{value}").expect("a vector takes every write");
        self.push(kind, b"");
    }

    pub(super) fn len(&self) -> usize {
        self.cells.len()
    }

    pub(super) fn get(&self, index: usize) -> Cell<'_> {
        let start = index.checked_sub(1).map_or(0, |before| self.cells[before].1);
        let (kind, end) = self.cells[index];
        Cell { kind, text: &self.text[start..end] }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = Cell<'_>> {
        (0..self.len()).map(|index| self.get(index))
    }

    /// Writes the key in the first cells, as the row spells it. A null is no key, and gives `false`.
    pub(super) fn spell_key(&self, parts: &[KeyPart], zone: &Zone, key: &mut Vec<u8>) -> bool {
        key.clear();
        for (index, (part, cell)) in parts.iter().zip(self.iter()).enumerate() {
            if cell.is(Scalar::Null) {
                return false;
            }
            key.extend((index > 0).then_some(b':'));
            key.extend_from_slice(&cell.spelling(part, zone));
        }
        true
    }
}

pub(crate) fn without_padding(text: &[u8]) -> &[u8] {
    &text[..text.iter().rposition(|byte| *byte != b' ').map_or(0, |last| last + 1)]
}

/// `1.50` as `1.5`, and `7.00` as `7`.
pub(crate) fn without_trailing_zeros(number: &[u8]) -> &[u8] {
    if !number.contains(&b'.') || number.iter().any(u8::is_ascii_alphabetic) {
        return number;
    }
    let number = &number[..=number.iter().rposition(|byte| *byte != b'0').unwrap_or(0)];
    number.strip_suffix(b".").unwrap_or(number)
}
