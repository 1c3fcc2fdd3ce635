//! The marks that the embedded store remembers. `append.lua` and `renew.lua` are the same for Redis.

use std::collections::{BTreeMap, VecDeque};

use crate::base::TagId;
use crate::store::{Append, MARK_BYTES, MARK_CHUNK_BYTES, MarkHistory};

/// What Redis needs for a record's index and length, and for each mark.
const RECORD_SIZE: usize = 12;
const MARK_SIZE: usize = 8;

#[derive(Clone, Default)]
pub struct StoredMarks {
    chunks: VecDeque<MarkChunk>,
    bytes: usize,
    is_trimmed: bool,
    families: BTreeMap<TagId, u64>,
}

#[derive(Clone, Default)]
struct MarkChunk {
    marks: Vec<(u64, TagId)>,
    bytes: usize,
}

impl StoredMarks {
    pub fn add(&mut self, append: &Append, index: u64) {
        self.families.extend(append.family_marks.iter().map(|family| (*family, index)));
        if append.marks.is_empty() {
            return;
        }
        let mut last =
            (self.chunks.pop_back_if(|last| last.bytes < MARK_CHUNK_BYTES)).unwrap_or_default();
        let size = RECORD_SIZE + MARK_SIZE * append.marks.len();
        last.marks.extend(append.marks.iter().map(|mark| (index, *mark)));
        last.bytes += size;
        self.chunks.push_back(last);
        self.bytes += size;
        while self.bytes > MARK_BYTES {
            self.bytes -= self.chunks.pop_front().map_or(0, |oldest| oldest.bytes);
            self.is_trimmed = true;
        }
    }

    pub fn history(&self, head: u64) -> MarkHistory {
        let mut marks: Vec<_> = self.chunks.iter().flat_map(|it| &it.marks).copied().collect();
        let before_first = marks.first().map_or(head, |(index, _)| index - 1);
        marks.extend(self.families.iter().map(|(family, index)| (*index, *family)));
        MarkHistory { floor: if self.is_trimmed { before_first } else { 0 }, marks }
    }
}
