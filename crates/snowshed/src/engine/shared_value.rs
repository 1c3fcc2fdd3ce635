//! A value as the shared tier holds it: its encoding, then [fields](crate::store::fields) that say
//! what else a node must know of it, then the length of those (4 bytes, little endian).

use serde::{Deserialize, Serialize};

use crate::store::fields::{self, REQUIRED, Unreadable};

const FACTS: u8 = REQUIRED | 1;

/// What every shared value has.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct ValueFacts {
    /// When it was loaded, in milliseconds by the store's clock.
    pub loaded_at: i64,
    /// Whether there is no such row.
    pub absent: bool,
    /// Whether it ends at a fixed instant, so that loading it again early would not lengthen its life.
    pub fixed_end: bool,
}

pub(super) fn encode(mut encoding: Vec<u8>, facts: ValueFacts) -> Vec<u8> {
    let start = encoding.len();
    encoding.reserve_exact(20);
    fields::push(&mut encoding, FACTS, &facts);
    encoding.extend_from_slice(&((encoding.len() - start) as u32).to_le_bytes());
    encoding
}

/// A value with a required field that this release doesn't know can't be served.
pub(super) fn decode(bytes: &[u8]) -> Result<(&[u8], ValueFacts), Unreadable> {
    let (rest, length) = bytes.split_last_chunk().ok_or(Unreadable)?;
    let start = rest.len().checked_sub(u32::from_le_bytes(*length) as usize).ok_or(Unreadable)?;
    let mut facts = None;
    for field in fields::split(&rest[start..]) {
        match field? {
            field if field.kind == FACTS => facts = Some(field.read()?),
            field if field.is_required() => return Err(Unreadable),
            _ => {}
        }
    }
    Ok((&rest[..start], facts.ok_or(Unreadable)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    const FACTS_FIELD: &[u8] = b"\x81\x03\0\0\0\x0e\x00\x01";

    fn stored(further_fields: &[u8]) -> Vec<u8> {
        let length = (FACTS_FIELD.len() + further_fields.len()) as u32;
        [b"row", FACTS_FIELD, further_fields, &length.to_le_bytes()].concat()
    }

    #[test]
    fn format_2_reads_as_it_was_written() {
        let facts = ValueFacts { loaded_at: 7, absent: false, fixed_end: true };
        assert_eq!(encode(b"row".into(), facts), stored(b""));
        assert_eq!(decode(&stored(b"")).unwrap(), (&b"row"[..], facts));
    }

    #[test]
    fn an_unknown_field_is_skipped_unless_it_is_required() {
        assert!(decode(&stored(b"\x7f\x01\0\0\0x")).is_ok());
        assert!(decode(&stored(b"\xff\x01\0\0\0x")).is_err());
    }
}
