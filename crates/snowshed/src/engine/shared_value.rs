//! A value as the shared tier holds it: its encoding, then [fields](crate::store::fields) that say
//! what else a node must know of it, then the length of those (4 bytes, little endian).

use serde::{Deserialize, Serialize};

use crate::base::{TagId, TagNames};
use crate::local::ValueTags;
use crate::store::Position;
use crate::store::fields::{self, REQUIRED, Unreadable};

const FACTS: u8 = REQUIRED | 1;
/// Its content is the index from which marks count against the value, and its tags' numbers.
const TAGS: u8 = REQUIRED | 2;
const TAG_NAMES: u8 = 3;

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

impl ValueFacts {
    /// In microseconds, when the store's clock reads `millis`.
    pub fn age_at(&self, millis: i64) -> u64 {
        1000 * (millis - self.loaded_at).max(0) as u64
    }
}

pub(super) fn encode(
    mut encoding: Vec<u8>,
    facts: ValueFacts,
    tags: Option<&ValueTags>,
) -> Vec<u8> {
    let start = encoding.len();
    encoding
        .reserve_exact(20 + tags.map_or(0, |tags| 20 + 10 * tags.ids.len() + tags.names.size()));
    fields::push(&mut encoding, FACTS, &facts);
    if let Some(ValueTags { ids, since, names }) = tags {
        fields::push(&mut encoding, TAGS, &(since.index, ids));
        fields::push(&mut encoding, TAG_NAMES, names);
    }
    encoding.extend_from_slice(&((encoding.len() - start) as u32).to_le_bytes());
    encoding
}

/// A value with a required field that this release doesn't know can't be served. `epoch` is its stamp's.
pub(super) fn decode(
    bytes: &[u8],
    epoch: u64,
) -> Result<(&[u8], ValueFacts, Option<ValueTags>), Unreadable> {
    let (rest, length) = bytes.split_last_chunk().ok_or(Unreadable)?;
    let start = rest.len().checked_sub(u32::from_le_bytes(*length) as usize).ok_or(Unreadable)?;
    let (mut facts, mut tags, mut names) = (None, None, TagNames::unknown());
    for field in fields::split(&rest[start..]) {
        match field? {
            field if field.kind == FACTS => facts = Some(field.read()?),
            field if field.kind == TAGS => tags = Some(field.read::<(u64, Box<[TagId]>)>()?),
            field if field.kind == TAG_NAMES => names = field.read()?,
            field if field.is_required() => return Err(Unreadable),
            _ => {}
        }
    }
    let tags = tags.map(|(index, ids)| ValueTags { ids, since: Position { epoch, index }, names });
    Ok((&rest[..start], facts.ok_or(Unreadable)?, tags))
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
        assert_eq!(encode(b"row".into(), facts, None), stored(b""));
        assert_eq!(decode(&stored(b""), 1).unwrap(), (&b"row"[..], facts, None));

        let since = Position { epoch: 1, index: 5 };
        let tags = |names| Some(ValueTags { ids: [TagId(9)].into(), since, names });
        let mut names = TagNames::default();
        names.add(&[b"a"]);
        let tagged = stored(b"\x82\x03\0\0\0\x05\x01\x09\x03\x05\0\0\0\x03\x01\0a\0");
        assert_eq!(encode(b"row".into(), facts, tags(names.clone()).as_ref()), tagged);
        assert_eq!(decode(&tagged, 1).unwrap(), (&b"row"[..], facts, tags(names)));

        let nameless = stored(b"\x82\x03\0\0\0\x05\x01\x09");
        assert_eq!(decode(&nameless, 1).unwrap().2, tags(TagNames::unknown()));
    }

    #[test]
    fn an_unknown_field_is_skipped_unless_it_is_required() {
        assert!(decode(&stored(b"\x7f\x01\0\0\0x"), 1).is_ok());
        assert!(decode(&stored(b"\xff\x01\0\0\0x"), 1).is_err());
    }
}
