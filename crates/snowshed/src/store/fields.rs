//! How records, declarations and values are laid out, so that a later release can add to them. Each is
//! a run of fields: a kind (1 byte), a length (4, little endian), and content in postcard.
//!
//! The kind says what a node that doesn't know it must do. It skips the field, unless the kind has
//! [`REQUIRED`] set; then it must not go on as if the field weren't there. Content may also grow at its
//! end, which an older node ignores.

use serde::{Deserialize, Serialize};

pub const REQUIRED: u8 = 0x80;

pub struct Field<'a> {
    pub kind: u8,
    content: &'a [u8],
}

/// The bytes are not what any release writes.
#[derive(Debug)]
pub struct Unreadable;

impl<'a> Field<'a> {
    pub fn is_required(&self) -> bool {
        self.kind & REQUIRED != 0
    }

    pub fn read<T: Deserialize<'a>>(&self) -> Result<T, Unreadable> {
        postcard::from_bytes(self.content).map_err(|_| Unreadable)
    }
}

pub fn push(bytes: &mut Vec<u8>, kind: u8, content: &impl Serialize) {
    bytes.extend_from_slice(&[kind, 0, 0, 0, 0]);
    let start = bytes.len();
    postcard::to_io(content, &mut *bytes).expect("a field has nothing that postcard refuses");
    let length = (bytes.len() - start) as u32;
    bytes[start - 4..start].copy_from_slice(&length.to_le_bytes());
}

pub fn split(mut bytes: &[u8]) -> impl Iterator<Item = Result<Field<'_>, Unreadable>> {
    std::iter::from_fn(move || {
        let kind = *bytes.split_off_first()?;
        let content = bytes
            .split_first_chunk()
            .and_then(|(length, rest)| rest.split_at_checked(u32::from_le_bytes(*length) as usize));
        bytes = content.map_or(&[], |(_, rest)| rest);
        Some(content.map(|(content, _)| Field { kind, content }).ok_or(Unreadable))
    })
}
