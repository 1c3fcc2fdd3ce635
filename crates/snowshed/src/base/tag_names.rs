//! The names of a value's tags. Purges go by [numbers](super::TagId), so names are kept only to be shown,
//! and only as many as fit in [`MAX_BYTES`].

use serde::{Deserialize, Serialize};

const MAX_BYTES: usize = 16 << 10;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct TagNames {
    /// Each name after its length (2 bytes, little endian). There may be repeats.
    packed: Vec<u8>,
    /// Whether any were left out.
    pub is_partial: bool,
}

impl TagNames {
    /// For a value that has tags, and was stored without their names.
    pub fn unknown() -> Self {
        Self { packed: Vec::new(), is_partial: true }
    }

    /// Adds the name that these pieces make together.
    pub fn add(&mut self, pieces: &[&[u8]]) {
        let length: usize = pieces.iter().map(|piece| piece.len()).sum();
        if self.packed.len() + 2 + length > MAX_BYTES {
            self.is_partial = true;
            return;
        }
        self.packed.extend_from_slice(&(length as u16).to_le_bytes());
        pieces.iter().for_each(|piece| self.packed.extend_from_slice(piece));
    }

    /// Adds those of `other`, each once.
    pub fn add_all(&mut self, other: &Self) {
        self.is_partial |= other.is_partial;
        other.sorted().into_iter().for_each(|name| self.add(&[name]));
    }

    /// Each name once, in order.
    pub fn sorted(&self) -> Vec<&[u8]> {
        let mut rest = &self.packed[..];
        let next = || {
            let length = u16::from_le_bytes(rest.split_off(..2)?.try_into().ok()?);
            rest.split_off(..usize::from(length))
        };
        let mut names: Vec<_> = std::iter::from_fn(next).collect();
        names.sort_unstable();
        names.dedup();
        names
    }

    pub fn shrink(&mut self) {
        self.packed.shrink_to_fit();
    }

    /// The bytes that they take.
    pub fn size(&self) -> usize {
        size_of::<Self>() + self.packed.capacity()
    }
}
